"""The threads that take in the bodies of replies.

One event loop spends all of a core on a GB a second or so. Much of that is copying, which needs no GIL, so several
loops take in more. Each has a source of its own, since a connection belongs to its loop.
"""

import asyncio
import functools
import threading
from collections.abc import Callable, Coroutine
from typing import Any

from rpc_server.stores.remote.source import Source, make_source
from rpc_server.wire.remote import Remote

LANES = 3


@functools.cache
def _loop(number: int) -> asyncio.AbstractEventLoop:
    """It lasts as long as the process, as fsspec's own does."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


class Lanes:
    """For the fetcher's loop."""

    def __init__(self, remote: Remote) -> None:
        self._remote = remote
        self._users = [0] * LANES
        self._sources: dict[int, Source] = {}

    async def run(self, work: Callable[[Source], Coroutine[Any, Any, None]]) -> None:
        """In the least busy lane. If this is cancelled, the work ends a little later."""
        lane = self._users.index(min(self._users))

        async def run_there() -> None:
            if lane not in self._sources:
                self._sources[lane] = make_source(self._remote)  # It connects in its first read, which is retried.
            await work(self._sources[lane])

        self._users[lane] += 1
        try:
            await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(run_there(), _loop(lane)))
        finally:
            self._users[lane] -= 1
