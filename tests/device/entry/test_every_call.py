"""What holds for all calls alike, shown by one kernel in which each lane has arguments and a result of its own."""

import enum
import errno
import itertools
import os

import numpy as np
import pytest
from numba import cuda
from script import contents, take_error

import gpufs
from gpufs import O_CREAT, O_RDWR, PROT_READ, PROT_WRITE

# The arguments that each call takes from a lane's row.
WARP_CALLS = {
    "gopen": ("path", "flags"),
    "gclose": ("fd",),
    "gread": ("fd", "start", "length", "offset"),
    "gwrite": ("fd", "start", "length", "offset"),
    "gappend": ("fd", "start", "length"),
    "gfsize": ("fd",),
    "gfsync": ("fd",),
    "gftruncate": ("fd", "offset"),
    "gmmap": ("fd", "offset", "length", "prot"),
    "gmsync": ("start", "length"),
    "gmunmap": ("start", "length"),
    "gunlink": ("path",),
    "grename": ("path", "new"),
    "gmkdir": ("new",),
    "glistdir": ("folder", "offset", "start", "length"),
}
LANE_CALLS = {
    "ggather": ("fd", "offset"),
    "gscatter": ("fd", "offset"),
    "gappend_lane": ("fd",),
    "gprefetch": ("fd", "offset"),
    "gread_row": (),
    "gwrite_row": (),
}
CALLS = WARP_CALLS | LANE_CALLS
Op = enum.IntEnum("Op", list(CALLS))

NAMES = ["f", "g", "new", "newer", ".", "./"]
SOUND = {"path": 0, "new": 2, "folder": 4, "flags": O_RDWR, "prot": PROT_READ, "offset": 1, "start": 0, "length": 4}
SOUND |= {"fd": 0, "array": 0, "step": 1, "local": 0, "exits": 0}
ROW = np.dtype([(name, np.int64) for name in SOUND])
DATA, MEMORY, NO_RESULT = b"0123456789ab", b"ABCDEFGHIJKLMNOP", 1 << 40


@cuda.jit
def call_in_each_lane(fs, op, rows, names, memory, results, seen):
    row, own = rows[cuda.laneid], cuda.local.array(16, np.uint8)
    arrived = cuda.shared.array(32, np.int64)
    whole = own if row["local"] else memory
    if op == Op.gmsync or op == Op.gmunmap:
        whole, _ = gpufs.gmmap(fs, row["fd"], 0, 4)
    if row["exits"]:
        return
    buf = whole[row["start"] : row["length"] * row["step"] : row["step"]]
    fd, offset, path = row["fd"], row["offset"], names[row["path"]]
    arrived[cuda.laneid] = op
    if op == Op.gopen:
        result = gpufs.gopen(fs, path, row["flags"])
    elif op == Op.gclose:
        result = gpufs.gclose(fs, fd)
    elif op == Op.gread:
        result = gpufs.gread(fs, fd, buf, offset)
    elif op == Op.gwrite:
        result = gpufs.gwrite(fs, fd, buf, offset)
    elif op == Op.gappend:
        result = gpufs.gappend(fs, fd, buf)
    elif op == Op.gfsize:
        result = gpufs.gfsize(fs, fd)
    elif op == Op.gfsync:
        result = gpufs.gfsync(fs, fd)
    elif op == Op.gftruncate:
        result = gpufs.gftruncate(fs, fd, offset)
    elif op == Op.gmmap:
        result = gpufs.gmmap(fs, fd, offset, row["length"], row["prot"])[1]
    elif op == Op.gmsync:
        result = gpufs.gmsync(fs, buf)
    elif op == Op.gmunmap:
        result = gpufs.gmunmap(fs, buf)
    elif op == Op.gunlink:
        result = gpufs.gunlink(fs, path)
    elif op == Op.grename:
        result = gpufs.grename(fs, path, names[row["new"]])
    elif op == Op.gmkdir:
        result = gpufs.gmkdir(fs, names[row["new"]])
    elif op == Op.glistdir:
        result = gpufs.glistdir(fs, names[row["folder"]], offset, buf)
    elif op == Op.ggather:
        result = gpufs.ggather(fs, fd, buf, offset)
    elif op == Op.gscatter:
        result = gpufs.gscatter(fs, fd, buf, offset)
    elif op == Op.gappend_lane:
        result = gpufs.gappend_lane(fs, fd, buf)
    elif op == Op.gprefetch:
        result = gpufs.gprefetch(fs, fd, offset, row["length"])
    elif op == Op.gread_row:
        result = gpufs.gread_row(fs, row["array"], offset, buf)
    else:
        result = gpufs.gwrite_row(fs, row["array"], offset, buf)
    results[cuda.laneid], seen[cuda.laneid] = result, arrived[31 - cuda.laneid]


