"""S3, over the connection of s3fs.

Its `cat_file` does not show which version the bytes are of, it cuts a key at "?versionId=", and its `ls` shows no
pages. So S3's own calls are made. `_call_s3` is the coroutine of its public `call_s3`, named by fsspec's convention.
Unlike the bare client, it applies the user's options and turns S3's errors into OSErrors.
"""

import errno
import functools
import posixpath
from collections.abc import AsyncIterator
from http import HTTPStatus
from typing import Any

import fsspec

from rpc_server.stores.remote.failures import Failure, Pauses
from rpc_server.stores.remote.replies import Contents, contents_of, pass_body
from rpc_server.stores.remote.retries import Attempt
from rpc_server.stores.remote.source import Page, Receiver, Version, per_loop
from rpc_server.wire.protocol import METADATA_SLOTS
from rpc_server.wire.remote import Remote

_CHUNK_BYTES = 1 << 20


def _make_client(remote: Remote, **of_loop: Any) -> Any:
    config = {"max_pool_connections": remote.connections + METADATA_SLOTS, "retries": {"total_max_attempts": 1}}
    config |= remote.options.get("config_kwargs") or {}
    client = fsspec.filesystem("s3", **{**remote.options, **of_loop, "config_kwargs": config})
    client.retries = 1  # The store tries again, knowing how long it has.
    return client


def _contents_of(reply: dict[str, Any]) -> Contents:
    return contents_of(reply["ResponseMetadata"]["HTTPStatusCode"], reply["ResponseMetadata"]["HTTPHeaders"])


def _status_of(error: OSError) -> object:
    return getattr(error.__cause__, "response", {}).get("ResponseMetadata", {}).get("HTTPStatusCode")


async def _chunks_of(body: Any) -> AsyncIterator[bytes]:
    while data := await body.read(_CHUNK_BYTES):
        yield data


class S3Source:
    def __init__(self, remote: Remote) -> None:
        self._client = per_loop(functools.partial(_make_client, remote))
        self._pauses = Pauses()
        root = remote.url.partition("://")[2].rstrip("/")
        self._bucket, self._prefix, self._root_version = self._client().split_path(root)
        if "@" in self._bucket:
            raise Failure(errno.EINVAL, 'credentials go in storage_options={"key": ..., "secret": ...}, not in the URL')
        if not self._bucket:
            raise Failure(errno.EINVAL, "the URL names no bucket")

    async def connect(self) -> None:
        await self._client().set_session()

    def _key(self, path: bytes) -> str:
        try:
            return posixpath.join(self._prefix, path.decode()).rstrip("/")
        except UnicodeDecodeError:
            raise FileNotFoundError from None

    async def _call(self, method: str, **arguments: Any) -> dict[str, Any]:
        client = self._client()
        with self._pauses.obeyed():  # `req_kw` holds `requester_pays`, which older releases do not add themselves.
            reply: dict[str, Any] = await client._call_s3(method, Bucket=self._bucket, **client.req_kw, **arguments)
        return reply

    async def _call_on(self, path: bytes, method: str, **arguments: Any) -> dict[str, Any]:
        version = {"VersionId": self._root_version} if self._root_version and not path else {}
        return await self._call(method, Key=self._key(path), **version, **arguments)

    async def _head(self, path: bytes) -> Version:
        try:
            return _contents_of(await self._call_on(path, "head_object")).version
        except OSError as error:
            if _status_of(error) != HTTPStatus.BAD_REQUEST:
                raise
        # Only a body tells an expired token from a timeout, and a HEAD's reply has none.
        try:
            reply = await self._call_on(path, "get_object", Range="bytes=0-0")
        except OSError as error:
            if _status_of(error) != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                raise
            raise Failure(errno.EIO, "HTTP status 400", is_transient=True) from None  # It is there, and empty.
        async with reply["Body"]:
            return _contents_of(reply).version

    async def stat(self, path: bytes) -> Version:
        try:
            return await self._head(path)
        except FileNotFoundError:
            if not await self._has_keys_under(self._key(path)):
                raise
        raise IsADirectoryError

    async def _has_keys_under(self, key: str) -> bool:
        try:
            return bool((await self._call("list_objects_v2", Prefix=f"{key}/", MaxKeys=1)).get("Contents"))
        except PermissionError:
            return False

    async def read(self, path: bytes, start: int, end: int, receiver: Receiver, shortcut: str | None = None) -> None:
        reply = await self._call_on(path, "get_object", Range=f"bytes={start}-{end - 1}")
        async with reply["Body"]:
            contents = _contents_of(reply)
            receiver.begin(contents.version, contents.offset)
            await pass_body(_chunks_of(reply["Body"]), contents, receiver)

    async def list(self, path: bytes, token: str | None, attempt: Attempt) -> Page:
        prefix = posixpath.join(self._key(path), "")
        place = {"ContinuationToken": token} if token else {}
        reply = await self._call("list_objects_v2", Prefix=prefix, Delimiter="/", **place)
        keys = [entry["Key"] for entry in reply.get("Contents", ())]
        keys += [entry["Prefix"] for entry in reply.get("CommonPrefixes", ())]
        next_token = reply.get("NextContinuationToken")
        if reply.get("IsTruncated") and not next_token:
            raise Failure(errno.EIO, "a listing is cut short, and does not say how to go on")
        if prefix and not (keys or token or next_token):
            await self._head(path)  # It raises if the name is no file's either.
            raise NotADirectoryError
        names = (key.removeprefix(prefix).lstrip("/") for key in keys)
        return Page([name.encode() for name in names if name], next_token if reply.get("IsTruncated") else None)
