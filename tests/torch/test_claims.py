"""Who may train a table. Groups of real processes are in `test_saves_by_ranks.py`."""

import errno
import fcntl
import os

import numpy as np
import pytest
from safetensors.numpy import save_file

from gpufs.torch import claims
from gpufs.torch.claims import claim
from rpc_server.wire.linux import blocking_lock_start, set_byte_lock


@pytest.fixture
def table(fs, tmp_path):
    np.save(tmp_path / "t.npy", np.zeros((8, 4), np.float32))
    return fs.array("t.npy", mode="r+")


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(claims, "_PATIENCE_S", 0)


def is_locked(path):
    with open(path, "rb") as file:
        return blocking_lock_start(file.fileno(), fcntl.F_WRLCK, 0, 0) is not None


def test_another_mount_is_refused_until_the_last_claim_ends(table, fs, mount, tmp_path, impatient):
    first, second, other = claim(table), claim(fs.array("t.npy", mode="r+")), mount().array("t.npy", mode="r+")
    for each in first, second:
        with pytest.raises(OSError, match=r"another mount.*t\.npy") as caught:
            claim(other)
        assert caught.value.errno == errno.EBUSY
        assert is_locked(tmp_path / "t.npy")
        each.close()
    claim(other).close()
    assert not is_locked(tmp_path / "t.npy")


@pytest.mark.parametrize("ending", ["close", "drop", "array", "mount"])
def test_a_claim_ends_only_after_its_rows_are_written(table, fs, mount, tmp_path, ending):
    held, other = [claim(table)], mount().array("t.npy", mode="r+")
    table[3] = 7
    {"close": held[0].close, "array": table.close, "mount": fs.close}[ending]() if ending != "drop" else held.clear()
    claim(other).close()
    assert np.load(tmp_path / "t.npy")[3, 0] == 7


def test_tensors_of_one_file_have_their_own_claims(fs, mount, tmp_path, impatient):
    save_file({name: np.zeros((4, 2), np.float32) for name in "ab"}, tmp_path / "m.safetensors")
    other = mount()
    held = [claim(each.array("m.safetensors", name, mode="r+")) for each, name in ((fs, "a"), (other, "b"))]
    with pytest.raises(OSError, match="another mount"):
        claim(other.array("m.safetensors", "a", mode="r+"))
    for each in held:
        each.close()


def test_other_locks(table, tmp_path, impatient):
    with open(tmp_path / "t.npy", "r+b") as file:
        set_byte_lock(file.fileno(), fcntl.F_WRLCK, 1 << 62)  # An appender's.
        claim(table).close()
        set_byte_lock(file.fileno(), fcntl.F_WRLCK, 0, 0)
        with pytest.raises(OSError, match="another program has locked"):
            claim(table)


def test_an_array_that_is_read_only_is_refused(table, fs):
    with pytest.raises(ValueError, match=r'mode="r\+"'):
        claim(fs.array("t.npy"))


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_a_forked_worker_neither_keeps_a_claim_nor_ends_it(table, tmp_path):
    held = claim(table)
    (fd,) = (lock.held._fd for lock in claims._locks.values())
    if not (child := os.fork()):
        held.close()
        os._exit(os.path.exists(f"/proc/self/fd/{fd}"))
    assert os.waitpid(child, 0)[1] == 0
    assert is_locked(tmp_path / "t.npy")
    held.close()
