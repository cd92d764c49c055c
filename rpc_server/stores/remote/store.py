"""The store of a URL. Its methods run in the server's threads, and hand all that touches the network to the loop.

Each version of an object is a file of its own, whose stamp never changes. So an open descriptor keeps to the version
that it opened, and a later open of a changed object gets another inode, with nothing cached.
"""

import asyncio
import concurrent.futures
import errno
import functools
import os
import threading
import time
import weakref
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, NamedTuple, TypeVar

import fsspec.asyn
import numpy as np

from rpc_server.stores.base import FetchingStore, Glimpse, Want, check_relative, digest
from rpc_server.stores.remote.archive import CHAIN, ArchiveSource, as_chain
from rpc_server.stores.remote.blocks import BlockCache, Object, forget, pread
from rpc_server.stores.remote.download import fingerprint
from rpc_server.stores.remote.failures import Failure, as_failure
from rpc_server.stores.remote.fetcher import Fetcher
from rpc_server.stores.remote.generic import GenericSource
from rpc_server.stores.remote.peek import peek
from rpc_server.stores.remote.retries import Retries
from rpc_server.stores.remote.source import Source, Version
from rpc_server.wire.file_io import os_error
from rpc_server.wire.protocol import ACCESS_MASK, O_CREAT
from rpc_server.wire.remote import Remote, library_of, redacted
from rpc_server.wire.stamps import SECOND_NS, Stamp

Result = TypeVar("Result")

_CONNECT_S = 20.0
_SETTLING_SHARE = 1 / 4  # Of the timeout.
_LISTING_S = 1.0
_LISTING_COSTS = 10  # A listing serves for so many times as long as it took, since a kernel asks for a name at a time.


class _Listing(NamedTuple):
    names: list[bytes]
    folders: set[bytes]
    stamp: Stamp
    until_s: float


def _normal(path: bytes) -> bytes:
    if not path:
        raise os_error(errno.ENOENT)
    check_relative(path)
    path = os.path.normpath(path)
    return b"" if path == b"." else path


def _sure_device(name: bytes) -> int:
    """Return the first word of the identity of a version that is sure. Any other has a random one."""
    return digest(name, None)


def _make_source(remote: Remote, retries: Retries) -> Source:
    """Make the URL's kind of source. Only that kind's library need be installed."""
    remote = as_chain(remote)
    if CHAIN.fullmatch(remote.url):
        return ArchiveSource(remote, retries, _make_source)
    if remote.url.startswith("hf://"):
        from rpc_server.stores.remote.hub import HubSource

        return HubSource(remote)
    if library_of(remote.url) == "aiohttp":
        from rpc_server.stores.remote.web import WebSource, under_root

        return WebSource(under_root(remote), remote.options)
    if library_of(remote.url) == "s3fs":
        from rpc_server.stores.remote.s3 import S3Source

        return S3Source(remote)
    return GenericSource(remote)


async def _connect(remote: Remote, retries: Retries) -> Source:
    source = _make_source(remote, retries)
    await asyncio.wait_for(source.connect(), _CONNECT_S)
    return source


