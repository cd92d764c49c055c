"""Sequential reads of protected data in the host's page cache, each beside the same read of a plain file."""

import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

import gpufs
from gpufs.bench import reads, sampling
from gpufs.bench.harness import PAGE_BYTES, STREAM_BYTES, Harness
from gpufs.bench.results import OURS, Figure, Row
from gpufs.bench.timing import Timing
from rpc_server.stores.volume import link_name


def _stream(harness: Harness, fs: gpufs.Mount, fd: int, counter: str | None) -> Timing:
    """One pass, in which this field of `Stats` must rise."""
    before = fs.stats()
    timing = reads.missing_pass(harness, fs, fd, np.arange(harness.size_bytes // STREAM_BYTES), STREAM_BYTES)
    least = harness.size_bytes // PAGE_BYTES if counter == "blocks_verified" else 1
    if counter and getattr(fs.stats() - before, counter) < least:
        raise AssertionError(f"a pass had fewer than {least} {counter}")
    return timing


def _rates(harness: Harness, files: dict[str, tuple[gpufs.Mount, str, str | None]]) -> list[Figure]:
    """They take turns, so that a change in the machine's speed meets all."""
    runs = {
        label: partial(_stream, harness, fs, fs.open(name).fd, counter) for label, (fs, name, counter) in files.items()
    }
    return [figure.rate(harness.size_bytes / 1e9) for figure in sampling.in_turns(runs, harness.repeats)]


def verified(harness: Harness) -> Iterator[Row]:
    from rpc_server.stores.protection import protect  # It loads compiled code, and every command imports this module.

    name = harness.warm_file()
    protect(str(harness.data.path))
    with harness.mount(verify=True) as verifying, harness.mount() as plain:
        files = {OURS: (verifying, name, "blocks_verified"), "without verify": (plain, name, None)}
        ours, peer = _rates(harness, files)
    yield Row("Sequential read, verify=True", "GB/s", ours, peers=[peer])


def _without_a_member(folder: Path) -> Path:
    """Another folder for the same members, less one."""
    copy = shutil.copytree(folder, folder.with_name("degraded"), symlinks=True)
    (copy / link_name(1)).unlink()
    return copy


def _volume(harness: Harness, level: int, members: int) -> Iterator[Row]:
    from rpc_server.stores.volume.create import import_volume

    name = harness.warm_file()
    with (
        tempfile.TemporaryDirectory(dir=harness.folder) as scratch,
        harness.mount() as fs,
        harness.mount(verify=True) as verifying,
    ):
        folder = Path(scratch, "healthy")
        import_volume(harness.data.path, folder, [scratch] * members, level=level)
        whole, less_one = (str(path.relative_to(harness.folder)) for path in (folder, _without_a_member(folder)))
        files = {
            "a plain file": (fs, name, None),
            "the healthy volume": (fs, whole, None),
            "degraded": (fs, less_one, "blocks_rebuilt"),
            "verified": (verifying, whole, "blocks_verified"),
        }
        plain, healthy, degraded, checked = _rates(harness, files)
    work = f"RAID{level} of {members}"
    yield Row(f"{work}: sequential read", "GB/s", replace(healthy, name=OURS), peers=[plain])
    yield Row(f"{work}: a member missing", "GB/s", replace(degraded, name=OURS), peers=[healthy])
    yield Row(f"{work}: verify=True", "GB/s", replace(checked, name=OURS), peers=[healthy])


def volumes(harness: Harness) -> Iterator[Row]:
    """All members are on the one disk, which does not matter while they are cached."""
    yield from _volume(harness, 5, 5)
    yield from _volume(harness, 6, 6)
