"""Finding the rows of a composite's shards, and noticing that a shard is no longer what it was.

The shards in one file are a *group*. That is *in doubt* once the mount has opened or invalidated the file. Its header
is then read again before its next use, and unless the rows are where they were, that use gives ESTALE.
"""

import contextlib
import dataclasses
import errno
import functools
import itertools
import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from rpc_server.formats import growth
from rpc_server.formats.contents import MAX_CHUNKS, Chunked, Elsewhere, Piece, Rows, Scattered
from rpc_server.formats.detect import Container, Wanted
from rpc_server.formats.layout import Layout, Shape, brief, checked_layout
from rpc_server.formats.recipes import Description, Recipe, Span
from rpc_server.formats.trailers import may_have_one
from rpc_server.stores.base import digest
from rpc_server.stores.composite.files import File, Files, naming
from rpc_server.wire.file_io import os_error
from rpc_server.wire.protocol import O_RDONLY, O_RDWR

REMOTE_THREADS = 32

_TRIES = 1000
_STALE_S = 0.1  # Until a stale file is looked at again, or each row of a gather would have its header parsed.

_Open = Callable[[str], tuple[File, Container]]


def _in_pieces(rows: Rows) -> Scattered | Chunked:
    if isinstance(rows, Layout):
        return Scattered(rows.dtype, rows.shape, [Piece(rows.offset, rows.rows)], rows.row_bytes)
    return rows


def _outline(rows: Scattered | Chunked) -> tuple:
    """All that must stay the same for an open array to go on."""
    return rows.dtype, rows.shape, list(rows.bounds) if isinstance(rows, Chunked) else (list(rows.pieces), rows.stride)


def _find(open_file: _Open, path: str, wanted: Wanted) -> tuple[File, Rows | Elsewhere]:
    file, container = open_file(path)
    with naming(path):
        if file.flags == O_RDWR:
            container.check_writable(wanted)
        return file, container.rows(wanted)


class Shard:
    def __init__(self, open_file: _Open, path: str, wanted: Wanted) -> None:
        self.file, found = _find(open_file, path, wanted)
        if isinstance(found, Elsewhere):
            path, wanted = found.path, dataclasses.replace(wanted, name=found.name, format=None)
            self.file, found = _find(open_file, path, wanted)
        if isinstance(found, Elsewhere):
            raise ValueError(f"{path!r}: an index names it as a shard, and it is an index too")
        self.rows = _in_pieces(found)
        self.layout = Layout(found.dtype, found.shape, 0, wanted.name)
        self.wanted = wanted
        self._in_file = found if isinstance(found, Layout) else None

    @property
    def span(self) -> Span:
        rows, path = self.rows, os.fsencode(self.file.path)
        pieces = [] if isinstance(rows, Chunked) else [(p.offset, p.offset + p.rows * rows.stride) for p in rows.pieces]
        return Span(path, min((start for start, _ in pieces), default=0), max((end for _, end in pieces), default=0))

    def find_again(self, container: Container) -> bool:
        """Say whether the file has the rows where they were. It may have more after them."""
        with contextlib.suppress(ValueError):
            if self._find_same(container):
                return True
        return self._in_file is not None and growth.has_grown(container.source, self.wanted, self._in_file)

    def _find_same(self, container: Container) -> bool:
        found = container.rows(self.wanted)
        if isinstance(found, Elsewhere) or _outline(rows := _in_pieces(found)) != _outline(self.rows):
            return False
        self.rows = rows  # The old ones may keep a part of the old header.
        return True


class Group:
    """The shards in one file. Any thread may call it."""

    def __init__(self, file: File) -> None:
        self.file = file
        self.shards: list[Shard] = []
        self.doubts = 0  # Its store counts them.
        self._lock, self._settled = threading.Lock(), 0
        self._stale = 0, 0.0  # The doubts at the last failure, and until when that stands.

    def settle(self) -> None:
        """Raise ESTALE if it is in doubt, and the file no longer has the rows where they were."""
        with self._lock:
            if self._settled != (doubts := self.doubts):
                if (doubts, time.monotonic()) < self._stale:
                    raise os_error(errno.ESTALE)
                if not self._is_as_it_was():
                    self._stale = doubts, time.monotonic() + _STALE_S
                    raise os_error(errno.ESTALE)
                self._settled = doubts

    def forgive(self) -> None:
        """Have the next use look at the file, however lately that has failed."""
        self._stale = 0, 0.0

    def _is_as_it_was(self) -> bool:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
            if self.file.has_its_path():
                self.file.rest()  # On overlayfs, an old descriptor may map a file that has since been copied up.
                container = Container(self.file)
                return all(shard.find_again(container) for shard in self.shards)
        return False


