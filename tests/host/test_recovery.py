"""What a failure in the middle of a change must not leave behind."""

import errno
import os
import signal
import threading

import pytest
import script as do
from script import contents, run, run_on, run_warps, take_error
from stores import SettledStore, hooked_store
from support import stop, wait_until

from gpufs import O_CREAT, O_NOSYNC, O_RDWR, PROT_WRITE
from gpufs.device.layout import Inode
from gpufs.device.tables import cache
from gpufs.device.warp.linkage import device
from gpufs.device.warp.primitives import sleep_ns
from rpc_server.stores.local import LocalStore
from rpc_server.wire.client import PrivateServer
from rpc_server.wire.file_io import os_error

release = cache.release


@device
def release_and_doze(fs, frame, amount):
    """A legal schedule that few seeds draw: whatever is left to do after a release comes late."""
    release(fs, frame, amount)
    for _ in range(20):
        sleep_ns(1_000_000)


def test_a_last_close_that_races_another_warps_write_back_still_ends_the_writing(mount, tmp_path, monkeypatch):
    (tmp_path / "f").touch()
    options = {"seed": 1, "store": SettledStore, "page_bytes": 512, "cache_bytes": 64 * 512}
    contents(mount(**options), "f")  # The kernel is compiled for a GPU now, while the library is whole.
    monkeypatch.setattr(cache, "release", release_and_doze)
    fs = mount(**options)
    with fs.open("f") as reader:
        for _ in range(40):
            fd, _ = run(fs, do.open("f", O_RDWR), do.write(bytes(512)))
            run_warps(fs, [[do.close(fd)], [do.fsync(reader.fd)]])
            assert not fs._parts.tables.inodes()[Inode.WRITING].any()


@pytest.mark.parametrize("retry", ["flush", "fsync"])
def test_the_host_is_believed_again_once_a_failed_close_is_made_good(mount, tmp_path, retry):
    full = [True]

    def write(offset, length):
        if full:
            raise os_error(errno.ENOSPC)
        return length

    (tmp_path / "f").touch()
    fs = mount(store=hooked_store(on_write=write))
    with fs.open("f") as reader:
        assert run(fs, do.open("f", O_RDWR), do.write(b"x" * 500), do.close(), check=False)[2] == -errno.ENOSPC
        take_error(fs)
        full.clear()
        (fs.flush if retry == "flush" else reader.fsync)()
        (tmp_path / "f").write_bytes(b"abc")
        assert contents(fs, "f") == b"abc"


def test_a_new_server_writes_nothing_into_a_new_file_with_the_old_inode_number(mount, tmp_path):
    fs = mount(process=PrivateServer)
    run(fs, do.open("f", O_RDWR | O_CREAT), do.write(b"AAAA"))
    os.kill(fs.server_pid, signal.SIGKILL)
    os.waitid(os.P_PID, fs.server_pid, os.WEXITED | os.WNOWAIT)
    (tmp_path / "f").unlink()
    (tmp_path / "f").write_bytes(b"another file")
    with pytest.raises(OSError, match="replaced or removed"):
        fs.close()
    fs.close(discard=True)
    assert (tmp_path / "f").read_bytes() == b"another file"


def test_scratch_files_outlast_a_busy_server_and_are_not_lost_in_silence_with_a_dead_one(mount):
    fs = mount(process=True)
    run_on(fs, "s", O_RDWR | O_CREAT | O_NOSYNC, do.write(b"kept"))
    stop(fs.server_pid)
    threading.Timer(1, os.kill, (fs.server_pid, signal.SIGCONT)).start()
    fs.recover()
    assert contents(fs, "s") == b"kept"
    os.kill(fs.server_pid, signal.SIGKILL)
    with pytest.warns(UserWarning, match="O_NOSYNC files ended"):
        fs.recover()
    fs.flush()
    assert run(fs, do.open("s")) == [-errno.ENOENT]


def test_a_truncation_whose_reply_was_given_up_is_finished_by_recovery(mount, tmp_path):
    answer, cut = threading.Event(), threading.Event()

    class SlowStore(LocalStore):
        def truncate(self, fd, size):
            super().truncate(fd, size)
            cut.set()
            answer.wait(60)

    (tmp_path / "f").write_bytes(b"o" * 9000)
    fs = mount(store=SlowStore, timeout_s=1)
    with fs.open("f", "r+") as file:
        calls = do.read(9000, 0, file.fd), do.write(b"new", 8000, file.fd), do.truncate(5, file.fd)
        assert run(fs, *calls, check=False)[2] == -errno.ETIMEDOUT
        wait_until(cut.is_set)
        answer.set()
        fs.recover()
        assert run(fs, do.read(9000, 0, file.fd)) == [b"ooooo"]
    assert (tmp_path / "f").read_bytes() == b"ooooo"


def test_recovery_ends_the_views_that_a_kernel_left_and_keeps_their_bytes(fs, tmp_path):
    (tmp_path / "f").write_bytes(b"....")
    with fs.open("f", "r+") as file:
        run(fs, do.mmap(2, 0, PROT_WRITE, file.fd), do.store(b"ab"))
        fs.recover()
        assert run(fs, do.truncate(3, file.fd)) == [0]
    assert (tmp_path / "f").read_bytes() == b"ab."


def test_other_threads_calls_fail_until_the_server_is_ready_again(mount, tmp_path, monkeypatch):
    fs, failed = mount(), []
    recovery, shared = fs._parts.recovery, fs._parts.link.shared
    rewind = shared.rewind
    monkeypatch.setattr(shared, "rewind", lambda ticket: (failed.append(recovery.has_failed()), rewind(ticket)))
    with pytest.raises(KeyboardInterrupt), recovery.interruptible():
        raise KeyboardInterrupt
    assert [*failed, recovery.has_failed()] == [True, False]
