"""Opening a `File` or an `Array`. One that fails part-way leaves no descriptor and no new file, and empties none."""

import contextlib
import errno
import functools
import logging
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from gpufs.api import restoring
from gpufs.api.array import Array
from gpufs.api.closing import Lifetime
from gpufs.api.file import File
from gpufs.api.growing import open_again
from gpufs.api.paths import PathName, encode_within_limit
from gpufs.api.shards import Shards, name_for
from gpufs.api.snapshots import Stored
from gpufs.device.codes import Reason, Service
from gpufs.device.layout import Inode, Shape
from gpufs.device.tables.row_frames import shape_for
from gpufs.host.calls import Opened
from gpufs.host.errors import to_exception
from gpufs.host.files.headers import Header
from gpufs.host.flush import flush_paths
from gpufs.host.parts import Parts
from gpufs.units import parse_size
from rpc_server.formats import growth
from rpc_server.formats.contents import Elsewhere, Rows
from rpc_server.formats.detect import Wanted, new_layout
from rpc_server.formats.recipes import Recipe, path_for
from rpc_server.formats.table import not_a_file
from rpc_server.wire.protocol import ACCESS_MASK, O_CREAT, O_EXCL, O_NOCACHE, O_RDONLY, O_RDWR, O_WRONLY

_MODES = {
    "r": O_RDONLY,
    "r+": O_RDWR,
    "w": O_WRONLY | O_CREAT,
    "w+": O_RDWR | O_CREAT,
    "x": O_WRONLY | O_CREAT | O_EXCL,
    "x+": O_RDWR | O_CREAT | O_EXCL,
}

_log = logging.getLogger("gpufs")


@dataclass(frozen=True)
class Opening:
    """One call of `Mount.open`."""

    mount: object
    parts: Parts
    lifetime: Lifetime  # The mount's.
    mode: str
    pin: bool

    def file(self, path: PathName, flags: int) -> File:
        plain_mode = self._plain_mode(_MODES)
        if not hasattr(flags, "__index__"):
            raise TypeError(f"flags is a number such as gpufs.O_NOCACHE, not {flags!r}")
        if flags & ACCESS_MASK not in (0, _MODES[plain_mode] & ACCESS_MASK):
            advice = 'use a mode such as "r+"'
            raise ValueError(f"mode {self.mode!r} sets the access, and flags ask for another; {advice}")
        with self._opened(encode_within_limit(path), flags | _MODES[plain_mode]) as (file, opened):
            if plain_mode.startswith("w"):
                self._empty("open", opened)
            if self.pin:
                self.parts.pins.add(opened, 0, None)
            return file

    def _plain_mode(self, known: Collection[str]) -> str:
        """Check the mode, and return it without its "b"."""
        mode = self.mode
        if not isinstance(mode, str):
            raise TypeError(
                f'mode is text such as "r" or "r+", not {mode!r}; the O_ flags are for gopen, or for flags='
            )
        plain_mode = mode.replace("b", "", 1)
        if plain_mode not in known:
            raise ValueError(f"mode must be one of {', '.join(map(repr, known))}, not {mode!r}")
        if self.pin and plain_mode != "r":
            raise ValueError(f'only a file that is opened with mode "r" can be pinned, not with {mode!r}')
        return plain_mode

    @contextlib.contextmanager
    def _opened(self, path: bytes, flags: int, is_composite: bool = False) -> Iterator[tuple[File, Opened]]:
        """Open the file, and close it again if the block raises."""
        parts = self.parts
        claim = parts.open_files.open(path, flags, is_composite)
        file, opened = File(self.mount, parts, self.lifetime, claim, self.mode), claim.file.opened
        with contextlib.ExitStack() as undo:
            undo.push(file)
            parts.headers.follow_opens()
            yield file, opened
            undo.pop_all()
        _log.debug("opened %r", file)

    def _empty(self, call: str, file: Opened, size: int = 0, header: bytes = b"") -> None:
        """Make a file all zeros but for a header. It grows first, so that a size too large leaves it as it was."""
        calls = self.parts.calls
        calls.wait_for_file(file.fd)  # An earlier kernel's writes must not land afterwards.
        if size and 0 < calls.serve(call, Service.SIZE, file.fd, path=file.path) < size:
            calls.serve(call, Service.TRUNCATE, file.fd, size, file.path)
        with self.parts.headers.changing(calls.tables.inode(file.fd)[0]):
            calls.serve(call, Service.TRUNCATE, file.fd, 0, file.path)
            if size:
                calls.serve(call, Service.TRUNCATE, file.fd, size, file.path)
            calls.write_bytes(file, 0, header)


