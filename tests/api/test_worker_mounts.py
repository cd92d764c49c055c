"""A worker process has one lasting mount, on a GPU of its own, and no task meets another's error."""

import errno
import os
import pickle
import secrets
import signal
import subprocess
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
from common_kernels import gread_many
from support import ON_GPU, is_running, wait_until

import gpufs
from gpufs.api import worker_mounts

SECRET = "dummy-secret-51c7e0"
NOT_OPEN = 77


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    """All tests share their mount, as tasks do."""
    folder = tmp_path_factory.mktemp("root")
    (folder / "f").write_bytes(b"hello")
    settings = gpufs.MountSettings(folder, cache_size="1MiB", workers=1)
    yield settings
    if fs := worker_mounts._mounts.pop(settings, None):
        fs.close()


def read(settings):
    with gpufs.worker_mount(settings) as fs, fs.open("f") as file:
        return gread_many(fs, file.fd, [(0, 5)])[0]


def leave_an_error(fs):
    assert gread_many(fs, NOT_OPEN, [(0, 5)], check=False) == [-errno.EBADF]


def test_settings_survive_pickling_and_show_no_credential():
    settings = gpufs.MountSettings(f"https://me:{SECRET}@host/x", storage_options={"token": SECRET}, page_size=512)
    copy = pickle.loads(pickle.dumps(settings))
    assert copy == settings
    assert hash(copy) == hash(settings)
    assert copy != gpufs.MountSettings(f"https://me:{SECRET}@host/x", storage_options={"token": ""}, page_size=512)
    assert SECRET not in f"{copy} {copy!r} {copy.root}"
    with pytest.raises(TypeError, match="not a str"), gpufs.worker_mount(f"https://me:{SECRET}@host"):
        pass


def test_equal_settings_give_one_mount_which_itself_cannot_be_pickled(settings):
    with gpufs.worker_mount(settings) as first:
        assert (first.device != "sim") == ON_GPU
    with gpufs.worker_mount(pickle.loads(pickle.dumps(settings))) as second:
        assert second is first
    assert not first.closed
    with pytest.raises(TypeError, match=r"send fs\.settings"):
        pickle.dumps(first)


def test_a_remembered_error_is_raised_by_its_own_task(settings):
    with pytest.raises(OSError, match=f"descriptor {NOT_OPEN}"), gpufs.worker_mount(settings) as fs:
        leave_an_error(fs)
    assert read(settings) == b"hello"


def test_a_task_that_raises_leaves_no_error_of_a_kernel_or_a_future(settings):
    with pytest.raises(KeyError) as caught, gpufs.worker_mount(settings) as fs:
        leave_an_error(fs)
        fs._parts.background.submit(lambda: 1 // 0, NOT_OPEN)
        raise KeyError
    assert len(caught.value.__notes__) == 2
    assert read(settings) == b"hello"


def test_a_nested_block_leaves_errors_to_the_outer_one(settings):
    inner_ended = False
    with pytest.raises(OSError), gpufs.worker_mount(settings) as fs:
        leave_an_error(fs)
        with gpufs.worker_mount(settings) as inner:
            assert inner is fs
        inner_ended = True
    assert inner_ended


def test_threads_take_turns(settings):
    asking, entered = threading.Event(), threading.Event()

    def other_task():
        asking.set()
        with gpufs.worker_mount(settings) as fs:
            entered.set()
            fs.synchronize()

    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(OSError), gpufs.worker_mount(settings) as fs:
            leave_an_error(fs)
            other = pool.submit(other_task)
            assert asking.wait(20)
            assert not entered.wait(0.3)  # A slow machine can only hide a fault here.
        other.result(60)


@pytest.mark.gpu
def test_the_mounts_gpu_is_current_in_a_new_thread_for_the_block_alone(settings):
    def task():
        with gpufs.worker_mount(settings) as fs:
            inside = fs._parts.backend.is_current()
        return inside, fs._parts.backend.is_current()

    read(settings)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(task).result(60) == (True, False)


def test_the_task_after_a_lost_server_finds_the_mount_recovered(settings):
    with pytest.raises(ConnectionResetError), gpufs.worker_mount(settings) as fs:
        lost = fs.server_pid
        os.kill(lost, signal.SIGKILL)
        wait_until(lambda: not is_running(lost))
        fs.open("missing")
    assert read(settings) == b"hello"
    assert fs.server_pid != lost


def test_a_closed_mount_is_made_anew_and_only_settings_without_a_device_claim_a_gpu(mount, monkeypatch):
    asked = []
    monkeypatch.setattr(worker_mounts, "_mounts", {})
    monkeypatch.setattr(worker_mounts, "_own_gpu", lambda: 3)
    monkeypatch.setattr(gpufs.MountSettings, "mount", lambda self, **changes: asked.append(changes) or mount(seed=1))
    for settings in (gpufs.MountSettings(), gpufs.MountSettings(), gpufs.MountSettings(device=0)):
        with gpufs.worker_mount(settings) as fs:
            fs.close()
    assert asked == [{"device": 3}, {"device": 3}, {}]


@pytest.fixture
def uuids():
    return [f"GPU-made-up-{secrets.token_hex(8)}" for _ in range(3)]


def test_claims_spread_over_the_gpus_however_each_process_numbers_them(uuids):
    claims = [worker_mounts._claim_gpu(uuids) for _ in range(4)]
    assert [index for index, _ in claims] == [0, 1, 2, 0]
    claims += [worker_mounts._claim_gpu(uuids[:1]), worker_mounts._claim_gpu([uuids[0], uuids[2]])]
    assert [index for index, _ in claims[4:]] == [0, 1]
    for _, holder in claims:
        holder.close()


def test_a_killed_workers_gpu_goes_to_the_next(uuids):
    (_, first), (_, second), (_, third) = (worker_mounts._claim_gpu(uuids) for _ in uuids)
    with first, third:
        with second:
            worker = subprocess.Popen(
                [sys.executable, "-c", "input()"], stdin=subprocess.PIPE, pass_fds=[second.fileno()]
            )
        with worker:
            while_alive, fourth = worker_mounts._claim_gpu(uuids)
            fourth.close()
            worker.kill()
        once_dead, fifth = worker_mounts._claim_gpu(uuids)
        fifth.close()
    assert (while_alive, once_dead) == (0, 1)


def test_a_process_claims_once_and_a_forked_child_lets_go(uuids, monkeypatch):
    gpus = [types.SimpleNamespace(uuid=uuid) for uuid in uuids]
    monkeypatch.setattr(worker_mounts, "cuda", types.SimpleNamespace(is_available=lambda: True, gpus=gpus))
    monkeypatch.setattr(worker_mounts, "_claim", None)
    with worker_mounts._claim_gpu(uuids)[1]:
        assert [worker_mounts._own_gpu(), worker_mounts._own_gpu()] == [1, 1]
    holder = worker_mounts._claim[1]
    worker_mounts._forget_after_fork()
    assert holder.fileno() == -1
    assert worker_mounts._claim is None
