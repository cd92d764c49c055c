"""`Array.snapshot`: what the new file holds, and what a fault or another writer leaves."""

import errno
import io
import os
import signal
import threading

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from spoiling import flip, make_protected
from support import any_way, to_numpy, wait_until

from gpufs import ChecksumError
from gpufs.api import copies
from gpufs.api.drafts import replacing
from rpc_server.stores.volume.create import import_volume
from rpc_server.wire.protocol import Verify

ROWS = np.random.default_rng(0).random((50, 40), np.float32)


@pytest.fixture(autouse=True)
def _short_steps(monkeypatch):
    monkeypatch.setattr(copies, "STEP_BYTES", 4096)


@pytest.fixture
def table(fs, tmp_path):
    np.save(tmp_path / "t.npy", ROWS)
    return fs.array("t.npy", mode="r+")


def after_first_step(monkeypatch, action):
    copy_step, actions = copies._copy_step, [action]
    monkeypatch.setattr(copies, "_copy_step", lambda *step: (copy_step(*step), actions and actions.pop()()))


def test_it_has_the_dirty_rows_and_no_later_ones(table, fs, tmp_path):
    table[[3, 49]] = 7
    table.snapshot("s.npy")
    table[4] = 8
    fs.flush()
    assert np.array_equal(np.load(tmp_path / "s.npy"), np.where(np.isin(np.arange(50), [3, 49])[:, None], 7, ROWS))
    assert sorted(os.listdir(tmp_path)) == ["s.npy", "t.npy"]


@any_way
def test_each_format_opens_as_the_same_array(fs, tmp_path, way):
    np.save(tmp_path / "t.npy", ROWS)
    array = fs.array("t.npy", **way)
    for name in "s.npy", "s.fbin", "s.safetensors", "s.npy.old":
        array.snapshot(name)
        assert np.array_equal(to_numpy(fs.array(name)[::7]), ROWS[::7])


def test_a_tensor_keeps_its_name_and_raw_rows_their_offset(fs, tmp_path):
    save_file({"a": ROWS[:3], "b": ROWS, "c": ROWS[:1]}, tmp_path / "m.safetensors")
    for name in "s.safetensors", "s":
        fs.array("m.safetensors", "b").snapshot(name)
        ((key, found),) = load_file(tmp_path / name).items()
        assert key == "b" and np.array_equal(found, ROWS)
    (tmp_path / "raw").write_bytes(b"12345" + ROWS.tobytes() + b"end")
    raw = fs.array("raw", dtype="bfloat16", shape=(50, 80), offset=5)
    raw.snapshot("s")
    assert (tmp_path / "s").read_bytes() == bytes(5) + ROWS.tobytes()
    raw.snapshot("s.npy")
    assert (fs.array("s.npy").dtype, np.load(tmp_path / "s.npy").tobytes()) == (raw.dtype, ROWS.tobytes())
    fs.array("empty.npy", mode="w+", dtype="int8", shape=(0, 3)).snapshot("s.npy")
    assert np.load(tmp_path / "s.npy").shape == (0, 3)


def test_holes_stay_and_a_private_table_has_a_private_copy(fs, tmp_path):
    array = fs.array("t.npy", mode="w+", dtype="float32", shape=(1 << 30, 40))
    array[1 << 29] = ROWS[0]
    os.chmod(tmp_path / "t.npy", 0o600)
    array.snapshot("s.npy")
    status = os.stat(tmp_path / "s.npy")
    assert status.st_blocks * 512 < 32 << 20 and status.st_mode & 0o777 == 0o600
    assert np.array_equal(np.load(tmp_path / "s.npy", "r")[(1 << 29) - 1 :][:2], [0 * ROWS[0], ROWS[0]])


def test_it_copies_between_file_systems(table, tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EXDEV, "")

    monkeypatch.setattr(copies, "copy_file_range", refuse)
    table.snapshot(tmp_path / "s.npy")
    assert np.array_equal(np.load(tmp_path / "s.npy"), ROWS)


def test_a_protected_file_is_verified_and_never_replaced(mount, tmp_path):
    data = make_protected(tmp_path / "f", 3 * 4096)
    array = mount(verify=Verify.PROTECTED).array("f", dtype="uint8")
    array.snapshot("s")
    assert (tmp_path / "s").read_bytes() == bytes(data)
    with pytest.raises(PermissionError, match="protected"):
        array.snapshot("f")
    flip(tmp_path / "f", 5000)
    with pytest.raises(ChecksumError):
        array.snapshot("s")
    assert (tmp_path / "s").read_bytes() == bytes(data)


