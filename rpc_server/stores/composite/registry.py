"""A mount's composites, from the recipe to the open.

    define -> surveying -> defined -> any number of opens -> forget

A survey reads every shard's header, which may take long, so it has a thread and the client asks until it has ended. An
open composite outlasts its definition. For a new server the client defines it again, under the same ticket.
"""

import concurrent.futures
import dataclasses
import errno
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

from rpc_server.formats.recipes import Recipe, ticket_in
from rpc_server.stores.base import Store
from rpc_server.stores.choice import NoComposites, Stores
from rpc_server.stores.composite.base import Open
from rpc_server.stores.composite.decoded import DecodedStore
from rpc_server.stores.composite.files import Files
from rpc_server.stores.composite.in_place import InPlaceStore
from rpc_server.stores.composite.shards import REMOTE_THREADS, Composite
from rpc_server.wire.cgroups import usable_cpus
from rpc_server.wire.file_io import os_error
from rpc_server.wire.names import moved_to
from rpc_server.wire.protocol import O_RDONLY, O_RDWR
from rpc_server.wire.stamps import Stamp

_PATIENCE_S = 0.05  # For a survey, during which the mount's other control calls wait.
_MOST_SURVEYS = 256


def _table_bytes(shards: int, parts: int) -> int:
    """About how much memory the server needs to keep track of a composite."""
    return (64 << 10) + shards * (8 << 10) + parts * 64


@dataclasses.dataclass
class _Definition:
    outcome: Future[Composite]
    table_bytes: int


