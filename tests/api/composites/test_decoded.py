"""Arrays that the server decodes a chunk at a time. `tests/formats` has each format's variants."""

import errno
import os
import signal
import sys
import threading
import time

import numpy as np
import pytest
from numba import cuda
from support import any_way, scaled, to_numpy

from gpufs import gread_row
from rpc_server.formats import zarr as zarr_format
from rpc_server.stores.composite import chunks, decoded
from rpc_server.stores.protection import protect
from rpc_server.stores.volume.create import import_volume

ROWS = np.arange(60 * 24, dtype=np.float32).reshape(60, 24)
IDS = np.random.default_rng(0).permutation(60)


def save_zarr(path, rows=ROWS, chunk_rows=4):
    pytest.importorskip("zarr").create_array(path, data=rows, chunks=(chunk_rows, rows.shape[1]), overwrite=True)


def save_hdf5(path, **options):
    with pytest.importorskip("h5py").File(path, "w") as file:
        file.create_dataset("x", data=ROWS, **options)


def table_of(rows):
    pyarrow = pytest.importorskip("pyarrow")
    return pyarrow.table({"x": pyarrow.FixedSizeListArray.from_arrays(rows.ravel(), rows.shape[1])})


def save_arrow(path):
    pytest.importorskip("pyarrow.feather").write_feather(table_of(ROWS), path, "uncompressed", chunksize=25)


def save_parquet(path, rows=ROWS):
    pytest.importorskip("pyarrow.parquet").write_table(table_of(rows), path, row_group_size=25)


def save_fvecs(path):
    np.hstack([np.full((60, 1), 24, np.int32), ROWS.view(np.int32)]).tofile(path)


SAVERS = {
    "fortran.npy": lambda path: np.save(path, np.asfortranarray(ROWS)),
    "big-endian.npy": lambda path: np.save(path, ROWS.astype(">f4")),
    "stored.npz": lambda path: np.savez(path, x=ROWS),
    "compressed.npz": lambda path: np.savez_compressed(path, x=ROWS),
    "x.pt": lambda path: (torch := pytest.importorskip("torch")).save({"x": torch.from_numpy(ROWS)}, path),
    "x.fvecs": save_fvecs,
    "plain.h5": save_hdf5,
    "gzip.h5": lambda path: save_hdf5(path, chunks=(7, 5), compression="gzip"),
    "x.arrow": save_arrow,
    "x.parquet": save_parquet,
    "x.zarr": save_zarr,
}


def decoder_of(fs):
    return fs._parts.link.server._session.composites().decoded


@cuda.jit
def read_rows(fs, array, ids, out):
    index = cuda.grid(1)
    if index < len(ids):
        gread_row(fs, array, ids[index], out[index])


@pytest.mark.parametrize("name", SAVERS)
def test_each_kind_of_file_is_listed_gathered_and_read_by_a_kernel(fs, tmp_path, name):
    SAVERS[name](tmp_path / name)
    [(dtype, shape)] = fs.arrays(name).values()
    assert (dtype, shape) == (ROWS.dtype, ROWS.shape)
    out = np.zeros_like(ROWS[:20])
    with fs.array(name) as array:
        fs.launch(read_rows, 1, 32, fs, array, IDS[:20], out)
        assert (out == ROWS[IDS[:20]]).all()
        assert (to_numpy(array[IDS]) == ROWS[IDS]).all()


@any_way
def test_shards_may_be_of_different_kinds(fs, tmp_path, way):
    names = "fortran.npy", "x.fvecs", "stored.npz", "x.zarr"
    for name in names:
        SAVERS[name](tmp_path / name)
    ids = np.arange(0, 240, 7)
    assert (to_numpy(fs.array(names, **way)[ids]) == ROWS[ids % 60]).all()


@pytest.mark.parametrize("name", ["x.fvecs", "x.arrow"])
def test_a_write_to_rows_with_gaps_keeps_what_lies_between(fs, tmp_path, name):
    SAVERS[name](path := tmp_path / name)
    before = path.read_bytes()
    with fs.array(name, mode="r+") as array:
        array[[0, 24, 25, 59]] = -1
        array.fsync()
        assert path.read_bytes().count(np.full(24, -1, np.float32).tobytes()) == 4
        array[:] = ROWS
    assert path.read_bytes() == before


@pytest.mark.parametrize("name", ["fortran.npy", "x.zarr"])
def test_decoded_rows_are_read_only(fs, tmp_path, name):
    SAVERS[name](tmp_path / name)
    with pytest.raises(OSError, match="only for reading") as caught:
        fs.array(name, mode="r+")
    assert (caught.value.errno, caught.value.filename) == (errno.EROFS, name)


