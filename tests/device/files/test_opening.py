import errno
import mmap
import os
import resource
import time
from pathlib import Path

import numpy as np
import pytest
from common_kernels import gclose_many, gopen_many, gread_one, read_by_name
from numba import cuda
from stores import CoarseStore, SettledStore
from support import make_file, open_descriptors, scaled

from gpufs import O_RDONLY, gclose, gfsize, gopen
from rpc_server.stores.local import LocalStore
from rpc_server.wire.client import PrivateServer


def test_any_name_that_linux_allows_opens(fs, tmp_path):
    (tmp_path / ("d" * 200) / ("e" * 200)).mkdir(parents=True)
    names = ["with space", "données", "数据", b"not utf-8 \xff\xfe", Path("d" * 200, "e" * 200, "deep"), "a..b"]
    for name in names:
        (tmp_path / os.fsdecode(name)).write_bytes(os.fsencode(name))
    assert read_by_name(fs, names, 500) == [os.fsencode(name) for name in names]
    for name in names:
        with fs.open(name) as file:
            assert file.size == len(os.fsencode(name))


def test_the_root_stays_where_it_was_after_a_chdir(mount, tmp_path, monkeypatch):
    (tmp_path / "f").write_bytes(b"here")
    monkeypatch.chdir(tmp_path)
    fs = mount(root=".", process=PrivateServer)
    monkeypatch.chdir("/")
    assert read_by_name(fs, ["f"], 9) == [b"here"]


def test_what_cannot_be_opened_fails_at_once_and_raises_nothing(fs, tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "file").touch()
    (tmp_path / "loop").symlink_to("loop")
    os.mkfifo(tmp_path / "fifo")
    errors = {
        "folder": errno.EISDIR,
        "fifo": errno.EINVAL,
        "missing": errno.ENOENT,
        "": errno.ENOENT,
        "file/below": errno.ENOTDIR,
        "loop": errno.ELOOP,
        "n" * 256: errno.ENAMETOOLONG,
        "a/" * 2048: errno.ENAMETOOLONG,
        str(tmp_path / "file"): errno.EXDEV,
        f"../{tmp_path.name}/file": errno.EXDEV,
        f"folder/../../{tmp_path.name}/file": errno.EXDEV,
    }
    assert gopen_many(fs, list(errors)) == [-code for code in errors.values()]
    del errors[str(tmp_path / "file")]  # The host takes an absolute path inside the root.
    for name, code in errors.items():
        with pytest.raises(OSError) as raised:
            fs.open(name)
        assert (raised.value.errno, raised.value.filename) == (code, name)
    assert open_descriptors(fs) == 0


def test_a_fifo_that_nobody_reads_is_refused_to_a_writer_as_to_a_reader(fs, tmp_path):
    os.mkfifo(tmp_path / "fifo")
    with pytest.raises(OSError) as raised:
        fs.open("fifo", "w")
    assert raised.value.errno == errno.EINVAL


def test_symbolic_links_are_followed_out_of_the_root(mount, tmp_path):
    (tmp_path / "root" / "sub").mkdir(parents=True)
    (tmp_path / "blob").write_bytes(b"weights")
    (tmp_path / "root" / "model").symlink_to("../blob")
    assert read_by_name(mount(root=tmp_path / "root"), ["model", "sub/../model"], 9) == [b"weights"] * 2


def test_many_more_files_than_descriptors_or_inodes_open_in_turn(mount, tmp_path):
    names = [f"f{index}" for index in range(scaled(60, 2000))]
    for name in names:
        (tmp_path / name).write_text(name * 3)
    fs = mount(max_open=4, spare_inodes=4, process=PrivateServer)
    resource.prlimit(fs.server_pid, resource.RLIMIT_NOFILE, (40, 40))
    for _ in range(2):
        assert read_by_name(fs, names, 20, warps=4) == [(name * 3).encode() for name in names]


def test_too_many_descriptors_give_emfile_until_one_closes(mount, tmp_path):
    (tmp_path / "f").touch()
    fs = mount(max_open=5)
    fds = sorted(gopen_many(fs, ["f"] * 8))
    assert fds[:3] == [-errno.EMFILE] * 3
    assert len(set(fds[3:])) == 5
    with pytest.raises(OSError, match="larger max_open"):
        fs.open("f")
    assert gclose_many(fs, fds[3:4]) == [0]
    assert gclose_many(fs, gopen_many(fs, ["f"]) + fds[4:]) == [0] * 5


def test_the_hosts_own_descriptor_limit_gives_emfile_until_one_closes(mount, tmp_path):
    names = [f"f{index}" for index in range(40)]
    for name in names:
        (tmp_path / name).touch()
    fs = mount(process=PrivateServer)
    resource.prlimit(fs.server_pid, resource.RLIMIT_NOFILE, (32, 32))
    fds = gopen_many(fs, names)
    assert set(fds) - {fd for fd in fds if fd > 0} == {-errno.EMFILE}
    gclose_many(fs, [fd for fd in fds if fd > 0])
    assert read_by_name(fs, names[-1:], 1) == [b""]


