"""`pin=True`: reads that need no server, for as long as the file stays as it was."""

import errno
import os
import signal

import lanes
import pytest
import script
from common_kernels import gread_one
from support import make_file, open_descriptors, stop

from gpufs import O_RDWR
from gpufs.host.files import pins

SIZE = 50_000


@pytest.fixture
def data(tmp_path):
    return make_file(tmp_path / "f", SIZE).tobytes()


def read_all(fs, file):
    """By a warp call and by a lane call. Returns the bytes, and whether the server was spared."""
    before = fs.stats()
    data = gread_one(fs, file.fd, 0, 2 * SIZE)
    assert lanes.run(fs, [lanes.gather(file.fd, 3, 2 * SIZE)]) == [data[3:]]
    change = fs.stats() - before
    return data, change.requests == change.hits == 0


def test_a_pinned_file_is_read_while_the_server_is_stopped(mount, data):
    fs = mount(process=True)
    with fs.open("f", pin=True) as file:
        stop(fs.server_pid)
        try:
            assert read_all(fs, file) == (data, True)
        finally:
            os.kill(fs.server_pid, signal.SIGCONT)


def test_this_mounts_write_is_seen_through_a_pin(fs, data):
    with fs.open("f", pin=True) as file:
        script.run(fs, script.open("f", O_RDWR), script.write(b"new", 7))
        assert read_all(fs, file) == (data[:7] + b"new" + data[10:], False)


@pytest.mark.parametrize("new_size", [100, SIZE, SIZE + 9000])
def test_a_change_that_an_open_finds_ends_a_pin_and_invalidate_renews_it(fs, tmp_path, data, new_size):
    with fs.open("f", pin=True) as file:
        new = make_file(tmp_path / "f", new_size, seed=1).tobytes()
        fs.open("f").close()
        assert read_all(fs, file) == (new, False)
        fs.invalidate("f")
        assert read_all(fs, file) == (new, True)


def test_anothers_truncation_leaves_a_pin_its_old_bytes_or_zeros_past_the_cut(fs, tmp_path, data):
    with fs.open("f", pin=True) as file:
        os.truncate(tmp_path / "f", 8192)
        seen = read_all(fs, file)[0]
        assert seen[:8192] == data[:8192]
        assert all(now in (0, old) for now, old in zip(seen, data, strict=True))
        fs.open("f").close()
        assert read_all(fs, file)[0] == data[:8192]


def test_an_empty_file_can_be_pinned(fs, tmp_path):
    (tmp_path / "f").touch()
    with fs.open("f", pin=True) as file:
        assert read_all(fs, file) == (b"", True)


def test_one_file_can_be_pinned_twice_and_a_pin_survives_recovery(fs, data):
    with fs.open("f", pin=True) as first:
        with fs.open("f", pin=True) as second:
            assert read_all(fs, second) == (data, True)
        fs.recover()
        assert read_all(fs, first)[0] == data


def test_only_a_file_that_is_not_being_written_is_pinned(fs, tmp_path, data):
    with pytest.raises(ValueError, match='mode "r"'):
        fs.open("f", "w", pin=True)
    with fs.open("f", "r+"), pytest.raises(OSError, match="writing the file") as caught:
        fs.open("f", pin=True)
    assert (caught.value.errno, open_descriptors(fs), (tmp_path / "f").read_bytes()) == (errno.EBUSY, 0, data)


def test_a_file_too_large_to_pin_names_its_size_and_the_way_out(fs, data, monkeypatch):
    monkeypatch.setattr(pins, "memory_room_bytes", lambda: 1024)
    with pytest.raises(OSError, match=r"cannot hold 48.* KiB .*only 1 KiB is available.* without pin=True"):
        fs.open("f", pin=True)
    assert open_descriptors(fs) == 0


def test_ctrl_c_while_pinning_leaves_nothing_registered(fs, data, monkeypatch):
    backend, shared, unshared = fs._parts.backend, [], []
    share, unshare = backend.share, backend.unshare

    def interrupted(address, *rest):
        share(address, *rest)
        shared.append(address)
        raise KeyboardInterrupt

    monkeypatch.setattr(backend, "share", interrupted)
    monkeypatch.setattr(backend, "unshare", lambda address: (unshare(address), unshared.append(address)))
    with pytest.raises(KeyboardInterrupt):
        fs.open("f", pin=True)
    assert (len(shared), unshared, open_descriptors(fs)) == (1, shared, 0)
