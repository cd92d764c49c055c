"""What nothing can refer to is released, and what a kernel may still use is kept."""

import gc
import threading

import numpy as np
import pytest
from common_kernels import gread_one
from support import is_running, open_descriptors, to_numpy, wait_until

import gpufs
from gpufs.api import mounted
from gpufs.host import ageing


@pytest.fixture(autouse=True)
def _quick_keeper(monkeypatch):
    monkeypatch.setattr(mounted, "_TICK_S", 0.02)


def test_arrays_and_pins_that_are_dropped_in_a_loop_do_not_pile_up(mount, tmp_path):
    np.save(tmp_path / "a.npy", np.arange(10))
    fs = mount(max_open=3)
    for row in range(8):
        assert to_numpy(fs.array("a.npy", pin=True)[[row]]).tolist() == [row]
        assert fs.open("a.npy").size == 208
    wait_until(lambda: (open_descriptors(fs), fs._parts.pins._by_fd, fs._parts.open_files._watched) == (0, {}, {}))


def test_a_dropped_file_is_closed_by_the_keeper_after_its_future(fs, tmp_path, monkeypatch):
    threads, serve = [], fs._parts.completions.run_service
    fs.array("a", mode="w+", dtype=np.uint8, shape=(2,))[:] = 1
    future = fs.open("b", "w").pwrite(b"late")
    array = fs.array("c", mode="w+", dtype=np.uint8, shape=(1,))
    monkeypatch.setattr(
        fs._parts.completions, "run_service", lambda *a: threads.append(threading.get_ident()) or serve(*a)
    )
    del array
    wait_until(lambda: open_descriptors(fs) == 0)
    assert threads and threading.get_ident() not in threads
    assert (future.result(), (tmp_path / "a").read_bytes(), (tmp_path / "b").read_bytes()) == (4, b"\1\1", b"late")


def test_a_descriptor_or_a_handle_that_was_given_out_stays_good(fs, tmp_path):
    (tmp_path / "f").write_bytes(b"kept")
    fd = fs.open("f").fd
    int(fs.array("f", dtype=np.uint8))
    fs.open("f")
    gc.collect(0)
    fs.synchronize()
    wait_until(lambda: open_descriptors(fs) == 2)
    assert gread_one(fs, fd, 0, 4) == b"kept"


def test_a_dropped_mount_is_closed_once_its_files_are_dropped_too(tmp_path):
    fs = gpufs.mount(tmp_path, cache_size="1MiB", workers=1)
    array, pid = fs.array("a", mode="w+", dtype=np.uint8, shape=(2,)), fs.server_pid
    del fs
    assert not threading.Event().wait(0.1)
    array[:] = 3
    del array
    wait_until(lambda: not is_running(pid))
    assert (tmp_path / "a").read_bytes() == b"\3\3"


def test_dirty_bytes_are_written_back_once_they_are_old(mount, tmp_path, monkeypatch):
    monkeypatch.setattr(ageing, "LOOK_EVERY_S", 0)
    fs = mount()
    with fs.array("a", mode="w+", dtype=np.uint8, shape=(2,)) as array:
        for value in (1, 2):
            monkeypatch.setattr(ageing, "OLD_S", 1000)
            assert not threading.Event().wait(0.1)
            array[:] = value
            assert not threading.Event().wait(0.1)
            assert (tmp_path / "a").read_bytes() == bytes([value - 1] * 2)
            monkeypatch.setattr(ageing, "OLD_S", 0.05)
            wait_until(lambda value=value: (tmp_path / "a").read_bytes() == bytes([value] * 2))


def test_no_open_waits_for_the_keepers_slow_close(fs, tmp_path, monkeypatch):
    (tmp_path / "f").touch()
    has_come, may_go, remove = threading.Event(), threading.Event(), fs._parts.pins.remove
    monkeypatch.setattr(fs._parts.pins, "remove", lambda *given: (has_come.set(), may_go.wait(20), remove(*given)))
    fs.open("f")
    assert has_come.wait(20)
    file = fs.open("f")
    assert open_descriptors(fs) == 2
    may_go.set()
    file.close()
