"""Each host call gets its own answer and its own error, whatever other threads and signal handlers do meanwhile."""

import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from common_kernels import gread_one

from gpufs.device.layout import COMPLETION_COUNT


@pytest.fixture
def signal_after_a_kernel(fs, monkeypatch):
    """Arm a handler, which runs when the next call's kernel has ended and its answer has not been read."""
    backend, armed = fs._parts.backend, []
    wait_for = backend.wait_for

    def wait_and_signal(stream):
        wait_for(stream)
        if armed:
            signal.signal(signal.SIGUSR1, armed.pop())
            signal.raise_signal(signal.SIGUSR1)

    monkeypatch.setattr(backend, "wait_for", wait_and_signal)
    yield lambda handler: armed.append(lambda *_: handler())
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)


def write_while_a_handler_opens(fs, tmp_path, arm):
    for name in ("data", "checkpoint"):
        (tmp_path / name).write_text(name)
    opened = []
    arm(lambda: opened.append(fs.open("checkpoint", "r+")))
    with fs.open("data", "r+") as file:
        file.write(b"XXXX")
    assert len(opened) == 1
    assert [(tmp_path / name).read_text() for name in ("data", "checkpoint")] == ["XXXX", "checkpoint"]


def test_a_signal_handlers_open_does_not_answer_the_one_that_it_interrupts(fs, tmp_path, signal_after_a_kernel):
    write_while_a_handler_opens(fs, tmp_path, signal_after_a_kernel)


def test_that_fails_if_calls_share_a_record(fs, tmp_path, signal_after_a_kernel):
    *_, second, first = fs._parts.completions._records
    second._start, second._data, second.number = first._start, first._data, first.number
    with pytest.raises(AssertionError, match="XXXX"):
        write_while_a_handler_opens(fs, tmp_path, signal_after_a_kernel)


def test_an_error_stays_with_its_call_and_a_kernels_with_the_mount(fs, tmp_path, signal_after_a_kernel):
    (tmp_path / "f").write_bytes(b"12345")
    file, sizes = fs.open("f"), []
    assert gread_one(fs, 12345, 0, 1, check=False) < 0

    def fail_to_open():
        with pytest.raises(FileNotFoundError, match="missing"):
            fs.open("missing")

    signal_after_a_kernel(lambda: sizes.append(file.size))
    fail_to_open()
    signal_after_a_kernel(fail_to_open)
    assert [*sizes, file.size] == [5, 5]
    with pytest.raises(OSError, match="gread on descriptor 12345"):
        fs.synchronize()


def test_threads_get_their_own_sizes_rows_and_errors(fs, tmp_path):
    def work(number):
        np.save(tmp_path / f"{number}.npy", np.full(10 + number, number, np.uint8))
        with fs.open(f"{number}.npy") as file, fs.array(f"{number}.npy") as array:
            for _ in range(3):
                assert (file.size, len(array), int(array[-1])) == (138 + number, 10 + number, number)
                with pytest.raises(IndexError, match=f"no row {100 + number}"):
                    array[100 + number]
                with pytest.raises(FileNotFoundError, match=f"missing-{number}"):
                    fs.open(f"missing-{number}")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_the_records_of_calls_that_a_handler_ended_are_used_again(fs, tmp_path, signal_after_a_kernel):
    (tmp_path / "f").write_bytes(b"12345")
    with fs.open("f") as file:
        for _ in range(COMPLETION_COUNT + 1):
            signal_after_a_kernel(lambda: 1 // 0)
            with pytest.raises(ZeroDivisionError):
                assert file.size
        assert file.size == 5
