"""The host's calls on names, and the paths that all its calls take."""

import errno
import glob
import itertools
import os
import threading

import numpy as np
import pytest
import script
from support import make_file, to_numpy
from volumes import fails_with
from websites import plain_server, status

import gpufs
from gpufs import O_NOSYNC
from rpc_server.control import queries
from rpc_server.stores.local import LocalStore
from rpc_server.stores.volume.create import import_volume

X = np.arange(12, dtype="f4").reshape(3, 4)
TREE = "a/p-10.npy", "a/p-2.npy", "a/.p-3.npy", "a/b/c/p-1.npy", "a/.git/x.npy", "a.b/p-02.npy", "[x]/y", "top.npy"
PATTERNS = (
    *("*", ".*", "**", "**/", "*/", "a/**", "**/*.npy", "a/**/p-?.npy", "*/*", "*/p-2.npy", "**/.*", "**/c", "a/"),
    *("[[]x]/*", "a/.git/**", "**/**/p-1.npy", "./a/*", "top.npy", "top.npy/", "top.npy/*", "no/*", "no", ""),
)


def make_tree(root, names=TREE):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)


@pytest.fixture(params=["private", "shared"])
def either(request, mount, serve):
    return mount(server=serve().address if request.param == "shared" else None)


def test_names_change_as_by_os(either, tmp_path):
    fs = either
    fs.mkdir("d")
    with fs.open("d/old", "w") as file:
        file.write(np.ones(5, np.uint8), 0)
        fs.rename("d/old", tmp_path / "d/new")
    assert fs.listdir("d") == os.listdir(tmp_path / "d") == ["new"]
    assert (fs.info("d/new"), fs.info("d").is_dir, fs.listdir(b".")) == ((5, False), True, [b"d"])
    refused = [
        (errno.EEXIST, fs.mkdir, "d"),
        (errno.EISDIR, fs.unlink, "d"),
        (errno.ENOTDIR, fs.listdir, "d/new"),
        *((errno.ENOENT, call, "no/no") for call in (fs.mkdir, fs.unlink, fs.listdir, fs.info)),
        *((errno.EXDEV, call, "../x") for call in (fs.mkdir, fs.unlink, fs.listdir, fs.info, fs.glob)),
    ]
    for code, call, path in refused:
        with pytest.raises(OSError, match=call.__name__) as raised:
            call(path)
        assert (raised.value.errno, raised.value.filename) == (code, path)
    with pytest.raises(FileNotFoundError, match="'no' -> 'other'"):
        fs.rename("no", "other")
    fs.unlink("d/new")
    assert fs.listdir("d") == []


def test_a_read_only_mount_changes_no_name(mount, tmp_path):
    make_tree(tmp_path, ["f"])
    fs = mount(readonly=True)
    for call, *paths in [(fs.mkdir, "d"), (fs.unlink, "f"), (fs.rename, "f", "g")]:
        with fails_with(errno.EROFS):
            call(*paths)
    assert fs.listdir() == ["f"]


def test_info_counts_unwritten_bytes_and_scratch_files(either, tmp_path):
    fs = either
    with fs.open("lasting", "w") as lasting, fs.open("scratch", "w+", flags=O_NOSYNC) as scratch:
        for file in (lasting, scratch):
            script.run(fs, script.write(b"dirty", 100, file.fd))
        assert {path.name: path.stat().st_size for path in tmp_path.iterdir()} == {"lasting": 0}
        assert fs.info("lasting") == fs.info("scratch") == (105, False)
    fs.rename("scratch", "moved")
    assert fs.listdir() == fs.glob("*") == ["lasting", "moved"]
    assert (fs.info("moved").size, fs.glob("moved")) == (105, ["moved"])
    fs.unlink("moved")
    os.truncate(tmp_path / "lasting", 7)
    assert (fs.listdir(), fs.info("lasting").size) == (["lasting"], 7)


def test_a_volume_is_a_file(fs, tmp_path):
    make_file(tmp_path / "source", 9000)
    members = [tmp_path / f".{index}" for index in range(3)]
    import_volume(tmp_path / "source", tmp_path / "v", members, level=5, chunk_bytes=8192, journal_bytes=1 << 18)
    assert (fs.info("v"), fs.glob("**"), fs.glob("*/")) == ((9000, False), ["source", "v"], [])


def test_queries_launch_nothing_and_come_in_pages(fs, tmp_path, monkeypatch):
    names = [f"part-{number}" for number in range(2000)] + [os.fsdecode(b"\xff\n")]
    for name in names:
        (tmp_path / name).touch()
    os.mkfifo(tmp_path / ".pipe")
    with monkeypatch.context() as patch:
        patch.setattr(queries, "_PAGE_BYTES", 1000)
        patch.setattr(fs._parts.completions, "run_service", None)
        assert fs.listdir() == sorted(os.listdir(tmp_path))
        assert fs.glob("*") == names
        assert fs.info("part-7") == fs.info(".pipe") == (0, False)


def test_a_stalled_disk_times_out_and_keeps_no_other_call_waiting(mount):
    may_answer = threading.Event()

    class Stalled(LocalStore):
        def list(self, path):
            may_answer.wait(20)
            return super().list(path)

    fs = mount(store=Stalled, timeout_s=0.3)
    with pytest.raises(TimeoutError, match="listdir"):
        fs.listdir()
    assert fs.info(".").is_dir
    may_answer.set()


