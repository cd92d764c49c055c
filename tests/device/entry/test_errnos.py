"""Each call fails as the host's own does in a twin folder. A path call only returns its error; any other raises too."""

import errno
import mmap
import os

import pytest
import script as do
from script import run, take_error

from gpufs import O_CREAT, O_EXCL, O_RDONLY, O_RDWR, O_WRONLY, PROT_READ, PROT_WRITE

LONG = "n" * 256
BAD_PATHS = ["", "missing", "missing/x", "file/x", "file/", "loop", "loop/x", "dangling", LONG, "locked/x"]
PATHS = [*BAD_PATHS, ".", "file", "link", "empty", "empty/", "full", "new/", "secret"]
OPEN_FLAGS = [O_RDONLY, O_WRONLY, O_RDWR, O_RDONLY | O_CREAT, O_RDWR | O_CREAT | O_EXCL, O_RDWR | O_CREAT]
RENAMES = [
    *((path, "new") for path in BAD_PATHS),
    *(
        ("file", path)
        for path in ("", "missing/x", "file/x", "new/", LONG, "locked/x", "empty", "full", "file", "link")
    ),
    *(("empty", path) for path in ("file", "full", "empty/inside", "empty", ".")),
    ("full", "empty"),
    (".", "new"),
]
PATH_CASES = {
    "gopen": (do.open, lambda *args: os.close(os.open(*args)), [(p, f) for p in PATHS for f in OPEN_FLAGS]),
    "gunlink": (do.unlink, os.unlink, [(path,) for path in PATHS]),
    "grename": (do.rename, os.rename, [step for case in RENAMES for step in (case, case[::-1])]),
    "gmkdir": (do.mkdir, os.mkdir, [(path,) for path in PATHS]),
    "glistdir": (do.listdir, os.listdir, [(path,) for path in PATHS]),
}
DIFFERENT = {("gopen", path, O_RDONLY): "EISDIR" for path in (".", "empty", "empty/", "full")}  # Only files open.

DESCRIPTOR_CASES = {
    "gread": (lambda fd: do.read(1, 0, fd), lambda fd: os.pread(fd, 1, 0)),
    "gread before the start": (lambda fd: do.read(1, -1, fd), lambda fd: os.pread(fd, 1, -1)),
    "gwrite": (lambda fd: do.write(b"x", 0, fd), lambda fd: os.pwrite(fd, b"x", 0)),
    "gwrite of nothing": (lambda fd: do.write(b"", 0, fd), lambda fd: os.pwrite(fd, b"", 0)),
    "gwrite before the start": (lambda fd: do.write(b"x", -1, fd), lambda fd: os.pwrite(fd, b"x", -1)),
    "gappend": (lambda fd: do.append(b"x", fd), lambda fd: os.pwrite(fd, b"x", 3)),
    "gftruncate": (lambda fd: do.truncate(1, fd), lambda fd: os.ftruncate(fd, 1)),
    "gftruncate below zero": (lambda fd: do.truncate(-1, fd), lambda fd: os.ftruncate(fd, -1)),
    "gfsync": (do.fsync, os.fsync),
    "gfsize": (do.size, os.fstat),
    "gmmap": (lambda fd: do.mmap(1, 0, PROT_READ, fd), lambda fd: mmap.mmap(fd, 1, prot=mmap.PROT_READ).close()),
    "gmmap to write": (lambda fd: do.mmap(1, 0, PROT_WRITE, fd), lambda fd: mmap.mmap(fd, 1).close()),
}


def furnish(folder):
    for name in ("empty", "full", "locked"):
        (folder / name).mkdir(parents=True)
    for name in ("file", "full/file", "secret"):
        (folder / name).write_bytes(b"abc")
    for name, target in (("link", "file"), ("loop", "loop"), ("dangling", "nowhere")):
        (folder / name).symlink_to(target)
    (folder / "secret").chmod(0)
    (folder / "locked").chmod(0o500)


