"""Deciding which ranges to ask for, and when. It runs in fsspec's event loop, and the downloads in lanes.
Both hold the cache's lock to touch its tables or the queues.

A REQUESTED block is in one of two queues, or in a request. Those that a worker waits for go first. When a connection is
free, the first block in line takes its queued neighbours along, so misses merge the more, the longer they wait.

Read-ahead keeps no state for a stream, since thousands of warps may each have one, or share one out of order. A miss
looks back from its block: if most of some stretch behind it came lately, as many blocks ahead are queued.
"""

import asyncio
import contextlib
import errno
import functools
import math
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

from rpc_server.stores.base import Want
from rpc_server.stores.remote.blocks import ABSENT, REQUESTED, BlockCache, Object, first_absent
from rpc_server.stores.remote.download import FRAMES_HELD, Download
from rpc_server.stores.remote.lanes import Lanes
from rpc_server.stores.remote.retries import Failure, Retries
from rpc_server.stores.remote.source import Source
from rpc_server.wire.remote import Remote

_REQUEST_BYTES = 4 << 20
_DENSITY = 2 / 3  # Random reads of a file that is larger than the cache stay below 1/2.
_LEAST_WINDOW_BYTES = 16 << 20
_WINDOW_SHARE = 1 / 16  # Of the timeout: no more is read ahead than has lately come in such a time.

_Method = TypeVar("_Method", bound=Callable[..., None])
_Queue = OrderedDict[tuple[Object, int], None]


def _locked(method: _Method) -> _Method:
    def locked(self: "Fetcher", *arguments: object) -> None:
        with self._cache.lock:
            method(self, *arguments)

    return cast(_Method, locked)


