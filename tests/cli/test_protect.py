"""`gpufs protect` and `gpufs verify` on folders. `tests/server/stores/test_sidecars.py` has single files."""

import errno
import os
from pathlib import Path

import pytest
from spoiling import flip
from typer.testing import CliRunner

from gpufs.cli import app
from rpc_server.stores.volume.create import import_volume
from rpc_server.wire.protocol import Verify

SNAPSHOT = "model/snapshots/1"


def command(*arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    return result.exit_code, result.output.splitlines()


def sidecars():
    return sorted(str(path).removesuffix(".gpufs-pi") for path in Path().rglob("*.gpufs-pi"))


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    """A model as Hugging Face's cache has it."""
    monkeypatch.chdir(tmp_path)
    for name in ("model/blobs/a", "model/blobs/b", "model/refs/main", f"{SNAPSHOT}/.git/HEAD", f"{SNAPSHOT}/vae/.own"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(name)
    os.symlink("../../blobs/a", f"{SNAPSHOT}/weights")
    os.symlink("../../../blobs/b", f"{SNAPSHOT}/vae/weights")
    os.symlink("..", f"{SNAPSHOT}/vae/up")
    os.mkfifo(f"{SNAPSHOT}/pipe")


def test_each_file_of_a_folder_is_protected_and_verified(mount, tmp_path):
    files = [f"{SNAPSHOT}/{name}" for name in ("weights", "vae/.own", "vae/weights")]
    note = f"{SNAPSHOT}/.git: passed over; name it to include it"
    assert command("verify", SNAPSHOT)[0] == 3
    assert command("protect", SNAPSHOT) == (0, [note, *(f"{name}: protected" for name in files)])
    assert command("verify", SNAPSHOT) == (0, [note, *(f"{name}: ok" for name in files)])
    assert sidecars() == sorted(files)
    mount(root=tmp_path / SNAPSHOT, verify=Verify.ALL).open("vae/weights").close()
    flip(Path("model/blobs/b"), 3)
    status, lines = command("verify", SNAPSHOT)
    assert (status, lines[3]) == (1, f"{SNAPSHOT}/vae/weights: CORRUPT: 1 bad block")


@pytest.mark.parametrize("lost", ["model/blobs/a", f"{SNAPSHOT}/weights"])
def test_a_file_that_is_gone_fails(lost):
    command("protect", SNAPSHOT)
    os.unlink(lost)
    status, lines = command("verify", SNAPSHOT)
    assert (status, lines[1]) == (4, f"{SNAPSHOT}/weights: FAILED: {os.strerror(errno.ENOENT)}")


def test_other_programs_state_gets_no_sidecar():
    assert command("protect", "model")[0] == command("verify", "model")[0] == 0
    assert sidecars() == ["model/blobs/a", "model/blobs/b", f"{SNAPSHOT}/vae/.own"]


def test_an_empty_folder_is_not_called_sound():
    os.mkdir("empty")
    assert command("verify", "empty") == (4, ["empty: FAILED: the folder holds no files"])


@pytest.mark.parametrize("path", ["data", "data/v"])
def test_a_volume_and_its_members_get_no_sidecar(path):
    os.mkdir("data")
    import_volume("model/blobs/a", "data/v", ["data"] * 3, level=5, chunk_bytes=4096, journal_bytes=1 << 16)
    assert command("protect", path) == (0, ["data/v: a volume, which has checksums of its own"])
    assert command("verify", path) == (4, ["data/v: FAILED: it is a volume, which `gpufs volume scrub` checks"])
    assert sidecars() == []
