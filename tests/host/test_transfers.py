"""`File.read`, `write`, `pread` and `pwrite`: their bytes, their order, and their coherence with kernels."""

import concurrent.futures
import errno
import os
import resource
import signal
import threading

import ml_dtypes
import numpy as np
import pytest
import script
from common_kernels import gread_one
from stores import hooked_store
from support import ON_GPU, UNTOUCHED, OnlyDlpack, make_file, random_bytes, scaled, to_numpy

import gpufs
from gpufs.device.entry import bulk
from gpufs.device.warp.linkage import device
from gpufs.host.files import native_reads, transfers
from rpc_server.wire.client import PrivateServer


@pytest.fixture(params=["host", "staged", pytest.param("gpu", marks=pytest.mark.gpu)])
def way(request):
    """The host moves the bytes; or a kernel does, for a store that passes no descriptor or for an array on the GPU."""
    return request.param


@pytest.fixture
def fs(mount, way):
    return mount(store=hooked_store(lambda offset, length: length)) if way == "staged" else mount()


@pytest.fixture
def place(way):
    return pytest.importorskip("cupy").asarray if way == "gpu" else np.array


def read(file, place, length, offset=0, skew=0):
    whole = place(np.full(length + 32, UNTOUCHED, np.uint8))
    count = file.read(whole[skew : skew + length], offset)
    got = to_numpy(whole)
    assert (np.delete(got, np.s_[skew : skew + count]) == UNTOUCHED).all()
    return got[skew : skew + count].tobytes()


def test_a_read_is_pread_and_caches_nothing(fs, tmp_path, place):
    size = scaled(300_000, 40_000_000)
    data = make_file(tmp_path / "f", size).tobytes()
    cases = [(size, 0, 0), (size, 4097, 3), (1, 5, 15), (511, 15, 1), (4096, size - 1808, 0), (0, 0, 0)]
    with fs.open("f") as file:
        for length, offset, skew in [*cases, (4096, size, 0), (4096, 1 << 40, 0), (8, 1 << 70, 0), (9, 0, 0)]:
            assert read(file, place, length, offset, skew) == data[offset:][:length]
    assert fs.stats().misses == 0


def test_a_write_is_in_the_hosts_file_when_it_returns(fs, tmp_path, place):
    data = random_bytes(scaled(200_001, 30_000_001))
    with fs.open("f", "w+") as file:
        assert file.write(place(data)[1:], 5000) == data.size - 1
        assert file.write(place(data)[:0], 1 << 40) == 0
        assert (tmp_path / "f").read_bytes() == bytes(5000) + data[1:].tobytes()
        assert file.size == 4999 + data.size


def test_offsets_past_32_bits(fs, tmp_path, place):
    marks = random_bytes(6000)
    with fs.open("f", "w+") as file:
        file.write(place(marks), (1 << 32) - 3000)
        assert read(file, place, 9000, (1 << 32) - 4000) == bytes(1000) + marks.tobytes()


@pytest.mark.parametrize("flags", [0, gpufs.O_NOSYNC], ids=["file", "scratch"])
def test_a_read_sees_dirty_bytes_and_holes(fs, place, flags):
    with fs.open("f", "w+", flags=flags) as file:
        script.run(fs, script.write(b"early", 100, file.fd), script.write(b"late", 50_000, file.fd))
        assert read(file, place, 20_000) == bytes(100) + b"early" + bytes(19_895)
        assert read(file, place, 100, 49_990) == bytes(10) + b"late"


def overwrite_what_is_cached_and_dirty(fs, tmp_path, place):
    model = bytearray(make_file(tmp_path / "f", 20_000))
    with fs.open("f", "r+") as file:
        gread_one(fs, file.fd, 0, 20_000)
        script.run(fs, script.write(b"k" * 200, 4000, file.fd))
        file.write(place(random_bytes(20_000, 1)), 4100)
        model[4000:4200], model[4100:] = b"k" * 200, random_bytes(20_000, 1).tobytes()
        assert gread_one(fs, file.fd, 0, 30_000) == model
    assert (tmp_path / "f").read_bytes() == model


def test_kernels_see_a_write_and_no_older_dirty_byte_undoes_it(fs, tmp_path, place):
    overwrite_what_is_cached_and_dirty(fs, tmp_path, place)


@device
def no_flush(fs, inode, offset, end):
    return 0


def test_that_test_fails_if_a_write_does_not_flush_first(mount, tmp_path, monkeypatch):
    monkeypatch.setattr(bulk, "flush_range", no_flush)
    with mount(seed=0) as fs, pytest.raises(AssertionError):
        overwrite_what_is_cached_and_dirty(fs, tmp_path, np.array)