def tree(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def name_of(result):
    return errno.errorcode[-result] if isinstance(result, int) and result < 0 else "success"


def on_host(function, *args):
    try:
        function(*args)
    except OSError as error:
        return errno.errorcode[error.errno]
    return "success"


@pytest.fixture
def fs(mount, tmp_path, monkeypatch):
    furnish(tmp_path / "mounted")
    furnish(tmp_path / "twin")
    fs = mount(root=tmp_path / "mounted")
    monkeypatch.chdir(tmp_path / "twin")
    return fs


@pytest.mark.parametrize("name", PATH_CASES)
def test_a_path_call_returns_the_hosts_errno_and_raises_nothing(fs, tmp_path, name):
    describe, host_call, cases = PATH_CASES[name]
    expected = {(at, *case): DIFFERENT.get((name, *case)) or on_host(host_call, *case) for at, case in enumerate(cases)}
    results = run(fs, *(describe(*case) for case in cases))
    assert dict(zip(expected, map(name_of, results), strict=True)) == expected
    assert tree(tmp_path / "mounted") == tree(tmp_path / "twin")


@pytest.mark.parametrize("name", DESCRIPTOR_CASES)
def test_a_descriptor_call_returns_the_hosts_errno_and_raises_it_too(fs, name):
    describe, host_call = DESCRIPTOR_CASES[name]
    for flags, closed in ((O_RDONLY, False), (O_WRONLY, False), (O_RDWR, False), (O_RDWR, True)):
        if closed and name == "gftruncate below zero":
            continue  # POSIX does not say which of two faults is reported.
        host_fd, (fd,) = os.open("file", flags), run(fs, do.open("file", flags))
        if closed:
            run(fs, do.close(fd))
        expected = on_host(host_call, 2**31 - 1 if closed else host_fd)
        os.close(host_fd)
        release = [do.munmap()] if name.startswith("gmmap") else []
        assert name_of(run(fs, describe(fd), *release, check=False)[0]) == expected, (flags, closed)
        error = take_error(fs)
        assert name_of(-error.errno if error else 0) == expected
        if error:
            assert error.strerror.startswith(name.split()[0])
            assert error.filename == (None if closed else "file")


@pytest.mark.parametrize("path", ["../twin/file", "full/../../twin/file", "{twin}/file"])
def test_no_path_call_reaches_outside_the_root(fs, tmp_path, path):
    path, before = path.format(twin=tmp_path / "twin"), tree(tmp_path)
    calls = do.open(path, O_RDWR | O_CREAT), do.unlink(path), do.mkdir(path), do.listdir(path)
    assert run(fs, *calls, do.rename(path, "new"), do.rename("file", path)) == [-errno.EXDEV] * 6
    assert tree(tmp_path) == before


def test_a_path_past_the_limit_is_enametoolong_to_every_path_call(fs, tmp_path):
    path, before = "./" * 2046 + "file", tree(tmp_path)
    assert on_host(os.stat, path) == "ENAMETOOLONG"
    calls = do.open(path, O_RDWR | O_CREAT), do.unlink(path), do.mkdir(path), do.listdir(path)
    assert run(fs, *calls, do.rename(path, "new"), do.rename("link", path)) == [-errno.ENAMETOOLONG] * 6
    assert [on_host(call, path) for call in (fs.open, fs.array, fs.invalidate)] == ["ENAMETOOLONG"] * 3
    assert tree(tmp_path) == before


def test_using_a_failed_open_raises_whichever_error_it_had(fs):
    codes = {"empty": errno.EISDIR, "file/x": errno.ENOTDIR, "loop": errno.ELOOP, LONG: errno.ENAMETOOLONG}
    for path, code in codes.items():
        assert run(fs, do.open(path), do.write(b"x"), do.close(), check=False) == [-code] * 3
        error = take_error(fs)
        assert (error.errno, error.filename) == (code, path)


def test_a_size_that_no_file_can_have_is_efbig(fs):
    most = 2**63 - 1
    calls = do.open("file", O_RDWR), do.write(b"x", most - 1), do.truncate(most), do.size(), do.close()
    assert run(fs, *calls, check=False)[1:] == [-errno.EFBIG, -errno.EFBIG, 3, 0]
    assert take_error(fs).errno == errno.EFBIG
