"""`mount(server=...)`: what users see of a shared server, in health and when it ends or stalls."""

import errno
import os
import signal
import subprocess
import threading

import numpy as np
import pytest
import script as do
from script import contents, run, run_on, take_error
from support import python, stop

import gpufs
from gpufs import O_GWRONCE, O_RDWR


def test_close_to_open_holds_between_processes(serve, mount):
    """They take turns to rewrite a file that each has cached, at the same size and at once."""
    server = serve()
    program = """
import sys, gpufs, script as do
with gpufs.mount(server=sys.argv[1], cache_size="1MiB", workers=1) as fs:
    for line in sys.stdin:
        old = do.contents(fs, "f")
        do.run_on(fs, "f", gpufs.O_RDWR, do.write(old[:1], 5000))
        print(flush=True)
"""
    fs = mount(server=server.address)
    with subprocess.Popen(**python(program, server.address), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        for mark in (b"a", b"b", b"c", b"d"):
            run_on(fs, "f", O_GWRONCE, do.write(mark))
            contents(fs, "f")
            print(file=other.stdin, flush=True)
            other.stdout.readline()
            assert contents(fs, "f") == mark + bytes(4999) + mark
        assert {client["pid"] for client in server.stat()["clients"]} == {os.getpid(), other.pid}
    assert other.returncode == 0


def test_the_root_is_the_servers_unless_one_inside_it_is_given(serve, tmp_path):
    (tmp_path / "sub").mkdir()
    np.save(tmp_path / "sub/rows.npy", rows := np.arange(40).reshape(10, 4))
    server = serve(readonly=True, address=str(tmp_path / "socket"))
    options = {"server": tmp_path / "socket", "cache_size": "1MiB", "workers": 1}
    with gpufs.mount(**options) as whole, gpufs.mount(tmp_path / "sub", **options) as part:
        assert (whole.root, whole.readonly, whole.server_pid) == (str(tmp_path), True, server.pid)
        with whole.array("sub/rows.npy", pin=True) as table, part.open("rows.npy") as file:
            assert table[[7, 2]].tolist() == rows[[7, 2]].tolist()
            assert file.read(last := np.zeros(4, rows.dtype), file.size - 32) == 32
            assert last.tolist() == rows[-1].tolist()
        with pytest.raises(OSError, match="its server or its file system is read-only"):
            part.open("new", "w")
    assert server.stat()["clients"] == []


def test_a_mistake_in_the_address_or_the_root_is_named(serve, tmp_path):
    (tmp_path / "root").mkdir()
    address = serve(tmp_path / "root").address
    for root, server, words in [
        (".", f"{address}-not", "no gpufs server listens at .* `gpufs serve ROOT"),
        (".", tmp_path, "that is no socket"),
        (".", "tcp://localhost:5555", "uses no network"),
        (".", 5555, "a socket's path or"),
        ("sub", address, "a path of this process"),
    ]:
        with pytest.raises((OSError, ValueError, TypeError), match=words):
            gpufs.mount(root, server=server, device="sim")
    (tmp_path / "root").rmdir()
    with pytest.raises(OSError, match="was removed; start the server anew"):
        gpufs.mount(server=address, device="sim")


def test_recovery_waits_for_a_new_server_and_refuses_a_file_that_was_replaced(serve, mount, tmp_path):
    server = serve()
    fs = mount(server=server.address, timeout_s=1)
    kept, replaced = fs.open("kept", "w"), fs.open("replaced", "w")
    run(fs, do.write(b"first", 0, kept.fd), do.write(b"second", 0, replaced.fd))
    server.kill()
    (tmp_path / "replaced").rename(tmp_path / "aside")
    (tmp_path / "replaced").write_bytes(b"another")
    with pytest.raises(ConnectionRefusedError, match="no gpufs server listens"):
        fs.recover()
    with pytest.raises(ConnectionResetError):
        kept.fsync()
    assert (new := serve(address=server.address)).pid != server.pid
    fs.recover()
    with pytest.raises(OSError, match="replaced or removed"):
        fs.flush()
    found = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert (found, fs.server_pid) == ({"kept": b"first", "aside": b"", "replaced": b"another"}, new.pid)
    (tmp_path / "aside").rename(tmp_path / "replaced")
    fs.recover()
    fs.flush()
    assert (tmp_path / "replaced").read_bytes() == b"second"


def test_a_stalled_server_is_waited_for_and_never_killed(serve, mount, tmp_path):
    server = serve()
    fs = mount(server=server.address, timeout_s=0.7)
    fd = run(fs, do.open("f", O_GWRONCE), do.write(b"dirty"))[0]
    stop(server.pid)
    assert run(fs, do.fsync(fd), check=False) == [-errno.ETIMEDOUT]
    with pytest.raises(TimeoutError, match="is stalled"):
        fs.recover()
    threading.Timer(0.05, os.kill, (server.pid, signal.SIGCONT)).start()
    fs.recover()
    assert run(fs, do.write(b"D", 0, fd), do.close(fd)) == [1, 0]
    assert ((tmp_path / "f").read_bytes(), fs.server_pid) == (b"Dirty", server.pid)


def test_what_a_closed_mount_gave_up_is_not_done_when_its_server_wakes(serve, mount, tmp_path):
    (tmp_path / "f").write_bytes(b"old")
    server = serve()
    fs = mount(server=server.address, timeout_s=0.3)
    fd = run(fs, do.open("f", O_RDWR), do.write(b"OLD"))[0]
    stop(server.pid)
    assert do.run_warps(fs, [[do.fsync(fd)], [do.unlink("f")]], check=False) == [[-errno.ETIMEDOUT]] * 2
    take_error(fs)
    link, leave = fs._parts.link.server, fs._parts.link.server.stop

    def wake_and_leave(timeout_s):
        """The worst moment: its workers have all the time that they need before it sees the hang-up."""
        os.kill(server.pid, signal.SIGCONT)
        server.process.join(0.3)
        leave(timeout_s)

    link.stop = wake_and_leave
    link.call = lambda *arguments, timeout_s: False  # Or the halt that it finds would hide the rest.
    fs.close(discard=True)
    assert (tmp_path / "f").read_bytes() == b"old"


def test_dirty_bytes_are_written_at_a_close_though_the_server_has_been_drained(serve, mount, tmp_path):
    server = serve(drain_s=0)
    fs = mount(server=server.address)
    run(fs, do.open("f", O_GWRONCE), do.write(b"dirty"))
    server.process.terminate()
    server.process.join(20)
    fs.close()
    assert (server.process.exitcode, (tmp_path / "f").read_bytes()) == (0, b"dirty")
