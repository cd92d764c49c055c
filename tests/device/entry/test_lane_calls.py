"""The calls that any lanes make, each with its own arguments."""

import errno
import os
import random
import signal
import threading

import numpy as np
import pytest
from lanes import GLOBAL, IDLE, LOCAL, SHARED, gather, prefetch, read_row, run, scatter, write_row
from numba import cuda
from stores import SettledStore, hooked_store
from support import make_file, random_bytes, scaled, stop

from gpufs import O_NOCACHE, ggather, gread_row, gscatter, gwrite_row
from gpufs.device.io import read, write
from gpufs.device.layout import MOST_PREFETCHES
from gpufs.device.values import Span
from gpufs.device.warp.linkage import device

PAGE = 512
WAYS_TO_READ = {"cached": {}, "uncached": {"flags": O_NOCACHE}, "pinned": {"pin": True}}
any_way = pytest.mark.parametrize("way", WAYS_TO_READ.values(), ids=WAYS_TO_READ)
cached_or_not = pytest.mark.parametrize("flags", [0, O_NOCACHE])


@pytest.fixture
def fs(mount):
    return mount(page_bytes=PAGE, cache_bytes=64 * PAGE, stage_bytes=32 * PAGE)


def some_buffer(chance):
    """A length, a space and a skew."""
    space = chance.choice([GLOBAL, GLOBAL, SHARED, LOCAL])
    lengths = [0, 1, 15, 16, 100, 160, 240] + ([511, 512, 4097, 20_000] if space == GLOBAL else [])
    return chance.choice(lengths), space, chance.choice([0, 0, 4, chance.randrange(16)])


@any_way
@pytest.mark.parametrize("share", [1, 0.5, 0.1])
def test_any_lanes_read_what_pread_would(fs, tmp_path, way, share):
    chance = random.Random(share)
    contents = [make_file(tmp_path / name, 100_000, seed).tobytes() for seed, name in enumerate("ab")]
    with fs.open("a", **way) as first, fs.open("b") as second:
        calls, expected = [], []
        for _ in range(scaled(128, 8192)):
            which, offset = chance.random() < 0.2, chance.choice([chance.randrange(101_000), 99_990, 512, 2**40])
            length, space, skew = some_buffer(chance)
            takes_part = chance.random() < share
            calls.append(gather((first, second)[which].fd, offset, length, space, skew) if takes_part else IDLE)
            expected.append(contents[which][offset : offset + length] if takes_part else 0)
        assert run(fs, calls) == expected


@cached_or_not
@pytest.mark.parametrize("share", [1, 0.3])
def test_any_lanes_write_what_pwrite_would(fs, tmp_path, flags, share):
    chance = random.Random(share)
    expected = bytearray(make_file(tmp_path / "f", 30_000))
    with fs.open("f", "r+", flags=flags) as file:
        calls, offset = [], 0
        for seed in range(scaled(96, 4096)):
            length, space, skew = some_buffer(chance)
            data, offset = random_bytes(length, seed).tobytes(), offset + chance.choice([0, 0, 1, 700])
            calls.append(scatter(file.fd, offset, data, space, skew) if chance.random() < share else IDLE)
            if calls[-1].buf:
                expected += bytes(max(0, offset - len(expected)))
                expected[offset : offset + length] = data
                offset += length
        chance.shuffle(calls)
        assert run(fs, calls) == [len(call.buf) for call in calls]
        assert file.size == len(expected)
    assert (tmp_path / "f").read_bytes() == expected


@cached_or_not
def test_lanes_write_and_read_across_2_to_the_31_and_32(fs, tmp_path, flags):
    marks = {(1 << 31) - 3: b"at 2^31", (1 << 32) - 3: b"at 2^32"}
    with fs.open("f", "w+", flags=flags) as file:
        assert run(fs, [scatter(file.fd, offset, mark) for offset, mark in marks.items()]) == [7, 7]
    fs.invalidate()
    with fs.open("f", flags=flags) as file, (tmp_path / "f").open("rb") as host:
        assert run(fs, [gather(file.fd, offset, 7) for offset in marks]) == list(marks.values())
        assert [os.pread(host.fileno(), 7, offset) for offset in marks] == list(marks.values())


@cuda.jit
def write_literals(fs, fd, array):
    lane = cuda.laneid
    if lane < 3:
        gscatter(fs, fd, offset=4 * lane, buf="é, ")
    elif lane == 7:
        gwrite_row(fs, a=array, i=1, buf="é, ")


def test_a_lanes_write_takes_a_literal_and_arguments_by_name(fs, tmp_path):
    with fs.open("f", "w") as file, fs.array("rows", mode="w+", dtype=np.uint8, shape=(3, 4)) as array:
        fs.launch(write_literals, 1, 32, fs, file.fd, array)
    assert (tmp_path / "f").read_text("utf-8") == "é, é, é, "
    assert (tmp_path / "rows").read_bytes() == bytes(4) + "é, ".encode() + bytes(4)