class Warp:
    """Makes calls that are sound, but for what a test changes."""

    def __init__(self, fs, folder):
        self.fs, self.folder = fs, folder
        for name in "fg":
            (folder / name).write_bytes(DATA)
        self.fd, self.other_fd = (fs.open(name, "r+").fd for name in "fg")
        self.array = int(fs.array("f", mode="r+", dtype=np.uint8, shape=(3, 4)))

    def call(self, name, **changes):
        """A change is one value, or one for each lane. Returns the lanes' results, and the error left for the host."""
        rows, results = np.zeros(32, ROW), np.full(32, NO_RESULT)
        for field, value in (SOUND | {"fd": self.fd, "array": self.array} | changes).items():
            rows[field] = value
        self.memory, self.seen = np.frombuffer(MEMORY, np.uint8).copy(), np.zeros(32, np.int64)
        arguments = self.fs, int(Op[name]), rows, gpufs.paths(NAMES), self.memory, results, self.seen
        self.fs.launch(call_in_each_lane, 1, 32, *arguments, check=False)
        error = take_error(self.fs)
        if name in ("gmmap", "gmsync", "gmunmap"):
            self.fs.recover()  # It ends the views that the kernel left.
        return results.tolist(), error

    def assert_refused(self, name, code, word, **changes):
        results, error = self.call(name, **changes)
        exits = np.broadcast_to(changes.get("exits", 0), 32)
        assert results == [NO_RESULT if exited else -code for exited in exits], (name, changes)
        assert error is not None, (name, changes)
        assert (error.errno, error.strerror.split()[0].rstrip(":")) == (code, name), changes
        assert word in error.strerror
        assert self.memory.tobytes() == MEMORY

    def assert_nothing_changed(self):
        assert contents(self.fs, "f") == contents(self.fs, "g") == DATA
        assert self.call("gfsize") == ([len(DATA)] * 32, None)
        self.fs.flush()
        assert {path.name: path.read_bytes() for path in self.folder.iterdir()} == {"f": DATA, "g": DATA}


@pytest.fixture
def warp(fs, tmp_path):
    return Warp(fs, tmp_path)


def taking(argument):
    return [name for name, arguments in CALLS.items() if argument in arguments]


def test_these_are_all_the_calls():
    assert set(CALLS) == {name for name in gpufs.__all__ if name.startswith("g") and not name.startswith("get_")}


def test_each_lane_gets_the_result_of_a_warp_call_that_is_made_once(warp, tmp_path):
    counts = {"gread": 4, "gwrite": 4, "gappend": 12, "gfsize": 16, "gmmap": 4, "glistdir": 1}
    for name, count in (counts | dict.fromkeys(["gmsync", "gmunmap", "gfsync"], 0)).items():
        assert warp.call(name) == ([count] * 32, None), name
    assert (tmp_path / "f").read_bytes() == b"0ABCD56789abABCD"
    fds, error = warp.call("gopen", path=NAMES.index("newer"), flags=O_RDWR | O_CREAT)
    assert (fds, fds[0] >= 0, error) == (fds[:1] * 32, True, None)
    assert warp.call("gftruncate", fd=fds[0]) == warp.call("gclose", fd=fds[0]) == ([0] * 32, None)
    for name, path, code in [("gmkdir", 0, errno.EEXIST), ("gunlink", 1, errno.ENOENT), ("grename", 0, errno.ENOENT)]:
        new = NAMES.index("g" if name == "grename" else "new")
        assert [warp.call(name, path=path, new=new) for _ in range(2)] == [([0] * 32, None), ([-code] * 32, None)]
    assert sorted(os.listdir(tmp_path)) == ["g", "new", "newer"]


def test_every_warp_call_shows_each_lane_what_the_others_stored_before_it(warp):
    for name in sorted(WARP_CALLS, key=lambda name: name == "gclose"):
        assert warp.call(name)[1] is None
        assert warp.seen.tolist() == [Op[name]] * 32, name


def test_one_lane_that_differs_in_any_argument_makes_a_warp_call_einval(warp):
    others = {name: value + 1 for name, value in SOUND.items()}
    others |= {"fd": warp.other_fd, "flags": O_RDWR | O_CREAT, "prot": PROT_READ | PROT_WRITE, "length": 3}
    for turn, (name, arguments) in enumerate(WARP_CALLS.items()):
        for argument in arguments:
            values = np.full(32, warp.fd if argument == "fd" else SOUND[argument])
            values[[0, 17, 31][turn % 3]] = others[argument]
            warp.assert_refused(name, errno.EINVAL, "lanes", **{argument: values})
    warp.assert_nothing_changed()


def test_a_lane_that_has_exited_makes_any_warp_call_einval(warp):
    for name, lane in itertools.product(WARP_CALLS, (0, 31)):
        warp.assert_refused(name, errno.EINVAL, "lanes", exits=np.arange(32) == lane)
    warp.assert_nothing_changed()


def test_any_call_refuses_a_strided_buffer_and_any_warp_call_a_local_one(warp):
    for name in ("gread", "gwrite", "gappend", "glistdir"):
        warp.assert_refused(name, errno.EFAULT, "local", local=1)
        warp.assert_refused(name, errno.EINVAL, "contiguous", step=2)
    for name in ("ggather", "gscatter", "gappend_lane", "gread_row", "gwrite_row"):
        warp.assert_refused(name, errno.EINVAL, "contiguous", step=2)
    warp.assert_nothing_changed()


def test_any_call_refuses_a_negative_offset(warp):
    for name in taking("offset"):
        for offset in (-1, -(1 << 32), -(1 << 63)):
            warp.assert_refused(name, errno.EINVAL, "negative", offset=offset)
    warp.assert_nothing_changed()


def test_any_call_refuses_a_bad_descriptor_and_raises_the_error_of_a_failed_open(warp):
    for name in taking("fd"):
        warp.assert_refused(name, errno.EBADF, "descriptor", fd=warp.fd + (1 << 32))
        fds, error = warp.call("gopen", path=NAMES.index("new"))
        assert (fds, error) == ([-errno.ENOENT] * 32, None)
        results, error = warp.call(name, fd=fds)
        assert (results, type(error), error.filename) == (fds, FileNotFoundError, "new"), name
    warp.assert_nothing_changed()
