"""How children that compile at the same time avoid repeating one another's work. Their parent keeps what they share.

The first child to want a thing is told to make it. Any other waits for it, which is never slower than starting later.
No two wait for each other, since no compiled function is recursive.
"""

import functools
import itertools
import os
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any, Generic, NamedTuple, TypeVar

Child = TypeVar("Child")


class Want(NamedTuple):
    """The parent answers with the thing, or with None if this child is to make it."""

    key: str


class Made(NamedTuple):
    key: str
    thing: bytes  # Empty if making it failed.


class Shelf(Generic[Child]):
    """The parent's side."""

    def __init__(self) -> None:
        self._things: dict[str, bytes] = {}
        self._waiting: dict[str, list[Child]] = {}

    def answers(self, child: Child, message: Want | Made) -> list[tuple[Child, bytes | None]]:
        """Take a child's message, and return what is now to be sent to whom."""
        if isinstance(message, Made):
            self._things[message.key] = message.thing
            return [(waiter, message.thing) for waiter in self._waiting.pop(message.key, [])]
        if message.key in self._things:
            return [(child, self._things[message.key])]
        if message.key in self._waiting:
            self._waiting[message.key].append(child)
            return []
        self._waiting[message.key] = []
        return [(child, None)]


@functools.cache
def _parent() -> Connection:
    return Connection(os.dup(0))


def made_once(key: str, make: Callable[[], bytes]) -> bytes:
    """Return what `make` returns, here or in another child. Only a child may call this.

    If it fails in one, each tries for itself, since Numba may catch the error and go on with other types.
    """
    _parent().send(Want(key))
    thing: bytes = _parent().recv() or b""
    if not thing:
        try:
            thing = make()
        finally:
            _parent().send(Made(key, thing))
    return thing


def has_one_meaning(function: Callable[..., Any]) -> bool:
    """Whether a function's name stands for the same code in every child. That of a closure or a lambda need not."""
    return "<" not in function.__code__.co_qualname


def own_numbers() -> Iterator[int]:
    """Count as no other child does. Numba tells functions apart by a number in their symbols."""
    return itertools.count(os.getpid() * 1_000_000)
