"""One mount's speed through `gpufs serve`, beside its speed with a server of its own."""

import contextlib
import secrets
import subprocess
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

import gpufs
from gpufs.bench import reads, rows, sampling
from gpufs.bench.gathers import by_gather
from gpufs.bench.harness import PAGE_BYTES, STREAM_BYTES, Harness
from gpufs.bench.results import OURS, Figure, Row
from gpufs.bench.timing import Timing
from rpc_server.wire.client import child_environment, server_command

_PRIVATE = "a private server"
# Runs a command with PR_SET_PDEATHSIG, which ends it if this process is killed, as it is after a failure.
_TIED = "import ctypes, os, sys; ctypes.CDLL(None).prctl(1, 9); os.execv(sys.argv[1], sys.argv[1:])"


@contextlib.contextmanager
def _serving(folder: Path) -> Iterator[str]:
    address = f"@gpufs-bench-{secrets.token_hex(8)}"
    python, *_ = command = [*server_command("rpc_server"), str(folder.absolute()), "--address", address]
    pipe = subprocess.PIPE
    with subprocess.Popen([python, "-c", _TIED, *command], env=child_environment(), stdout=pipe, stderr=pipe) as server:
        try:
            assert server.stdout
            if not server.stdout.readline():
                raise OSError(server.communicate()[1].decode(errors="replace"))
            yield address
        finally:
            server.kill()


def beside_private(harness: Harness) -> Iterator[Row]:
    """Both mounts are open throughout and take turns, so that a change in the machine's speed meets both."""
    name, load = harness.warm_file(), rows.uniform(harness, rows.ROW_BYTES)
    pages = harness.size_bytes // PAGE_BYTES
    lone_reads = min(reads.LONE_READS, pages)
    with _serving(harness.folder) as address, harness.mount(server=address) as shared, harness.mount() as private:

        def compare(run: Callable[[gpufs.Mount], Timing]) -> list[Figure]:
            return sampling.in_turns({OURS: partial(run, shared), _PRIVATE: partial(run, private)}, harness.repeats)

        fds = {fs: fs.open(name).fd for fs in (shared, private)}
        tables = {fs: load.open(fs) for fs in (shared, private)}

        def stream(fs: gpufs.Mount) -> Timing:
            return reads.missing_pass(harness, fs, fds[fs], np.arange(harness.size_bytes // STREAM_BYTES), STREAM_BYTES)

        def scattered(fs: gpufs.Mount, count: int, lone: bool) -> Timing:
            order = harness.random.permutation(pages)[:count]
            return reads.missing_pass(harness, fs, fds[fs], order, PAGE_BYTES, reads.LONE_WARP if lone else None)

        ours, peer = (figure.rate(harness.size_bytes / 1e9) for figure in compare(stream))
        yield Row("Shared server: sequential read", "GB/s", ours, peers=[peer])
        ours, peer = (figure.rate(pages / 1e6) for figure in compare(lambda fs: scattered(fs, pages, False)))
        yield Row("Shared server: random 4 KiB misses", "M/s", ours, peers=[peer])
        figures = compare(lambda fs: load.run(by_gather(tables[fs]), load.count, fs))
        ours, peer = (figure.rate(load.count / 1e6) for figure in figures)
        yield Row("Shared server: 512 B rows, uncached", "M rows/s", ours, peers=[peer])
        ours, peer = (figure.times(1e6 / lone_reads) for figure in compare(lambda fs: scattered(fs, lone_reads, True)))
        yield Row("Shared server: one lone 4 KiB miss", "us", ours, peers=[peer])
