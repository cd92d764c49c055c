"""S3, over the connection of s3fs.

Its `cat_file` does not show which version the bytes are of, and it cuts a key at "?versionId=". So objects are read by
S3's own calls. `_call_s3` and `_ls` are the coroutines of its public `call_s3` and `ls`, named by fsspec's convention.
Unlike the bare client, they apply the user's options, such as `requester_pays`, and turn S3's errors into OSErrors.
"""

import errno
import posixpath
from typing import Any

import fsspec

from rpc_server.stores.remote.replies import contents_of
from rpc_server.stores.remote.retries import Failure
from rpc_server.stores.remote.source import Receiver, Version, in_this_loop
from rpc_server.wire.protocol import METADATA_SLOTS
from rpc_server.wire.remote import Remote

_CHUNK_BYTES = 1 << 20


def _contents_of(reply: dict[str, Any]) -> tuple[Version, int]:
    return contents_of(reply["ResponseMetadata"]["HTTPStatusCode"], reply["ResponseMetadata"]["HTTPHeaders"])


class S3Source:
    def __init__(self, remote: Remote) -> None:
        config = {"max_pool_connections": remote.connections + METADATA_SLOTS, "retries": {"total_max_attempts": 1}}
        config |= remote.options.get("config_kwargs") or {}
        options = {**remote.options, **in_this_loop(), "config_kwargs": config, "use_listings_cache": False}
        self._client = fsspec.filesystem("s3", **options)
        self._client.retries = 1  # The store tries again, knowing how long it has.
        self._bucket, self._prefix, _ = self._client.split_path(remote.url.partition("://")[2].rstrip("/"))
        if "@" in self._bucket:
            raise Failure(errno.EINVAL, 'credentials go in storage_options={"key": ..., "secret": ...}, not in the URL')
        if not self._bucket:
            raise Failure(errno.EINVAL, "the URL names no bucket")

    async def connect(self) -> None:
        await self._client.set_session()

    def _key(self, path: bytes) -> str:
        try:
            return posixpath.join(self._prefix, path.decode()).rstrip("/")
        except UnicodeDecodeError:
            raise FileNotFoundError from None

    async def _call(self, method: str, **arguments: Any) -> dict[str, Any]:
        reply: dict[str, Any] = await self._client._call_s3(method, Bucket=self._bucket, **arguments)
        return reply

    async def stat(self, path: bytes) -> Version:
        key = self._key(path)
        try:
            return _contents_of(await self._call("head_object", Key=key))[0]
        except FileNotFoundError:
            if not await self._has_keys_under(key):
                raise
        raise IsADirectoryError

    async def _has_keys_under(self, key: str) -> bool:
        try:
            return bool((await self._call("list_objects_v2", Prefix=f"{key}/", MaxKeys=1)).get("Contents"))
        except PermissionError:
            return False

    async def read(self, path: bytes, start: int, end: int, receiver: Receiver) -> None:
        reply = await self._call("get_object", Key=self._key(path), Range=f"bytes={start}-{end - 1}")
        async with reply["Body"]:
            receiver.begin(*_contents_of(reply))
            while data := await reply["Body"].read(_CHUNK_BYTES):
                receiver.take(data)

    async def list(self, path: bytes) -> list[bytes]:
        folder = posixpath.join(self._bucket, self._key(path)).rstrip("/")
        names = await self._client._ls(folder)
        if names == [folder] and not await self._has_keys_under(self._key(path)):
            raise NotADirectoryError
        children = {name.removeprefix(folder).strip("/") for name in names}
        return [name.encode() for name in children if name]
