"""Appends by more than one mount or program: every record is there, or the second appender is refused."""

import errno
import fcntl
import os
import random

import lanes
import pytest
import script as do
from script import run, run_on, run_warps, take_error
from support import effort, scaled

from gpufs import O_CREAT, O_NOCACHE, O_NOSYNC, O_RDWR, O_WRONLY
from gpufs.device.files import appends
from gpufs.device.layout import MAX_FILE_BYTES
from gpufs.device.warp.linkage import device


@pytest.fixture
def log(tmp_path):
    (tmp_path / "log").write_bytes(b"0")
    return tmp_path / "log"


@pytest.mark.parametrize("flag", [0, O_NOCACHE])
def test_a_second_appender_is_refused_until_the_first_has_closed(mount, log, flag):
    first, second = mount(), mount()
    [one], [two], [reader] = (
        run(fs, do.open("log", flags)) for fs, flags in ((first, O_WRONLY | flag), (second, O_WRONLY), (first, 0))
    )
    assert run(first, do.append(b"a", one), do.fsync(one)) == [1, 0]
    assert run(second, do.append(b"x", two), do.write(b"!", 0, two), check=False) == [-errno.EBUSY, 1]
    assert take_error(second).errno == errno.EBUSY
    assert run(first, do.append(b"b", one), do.close(one)) == [2, 0]
    assert run(second, do.append(b"c", two), do.close(two)) == [3, 0]
    assert run_on(first, "log", O_WRONLY, do.append(b"d")) == [4]
    run(first, do.close(reader))
    assert log.read_bytes() == b"!abcd"


def test_a_program_may_append_before_the_first_append_and_after_a_sync(fs, log):
    with fs.open("log", "r+") as file, log.open("ab", buffering=0) as other:
        for _ in range(2):
            other.write(b"h")
            run(fs, do.append(b"g", file.fd), do.fsync(file.fd))
    assert log.read_bytes() == b"0hghg"


@pytest.mark.parametrize("kind", [fcntl.LOCK_EX, fcntl.LOCK_SH])
def test_under_a_programs_own_lock_one_mount_can_append_and_a_second_cannot(mount, log, kind):
    first, second = mount(), mount()
    with log.open("r+b") as other:
        fcntl.lockf(other, kind)
        fd, offset = run(first, do.open("log", O_WRONLY), do.append(b"a"))
        assert run(second, do.open("log", O_WRONLY), do.append(b"x"), do.close(), check=False)[1] == -errno.EBUSY
        take_error(second)
        assert (offset, run(first, do.close(fd)), run_on(second, "log", O_WRONLY, do.append(b"b"))) == (1, [0], [2])


def test_appends_and_syncs_leave_the_files_pages_cached(fs, log):
    log.write_bytes(bytes(4 * do.PAGE))
    with fs.open("log", "r+") as file:
        run(fs, do.read(4 * do.PAGE, 0, file.fd))
        misses = fs.stats().misses
        for _ in range(2):
            run(fs, do.append(b"a", file.fd), do.fsync(file.fd), do.read(4 * do.PAGE, 0, file.fd))
        assert fs.stats().misses == misses


@pytest.mark.parametrize("seed", range(effort(4, 30)))
def test_an_open_that_finds_a_log_cut_lets_no_appends_overlap(mount, log, seed):
    fs = mount(seed=seed)
    [fd] = run(fs, do.open("log", O_WRONLY))
    run(fs, do.append(b"." * 4096, fd), do.fsync(fd), do.append(b"." * 8, fd), do.fsync(fd), do.append(b".", fd))
    os.truncate(log, 0)
    records = [[b"%d:%02d\n" % (warp, number) for number in range(16)] for warp in range(5)]
    run_warps(fs, [*([do.append(record, fd) for record in own] for own in records), [do.open("log"), do.close()]])
    run(fs, do.close(fd))
    assert [record for own in records for record in own if record not in log.read_bytes()] == []


