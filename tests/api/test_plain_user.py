"""No root, a small /dev/shm, a very long TMPDIR, no main guard, and a first call from a new thread."""

import collections
import os
import shutil
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from servers import new_address
from support import ON_GPU, python

from gpufs.cuda import library
from rpc_server.data.precompile import compile_all
from rpc_server.wire import native

NOBODY = 65534
PROGRAM = """
import os, subprocess, sys, threading
import gpufs, script as do

def work(name, **options):
    with gpufs.mount(cache_size="1MiB", workers=2, **options) as fs:
        do.run_on(fs, name, gpufs.O_GWRONCE, do.write(name.encode()), do.fsync())
        print(do.contents(fs, name), do.run(fs, do.open("locked")))

os.close(os.open("locked", os.O_CREAT, 0))
with subprocess.Popen([sys.executable, "-m", "rpc_server", ".", "--address", sys.argv[1]], stdout=-1) as server:
    thread = threading.Thread(target=work, args=["private"])
    thread.start()
    thread.join()
    try:
        work("shared", server=server.stdout.readline().strip())
    finally:
        server.terminate()
print(os.getuid() != 0, server.returncode, os.listdir(os.environ["TMPDIR"]))
"""


def as_nobody(places):
    """A command's start. In its own view of the files, /dev/shm is small and these places can be reached."""
    steps, ways = ["mount -t tmpfs -o size=64m none /dev/shm"], collections.defaultdict(set)
    for place in places:
        for folder in place.parents:
            ways[folder].add(place.relative_to(folder).parts[0])
    for folder in sorted(folder for folder in ways if not folder.stat().st_mode & stat.S_IXOTH):
        steps += f"cd '{folder}'", f"mount -t tmpfs -o mode=755 none '{folder}'"
        for name in ways[folder]:
            steps += f"mkdir '{folder}/{name}'", f"mount --no-canonicalize --rbind './{name}' '{folder}/{name}'"
    drop = f'exec setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups "$@"'
    start = ["unshare", "--mount", "sh", "-ec", "; ".join([*steps, 'cd "$HOME"', drop]), "sh"]
    if not shutil.which("unshare") or subprocess.run([*start, "true"], env=os.environ | {"HOME": "/"}).returncode:
        pytest.skip("this root cannot make a mount namespace; run the tests as another user")
    return start


def test_a_private_and_a_shared_server_work():
    compile_all()
    compiled = [native._CACHE, *([library.file("").resolve()] if ON_GPU else [])]
    with tempfile.TemporaryDirectory() as home:
        temporary = Path(home, *["long" * 50] * 5)
        temporary.mkdir(parents=True)
        for folder in compiled:  # Or it would spend a minute compiling its own.
            shutil.copytree(folder, Path(home, "cache", folder.name))
        options = python(PROGRAM, new_address(), HOME=home, TMPDIR=str(temporary), GPUFS_CACHE_DIR=f"{home}/cache")
        if os.getuid() == 0:
            for path in (home, *Path(home).rglob("*")):
                os.chown(path, NOBODY, NOBODY)
            places = [Path(place).resolve() for place in (home, sys.base_prefix, *sys.path) if os.path.isdir(place)]
            options["args"][:0] = as_nobody(places)
        result = subprocess.run(**options, cwd=home, capture_output=True, timeout=250)
    assert result.stdout.splitlines() == ["b'private' [-13]", "b'shared' [-13]", "True 0 []"], result.stderr
