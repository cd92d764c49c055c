"""The event loops that take in the bodies of replies, each in a thread.

One loop spends all of a core on a GB a second or so. Much of that is copying, which needs no GIL, so several loops take
in more. Each has a source of its own, since a connection belongs to its loop.
"""

import asyncio
import functools
import threading
from collections.abc import Callable, Coroutine
from typing import Any

from rpc_server.stores.remote.source import Source
from rpc_server.wire.remote import Remote, library_of

_LOOPS = 3


def make_source(remote: Remote) -> Source:
    """Make the URL's kind of source, for the running loop. Only that kind's library need be installed."""
    library = library_of(remote.url)
    make: Callable[[Remote], Source]
    if library == "aiohttp":
        from rpc_server.stores.remote.web import WebSource as make
    elif library == "s3fs":
        from rpc_server.stores.remote.s3 import S3Source as make
    else:
        from rpc_server.stores.remote.generic import GenericSource as make
    return make(remote)


@functools.cache
def _loop(number: int) -> asyncio.AbstractEventLoop:
    """Start a loop that lasts as long as the process, as fsspec's own does."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


class DownloadLoops:
    """Shares one mount's downloads among the loops. Only the fetcher's loop may call it."""

    def __init__(self, remote: Remote) -> None:
        self._source_of = functools.cache(lambda number: make_source(remote))  # It connects in its first read.
        self._users = [0] * _LOOPS

    async def run(self, work: Callable[[Source], Coroutine[Any, Any, None]]) -> None:
        """Run `work` in the least busy loop. If this is cancelled, the work ends a little later."""
        number = self._users.index(min(self._users))

        async def run_there() -> None:
            await work(self._source_of(number))

        self._users[number] += 1
        try:
            await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(run_there(), _loop(number)))
        finally:
            self._users[number] -= 1
