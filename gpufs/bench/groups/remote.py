"""Reads over loopback HTTP, with a delay added to each request."""

import asyncio
import contextlib
import itertools
import socket
import threading
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from numba import cuda

from gpufs.bench import kernels
from gpufs.bench.child import Child
from gpufs.bench.data import Words, pattern, require_words, words_at
from gpufs.bench.harness import STREAM_BYTES, THREADS, Harness
from gpufs.bench.peers import why_missing
from gpufs.bench.results import Figure, Row, Rows
from gpufs.bench.timing import Timing, best, timed
from gpufs.units import format_size

_DELAY_S = 0.02
_SERVER_THREADS = 4  # One would bound the rate.
_START_S = 120
_CONNECTIONS = 32
_MOST_BYTES = 4 << 30
_REQUEST_BYTES = 1 << 20, 4 << 20, 16 << 20
_WORKS = "HTTP + 20 ms, sequential read", "HTTP + 20 ms, f.read to the GPU", "HTTP + 20 ms, one warp in order"


def _serve(path: Path) -> Iterator[str]:
    """Start a web server on the loopback address that has this file under every name, and yield its URL."""
    from aiohttp import web

    async def reply(request: web.Request) -> web.FileResponse:
        await asyncio.sleep(_DELAY_S)
        return web.FileResponse(path)

    def listen(listener: socket.socket) -> None:
        application = web.Application()
        application.router.add_get("/{name}", reply)
        web.run_app(application, sock=listener, access_log=None, print=None, handle_signals=False)

    port = 0
    for _ in range(_SERVER_THREADS):
        listener = socket.create_server(("127.0.0.1", port), reuse_port=True)
        port = listener.getsockname()[1]
        threading.Thread(target=listen, args=(listener,), daemon=True).start()
    yield f"http://127.0.0.1:{port}"


def _fetch(url: str, request_bytes: int, kept: Words | None, size_bytes: int) -> Timing:
    """Fetch by fsspec alone. Bytes that are not `kept` cost it no copy, and only the ends of each reply are checked."""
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
    require_words(list(ends.values()), words_at(np.array(list(ends))))
    if kept is not None:
        require_words(kept, pattern(0, size_bytes))
    return timing


def over_http(harness: Harness) -> Rows:
    """Time passes that each open a new name, so neither the GPU nor the host has any of it cached."""
    if why := why_missing("fsspec") or why_missing("aiohttp"):
        yield from (Row(work, "GB/s", Figure(detail=why)) for work in _WORKS)
        return
    size_bytes, names = min(harness.size_bytes, _MOST_BYTES), map(str, itertools.count())
    out = harness.rows(STREAM_BYTES, size_bytes // STREAM_BYTES)
    order = cuda.to_device(np.arange(len(out)))
    with contextlib.closing(Child()) as server:
        [url] = server.run(_START_S, _serve, harness.folder / harness.warm_file())
        with harness.mount(root=url, connections=_CONNECTIONS) as fs:

            def run(shape: tuple[int, int] | None) -> Timing:
                with fs.open(next(names)) as file:
                    if shape is None:
                        return harness.time_read(lambda: file.read(out), out, order, fs)
                    launch = partial(fs.launch, kernels.read_rows, *shape, fs, file.fd, order, out)
                    return harness.time_read(launch, out, order, fs)

            _fetch(url, _REQUEST_BYTES[1], np.zeros(size_bytes // 8, np.int64), size_bytes)  # To check every word once.
            runs = {f"{_CONNECTIONS} of {format_size(n)}": partial(_fetch, url, n, None) for n in _REQUEST_BYTES}
            peer = best(runs, size_bytes, harness.repeats, "fsspec with no GPU").rate(size_bytes / 1e9)
            for work, shape in zip(_WORKS, ((harness.blocks, THREADS), None, (1, 32)), strict=True):
                yield Row(work, "GB/s", harness.measure(partial(run, shape)).rate(size_bytes / 1e9), None, [peer])
