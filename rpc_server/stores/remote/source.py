"""The interface of a source, which speaks one kind of remote's protocol. Each source keeps to one event loop."""

import asyncio
from typing import Any, NamedTuple, Protocol

SETTLED_S = 2  # Two writes within this time may get one timestamp.


class Version(NamedTuple):
    size: int | None
    tag: str  # An ETag, or the best that the remote has.
    is_sure: bool  # Any later change will change the tag.
    settles_in_s: float  # Until its timestamp is old enough to make it sure. Infinite if it has none.


class Receiver(Protocol):
    """What a source hands a reply's bytes to. Either method may raise, which ends the read."""

    def begin(self, version: Version, offset: int) -> None:
        """Learn the version of the bytes that follow, and the offset at which they start."""

    def take(self, data: bytes) -> None: ...


class Source(Protocol):
    """Each method tries once, and raises whatever its library does. Paths are normalised, and the root's is empty."""

    async def connect(self) -> None: ...

    async def stat(self, path: bytes) -> Version: ...

    async def read(self, path: bytes, start: int, end: int, receiver: Receiver) -> None:
        """Ask for a range. The receiver must check what it gets, which may be another range, or stop short."""

    async def list(self, path: bytes) -> list[bytes]: ...


def in_this_loop() -> dict[str, Any]:
    """Return the options for an fsspec client that the running loop alone will use."""
    return {"loop": asyncio.get_running_loop(), "skip_instance_cache": True}
