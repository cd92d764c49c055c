"""The members of a zip or tar archive that another source holds. Each has the archive's version.

A member that is stored as it is gets read in place. A packed one is unpacked from its start, so to the store it is an
object whose server ignores ranges.
"""

import asyncio
import concurrent.futures
import contextlib
import dataclasses
import errno
import functools
import os
import re
import threading
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, NamedTuple

from fsspec.utils import infer_compression

from rpc_server.stores.remote.archive_reader import Reader, Window
from rpc_server.stores.remote.failures import Failure
from rpc_server.stores.remote.index import Index, normal
from rpc_server.stores.remote.members import Member, Open, index_tar, index_zip
from rpc_server.stores.remote.retries import Attempt, Retries
from rpc_server.stores.remote.source import Page, Receiver, Source, Version
from rpc_server.wire.protocol import METADATA_SLOTS
from rpc_server.wire.remote import Remote

CHAIN = re.compile(r"(?P<kind>zip|tar)(?:://(?P<root>.*?))?::(?P<holder>.+)", re.DOTALL)

_UNCHAINED = re.compile(r"(zip|tar)://(?!.*::).*", re.DOTALL)
_CHUNK_BYTES = 1 << 20


def as_chain(remote: Remote) -> Remote:
    """Move an archive's name from fsspec's option `fo` into the URL. Return any other remote as it is."""
    if not (match := _UNCHAINED.fullmatch(remote.url)):
        return remote
    own = {**remote.options.get(match[1], {}), **remote.options}
    if not own.get("fo"):
        raise Failure(errno.EINVAL, f'the archive comes after "::", as in "{match[1]}://::data/all.{match[1]}"')
    if not isinstance(own["fo"], str | os.PathLike):
        return remote
    holder = os.fsdecode(own["fo"])
    if own.get("target_protocol") and "://" not in holder:
        holder = f"{own['target_protocol']}://{holder}"
    options = {name: value for name, value in remote.options.items() if name not in ("fo", "target_protocol")}
    return dataclasses.replace(remote, url=f"{remote.url}::{holder}", options=options)


def _version_of(member: Member, archive: Version) -> Version:
    return archive._replace(size=member.size, tag=repr(archive[:2]), shortcut=archive.shortcut or "")


class _Indexing(NamedTuple):
    archive: Version
    result: concurrent.futures.Future[Index[Member]]

    def serves(self, archive: Version) -> bool:
        """Tell whether this is the index of a version that was just seen. One that is not sure serves only once."""
        if not self.result.done():
            return self.archive[:3] == archive[:3]
        return self.archive[:3] == archive[:3] and archive.is_sure and not self.result.exception()


class ArchiveSource:
    """The source of a URL that matches CHAIN. Its options are filed by protocol, as fsspec has them."""

    def __init__(self, remote: Remote, retries: Retries, make_source: Callable[[Remote, Retries], Source]) -> None:
        [(kind, self._root, url)] = CHAIN.findall(remote.url)
        own = {**remote.options.get(kind, {}), **remote.options}
        is_chain = "::" in url.partition("[")[0]  # An IPv6 address has colons too.
        options = remote.options if is_chain else remote.options.get(url.partition("://")[0], {})
        options = {**(own.get("target_options") or {}), **options}
        self._holder = make_source(dataclasses.replace(remote, url=url, options=options), retries)
        name = url.partition("::" if is_chain else "?")[0]
        compression = own.get("compression") or infer_compression(name)
        self._parse = index_zip if kind == "zip" else functools.partial(index_tar, suggested=compression)
        self._retries = retries
        self._threads = concurrent.futures.ThreadPoolExecutor(remote.connections + METADATA_SLOTS)
        self._lock = threading.Lock()
        self._latest: _Indexing | None = None

    async def connect(self) -> None:
        await self._holder.connect()
        await self._retries.run(b"", lambda _: self._holder.stat(b""))

    def _name(self, path: bytes) -> str:
        return normal(f"{self._root}/{os.fsdecode(path)}")

    async def _current(self) -> tuple[Version, Index[Member]]:
        """Look at the archive, and index it if it has changed. That goes on even if the caller gives up."""
        archive = await self._holder.stat(b"")
        if archive.size is None:
            raise Failure(errno.EOPNOTSUPP, "the server does not say how large the archive is")
        with self._lock:
            if not (self._latest and self._latest.serves(archive)):
                reader = Reader(self._holder, self._retries, archive, lambda: None)
                self._latest = _Indexing(archive, self._threads.submit(reader.run, self._parse))
            index = self._latest.result
        try:
            return archive, await asyncio.shield(asyncio.wrap_future(index))
        except Failure as failure:
            if failure.code != errno.ESTALE:
                raise
        raise Failure(errno.EIO, "the archive keeps changing", is_transient=True)

    async def stat(self, path: bytes) -> Version:
        archive, index = await self._current()
        return _version_of(index.member(self._name(path)), archive)

    async def read(self, path: bytes, start: int, end: int, receiver: Receiver, shortcut: str | None = None) -> None:
        """Read a member. A shortcut, even an empty one, shows that an open has found it, so the latest index serves."""
        latest = self._latest
        if shortcut is not None and latest and latest.result.done() and not latest.result.exception():
            archive, index = latest.archive._replace(shortcut=shortcut or None), latest.result.result()
        else:
            archive, index = await self._current()
        member = index.member(self._name(path))

        def begin(archive: Version, offset: int) -> None:
            receiver.begin(_version_of(member, archive), offset)

        with self._in_threads(archive, receiver) as run:
            is_whole = start == 0 and member.checksum is not None and end >= member.size  # Unpacking checks it.
            if is_whole or (base := await run(member.offset)) is None:
                begin(archive, 0)
                file = await run(member.unpack)
                while data := await run(lambda _: file.read(_CHUNK_BYTES)):
                    receiver.take(data)
                return

        def take(offset: int, data: bytes) -> None:
            if member.checksum:
                member.checksum.add(offset, data)
            receiver.take(data)

        window = Window(archive, base, base + member.size, begin, take)
        await self._holder.read(b"", base + start, base + min(end, member.size), window, archive.shortcut)

    @contextlib.contextmanager
    def _in_threads(
        self, archive: Version, receiver: Receiver
    ) -> Iterator[Callable[[Callable[[Open], Any]], Awaitable[Any]]]:
        """Yield a function that runs a parser in a thread. One that outlasts the block gets no more bytes."""
        reader = Reader(self._holder, self._retries, archive, functools.partial(receiver.take, b""))
        try:
            yield lambda work: asyncio.wrap_future(self._threads.submit(reader.run, work))
        finally:
            reader.stop()

    async def list(self, path: bytes, token: str | None, attempt: Attempt) -> Page:
        _, index = await self._current()
        return Page([os.fsencode(name) for name in index.names(self._name(path))])