def append_by_lanes(fs, folder, seed, threads, flag=0):
    """Lanes append records of any size to two files, or do nothing. Each must be at its offset, with no gaps."""
    chance, starts = random.Random(seed), {"a": b"", "b": b"begun"}
    for name, start in starts.items():
        (folder / name).write_bytes(start)
    with fs.open("a", "r+", flags=flag) as first, fs.open("b", "r+") as second:
        names, calls = {first.fd: "a", second.fd: "b"}, []
        for _ in range(threads):
            size = chance.choice([0, 16, 16, chance.randrange(200), 5000 * (chance.random() < 0.05)])
            space = chance.choice([lanes.GLOBAL, lanes.SHARED, lanes.LOCAL]) if size < 200 else lanes.GLOBAL
            call = lanes.append(chance.choice(list(names)), chance.randbytes(size), space)
            calls.append(call if chance.random() < 0.7 else lanes.IDLE)
        offsets = lanes.run(fs, calls)
    for fd, name in names.items():
        own = sorted((offset, call.buf) for offset, call in zip(offsets, calls, strict=True) if call.handle == fd)
        data = (folder / name).read_bytes()
        assert data == starts[name] + b"".join(record for _, record in own)
        assert all(data[offset : offset + len(record)] == record for offset, record in own)


@pytest.mark.parametrize("flag", [0, O_NOCACHE])
def test_each_lane_appends_to_a_range_of_its_own(mount, tmp_path, flag):
    append_by_lanes(mount(cache_bytes=64 * 512, page_bytes=512), tmp_path, 0, scaled(150, 50_000), flag)


@pytest.mark.parametrize("seed", range(effort(2, 20)))
def test_lanes_appends_never_overlap_in_any_schedule(mount, tmp_path, seed):
    append_by_lanes(mount(seed=seed, cache_bytes=64 * 512, page_bytes=512, slots=2), tmp_path, seed, 128)


def test_that_fails_if_lanes_take_no_account_of_each_other(mount, tmp_path, monkeypatch):
    append_by_lanes(mount(seed=0), tmp_path, 0, 1)  # It compiles the kernel while the library is whole.
    monkeypatch.setattr(appends, "prefix_sum", device(lambda fs, length: (0, length)))
    with pytest.raises(AssertionError):
        append_by_lanes(mount(seed=0), tmp_path, 0, 64)


def test_a_lone_lane_is_refused_by_another_appender_and_finds_the_end_after_it(mount, log):
    first, second = mount(), mount()
    [one], [two] = (run(fs, do.open("log", O_WRONLY)) for fs in (first, second))
    assert run(first, do.append(b"a", one)) == [1]
    call = [lanes.IDLE] * 7 + [lanes.append(two, b"b")]
    assert lanes.run(second, call, check=False)[7] == -errno.EBUSY
    assert "gappend_lane" in str(take_error(second))
    run(first, do.close(one))
    assert lanes.run(second, call)[7] == 2
    run(second, do.close(two))
    assert log.read_bytes() == b"0ab"


def test_a_lone_lane_writes_back_and_follows_a_log_that_was_cut(fs, log):
    with fs.open("log", "r+") as file:
        run(fs, do.append(b"." * 5000, file.fd), do.fsync(file.fd), do.write(b"ab", 0, file.fd))
        os.truncate(log, 1)
        assert lanes.run(fs, [lanes.IDLE] * 31 + [lanes.append(file.fd, b"c")])[31] == 2
    assert log.read_bytes() == b"abc"


def test_lanes_cannot_grow_a_file_past_the_limit(fs):
    fd, _ = run(fs, do.open("s", O_RDWR | O_CREAT | O_NOSYNC), do.write(b"x", MAX_FILE_BYTES - 101))
    offsets = lanes.run(fs, [lanes.append(fd, b"a" * 50)] * 32, check=False)
    assert sorted(offsets) == [-errno.EFBIG] * 30 + [MAX_FILE_BYTES - 100, MAX_FILE_BYTES - 50]
    assert take_error(fs).errno == errno.EFBIG
    assert run(fs, do.size(fd), do.unlink("s"), do.close(fd)) == [MAX_FILE_BYTES, 0, 0]
