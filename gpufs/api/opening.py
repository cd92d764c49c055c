"""Opening a `File` or an `Array`. One that fails part-way leaves no descriptor and no new file, and empties none."""

import contextlib
import functools
import logging
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from gpufs.api import restoring
from gpufs.api.array import Array
from gpufs.api.closing import Lifetime
from gpufs.api.file import File
from gpufs.api.paths import PathName, encode_within_limit
from gpufs.api.snapshots import Stored
from gpufs.device.codes import Service
from gpufs.device.layout import Shape
from gpufs.device.tables.row_frames import shape_for
from gpufs.host.calls import Opened
from gpufs.host.parts import Parts
from gpufs.units import parse_size
from rpc_server.formats.detect import check_arguments, new_layout, read_layout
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
    """One call of `Mount.open` or `Mount.array`."""

    mount: object
    parts: Parts
    lifetime: Lifetime  # The mount's.
    path: PathName
    mode: str
    pin: bool

    def file(self, flags: int) -> File:
        plain_mode = self._plain_mode(_MODES)
        if not hasattr(flags, "__index__"):
            raise TypeError(f"flags is a number such as gpufs.O_NOCACHE, not {flags!r}")
        if flags & ACCESS_MASK not in (0, _MODES[plain_mode] & ACCESS_MASK):
            advice = 'use a mode such as "r+"'
            raise ValueError(f"mode {self.mode!r} sets the access, and flags ask for another; {advice}")
        with self._opened(flags | _MODES[plain_mode]) as (file, opened):
            if plain_mode.startswith("w"):
                self._empty("open", opened)
            if self.pin:
                self.parts.pins.add(opened, 0, None)
            return file

    def array(self, cache: bool, reserve: int | str, **wanted: Any) -> Array:
        parts, name = self.parts, os.fsdecode(encode_within_limit(self.path))
        flags = _MODES[self._plain_mode(("r", "r+", "w+", "x+"))] | (0 if cache else O_NOCACHE)
        reserved_bytes = parse_size("reserve", reserve)
        if reserved_bytes < 0:
            raise ValueError(f"reserve is a number of bytes, and cannot be {reserve}")
        if reserved_bytes and not cache:
            raise ValueError("reserve keeps a part of the cache, which an array with cache=False does not use")
        new = new_layout(name, check_arguments(**wanted)) if flags & O_CREAT else None  # Before the file is emptied.
        with self._created(flags) if new else self._opened(flags) as (file, opened):
            owner = parts.reserves.add(opened, reserved_bytes)
            if new:
                self._empty("array", opened, new[0].end, new[1])
            size = parts.calls.serve("size", Service.SIZE, opened.fd, path=opened.path)
            find = functools.partial(read_layout, name, size_bytes=size, writes=file._writable, **wanted)
            header = parts.headers.read(opened, find)
            layout = header.layout
            if self.pin:
                parts.pins.add(opened, layout.offset, layout.end)
            page_bytes = parts.settings.page_bytes
            shape = shape_for(layout.row_bytes, layout.shape[0], page_bytes, file._writable) if cache else 0
            array = Array(parts, file, header, shape and shape | owner << Shape.OWNER_SHIFT, self.pin)
            parts.reserves.take_ways(owner)
            restoring.notice(Stored(parts, file, header), is_new=bool(new))
            return array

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
    def _opened(self, flags: int) -> Iterator[tuple[File, Opened]]:
        """Open the file, and close it again if the block raises."""
        parts = self.parts
        claim = parts.open_files.open(encode_within_limit(self.path), flags)
        file, opened = File(self.mount, parts, self.lifetime, claim, self.mode), claim.file.opened
        with contextlib.ExitStack() as undo:
            undo.push(file)
            parts.headers.follow_opens()
            yield file, opened
            undo.pop_all()
        _log.debug("opened %r", file)

    @contextlib.contextmanager
    def _created(self, flags: int) -> Iterator[tuple[File, Opened]]:
        """`_opened` with O_CREAT. If the block fails and the file was new, it is removed too."""
        with contextlib.ExitStack() as stack:
            new = None
            with contextlib.suppress(*() if flags & O_EXCL else [FileExistsError]):
                new = stack.enter_context(self._opened(flags | O_EXCL))
            try:
                yield new or stack.enter_context(self._opened(flags))
            except OSError:
                if new:
                    with contextlib.suppress(OSError):
                        self.parts.calls.unlink(new[1].path)
                raise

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
