"""HTTP and HTTPS, over the session of fsspec's client.

That client's own `info` takes every failure for a missing file, and its `cat_file` shows neither the status nor the
ETag that came with the bytes, and its `ls` loses some names. So the requests are made here.
"""

import errno
import re
import string
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from html.parser import HTMLParser
from http import HTTPStatus
from typing import Any
from urllib.parse import quote, unquote_to_bytes, urljoin, urlsplit

import aiohttp
import fsspec
from yarl import URL

from rpc_server.stores.remote.failures import Failure, Pauses, as_failure, refusal
from rpc_server.stores.remote.replies import Contents, contents_of, pass_body, version_of
from rpc_server.stores.remote.retries import Attempt
from rpc_server.stores.remote.routes import READ_BUFFER_BYTES, Address, Arrival, Router
from rpc_server.stores.remote.source import Page, Receiver, Version, per_loop
from rpc_server.wire.remote import Remote

Locate = Callable[[bytes], Awaitable[Address]]

_AS_IT_IS = {"Accept-Encoding": "identity"}
_NOT_EMPTY = re.compile(r"/0*[1-9]")  # In a Content-Range.


async def _unlimited_session(**options: Any) -> aiohttp.ClientSession:
    """Make a session with no limit on connections: a request that waited for one would look like a silent server."""
    defaults: dict[str, Any] = {"read_bufsize": READ_BUFFER_BYTES}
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
        return list(self._names)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and (link := dict(attrs).get("href")):
            with suppress(ValueError):
                target = urlsplit(urljoin(self._url, link))
                folder, _, name = unquote_to_bytes(target.path).removesuffix(b"/").rpartition(b"/")
                if (target.netloc, folder) == (self._host, self._folder) and name not in (b"", b".", b".."):
                    self._names.add(name + b"/" * target.path.endswith("/"))


def under_root(remote: Remote) -> Locate:
    """Return the function that finds a path under a root URL, whose query may be a signed token for all files."""
    root = URL(remote.url, encoded=remote.options.get("encoded", False)).with_fragment(None)
    if not root.host:
        raise Failure(errno.EINVAL, "the URL names no host")
    base = str(root.with_query(None)).rstrip("/")
    query = quote(urlsplit(remote.url).query, safe=string.punctuation)

    async def locate(path: bytes) -> Address:
        return Address(base + (f"/{quote(path.lstrip(b'/'))}" if path else "") + (f"?{query}" if query else ""))

    return locate


def _contents_of(arrival: Arrival) -> Contents:
    reply = arrival.reply
    if not reply.ok:
        raise refusal(reply.status, reply.headers, None)
    if reply.headers.get("content-encoding", "identity") not in ("identity", ""):
        raise Failure(errno.EOPNOTSUPP, "the server compresses it, though asked not to")
    contents = contents_of(reply.status, reply.headers)
    version = contents.version._replace(shortcut=arrival.target)
    if arrival.target and " " in version.tag:  # A timestamp, which two targets may share. An ETag has no space.
        version = version._replace(tag=f"{version.tag} {urlsplit(arrival.target).path}")
    return contents._replace(version=version)


class WebSource:
    def __init__(self, locate: Locate, options: Mapping[str, Any]) -> None:
        # aiohttp would show a session's own headers to a proxy, so they go with each request instead.
        pauses, of_session = Pauses(), dict(options.get("client_kwargs") or {})
        headers = dict(of_session.pop("headers", None) or {}) | dict(options.get("headers") or {})
        options = {**options, "client_kwargs": of_session, "headers": headers}
        self._locate = locate
        self._router = per_loop(lambda **of_loop: Router(web_client({**options, **of_loop}), pauses))

    async def connect(self) -> None:
        await self._router().connect()

    @asynccontextmanager
    async def _get(self, path: bytes, headers: dict[str, str], target: str | None = None) -> AsyncIterator[Arrival]:
        async with self._router().get(await self._locate(path), headers, target) as arrival:
            yield arrival

    async def stat(self, path: bytes) -> Version:
        """Find the version by a GET, since a signed URL allows no other method, and a HEAD's ETag may differ."""
        async with self._get(path, {"Range": "bytes=0-0", **_AS_IT_IS}) as arrival:
            reply = arrival.reply
            if reply.status == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                return await self._stat_empty(path, reply.headers)
            if arrival.target and reply.url.path.endswith("/"):
                raise IsADirectoryError
            version = _contents_of(arrival).version
            if reply.content_length == 1:
                await reply.read()  # So that the connection can be used again.
        if reply.status == HTTPStatus.OK and version.size == 1:  # The whole file, or the byte that was asked for?
            async with self._get(path, _AS_IT_IS) as whole:
                if _contents_of(whole).version.size != 1:
                    raise Failure(errno.EOPNOTSUPP, "the server sends a range as if it were the whole file")
        return version

    async def _stat_empty(self, path: bytes, headers: Mapping[str, str]) -> Version:
        """Return the version of an object whose first byte was refused, once a plain GET shows that it has none."""
        if not _NOT_EMPTY.search(headers.get("content-range", "")):
            async with self._get(path, _AS_IT_IS) as (reply, _):
                if reply.status == HTTPStatus.OK and not await reply.content.read(1):
                    return version_of(reply.headers, 0)
        raise Failure(errno.EIO, "HTTP status 416 for the first byte of an object that is not empty")

    async def read(self, path: bytes, start: int, end: int, receiver: Receiver, shortcut: str | None = None) -> None:
        """Ask at the target of an earlier redirect. If that is refused, as when it expires, ask for a new one."""
        headers = {"Range": f"bytes={start}-{end - 1}", **_AS_IT_IS}
        async with AsyncExitStack() as replies:
            try:
                arrival = await replies.enter_async_context(self._get(path, headers, shortcut))
                contents = _contents_of(arrival)
                receiver.begin(contents.version, contents.offset)
            except Exception as error:
                if not shortcut or as_failure(error).is_transient:
                    raise
            else:
                chunks = (data async for data, _ in arrival.reply.content.iter_chunks())
                return await pass_body(chunks, contents, receiver)
        await self.read(path, start, end, receiver)

    async def list(self, path: bytes, token: str | None, attempt: Attempt) -> Page:
        """Return the names that the folder's index page links to within the folder."""
        async with self._get(path + b"/", {}) as (reply, _):
            if not reply.ok or reply.content_type not in ("text/html", "application/xhtml+xml"):
                raise Failure(errno.EOPNOTSUPP, "the server has no index page for it")
            page = bytearray()
            async for data in reply.content.iter_any():
                page += data
                attempt.reset_timer()
        try:
            text = page.decode(reply.charset or "utf-8", "replace")
        except LookupError:
            text = page.decode("utf-8", "replace")
        return Page(_Index(str(reply.url.with_user(None))).names_in(text))
