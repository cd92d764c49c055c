"""Each option of `gpufs.mount` itself takes effect. The `mount` fixture sets a mount's parts directly."""

import errno
import logging
import os
import signal
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest
from common_kernels import gopen_many, gread_one, read_by_name
from numba import cuda
from support import make_file, python, stop, wait_until

import gpufs


@pytest.fixture
def simulated(tmp_path, monkeypatch):
    """`gpufs.mount` on the simulator. With a seed it starts no process, which is quick."""
    monkeypatch.setenv("GPUFS_SIM_SEED", "1")
    return lambda root=tmp_path, **options: gpufs.mount(root, device="sim", **options)


@pytest.mark.parametrize(("page_size", "page_bytes"), [(512, 512), ("2MiB", 2 << 20)])
def test_the_smallest_and_the_largest_page_work_in_a_cache_of_64(simulated, tmp_path, page_size, page_bytes):
    data = make_file(tmp_path / "f", 2 * page_bytes)
    with simulated(page_size=page_size, cache_size=f"{page_bytes // 16}KiB") as fs, fs.open("f") as file:
        assert (fs.page_size, fs.cache_size) == (page_bytes, 64 * page_bytes)
        assert gread_one(fs, file.fd, 5, 3) == data[5:8].tobytes()
        assert fs.stats().bytes_fetched == page_bytes


def test_a_page_below_512_bytes_is_refused(simulated):
    with pytest.raises(ValueError, match="from 512"):
        simulated(page_size=256)


def test_readonly_and_max_open_bind_kernels(simulated, tmp_path):
    (tmp_path / "f").touch()
    with simulated(readonly=True, max_open=2) as fs:
        assert gopen_many(fs, ["f"], gpufs.O_RDWR) == [-errno.EROFS]
        assert [min(fd, 0) for fd in gopen_many(fs, ["f"] * 3, warps=1)] == [0, 0, -errno.EMFILE]


@pytest.mark.parametrize("workers", [1, 3])
def test_a_mount_has_the_workers_that_were_asked_for(simulated, caplog, workers):
    with caplog.at_level(logging.INFO, "gpufs"), simulated(workers=workers):
        assert f"with {workers} workers" in caplog.text


@pytest.mark.parametrize("kind", [os.fsdecode, os.fsencode, Path])
def test_a_root_and_every_host_call_take_any_name_as_text_bytes_or_a_path(simulated, tmp_path, kind):
    name = os.fsdecode("é 数".encode() + b"\xff")
    (root := tmp_path / name).mkdir()
    with simulated(kind(root)) as fs:
        with fs.array(kind(f"{name}.npy"), mode="w+", dtype=np.int16, shape=(2,)) as array:
            array[:] = 3, 4
        with fs.open(kind(name), "x") as file:
            file.write(b"abc")
        fs.invalidate(kind(name))
        assert (fs.root, file.name, read_by_name(fs, [kind(name)], 9)) == (str(root), name, [b"abc"])
    assert np.load(root / f"{name}.npy").tolist() == [3, 4]


def test_the_timeout_that_was_asked_for_ends_a_wait_for_a_stalled_server(serve):
    server = serve()
    with gpufs.mount(server=server.address, cache_size="1MiB", workers=1, timeout=0.5) as fs:
        assert read_by_name(fs, ["missing"], 1) == [-errno.ENOENT]
        stop(server.pid)
        waker = threading.Timer(20, os.kill, (server.pid, signal.SIGCONT))  # Within the default, so that would succeed.
        waker.start()
        try:
            with pytest.raises(TimeoutError, match="did not answer"):
                read_by_name(fs, ["missing"], 1)
        finally:
            waker.cancel()
            os.kill(server.pid, signal.SIGCONT)
        fs.recover()


def test_a_cache_that_no_device_has_room_for_names_its_size_and_leaves_nothing_behind(serve):
    server = serve()
    with pytest.raises(MemoryError, match=r"cannot allocate \d+(\.\d+)? TiB .*lower cache_size"):
        gpufs.mount(server=server.address, cache_size="512TiB", workers=1)
    wait_until(lambda: server.stat()["clients"] == [])
    assert "memfd:gpufs" not in Path(f"/proc/{server.pid}/maps").read_text()


@pytest.mark.long
def test_with_no_gpu_the_simulator_is_taken_with_one_warning_unless_it_was_asked_for(serve):
    program = """
import sys, warnings, gpufs
for device in ("sim", None, None):
    with warnings.catch_warnings(record=True, action="always") as caught:
        with gpufs.mount(server=sys.argv[1], device=device, workers=1) as fs:
            print(fs.device, [warning.filename for warning in caught if "found no GPU" in str(warning.message)])
"""
    options = python(program, serve().address, CUDA_VISIBLE_DEVICES="")
    result = subprocess.run(**options, capture_output=True, timeout=200)
    assert result.stdout.splitlines() == ["sim []", "sim ['<string>']", "sim []"], result.stderr


@pytest.mark.gpu
def test_a_gpu_is_chosen_by_its_number(serve, tmp_path):
    np.save(tmp_path / "t.npy", np.arange(4))
    number = len(cuda.gpus) - 1
    with gpufs.mount(server=serve().address, device=number, cache_size="1MiB") as fs, fs.array("t.npy") as array:
        rows = array[[3, 1]]
        assert (fs.device, rows.device.id, rows.tolist()) == (number, number, [3, 1])


def test_settings_are_equal_however_they_were_spelled(tmp_path):
    with gpufs.mount(tmp_path, cache_size="1MiB", workers=1) as fs:
        same = gpufs.MountSettings(str(tmp_path), workers=1, cache_size=1 << 20, page_size="4KiB")
        assert fs.settings == same == gpufs.MountSettings(tmp_path, cache_size="1MiB", workers=1)
        assert hash(fs.settings) == hash(same)
        assert fs.settings != gpufs.MountSettings(tmp_path, cache_size="1MiB", workers=1, readonly=True)
