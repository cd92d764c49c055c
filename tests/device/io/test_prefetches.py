"""`gprefetch` starts a request that a later read finishes. One that no one reads costs nothing, and is never stale."""

import errno
import os
import signal
import time

import lanes
import numpy as np
import pytest
import script as do
from numba import cuda
from stores import SettledStore, hooked_store
from support import assert_at_rest, effort, make_file, scaled, stop, wait_until

from gpufs import O_NOCACHE, O_RDWR, gprefetch, gread
from gpufs.device.tables import inodes, prefetches
from gpufs.device.warp.linkage import device
from rpc_server.stores.protection import protect

PAGE, PAGES = 512, 200
SIZE = PAGES * PAGE - 100
SMALL = {"page_bytes": PAGE, "cache_bytes": 64 * PAGE, "store": SettledStore}


@pytest.fixture
def data(tmp_path):
    return make_file(tmp_path / "f", SIZE).tobytes()


def prefetch(fs, fd, *ranges):
    assert not any(lanes.run(fs, [lanes.prefetch(fd, *each) for each in ranges]))


@pytest.mark.parametrize(
    "ranges",
    [
        [(700, 5 * PAGE)],
        [(0, PAGE)] * 32,
        [(page * 3 * PAGE, PAGE) for page in range(32)],
        [(SIZE - 2 * PAGE, 1 << 60), (40, 1), (SIZE, 9), (0, 0)],
    ],
    ids=["one range", "the same in each lane", "a page a lane", "to the end"],
)
def test_reads_of_what_was_prefetched_send_no_request(mount, data, ranges):
    fs = mount(**SMALL)
    with fs.open("f") as file:
        before = fs.stats()
        prefetch(fs, file.fd, *ranges)
        prefetch(fs, file.fd, *ranges)
        sent = fs.stats() - before
        reads = [(offset, min(length, 9 * PAGE)) for offset, length in ranges]
        expected = [data[offset : offset + length] for offset, length in reads]
        assert do.run(fs, do.read(*reads[0][::-1], file.fd)) == expected[:1]
        assert lanes.run(fs, [lanes.gather(file.fd, *each) for each in reads]) == expected
        prefetch(fs, file.fd, *ranges)
        change = fs.stats() - before
    pages = {at // PAGE for offset, length in reads for at in range(offset, min(offset + length, SIZE))}
    assert (change.requests, change.misses, change.read_ahead) == (sent.requests, 0, len(pages))
    assert change.bytes_fetched == sum(len(data[page * PAGE :][:PAGE]) for page in pages)


def test_a_view_finishes_a_prefetch_too(mount, data):
    fs = mount(**SMALL)
    with fs.open("f") as file:
        prefetch(fs, file.fd, (PAGE, PAGE))
        requests = fs.stats().requests
        assert do.run(fs, do.mmap(9, PAGE, fd=file.fd), do.load(), do.munmap())[1] == data[PAGE : PAGE + 9]
        assert fs.stats().requests == requests


@pytest.mark.parametrize("kind", ["uncached", "protected"])
def test_an_uncached_or_a_verified_file_only_warms_the_host(mount, tmp_path, data, kind):
    if kind == "protected":
        protect(str(tmp_path / "f"))
    fs = mount()
    with fs.open("f", flags=O_NOCACHE * (kind == "uncached")) as file:
        before = fs.stats()
        prefetch(fs, file.fd, (0, SIZE))
        assert fs.stats() == before
        assert do.run(fs, do.read(9000, 0, file.fd)) == [data[:9000]]


def test_unread_prefetches_take_no_frame_and_give_way_to_later_ones(mount, data, monkeypatch):
    prefetch(fs := mount(seed=0, slots=2, **SMALL), (fd := fs.open("f").fd), (0, 0))  # It compiles the kernel.
    assert do.run(fs, do.read(PAGE, 0, fd)) == [data[:PAGE]]
    for first in range(1, 170, 10):
        prefetch(fs, fd, (first * PAGE, 10 * PAGE))
    assert (fs.stats().evictions, fs.stats().read_ahead) == (0, 20)  # The first two are kept for a while.
    assert do.run(fs, do.read(PAGE, 150 * PAGE, fd)) == [data[150 * PAGE :][:PAGE]]
    monkeypatch.setattr(prefetches, "_KEPT_NS", 0)
    fs = mount(seed=0, slots=2, **SMALL)
    fd = fs.open("f").fd
    for first in range(0, 60, 10):
        prefetch(fs, fd, (first * PAGE, 10 * PAGE))
        do.run(fs, do.read(1, (199 - first) * PAGE, fd))  # The server has answered by the end of this.
    assert fs.stats().read_ahead == 60


def write_and_keep_open(fs, path, fd):
    [writer] = do.run(fs, do.open("f", O_RDWR))
    do.run(fs, do.write(b"new", 0, writer), do.fsync(writer))


def write_and_close(fs, path, fd):
    do.run_on(fs, "f", O_RDWR, do.write(b"new", 0))


def write_from_outside(fs, path, fd):
    with path.open("r+b") as file:
        file.write(b"new")
    os.utime(path, ns=(0, 1))
    do.run_on(fs, "f", 0)


def write_from_the_host(fs, path, fd):
    with fs.open("f", "r+") as file:
        file.write(np.frombuffer(b"new", np.uint8), 0)


def write_rows(fs, path, fd):
    fs.array("f", mode="r+", dtype=np.uint8, shape=(9, 64))[0] = np.frombuffer(b"new".ljust(64), np.uint8)


def cut_and_grow(fs, path, fd):
    do.run_on(fs, "f", O_RDWR, do.truncate(0), do.write(b"new", 0), do.truncate(SIZE))


def read_after(change, fs, path):
    """Prefetch the first page, change it, push it out of the cache, and return its start."""
    [fd] = do.run(fs, do.open("f"))
    prefetch(fs, fd, (0, PAGE))
    do.run(fs, do.read(1, 9 * PAGE, fd))
    change(fs, path, fd)
    do.run(fs, *(do.read(48 * PAGE, first * PAGE, fd) for first in (8, 56, 104, 152)))
    return do.run(fs, do.read(3, 0, fd))[0]


@pytest.mark.parametrize(
    "change", [write_and_keep_open, write_and_close, write_from_outside, write_from_the_host, write_rows, cut_and_grow]
)
def test_a_prefetch_from_before_a_change_is_not_used(mount, tmp_path, data, change):
    assert read_after(change, mount(**SMALL), tmp_path / "f") == b"new"


@pytest.mark.parametrize(
    ("change", "module", "name", "broken"),
    [
        (write_and_keep_open, inodes, "may_be_written", device(lambda fs, inode, page: False)),
        (write_and_close, prefetches, "_has_epoch", device(lambda fs, at, epoch: True)),
        (write_from_outside, prefetches, "_has_epoch", device(lambda fs, at, epoch: True)),
    ],
    ids=["written range", "end of writing", "epoch"],
)
def test_that_fails_without_its_check(mount, tmp_path, data, monkeypatch, change, module, name, broken):
    assert read_after(lambda *given: None, mount(seed=0, **SMALL), tmp_path / "f") == data[:3]  # It compiles.
    monkeypatch.setattr(module, name, broken)
    assert read_after(change, mount(seed=0, **SMALL), tmp_path / "f") == data[:3]


def test_a_prefetch_of_a_page_that_was_cut_gives_no_zeros(mount, tmp_path, data):
    fs = mount(**SMALL)
    with fs.open("f") as file:
        os.truncate(tmp_path / "f", PAGE + 100)
        prefetch(fs, file.fd, (PAGE, PAGE))
        assert do.run(fs, do.read(200, PAGE, file.fd)) == [data[PAGE : PAGE + 100]]


def test_a_prefetch_that_failed_is_read_again(mount, data):
    failures = [OSError(errno.EIO, "bad")]

    def fail_once(offset, length):
        if failures:
            raise failures.pop()
        return length

    fs = mount(page_bytes=PAGE, store=hooked_store(fail_once))
    with fs.open("f") as file:
        prefetch(fs, file.fd, (0, 4 * PAGE))
        assert do.run(fs, do.read(4 * PAGE, 0, file.fd)) == [data[: 4 * PAGE]]
    assert not failures


def test_a_prefetch_keeps_its_slot_until_the_server_has_answered(mount, data):
    fs = mount(process=True, slots=2, page_bytes=PAGE)
    with fs.open("f") as file:
        before = fs.stats()
        stop(fs.server_pid)
        try:
            for page in range(4):
                prefetch(fs, file.fd, (page * PAGE, PAGE))
                time.sleep(2 * prefetches._KEPT_NS / 1e9)
        finally:
            os.kill(fs.server_pid, signal.SIGCONT)
        assert (fs.stats() - before).requests == 2
        assert do.run(fs, do.read(4 * PAGE, 0, file.fd)) == [data[: 4 * PAGE]]


def test_a_read_of_a_prefetch_fails_with_its_server_and_recovers(mount, data):
    fs = mount(process=True)
    with fs.open("f") as file:
        stop(fs.server_pid)
        prefetch(fs, file.fd, (0, 9000))
        os.kill(fs.server_pid, signal.SIGKILL)
        with pytest.raises(ConnectionResetError):
            do.run(fs, do.read(9000, 0, file.fd))
        fs.recover()
        prefetch(fs, file.fd, (0, 9000))
        assert do.run(fs, do.read(9000, 0, file.fd)) == [data[:9000]]


def test_a_silent_remote_holds_up_neither_a_close_nor_another_lanes_page(mount_url, site, data):
    site.put("g", data * 4)
    fs = mount_url(site.url, timeout_s=scaled(4, 10))
    [fd] = do.run(fs, do.open("g"))
    asked = []
    site.always = lambda event: (asked.append(event), site.silence(event))[1] if event.span.start > 100_000 else None
    try:
        prefetch(fs, fd, (8192, 4096), (300_000, 10))
        wait_until(lambda: asked)
        assert do.run(fs, do.read(9, 8192, fd), do.close(fd)) == [data[8192:8201], 0]
    finally:
        site.speak.set()


@cuda.jit
def read_and_prefetch(fs, fd, pages, out):
    """At each step some lanes prefetch for their own warp or the next, and the warp reads a page."""
    warp, steps = cuda.grid(1) // 32, pages.shape[1]
    for step in range(steps):
        if cuda.laneid % 8 == step % 8:
            gprefetch(
                fs, fd, pages[(warp + step % 2) % len(pages), (step + cuda.laneid // 8) % steps] * PAGE, PAGE + step % 2
            )
        cuda.syncwarp()
        gread(fs, fd, out[warp, step], pages[warp, step] * PAGE)


def crowd(fs, data, seed, warps, steps):
    pages = np.random.default_rng(seed).integers(0, len(data) // PAGE, (warps, steps))
    out = np.zeros((warps, steps, PAGE), np.uint8)
    with fs.open("f") as file:
        fs.launch(read_and_prefetch, warps // 4, 128, fs, file.fd, pages, out)
    assert (out == np.frombuffer(data, np.uint8, len(data) & -PAGE).reshape(-1, PAGE)[pages]).all(), "wrong bytes"
    assert_at_rest(fs)
    return fs.stats()


def crowd_on_schedule(mount, data, seed):
    with mount(seed=seed, slots=1 + seed % 2, stage_bytes=4 * PAGE, **SMALL) as fs:
        return crowd(fs, data, seed, 8, 8)


@pytest.fixture
def no_patience(mount, data, monkeypatch):
    """Any prefetch may take the slot of an unread one."""
    with mount(seed=0, **SMALL) as fs:
        crowd(fs, data, 0, 4, 1)  # It compiles the kernel while the library is whole.
    monkeypatch.setattr(prefetches, "_KEPT_NS", 0)


@pytest.mark.parametrize("seed", range(effort(3, 30)))
def test_any_schedule_of_prefetches_and_reads_gives_the_right_bytes(mount, data, no_patience, seed):
    assert crowd_on_schedule(mount, data, seed).read_ahead


def test_that_fails_if_a_reader_does_not_keep_its_slot(mount, data, no_patience, monkeypatch):
    monkeypatch.setattr(prefetches, "_READER", 0)
    with pytest.raises((AssertionError, TimeoutError)):
        for seed in range(30):
            crowd_on_schedule(mount, data, seed)


@pytest.mark.parametrize("warps", [4, scaled(8, 2048)])
def test_many_warps_prefetch_for_each_other(mount, tmp_path, warps):
    data = make_file(tmp_path / "f", scaled(1 << 17, 1 << 24)).tobytes()
    assert crowd(mount(**SMALL), data, 0, warps, scaled(8, 400_000 // max(warps, 16))).read_ahead