@dataclass(frozen=True)
class ArrayOpening(Opening):
    """One call of `Mount.array`."""

    cache: bool
    reserve: int | str

    def array(self, path: bytes, wanted: Wanted, may_be_index: bool = True) -> Array:
        flags = self._flags()
        if flags & O_CREAT:
            return self._new(path, flags, wanted)
        with contextlib.ExitStack() as stack:
            try:
                file, opened = stack.enter_context(self._opened(path, flags))
            except (IsADirectoryError, FileNotFoundError) as error:  # A remote's folder is no object.
                if error.errno == errno.ENOENT and not self.parts.settings.remote:
                    raise
                try:
                    return self._composite([(path, wanted.name)], wanted)
                except IsADirectoryError:
                    raise (not_a_file(os.fsdecode(path)) if error.errno == errno.EISDIR else error) from None
            if isinstance(found := self._read_header(opened, wanted, file._writable), Header):
                return self._finish(file, found, self._reserve(opened))
            file.close()
        if not isinstance(found, Elsewhere):
            return self._composite([(path, wanted.name)], wanted)
        if not may_be_index:
            raise ValueError(f"{os.fsdecode(path)!r}: an index names it as a shard, and it is an index too")
        return self.array(encode_within_limit(found.path), replace(wanted, name=found.name, format=None), False)

    def sharded(self, shards: Shards, wanted: Wanted) -> Array:
        if self._flags() & O_CREAT:
            raise ValueError(f'mode {self.mode!r} makes one file; make each shard, and open their list with mode "r+"')
        if wanted.shape is not None and wanted.shape[:1] != (-1,):
            raise ValueError(f"shape applies to each shard, so it starts with -1, unlike {wanted.shape}")
        if len(shards) == 1:
            return self.array(shards[0][0], replace(wanted, name=shards[0][1]))
        return self._composite(shards, wanted)

    def _flags(self) -> int:
        """Check the arguments that say nothing of the rows, and return the open's flags."""
        flags = _MODES[self._plain_mode(("r", "r+", "w+", "x+"))] | (0 if self.cache else O_NOCACHE)
        reserved_bytes = parse_size("reserve", self.reserve)
        if reserved_bytes < 0:
            raise ValueError(f"reserve is a number of bytes, and cannot be {self.reserve}")
        if reserved_bytes and not self.cache:
            raise ValueError("reserve keeps a part of the cache, which an array with cache=False does not use")
        return flags

    def _read_header(self, opened: Opened, wanted: Wanted, is_writable: bool) -> Header | Rows | Elsewhere:
        return self.parts.headers.read(opened, wanted, is_writable, functools.partial(open_again, self.parts, opened))

    def _reserve(self, opened: Opened) -> int:
        return self.parts.reserves.add(opened, parse_size("reserve", self.reserve))

    def _new(self, path: bytes, flags: int, wanted: Wanted) -> Array:
        layout, start = new_layout(os.fsdecode(path), wanted)  # Before the file is emptied.
        with self._created(path, flags) as (file, opened):
            owner = self._reserve(opened)
            self._empty("array", opened, layout.end, start)
            if not isinstance(header := self._read_header(opened, wanted, True), Header):
                raise to_exception("array", errno.ESTALE | Reason.NEW_HEADER, path)
            if header.is_raw and layout.row_bytes:  # Its rows fill the file, however many it comes to have.
                header.wanted = growth.with_count(wanted, -1)
            return self._finish(file, header, owner, is_new=True)

    def _composite(self, shards: Shards, wanted: Wanted) -> Array:
        parts, flags, inodes = self.parts, self._flags(), self.parts.tables.inodes()
        flush_paths(parts.calls, inodes, {path for path, _ in shards})
        settings = parts.settings
        recipe = Recipe(shards, wanted, flags & ACCESS_MASK == O_RDWR, settings.host_cache_bytes, settings.timeout_s)
        with contextlib.ExitStack() as stack:
            with parts.composites.defined(recipe) as (ticket, found):
                path = encode_within_limit(path_for(ticket, name_for(shards)))
                file, opened = stack.enter_context(self._opened(path, flags, is_composite=True))
            inode = parts.tables.inode(opened.fd)[0]
            parts.composites.remember(inode, recipe, parts.tables.inodes()[Inode.OPEN_REFS])
            header = Header(opened, found.layout, wanted, inode, spans=found.spans, recipe=recipe)
            return self._finish(file, header, self._reserve(opened), in_file_order=found.is_decoded)

    def _finish(
        self, file: File, header: Header, owner: int, is_new: bool = False, in_file_order: bool = False
    ) -> Array:
        parts, layout = self.parts, header.layout
        if self.pin:
            parts.pins.add(header.file, layout.offset, layout.end)
        rows = max(layout.rows, 1)  # An empty array may grow.
        shape = shape_for(layout.row_bytes, rows, parts.settings.page_bytes, file._writable) if self.cache else 0
        array = Array(parts, file, header, shape and shape | owner << Shape.OWNER_SHIFT, self.pin or in_file_order)
        if layout.rows:
            parts.reserves.take_ways(owner)
        restoring.notice(Stored.of(array), is_new)
        return array

    @contextlib.contextmanager
    def _created(self, path: bytes, flags: int) -> Iterator[tuple[File, Opened]]:
        """`_opened` with O_CREAT. If the block fails and the file was new, it is removed too."""
        with contextlib.ExitStack() as stack:
            new = None
            with contextlib.suppress(*() if flags & O_EXCL else [FileExistsError]):
                new = stack.enter_context(self._opened(path, flags | O_EXCL))
            try:
                yield new or stack.enter_context(self._opened(path, flags))
            except OSError:
                if new:
                    with contextlib.suppress(OSError):
                        self.parts.calls.unlink(new[1].path)
                raise
