"""The calls on paths, scratch files, and read-only mounts."""

import errno
import os

import pytest
import script as do
from script import PAGE, SMALLEST_CACHE, contents, run, run_on, run_warps
from stores import SettledStore
from support import random_bytes, scaled

from gpufs import O_CREAT, O_EXCL, O_GWRONCE, O_NOCACHE, O_NOSYNC, O_RDONLY, O_RDWR, O_WRONLY, PROT_WRITE

SCRATCH = O_RDWR | O_CREAT | O_NOSYNC


def listing(fs, path=".", most=4):
    names = run(fs, *(do.listdir(path, index) for index in range(most)))
    return names[: names.index(b"")]


def test_an_unlinked_files_descriptor_works_on_apart_from_a_new_file_of_that_name(fs, tmp_path):
    with fs.open("f", "w+") as old:
        assert run(fs, do.write(b"old", 0, old.fd), do.unlink("f"), do.open("f")) == [3, 0, -errno.ENOENT]
        run_on(fs, "f", O_GWRONCE, do.write(b"n"))
        assert run(fs, do.append(b"er", old.fd), do.fsync(old.fd), do.read(9, 0, old.fd)) == [3, 0, b"older"]
    assert (tmp_path / "f").read_bytes() == contents(fs, "f") == b"n"


def test_dirty_bytes_follow_a_rename_and_the_replaced_file_stays_readable(fs, tmp_path):
    (tmp_path / "f").write_bytes(b"old")
    with fs.open("f") as replaced:
        run_on(fs, "part", O_GWRONCE, do.write(b"new"), do.rename("part", "f"), do.append(b"er"))
        assert run(fs, do.read(9, 0, replaced.fd), do.open("part")) == [b"old", -errno.ENOENT]
    assert (tmp_path / "f").read_bytes() == contents(fs, "f") == b"newer"


def test_folders_are_made_and_renamed_with_their_open_files(fs, tmp_path):
    assert run(fs, do.mkdir("a"), do.mkdir("a/b/")) == [0, 0]
    assert run_on(fs, "a/b/f", O_GWRONCE, do.write(b"x"), do.rename("a", "c")) == [1, 0]
    assert (tmp_path / "c/b/f").read_bytes() == b"x"


def test_a_path_ends_at_its_first_nul(fs, tmp_path):
    assert run(fs, do.mkdir("a\0/x"), do.rename("a\0y", "b\0z")) == [0, 0]
    run_on(fs, "b/f\0g\0", O_GWRONCE)
    assert (listing(fs, "b\0/f"), os.listdir(tmp_path / "b")) == ([b"f"], ["f"])
    assert (run(fs, do.unlink("b/f\0h")), os.listdir(tmp_path / "b")) == ([0], [])


def test_any_name_that_linux_allows_is_made_renamed_removed_and_shown_in_errors(fs, tmp_path):
    name = os.fsdecode("données 数据 ".encode() + b"\xff\xfe")
    assert run(fs, do.mkdir(name)) == [0]
    assert run_on(fs, "f", O_GWRONCE, do.write(b"x"), do.rename("f", f"{name}/{name}")) == [1, 0]
    assert (listing(fs, name), (tmp_path / name / name).read_bytes()) == ([os.fsencode(name)], b"x")
    with pytest.raises(OSError, match="negative") as raised:
        run_on(fs, f"{name}/{name}", O_RDONLY, do.read(1, -1))
    assert raised.value.filename == f"{name}/{name}"
    assert (run(fs, do.unlink(f"{name}/{name}")), os.listdir(tmp_path / name)) == ([0], [])


def test_one_of_a_crowd_wins_each_change_of_name(fs):
    crowd = scaled(8, 512)
    for call, code in ((do.mkdir("a"), errno.EEXIST), (do.rename("a", "b"), errno.ENOENT)):
        assert sorted(run_warps(fs, [[call]] * crowd)) == [[-code]] * (crowd - 1) + [[0]]


def test_a_listing_is_sorted_by_bytes_and_holds_every_kind_of_name(fs, tmp_path):
    names = [b".hidden", b"B", b"a", b"n" * 255, "é".encode(), b"\xff"]
    for name in reversed(names):
        (tmp_path / os.fsdecode(name)).touch()
    (tmp_path / "folder").mkdir()
    (tmp_path / "link").symlink_to("nowhere")
    assert listing(fs, most=9) == sorted([*names, b"folder", b"link"])
    assert run(fs, do.listdir("folder"), do.listdir(".", 1 << 50)) == [b"", b""]


def test_a_name_needs_room_for_its_nul(fs, tmp_path):
    (tmp_path / "abc").touch()
    assert run(fs, do.listdir(".", 0, room=3), do.listdir(".", 0, room=4)) == [-errno.ERANGE, b"abc"]


def test_a_listing_follows_each_change_at_once(fs, tmp_path):
    first = do.listdir(".")
    calls = first, do.open("c", O_GWRONCE), do.close(), first, do.rename("c", "b"), first, do.unlink("b"), first
    assert [name for name in run(fs, *calls) if isinstance(name, bytes)] == [b"", b"c", b"b", b""]
    (tmp_path / "a").touch()
    assert listing(fs) == [b"a"]


