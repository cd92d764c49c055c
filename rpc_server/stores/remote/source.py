"""What the store needs of a kind of remote. Each source keeps to one event loop."""

import asyncio
import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from rpc_server.wire.remote import Remote, library_of

SETTLED_S = 2  # Two writes within this time may get one timestamp.


def digest(*parts: object) -> int:
    """64 bits, the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest())


class Version(NamedTuple):
    size: int | None
    tag: str  # An ETag, or the best that the remote has.
    is_sure: bool  # Any later change will change the tag.
    settles_in_s: float  # Until its timestamp is old enough to make it sure. Infinite if it has none.


class Receiver(Protocol):
    """Either method may raise, which ends the read."""

    def begin(self, version: Version, offset: int) -> None:
        """The bytes that follow are of this version, from this offset on."""

    def take(self, data: bytes) -> None: ...


class Source(Protocol):
    """Paths are normalised, and the root's is empty. A method makes one try, and raises whatever its library does."""

    async def connect(self) -> None: ...

    async def look(self, path: bytes) -> Version: ...

    async def read(self, path: bytes, start: int, end: int, receiver: Receiver) -> None:
        """The receiver checks what it gets, which may be another range, or stop short."""

    async def list(self, path: bytes) -> list[bytes]: ...


def in_this_loop() -> dict[str, Any]:
    """Options for a client of fsspec's that the running loop alone will use."""
    return {"loop": asyncio.get_running_loop(), "skip_instance_cache": True}


def make_source(remote: Remote) -> Source:
    """For the running loop. Each kind imports its own library."""
    library = library_of(remote.url)
    make: Callable[[Remote], Source]
    if library == "aiohttp":
        from rpc_server.stores.remote.web import WebSource as make
    elif library == "s3fs":
        from rpc_server.stores.remote.s3 import S3Source as make
    else:
        from rpc_server.stores.remote.generic import GenericSource as make
    return make(remote)