def test_a_chunk_is_decoded_once_and_the_cache_keeps_to_its_size(mount, tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "_LEAST_STAY_S", 0.002)
    save_zarr(tmp_path / "x.zarr")
    with (fs := mount()).array("x.zarr", cache=False) as array:
        assert (to_numpy(array[np.tile(IDS, 2)]) == ROWS[np.tile(IDS, 2)]).all()
        assert decoder_of(fs).decodings == 15
    assert decoder_of(fs)._cache.used_bytes == 0
    with (fs := mount(host_cache_bytes=3000)).array("x.zarr", cache=False) as array:
        ids = IDS[IDS < 56]  # Young chunks may overfill the cache until another comes, so the last is left for later.
        assert (to_numpy(array[ids]) == ROWS[ids]).all()
        for row in range(0, 60, 4):
            time.sleep(0.003)
            assert (to_numpy(array[row]) == ROWS[row]).all()
        assert decoder_of(fs)._cache.used_bytes <= 3000


def test_a_damaged_chunk_names_its_cause_and_spares_the_others(fs, tmp_path):
    save_zarr(tmp_path / "x.zarr")
    (tmp_path / "x.zarr/c/1/0").write_bytes(b"no Zstandard frame")
    with fs.array("x.zarr") as array:
        with pytest.raises(OSError, match=r"gather: .*x\.zarr.*[Zz]arr") as caught:
            array[[0, 5]]
        assert caught.value.errno == errno.EILSEQ
        assert (to_numpy(array[[0, 8]]) == ROWS[[0, 8]]).all()


@pytest.mark.parametrize("notice", ["x.zarr", None], ids=["one path", "all"])
def test_an_invalidation_drops_what_was_decoded(fs, tmp_path, notice):
    save_zarr(tmp_path / "x.zarr")
    with fs.array("x.zarr") as array:
        array[[5]]
        pytest.importorskip("zarr").open_array(tmp_path / "x.zarr")[5] = -1
        assert (to_numpy(fs.array("x.zarr")[5]) == -1).all()
        pytest.importorskip("zarr").open_array(tmp_path / "x.zarr")[5] = -2
        fs.invalidate(notice)
        assert (to_numpy(array[5]) == -2).all()


def test_a_file_that_is_saved_anew_in_another_form_gives_estale(fs, tmp_path):
    np.save(tmp_path / "x.npy", np.asfortranarray(ROWS))
    with fs.array("x.npy") as array:
        np.save(tmp_path / "x.npy", np.asfortranarray(ROWS.reshape(24, 60)))
        fs.array("x.npy").close()
        with pytest.raises(OSError, match="saved anew"):
            array[[1]]


def test_a_folder_that_takes_an_open_arrays_path_is_never_read_for_it(fs, tmp_path):
    save_zarr(tmp_path / "x.zarr")
    save_zarr(tmp_path / "new.zarr", ROWS.astype(np.int32))
    with fs.array("x.zarr") as array:
        fs.rename("x.zarr", "old.zarr")
        fs.rename("new.zarr", "x.zarr")
        assert (to_numpy(array[[50]]) == ROWS[50]).all()
        (tmp_path / "old.zarr").rename(tmp_path / "older.zarr")
        (tmp_path / "x.zarr").rename(tmp_path / "old.zarr")
        with pytest.raises(OSError, match="replaced"):
            array[[1]]


def test_a_chunk_is_decoded_again_if_the_mount_renames_its_folder_meanwhile(fs, tmp_path, monkeypatch):
    save_zarr(tmp_path / "x.zarr")
    child, renames = zarr_format._child, [(b"x.zarr", b"y.zarr")]

    def rename_first(root, name):
        if renames:
            fs._parts.link.server._session.namespace.rename(*renames.pop())
            raise FileNotFoundError(errno.ENOENT, "it has moved", name)
        return child(root, name)

    with fs.array("x.zarr") as array:
        array[[0]]
        monkeypatch.setattr(zarr_format, "_child", rename_first)
        assert (to_numpy(array[[50]]) == ROWS[50]).all()
    assert not renames


def test_a_missing_library_is_named_with_its_install_command(fs, tmp_path, monkeypatch):
    save_zarr(tmp_path / "x.zarr")
    monkeypatch.setitem(sys.modules, "zarr", None)
    with pytest.raises(ImportError, match=r'pip install "gpufs\[zarr\]"'):
        fs.array("x.zarr")


