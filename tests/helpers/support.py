"""What many tests share: data, processes, and the check that nothing leaked."""

import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from numba import cuda

from gpufs.device.layout import (
    MAX_OWNER,
    OWNER_BITS,
    PAGE_BITS,
    SET_BYTES,
    TAGGED_SHIFT,
    TAKEN,
    WAYS,
    WHOLE_WARP,
    Cell,
    Descriptor,
    Frame,
    Fs,
    Inode,
    Opening,
    Pool,
    Prefetch,
    Set,
    State,
    Tag,
)
from gpufs.device.tables import row_frames
from gpufs.threads import beyond_handlers
from rpc_server.control.stepped import SteppedServer
from rpc_server.wire.protocol import MAX_SLOTS

ON_GPU = cuda.is_available()
IN_FULL = ON_GPU  # Or with `--long`: `conftest` sets it before the tests are imported.
UNTOUCHED = 0xEE
any_way = pytest.mark.parametrize("way", [{}, {"cache": False}, {"pin": True}], ids=["cached", "uncached", "pinned"])
WARP_FS = Fs(WHOLE_WARP, *[0] * (len(Fs._fields) - 1))  # For a collective outside any mount.


def scaled(simulator, gpu):
    return gpu if ON_GPU else simulator


def effort(quick, full):
    """For what runs alike on any machine. One with a GPU has time for all of it, and so has a run with `--long`."""
    return full if IN_FULL else quick


def sampled(cases, quick):
    """Parameters for a test, of which only those in `quick` lack the marker `long`."""
    return [case if case in quick else pytest.param(case, marks=pytest.mark.long) for case in cases]


def seeds_from(first, count):
    """All of `range(count)`, for a search that ends at its first find. A stale `first` costs only time."""
    return sorted(range(count), key=lambda seed: seed != first)


def random_bytes(size, seed=0):
    return np.random.default_rng(seed).integers(0, 256, size, np.uint8)


def make_file(path, size, seed=0):
    data = random_bytes(size, seed)
    data.tofile(path)
    return data


def assert_at_rest(fs):
    """No slot, frame reference, cell, view, lock or Opening is held, and every count matches what it counts."""
    fs._parts.launches.hold_back(lambda: _assert_at_rest(fs))  # The mount's keeper may be closing a dropped file.


