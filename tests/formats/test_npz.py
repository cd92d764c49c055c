"""The members of .npz files, against numpy.load."""

import io
import tracemalloc
import zipfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from sources import BytesSource, TimingOutSource, arrays_of, assert_same, find, refusal_of, rows_of

from rpc_server.formats import zips
from rpc_server.formats.contents import Chunked
from rpc_server.formats.detect import Container, Wanted
from rpc_server.formats.layout import Layout

X = np.arange(12, dtype="f4").reshape(3, 4)
MEMBERS = {
    "x": X,
    "fortran": X.T,
    "big": X.astype(">f8"),
    "big scalar": np.array(5, ">i2"),
    "format": np.array(b"csr"),
    "empty": X[:0],
    "no columns": X[:, :0],
    "a/名.npy": np.ones(3, [(f"field{index}", ">u2") for index in range(100)]),
    "long": np.random.default_rng(0).integers(0, 9, (3000, 7)),
}


def saved(save=np.savez, **members):
    out = io.BytesIO()
    save(out, **members)
    return out.getvalue()


def zipped(member, method):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", method) as archive:
        archive.writestr("x.npy", member)
    return BytesSource("a.npz", out.getvalue())


def npy_header(shape):
    out = io.BytesIO()
    np.lib.format.write_array_header_1_0(out, {"descr": "|u1", "fortran_order": False, "shape": shape})
    return out.getvalue()


@pytest.mark.parametrize("zip64_from", [zipfile.ZIP64_LIMIT, 10])
@pytest.mark.parametrize(("save", "kind"), [(np.savez, Layout), (np.savez_compressed, Chunked)])
def test_each_member_is_what_numpy_loads(save, kind, zip64_from, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(zipfile, "ZIP64_LIMIT", zip64_from)
        data = saved(save, **MEMBERS, objects=X.astype(object))
    source, loaded = BytesSource("a.npz", data), np.load(io.BytesIO(data))
    assert arrays_of(source) == {name: (each.dtype.newbyteorder("="), each.shape) for name, each in MEMBERS.items()}
    for name, array in MEMBERS.items():
        assert_same(rows_of(source, name=name), loaded[name])
        assert_same(rows_of(source, name=name, shape=(-1, *array.shape[1:])), np.atleast_1d(array))
    assert isinstance(find(source, name="x"), kind)
    assert "Python objects" in refusal_of(source, name="objects")


@pytest.mark.parametrize("compressed", [False, True])
def test_a_sparse_matrix_gives_its_parts(compressed, tmp_path):
    sparse = pytest.importorskip("scipy.sparse")
    sparse.save_npz(path := tmp_path / "a.npz", sparse.csr_array(X), compressed)
    parts = tuple(rows_of(path, name=name) for name in ("data", "indices", "indptr"))
    assert_same(sparse.csr_array(parts, rows_of(path, name="shape")).toarray(), X)
    assert rows_of(path, name="format") == b"csr"


def test_an_archive_of_nothing_lists_nothing():
    assert arrays_of(BytesSource("a.npz", saved())) == {}


def test_a_member_cannot_be_written():
    with pytest.raises(ValueError, match="checksums of this npz"):
        Container(BytesSource("a.npz", saved(x=X))).check_writable(Wanted())


def test_threads_decode_one_member_at_once():
    found = find(BytesSource("a.npz", saved(np.savez_compressed, **MEMBERS)), name="long")
    with ThreadPoolExecutor(4) as pool:
        for rows in pool.map(found.decode, [0] * 16):
            assert_same(rows, MEMBERS["long"])


def test_no_more_is_inflated_than_the_header_promises():
    source = zipped(npy_header((4,)) + bytes(20 << 20), zipfile.ZIP_DEFLATED)
    tracemalloc.start()
    try:
        assert "shape needs 132 bytes" in refusal_of(source)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_a_compressed_member_past_the_limit_is_refused_at_the_open(monkeypatch):
    monkeypatch.setattr("rpc_server.formats.checks.MAX_CHUNK_BYTES", 47)
    with pytest.raises(ValueError, match=r"48 bytes at a time, over the limit.*uncompressed"):
        find(BytesSource("a.npz", saved(np.savez_compressed, x=X)))


def test_a_directory_past_the_limit_is_not_read(monkeypatch):
    monkeypatch.setattr(zips, "MAX_DIRECTORY_BYTES", 100)
    assert "over the limit" in refusal_of(BytesSource("a.npz", saved(**MEMBERS)))


def test_a_damaged_member_is_refused():
    assert "shape needs 133" in refusal_of(zipped(npy_header((5,)) + bytes(4), zipfile.ZIP_STORED))
    assert "another method" in refusal_of(zipped(npy_header((4,)) + bytes(4), zipfile.ZIP_BZIP2))
    noise = np.random.default_rng(0).integers(0, 256, 100_000, "u1")  # Deflate stores it as it is.
    data = bytearray(saved(np.savez_compressed, x=noise))
    data[data.index(noise[50_000:50_016].tobytes())] ^= 1
    assert "checksum is wrong" in refusal_of(BytesSource("a.npz", bytes(data)))


def test_a_failed_read_of_the_directory_is_not_blamed_on_the_file():
    with pytest.raises(TimeoutError):
        find(TimingOutSource("a.npz", saved(**MEMBERS)), name="x")
