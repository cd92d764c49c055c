"""Reads by other paths, each in turns with the plain one: a shared server, verification and volumes."""

import contextlib
import secrets
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import gpufs
from gpufs.bench.groups import reads, rows
from gpufs.bench.harness import PAGE_BYTES, Harness, by_gather
from gpufs.bench.results import OURS, Figure, Row, Rows
from gpufs.bench.timing import Timing, in_turns
from rpc_server.stores.volume import link_name
from rpc_server.wire.client import child_environment, server_command
from rpc_server.wire.sidecars import SUFFIX

_PRIVATE = "a private server"
# Runs a command with PR_SET_PDEATHSIG, which ends it if this process is killed, as it is after a failure.
_TIED = "import ctypes, os, sys; ctypes.CDLL(None).prctl(1, 9); os.execv(sys.argv[1], sys.argv[1:])"


@contextlib.contextmanager
def serving(folder: Path, *options: str) -> Iterator[str]:
    """Run `gpufs serve` for the block, and yield its address."""
    address = f"@gpufs-bench-{secrets.token_hex(8)}"
    python, *_ = command = [*server_command("rpc_server"), str(folder.absolute()), "--address", address, *options]
    pipe = subprocess.PIPE
    with subprocess.Popen([python, "-c", _TIED, *command], env=child_environment(), stdout=pipe, stderr=pipe) as server:
        try:
            assert server.stdout
            if not server.stdout.readline():
                raise OSError(server.communicate()[1].decode(errors="replace"))
            yield address
        finally:
            server.kill()


def shared(harness: Harness) -> Rows:
    """Time a mount of `gpufs serve` beside one with a server of its own. Both are open throughout."""
    name, load = harness.warm_file(), rows.uniform(harness, rows.ROW_BYTES)
    pages = harness.size_bytes // PAGE_BYTES
    lone_reads = min(reads.LONE_READS, pages)
    with serving(harness.folder) as address, harness.mount(server=address) as attached, harness.mount() as private:
        fds = {fs: fs.open(name).fd for fs in (attached, private)}
        tables = {fs: load.open(fs) for fs in (attached, private)}

        def row(work: str, unit: str, run: Callable[[gpufs.Mount], Timing], amount: float) -> Row:
            figures = in_turns({OURS: partial(run, attached), _PRIVATE: partial(run, private)}, harness.repeats)
            ours, peer = (each.times(1 / amount) if unit == "us" else each.rate(amount) for each in figures)
            return Row(f"Shared server: {work}", unit, ours, peers=[peer])

        def gather(fs: gpufs.Mount) -> Timing:
            return load.run(by_gather(tables[fs]), load.count, fs)

        def miss_alone(fs: gpufs.Mount) -> Timing:
            return reads.scattered(harness, fs, fds[fs], lone_reads, reads.LONE_WARP)

        yield row("sequential read", "GB/s", lambda fs: reads.stream(harness, fs, fds[fs]), harness.size_bytes / 1e9)
        yield row("random 4 KiB misses", "M/s", lambda fs: reads.scattered(harness, fs, fds[fs], pages), pages / 1e6)
        yield row("512 B rows, uncached", "M rows/s", gather, load.count / 1e6)
        yield row("one lone 4 KiB miss", "us", miss_alone, lone_reads / 1e6)


def _stream(harness: Harness, fs: gpufs.Mount, fd: int, counter: str | None) -> Timing:
    """Time a sequential pass, in which this field of `Stats` must rise."""
    before = fs.stats()
    timing = reads.stream(harness, fs, fd)
    least = harness.size_bytes // PAGE_BYTES if counter == "blocks_verified" else 1
    if counter and getattr(fs.stats() - before, counter) < least:
        raise AssertionError(f"a pass had fewer than {least} {counter}")
    return timing


def _rates(harness: Harness, files: dict[str, tuple[gpufs.Mount, str, str | None]]) -> list[Figure]:
    """Stream each (mount, name, counter) in turn, and return the GB/s of each."""
    runs = {way: partial(_stream, harness, fs, fs.open(name).fd, count) for way, (fs, name, count) in files.items()}
    return [figure.rate(harness.size_bytes / 1e9) for figure in in_turns(runs, harness.repeats)]


def verified(harness: Harness) -> Rows:
    from rpc_server.stores.protection import protect  # It loads compiled code, and every command imports this module.

    name = harness.warm_file()
    protect(str(harness.data.path))
    with contextlib.ExitStack() as stack:
        stack.callback(Path(f"{harness.data.path}{SUFFIX}").unlink)  # Or later groups would verify the file.
        verifying, plain = (stack.enter_context(harness.mount(verify=verify)) for verify in (True, False))
        files = {OURS: (verifying, name, "blocks_verified"), "without verify": (plain, name, None)}
        ours, peer = _rates(harness, files)
    yield Row("Sequential read, verify=True", "GB/s", ours, peers=[peer])


def volume(level: int, members: int, harness: Harness) -> Rows:
    """Read a volume. All its members are on one disk, which does not matter while they are cached."""
    from rpc_server.stores.volume.create import import_volume

    name, scratch = harness.warm_file(), tempfile.TemporaryDirectory(dir=harness.folder)
    with scratch as disk, harness.mount(verify=False) as fs, harness.mount(verify=True) as verifying:
        whole, less_one = (f"{Path(disk).name}/{state}" for state in ("healthy", "degraded"))
        import_volume(harness.data.path, harness.folder / whole, [disk] * members, level=level)
        shutil.copytree(harness.folder / whole, harness.folder / less_one, symlinks=True)  # Links to the same members.
        (harness.folder / less_one / link_name(1)).unlink()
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