def test_bytes_under_a_writable_view_are_read_and_written_in_the_cache(fs, tmp_path, place):
    make_file(tmp_path / "f", 4096)
    with fs.open("f", "r+") as file:
        script.run(fs, script.mmap(64, 0, gpufs.PROT_WRITE, file.fd), script.store(b"mapped"))
        file.write(place(np.frombuffer(b"host", np.uint8)), 6)
        assert read(file, place, 10) == b"mappedhost"
        fs.recover()
    assert (tmp_path / "f").read_bytes()[:10] == b"mappedhost"


@pytest.mark.parametrize("way", ["staged", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_kernels_read_takes_what_is_cached_from_the_cache(fs, tmp_path, place):
    data = make_file(tmp_path / "f", 40_960)
    with fs.open("f") as file:
        gread_one(fs, file.fd, 8192, 8192)
        before = fs.stats()
        assert read(file, place, 40_960) == data.tobytes()
        assert (fs.stats() - before).bytes_fetched == 40_960 - 8192


def test_a_file_that_another_program_cut_gives_a_short_count(fs, tmp_path, place):
    data = make_file(tmp_path / "f", 400_000)
    with fs.open("f") as file:
        os.truncate(tmp_path / "f", 150_001)
        assert read(file, place, 400_000) == data[:150_001].tobytes()


def test_futures_keep_their_order_and_outnumber_the_outcomes(fs, tmp_path, place):
    rounds = [(place(random_bytes(3000, seed)), place(np.zeros(3000, np.uint8))) for seed in range(scaled(6, 200))]
    with fs.open("f", "w+") as file:
        futures = [future for data, out in rounds for future in (file.pwrite(data, 7), file.pread(out, 7))]
        futures.append(file.pread(rounds[0][1], 3007))
    assert all(future.done() for future in futures)
    assert [future.get() for future in futures] == [3000] * 2 * len(rounds) + [0]
    assert all((data == out).all() for data, out in rounds)
    assert set(concurrent.futures.as_completed(futures)) == set(futures)


def test_a_read_waits_for_an_earlier_write_that_is_held_up(mount, monkeypatch):
    go, pwrite = threading.Event(), os.pwrite
    with mount().open("f", "w+") as file:
        monkeypatch.setattr(os, "pwrite", lambda *args: go.wait(20) and pwrite(*args))
        out = bytearray(3)
        write, reading = file.pwrite(b"new"), file.pread(out)
        with pytest.raises(TimeoutError):
            reading.result(0.3)
        assert not write.cancel()
        go.set()
        assert (reading.result(20), out) == (3, b"new")


def test_callbacks_may_wait_for_the_transfers_behind_theirs(mount, tmp_path, monkeypatch):
    make_file(tmp_path / "f", 8)
    fs, go, preadv, closed = mount(), threading.Event(), os.preadv, threading.Semaphore(0)
    files = [fs.open("f") for _ in range(20)]
    monkeypatch.setattr(os, "preadv", lambda *args: go.wait(20) and preadv(*args))
    for file in files:
        file.pread(bytearray(8)).add_done_callback(lambda _, file=file: (file.close(), closed.release()))
    go.set()
    assert all(closed.acquire(timeout=20) for _ in files)


def test_work_is_done_once_if_no_thread_can_start(mount, tmp_path, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    with mount().open("f", "w+") as file:
        with monkeypatch.context() as patch:
            patch.setattr(threading.Thread, "start", refuse)
            assert file.pwrite(b"old").result() == 3
        file.write(b"new")
        file.pread(bytearray(3)).result()
    assert (tmp_path / "f").read_bytes() == b"new"


def test_a_stalled_server_costs_queued_writes_one_timeout(mount, monkeypatch):
    def stall(*arguments):
        asked.append(arguments)
        raise TimeoutError(errno.ETIMEDOUT, "stalled")

    fs, asked = mount(), []
    with fs.open("f", "w") as file:
        monkeypatch.setattr(fs._parts.link.server, "borrow", stall)
        assert all(isinstance(write.exception(), TimeoutError) for write in [file.pwrite(b"x") for _ in range(4)])
        assert len(asked) == 1
        fs.recover()


def test_an_io_error_names_the_file_and_leaves_the_mount_usable(mount, tmp_path):
    def fail_early(offset, length):
        if offset < 8192:
            raise OSError(errno.EIO, "")
        return length

    fs = mount(store=hooked_store(fail_early, fail_early))
    out = pytest.importorskip("cupy").zeros(100, "u1") if ON_GPU else np.zeros(100, "u1")
    data = make_file(tmp_path / "f", 10_000)
    with fs.open("f", "r+") as file:
        for call in (file.read, file.write, lambda out: file.pwrite(out).result()):
            with pytest.raises(OSError, match=r"Input/output error: 'f'"):
                call(out)
        assert file.read(out, 9000) == 100
        assert (to_numpy(out) == data[9000:9100]).all()
    for turn, name in enumerate(["fsync", "close", "synchronize", "flush", "close"]):
        file = fs.open("f", "r+")
        (file.pwrite if turn % 2 else file.pread)(out)
        with pytest.raises(OSError, match="Input/output"):
            getattr(file if turn < 2 else fs, name)()
        file.close()


def test_the_bytes_before_a_failure_of_the_hosts_write_are_counted(mount):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    with mount().open("f", "w") as file:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 32, limits[1]))
        try:
            with pytest.raises(OSError, match="write: File too large: 'f'"):
                file.write(bytes(100), (1 << 32) - 10)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            signal.signal(signal.SIGXFSZ, handler)
        assert file.size == 1 << 32


def test_the_host_moves_its_own_arrays_in_steps_and_follows_a_renamed_file(mount, tmp_path, monkeypatch):
    for module in (transfers, native_reads):
        monkeypatch.setattr(module, "STEP_BYTES", 100_000)
    fs, data = mount(process=PrivateServer), random_bytes(5_000_000)
    with fs.open("f", "w+") as file:
        os.rename(tmp_path / "f", tmp_path / "g")
        before, descriptors = fs.stats(), os.listdir("/proc/self/fd")
        file.write(data)
        assert read(file, np.array, 6_000_000, 3) == data[3:].tobytes()
        assert (fs.stats() - before).requests == 0
        assert len(os.listdir("/proc/self/fd")) <= len(descriptors)
        os.kill(fs.server_pid, signal.SIGKILL)
        os.waitid(os.P_PID, fs.server_pid, os.WEXITED | os.WNOWAIT)
        with pytest.raises(ConnectionResetError, match="recover"):
            file.write(data)
        fs.recover()
        with pytest.raises(OSError, match="Stale"):
            file.write(data)
        with pytest.raises(OSError, match="replaced"):
            file.close()


@pytest.mark.parametrize(
    "make",
    [
        lambda data: data.view(ml_dtypes.bfloat16).reshape(2, -1),
        lambda data: data.view(ml_dtypes.float8_e4m3fn),
        lambda data: data.view(bool),
        lambda data: data.view(">f8")[None, :, None],
        lambda data: data.view("M8[s]"),
        lambda data: data.view([("a", "i2"), ("b", "f4", 3), ("c", "S2")]),
        lambda data: data.view("V64").reshape(()),
        lambda data: data.data,
        lambda data: OnlyDlpack(data.view("f4").reshape(4, 4)),
    ],
)
def test_any_dtype_and_any_protocol_keeps_its_bytes(mount, tmp_path, make):
    data, out = random_bytes(64), np.zeros(64, np.uint8)
    with mount().open("f", "w+") as file:
        assert file.write(make(data)) == file.read(make(out)) == 64
    assert (tmp_path / "f").read_bytes() == data.tobytes() == out.tobytes()


def test_bad_arguments_are_refused_before_any_io(mount, tmp_path):
    fs, square = mount(), np.ones((4, 4))
    with fs.open("f", "w+") as file:
        for call in (file.read, file.write, file.pread, file.pwrite):
            for strided in (square.T, square[:, ::2], square[::-1], OnlyDlpack(square.T)):
                with pytest.raises(ValueError, match="contiguous in C order"):
                    call(strided)
            for wrong, message in (([1, 2], "not list"), ("text", "not str"), (np.array([None]), "Python objects")):
                with pytest.raises(TypeError, match=message):
                    call(wrong)
            with pytest.raises(ValueError, match="negative"):
                call(square, -1)
            with pytest.raises(TypeError, match="whole number"):
                call(square, 1.0)
        with pytest.raises(ValueError, match="read-only"):
            file.read(b"constant")
        with pytest.raises(OSError, match="too large"):
            file.write(square, 1 << 62)
    with pytest.raises(ValueError, match="closed"):
        file.read(square)
    with fs.open("f") as file, pytest.raises(OSError, match="not open for writing"):
        file.write(square)
    with fs.open("f", "w") as file, pytest.raises(OSError, match="not open for reading"):
        file.read(square)
    assert (tmp_path / "f").read_bytes() == b""