@cuda.jit
def gather_rows(fs, fd, offsets, out):
    lane = cuda.grid(1)
    if lane < len(offsets):
        ggather(fs, fd, out[lane], offsets[lane])


def costs(fs, file, data, offsets, length):
    before, out = fs.stats(), np.zeros((len(offsets), length), np.uint8)
    fs.launch(gather_rows, 1, 32, fs, file.fd, np.array(offsets), out)
    assert (out == [data[offset : offset + length] for offset in offsets]).all()
    change = fs.stats() - before
    return change.requests, change.misses, change.bytes_fetched


@pytest.mark.parametrize("lanes", [32, 20])
def test_a_warps_misses_travel_as_one_request_and_lanes_share_a_page(mount, tmp_path, lanes):
    fs, data = mount(page_bytes=PAGE), make_file(tmp_path / "f", 200 * PAGE)
    with fs.open("f") as file:
        assert costs(fs, file, data, [lane * 3 * PAGE for lane in range(lanes)], 16) == (1, lanes, lanes * PAGE)
        assert costs(fs, file, data, [(1 + lane % 2) * PAGE + lane for lane in range(lanes)], 16) == (1, 2, 2 * PAGE)
        assert costs(fs, file, data, [lane * 3 * PAGE + 7 for lane in range(lanes)], 16) == (0, 0, 0)


def test_uncached_rows_move_only_their_own_bytes(fs, tmp_path):
    data = make_file(tmp_path / "f", 100_000)
    with fs.open("f", flags=O_NOCACHE) as file:
        assert costs(fs, file, data, range(5, 96_000, 3000), 160) == (1, 0, 32 * 160)


@cuda.jit
def gather_from_two_mounts(first, second, first_fd, second_fd, out):
    fs, fd = (first, first_fd) if cuda.laneid % 2 else (second, second_fd)
    ggather(fs, fd, out[cuda.laneid], cuda.laneid * 64)


def test_lanes_may_name_different_mounts(mount, tmp_path):
    contents = [make_file(tmp_path / name, 2048, seed).reshape(32, 64) for seed, name in enumerate("ab")]
    first, second, out = mount(), mount(), np.zeros((32, 64), np.uint8)
    with first.open("a") as a, second.open("b") as b:
        first.launch(gather_from_two_mounts, 1, 32, first, second, a.fd, b.fd, out)
    assert (out[1::2] == contents[0][1::2]).all() and (out[::2] == contents[1][::2]).all()


def test_one_lanes_error_is_its_own(fs, tmp_path):
    data = make_file(tmp_path / "f", 1000).tobytes()
    with fs.open("f") as file:
        calls = [gather(file.fd, 1, 9), gather(file.fd, -1, 9), gather(12345, 0, 9), scatter(file.fd, 0, b"x")]
        results = run(fs, [*calls, gather(file.fd, 600, 9)], check=False)
        assert results == [data[1:10], -errno.EINVAL, -errno.EBADF, -errno.EBADF, data[600:609]]
        with pytest.raises(OSError, match=r"ggather|gscatter"):
            fs.synchronize()


@cached_or_not
def test_a_failed_read_fails_only_the_lanes_that_wanted_it(mount, tmp_path, flags):
    def fail_page_three(offset, length):
        if offset < 4 * PAGE and offset + length > 3 * PAGE:
            raise OSError(errno.EIO, "")
        return length

    fs, data = mount(page_bytes=PAGE, store=hooked_store(on_read=fail_page_three)), make_file(tmp_path / "f", 9 * PAGE)
    with fs.open("f", flags=flags) as file:
        results = run(fs, [gather(file.fd, page * PAGE, 9) for page in (1, 3, 5, 3)], check=False)
        assert results == [data[PAGE:][:9].tobytes(), -errno.EIO, data[5 * PAGE :][:9].tobytes(), -errno.EIO]
        with pytest.raises(OSError, match="ggather") as caught:
            fs.synchronize()
    assert (caught.value.errno, caught.value.filename) == (errno.EIO, "f")


@cuda.jit
def double_rows(fs, source, target, ids):
    row = cuda.local.array(5, np.float32)
    thread = cuda.grid(1)
    if thread < len(ids) and gread_row(fs, source, ids[thread], row) > 0:
        for column in range(5):
            row[column] *= 2
        gwrite_row(fs, target, thread, row)