def test_a_read_only_mount_refuses_every_change(mount, tmp_path):
    (tmp_path / "f").write_bytes(b"abc")
    fs = mount(readonly=True)
    calls = [do.open(name, flags) for name in ("f", "new") for flags in (O_GWRONCE, O_RDONLY | O_CREAT, SCRATCH)]
    calls += [do.open("f", O_WRONLY), do.open("f", O_RDWR), do.unlink("f"), do.rename("f", "g"), do.mkdir("d")]
    assert run(fs, *calls) == [-errno.EROFS] * len(calls)
    for mode in ("r+", "w", "w+", "x"):
        with pytest.raises(OSError, match="read-only") as raised:
            fs.open("f", mode)
        assert raised.value.errno == errno.EROFS
    assert (listing(fs), contents(fs, "f")) == ([b"f"], b"abc")


def test_a_scratch_file_needs_o_creat_and_a_free_name(fs, tmp_path):
    (tmp_path / "real").touch()
    run_on(fs, "s", SCRATCH)
    calls = do.open("new", O_RDWR | O_NOSYNC), do.open("missing/s", SCRATCH)
    assert run(fs, *calls) == [-errno.ENOENT] * 2
    calls = do.open("real", SCRATCH), do.open("s", SCRATCH | O_EXCL), do.open("s", O_GWRONCE | O_EXCL), do.mkdir("s")
    assert run(fs, *calls, do.rename("s", "real")) == [-errno.EEXIST] * 5


def test_a_scratch_file_survives_closes_and_stays_off_the_host(mount, tmp_path):
    fs, other = mount(store=SettledStore), mount()
    assert listing(fs) == []
    run_on(fs, "s", SCRATCH, do.write(b"abc"), do.fsync(), do.mmap(1, 0, PROT_WRITE), do.msync(), do.munmap())
    run_on(fs, "s", O_WRONLY, do.append(b"d"))
    fs.flush()
    fs.invalidate()
    assert contents(fs, "s") == contents(fs, "./s", O_NOSYNC) == contents(fs, "s", SCRATCH) == b"abcd"
    assert fs.stats().bytes_written == 0
    assert (listing(fs), listing(other), os.listdir(tmp_path)) == ([b"s"], [], [])
    assert run(other, do.open("s")) == [-errno.ENOENT]
    fs.close()
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("flag", [0, O_NOCACHE])
def test_a_scratch_file_larger_than_the_cache_keeps_its_bytes(mount, tmp_path, flag):
    fs = mount(cache_bytes=SMALLEST_CACHE)
    data = random_bytes((scaled(6, 256), 100_001))
    run_warps(
        fs, [[do.open("s", SCRATCH | flag), do.write(row, at * len(row)), do.close()] for at, row in enumerate(data)]
    )
    assert fs.stats().bytes_written >= data.size - SMALLEST_CACHE
    assert contents(fs, "s", most=data.size + 1) == data.tobytes()
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("still_open", [False, True])
def test_an_unlinked_scratch_file_takes_its_dirty_pages_with_it(mount, still_open):
    fs = mount(cache_bytes=SMALLEST_CACHE)
    for turn in range(4):
        calls = [do.close(), do.unlink("s")]
        opened = do.open("s", SCRATCH | O_EXCL), do.size(), do.write(bytes([turn]) * 40 * PAGE)
        assert run(fs, *opened, *(calls[::-1] if still_open else calls))[1:] == [0, 40 * PAGE, 0, 0]
    assert (run(fs, do.open("s")), listing(fs), fs.stats().bytes_written) == ([-errno.ENOENT], [], 0)


def test_an_unlinked_scratch_file_works_until_its_last_close_and_leaves_nothing_to_the_next(fs):
    assert run_on(fs, "s", SCRATCH, do.write(b"abc"), do.unlink("s"), do.read(9)) == [3, 0, b"abc"]
    assert run_on(fs, "s", SCRATCH, do.write(b"z", 3), do.read(9)) == [1, b"\0\0\0z"]


def test_a_scratch_file_is_renamed_as_any_other(fs, tmp_path):
    (tmp_path / "real").write_bytes(b"real")
    for name in ("s", "t"):
        run_on(fs, name, SCRATCH, do.write(name.encode()))
    calls = do.rename("s", "s"), do.rename("s", "t"), do.mkdir("a"), do.rename("t", "a/u"), do.rename("a", "b")
    assert run(fs, *calls) == [0] * 5
    assert (listing(fs), listing(fs, "b"), contents(fs, "b/u")) == ([b"b", b"real"], [b"u"], b"s")
    assert os.listdir(tmp_path / "b") == []
    assert run(fs, do.rename("real", "b/u")) == [0]
    assert (tmp_path / "b/u").read_bytes() == contents(fs, "b/u") == b"real"


def test_a_folder_replaces_neither_a_scratch_file_nor_the_folder_that_holds_one(fs):
    run(fs, do.mkdir("empty"), do.mkdir("full"))
    run_on(fs, "full/s", SCRATCH, do.write(b"kept"))
    assert run(fs, do.rename("empty", "full/s")) == [-errno.ENOTDIR]
    assert run(fs, do.rename("empty", "full"), do.rename("full", "full")) == [-errno.ENOTEMPTY, 0]
    assert contents(fs, "full/s") == b"kept"
