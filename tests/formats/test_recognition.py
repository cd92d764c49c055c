"""A header is never read as rows, whatever the file is called, and raw rows are never taken for a header."""

import bz2
import gzip
import io
import lzma
import pickle
import struct
import tarfile
import tempfile
import zipfile

import numpy as np
import pytest
import safetensors.numpy
from sources import BytesSource, assert_same, find, refusal_of, rows_of

X = np.arange(12, dtype="f4").reshape(3, 4)
NAMES = "data", "base.bin", "x.dat", "x.npy", "x.npz", "x.pt", "x.safetensors", "x.h5"


def written(write):
    out = io.BytesIO()
    write(out)
    return out.getvalue()


def by_torch(**options):
    torch = pytest.importorskip("torch")
    return written(lambda out: torch.save(torch.from_numpy(X), out, **options))


def by_h5py(out):
    with pytest.importorskip("h5py").File(out, "w") as file:
        file["x"] = X


def by_pyarrow(module, function):
    pyarrow = pytest.importorskip("pyarrow")
    table = pyarrow.table({"x": pyarrow.FixedSizeListArray.from_arrays(X.ravel(), 4)})
    return written(lambda out: getattr(pytest.importorskip(module), function)(table, out))


def by_gguf():
    with tempfile.NamedTemporaryFile() as file:
        writer = pytest.importorskip("gguf").GGUFWriter(file.name, "llama")
        writer.add_tensor("x", X)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return file.read()


def tar_of(out, format):
    with tarfile.open(fileobj=out, mode="w", format=format) as archive:
        archive.addfile(tarfile.TarInfo("x"))


def zip_of(out):
    with zipfile.ZipFile(out, "w") as archive:
        archive.writestr("x.csv", "1,2")


SERVED = {
    "legacy torch": lambda: by_torch(_use_new_zipfile_serialization=False),
    "npy": lambda: written(lambda out: np.save(out, X)),
    "npz": lambda: written(lambda out: np.savez(out, X)),
    "compressed npz": lambda: written(lambda out: np.savez_compressed(out, X)),
    "safetensors": lambda: safetensors.numpy.save({"x": X}),
    "torch": by_torch,
    "hdf5": lambda: written(by_h5py),
    "arrow": lambda: by_pyarrow("pyarrow.feather", "write_feather"),
    "parquet": lambda: by_pyarrow("pyarrow.parquet", "write_table"),
    "gguf": by_gguf,
    "fbin": lambda: struct.pack("<II", 3, 4) + X.tobytes(),
    "wide fbin": lambda: struct.pack("<QQ", 3, 4) + X.tobytes(),
    "vecs": lambda: b"".join(b"\4\0\0\0" + row.tobytes() for row in X),
}
FOREIGN = {
    "Git LFS": lambda: b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 48\n",
    "HTML": lambda: b"\n<!DOCTYPE html>\n<html><title>404</title></html>".ljust(64),
    "XML": lambda: b'<?xml version="1.0"?>\n<Error><Code>AccessDenied</Code></Error>',
    "gzip": lambda: gzip.compress(X.tobytes()),
    "zstd": lambda: pytest.importorskip("pyarrow").compress(X.tobytes(), "zstd", asbytes=True),
    "xz": lambda: lzma.compress(X.tobytes()),
    "bzip2": lambda: bz2.compress(X.tobytes()),
    "tar archive": lambda: written(lambda out: tar_of(out, tarfile.GNU_FORMAT)),
    "tar://": lambda: written(lambda out: tar_of(out, tarfile.PAX_FORMAT)),
    "zip archive": lambda: written(zip_of),
    "LZ4": lambda: pytest.importorskip("pyarrow").compress(X.tobytes(), "lz4", asbytes=True),
    "ORC": lambda: by_pyarrow("pyarrow.orc", "write_table"),
    "encrypted": lambda: b"PARE" + X.tobytes() + b"\4\0\0\0PARE",
    "MATLAB": lambda: b"MATLAB 5.0 MAT-file Platform: posix".ljust(124) + b"\0\1IM" + X.tobytes(),
    "netCDF": lambda: b"CDF\1" + struct.pack(">IIII", 0, 10, 2, 1) + X.tobytes(),
    "SQLite": lambda: b"SQLite format 3\0".ljust(4096, b"\0"),
    "Avro": lambda: b"Obj\1\4\x14avro.codec\x08null" + X.tobytes(),
    "uint16 and offset=1024": lambda: struct.pack("<iii", 20240520, 1, 24).ljust(1024, b"\0") + X.tobytes(),
    "uint32 and offset=1024": lambda: struct.pack("<iii", 20240801, 7, 12).ljust(1024, b"\0") + X.tobytes(),
    "Megatron": lambda: b"MMIDIDX\0\0\1".ljust(64, b"\0"),
    "leaves: Entry not found": lambda: b"Entry not found\n",
    "Invalid username": lambda: b'{"error":"Invalid username or password."}',
    "is restricted": lambda: b"Access to model org/name is restricted. You must have access to it. Please log in.",
}


