"""A kernel that takes several mounts is a call on each of them."""

import contextlib
import errno
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import pytest
from numba import cuda
from signals import Raised, Step, raise_error
from support import ON_GPU, effort, make_file, random_bytes, stop, wait_until

import gpufs
from gpufs import O_CREAT, O_WRONLY, gclose, gopen, gread, gread_row, gwrite, threads
from gpufs.cuda.programs import compile_program
from gpufs.device.warp.primitives import clock_ns, sleep_ns
from gpufs.host.launches import USERS
from gpufs.sim import Simulator

PIECE = 1000
SLOW_CYCLES = 200_000_000
PATIENCE_S = 20


@cuda.jit
def copy(source, source_fd, target, target_fd):
    """Each block, of one warp, copies a piece."""
    piece = cuda.shared.array(PIECE, np.uint8)
    gread(source, source_fd, piece, cuda.blockIdx.x * PIECE)
    gwrite(target, target_fd, piece, cuda.blockIdx.x * PIECE)


class Pair(NamedTuple):
    """Two mounts with a file open in each, and the bytes of the first file."""

    source: Any
    read: Any
    target: Any
    written: Any
    data: bytes

    def copy(self, on=None, blocks=4, **options):
        arguments = self.source, self.read.fd, self.target, self.written.fd
        (self.source if on is None else on).launch(copy, blocks, 32, *arguments, **options)


@pytest.fixture
def pair_of(tmp_path):
    def make(source, target):
        data = make_file(tmp_path / "in", 4 * PIECE).tobytes()
        return Pair(source, source.open("in"), target, target.open("out", "w"), data)

    return make


@pytest.fixture
def pair(mount, pair_of):
    return pair_of(mount(), mount())


def in_thread(work, *arguments):
    """Start work in a thread that cannot keep the tests from ending."""
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread


@contextlib.contextmanager
def held_launch(pair):
    """Keep a launch on the source just short of its kernel, for the length of the block."""
    backend, has_come, may_go = pair.source._parts.backend, threading.Event(), threading.Event()
    launch = backend.launch

    def held(*arguments, **options):
        has_come.set()
        assert may_go.wait(PATIENCE_S)
        launch(*arguments, **options)

    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(2) as pool:
        patch.setattr(backend, "launch", held)
        launched = pool.submit(pair.copy)
        try:
            assert has_come.wait(PATIENCE_S)
            yield pool, launched
        finally:
            may_go.set()


@pytest.mark.parametrize("on", ["source", "target"])
def test_either_mount_launches_a_copy_between_them(pair, tmp_path, on):
    pair.copy(getattr(pair, on))
    pair.target.flush()
    assert (tmp_path / "out").read_bytes() == pair.data


@cuda.jit
def download(remote, local):
    source, target = gopen(remote, "f", gpufs.O_RDONLY), gopen(local, "out", O_WRONLY | O_CREAT)
    piece = cuda.shared.array(PIECE, np.uint8)
    count = gread(remote, source, piece, cuda.blockIdx.x * PIECE)
    gwrite(local, target, piece[:count], cuda.blockIdx.x * PIECE)
    gclose(remote, source)
    gclose(local, target)


@pytest.mark.parametrize("seed", [None] if ON_GPU else [None, 1])
def test_a_kernel_reads_a_url_and_writes_a_local_file(mount, mount_url, site, tmp_path, seed):
    site.put("f", data := random_bytes(5500).tobytes())
    remote, local = mount_url(site.url), mount(seed=seed)
    for fs in (remote, local):
        (tmp_path / "out").write_bytes(b"")
        fs.launch(download, 6, 32, remote, local)
        assert (tmp_path / "out").read_bytes() == data


class Table(NamedTuple):
    fs: Any
    rows: Any


@cuda.jit
def first_rows(tables, out):
    gread_row(tables[0].fs, tables[0].rows, 0, out[0, cuda.laneid])
    gread_row(tables[1].fs, tables[1].rows, cuda.laneid, out[1, cuda.laneid])


