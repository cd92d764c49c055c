"""HTTP and HTTPS, over the session of fsspec's client.

That client's own `info` takes every failure for a missing file, and its `cat_file` shows neither the status nor the
ETag that came with the bytes, and its `ls` loses some names. So the requests are made here.
"""

import errno
import string
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from html.parser import HTMLParser
from http import HTTPStatus
from typing import Any
from urllib.parse import quote, unquote_to_bytes, urljoin, urlsplit

import aiohttp
import fsspec
from yarl import URL

from rpc_server.stores.remote.replies import contents_of, version_of
from rpc_server.stores.remote.retries import Failure
from rpc_server.stores.remote.source import Receiver, Version, in_this_loop
from rpc_server.wire.remote import Remote


async def _unlimited_session(**options: Any) -> aiohttp.ClientSession:
    """Make a session with no limit on connections: a request that waited for one would look like a silent server."""
    defaults: dict[str, Any] = {"read_bufsize": 4 << 20}  # With less, each chunk pauses its socket.
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), **defaults | options)


def web_client(options: dict[str, Any]) -> Any:
    return fsspec.filesystem("http", **{"get_client": _unlimited_session} | options)


class _Index(HTMLParser):
    """A parser of a folder's index page."""

    def __init__(self, url: str) -> None:
        super().__init__()
        self._url = url
        self._host = urlsplit(url).netloc
        self._folder = unquote_to_bytes(urlsplit(url).path).rpartition(b"/")[0]
        self._names: set[bytes] = set()

    def names_in(self, page: str) -> list[bytes]:
        self.feed(page)
        return list(self._names - {b"", b".", b".."})

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and (link := dict(attrs).get("href")):
            with suppress(ValueError):
                target = urlsplit(urljoin(self._url, link))
                folder, _, name = unquote_to_bytes(target.path).removesuffix(b"/").rpartition(b"/")
                if (target.netloc, folder) == (self._host, self._folder):
                    self._names.add(name)


class WebSource:
    def __init__(self, remote: Remote) -> None:
        self._client = web_client({**remote.options, **in_this_loop()})
        root = self._client.encode_url(remote.url).with_fragment(None)
        if not root.host:
            raise Failure(errno.EINVAL, "the URL names no host")
        self._folder = str(root.with_query(None)).rstrip("/") + "/"
        query = quote(urlsplit(remote.url).query, safe=string.punctuation)  # It may be a signed token for all files.
        self._query = f"?{query}" if query else ""

    async def connect(self) -> None:
        await self._client.set_session()

    @asynccontextmanager
    async def _get(self, path: bytes, headers: dict[str, str]) -> AsyncIterator[aiohttp.ClientResponse]:
        options = self._client.kwargs | {"headers": {**self._client.kwargs.get("headers", {}), **headers}}
        session = await self._client.set_session()
        async with session.get(URL(self._folder + quote(path) + self._query, encoded=True), **options) as reply:
            yield reply

    @asynccontextmanager
    async def _get_range(self, path: bytes, start: int, end: int) -> AsyncIterator[aiohttp.ClientResponse]:
        async with self._get(path, {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}) as reply:
            if reply.ok and reply.headers.get("content-encoding", "identity") not in ("identity", ""):
                raise Failure(errno.EOPNOTSUPP, "the server compresses it, though asked not to")
            yield reply

    async def stat(self, path: bytes) -> Version:
        """Find the version by a GET, since a signed URL allows no other method, and a HEAD's ETag may differ."""
        async with self._get_range(path, 0, 1) as reply:
            if reply.status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return version_of(reply.headers, 0)
            reply.raise_for_status()
            if reply.history and reply.url.path.endswith("/"):
                raise IsADirectoryError
            if reply.content_length == 1:
                await reply.read()  # So that the connection can be used again.
            version = contents_of(reply.status, reply.headers)[0]
        if reply.status == HTTPStatus.OK and version.size == 1:  # The whole file, or the byte that was asked for?
            async with self._get(path, {"Accept-Encoding": "identity"}) as whole:
                whole.raise_for_status()
                if whole.content_length != 1:
                    raise Failure(errno.EOPNOTSUPP, "the server sends a range as if it were the whole file")
        return version

    async def read(self, path: bytes, start: int, end: int, receiver: Receiver) -> None:
        async with self._get_range(path, start, end) as reply:
            reply.raise_for_status()
            receiver.begin(*contents_of(reply.status, reply.headers))
            async for data, _ in reply.content.iter_chunks():
                receiver.take(data)

    async def list(self, path: bytes) -> list[bytes]:
        """Return the names that the folder's index page links to within the folder."""
        async with self._get(path + b"/" if path else b"", {}) as reply:
            reply.raise_for_status()
            if reply.content_type not in ("text/html", "application/xhtml+xml"):
                raise Failure(errno.EOPNOTSUPP, "the server has no index page for it")
            return _Index(str(reply.url.with_user(None))).names_in(await reply.text(errors="replace"))
