"""The rare ways through `gpufs.device.io.hits`, the inlined first try of `gread` and `gwrite`."""

import errno

import numpy as np
import pytest
import script as do
from common_kernels import gread_one
from numba import cuda
from script import PAGE, run, run_warps
from stores import SettledStore, hooked_store
from support import assert_at_rest, make_file, random_bytes

from gpufs import gfsize, gwrite
from gpufs.device.entry import calls
from gpufs.device.io.hits import try_write
from gpufs.device.layout import Inode
from gpufs.device.tables import inodes
from gpufs.device.tables.inodes import snapshot
from gpufs.device.warp.linkage import device
from gpufs.device.warp.memory import fence
from gpufs.device.warp.primitives import LANES, sleep_ns

SMALL_PAGE = 512
FAR = (1 << 32) - 5 * SMALL_PAGE  # A long range from here crosses 32 bits.
SPAN = (LANES + 2) * SMALL_PAGE

# Each range ends on the first or the last byte of a page. The skew misaligns its buffer.
edge_ranges = pytest.mark.parametrize(
    ("start", "end", "skew"),
    [
        (SMALL_PAGE - 1, SMALL_PAGE + 1, 0),
        (3, LANES * SMALL_PAGE, 3),
        (SMALL_PAGE - 3, LANES * SMALL_PAGE, 6),
        (SMALL_PAGE - 3, LANES * SMALL_PAGE + 1, 6),
    ],
    ids=["2 pages", "32 pages aligned alike", "32 pages", "33 pages"],
)


@pytest.fixture
def far_file(mount, tmp_path):
    """A mount, a descriptor, and the bytes from FAR on, which are all in the cache."""
    data = random_bytes(SPAN)
    with open(tmp_path / "f", "wb") as file:
        file.seek(FAR)
        file.write(data)
    fs = mount(page_bytes=SMALL_PAGE)
    with fs.open("f", "r+") as file:
        assert run(fs, do.read(SPAN, FAR, file.fd)) == [data.tobytes()]
        yield fs, file.fd, data