@pytest.mark.parametrize("kind", SERVED)
def test_a_header_wins_under_any_name(kind):
    data = SERVED[kind]()
    for name in NAMES:
        for shape in None, (3, 4), (-1, 4):
            assert_same(rows_of(BytesSource(name, data), dtype="f4", shape=shape), X)
        assert kind.split()[-1] in refusal_of(BytesSource(name, data), dtype="f2", shape=(3, 4))


@pytest.mark.parametrize("kind", SERVED)
def test_plain_bytes_an_offset_and_raw_read_any_file_as_it_is(kind):
    data, reads = SERVED[kind](), []
    whole = np.frombuffer(data, "u1")
    for name in "data", "x.npz", "x.pt", "x.bvecs", "x.f16bin":
        assert_same(rows_of(BytesSource(name, data), dtype="u1"), whole)
        assert_same(rows_of(BytesSource(name, data), dtype=np.uint8, shape=9), whole[:9])
    assert_same(
        rows_of(BytesSource("x.npy", data), dtype="u2", shape=(2, 2), offset=2), whole[2:10].view("u2").reshape(2, 2)
    )
    assert_same(rows_of(BytesSource("x.npy", data), dtype="u2", shape=4, format="raw"), whole[:8].view("u2"))
    find(BytesSource("data", data, reads), dtype="u1")
    assert not reads


@pytest.mark.parametrize("kind", ["npy", "npz", "safetensors", "torch", "legacy torch"])
def test_a_download_that_was_cut_short_is_not_raw(kind):
    data = SERVED[kind]()
    for size in range(64, len(data), 16):
        assert "cut short" in refusal_of(BytesSource("data", data[:size]), dtype="f4", shape=(-1, 4))


@pytest.mark.parametrize(("name", "kind"), [("x.fbin", "fbin"), ("x.fbin.crop_nb_3", "fbin"), ("x.fvecs", "vecs")])
def test_bare_counts_that_were_cut_short_are_not_raw_under_their_suffix(name, kind):
    for shape in None, (-1, 4), (2, 4):
        assert "cut short" in refusal_of(BytesSource(name, SERVED[kind]()[:48]), dtype="f4", shape=shape)


@pytest.mark.parametrize("kind", FOREIGN)
def test_a_file_that_cannot_be_served_is_refused_by_name(kind):
    data = FOREIGN[kind]()
    for name in "data", "x.npy", "x.safetensors", "x.fbin", "x.pt":
        for arguments in {}, {"name": "x"}, {"dtype": "f4", "shape": (2, 2)}:
            message = refusal_of(BytesSource(name, data), **arguments)
            assert kind in message


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_a_pickle_is_refused_by_name(protocol):
    for value in X, {"x": X}, [X], (X, X), np.zeros(100_000), list(range(10_000)):
        assert "a pickle" in refusal_of(BytesSource("x.pkl", pickle.dumps(value, protocol)), dtype="f4", shape=4)


@pytest.mark.parametrize("name", ["node_feat.npy", "x.f16bin", "x.fvecs", "x.pt", "x.npz", "x.h5"])
def test_rows_with_no_header_open_under_a_formats_suffix(name):
    for shape in (3, 4), (-1, 4):
        assert_same(rows_of(BytesSource(name, X.tobytes()), dtype="f4", shape=shape), X)