def test_glob_matches_what_python_does(either, tmp_path):
    make_tree(tmp_path)
    (tmp_path / "latest").symlink_to("a/b")
    (tmp_path / "dangling").symlink_to("nothing")
    for pattern in (*PATTERNS, "dangling", "a/../*"):
        assert sorted(either.glob(pattern)) == sorted(set(glob.glob(pattern, root_dir=tmp_path, recursive=True)))
    assert either.glob("**/p-*") == ["a/b/c/p-1.npy", "a/p-2.npy", "a/p-10.npy", "a.b/p-02.npy", "latest/c/p-1.npy"]


def test_glob_ends_among_cycles(fs, tmp_path):
    folders = [f"d{number}" for number in range(12)]
    make_tree(tmp_path, [f"{folder}/f" for folder in folders])
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "d0/up").symlink_to("..")
    assert fs.glob("**/f") == [f"{folder}/f" for folder in folders]
    for folder, other in itertools.permutations(folders, 2):
        (tmp_path / folder / other).symlink_to(f"../{other}")
    assert {f"{folder}/f" for folder in folders} <= set(fs.glob("**/f"))


def test_glob_refuses_a_cycle_that_a_remote_hides(mount_url, tmp_path):
    for name in "ab":
        (tmp_path / name).symlink_to(".")
    with plain_server(tmp_path) as url, fails_with(errno.ELOOP):
        mount_url(url).glob("**/f")


def test_a_url_has_names_too(mount_url, place):
    for name in TREE:
        place.put(name, name.encode())
    fs = mount_url(place.url, place.options)
    assert fs.listdir("a") == [".git", ".p-3.npy", "b", "p-10.npy", "p-2.npy"]
    assert fs.glob("**/p-*") == ["a/b/c/p-1.npy", "a/p-2.npy", "a/p-10.npy", "a.b/p-02.npy"]
    assert (fs.glob("*/p-2.npy"), fs.glob("*/"), fs.glob("no/*")) == (["a/p-2.npy"], ["[x]/", "a/", "a.b/"], [])
    assert [fs.info(path) for path in (".", "a/b", f"{place.url}/top.npy")] == [(0, True), (0, True), (7, False)]
    assert fs.glob(f"{place.url}/a/p-?.npy") == ["a/p-2.npy"]
    with fails_with(errno.ENOENT):
        fs.info("no")
    with fails_with(errno.EROFS):
        fs.unlink("top.npy")
    with fails_with(errno.EXDEV):
        fs.open(f"{place.url}2/top.npy")


def test_a_web_server_without_index_pages_says_so(mount_url, site):
    site.put("a b", b"data")
    fs = mount_url(f"{site.url}?token=secret")
    assert fs.glob("a b") == ["a b"]
    assert fs.info(f"{site.url}/a%20b?token=secret").size == 4
    with pytest.raises(OSError, match="not under") as raised:
        fs.info(f"{site.origin}/other?token=secret")
    assert "secret" not in str(raised.value)
    site.always = status(404)
    for call in (fs.listdir, fs.glob):
        with pytest.raises(OSError, match="no index page"):
            call("*")


def test_an_absolute_path_may_reach_the_root_by_any_name(mount, tmp_path):
    real, link, outside = tmp_path / "snapshots/[1]", tmp_path / "link", tmp_path / "outside"
    real.mkdir(parents=True)
    link.symlink_to(real)
    np.save(tmp_path / "blob.npy", X)
    np.save(real / "own.npy", X)
    (real / "x.npy").symlink_to("../../blob.npy")  # As in Hugging Face's cache.
    outside.symlink_to(real / "own.npy")
    fs = mount(root=link)
    for path in (real / "x.npy", link / "x.npy", os.fsencode(f"{real}//../[1]/x.npy"), outside):
        with fs.array(path) as a:
            assert np.array_equal(to_numpy(a[[2, 0]]), X[[2, 0]])
    with fs.open(real / "x.npy") as file:
        fs.invalidate(real / "x.npy")
        assert file.name == "x.npy"
    assert fs.listdir(real) == fs.listdir(f"{link}/") == ["own.npy", "x.npy"]
    assert fs.glob(real / "x*") == [str(real / "x.npy")]
    for call, path in [(fs.open, tmp_path / "blob.npy"), (fs.info, real / ".."), (fs.unlink, outside), (fs.glob, "/*")]:
        with fails_with(errno.EXDEV):
            call(path)
    fs.unlink(link / "x.npy")
    assert (os.listdir(real), (tmp_path / "blob.npy").exists()) == (["own.npy"], True)


def test_a_tilde_in_the_root_is_the_home_folder(tmp_path, monkeypatch):
    make_tree(tmp_path, ["data/f"])
    (tmp_path / ".cache").symlink_to(os.path.expanduser("~/.cache"))  # Or the server would be compiled anew.
    monkeypatch.setenv("HOME", str(tmp_path))
    settings = gpufs.MountSettings("~/data", device="sim", cache_size="1MiB", workers=1)
    assert settings.root == str(tmp_path / "data")
    with gpufs.mount("~/data", device="sim", cache_size="1MiB", workers=1) as fs:
        assert (fs.settings, fs.listdir()) == (settings, ["f"])