class Fetcher:
    def __init__(self, remote: Remote, cache: BlockCache, retries: Retries) -> None:
        self._cache = cache
        self._lanes = Lanes(remote)
        self._retries = retries
        self._connections = min(remote.connections, cache.frames // 2 // FRAMES_HELD)
        self._request_blocks = max(1, min(_REQUEST_BYTES // cache.block_bytes, cache.frames // 8))
        self._most_ahead = min(cache.frames // 4, 2 * self._connections * self._request_blocks)
        self._memory_s = remote.timeout_s * _WINDOW_SHARE
        self._urgent: _Queue = OrderedDict()
        self._later: _Queue = OrderedDict()
        self._requests: dict[asyncio.Task[None], tuple[Object, range]] = {}
        self._sent: dict[tuple[Object, int], asyncio.Task[None]] = {}  # The blocks that those have yet to bring.
        self._lately = 0.0  # Blocks that have come, fading with age.
        self._lately_s = 0.0

    @_locked
    def want(self, wants: Iterable[tuple[Object, Want]]) -> None:
        size, fronts = self._cache.block_bytes, []
        for item, (_, offset, length, answer) in wants:
            first, end = offset // size, min((offset + length - 1) // size + 1, len(item.table))
            if answer is None:
                self._queue_for_later(item, first, end)
            elif first >= end or item.table[first] > 0:
                answer(0)
            elif item.is_stale:
                answer(errno.ESTALE)
            else:
                runs_low = len(self._later) < self._most_ahead // 4
                if first not in item.waiting and (runs_low or item.table[first] == ABSENT):
                    fronts.append((item, first))
                item.waiting.setdefault(first, []).append(answer)
                self._queue_now(item, range(first, end))
        for item, block in fronts:
            self._read_ahead(item, block)
        self._send()

    @_locked
    def forget(self, item: Object) -> None:
        """Read no further ahead in an object, if it is closed."""
        if not item.opens:
            for place in [place for place in self._later if place[0] is item]:
                self._settle(*place, errno.ECANCELED)

    @_locked
    def cancel(self) -> None:
        for queue in (self._urgent, self._later):
            while queue:
                self._settle(*queue.popitem()[0], errno.ECANCELED)
        for task in self._requests:
            task.cancel()

    def _queue_now(self, item: Object, blocks: range) -> None:
        for block in blocks:
            if item.table[block] == ABSENT or (item, block) in self._later:
                self._later.pop((item, block), None)
                self._urgent[item, block] = None
                item.table[block] = REQUESTED

    def _room(self) -> int:
        """For blocks that no one waits for."""
        window = min(self._most_ahead, max(int(self._came(0)), _LEAST_WINDOW_BYTES // self._cache.block_bytes))
        return window - len(self._later) - len(self._sent)

    def _queue_for_later(self, item: Object, first: int, end: int) -> None:
        """As far as there is room. It is cut at the end of a request, or else those would shrink to a block."""
        room = self._room()
        if room <= 0 or item.is_stale:
            return
        blocks = first_absent(item.table[first:end], room + 1)
        edge = end if len(blocks) <= room else (first + blocks[room]) // self._request_blocks * self._request_blocks
        for block in blocks:
            if first + block < edge:
                item.table[first + block] = REQUESTED
                self._later[item, first + block] = None

    def _read_ahead(self, item: Object, block: int) -> None:
        if ahead := self._cache.count_recent(item.table[max(0, block - self._most_ahead) : block], _DENSITY):
            step = min(1 << ahead.bit_length() - 1, self._request_blocks)
            self._queue_for_later(item, block + 1, (block + 1 + ahead) // step * step)

    def _came(self, blocks: int) -> float:
        now_s = time.monotonic()
        self._lately = self._lately * math.exp((self._lately_s - now_s) / self._memory_s) + blocks
        self._lately_s = now_s
        return self._lately

    def _send(self) -> None:
        while len(self._requests) < self._connections and (queue := self._urgent or self._later):
            item, block = next(iter(queue))
            blocks = self._take_around(item, block)
            task = asyncio.get_running_loop().create_task(self._request(item, blocks))
            task.add_done_callback(self._on_end)  # It also runs for a task that is cancelled before it starts.
            self._requests[task] = item, blocks
            self._sent.update(((item, block), task) for block in blocks)

    def _take_around(self, item: Object, block: int) -> range:
        def take(block: int) -> bool:
            return not all([self._urgent.pop((item, block), True), self._later.pop((item, block), True)])

        edge = block - block % self._request_blocks
        first = end = block
        while end < edge + self._request_blocks and take(end):
            end += 1
        while first > edge and take(first - 1):
            first -= 1
        return range(first, end)

    async def _request(self, item: Object, blocks: range) -> None:
        if item.is_stale:
            raise Failure(errno.ESTALE, "it has changed")
        if not item.is_whole_only:
            await self._download(item, blocks)
        if item.is_whole_only:
            async with item.whole_lock:
                if self._owed(asyncio.current_task(), item, blocks):
                    await self._download(item, self._worth_keeping(item, blocks))

    def _owed(self, task: "asyncio.Task[Any] | None", item: Object, blocks: range) -> list[int]:
        """A block that has come may since have been evicted, and be another request's."""
        return [block for block in blocks if self._sent.get((item, block)) is task]

    def _worth_keeping(self, item: Object, blocks: range) -> range:
        """Of a reply that begins at the object's start: all of it, or as much as half of the cache holds."""
        most = self._cache.frames // 2
        if len(item.table) <= most:
            return range(len(item.table))
        self._retries.warn(item.path, 0, "the server ignores Range, so each miss reads from the start")
        return range(blocks.start, min(blocks.start + most, len(item.table)))

    async def _download(self, item: Object, blocks: range) -> None:
        async def work(source: Source) -> None:
            with contextlib.closing(Download(self._cache, item, blocks, self._on_block)) as download:
                await self._retries.run(item.path, functools.partial(download.attempt, source))

        await self._lanes.run(work)

    def _on_block(self, item: Object, block: int) -> None:
        self._came(1)
        self._settle(item, block, 0)

    @_locked
    def _on_end(self, task: "asyncio.Task[None]") -> None:
        item, blocks = self._requests.pop(task)
        error = None if task.cancelled() else task.exception()
        code = errno.ECANCELED if task.cancelled() else error.code if isinstance(error, Failure) else errno.EIO
        if error and not isinstance(error, Failure):
            self._retries.warn(item.path, code, type(error).__name__)
        if code in (errno.ESTALE, errno.ENOENT, errno.EISDIR, errno.ENOTDIR):
            item.is_stale, code = True, errno.ESTALE
        for block in self._owed(task, item, blocks):
            self._settle(item, block, code)
        self._send()

    def _settle(self, item: Object, block: int, code: int) -> None:
        for place in (self._urgent, self._later, self._sent):
            place.pop((item, block), None)
        if item.table[block] == REQUESTED:
            item.table[block] = ABSENT
        for answer in item.waiting.pop(block, ()):
            answer(code)