def test_mounts_and_arrays_are_found_in_tuples_by_a_mount_that_is_not_among_them(mount, tmp_path):
    np.save(tmp_path / "t.npy", rows := np.arange(62).reshape(31, 2))
    tables, out = tuple(Table(fs, fs.array("t.npy")) for fs in (mount(), mount())), np.zeros((2, 32, 2), np.int64)
    with pytest.raises(OSError, match="gread_row") as caught:
        mount().launch(first_rows, 1, 32, tables, out)
    assert caught.value.filename == "t.npy"
    assert (out[0] == rows[0]).all() and (out[1, :31] == rows).all()


def test_the_launch_raises_each_mounts_error_and_leaves_none(mount, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "out").mkdir()
    source, target = mount(root=tmp_path / "in"), mount(root=tmp_path / "out")
    for fs, other, first, second in ((source, target, "gread", "gwrite"), (target, source, "gwrite", "gread")):
        with pytest.raises(OSError, match=f"^.Errno {errno.EBADF}. {first}") as caught:
            fs.launch(copy, 1, 32, source, 5, target, 5)
        whose, also = caught.value.__notes__
        assert fs.root in whose and other.root in also and second in also
        source.synchronize()
        target.synchronize()


def test_the_other_mounts_error_is_raised_alone_or_left_for_it(pair):
    arguments = pair.source, pair.read.fd, pair.target, 5
    with pytest.raises(OSError, match="gwrite"):
        pair.source.launch(copy, 1, 32, *arguments)
    pair.source.launch(copy, 1, 32, *arguments, check=False)
    pair.source.synchronize()
    with pytest.raises(OSError, match="gwrite"):
        pair.target.synchronize()


def test_a_closed_mount_its_array_and_a_file_itself_are_refused(pair):
    array = pair.target.array("in", dtype=np.uint8)
    with pytest.raises(TypeError, match="pass its fd"):
        pair.source.launch(copy, 1, 32, pair.source, pair.read.fd, pair.target, pair.written)
    pair.target.close()
    for closed in (pair.target, array, (1, (pair.target,))):
        with pytest.raises(ValueError, match=r"arguments need <gpufs.Mount .*: the mount is closed"):
            pair.source.launch(copy, 1, 32, pair.source, pair.read.fd, closed, 5)
    with pytest.raises(ValueError, match=r"^the mount is closed"):
        pair.target.launch(copy, 1, 32, pair.source, pair.read.fd, pair.target, 5)


def test_a_mount_on_another_device_is_refused(mount, pair_of, monkeypatch):
    pair = pair_of(mount(), mount(seed=0))
    if not ON_GPU:
        monkeypatch.setattr(gpufs.Mount, "device", property(lambda fs: 0 if fs is pair.source else "sim"))
    for fs in (pair.source, pair.target):
        with pytest.raises(ValueError, match="mount them on the same device"):
            pair.copy(fs)


WAITS = {
    "close": lambda pair: pair.target.close(),
    "recover": lambda pair: pair.target.recover(),
    "File.close": lambda pair: pair.written.close(),
    "File.fsync": lambda pair: pair.written.fsync(),
}


@pytest.mark.parametrize("call", ["recover", "File.close", "File.fsync"])
def test_the_other_mount_waits_for_a_launch_under_way(pair, tmp_path, call):
    pair.copy(blocks=1)
    with held_launch(pair) as (pool, launched):
        waiting = pool.submit(WAITS[call], pair)
        assert not wait([waiting], 0.1).done
    assert (waiting.result(), launched.result()) == (None, None)
    if call == "recover":
        pair.target.flush()
    assert (tmp_path / "out").read_bytes() == pair.data


def test_the_other_mounts_close_waits_for_a_launch_which_then_starts_no_kernel(pair, tmp_path):
    pair.copy(blocks=1)
    with held_launch(pair) as (pool, launched):
        closing = pool.submit(pair.target.close)
        wait_until(lambda: pair.target.closed)
        assert not wait([closing], 0.1).done
    closing.result()
    with pytest.raises(ValueError, match="the mount is closed"):
        launched.result()
    assert (tmp_path / "out").read_bytes() == pair.data[:PIECE]


