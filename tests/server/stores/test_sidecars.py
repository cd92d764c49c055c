"""A sidecar that is missing, outdated or damaged is told from corruption, by mounts and by `gpufs verify`."""

import errno
import os
import random
import shutil
import signal
import struct
import zlib
from pathlib import Path

import isal
import numpy as np
import pytest
import script
from common_kernels import gread_one, read_by_name
from spoiling import BLOCK, flip, make_protected, overwrite, sidecar
from support import effort, make_file
from typer.testing import CliRunner

import gpufs
from gpufs import O_CREAT, O_RDWR, O_WRONLY
from gpufs.cli import app
from rpc_server.stores import protection
from rpc_server.wire.protocol import Verify

FIXTURE = Path(__file__).parents[2] / "fixtures/sidecar-1"


def command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return result.exit_code, result.output


def of_a_later_version(path):
    header = bytearray(sidecar(path).read_bytes()[:60])
    header[9] = 2
    overwrite(sidecar(path), header + struct.pack(">I", zlib.crc32(header)))


FAULTS = {
    "missing": (lambda path: sidecar(path).unlink(), errno.ENODATA, "no sidecar", 3),
    "rewritten": (lambda path: make_file(path, path.stat().st_size, 1), errno.EKEYEXPIRED, "outdated", 3),
    "resized": (lambda path: overwrite(path, b"more", path.stat().st_size), errno.EKEYEXPIRED, "outdated", 3),
    "header": (lambda path: flip(sidecar(path), 11), errno.EBADMSG, "damaged", 3),
    "cut": (lambda path: os.truncate(sidecar(path), 100), errno.EBADMSG, "damaged", 3),
    "empty": (lambda path: os.truncate(sidecar(path), 0), errno.EBADMSG, "damaged", 3),
    "later": (of_a_later_version, errno.EPROTONOSUPPORT, "upgrade", 4),
}


@pytest.mark.parametrize(("spoil", "code", "words", "status"), FAULTS.values(), ids=FAULTS)
def test_a_sidecar_of_no_use_fails_the_open_with_its_own_error(
    verifying, tmp_path, protected_bytes, spoil, code, words, status
):
    fs, path = verifying(), tmp_path / "f"
    assert read_by_name(fs, ["f"], 9) == [protected_bytes[:9]]  # What is cached changes nothing.
    spoil(path)
    assert read_by_name(fs, ["f"], 9) == [-code]
    with pytest.raises(OSError, match=words) as caught:
        fs.open("f")
    assert (caught.value.errno, caught.value.filename) == (code, "f")
    found, output = command("verify", path)
    assert (found, words in output.lower(), "CORRUPT" in output) == (status, True, False)
    needs_force = status == 4 or spoil is FAULTS["rewritten"][0]
    found, output = command("protect", path, *["--force"] * needs_force)
    assert (found, "as it now is" in output) == (0, code != errno.ENODATA and not needs_force)
    assert read_by_name(fs, ["f"], 9) == [path.read_bytes()[:9]]


@pytest.mark.parametrize("size", [0, 1, BLOCK, (2 << 20) + BLOCK + 5])
def test_protect_leaves_the_file_alone_and_writes_the_format_that_the_notes_give(tmp_path, size):
    data, before = make_file(path := tmp_path / "é f", size).tobytes(), path.stat()
    assert command("protect", path) == (0, f"{path}: protected\n")
    assert (path.read_bytes(), path.stat().st_ctime_ns) == (data, before.st_ctime_ns)
    stored = sidecar(path).read_bytes()
    magic, version, tag, *rest = struct.unpack_from(">8sHHIQq28xI", stored)
    assert (magic, version, rest) == (b"GPUFS-PI", 1, [BLOCK, size, before.st_mtime_ns, zlib.crc32(stored[:60])])
    blocks = [data[at : at + BLOCK].ljust(BLOCK, b"\0") for at in range(0, size, BLOCK)]
    assert stored[64:] == b"".join(struct.pack(">IH2xQ", isal.crc32c(block), tag, n) for n, block in enumerate(blocks))
    assert command("verify", *tmp_path.iterdir()) == (0, f"{path}: ok\n")


def test_verify_lists_bad_blocks_and_protect_does_not_vouch_for_them(tmp_path, protected_bytes):
    flip(path := tmp_path / "f", BLOCK + 1)
    flip(sidecar(path), 64 + 4 * 16 + 15)
    make_protected(tmp_path / "good", 10)
    assert "already protected" in command("protect", path)[1]
    status, output = command("verify", tmp_path / "absent", path, os.devnull, tmp_path / "good")
    assert status == 1
    for part in ("absent: FAILED: No such file", "f: CORRUPT: 2 bad blocks\n  offset 4096: guard is 0x", "good: ok"):
        assert part in output
    assert "offset 16384: reference tag is 0x14 in the sidecar, not 0x4" in output
    assert "not a regular file" in output
    assert "upload it with its sidecar" in command("protect", "s3://bucket/f")[1]