@pytest.mark.parametrize("suffix", ["parquet", "arrow", "h5", "npz", "pt", "gguf", "f16bin"])
def test_an_emptied_file_is_no_shard_of_no_rows(suffix):
    refusal_of(BytesSource(f"x.{suffix}", b""), dtype="f2", shape=(-1, 4))
    assert find(BytesSource(f"x.{suffix}", b""), dtype="f2", shape=(0, 4)).shape == (0, 4)


@pytest.mark.parametrize("data", [b"", b'// Edited.\n{"weight_map": {}}'])
def test_an_index_that_is_no_json_is_called_damaged(data):
    for name in None, "x":
        assert "index is damaged" in refusal_of(BytesSource("model.safetensors.index.json", data), name=name)


def test_a_npy_file_with_no_header_needs_rows_that_fill_it():
    for arguments in {}, {"dtype": "f4"}, {"dtype": "f4", "shape": (2, 4)}:
        assert "rows that fill it" in refusal_of(BytesSource("x.npy", X.tobytes()), **arguments)
    for damaged in b"", SERVED["npy"]()[:8], b"x" + SERVED["npy"]()[1:]:
        refusal_of(BytesSource("x.npy", damaged), dtype="f4", shape=(-1, 2))


@pytest.mark.parametrize(
    "start",
    [
        *(b"\x93NUMPY", b"\x93NUMPY\1\0", b"PK\3\4", b"PK\5\6", b"\x1f\x8b\x08", b"\x80\2", b"\x80\4\x95", b"\x80\2}"),
        *(b"GGUF", b"PAR1", b"ARROW1", b"\x89HDF", b"\xff\xff\xff\xff", b"BZh9", b'{"a": 1}', b"<ht"),
        *(b"PARE", b"ORC", b"CDF\1", b"Obj\1", b'{"error":1}'),
        struct.pack("<qq", 50, int.from_bytes(b'{"', "little")),
        struct.pack("<II", 3, 4),
        struct.pack("<I", 15),
    ],
)
def test_raw_rows_that_only_start_like_a_header_open(start):
    for seed in range(20):
        data = start + np.random.default_rng(seed).bytes(4095 - len(start)) + b"."
        assert_same(rows_of(BytesSource("data", data), dtype="i4"), np.frombuffer(data, "i4"))


@pytest.mark.parametrize("dtype", ["i1", "i2", "i4", "i8"])
def test_small_and_regular_integers_are_no_header(dtype):
    for count in range(1, 70):
        for values in (*(np.arange(k, k + count) for k in range(3)), *(np.full(count, k) for k in range(3))):
            array = values.astype(dtype)
            assert_same(rows_of(BytesSource("ids.bin", array.tobytes()), dtype=dtype), array)


def test_a_row_count_that_fills_the_file_outweighs_bare_counts():
    for kind, shape in ("fbin", (7, 2)), ("fbin", (14,)), ("vecs", (5, 3)):
        data = SERVED[kind]()
        assert_same(rows_of(BytesSource("x.bin", data), dtype="i4", shape=shape), np.ndarray(shape, "i4", data))


def test_vecs_rows_may_be_asked_for_with_their_lengths():
    data = SERVED["vecs"]()
    assert_same(rows_of(BytesSource("x.fvecs", data), dtype="f4", shape=(-1, 5))[:, 1:], X)


@pytest.mark.parametrize("kind", ["fbin", "vecs"])
def test_bare_counts_under_another_name_need_a_dtype(kind):
    assert "dtype" in refusal_of(BytesSource("x.bin", SERVED[kind]()))
    assert_same(rows_of(BytesSource("x.bin", SERVED[kind]()), dtype="f4", format=kind), X)


def test_a_folder_is_no_array(tmp_path):
    for arguments in {}, {"dtype": "u1"}, {"format": "npy"}:
        with pytest.raises(IsADirectoryError, match="a list of its shards"):
            find(tmp_path, **arguments)
