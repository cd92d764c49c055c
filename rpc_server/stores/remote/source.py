"""The interface of a source, which speaks one kind of remote's protocol. All of a mount's event loops share one."""

import asyncio
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

from rpc_server.stores.remote.retries import Attempt

Client = TypeVar("Client")

SETTLED_S = 2  # Two writes within this time may get one timestamp.


class Version(NamedTuple):
    size: int | None
    tag: str  # An ETag, or the best that the remote has.
    is_sure: bool  # Any later change will change the tag.
    settles_in_s: float  # Until its timestamp is old enough to make it sure. Infinite if it has none.
    shortcut: str | None = None  # Spares a later read the search for the object, as a redirect's target does. Secret.


class Page(NamedTuple):
    """A part of a folder's listing."""

    names: list[bytes]  # A folder's ends with "/".
    next_token: str | None = None


class Enough(Exception):
    """Raised by a receiver that wants no more of a reply."""


class Receiver(Protocol):
    """What a source hands a reply's bytes to. Either method may raise, which ends the read."""

    def begin(self, version: Version, offset: int) -> None:
        """Learn the version of the bytes that follow, and the offset at which they start."""

    def take(self, data: bytes) -> None:
        """Take the next bytes. Empty ones only show that the remote is not silent."""


class Source(Protocol):
    """Each method tries once, and raises whatever its library does.

    Paths are normalised. The empty one is the root's, which is an object if it is an archive.
    """

    async def connect(self) -> None: ...

    async def stat(self, path: bytes) -> Version: ...

    async def read(self, path: bytes, start: int, end: int, receiver: Receiver, shortcut: str | None = None) -> None:
        """Ask for a range. The receiver must check what it gets, which may be another range, or stop short."""

    async def list(self, path: bytes, token: str | None, attempt: Attempt) -> Page:
        """Return a folder's first page, or the one that an earlier page's token names."""


def per_loop(make: Callable[..., Client]) -> Callable[[], Client]:
    """Return a function that gives the running loop's own fsspec client, since a connection belongs to its loop."""

    @functools.cache
    def client_of(loop: Any) -> Client:
        return make(loop=loop, skip_instance_cache=True)

    return lambda: client_of(asyncio.get_running_loop())