def test_each_mount_follows_a_launch_that_does_not_wait(pair):
    pair.copy(wait=False)
    for fs in (pair.source, pair.target):
        assert (fs._parts.launches.owners(), fs._parts.launches.unseen) == ({USERS}, set())


@pytest.mark.gpu
@pytest.mark.parametrize("call", ["flush", "close", "File.fsync", "File.close"])
def test_the_other_mount_writes_back_what_a_queued_kernel_is_yet_to_write(pair, tmp_path, torch, call):
    side = torch.cuda.Stream()
    pair.copy(blocks=1)  # The first launch of a kernel may wait for the GPU.
    with torch.cuda.stream(side):
        torch.cuda._sleep(SLOW_CYCLES)
    pair.copy(stream=side, wait=False)
    pair.target.flush() if call == "flush" else WAITS[call](pair)
    assert (tmp_path / "out").read_bytes() == pair.data


RAW_COPY = """
#include <gpufs.cuh>
extern "C" __global__ void k(gpufs::Fs source, int fd, gpufs::Fs target, gpufs::Array<char> rows) {
  char row[8];
  ggather(source, fd, row, 8, 8 * threadIdx.x);
  gwrite_row(target, rows, threadIdx.x, row, 8);
}
"""


def test_a_raw_kernel_of_two_mounts_compiles(sm_90, cupy):
    assert "gwrite_row" in compile_program(RAW_COPY).ptx()


@pytest.mark.gpu
def test_a_raw_kernel_takes_another_mount_and_its_array(pair, tmp_path):
    kernel = gpufs.RawKernel(RAW_COPY, "k")
    with (
        pair.target.array("rows", mode="w+", dtype=np.uint8, shape=(31, 8)) as rows,
        pytest.raises(OSError, match="gwrite_row"),
    ):
        pair.source.launch(kernel, 1, 32, pair.source, pair.read.fd, pair.target, rows)
    assert (tmp_path / "rows").read_bytes() == pair.data[: 31 * 8]


