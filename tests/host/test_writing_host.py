"""The host's part in writing: fs.open, File, and dirty bytes that outlive a server or the program."""

import errno
import os
import signal
import subprocess

import pytest
import script as do
from script import contents, run, run_on, take_error
from support import is_running, python, random_bytes, sampled, wait_until

from gpufs import O_GWRONCE, O_NOCACHE, O_NOSYNC, O_RDWR, O_WRONLY

REFUSED = -errno.EBADF


@pytest.mark.parametrize(
    ("mode", "size", "results", "after"),
    [
        ("r", 3, [REFUSED, b"old"], b"old"),
        ("r+", 3, [1, b"Nld"], b"Nld"),
        ("rb+", 3, [1, b"Nld"], b"Nld"),
        ("w", 0, [1, REFUSED], b"N"),
        ("wb", 0, [1, REFUSED], b"N"),
        ("w+", 0, [1, b"N"], b"N"),
        ("x", 0, [1, REFUSED], b"N"),
        ("x+", 0, [1, b"N"], b"N"),
    ],
)
def test_each_mode_gives_pythons_access_and_contents(fs, tmp_path, mode, size, results, after):
    if "x" not in mode:
        (tmp_path / "f").write_bytes(b"old")
    with fs.open("f", mode) as file:
        assert (file.mode, file.size) == (mode, size)
        assert run(fs, do.write(b"N", 0, file.fd), do.read(9, 0, file.fd), check=False) == results
        assert (take_error(fs) is not None) == (REFUSED in results)
    assert (tmp_path / "f").read_bytes() == after


def test_only_w_and_x_create_and_x_insists_on_it(fs, tmp_path):
    for mode in ("r", "r+"):
        with pytest.raises(FileNotFoundError):
            fs.open("f", mode)
    fs.open("f", "w").close()
    (tmp_path / "f").write_bytes(b"kept")
    with pytest.raises(FileExistsError):
        fs.open("f", "x")
    assert (tmp_path / "f").read_bytes() == b"kept"


@pytest.mark.parametrize(("mode", "flags"), [("a", 0), ("rw", 0), ("r", O_WRONLY), ("w", O_RDWR)])
def test_a_mode_that_makes_no_sense_is_refused_before_anything_is_made(fs, tmp_path, mode, flags):
    with pytest.raises(ValueError, match="mode"):
        fs.open("f", mode, flags=flags)
    assert os.listdir(tmp_path) == []


def test_w_drops_cached_and_dirty_bytes_alike(fs, tmp_path):
    (tmp_path / "f").write_bytes(b"cached")
    with fs.open("f", "r+") as earlier:
        run(fs, do.read(9, 0, earlier.fd), do.write(b"dirty", 1, earlier.fd), do.write(b"far", 9000, earlier.fd))
        with fs.open("f", "w") as file:
            assert run(fs, do.write(b"N", 3, file.fd), do.read(9, 0, earlier.fd)) == [1, b"\0\0\0N"]
    assert (tmp_path / "f").read_bytes() == b"\0\0\0N"


def test_flags_make_an_uncached_or_a_scratch_file(fs, tmp_path):
    with fs.open("direct", "w", flags=O_NOCACHE) as direct, fs.open("scratch", "w", flags=O_NOSYNC) as scratch:
        run(fs, do.write(b"now", 0, direct.fd), do.write(b"never", 0, scratch.fd))
        scratch.fsync()
        assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"direct": b"now"}
    assert contents(fs, "scratch") == b"never"
    with fs.open("scratch", "w+", flags=O_NOSYNC) as scratch:
        assert scratch.size == 0
    with pytest.raises(FileExistsError):
        fs.open("direct", "w", flags=O_NOSYNC)
    assert (tmp_path / "direct").read_bytes() == b"now"


def test_size_counts_dirty_bytes_and_fsync_and_flush_write_them_back(fs, tmp_path):
    with fs.open("f", "w") as file:
        for turn, write_back in enumerate((file.fsync, fs.flush)):
            run(fs, do.append(b"ab", file.fd))
            assert (file.size, (tmp_path / "f").read_bytes()) == (2 * turn + 2, b"ab" * turn)
            write_back()
            assert (tmp_path / "f").read_bytes() == b"ab" * (turn + 1)
    for use in (file.fsync, lambda: file.size):
        with pytest.raises(ValueError, match="closed"):
            use()


@pytest.mark.parametrize("recovers", [True, False], ids=["recover", "close"])
def test_dirty_bytes_survive_a_killed_server(mount, tmp_path, recovers):
    fs = mount(process=True)
    data = random_bytes(50_000).tobytes()
    fd = run(fs, do.open("part", O_GWRONCE), do.write(data, 1), do.rename("part", "f"))[0]
    os.kill(fs.server_pid, signal.SIGKILL)
    assert run(fs, do.fsync(fd), check=False) == [-errno.ECONNRESET]
    assert take_error(fs).errno == errno.ECONNRESET
    if recovers:
        with pytest.raises(ConnectionResetError):
            fs.flush()
        fs.recover()
        assert run(fs, do.size(fd), do.close(fd)) == [len(data) + 1, 0]
    else:
        fs.close()
    assert (tmp_path / "f").read_bytes() == b"\0" + data


@pytest.mark.filterwarnings("ignore:gpufs had to replace its server")
def test_a_scratch_file_that_ended_with_its_server_is_no_obstacle(mount, tmp_path):
    fs = mount(process=True)
    run_on(fs, "s", O_GWRONCE | O_NOSYNC, do.write(b"old"))
    os.kill(fs.server_pid, signal.SIGKILL)
    fs.recover()
    run_on(fs, "f", O_GWRONCE, do.write(b"z", 3))
    fs.close()
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"f": b"\0\0\0z"}


@pytest.mark.parametrize("status", sampled([0, 3, 1], [1]))
def test_dirty_bytes_are_written_however_python_exits(tmp_path, status):
    ending = {0: "", 3: "raise SystemExit(3)", 1: "raise KeyError"}[status]
    program = f"""
import gpufs
from numba import cuda

@cuda.jit
def write(fs, fd):
    gpufs.gwrite(fs, fd, "dirty", 0)

fs = gpufs.mount(cache_size="1MiB", workers=2)
fs.launch(write, 1, 32, fs, fs.open("f", "w").fd, wait=False)
print(fs.server_pid)
{ending}
"""
    result = subprocess.run(**python(program), cwd=tmp_path, capture_output=True, timeout=200)
    assert result.returncode == status, result.stderr
    assert "atexit" not in result.stderr
    assert (tmp_path / "f").read_bytes() == b"dirty"
    wait_until(lambda: not is_running(int(result.stdout)))