class RemoteStore(FetchingStore):
    pread_address = pread.address
    forget_address = forget.address

    def __init__(self, remote: Remote) -> None:
        self._loop: asyncio.AbstractEventLoop = fsspec.asyn.get_loop()
        self._lock = threading.Lock()
        self._calls: set[concurrent.futures.Future[Any]] = set()
        self._objects: weakref.WeakValueDictionary[tuple[int, int], Object] = weakref.WeakValueDictionary()
        self._open: dict[int, tuple[Object, np.ndarray]] = {}
        self._listings: dict[bytes, _Listing] = {}
        self._timeout_s = remote.timeout_s
        self._graces_s: list[float] = []  # For each recent page, how long its listing had taken.
        self._grant: Callable[[int], None] = lambda grace_ns: None
        self._retries = Retries(remote.timeout_s)
        try:
            self._cache = BlockCache(remote.cache_bytes, remote.block_bytes)
            self._source = self._wait_for(_connect(remote, self._retries))
        except Exception as error:
            failure = as_failure(error)
            raise OSError(failure.code, f"cannot mount {redacted(remote.url)}: {failure.cause}") from None
        self._fetcher = Fetcher(remote, self._cache, self._source, self._retries)

    def report_causes_to(self, report: Callable[[int, str], None]) -> None:
        self._retries.report = report

    def ask_for_time_of(self, grant: Callable[[int], None]) -> None:
        self._grant = grant

    def _wait_for(self, work: Coroutine[Any, Any, Result]) -> Result:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        self._calls.add(future)
        try:
            return future.result()
        except concurrent.futures.CancelledError:
            raise os_error(errno.ECANCELED) from None
        finally:
            self._calls.discard(future)

    async def _stat(self, path: bytes) -> Version:
        """Ask for an object's version. If its timestamp is too fresh to tell two writes apart, wait and ask again."""
        version = await self._retries.run(path, lambda _: self._source.stat(path))
        until_s = time.monotonic() + self._timeout_s * _SETTLING_SHARE
        while not version.is_sure and time.monotonic() + version.settles_in_s <= until_s:
            await asyncio.sleep(version.settles_in_s)
            version = await self._retries.run(path, lambda _: self._source.stat(path))
        if version.size is None:
            self._retries.warn(path, errno.EOPNOTSUPP, "the server does not say how large it is")
            raise Failure(errno.EOPNOTSUPP, "it has no size")
        return version

    def open(self, path: bytes, flags: int) -> int:
        if flags & (ACCESS_MASK | O_CREAT):
            raise os_error(errno.EROFS)
        name = _normal(path)
        if not name:
            raise os_error(errno.EISDIR)
        version = self._wait_for(self._stat(name))
        if os.path.basename(path) in (b"", b"."):
            raise os_error(errno.ENOTDIR)
        size = version.size or 0
        # What was cached under a tag that may not change with the bytes must serve no later open.
        identity = _sure_device(name) if version.is_sure else digest(os.urandom(8)), fingerprint(version, size)
        return self._open_version(name, identity, size, version.shortcut)

    def reopen(self, path: bytes, flags: int, identity: tuple[int, int], token: int) -> int:
        """Open a known version with no request, since each read checks the version. The token is the size."""
        if identity[0] != _sure_device(_normal(path)) and identity not in self._objects:
            raise os_error(errno.ESTALE)  # Nothing tells whether it still has the bytes that the GPU has cached.
        return self._open_version(_normal(path), identity, token, None)

    def _open_version(self, name: bytes, identity: tuple[int, int], size: int, shortcut: str | None) -> int:
        with self._lock:
            item = self._objects.get(identity)
            if item is None:
                try:
                    is_sure = identity[0] == _sure_device(name)
                    item = self._objects[identity] = Object(name, identity, size, self._cache.block_bytes, is_sure)
                except (MemoryError, ValueError):
                    raise os_error(errno.EFBIG) from None
            item.opens += 1
            item.is_stale, item.shortcut = False, shortcut
            head = self._cache.head_of(item)
            fd: int = head.ctypes.data
            self._open[fd] = item, head
        return fd

    def close(self, fd: int) -> None:
        with self._lock:
            item, _ = self._open.pop(fd)
            item.opens -= 1
            if not item.opens:
                self._loop.call_soon_threadsafe(self._fetcher.forget, item)

    def stamp(self, fd: int) -> Stamp:
        item, _ = self._open[fd]
        return Stamp(*item.identity, item.size, 0, 0)

    def token(self, fd: int) -> int:
        return self._open[fd][0].size

    async def _list(self, path: bytes) -> set[bytes]:
        """Fetch a folder's names. Each page is a request of its own, with its own tries and its own timeout."""
        names, tokens, token, began_s = set[bytes](), set[str](), None, time.monotonic()
        while True:
            page = await self._retries.run(path, functools.partial(self._source.list, path, token))
            names.update(page.names)
            if tokens or page.next_token:
                self._extend_timeout(time.monotonic() - began_s)
            if (token := page.next_token) is None:
                return names
            if token in tokens:
                self._retries.warn(path, errno.EIO, "its listing goes round in a circle")
                raise os_error(errno.EIO)
            tokens.add(token)

    def _extend_timeout(self, grace_s: float) -> None:
        """For the next timeout, let calls take so much longer. Only the loop may call this."""

        def change(apply: Callable[[float], None]) -> None:
            apply(grace_s)
            self._grant(int(max(self._graces_s, default=0) * SECOND_NS))

        change(self._graces_s.append)
        self._loop.call_later(self._timeout_s, change, self._graces_s.remove)

    def _listing(self, path: bytes) -> _Listing:
        name, began_s = _normal(path), time.monotonic()
        with self._lock:
            self._listings = {key: known for key, known in self._listings.items() if known.until_s > began_s}
            listing = self._listings.get(name)
        if listing is None:
            entries = self._wait_for(self._list(name))
            names = sorted({entry.removesuffix(b"/") for entry in entries})
            folders = {entry[:-1] for entry in entries if entry.endswith(b"/")}
            until_s = time.monotonic() + max(_LISTING_S, _LISTING_COSTS * (time.monotonic() - began_s))
            listing = _Listing(names, folders, Stamp(digest(name), digest(names), 0, 0, 0), until_s)
            with self._lock:
                self._listings[name] = listing
        return listing

    def stamp_of_folder(self, path: bytes, follow: bool = True) -> Stamp:
        return self._listing(path).stamp

    def fetch(self, wants: Sequence[Want]) -> None:
        self._loop.call_soon_threadsafe(self._fetcher.want, [(self._open[want.fd][0], want) for want in wants])

    def peek(self, path: bytes, length: int) -> concurrent.futures.Future[Glimpse | None]:
        future = asyncio.run_coroutine_threadsafe(peek(self._source, self._retries, _normal(path), length), self._loop)
        self._calls.add(future)
        future.add_done_callback(self._calls.discard)
        return future

    def cancel(self) -> None:
        self._loop.call_soon_threadsafe(self._fetcher.cancel)
        for call in self._calls.copy():
            call.cancel()

    def folders_in(self, path: bytes) -> set[bytes]:
        return self._listing(path).folders

    def list(self, path: bytes) -> list[bytes]:
        return self._listing(path).names