def test_a_descriptor_names_a_file_and_serves_later_launches(fs, tmp_path):
    (tmp_path / "f").write_bytes(b"first")
    [fd] = gopen_many(fs, ["f"])
    (tmp_path / "f").unlink()
    (tmp_path / "f").write_bytes(b"second")
    assert read_by_name(fs, ["f"], 9) == [b"second"]
    assert gread_one(fs, fd, 0, 9) == b"first"
    assert gclose_many(fs, [fd]) == [0]


def test_a_crowd_that_opens_one_path_shares_its_requests(mount, tmp_path):
    (tmp_path / "f").write_bytes(b"shared")
    count = scaled(48, 50_000)
    fs = mount(resident_blocks=24, seed=scaled(0, None))
    assert read_by_name(fs, ["f"] * count, 6) == [b"shared"] * count
    assert fs.stats().opens == count
    assert fs.stats().requests < count / 2


def rewrite(path, data):
    with open(path, "r+b") as file:
        file.write(data)
        file.truncate()


def replace_by_rename(path, data):
    path.with_suffix(".new").write_bytes(data)
    path.with_suffix(".new").rename(path)


def delete_and_make_again(path, data):
    path.unlink()
    path.write_bytes(data)


class OneInodeStore(CoarseStore):
    def stamp(self, fd):
        return super().stamp(fd)._replace(ino=1)


@pytest.mark.parametrize("held", [False, True])
@pytest.mark.parametrize("store", [LocalStore, CoarseStore, OneInodeStore])
@pytest.mark.parametrize("change", [rewrite, replace_by_rename, delete_and_make_again])
def test_an_open_sees_a_change_made_just_before_it(mount, tmp_path, change, store, held):
    if held and store is OneInodeStore:
        store = CoarseStore  # No file system reuses the inode number of an open file.
    fs = mount(store=store)
    (tmp_path / "f").write_bytes(b"a" * 5000)
    others = gopen_many(fs, ["f"]) if held else []
    for data in (b"b" * 5000, b"c" * 5000, b"d" * 9000, b"e" * 10):
        read_by_name(fs, ["f"], 10_000)
        change(tmp_path / "f", data)
        assert read_by_name(fs, ["f"], 10_000) == [data]
    assert not any(gclose_many(fs, others))


def test_an_unchanged_file_stays_cached_from_its_first_open(fs, tmp_path):
    data = make_file(tmp_path / "f", 40_000).tobytes()
    os.link(tmp_path / "f", tmp_path / "alias")
    os.utime(tmp_path / "f", (time.time() + 3600,) * 2)
    for name in ("f", "f", "alias"):
        assert read_by_name(fs, [name], 40_000) == [data]
    assert fs.stats().misses == 10


def test_the_inode_of_the_file_closed_longest_ago_is_the_one_recycled(mount, tmp_path):
    for name in "abcd":
        (tmp_path / name).write_text(name)
    fs = mount(max_open=1, spare_inodes=2)
    order = list("abcadac")
    assert read_by_name(fs, order, 1, warps=1) == [name.encode() for name in order]
    assert fs.stats().misses == 4


@pytest.mark.parametrize("path", ["f", None])
def test_invalidate_shows_a_change_to_a_descriptor_that_is_already_open(fs, tmp_path, path):
    (tmp_path / "f").write_bytes(b"old")
    (tmp_path / "other").write_bytes(b"kept")
    with fs.open("f") as file, fs.open("other") as other:
        assert (gread_one(fs, file.fd, 0, 3), gread_one(fs, other.fd, 0, 4)) == (b"old", b"kept")
        rewrite(tmp_path / "f", b"new")
        assert gread_one(fs, file.fd, 0, 3) == b"old"
        fs.invalidate(path)
        assert (gread_one(fs, file.fd, 0, 3), gread_one(fs, other.fd, 0, 4)) == (b"new", b"kept")
    assert fs.stats().misses == (3 if path else 4)


def test_invalidate_shows_stores_through_a_host_mapping_to_the_next_open(mount, tmp_path):
    """Only the first store to a mapped page moves the file's timestamps."""
    fs = mount(store=SettledStore)
    (tmp_path / "f").write_bytes(b"...")
    with (tmp_path / "f").open("r+b") as file, mmap.mmap(file.fileno(), 3) as mapped:
        for data in (b"one", b"two", b"six"):
            mapped[:] = data
            fs.invalidate("f")
            assert read_by_name(fs, ["f"], 9) == [data]


@cuda.jit
def open_a_built_name(fs, digit_of_lane, results):
    name = cuda.local.array(8, np.uint8)
    name[0], name[1], name[2] = 102, 48 + digit_of_lane[cuda.laneid], 0
    fd = gopen(fs, name, O_RDONLY)
    results[0] = gfsize(fs, fd) if fd >= 0 else fd
    if fd >= 0:
        gclose(fs, fd)


def test_a_path_may_be_built_in_a_local_array_if_the_lanes_agree(fs, tmp_path):
    (tmp_path / "f7").write_bytes(b"1234")
    digits, results = np.full(32, 7), np.zeros(1, np.int64)
    fs.launch(open_a_built_name, 1, 32, fs, digits, results)
    assert results[0] == 4
    digits[20] = 8
    with pytest.raises(OSError, match="gopen: all 32 lanes"):
        fs.launch(open_a_built_name, 1, 32, fs, digits, results)
    assert results[0] == -errno.EINVAL