def _assert_at_rest(fs):
    tables = fs._parts.tables
    read, device = tables.backend.read, tables.fs
    tables.backend.synchronize()
    state = read(device.state, State.DESCRIPTORS // 8 + device.max_open)
    assert state[State.FAILED // 8] == 0
    assert not state[State.SLOTS // 8 :][:MAX_SLOTS].any()
    for pool in (State.METADATA_POOL, State.READ_POOL, State.WRITE_POOL):
        assert state[(pool + Pool.ASKED) // 8] == state[(pool + Pool.RELEASED) // 8]
    assert not (state[State.OPENINGS // 8 : State.VIEWS // 8 : Opening.BYTES // 8] & 0xC0007FFF).any()
    words = read(device.frames, device.set_count * SET_BYTES // 8).reshape(-1, 2, WAYS)
    assert not (words[:, 1] & (Frame.REFS | Frame.VIEWS | Frame.BUSY)).any()
    assert not state[State.VIEWS // 8 : State.STREAMS // 8].any()
    prefetches = state[State.PREFETCHES // 8 : State.PREFETCH_INDEX // 8 : Prefetch.BYTES // 8]
    assert not (prefetches & ~(63 << 32)).any()  # They may have unread pages, but no reader.
    keys = words[:, 0][words[:, 0] > 0]
    assert len(set(keys)) == len(keys)
    assert not (words[:, 1][words[:, 0] < 0] & (Frame.VALID | Frame.DIRTY)).any()
    cell_frames, cell_keys, cell_words, is_sample = _cells(read, device, words[:, 0].ravel())
    assert not (cell_words & Cell.BUSY).any()
    assert not state[State.ROW_LOCKS // 8 : State.COUNTERS // 8].any()
    sets = read(device.sets, device.set_count * Set.BYTES // 8).reshape(-1, Set.BYTES // 8)
    assert not (sets[:, Set.LOCK // 8] & 0xFFFFFFFF).any()
    assert not sets[:, Set.VIEWS // 8 :].any()
    reserved = sets[:, Set.OWNERS // 8, None] >> OWNER_BITS * np.arange(WAYS) & MAX_OWNER
    assert set(np.unique(reserved)) <= {0, *fs._parts.reserves._by_owner}
    descriptors = state[State.DESCRIPTORS // 8 :]
    count = np.count_nonzero(descriptors & Descriptor.OPEN)
    assert np.count_nonzero(descriptors & TAKEN) == count == state[State.OPEN_COUNT // 8]
    inodes = tables.inodes()
    assert inodes[Inode.OPENS].sum() == count
    assert inodes[Inode.WRITERS].sum() == np.count_nonzero(descriptors[descriptors & TAKEN != 0] & Descriptor.WRITES)
    assert not inodes[Inode.LOCK].any()
    assert not inodes[Inode.VIEWS].any()
    dirty = words[:, 1] & Frame.DIRTY != 0
    owners = (words[:, 0][dirty] >> PAGE_BITS) - 1
    assert (np.bincount(owners, minlength=len(inodes[Inode.DIRTY])) == inodes[Inode.DIRTY_PAGES]).all()
    counted = np.where(words[:, 0] < 0, (words[:, 1] & Frame.EPOCHS) // Frame.EPOCH, 0).ravel()
    assert counted.sum() == (inodes[Inode.DIRTY] - inodes[Inode.DIRTY_PAGES]).sum()
    assert not (words[:, 1] & Frame.STUCK)[~dirty & (counted.reshape(dirty.shape) == 0)].any()
    is_dirty_cell = cell_words & Cell.DIRTY != 0
    assert is_sample or (np.bincount(cell_frames[is_dirty_cell], minlength=len(counted)) == counted).all()
    assert len(set(cell_keys[is_dirty_cell])) == is_dirty_cell.sum()
    assert (inodes[Inode.OPEN_REFS] > 0)[inodes[Inode.OPENS] > 0].all()
    if not inodes[Inode.FAILURES].any():
        assert not inodes[Inode.OPEN_REFS][(inodes[Inode.OPENS] == 0) & (inodes[Inode.DIRTY] == 0)].any()
    if device.masks and fs.cache_size <= 16 << 20:
        assert not read(device.masks, fs.cache_size // 64).reshape(dirty.size, -1)[~dirty.ravel()].any()


def _cells(read, device, keys):
    """The frame, key and word of each cell, by every frame's key; and whether a large cache gave only a sample."""
    frames = np.flatnonzero(keys < 0)
    if len(frames) == 0:
        return frames, frames, frames, False
    shapes = row_frames.shape_in.py_func(keys[frames])
    counts = row_frames.cells_of.py_func(shapes)
    is_in_band = row_frames.cell_bytes_of.py_func(shapes) <= (1 << TAGGED_SHIFT) - 16
    most = 1 << device.page_shift - TAGGED_SHIFT
    table = read(device.frames + device.set_count * SET_BYTES, len(keys) * most * Tag.BYTES // 8)
    tags = table.reshape(-1, most, WAYS, 2)[frames // WAYS, :, frames % WAYS]
    exists = (np.arange(most) < counts[:, None]) & ~is_in_band[:, None]
    found, owners = [tags[exists]], [np.repeat(frames, exists.sum(axis=1))]
    for frame, count in zip(frames[is_in_band][:1024].tolist(), counts[is_in_band].tolist(), strict=False):
        found.append(read(device.pages + (frame << device.page_shift), count * Tag.BYTES // 8).reshape(-1, 2))
        owners.append(np.full(count, frame))
    return np.concatenate(owners), *np.concatenate(found).T, is_in_band.sum() > 1024


def open_descriptors(fs):
    return fs._parts.tables[State.OPEN_COUNT]


class ThreadedServer(SteppedServer):
    """The real workers, but in this process, where a test can give them a store that misbehaves."""

    def __init__(self, memory_fd, root_fd, geometry, make_store):
        super().__init__(memory_fd, root_fd, geometry, make_store, beyond_handlers)

    def call(self, method, *arguments, timeout_s):
        return getattr(self._control, method)(*arguments)

    def stop(self, timeout_s):
        assert self._session.halt(timeout_s)
        super().stop(timeout_s)


def environment(**changes):
    """For a child process that imports what this one does."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | changes


def python(program, *arguments, **changes):
    """The options of `subprocess` that run a program there."""
    return {
        "args": [sys.executable, "-W", "ignore", "-c", program, *arguments],
        "env": environment(**changes),
        "text": True,
    }


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_running(pid):
    """Whether any thread is. The first may be a zombie while the others still hold the process's files."""
    try:
        state = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
        return state != "Z" or len(os.listdir(f"/proc/{pid}/task")) > 1
    except (FileNotFoundError, ProcessLookupError):
        return False


def stop(pid):
    """With SIGSTOP, which takes a moment to reach every thread."""
    os.kill(pid, signal.SIGSTOP)
    wait_until(lambda: all(") T " in path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/stat")))


def to_numpy(array):
    """A result on either device."""
    return array.get() if hasattr(array, "get") else array


class OnlyDlpack:
    """An array that offers no other protocol."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__