@edge_ranges
def test_an_unaligned_read_hits_each_of_its_pages_once(far_file, start, end, skew):
    fs, fd, data = far_file
    before = fs.stats()
    assert run(fs, do.read(end - start, FAR + start, fd)._replace(skew=skew)) == [data[start:end].tobytes()]
    change = fs.stats() - before
    assert (change.hits, change.misses) == (-(-end // SMALL_PAGE), 0)


@edge_ranges
def test_an_unaligned_write_to_cached_pages_changes_exactly_its_own_bytes(far_file, tmp_path, start, end, skew):
    fs, fd, data = far_file
    data[start:end] = ~data[start:end]
    before = fs.stats()
    results = run(fs, do.write(data[start:end], FAR + start, fd, skew), do.read(SPAN, FAR, fd), do.fsync(fd))
    assert results == [end - start, data.tobytes(), 0]
    assert np.fromfile(tmp_path / "f", np.uint8, offset=FAR).tobytes() == data.tobytes()
    assert (fs.stats() - before).bytes_written == end - start


@pytest.mark.parametrize("cached_pages", [LANES - 1, LANES, 2 * LANES, 2 * LANES + 5, 3 * LANES])
@pytest.mark.parametrize("size", [3 * LANES * SMALL_PAGE, 3 * LANES * SMALL_PAGE - 9], ids=["whole", "ragged"])
def test_a_long_read_goes_on_from_its_last_hit_to_the_end_of_the_file(mount, tmp_path, cached_pages, size):
    data = make_file(tmp_path / "f", size)
    fs = mount(page_bytes=SMALL_PAGE)
    with fs.open("f") as file:
        run(fs, do.read(cached_pages * SMALL_PAGE, 0, file.fd))
        before = fs.stats()
        assert run(fs, do.read(size + 100, 3, file.fd)) == [data[3:].tobytes()]
    change = fs.stats() - before
    assert (change.hits, change.misses) == (cached_pages, 3 * LANES - cached_pages)


def test_a_long_read_that_fails_after_its_hits_returns_the_error(mount, tmp_path):
    def fail_late(offset, length):
        if offset >= LANES * SMALL_PAGE:
            raise OSError(errno.EIO, "")
        return length

    make_file(tmp_path / "f", SPAN)
    fs = mount(page_bytes=SMALL_PAGE, store=hooked_store(fail_late))
    with fs.open("f") as file:
        run(fs, do.read(LANES * SMALL_PAGE, 0, file.fd))
        assert gread_one(fs, file.fd, 0, SPAN, check=False) == -errno.EIO
        with pytest.raises(OSError, match="gread"):
            fs.synchronize()


def test_a_read_that_finds_only_some_of_its_frames_ready_keeps_no_reference(fs, tmp_path):
    data = make_file(tmp_path / "f", 3 * PAGE)
    written = slice(0, PAGE + 100), slice(2 * PAGE, 3 * PAGE)  # Only a page that is written whole becomes ready.
    with fs.open("f", "r+") as file:
        for part in written:
            data[part] = ~data[part]
            run(fs, do.write(data[part], part.start, file.fd))
        assert run(fs, do.read(data.size, 0, file.fd)) == [data.tobytes()]
        assert (fs.stats().hits, fs.stats().misses) == (2, 1)
        assert_at_rest(fs)


@pytest.fixture
def simulated(mount):
    """Mount with a seed, after a launch that compiles the kernel and the library while no test has changed them."""
    with mount(seed=0) as fs:
        run(fs, do.open("missing"))
    return lambda: mount(seed=0, store=SettledStore, page_bytes=SMALL_PAGE)


def test_a_write_that_gets_only_some_of_its_frames_gives_them_back(simulated, tmp_path, monkeypatch):
    outcomes = []

    @device
    def try_write_and_tell(*arguments):
        wrote = try_write(*arguments)
        outcomes.append(wrote)
        return wrote

    monkeypatch.setattr(calls, "try_write", try_write_and_tell)
    make_file(tmp_path / "f", 3 * SMALL_PAGE)
    half, rounds = 3 * SMALL_PAGE // 2, 8
    versions = random_bytes(rounds * 2 * half, 1).reshape(rounds, 2, half)
    fs = simulated()
    with fs.open("f", "r+") as file:
        run(fs, do.read(2 * half, 0, file.fd))
        # Each warp has a page to itself, so a try can fail only for the middle one.
        scripts = [[do.write(data, warp * half, file.fd) for data in versions[:, warp]] for warp in range(2)]
        assert run_warps(fs, scripts) == [[half] * rounds] * 2
        assert_at_rest(fs)
    assert set(outcomes) == {False, True}
    assert (tmp_path / "f").read_bytes() == versions[-1].tobytes()


@device
def fence_and_doze():
    """Keeps a resize under way for long."""
    fence()
    for _ in range(20):
        sleep_ns(1_000_000)


@device
def snapshot_during_a_resize(fs, inode, waits):
    """Holds a first try back until a resize has begun."""
    while not waits and inodes.get(fs, inode, Inode.EPOCH) & 1 == 0:
        sleep_ns(100_000)
    return snapshot(fs, inode, waits)


@pytest.mark.parametrize(
    ("call", "result", "contents"),
    [
        (do.read(10), b"0123", b"0123"),
        (do.write(b"ab", 6), 2, b"0123\0\0ab"),
        (do.append(b"ab"), 4, b"0123ab"),
    ],
    ids=["gread", "gwrite", "gappend"],
)
def test_a_call_that_begins_during_a_resize_waits_for_the_new_size(
    simulated, tmp_path, monkeypatch, call, result, contents
):
    monkeypatch.setattr(inodes, "fence", fence_and_doze)
    monkeypatch.setattr(inodes, "snapshot", snapshot_during_a_resize)
    (tmp_path / "f").write_bytes(b"0123456789")
    fs = simulated()
    with fs.open("f", "r+") as file:
        assert run_warps(fs, [[do.truncate(4, file.fd)], [call._replace(fd=file.fd)]]) == [[0], [result]]
    assert (tmp_path / "f").read_bytes() == contents


@cuda.jit
def grow_and_watch(fs, fd, word, told, shortfall):
    """A lane of the first warp, not its leader, tells the second how far their writes have come."""
    for end in range(8, 400, 8):
        if cuda.grid(1) < LANES:
            gwrite(fs, fd, word, end - 8)
            if cuda.laneid == 5:
                cuda.threadfence()
                cuda.atomic.max(told, 0, end)
        else:
            for _ in range(3):
                least = cuda.shfl_sync(0xFFFFFFFF, cuda.atomic.add(told, 0, 0) if cuda.laneid == 0 else 0, 0)
                cuda.threadfence()
                cuda.atomic.max(shortfall, 0, least - gfsize(fs, fd))


@pytest.mark.parametrize("seed", range(4))
def test_no_lane_returns_from_a_write_before_the_size_has_risen(mount, seed):
    fs, shortfall = mount(seed=seed), np.zeros(1, np.int64)
    with fs.open("f", "w+") as file:
        fs.launch(grow_and_watch, 1, 64, fs, file.fd, np.ones(8, np.uint8), np.zeros(1, np.int64), shortfall)
        assert (shortfall[0], file.size) == (0, 392)
