"""An array's file may be made or saved anew, and no row is then read by the wrong header or lost to a refused size."""

import contextlib
import errno
import resource

import numpy as np
import pytest
from common_kernels import read_by_name
from numba import cuda
from signals import Raised, Step, raise_error
from support import any_way, effort, open_descriptors, to_numpy

from gpufs import gread_row
from rpc_server.stores.protection import protect

ROWS = np.arange(12, dtype=np.float32).reshape(3, 4)
NOTICES = {
    "invalidate": lambda fs: fs.invalidate("a.npy"),
    "invalidate all": lambda fs: fs.invalidate(),
    "open": lambda fs: fs.open("a.npy").close(),
    "gopen": lambda fs: read_by_name(fs, ["a.npy"], 1),
}


@cuda.jit
def read_row(fs, array, out):
    gread_row(fs, array, 0, out)


def assert_stale(call):
    with pytest.raises(OSError, match="saved anew") as raised:
        call()
    assert (raised.value.errno, raised.value.filename) == (errno.ESTALE, "a.npy")


@pytest.mark.parametrize("notice", NOTICES)
def test_another_dtype_or_shape_gives_estale_and_the_same_gives_the_new_rows(fs, tmp_path, notice):
    np.save(tmp_path / "a.npy", ROWS)
    with fs.array("a.npy", mode="r+") as array:
        for other in (ROWS.astype(np.int32), ROWS.reshape(4, 3), ROWS[:2]):
            np.save(tmp_path / "a.npy", other)
            NOTICES[notice](fs)
            assert_stale(lambda: array[0])
            assert_stale(lambda: array.scatter([0], 1))
            np.save(tmp_path / "a.npy", ROWS + 1)
            NOTICES[notice](fs)
            assert (to_numpy(array[:]) == ROWS + 1).all()


@any_way
def test_a_kernel_that_kept_the_handle_is_told_too(fs, tmp_path, way):
    np.save(tmp_path / "a.npy", ROWS)
    with fs.array("a.npy", **way) as array:
        handle = int(array)
        fs.array("a.npy", mode="w+", dtype=np.int64, shape=(6, 4)).close()
        assert_stale(lambda: fs.launch(read_row, 1, 32, fs, handle, np.zeros(4, np.float32)))


def test_a_raw_array_has_no_header_to_outdate(fs, tmp_path):
    ROWS.tofile(tmp_path / "a")
    with fs.array("a", dtype=np.float32, shape=(-1, 4)) as array:
        np.ones((5, 4), np.float32).tofile(tmp_path / "a")
        fs.invalidate()
        assert to_numpy(array[:]).tolist() == [[1] * 4] * 3


@pytest.mark.parametrize("rows", [1 << 30, 1 << 50])
def test_a_size_that_is_refused_changes_nothing(mount, tmp_path, rows):
    np.save(tmp_path / "old.npy", ROWS)
    fs = mount(process=True)
    resource.prlimit(fs.server_pid, resource.RLIMIT_FSIZE, (1 << 29, 1 << 29))
    for name, mode in (("old.npy", "w+"), ("new.npy", "w+"), ("new.npy", "x+")):
        with pytest.raises((OSError, ValueError), match="large"):
            fs.array(name, mode=mode, dtype=np.float32, shape=(rows, 1))
    assert ([path.name for path in tmp_path.iterdir()], open_descriptors(fs)) == (["old.npy"], 0)
    assert (np.load(tmp_path / "old.npy") == ROWS).all()


def test_an_invalidation_that_a_handler_cuts_short_gives_no_wrong_rows(fs, tmp_path):
    np.save(tmp_path / "a.npy", ROWS)
    with fs.array("a.npy") as array:
        with Step() as counted:
            fs.invalidate()
        for number in range(0, 2 * counted.count, effort(counted.count // 4, 7)):
            array[:]
            np.save(tmp_path / "a.npy", ROWS.astype(np.int32))
            with contextlib.suppress(Raised), Step(number, raise_error):
                fs.invalidate()
            with contextlib.suppress(OSError):
                assert (to_numpy(array[:]) == ROWS).all(), number
            fs.invalidate()
            assert_stale(lambda: array[0])
            np.save(tmp_path / "a.npy", ROWS)
            fs.invalidate()


@pytest.mark.parametrize("notice", ["invalidate", "invalidate all", "open"])
def test_a_pinned_array_is_told_too(fs, tmp_path, notice):
    np.save(tmp_path / "a.npy", ROWS)
    with fs.array("a.npy", pin=True) as array:
        np.save(tmp_path / "a.npy", ROWS.astype(np.int32))
        NOTICES[notice](fs)
        assert_stale(lambda: array[0])


@pytest.mark.parametrize("change", ["protected anew", "written without its sidecar", "only protected"])
def test_a_reader_gets_no_mix_when_its_file_gains_or_loses_a_sidecar(fs, tmp_path, change):
    path, rows = tmp_path / "a.npy", np.arange(20_000, dtype=np.float32)
    np.save(path, rows)
    if change == "written without its sidecar":
        protect(str(path))
    with fs.array("a.npy") as old:
        if change == "written without its sidecar":
            (tmp_path / "a.npy.gpufs-pi").unlink()
            with fs.array("a.npy", mode="r+") as writer:
                writer[-1] = 5
        else:
            if change == "protected anew":
                np.save(path, np.full(20_000, 5, np.int32))
            protect(str(path))
        with fs.array("a.npy") as new:
            assert int(new[-1]) == (19_999 if change == "only protected" else 5)
        if change == "only protected":
            assert int(old[-1]) == 19_999
        else:
            with pytest.raises(OSError, match="sidecar") as raised:
                old[-1]
            assert raised.value.errno == errno.ESTALE