OCCASIONS = {
    "touched": lambda path: os.utime(path, (1, 1)),
    **{f"byte-{at}": lambda path, at=at: flip(sidecar(path), at) for at in (0, 11, 23, 40)},
    "blank header": lambda path: overwrite(sidecar(path), bytes(64)),
    "cut": lambda path: os.truncate(sidecar(path), 64 + 2 * 16 + 3),
    "grown": lambda path: os.truncate(sidecar(path), 9999),
}


@pytest.mark.parametrize("name", ["f", "link"])
@pytest.mark.parametrize("occasion", OCCASIONS.values(), ids=OCCASIONS)
def test_protect_compares_before_it_replaces_a_sidecar(tmp_path, protected_bytes, occasion, name):
    (tmp_path / "link").symlink_to(path := tmp_path / "f")
    flip(path, BLOCK + 1)
    occasion(path)
    before = sidecar(path).read_bytes(), sorted(tmp_path.iterdir())
    status, output = command("protect", tmp_path / name)
    assert (status, "in 1 block, the first at offset 4096" in output, "--force" in output) == (1, True, True)
    assert (sidecar(path).read_bytes(), sorted(tmp_path.iterdir())) == before
    flip(path, BLOCK + 1)
    assert (command("protect", tmp_path / name)[0], command("verify", tmp_path / name)[0]) == (0, 0)


def test_any_sidecar_gives_a_clear_answer_and_vouches_for_no_damage(mount, tmp_path):
    data, chance, fs = make_protected(path := tmp_path / "f", BLOCK + 9), random.Random(0), mount()
    sound, refusals = sidecar(path).read_bytes(), (errno.EKEYEXPIRED, errno.EBADMSG, errno.EPROTONOSUPPORT, errno.EIO)
    for turn in range(effort(100, 1000)):
        damaged = bytearray(sound)
        for _ in range(chance.randrange(1, 4)):
            at, width = chance.choice([(8, 2), (10, 2), (12, 4), (16, 8), (24, 8), (chance.randrange(96), 1)])
            value = chance.choice([0, 1, -1, 1 << chance.randrange(8 * width), chance.getrandbits(8 * width)])
            damaged[at : at + width] = (value % (1 << 8 * width)).to_bytes(width)
        if chance.random() < 0.7:
            damaged[60:64] = struct.pack(">I", zlib.crc32(damaged[:60]))
        sidecar(path).write_bytes(damaged.ljust(200, b"\0")[: chance.choice([96, 96, 96, chance.randrange(200)])])
        is_corrupt = turn % 2
        overwrite(path, bytes([data[BLOCK] ^ is_corrupt]), BLOCK)
        try:
            assert list(protection.bad_blocks(str(path))) or not is_corrupt
        except OSError as error:
            assert error.errno in refusals
        if turn % 10 < 2:
            try:
                with fs.open("f") as file:
                    fs.invalidate()
                    assert gread_one(fs, file.fd, BLOCK, 9) == data[BLOCK:]
            except OSError as error:
                assert error.errno in refusals


def test_a_file_that_changes_while_it_is_protected_keeps_its_old_sidecar(tmp_path, protected_bytes):
    old = sidecar(tmp_path / "f").read_bytes()
    with pytest.raises(OSError, match="changed while it was read"):
        protection.protect(str(tmp_path / "f"), lambda count: make_file(tmp_path / "f", len(protected_bytes), 1))
    assert (sidecar(tmp_path / "f").read_bytes(), len(os.listdir(tmp_path))) == (old, 2)


@pytest.mark.parametrize(("mode", "sidecar_mode"), [(0o600, 0o600), (0o444, 0o444), (0o750, 0o640)])
def test_a_sidecar_gets_its_files_mode_and_mtime(tmp_path, mode, sidecar_mode):
    make_file(path := tmp_path / "f", 9)
    path.chmod(mode)
    protection.protect(str(path))
    status = sidecar(path).stat()
    assert (status.st_mode & 0o777, status.st_mtime_ns) == (sidecar_mode, path.stat().st_mtime_ns)
    assert sorted(tmp_path.iterdir()) == [path, sidecar(path)]


@pytest.mark.parametrize("copy", [shutil.copy, shutil.copy2])
def test_the_fixture_of_version_1_is_read_wherever_it_is_copied(verifying, tmp_path, copy):
    shutil.copytree(FIXTURE, tmp_path / "copy", copy_function=copy)
    assert command("verify", tmp_path / "copy/data.bin")[0] == 0
    assert read_by_name(verifying(), ["copy/data.bin"], 10_000) == [np.arange(2300, dtype=">u4").tobytes()]
    flip(tmp_path / "copy/data.bin", 9199)
    assert command("verify", tmp_path / "copy/data.bin")[0] == 1


