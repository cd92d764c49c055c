"""What makes gpufs at home among other libraries: profilers' ranges, log records, reprs, and conda's Python."""

import logging
import subprocess
import sys

import numpy as np
from support import environment

import gpufs

PROGRAM = """
import contextlib, fcntl, os, sys, types

lacking = "memfd_", "MFD_", "RWF_", "copy_file_range", "pidfd_", "F_SEAL", "F_ADD_SEALS", "F_GET_SEALS"
for module in os, fcntl:
    for name in [name for name in dir(module) if name.startswith(lacking)]:
        delattr(module, name)  # As in conda's builds.

@contextlib.contextmanager
def annotate(name, domain):  # As it acts under a profiler.
    print(f"{domain}:{name}(", end="")
    try:
        yield
    finally:
        print(")", end="")

sys.modules["nvtx"] = types.SimpleNamespace(annotate=annotate)
import gpufs

with gpufs.mount(device="sim") as fs, fs.open("f", "w") as file:
    try:
        file.read(bytearray(1))
    except OSError:
        file.write(b"x")
    fs.array("f", dtype="uint8").snapshot("copy")
"""


def test_host_calls_are_nvtx_ranges_and_need_nothing_that_condas_python_lacks(tmp_path):
    options = {"cwd": tmp_path, "env": environment(GPUFS_SIM_SEED="1"), "text": True, "timeout": 200}
    calls = (
        "mount",
        "Mount.open",
        "File.read",
        "File.write",
        "Mount.array",
        "Array.snapshot",
        "File.close",
        "Mount.close",
    )
    assert subprocess.check_output([sys.executable, "-c", PROGRAM], **options) == "".join(f"gpufs:{c}()" for c in calls)
    assert (tmp_path / "f").read_bytes() == (tmp_path / "copy").read_bytes() == b"x"


def test_a_mounts_life_is_logged_below_the_level_of_warnings(mount, caplog):
    with caplog.at_level(logging.DEBUG, "gpufs"), mount() as fs:
        fs.open("f", "w").close()
        fs.recover()
    records = [record for record in caplog.records if record.name == "gpufs"]
    assert [record.getMessage().split()[0] for record in records] == ["mounted", "opened", "recovering", "closed"]
    assert max(record.levelno for record in records) == logging.INFO


def test_every_public_object_says_what_it_is(fs):
    file, array = fs.open("f", "w"), fs.array("t.npy", mode="w+", dtype=np.int16, shape=(3, 2))
    future = file.pwrite(b"12345")
    future.result()
    shown = {
        fs: "cache_size='1 MiB'",
        file: "'f' mode='w'",
        array: "shape=(3, 2) dtype=int16",
        future: "moved 5 bytes",
        fs.stats(): "hits=",
        gpufs.RawKernel("", "search"): "'search'",
        gpufs.RawModule("\n\n"): "2 lines",
        fs.settings: repr(fs.root),
    }
    assert all(type(thing).__name__ in repr(thing) and text in repr(thing) for thing, text in shown.items())
    classes = {value for value in vars(gpufs).values() if isinstance(value, type) and not issubclass(value, Exception)}
    assert set(map(type, shown)) == classes
