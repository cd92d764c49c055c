"""Reads over loopback HTTP, with a delay added to each request."""

import asyncio
import contextlib
import itertools
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from numba import cuda

import gpufs
from gpufs.bench import kernels, sampling
from gpufs.bench.data import Words, pattern, words_at
from gpufs.bench.harness import STREAM_BYTES, THREADS, Harness
from gpufs.bench.peers import why_missing
from gpufs.bench.results import Figure, Row
from gpufs.bench.timing import Timing, timed
from gpufs.units import format_size

_DELAY_S = 0.02
_CONNECTIONS = 32
_MOST_BYTES = 4 << 30
_REQUEST_BYTES = 1 << 20, 4 << 20, 16 << 20
_WORKS = "HTTP + 20 ms, sequential read", "HTTP + 20 ms, f.read to the GPU", "HTTP + 20 ms, one warp in order"


@contextlib.contextmanager
def _serving(path: Path) -> Iterator[str]:
    """Its URL."""
    command = sys.executable, "-P", Path(__file__).with_name("web_server.py"), path, str(_DELAY_S)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        assert server.stdout
        yield f"http://127.0.0.1:{int(server.stdout.readline())}"


def _fetch(url: str, request_bytes: int, kept: Words | None, size_bytes: int) -> Timing:
    """By fsspec alone. Bytes that are not `kept` cost it no copy, and only the ends of each reply are checked."""
    import fsspec.asyn

    from rpc_server.stores.remote.web import web_client

    client, size_bytes = web_client({}), size_bytes // 8 * 8
    starts, ends = iter(range(0, size_bytes, request_bytes)), {}

    async def fetch_some() -> None:
        for start in starts:
            end = min(start + request_bytes, size_bytes)
            words = np.frombuffer(await client._cat_file(f"{url}/file", start, end), np.int64)
            ends[start // 8], ends[end // 8 - 1] = words[0], words[-1]
            if kept is not None:
                kept[start // 8 : end // 8] = words

    async def fetch_all() -> None:
        await asyncio.gather(*(fetch_some() for _ in range(_CONNECTIONS)))

    timing = timed(lambda: fsspec.asyn.sync(client.loop, fetch_all))
    is_right = np.array_equal(list(ends.values()), words_at(np.array(list(ends))))
    if not (is_right and (kept is None or np.array_equal(kept[: size_bytes // 8], pattern(0, size_bytes)))):
        raise AssertionError("the benchmark read wrong words; please report this")
    return timing


def _fsspec_seconds(harness: Harness, url: str, size_bytes: int) -> Figure:
    """Of its quickest way, which keeps nothing. One more pass keeps every word, to check it."""
    runs = {f"{_CONNECTIONS} of {format_size(size)}": partial(_fetch, url, size, None) for size in _REQUEST_BYTES}
    _fetch(url, _REQUEST_BYTES[1], np.zeros(size_bytes // 8, np.int64), size_bytes)
    return sampling.best(runs, size_bytes, harness.repeats, "fsspec with no GPU")


def over_http(harness: Harness) -> Iterator[Row]:
    """Each pass opens a new name, so neither the GPU nor the host has any of it cached."""
    if why := why_missing("fsspec") or why_missing("aiohttp"):
        yield from (Row(work, "GB/s", Figure(detail=why)) for work in _WORKS)
        return
    size_bytes, names = min(harness.size_bytes, _MOST_BYTES), map(str, itertools.count())
    out = harness.rows(STREAM_BYTES, size_bytes // STREAM_BYTES)
    order = cuda.to_device(np.arange(len(out)))
    with (
        _serving(harness.folder / harness.warm_file()) as url,
        harness.mount(root=url, connections=_CONNECTIONS) as fs,
    ):

        def by_warps(blocks: int, threads: int, file: gpufs.File) -> None:
            fs.launch(kernels.read_rows, blocks, threads, fs, file.fd, order, out)

        def run(read: Callable[[gpufs.File], object]) -> Timing:
            with fs.open(next(names)) as file:
                timing = timed(lambda: read(file), fs)
            harness.check(order, out)
            return timing

        peer = _fsspec_seconds(harness, url, size_bytes).rate(size_bytes / 1e9)
        reads: list[Callable[[gpufs.File], object]]
        reads = [partial(by_warps, harness.blocks, THREADS), lambda file: file.read(out), partial(by_warps, 1, 32)]
        for work, read in zip(_WORKS, reads, strict=True):
            yield Row(work, "GB/s", harness.measure(partial(run, read)).rate(size_bytes / 1e9), None, [peer])
