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
from gpufs.bench.results import OURS, Figure, Row
from gpufs.bench.rig import PAGE_BYTES, STREAM_BYTES, Rig
from gpufs.bench.timing import Timing
from rpc_server.stores.volume import link_name


def _stream(rig: Rig, fs: gpufs.Mount, fd: int, counter: str | None) -> Timing:
    """One pass, in which this field of `Stats` must rise."""
    before = fs.stats()
    timing = reads.missing_pass(rig, fs, fd, np.arange(rig.size_bytes // STREAM_BYTES), STREAM_BYTES)
    least = rig.size_bytes // PAGE_BYTES if counter == "blocks_verified" else 1
    if counter and getattr(fs.stats() - before, counter) < least:
        raise AssertionError(f"a pass had fewer than {least} {counter}")
    return timing


def _rates(rig: Rig, files: dict[str, tuple[gpufs.Mount, str, str | None]]) -> list[Figure]:
    """They take turns, so that a change in the machine's speed meets all."""
    runs = {label: partial(_stream, rig, fs, fs.open(name).fd, counter) for label, (fs, name, counter) in files.items()}
    return [figure.rate(rig.size_bytes / 1e9) for figure in sampling.in_turns(runs, rig.repeats)]


def verified(rig: Rig) -> Iterator[Row]:
    from rpc_server.stores.protection import protect  # It loads compiled code, and every command imports this module.

    name = rig.warm_file()
    protect(str(rig.data.path))
    with rig.mount(verify=True) as verifying, rig.mount() as plain:
        files = {OURS: (verifying, name, "blocks_verified"), "without verify": (plain, name, None)}
        ours, peer = _rates(rig, files)
    yield Row("Sequential read, verify=True", "GB/s", ours, peers=[peer])


def _without_a_member(folder: Path) -> Path:
    """Another folder for the same members, less one."""
    copy = shutil.copytree(folder, folder.with_name("degraded"), symlinks=True)
    (copy / link_name(1)).unlink()
    return copy


def _volume(rig: Rig, level: int, members: int) -> Iterator[Row]:
    from rpc_server.stores.volume.create import import_volume

    name = rig.warm_file()
    with tempfile.TemporaryDirectory(dir=rig.folder) as scratch, rig.mount() as fs, rig.mount(verify=True) as verifying:
        folder = Path(scratch, "healthy")
        import_volume(rig.data.path, folder, [scratch] * members, level=level)
        whole, less_one = (str(path.relative_to(rig.folder)) for path in (folder, _without_a_member(folder)))
        files = {
            "a plain file": (fs, name, None),
            "the healthy volume": (fs, whole, None),
            "degraded": (fs, less_one, "blocks_rebuilt"),
            "verified": (verifying, whole, "blocks_verified"),
        }
        plain, healthy, degraded, checked = _rates(rig, files)
    work = f"RAID{level} of {members}"
    yield Row(f"{work}: sequential read", "GB/s", replace(healthy, name=OURS), peers=[plain])
    yield Row(f"{work}: a member missing", "GB/s", replace(degraded, name=OURS), peers=[healthy])
    yield Row(f"{work}: verify=True", "GB/s", replace(checked, name=OURS), peers=[healthy])


def volumes(rig: Rig) -> Iterator[Row]:
    """All members are on the one disk, which does not matter while they are cached."""
    yield from _volume(rig, 5, 5)
    yield from _volume(rig, 6, 6)