class Composites(NoComposites):
    """Any thread may call it. Its limits are those of `control.budget.Share`."""

    is_used = True

    def __init__(
        self,
        stores: Stores,
        readonly: bool,
        renaming: threading.Lock,
        grant: Callable[[int], None],
        report: Callable[[int, str], None],
        max_fds: int,
        max_table_bytes: int,
        max_cache_bytes: int,
    ):
        self._files, self._readonly = Files(stores, renaming, max_fds), readonly
        self._max_surveys = min(_MOST_SURVEYS, max_fds)
        self._max_table_bytes, self._max_cache_bytes = max_table_bytes, max_cache_bytes
        self._in_place = InPlaceStore()
        self.decoded = DecodedStore(max(usable_cpus(), REMOTE_THREADS * self._files.is_remote))
        self.decoded.ask_for_time_of(grant)
        self.decoded.report_causes_to(report)
        self._files.on_read = self.decoded.note_read
        self._defined: dict[bytes, _Definition] = {}
        self._surveys: set[threading.Thread] = set()

    def define(self, ticket: bytes, recipe: bytes) -> list[Any] | None:
        """Begin a survey, unless the ticket has one. Return None until it has ended, and then its outcome.

        That is the kind of error or "", its text or the packed `Description`, an errno, and the path to blame.
        """
        if ticket not in self._defined:
            if len(self._surveys) >= self._max_surveys:
                raise os_error(errno.EMFILE)
            self._begin(ticket, Recipe.unpack(recipe))
        if not concurrent.futures.wait([future := self._defined[ticket].outcome], _PATIENCE_S).done:
            return None
        try:
            return ["", future.result().describe().pack(), 0, b""]
        except OSError as error:
            is_usual = error.errno and error.strerror == os.strerror(error.errno)
            cause = "" if is_usual else error.strerror or str(error)
            return ["OSError", _encoded(cause), error.errno or errno.EIO, os.fsencode(error.filename or "")]
        except Exception as error:
            return ["ImportError" if isinstance(error, ImportError) else "ValueError", _encoded(str(error)), 0, b""]

    def _begin(self, ticket: bytes, recipe: Recipe) -> None:
        if recipe.is_writable and self._readonly:
            raise OSError(errno.EROFS, "open: the mount is read-only, as a mount of a URL always is")
        recipe = recipe._replace(cache_bytes=min(recipe.cache_bytes, self._max_cache_bytes))
        definition = _Definition(future := Future[Composite](), _table_bytes(len(recipe.shards), 0))
        self._check_room(definition.table_bytes)

        def survey() -> None:
            try:
                composite = Composite(self._files, recipe, lambda: self._defined.get(ticket) is not definition)
                definition.table_bytes = _table_bytes(len(recipe.shards), composite.part_count)
                self._check_room(0)
                future.set_result(composite)
            except BaseException as error:
                error.__context__ = None
                future.set_exception(error.with_traceback(None))  # Its frames would keep files open.
            finally:
                self._surveys.discard(thread)

        thread = threading.Thread(target=survey, name="gpufs-survey", daemon=True)
        self._defined[ticket] = definition
        self._surveys.add(thread)
        try:
            thread.start()
        except RuntimeError:
            self._surveys.discard(thread)
            del self._defined[ticket]
            raise

    def _check_room(self, more_bytes: int) -> None:
        """Raise unless the defined and the open composites leave so much of the mount's share."""
        used_bytes = sum(definition.table_bytes for definition in self._defined.copy().values())
        used_bytes += sum(_table_bytes(len(opened.shards), opened.part_count) for opened in self._opens())
        if used_bytes + more_bytes > self._max_table_bytes:
            cause = "the mount's arrays have more shards and chunks than a shared server keeps for it"
            raise OSError(errno.ENOMEM, f"{cause}; close some, or mount without server=")

    def forget(self, ticket: bytes) -> None:
        self._defined.pop(ticket, None)

    def open(self, path: bytes, flags: int) -> tuple[Store, int]:
        """Open the composite that a path names. Like any absolute path, one that names none gives EXDEV."""
        definition = self._defined.get(ticket := ticket_in(path) or b"")
        if not (definition and definition.outcome.done()) or definition.outcome.exception():
            raise os_error(errno.EXDEV)
        composite = definition.outcome.result()
        if flags != (O_RDWR if composite.recipe.is_writable else O_RDONLY):
            raise os_error(errno.EINVAL)
        self._in_place.follow(composite)
        inos = {file.identity[1] for file in composite.groups}
        for opened in self._opens():
            for ino in inos & opened.by_ino.keys():
                for group in opened.by_ino[ino]:
                    opened.doubt(group)
        if composite.is_in_place:
            return self._in_place, self._in_place.add(composite)
        return self.decoded, self.decoded.add(composite, ticket)

    def _opens(self) -> Iterator[Open]:
        yield from self._in_place.opens()
        yield from self.decoded.opens()

    def doubt(self, ino: int | None) -> list[Stamp]:
        """Doubt the shards in the files with this `ino`, or all. Return the stamps of their composites."""
        stamps = []
        for opened in self._opens():
            if groups := opened.groups if ino is None else opened.by_ino.get(ino):
                for group in groups:
                    opened.doubt(group)
                stamps.append(opened.stamp)
        return stamps

    def renamed(self, old: bytes, new: bytes) -> None:
        """Follow the shards that the mount has moved.

        The caller holds `renaming`, for which a worker may be waiting with the lock of an in-place group. So only
        decoded shards are doubted, since their formats may have kept paths.
        """
        decoded = set(self.decoded.opens())
        for opened in (*self._in_place.opens(), *decoded):
            for group in opened.groups:
                if moved := moved_to(os.fsencode(group.file.path), old, new):
                    if opened in decoded:  # First, or a chunk that was read by the old path could pass its check.
                        opened.doubt(group)
                    group.file.path = os.fsdecode(moved)
                    group.forgive()

    def forgive(self) -> None:
        """Have stale shards looked at again at their next use, since they may have been moved back."""
        for opened in self._opens():
            for group in opened.groups:
                group.forgive()

    def cancel(self) -> None:
        self.decoded.cancel()

    def close(self) -> None:
        """End the surveys and the decoders. No composite is open."""
        self._defined.clear()
        for thread in self._surveys.copy():
            thread.join()
        self.decoded.end()
        self._files.close()


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")[:8192]
