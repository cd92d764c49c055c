"""Having the server present an array as a file of rows. `rpc_server.formats.recipes` says which arrays need that."""

import contextlib
import dataclasses
import itertools
import os
import secrets
import threading
from collections.abc import Iterator
from typing import Any

from gpufs.host.errors import to_exception
from gpufs.host.link import Link
from rpc_server.formats.recipes import Description, Recipe, ticket_in
from rpc_server.wire.names import moved_to
from rpc_server.wire.protocol import O_RDWR

_Shards = list[tuple[bytes, str | None]]


@dataclasses.dataclass
class _Known:
    inode: int
    recipe: Recipe
    shards: _Shards  # The recipe's, where they are now. Threads change one item at a time.
    server: object  # The one that has it open.


def _follow(shards: _Shards, old: bytes, new: bytes) -> _Shards:
    """Change a list as a rename has changed its paths, and return it."""
    for place, (path, name) in enumerate(shards):
        if moved := moved_to(path, old, new):
            shards[place] = moved, name
    return shards


class Composites:
    """Any thread may call it."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._known: dict[int, _Known] = {}  # By a number that rises with time, and in its order.
        self._numbers = itertools.count()
        self._this_thread = threading.local()

    @contextlib.contextmanager
    def defined(self, recipe: Recipe, ticket: bytes | None = None) -> Iterator[tuple[bytes, Description]]:
        """Have the server read the shards' headers. For the block, it opens the array by the ticket's path."""
        ticket, packed = ticket or secrets.token_hex(8).encode(), recipe.pack()
        self._this_thread.began = next(self._numbers)
        try:
            while (outcome := self._link.call("define", ticket, packed)) is None:
                packed = b""
            yield ticket, _description_in(self._link, *outcome)
        finally:
            with contextlib.suppress(OSError):  # A lost server has forgotten it.
                self._link.call("forget", ticket)

    def remember(self, inode: int, recipe: Recipe, open_refs: Any) -> None:
        """Keep the recipe that this thread has just defined and opened, for a later server.

        `open_refs` has a count for each inode. It was read after `defined` began, and may lack any later open.
        """
        for number, known in self._known.copy().items():
            is_closed = known.inode < len(open_refs) and not open_refs[known.inode]
            if number < self._this_thread.began and (is_closed or known.inode == inode):
                self._known.pop(number, None)
        self._known[next(self._numbers)] = _Known(inode, recipe, list(recipe.shards), self._link.server)

    def renamed(self, old: bytes, new: bytes) -> None:
        """Follow the shards that the host has moved, for a later server."""
        for known in self._known.copy().values():
            _follow(known.shards, old, new)

    @contextlib.contextmanager
    def defined_again(self, held: list[int]) -> Iterator[None]:
        """For the block, let a new server open these inodes' arrays. One that has changed will give ESTALE."""
        latest = {known.inode: known for known in self._known.copy().values()}
        lost = [latest[inode] for inode in latest.keys() & held if latest[inode].server is not self._link.server]
        with contextlib.ExitStack() as stack:
            found_again = [known for known in lost if self._define_again(known, stack)]
            yield
        for known in found_again:  # The others are looked for at the next recovery too.
            known.server = self._link.server

    def _define_again(self, known: _Known, stack: contextlib.ExitStack) -> bool:
        """Define an array until the stack ends, if its files are found. The last rename may have had no reply."""
        name = self._link.shared.names.get(known.inode)
        if not (ticket := ticket_in(name.path)):
            return False
        moved = _follow(known.shards.copy(), *self._link.shared.names.get_rename())
        for shards in [known.shards] if moved == known.shards else [known.shards, moved]:
            recipe = known.recipe._replace(shards=shards, is_writable=name.flags == O_RDWR)
            with contextlib.suppress(OSError, ValueError, ImportError), contextlib.ExitStack() as attempt:
                if attempt.enter_context(self.defined(recipe, ticket))[1].fingerprint == name.device:
                    known.shards = shards
                    stack.push(attempt.pop_all())
                    return True
        return False

    def doubt_all(self) -> None:
        """Have the server read each shard's header again, and forget what it has decoded."""
        if self._known:
            self._link.call("doubt")


def _description_in(link: Link, kind: str, body: bytes, code: int, path: bytes) -> Description:
    if not kind:
        return Description.unpack(body)
    if kind != "OSError":
        raise (ImportError if kind == "ImportError" else ValueError)(body.decode())
    if body:
        raise OSError(code, f"open: {body.decode()}", os.fsdecode(path))
    raise to_exception("open", code, path, names=link.shared.names)
