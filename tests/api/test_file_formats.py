"""Files as people save them, through a mount. tests/formats has each format's details."""

import struct

import numpy as np
import pytest
import safetensors.numpy
from support import to_numpy

X = np.arange(12, dtype="f4").reshape(3, 4)


def by_torch(file, turn):
    torch = pytest.importorskip("torch")
    torch.save({"model": {"x": torch.from_numpy(turn(X))}}, file)


WRITERS = {
    "fortran.npy": lambda file: np.save(file, np.asfortranarray(X)),
    "big.npy": lambda file: np.save(file, X.astype(">f4")),
    "headerless.npy": lambda file: file.write(X.tobytes()),
    "npy.dat": lambda file: np.save(file, X),
    "stored.npz": lambda file: np.savez(file, x=X),
    "compressed.npz": lambda file: np.savez_compressed(file, x=X),
    "reshaped.safetensors": lambda file: file.write(safetensors.numpy.save({"x": X.reshape(2, 6)})),
    "dense.pt": lambda file: by_torch(file, np.copy),
    "turned.pt": lambda file: by_torch(file, np.asfortranarray),
    "base.bin": lambda file: file.write(struct.pack("<II", 3, 4) + X.tobytes()),
    "base.fvecs": lambda file: file.write(b"".join(struct.pack("<i", 4) + row.tobytes() for row in X)),
}


def write(folder, name):
    with open(folder / name, "wb") as file:
        WRITERS[name](file)
    return (folder / name).read_bytes()


@pytest.mark.parametrize("name", WRITERS)
def test_a_file_gives_its_rows_alone_and_as_a_shard(fs, tmp_path, name):
    write(tmp_path, name)
    with fs.array(name, dtype="f4", shape=(3, 4)) as array:
        assert np.array_equal(to_numpy(array[[2, 0]]), X[[2, 0]])
    with fs.array([name, name], dtype="f4", shape=(-1, 4)) as array:
        assert np.array_equal(to_numpy(array[:]), np.concatenate([X, X]))


@pytest.mark.parametrize("name", ["stored.npz", "dense.pt"])
def test_a_file_with_checksums_is_not_written(fs, tmp_path, name):
    before = write(tmp_path, name)
    with pytest.raises(ValueError, match="checksums"):
        fs.array(name, mode="r+", dtype="f4", shape=(3, 4))
    with pytest.raises(ValueError, match="cannot make"):
        fs.array(name, mode="w+", dtype="f4", shape=(3, 4))
    assert (tmp_path / name).read_bytes() == before


@pytest.mark.parametrize("name", ["npy.dat", "base.bin"])
def test_a_write_under_another_name_spares_the_header(fs, tmp_path, name):
    before = write(tmp_path, name)
    with fs.array(name, mode="r+", dtype="f4", shape=(3, 4)) as array:
        array[:] = -X
    assert (tmp_path / name).read_bytes() == before[: -X.nbytes] + (-X).tobytes()
