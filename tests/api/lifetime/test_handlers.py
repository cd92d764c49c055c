"""A signal handler may call, close or raise at any step of a call."""

import contextlib
import errno
import gc
import itertools
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from common_kernels import gread_one
from signals import Raised, Step, alarm, raise_error
from support import assert_at_rest, effort, open_descriptors, sampled, scaled, stop, to_numpy, wait_until

from rpc_server.wire.protocol import PassedFd

CALLS = {
    "gather": lambda fs, array, file: to_numpy(array[[0, 2]]).tolist() == [1, 3],
    "scatter": lambda fs, array, file: array.scatter([3], [9]) is None,
    "pwrite": lambda fs, array, file: file.pwrite(b"\x09", 3).result() == 1,
    "launch": lambda fs, array, file: gread_one(fs, file.fd, 2, 1) == b"\3",
    "open": lambda fs, array, file: fs.array("a", dtype=np.uint8, pin=False).shape == (4,),
    "close": lambda fs, array, file: array.close() is None,
    "unmount": lambda fs, array, file: fs.close() is None,
}
WRITES = "scatter", "pwrite"


def opened(mount, tmp_path):
    """A mount, with an array and a file of one path, whose first row is dirty."""
    (tmp_path / "a").write_bytes(b"\0\2\3\4")
    fs = mount(cache_bytes=1 << 18, max_open=512, slots=4, spare_inodes=4)
    array = fs.array("a", mode="r+", dtype=np.uint8)
    array[0] = 1
    return fs, array, fs.open("a", "r+")


