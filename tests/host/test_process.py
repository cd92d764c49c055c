"""The server's life, and what happens to a kernel when it ends or stalls."""

import errno
import os
import signal
import subprocess
import threading
import time
from pathlib import Path

import pytest
from common_kernels import gread_many, gread_one, read_by_name
from support import is_running, make_file, python, sampled, scaled, stop, wait_until

from rpc_server.wire.client import PrivateServer

PRELUDE = """
import os, signal, sys, threading, time
import gpufs
from common_kernels import gread_many, read_by_name
fs = gpufs.mount(cache_size="1MiB", workers=2)
print(fs.server_pid, flush=True)
"""


@pytest.fixture
def deadline_s(request):
    """The promised one only with `--long`, since other tests may be taking the CPUs."""
    return 2 if request.config.option.long else 20


def run(script, folder):
    return subprocess.run(**python(script), cwd=folder, capture_output=True, timeout=200, start_new_session=True)


def test_importing_starts_nothing(tmp_path):
    script = """
import gpufs, os, threading
from numba.cuda.cudadrv.driver import driver
started_cuda = driver.is_initialized and driver.initialization_error is None
print(started_cuda, threading.active_count(), repr(open(f"/proc/self/task/{os.getpid()}/children").read()))
"""
    assert run(script, tmp_path).stdout == "False 1 ''\n"


def test_the_server_is_a_process_without_cuda_that_ends_with_its_mount(mount):
    fs = mount(process=PrivateServer)
    pid = fs.server_pid
    assert pid != os.getpid()
    assert "cuda" not in Path(f"/proc/{pid}/maps").read_text()
    fs.close()
    assert not is_running(pid)


@pytest.mark.parametrize("status", sampled([0, 1, -9], [-9]))
def test_the_server_ends_with_its_client_however_that_ends(tmp_path, status):
    ending = {0: "", 1: "raise KeyError", -9: "os.kill(os.getpid(), 9)"}[status]
    (tmp_path / "f").touch()
    result = run(f"{PRELUDE}file = fs.open('f')\n{ending}", tmp_path)
    assert result.returncode == status, result.stderr
    assert "atexit" not in result.stderr
    wait_until(lambda: not is_running(int(result.stdout)))


def test_a_forked_child_gets_an_error_and_its_exit_harms_nothing(tmp_path):
    (tmp_path / "f").write_bytes(b"parent")
    script = """
if os.fork() == 0:
    try:
        fs.stats()
    except ValueError as error:
        print(error, flush=True)
    sys.exit()
os.wait()
print(read_by_name(fs, ["f"], 9))
"""
    _, child, parent = run(PRELUDE + script, tmp_path).stdout.splitlines()
    assert "after a fork" in child
    assert parent == "[b'parent']"


def test_ctrl_c_to_the_process_group_ends_a_stalled_read_and_leaves_the_mount_usable(tmp_path, deadline_s):
    (tmp_path / "f").write_bytes(b"abc" * 5000)
    script = """
import script as do
file = fs.open("f")
gread_many(fs, file.fd, [(0, 1)])
do.run(fs, do.open("out", gpufs.O_GWRONCE), do.write(b"dirty"))
threading.Timer(0.1, os.killpg, (0, signal.SIGINT)).start()
try:
    time.sleep(60)
except KeyboardInterrupt:
    print(read_by_name(fs, ["f"], 3))
os.kill(fs.server_pid, signal.SIGSTOP)
threading.Timer(1, os.killpg, (0, signal.SIGINT)).start()
started = time.monotonic()
try:
    gread_many(fs, file.fd, [(9000, 3)] * 8)
except KeyboardInterrupt:
    print(time.monotonic() - started - 1, fs.server_pid, gread_many(fs, file.fd, [(9001, 3)]), sep="\\n")
    raise
"""
    result = run(PRELUDE + script, tmp_path)
    assert result.stderr.endswith("KeyboardInterrupt\n")
    first_pid, before, delay_s, pid, after = result.stdout.splitlines()
    assert (before, after, (tmp_path / "out").read_bytes()) == ("[b'abc']", "[b'bca']", b"dirty")
    assert not any(is_running(int(server)) for server in (first_pid, pid))
    print(f"KeyboardInterrupt came {float(delay_s):.3f} s after the signal")
    assert float(delay_s) < deadline_s


@pytest.mark.parametrize(("fault", "code"), [(signal.SIGKILL, errno.ECONNRESET), (signal.SIGSTOP, errno.ETIMEDOUT)])
def test_a_server_that_dies_or_stalls_fails_every_call_until_recover(mount, tmp_path, deadline_s, fault, code):
    data = make_file(tmp_path / "f", 400_000)
    fs = mount(process=True, slots=2, timeout_s=100 if fault == signal.SIGKILL else 0.5)
    reads = [(offset, 5000) for offset in range(4096, 390_000, scaled(40_000, 100))]
    with fs.open("f") as file:
        gread_one(fs, file.fd, 0, 1)
        stop(fs.server_pid)
        threading.Timer(0.2, os.kill, (fs.server_pid, fault)).start()
        started = time.monotonic()
        assert set(gread_many(fs, file.fd, reads, check=False)) == {-code}
        print(f"The kernel ended {time.monotonic() - started - 0.2:.3f} s after the signal")
        assert time.monotonic() - started < 0.2 + deadline_s
        for _ in range(2):
            with pytest.raises(OSError, match=r"gread: .*fs\.recover\(\)") as raised:
                gread_one(fs, file.fd, 0, 1)
            assert (raised.value.errno, raised.value.filename) == (code, "f")
        fs.recover()
        assert gread_many(fs, file.fd, reads) == [data[at : at + length].tobytes() for at, length in reads]


def test_a_new_server_mixes_up_no_files(mount, tmp_path):
    for name in ("closed", "replaced", "new"):
        (tmp_path / name).write_text(name)
    fs = mount(process=True)
    read_by_name(fs, ["closed"], 9)
    with fs.open("replaced") as file:
        os.kill(fs.server_pid, signal.SIGKILL)
        (tmp_path / "impostor").write_text("impostor")
        (tmp_path / "impostor").rename(tmp_path / "replaced")
        fs.recover()
        assert read_by_name(fs, ["new", "closed", "replaced"], 9, warps=1) == [b"new", b"closed", b"impostor"]
        with pytest.raises(OSError, match="replaced or removed") as raised:
            gread_one(fs, file.fd, 0, 9)
        assert raised.value.errno == errno.ESTALE
