import contextlib
import subprocess
import tempfile
from pathlib import Path

import pytest


@pytest.fixture(params=["disk", "tmpfs"])
def folder(request, tmp_path):
    if request.param == "disk":
        yield tmp_path
    else:
        with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
            yield Path(name)


@contextlib.contextmanager
def mounted(folder, script):
    """The working folder of a child that has run `script` in namespaces of its own, where it may mount."""
    command = ["sh", "-c", f"unshare -Urm sh -c '{script} && echo $$ && cat'"]
    with subprocess.Popen(command, cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        pid = child.stdout.readline()
        if not pid:
            pytest.skip("that file system cannot be mounted here")
        yield Path(f"/proc/{int(pid)}/cwd")


@pytest.fixture
def overlay(tmp_path):
    """The lower layer and the merged folder of an overlay."""
    layers = "mount -t tmpfs none . && cd $PWD && mkdir l u w m"
    with mounted(tmp_path, f"{layers} && mount -t overlay -o lowerdir=l,upperdir=u,workdir=w none m") as top:
        yield top / "l", top / "m"


@pytest.fixture
def small_disk(tmp_path):
    """A folder with room for 64 KiB."""
    with mounted(tmp_path, "mount -t tmpfs -o size=64k none . && cd $PWD") as top:
        yield top


@pytest.fixture
def unknown_disk(tmp_path):
    """A folder on a file system that the server does not write by mappings."""
    with mounted(tmp_path, "mount -t ramfs none . && cd $PWD") as top:
        yield top
