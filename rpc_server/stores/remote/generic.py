"""Any other file system of fsspec's, by its blocking methods.

Those do not say which version they read. So each read is followed by a stat, and its bytes count only if the version is
still that of the open. Each thread has a client of its own, since some, such as FTP's, cannot be shared.
"""

import asyncio
import contextlib
import errno
import math
import os
import posixpath
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from datetime import datetime
from typing import Any, TypeVar

import fsspec
from fsspec.archive import AbstractArchiveFileSystem
from fsspec.caching import ReadAheadCache
from fsspec.core import OpenFile

from rpc_server.stores.remote.failures import Failure, Pauses
from rpc_server.stores.remote.retries import Attempt
from rpc_server.stores.remote.source import SETTLED_S, Page, Receiver, Version
from rpc_server.wire.protocol import METADATA_SLOTS
from rpc_server.wire.remote import Remote
from rpc_server.wire.stamps import SECOND_NS, TICK_NS

Result = TypeVar("Result")

# The keys of `info`, in lower case, that tell versions apart.
_TAGS = ("etag", "versionid", "version_id", "sha", "blob_id", "md5hash", "crc")
_TIMES = ("mtime", "lastmodified", "last_modified", "updated", "modify", "modificationtime", "created")


def _settles_in_s(moment: Any) -> float:
    """Return the seconds until a timestamp is too old for another write to share it; infinity if it is no time."""
    with contextlib.suppress(TypeError, ValueError):
        moment = datetime.fromisoformat(moment) if isinstance(moment, str) else moment
        seconds = float(moment.timestamp() if isinstance(moment, datetime) else moment)
        return seconds + (TICK_NS / SECOND_NS if seconds % 1 else SETTLED_S) - time.time()
    return math.inf


def _version_of(info: dict[str, Any]) -> Version:
    if info.get("type") == "directory":
        raise IsADirectoryError
    info = {key.lower(): value for key, value in info.items()}
    tags, times = ([info[key] for key in keys if info.get(key)] for keys in (_TAGS, _TIMES))
    if info.get("generation"):  # That of GCS, whose ETag also changes with the metadata.
        tags = [info["generation"]]
    wait_s = max(map(_settles_in_s, times), default=math.inf)
    return Version(info.get("size"), repr(tags or times), bool(tags) or wait_s <= 0, wait_s)


def _stat(files: Any, name: str) -> Version:
    files.invalidate_cache()
    return _version_of(files.info(name))


class _Client:
    """One thread's file system. An archive's reads the index only once, so it is made anew when the archive changes."""

    def __init__(self, remote: Remote) -> None:
        self._remote = remote
        self._indexed: Version | None = None
        self._connect()

    def _connect(self) -> None:
        self.files, self.root = fsspec.url_to_fs(self._remote.url, **deepcopy(self._remote.options))

    def _archive(self) -> Version | None:
        file = getattr(self.files, "of", None) if isinstance(self.files, AbstractArchiveFileSystem) else None
        return _stat(file.fs, file.path) if isinstance(file, OpenFile) else None

    def follow_archive(self) -> None:
        if (archive := self._archive()) and (self._indexed is None or archive[:3] != self._indexed[:3]):
            self._connect()
            self._indexed = archive

    def stat(self, name: str) -> Version:
        """Return a file's version. That of an archive's member includes the archive's."""
        version, archive = _stat(self.files, name), self._archive()
        if archive is None:
            return version
        if self._indexed is None or archive[:2] != self._indexed[:2]:
            raise Failure(errno.EIO, "the archive keeps changing", is_transient=True)
        return archive._replace(size=version.size, tag=repr((version.tag, archive[:2])), is_sure=self._indexed.is_sure)

    def read(self, name: str, start: int, end: int) -> bytes:
        """Read a range, and no more: fsspec's default `cat_file` reads MiBs ahead, and then drops them."""
        if type(self.files).cat_file is not fsspec.AbstractFileSystem.cat_file or self.files.async_impl:
            return bytes(self.files.cat_file(name, start=start, end=end))
        with self.files.open(name, "rb") as file:
            if isinstance(getattr(file, "cache", None), ReadAheadCache):
                file.cache.blocksize = 0
            file.seek(start)
            return bytes(file.read(end - start))

    def list(self, folder: str) -> list[bytes]:
        self.files.invalidate_cache()
        entries = {entry["name"].strip("/"): entry["type"] for entry in self.files.ls(folder, detail=True)}
        if entries.pop(folder.strip("/"), "directory") != "directory":
            raise NotADirectoryError
        return [os.fsencode(posixpath.basename(name)) + b"/" * (kind == "directory") for name, kind in entries.items()]


class GenericSource:
    def __init__(self, remote: Remote) -> None:
        self._remote = remote
        self._threads = ThreadPoolExecutor(remote.connections + METADATA_SLOTS)  # An open is not to wait for a read.
        self._local = threading.local()
        self._pauses = Pauses()

    async def _run(self, call: Callable[[_Client, str], Result], path: bytes) -> Result:
        def run() -> Result:
            if not hasattr(self._local, "client"):
                self._local.client = _Client(self._remote)
            client = self._local.client
            client.follow_archive()
            return call(client, posixpath.join(client.root, os.fsdecode(path)) if path else client.root)

        with self._pauses.obeyed():
            return await asyncio.wrap_future(self._threads.submit(run))

    async def connect(self) -> None:
        await self._run(lambda client, name: None, b"")

    async def stat(self, path: bytes) -> Version:
        return await self._run(_Client.stat, path)

    async def read(self, path: bytes, start: int, end: int, receiver: Receiver, shortcut: str | None = None) -> None:
        def read_and_stat(client: _Client, name: str) -> tuple[bytes, Version]:
            return client.read(name, start, end), client.stat(name)

        data, version = await self._run(read_and_stat, path)
        is_whole = len(data) == version.size  # Then the range was ignored, or was all of it.
        receiver.begin(version, 0 if is_whole else start)
        if is_whole or len(data) == end - start:  # Or else nothing says which bytes these are.
            receiver.take(data)

    async def list(self, path: bytes, token: str | None, attempt: Attempt) -> Page:
        attempt.allow_silence()  # The library does not show its pages.
        return Page(await self._run(_Client.list, path))