def test_a_mount_that_verifies_changes_no_protected_file_and_writes_others(verifying, tmp_path, protected_bytes):
    fs, name = verifying(), sidecar(tmp_path / "f").name
    with pytest.raises(PermissionError, match="no protected file"):
        fs.open("f", "w")
    assert script.run_on(fs, "out", O_RDWR | O_CREAT, script.write(b"abc"), script.read(9)) == [3, b"abc"]
    calls = [script.open(path, flags) for path in ("f", name) for flags in (O_WRONLY, O_RDWR, O_CREAT)]
    calls += [script.unlink("f"), script.unlink(name), script.rename("out", "f"), script.rename("f", "g")]
    assert script.run(fs, *calls) == [-errno.EPERM] * len(calls)
    assert (command("verify", tmp_path / "f")[0], (tmp_path / "out").read_bytes()) == (0, b"abc")


def test_pages_that_were_cached_unchecked_do_not_serve_a_file_that_is_now_protected(mount, tmp_path):
    data = make_file(tmp_path / "f", BLOCK).tobytes()
    fs = mount(verify=Verify.PROTECTED)
    with fs.open("f") as early:
        assert gread_one(fs, early.fd, 0, BLOCK) == data
        command("protect", tmp_path / "f")
        for _ in range(2):
            assert (read_by_name(fs, ["f"], BLOCK), fs.stats().blocks_verified) == ([data], 1)


def test_a_mount_that_does_not_verify_takes_no_notice(mount, tmp_path, protected_bytes):
    fs = mount(verify=Verify.NOTHING)
    flip(tmp_path / "f", 0)
    assert script.run_on(fs, "f", O_RDWR, script.read(1), script.write(b"x")) == [bytes([protected_bytes[0] ^ 0x10]), 1]


@pytest.mark.parametrize("shared", [False, True])
def test_a_new_server_goes_on_with_the_same_sidecar_or_not_at_all(verifying, serve, tmp_path, protected_bytes, shared):
    make_protected(tmp_path / "g", 10)
    server = serve() if shared else None
    fs = verifying(server=server.address) if shared else verifying(process=True, direct_io=True)
    with fs.open("f") as kept, fs.open("g") as replaced:
        os.kill(fs.server_pid, signal.SIGKILL)
        sidecar(tmp_path / "g").unlink()
        flip(tmp_path / "f", BLOCK)
        if shared:
            server.kill()
            serve(address=server.address)
        fs.recover()
        assert gread_one(fs, kept.fd, 0, BLOCK) == protected_bytes[:BLOCK]
        assert gread_one(fs, kept.fd, BLOCK, 1, check=False) == -errno.EIO
        assert gread_one(fs, replaced.fd, 0, 1, check=False) == -errno.ESTALE
        assert script.take_error(fs).offset == BLOCK


@pytest.mark.parametrize("shared", [False, True])
def test_a_link_leads_to_the_sidecar_too(mount, serve, tmp_path, protected_bytes, shared):
    (tmp_path / "link").symlink_to("f")
    flip(tmp_path / "f", 0)
    fs = mount(verify=Verify.PROTECTED, server=serve().address if shared else None)
    assert (command("verify", tmp_path / "link")[0], read_by_name(fs, ["."], 1)) == (1, [-errno.EISDIR])
    with fs.open("link", pin=True) as file, pytest.raises(gpufs.ChecksumError):
        gread_one(fs, file.fd, 0, 1)
    assert script.run(fs, script.open("link", O_RDWR), script.unlink("link")) == [-errno.EPERM, 0]


def test_only_a_writer_opens_an_unprotected_file_whatever_has_its_sidecars_name(verifying, tmp_path):
    make_file(tmp_path / "f", 9)
    sidecar(tmp_path / "f").mkdir()
    calls = script.open("f"), script.open("f", O_CREAT), script.open("absent"), script.unlink("f")
    assert script.run(verifying(), *calls) == [-errno.ENODATA, -errno.ENODATA, -errno.ENOENT, 0]


def test_a_file_that_is_protected_while_open_can_still_be_invalidated_and_recovered(mount, tmp_path):
    old, fs = make_file(tmp_path / "f", 9).tobytes(), mount(verify=Verify.PROTECTED, process=True)
    with fs.open("f") as file:
        assert gread_one(fs, file.fd, 0, 9) == old
        overwrite(tmp_path / "f", b"new bytes")
        command("protect", tmp_path / "f")
        fs.invalidate("f")
        assert gread_one(fs, file.fd, 0, 9) == b"new bytes"
        os.kill(fs.server_pid, signal.SIGKILL)
        fs.recover()
        fs.invalidate()
        assert gread_one(fs, file.fd, 0, 9) == b"new bytes"


def test_verify_takes_three_values(tmp_path):
    with pytest.raises(ValueError, match='True, False or "if-protected"'):
        gpufs.mount(tmp_path, verify="yes")
