"""Having the server present an array as a file of rows. `rpc_server.formats.recipes` says which arrays need that."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from typing import Any, NamedTuple

from gpufs.host.errors import to_exception
from gpufs.host.link import Link
from rpc_server.formats.recipes import Description, Recipe, ticket_in
from rpc_server.wire.protocol import O_RDWR


class _Known(NamedTuple):
    recipe: Recipe
    server: object  # The one that has it open.


class Composites:
    """Any thread may call it."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._by_inode: dict[int, _Known] = {}

    @contextlib.contextmanager
    def defined(self, recipe: Recipe, ticket: bytes | None = None) -> Iterator[tuple[bytes, Description]]:
        """Have the server read the shards' headers. For the block, it opens the array by the ticket's path."""
        ticket, packed = ticket or secrets.token_hex(8).encode(), recipe.pack()
        try:
            while (outcome := self._link.call("define", ticket, packed)) is None:
                packed = b""
            yield ticket, _description_in(self._link, *outcome)
        finally:
            with contextlib.suppress(OSError):  # A lost server has forgotten it.
                self._link.call("forget", ticket)

    def remember(self, inode: int, recipe: Recipe, open_refs: Any) -> None:
        """Keep an open array's recipe for a later server. `open_refs` has an earlier count for each inode."""
        for other in self._by_inode.copy():
            if other < len(open_refs) and not open_refs[other]:
                self._by_inode.pop(other, None)
        self._by_inode[inode] = _Known(recipe, self._link.server)

    @contextlib.contextmanager
    def defined_again(self, held: list[int]) -> Iterator[None]:
        """For the block, let a new server open these inodes' arrays. One that has changed will give ESTALE."""
        found_again = {}  # The others are looked for at the next recovery too.
        with contextlib.ExitStack() as stack:
            for inode in self._by_inode.keys() & held:
                (recipe, server), name = self._by_inode[inode], self._link.shared.names.get(inode)
                if server is not self._link.server and (ticket := ticket_in(name.path)):
                    with contextlib.suppress(OSError, ValueError, ImportError):
                        as_held = recipe._replace(is_writable=name.flags == O_RDWR)
                        if stack.enter_context(self.defined(as_held, ticket))[1].fingerprint == name.device:
                            found_again[inode] = _Known(recipe, self._link.server)
            yield
        self._by_inode.update(found_again)

    def doubt_all(self) -> None:
        """Have the server read each shard's header again, and forget what it has decoded."""
        if self._by_inode:
            self._link.call("doubt")


def _description_in(link: Link, kind: str, body: bytes, code: int, path: bytes) -> Description:
    if not kind:
        return Description.unpack(body)
    if kind != "OSError":
        raise (ImportError if kind == "ImportError" else ValueError)(body.decode())
    if body:
        raise OSError(code, f"open: {body.decode()}", os.fsdecode(path))
    raise to_exception("open", code, path, names=link.shared.names)