def test_protected_shards_are_checked(fs, tmp_path):
    rows = np.arange(2 * 4096 * 8, dtype=np.int32).reshape(-1, 8)
    for name, part in zip(("a.npy", "b.npy"), np.split(rows, 2), strict=True):
        np.save(tmp_path / name, part)
        protect(str(tmp_path / name))
    status = (tmp_path / "b.npy").stat()
    with open(tmp_path / "b.npy", "r+b") as file:
        os.pwrite(file.fileno(), b"\xff", status.st_size - 1)
    os.utime(tmp_path / "b.npy", ns=(status.st_atime_ns, status.st_mtime_ns))
    with fs.array(["a.npy", "b.npy"]) as array:
        assert (to_numpy(array[[0, 4095, 4096]]) == rows[[0, 4095, 4096]]).all()
        with pytest.raises(OSError) as caught:
            array[[-1]]
        assert caught.value.errno == errno.EIO


@pytest.mark.long
def test_a_volume_may_be_a_shard_for_reading(fs, tmp_path):
    np.save(tmp_path / "x.npy", ROWS)
    members = [tmp_path / f"member-{number}" for number in range(3)]
    import_volume(tmp_path / "x.npy", tmp_path / "v", members, level=5, chunk_bytes=8192, journal_bytes=256 << 10)
    with fs.array(["v", "x.npy"]) as array:
        assert (to_numpy(array[[1, 61]]) == ROWS[1]).all()
    with pytest.raises(OSError, match="only for reading"):
        fs.array(["v", "x.npy"], mode="r+")
    with fs.array("v", mode="r+") as volume:
        volume[[1]] = -1
        assert (to_numpy(fs.array(["v", "x.npy"])[[1]]) == -1).all()


def test_shards_and_zarr_at_a_url(mount_url, site, tmp_path):
    save_zarr(tmp_path / "x.zarr", chunk_rows=30)
    save_parquet(tmp_path / "x.parquet")
    np.save(tmp_path / "x.npy", ROWS)
    for path in filter(os.path.isfile, tmp_path.rglob("*")):
        site.put(str(path.relative_to(tmp_path)), path.read_bytes())
    fs, ids = mount_url(site.url), np.arange(0, 180, 11)
    assert fs.arrays("x.zarr") == {None: (ROWS.dtype, ROWS.shape)}
    assert (to_numpy(fs.array("x.zarr")[IDS[:9]]) == ROWS[IDS[:9]]).all()
    assert (to_numpy(fs.array(["x.npy", "x.parquet", "x.zarr"])[ids]) == ROWS[ids % 60]).all()
    for call in fs.array, fs.arrays, lambda path: fs.array(["x.npy", path]):
        with pytest.raises(FileNotFoundError, match=r"absent\.npy"):
            call("absent.npy")


def test_a_decoded_array_outlasts_a_killed_server(mount, tmp_path):
    np.save(tmp_path / "x.npy", np.asfortranarray(ROWS))
    with (fs := mount(process=True)).array("x.npy") as array:
        os.kill(fs.server_pid, signal.SIGKILL)
        fs.recover()
        assert (to_numpy(array[IDS[:5]]) == ROWS[IDS[:5]]).all()


def test_one_chunk_may_outlast_the_timeout_while_its_file_is_read(mount, tmp_path, monkeypatch):
    read, timeout_s = decoded._Reader.read, scaled(1, 3)

    def slowly(reader, chunk):
        for _ in range(15):
            time.sleep(timeout_s / 10)
            reader.group.file.read(0, 1)
        return read(reader, chunk)

    save_parquet(tmp_path / "x.parquet")
    with mount(timeout_s=timeout_s).array("x.parquet") as array:
        monkeypatch.setattr(decoded._Reader, "read", slowly)
        assert (to_numpy(array[[7]]) == ROWS[7]).all()


def test_a_queue_of_chunks_may_outlast_the_timeout_while_it_moves(mount, tmp_path, monkeypatch):
    read, one_at_a_time, timeout_s = decoded._Reader.read, threading.Lock(), scaled(1, 3)

    def slowly(*arguments):
        with one_at_a_time:
            time.sleep(timeout_s / 10)
        return read(*arguments)

    save_zarr(tmp_path / "x.zarr")
    with mount(timeout_s=timeout_s).array("x.zarr") as array:
        monkeypatch.setattr(decoded._Reader, "read", slowly)
        assert (to_numpy(array[::4]) == ROWS[::4]).all()


def test_a_library_follows_no_link_out_of_a_shared_servers_root(mount, serve, tmp_path):
    (root := tmp_path / "root").mkdir()
    save_zarr(root / "x.zarr")
    (root / "x.zarr/c/1/0").rename(tmp_path / "outside")
    (root / "x.zarr/c/1/0").symlink_to("../../../../outside")
    with mount(root=root, server=serve(root).address).array("x.zarr") as array:
        assert (to_numpy(array[:4]) == ROWS[:4]).all()
        with pytest.raises(OSError) as caught:
            array[4]
    assert caught.value.errno == errno.EXDEV
    assert (to_numpy(mount(root=root).array("x.zarr")[4]) == ROWS[4]).all()
