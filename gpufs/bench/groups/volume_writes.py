"""Writing a volume in turns with a plain file, and rebuilding a member in turns with copying one. All end in a sync."""

import os
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np
from numba import cuda

import gpufs
from gpufs.bench import kernels
from gpufs.bench.harness import STREAM_BYTES, THREADS, Harness
from gpufs.bench.results import OURS, Row, Rows
from gpufs.bench.timing import Timing, in_turns, timed
from rpc_server.stores.volume import link_name

_MOST_BYTES = 512 << 20  # Twice what the journal holds. Every run waits for the disk, so runs are short and few.
_MOST_REPEATS = 3
_PLAIN = "a plain file"
_WRITES = {  # The mode of each, and whether a kernel makes it.
    "new file": ("w", True),
    "overwrite": ("r+", True),
    "new file by File.write": ("w", False),
    "overwrite by File.write": ("r+", False),
}


def _write(harness: Harness, fs: gpufs.Mount, name: str, count: int, mode: str, by_kernel: bool) -> Timing:
    """Time a write of so many rows of new words, with the sync and the close. Then read them back."""
    order, rows = cuda.to_device(np.arange(count)), harness.rows(STREAM_BYTES, count)
    salt = int(harness.random.integers(1, 1 << 62))
    harness.fill(order, rows, salt)

    def write() -> None:
        with file:
            if by_kernel:
                fs.launch(kernels.write_rows, harness.blocks, THREADS, fs, file.fd, order, rows)
            else:
                file.write(rows)
            file.fsync()

    file = fs.open(name, mode)
    timing = timed(write, fs)
    harness.check(order, rows, salt)
    with fs.open(name, flags=gpufs.O_NOCACHE) as written:
        fs.launch(kernels.read_rows, harness.blocks, THREADS, fs, written.fd, order, rows)
    harness.check(order, rows, salt)
    return timing


def _copy(member: Path, homes: range, target: Path) -> Timing:
    """Time a copy, by Linux, of the bytes that a rebuild writes. Neither copies the journal."""

    def copy() -> None:
        with open(member, "rb") as source, open(target, "wb") as copied:
            start = homes.start
            while count := os.sendfile(copied.fileno(), source.fileno(), start, len(homes)):
                start += count
            os.fsync(copied.fileno())

    target.unlink(missing_ok=True)
    return timed(copy)


def _rebuild(volume: Path, member: Path) -> Timing:
    from rpc_server.stores.volume.upkeep import Findings, rebuild_volume

    found: list[Findings] = []
    member.unlink()
    timing = timed(lambda: found.append(rebuild_volume(volume)))
    if found != [Findings(rebuilt_members=[1])]:
        raise AssertionError(f"the rebuild gave {found}")
    return timing


def volume(level: int, members: int, harness: Harness) -> Rows:
    """Write and rebuild a volume. All its members are on the plain file's disk, which also takes their parity."""
    from rpc_server.stores.volume.create import JOURNAL_BYTES, create_volume  # It loads compiled code.

    count = max(1, min(harness.size_bytes // 4, _MOST_BYTES) // STREAM_BYTES)
    repeats = min(harness.repeats, _MOST_REPEATS)

    def row(work: str, runs: Mapping[str, Callable[[], Timing]], size_bytes: int) -> Row:
        ours, peer = (figure.rate(size_bytes / 1e9) for figure in in_turns(runs, repeats))
        return Row(f"RAID{level} of {members}: {work}", "GB/s", ours, peers=[peer])

    with tempfile.TemporaryDirectory(dir=harness.folder) as disk:
        folder = Path(disk, "volume")
        create_volume(folder, [disk] * members, level=level)
        names = {OURS: f"{Path(disk).name}/volume", _PLAIN: f"{Path(disk).name}/plain"}
        with harness.mount(min(harness.size_bytes // 8, _MOST_BYTES // 2), readonly=False) as fs:
            for work, how in _WRITES.items():
                runs = {way: partial(_write, harness, fs, name, count, *how) for way, name in names.items()}
                yield row(work, runs, count * STREAM_BYTES)
        member = (folder / link_name(1)).resolve()
        homes = range(JOURNAL_BYTES, member.stat().st_size)
        rebuild, copy = partial(_rebuild, folder, member), partial(_copy, member, homes, Path(disk, "copy"))
        yield row("rebuild of a member", {OURS: rebuild, "copying it": copy}, len(homes))