def steps_of(call, mount, tmp_path, quick, full):
    """Some of a call's steps, evenly spread."""
    for _ in range(2):  # The first compiles and imports.
        fs, array, file = opened(mount, tmp_path)
        with fs, Step() as counted:
            assert CALLS[call](fs, array, file)
    return np.unique(np.linspace(0, counted.count, effort(quick, scaled(full, full // 10)) + 2, dtype=int)[1:-1])


@pytest.mark.parametrize("is_swapped", sampled([False, True], [False]))
@pytest.mark.parametrize("call", CALLS)
def test_a_handlers_close_has_written_all_and_the_call_is_done_or_refused(mount, tmp_path, call, is_swapped):
    closed = ("mount", "array")[(list(CALLS).index(call) + is_swapped) % 2]
    for number in steps_of(call, mount, tmp_path, 2, 80):
        fs, array, file = opened(mount, tmp_path)
        closing, seen, has_returned = fs if closed == "mount" else array, [], False

        def close(closing=closing, file=file, seen=seen):
            closing.close()
            file.close()
            seen.append((tmp_path / "a").read_bytes()[0])

        try:
            with Step(number, close) as step:
                has_returned = CALLS[call](fs, array, file)
            assert has_returned
        except ValueError as error:
            assert "is closed" in str(error)
        except OSError as error:
            assert (call, error.errno) == ("launch", errno.EBADF)  # Its kernel came after the file's close.
        if step.has_run:
            assert (seen, closing.closed) == ([1], True), number
            assert fs._lifetime.has_ended or open_descriptors(fs) <= (call == "open"), number
            assert (tmp_path / "a").read_bytes()[3] == (9 if has_returned and call in WRITES else 4), number
        fs.close()


@pytest.mark.parametrize("call", sorted(CALLS.keys() - {"close", "unmount"}))
def test_a_handler_that_calls_or_raises_leaves_the_mount_sound(mount, tmp_path, call):
    steps = steps_of(call, mount, tmp_path, 4, 400)
    fs, array, file = opened(mount, tmp_path)

    def use():
        assert (file.size, int(array[1]), file.pread(np.zeros(2, np.uint8)).result()) == (4, 2, 2)
        fs.flush()

    for number in steps:
        with Step(number, use):
            assert CALLS[call](fs, array, file)
        with contextlib.suppress(Raised), Step(number, raise_error):
            CALLS[call](fs, array, file)
        assert CALLS[call](fs, array, file)
        fs.synchronize()
    wait_until(lambda: (gc.collect(), fs.synchronize(), open_descriptors(fs))[-1] == 2)
    assert_at_rest(fs)
    fs.close()
    assert (tmp_path / "a").read_bytes()[:3] == b"\1\2\3"


@pytest.mark.parametrize("process", [False, True])
def test_a_handler_may_read_at_each_step_of_asking_the_server_for_a_descriptor(mount, tmp_path, process):
    (tmp_path / "a").write_bytes(b"\1\2\3\4")
    file = (fs := mount(process=process)).open("a")
    server, inode = fs._parts.link.server, fs._parts.tables.inode(file.fd)[0]

    def read():
        assert file.pread(np.zeros(2, np.uint8)).result(20) == 2

    for number in itertools.count():
        with Step(number, read) as step:
            fd = server.borrow(inode, PassedFd.READ, 20)
        with open(fd, "rb") as passed:
            assert os.pread(passed.fileno(), 3, 1) == b"\2\3\4"
        if not step.has_run:
            break


def test_a_handlers_close_does_not_wait_for_a_sync_that_waits_for_the_interrupted_launch(mount, tmp_path, monkeypatch):
    fs, _, file = opened(mount, tmp_path)
    launch, syncs = fs._parts.backend.launch, []

    def launch_after_a_handler(*arguments):
        syncs.append(pool.submit(file.fsync))
        wait_until(lambda: file._lifetime.calls)
        file.close()
        assert (file.closed, (tmp_path / "a").read_bytes()[0]) == (True, 1)
        launch(*arguments)

    monkeypatch.setattr(fs._parts.backend, "launch", launch_after_a_handler)
    with ThreadPoolExecutor(1) as pool:
        assert gread_one(fs, file.fd, 2, 1) == b"\3"
    assert (syncs[0].result(), open_descriptors(fs)) == (None, 1)


def test_a_handler_that_interrupts_a_recovery_gets_a_clear_error(mount, tmp_path, monkeypatch):
    fs, array, _ = opened(mount, tmp_path)
    rewind = fs._parts.link.shared.rewind

    def rewind_after_a_handler(ticket):
        with pytest.raises(RuntimeError, match=r"signal handler .* recovery"):
            array[0]
        rewind(ticket)

    with monkeypatch.context() as patch:
        patch.setattr(fs._parts.link.shared, "rewind", rewind_after_a_handler)
        fs.recover()
    assert int(array[0]) == 1


@pytest.mark.parametrize("handler", ["raises", "closes"])
def test_a_real_signal_during_a_gather_that_waits_for_the_server(mount, tmp_path, handler):
    np.save(tmp_path / "a.npy", np.arange(10_000))
    fs = mount(process=True)
    array, pid = fs.array("a.npy"), fs.server_pid

    def on_signal():
        os.kill(pid, signal.SIGCONT)
        raise_error() if handler == "raises" else fs.close()

    array[0]
    stop(pid)
    with alarm(0.3, on_signal), contextlib.suppress(Raised):
        assert to_numpy(array[[9000]]).tolist() == [9000]
        assert fs.closed
    assert fs.closed if handler == "closes" else int(array[8000]) == 8000


def test_ctrl_c_while_other_threads_call_gives_them_right_rows_or_an_error(mount, tmp_path):
    np.save(tmp_path / "a.npy", np.arange(100_000))
    fs, is_over, counts = mount(), threading.Event(), [0, 0]
    array, file = fs.array("a.npy", cache=False), fs.open("a.npy")

    def call(thread):
        while not is_over.is_set():
            try:
                assert int(array[777]) == 777 if thread else gread_one(fs, file.fd, 128 + 8 * 5, 1) == b"\5"
                counts[thread] += 1
            except OSError as error:
                assert error.errno == errno.ECANCELED

    with ThreadPoolExecutor(2) as pool:
        others = [pool.submit(call, thread) for thread in range(2)]
        try:
            for _ in range(effort(2, 20)):
                before = counts.copy()
                wait_until(
                    lambda before=before: all(np.greater(counts, before)) or any(one.done() for one in others), 90
                )
                with pytest.raises(KeyboardInterrupt), alarm(0.02, lambda: signal.default_int_handler(0, None)):
                    while True:
                        array[np.arange(0, 100_000, 3000)]
        finally:
            is_over.set()
    for other in others:
        other.result()
    assert int(array[5]) == 5