def test_a_volume(fs, tmp_path):
    np.save(tmp_path / "t.npy", ROWS)
    members = [tmp_path / f"member{index}" for index in range(3)]
    import_volume(tmp_path / "t.npy", tmp_path / "v", members, level=5, chunk_bytes=8192, journal_bytes=1 << 18)
    array = fs.array("v", mode="r+")
    array[0] = ROWS[1]
    array.snapshot("s.npy")
    assert np.array_equal(np.load(tmp_path / "s.npy"), ROWS[[1, *range(1, 50)]])


def test_a_url_needs_an_absolute_path(mount_url, site, tmp_path):
    np.save(saved := io.BytesIO(), ROWS)
    site.put("t.npy", saved.getvalue())
    array = mount_url(site.url, site.options).array("t.npy")
    with pytest.raises(OSError, match="give an absolute path"):
        array.snapshot("s.npy")
    array.snapshot(tmp_path / "s.npy")
    assert np.array_equal(np.load(tmp_path / "s.npy"), ROWS)


def test_bad_paths_are_refused(table, mount, tmp_path):
    os.symlink("t.npy", tmp_path / "link")
    for path, kind, message in [
        ("link", ValueError, "own file"),
        (".", IsADirectoryError, "no ordinary file"),
        ("none/s.npy", FileNotFoundError, "none"),
        ("s.ibin", ValueError, "holds int32"),
    ]:
        with pytest.raises(kind, match=message):
            table.snapshot(path)
    with pytest.raises(OSError, match="mount is read-only"):
        mount(readonly=True).array("t.npy").snapshot("s.npy")
    assert sorted(os.listdir(tmp_path)) == ["link", "t.npy"]


@pytest.mark.parametrize(("change", "code"), [("cut", errno.EIO), ("saved", errno.ESTALE), ("written", errno.EBUSY)])
def test_another_programs_change_is_an_error_and_leaves_the_old_file(table, tmp_path, monkeypatch, change, code):
    (tmp_path / "s.npy").write_text("old")
    path = tmp_path / "t.npy"

    def act():
        before = path.stat().st_ctime_ns
        rows = {"cut": ROWS[:40], "saved": ROWS.reshape(40, 50), "written": ROWS + 1}[change]
        wait_until(lambda: np.save(path, rows) or path.stat().st_ctime_ns != before)

    after_first_step(monkeypatch, act)
    with pytest.raises(OSError) as caught:
        table.snapshot("s.npy")
    assert caught.value.errno == code
    assert (tmp_path / "s.npy").read_text() == "old" and sorted(os.listdir(tmp_path)) == ["s.npy", "t.npy"]


def test_another_threads_write_waits_and_a_read_does_not(table, fs, tmp_path, monkeypatch):
    np.save(tmp_path / "other.npy", ROWS)
    other, read = fs.array("other.npy"), []
    writer = threading.Thread(target=lambda: (read.append(other[1]), table.scatter([0, 49], 7), table.fsync()))
    after_first_step(monkeypatch, lambda: (writer.start(), wait_until(lambda: read), writer.join(0.5)))
    table.snapshot("s.npy")
    writer.join()
    assert np.array_equal(np.load(tmp_path / "s.npy"), ROWS)
    assert np.load(tmp_path / "t.npy")[49, 0] == 7


def test_a_handler_that_interrupts_a_call_is_refused(table):
    with pytest.raises(RuntimeError, match="set a flag in the handler"):
        table._lifetime.run(table.snapshot, "s.npy")


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_a_killed_snapshots_draft_is_removed_and_a_live_one_is_not(table, tmp_path):
    if not (child := os.fork()):
        with replacing(tmp_path / "killed.npy"):
            os.kill(os.getpid(), signal.SIGKILL)
    os.waitpid(child, 0)
    assert len(os.listdir(tmp_path)) == 2
    with replacing(tmp_path / "live"):
        table.snapshot("s.npy")
    assert sorted(os.listdir(tmp_path)) == ["live", "s.npy", "t.npy"]