class Composite:
    """A recipe's shards, which have been checked against each other."""

    def __init__(self, files: Files, recipe: Recipe, is_abandoned: Callable[[], bool]) -> None:
        self.recipe = recipe
        self.shards = shards = _survey(files, recipe, is_abandoned)
        self.groups = {shard.file: Group(shard.file) for shard in shards}
        for shard in shards:
            self.groups[shard.file].shards.append(shard)
        self.layout = Layout(shards[0].layout.dtype, _joined_shape(shards), 0, shards[0].layout.name)
        self.is_in_place = all(shard.file.is_plain and isinstance(shard.rows, Scattered) for shard in shards)
        counts = (len(each.bounds) if isinstance(each := shard.rows, Chunked) else len(each.pieces) for shard in shards)
        self.part_count = sum(counts)
        if self.part_count > MAX_CHUNKS:
            raise ValueError(f"the shards have over {MAX_CHUNKS:,} chunks or pieces together; save larger ones")
        if recipe.is_writable:
            _check_writable(shards)

    @functools.cached_property
    def fingerprint(self) -> int:
        """A digest of where the rows lie."""
        return digest([(s.file.identity, s.file.token, s.file.size_bytes, _outline(s.rows)) for s in self.shards])

    def describe(self) -> Description:
        return Description(self.layout, not self.is_in_place, self.fingerprint, [shard.span for shard in self.shards])


def _survey(files: Files, recipe: Recipe, is_abandoned: Callable[[], bool]) -> list[Shard]:
    flags = O_RDWR if recipe.is_writable else O_RDONLY

    def shards_of(path: bytes, names: list[str | None]) -> list[Shard]:
        """Make the shards of one file. If an append changes its size meanwhile, its header may not fit: try again."""
        for _ in range(_TRIES):
            known: dict[str, tuple[File, Container]] = {}
            try:
                shards = read_shards(path, names, known)
            except ValueError:
                if not any(file.is_resized() for file, _ in known.values()):
                    raise
            else:
                if not any(may_have_one(file.size_bytes) and file.is_resized() for file, _ in known.values()):
                    return shards
        raise OSError(errno.EBUSY, "it keeps changing its size; try again when its writer pauses", os.fsdecode(path))

    def read_shards(path: bytes, names: list[str | None], known: dict[str, tuple[File, Container]]) -> list[Shard]:
        """Parse each header once, and keep it in `known`."""

        def open_file(path: str) -> tuple[File, Container]:
            if is_abandoned():
                raise os_error(errno.ECANCELED)
            if path not in known:
                known[path] = (file := File(files, path, flags, is_shard=True)), Container(file)
            return known[path]

        return [Shard(open_file, os.fsdecode(path), dataclasses.replace(recipe.wanted, name=n)) for n in names]

    names: dict[bytes, list[str | None]] = {}
    for path, name in recipe.shards:
        names.setdefault(path, []).append(name)
    with ThreadPoolExecutor(REMOTE_THREADS) as pool:
        found = (pool.map if files.is_remote else map)(shards_of, names, names.values())
        by_path = dict(zip(names, map(iter, found), strict=True))
    return [next(by_path[path]) for path, _ in recipe.shards]


def _joined_shape(shards: Sequence[Shard]) -> Shape:
    first = shards[0].layout
    if len(shards) == 1:
        return first.shape
    for shard in shards:
        own = shard.layout
        if not own.shape:
            raise ValueError(f"{shard.file.path!r}: the array is 0-d, so it has no rows to join with others")
        if (own.dtype, own.shape[1:]) != (first.dtype, first.shape[1:]):
            raise ValueError(
                f"{shard.file.path!r}: its rows are {brief(own.shape[1:])} of {brief(own.dtype)}, and those of "
                f"{shards[0].file.path!r} are {brief(first.shape[1:])} of {brief(first.dtype)}; shards must agree"
            )
    return checked_layout(first.dtype, (sum(shard.layout.rows for shard in shards), *first.shape[1:]), 0).shape


def _check_writable(shards: Sequence[Shard]) -> None:
    pieces = []
    for shard in shards:
        if isinstance(shard.rows, Chunked) or not shard.file.is_plain:
            cause = "must be decoded" if isinstance(shard.rows, Chunked) else "are in a volume"
            raise OSError(errno.EROFS, f"its rows {cause}, so it opens only for reading", shard.file.path)
        stride, path = shard.rows.stride, shard.file.path
        pieces += [
            (shard.file.identity, at, at + rows * stride, path) for at, rows in shard.rows.pieces if rows * stride
        ]
    for (file, _, end, _), (other, start, _, path) in itertools.pairwise(sorted(pieces)):
        if file == other and start < end:
            raise ValueError(f"{path!r}: the shards name its rows twice, so a write to one would change another")


def read_rows(file: File, rows: Scattered, piece: Piece, start: int, length: int) -> bytes:
    """Read a range of a piece's rows, counted without the gaps. It is short if the file has been cut."""
    row_bytes = math.prod(rows.shape[1:]) * rows.dtype.itemsize
    if rows.stride == row_bytes:
        return file.read(piece.offset + start, length)
    first, last = start // row_bytes, (start + length - 1) // row_bytes
    data = memoryview(file.read(piece.offset + first * rows.stride, (last - first) * rows.stride + row_bytes))
    packed = b"".join(data[place : place + row_bytes] for place in range(0, len(data), rows.stride))
    return packed[start - first * row_bytes :][:length]