@pytest.mark.parametrize("on", ["source", "target"])
def test_ctrl_c_ends_a_kernel_that_waits_for_either_mount_and_both_go_on(mount, pair_of, tmp_path, on):
    pair = pair_of(mount(process=True, timeout_s=100), mount())
    pair.source.launch(copy, 1, 32, pair.target, pair.target.open("in").fd, pair.target, pair.written.fd)  # Compiles.
    requests, pid = pair.source.stats().requests, pair.source.server_pid
    has_ended, was_stuck = threading.Event(), threading.Event()

    def press_ctrl_c():
        wait_until(lambda: pair.source.stats().requests > requests, 90)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        if not has_ended.wait(PATIENCE_S):
            was_stuck.set()
            os.kill(pid, signal.SIGCONT)

    stop(pid)
    in_thread(press_ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        pair.copy(getattr(pair, on))
    has_ended.set()
    assert not was_stuck.is_set()
    pair.copy()
    pair.written.close()
    assert (tmp_path / "out").read_bytes() == pair.data


def test_ctrl_c_in_another_threads_call_on_the_other_mount_is_reported(pair):
    with held_launch(pair) as (pool, launched):
        pool.submit(pair.target._parts.recovery.__exit__, None, KeyboardInterrupt(), None)
        wait_until(pair.target._parts.recovery.has_failed)
    assert launched.exception().errno == errno.ECANCELED


def test_a_handler_that_raises_at_any_step_leaves_no_mount_held(pair, tmp_path):
    for _ in range(2):  # The first compiles and imports.
        with Step() as counted:
            pair.copy(blocks=1)
    for number in np.linspace(0, counted.count, effort(12, 40), dtype=int):
        with contextlib.suppress(Raised), Step(number, raise_error):
            pair.copy(blocks=1)
        for fs in (pair.source, pair.target):
            assert not (fs._lifetime.calls.has_this_thread() or fs._parts.launches.under_way.has_this_thread())
    pair.copy()
    pair.written.close()
    assert (tmp_path / "out").read_bytes() == pair.data


HOLDS = {
    "pause": lambda fs, work: fs._lifetime.run_alone(work),
    "recovery": lambda fs, work: fs._parts.launches.hold_back(work),
}


@pytest.mark.parametrize("on", ["source", "target"])
@pytest.mark.parametrize("hold", HOLDS)
def test_a_launch_that_waits_for_one_mount_holds_up_no_other(pair, tmp_path, monkeypatch, hold, on):
    pair.copy(blocks=1)
    is_held, may_go, is_waiting = threading.Event(), threading.Event(), threading.Event()
    launcher = threading.Thread(target=pair.copy, args=[getattr(pair, on)], daemon=True)

    def sleep(seconds):
        if threading.current_thread() is launcher:
            is_waiting.set()
        time.sleep(seconds)

    in_thread(HOLDS[hold], pair.target, lambda: (is_held.set(), may_go.wait(2 * PATIENCE_S)))
    assert is_held.wait(PATIENCE_S)
    monkeypatch.setattr(threads, "time", SimpleNamespace(sleep=sleep))
    launcher.start()
    try:
        assert is_waiting.wait(PATIENCE_S)
        second = in_thread(HOLDS[hold], pair.source, lambda: None)
        second.join(PATIENCE_S)
        assert (second.is_alive(), launcher.is_alive()) == (False, True)
    finally:
        may_go.set()
    launcher.join(PATIENCE_S)
    pair.written.close()
    assert (tmp_path / "out").read_bytes() == pair.data


def test_threads_launch_with_the_mounts_in_opposite_orders(pair, tmp_path):
    with ThreadPoolExecutor(2) as pool:
        for _ in range(effort(2, 50)):
            list(pool.map(pair.copy, (pair.source, pair.target)))
    pair.written.close()
    assert (tmp_path / "out").read_bytes() == pair.data


class NotedTurn:
    """Stands for a simulator's turn, and notes when it is taken."""

    def __init__(self, taken):
        self._taken = taken

    def __enter__(self):
        self._taken.append(self)

    def __exit__(self, *error):
        return False


def test_simulators_take_their_turns_in_one_order():
    one, other, taken = Simulator(), Simulator(), []
    one._turn, other._turn = NotedTurn(taken), NotedTurn(taken)
    for first, second in ((one, other), (other, one)):
        first.launch(watch_the_clock, (1, 1, 1), (1, 1, 1), [np.zeros(2, int), 0], others=[second])
    assert taken[:2] == taken[2:] and set(taken) == {one._turn, other._turn}


def test_seeded_mounts_replay_a_kernel_of_both(mount, pair_of, tmp_path):
    def trace_of(seed):
        pair = pair_of(mount(seed=seed), mount(seed=7))
        pair.copy()
        pair.written.close()
        assert (tmp_path / "out").read_bytes() == pair.data
        return pair.source._parts.backend.trace, pair.target._parts.backend.trace

    assert trace_of(1) == trace_of(1) != trace_of(2)


@cuda.jit
def watch_the_clock(times, duration_ns):
    times[0] = clock_ns()
    while clock_ns() < times[0] + duration_ns:
        sleep_ns(1_000_000)
    times[1] = clock_ns()


def test_no_simulators_clock_goes_back_over_a_joint_kernel():
    simulators, times = [Simulator(actor=lambda: False), Simulator(actor=lambda: False), Simulator()], np.zeros(2, int)
    latest = dict.fromkeys(simulators, 0)
    for numbers in ([0], [1, 0], [1], [2], [0, 2], [0], [0], [2, 0], [2], [1, 0], [1]):
        first, *others = chosen = [simulators[number] for number in numbers]
        is_virtual = 2 not in numbers
        first.launch(watch_the_clock, (1, 1, 1), (1, 1, 1), [times, 30 * 10**9 * is_virtual], others=others)
        assert times[0] >= max(map(latest.get, chosen)), numbers
        latest |= dict.fromkeys(chosen, times[1])