@pytest.mark.parametrize("cache", [True, False])
def test_arrays_are_kernel_arguments(fs, tmp_path, cache):
    table = np.random.default_rng(0).random((1000, 5), np.float32)
    ids = np.random.default_rng(1).integers(0, 1000, scaled(70, 70_000), np.int32)
    np.save(tmp_path / "in.npy", table)
    shape = len(ids), 5
    target = fs.array("out.npy", mode="w+", dtype=np.float32, shape=shape, cache=cache)
    with fs.array("in.npy", cache=cache) as source, target:
        fs.launch(double_rows, -(-len(ids) // 64), 64, fs, source, target, ids)
    assert (np.load(tmp_path / "out.npy") == 2 * table[ids]).all()


@pytest.mark.parametrize("row", [-1, 10, 2**62])
def test_a_row_outside_its_array_is_erange(fs, tmp_path, row):
    data = make_file(tmp_path / "f", 200).tobytes()
    with fs.array("f", mode="r+", dtype=np.uint8, shape=(10, 8), offset=16) as array:
        calls = [read_row(array, row, 8), read_row(array, 9, 12), write_row(array, row, bytes(8))]
        assert run(fs, calls, check=False) == [-errno.ERANGE, data[88:96], -errno.ERANGE]
        with pytest.raises(IndexError, match=f"no row {row}"):
            fs.synchronize()
    assert (tmp_path / "f").read_bytes() == data


def test_a_row_call_refuses_a_small_buffer_a_descriptor_and_a_closed_array(fs, tmp_path):
    make_file(tmp_path / "f", 80)
    with fs.array("f", dtype=np.uint8, shape=(10, 8)) as array, fs.open("f") as file:
        handle = int(array)
        with pytest.raises(OSError, match="smaller than one row"):
            run(fs, [read_row(array, 0, 7)])
        with pytest.raises(OSError, match="not an open array"):
            run(fs, [read_row(file.fd, 0, 8)])
    with pytest.raises(OSError, match="not an open array"):
        run(fs, [read_row(handle, 0, 8)])


def test_a_prefetch_never_waits_even_for_a_stopped_server(mount, tmp_path):
    fs, data = mount(process=True), make_file(tmp_path / "f", 1 << 20).tobytes()
    with fs.open("f") as file:
        before = fs.stats()
        hints = [prefetch(file.fd, offset * 999, 2**62 if offset % 2 else 10) for offset in range(scaled(1200, 10**5))]
        stop(fs.server_pid)
        try:
            assert not any(run(fs, hints))
        finally:
            os.kill(fs.server_pid, signal.SIGCONT)
        assert 0 < (fs.stats() - before).requests <= MOST_PREFETCHES
        assert run(fs, [gather(file.fd, 5000, 9)]) == [data[5000:5009]]
        assert run(fs, [prefetch(file.fd, -1, 1), prefetch(999, 0, 1)], check=False) == [-errno.EINVAL, -errno.EBADF]
        with pytest.raises(OSError, match="gprefetch"):
            fs.synchronize()


@cached_or_not
def test_rows_of_a_file_that_is_truncated_and_regrown_are_short_or_right(mount, tmp_path, flags):
    fs = mount(process=True, page_bytes=PAGE, cache_bytes=64 * PAGE)
    data, done = make_file(tmp_path / "f", 1 << 20).tobytes(), threading.Event()

    def churn():
        chance = random.Random(0)
        with (tmp_path / "f").open("r+b", buffering=0) as file:
            while not done.wait(0.0005):
                size = file.truncate(chance.randrange(len(data)))
                done.wait(0.0005)
                os.pwrite(file.fileno(), data[size:], size)

    chance, lengths = random.Random(1), set()
    with fs.open("f", flags=flags) as file:
        thread = threading.Thread(target=churn)
        thread.start()
        try:
            for _ in range(scaled(4, 20)):
                offsets = [chance.randrange(len(data) - 160) for _ in range(scaled(256, 20_000))]
                for offset, row in zip(offsets, run(fs, [gather(file.fd, at, 160) for at in offsets]), strict=True):
                    assert row == data[offset : offset + len(row)]
                    lengths.add(len(row))
        finally:
            done.set()
            thread.join()
    assert {0, 160} <= lengths


def share_pages(mount, folder, seed):
    """The lanes of several warps write, then read, the bytes of the same few pages."""
    fs = mount(seed=seed, store=SettledStore, page_bytes=PAGE, cache_bytes=64 * PAGE, slots=2)
    make_file(folder / "f", 96 * 40, seed)
    data, cells = random_bytes(96 * 40, 100 + seed).tobytes(), random.Random(seed).sample(range(0, 96 * 40, 40), 96)
    try:
        with fs.open("f", "r+") as file:
            run(fs, [scatter(file.fd, at, data[at : at + 40]) for at in cells])
            assert run(fs, [gather(file.fd, at, 40) for at in cells]) == [data[at : at + 40] for at in cells], "wrong"
        assert (folder / "f").read_bytes() == data, "wrong"
    finally:
        fs.close(discard=True)


def test_lanes_of_many_warps_share_pages(mount, tmp_path):
    for seed in range(6):
        share_pages(mount, tmp_path, seed)


@pytest.mark.parametrize("module", [read, write])
def test_sharing_pages_notices_a_lane_that_follows_the_wrong_owner(mount, tmp_path, monkeypatch, module):
    share_pages(mount, tmp_path, 0)  # The kernel is compiled for a GPU now, while the library is whole.
    real = module.owner_of
    careless = device(lambda fs, file, piece: real(fs, file, Span(piece.buffer, piece.offset >> 1, piece.length)))
    monkeypatch.setattr(module, "owner_of", careless)
    with pytest.raises(AssertionError, match="wrong"):
        share_pages(mount, tmp_path, 0)
