"""Find the arrays in a file of any format, and lay out a new one.

No header is trusted. Whatever the bytes, the result is rows within the file or a ValueError that names the cause.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from rpc_server.formats import checks, fbin, npy, raw, safetensors, table, trailers
from rpc_server.formats.contents import Chunked, Contents, Elsewhere, Rows
from rpc_server.formats.layout import MAX_FILE_BYTES, Layout, Shape, checked_layout, split_subarray, to_dtype
from rpc_server.formats.source import KeptStart, Source
from rpc_server.formats.table import FORMATS, Format
from rpc_server.formats.wanted import Wanted, choose, reconcile, refuse_name
from rpc_server.wire.numbers import whole_number


def check_arguments(
    *, name: Any = None, dtype: Any = None, shape: Any = None, offset: Any = 0, format: Any = None
) -> Wanted:
    """Check the arguments of `Mount.array` that describe the rows."""
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name must be a string, not {name!r}; give a dtype or a shape by keyword")
    if not 0 <= whole_number("offset", offset) <= MAX_FILE_BYTES:
        raise ValueError(f"offset must be from 0 to {MAX_FILE_BYTES}, not {offset}")
    if shape is not None:
        shape = tuple(whole_number("each axis of shape", axis) for axis in (shape if np.iterable(shape) else [shape]))
        if any(axis < -1 for axis in shape[:1]) or any(axis < 0 for axis in shape[1:]):
            raise ValueError(f"shape needs whole axes, none negative but -1 for the first, not {shape}")
    if format is not None and not (isinstance(format, str) and format in ("raw", *FORMATS)):
        kind = ValueError if isinstance(format, str) else TypeError
        raise kind(f"format must be one of {', '.join(map(repr, ('raw', *FORMATS)))}, not {format!r}")
    if offset and format not in (None, "raw"):
        raise ValueError(f"offset is for raw rows; the header says where those of format={format!r} begin")
    return Wanted(name, None if dtype is None else to_dtype(dtype), shape, int(offset), format)


class Container:
    """The arrays of one file or folder, as it was when first asked. Its header is parsed once.

    What an unfinished append has added to a file is no part of it.
    """

    def __init__(self, source: Source) -> None:
        self._source = kept = KeptStart(source)
        with naming(source.path):
            if trailer := trailers.find(source.read, source.size_bytes):
                kept.cut_to(trailer.end_of_rows(kept.read))
        self._recognised: list[Format | str | None] = []  # Empty until it is known.
        self._contents: dict[tuple[str, np.dtype | None], Contents] = {}

    @property
    def source(self) -> Source:
        return self._source

    def rows(self, wanted: Wanted) -> Rows | Elsewhere:
        """Find an array. An index gives Elsewhere: ask that file, with the name it gives and no format."""
        source = self._source
        with naming(source.path):
            if not (format := self._format(wanted)):
                refuse_name(wanted.name)
                return self._checked(raw.rows_of(source, wanted.dtype, wanted.shape, wanted.offset), Wanted(), None)
            if not format.has_names:
                refuse_name(wanted.name)
            contents = self._read(format, wanted.dtype)
            name = choose(contents, wanted.name)
            if isinstance(found := contents[name](), Elsewhere):
                return found
            return self._checked(found, dataclasses.replace(wanted, name=name), format)

    def arrays(self, format: str | None = None) -> dict[str | None, tuple[np.dtype, Shape]]:
        """Return the dtype and shape of each array that can be read. A file that is one array has it under None."""
        wanted, arrays = check_arguments(format=format), {}
        with naming(self._source.path):
            if not (known := self._format(wanted)):
                raise ValueError("raw rows have no dtype or shape of their own")
            contents = self._read(known, None)
        shards: dict[str, dict[str | None, tuple[np.dtype, Shape]]] = {}
        for name in contents:
            try:
                found = self.rows(Wanted(name, format=format))
            except ValueError:
                if name is None:
                    raise
                continue
            if not isinstance(found, Elsewhere):
                arrays[name] = found.dtype, found.shape
                continue
            if found.path not in shards:
                shards[found.path] = Container(self._source.open(found.path))._arrays_of_shard()
            if found.name in shards[found.path]:
                arrays[name] = shards[found.path][found.name]
        return arrays

    def format_of(self, wanted: Wanted) -> str:
        """Return the name of the format that `rows` reads the file in, or "raw"."""
        with naming(self._source.path):
            return known.name if (known := self._format(wanted)) else "raw"

    def check_writable(self, wanted: Wanted) -> None:
        """Raise if a write to rows that lie in place would spoil the file for its own library."""
        with naming(self._source.path):
            if (format := self._format(wanted)) and format.has_checksums:
                raise ValueError(
                    f'a write would break the checksums of this {format.name} file; open it with mode "r", and '
                    "copy the array to a .npy file to change it"
                )

    def _arrays_of_shard(self) -> dict[str | None, tuple[np.dtype, Shape]]:
        if self.format_of(Wanted()) == "index":
            raise ValueError(f"{self._source.path!r}: an index names it as a shard, and it is an index too")
        return self.arrays()

    def _format(self, wanted: Wanted) -> Format | None:
        if not self._source.is_folder and table.is_plainly_raw(self._source.path, wanted):
            return None
        if wanted.format:
            return table.by_name(self._source, wanted.format)
        if not self._recognised:
            self._recognised.append(table.recognise(self._source))
        return table.settle(self._source, self._recognised[0], wanted)

    def _read(self, format: Format, dtype: np.dtype | None) -> Contents:
        item = split_subarray(dtype)[0] if dtype is not None and format.could_be_chance else None
        if (key := (format.name, item)) not in self._contents:
            self._contents[key] = format.read(self._source) if item is None else format.read(self._source, item)
        return self._contents[key]

    def _checked(self, found: Rows, wanted: Wanted, format: Format | None) -> Rows:
        checks.check(found, self._source.size_bytes)
        kind, may_reshape = (format.name, format.has_names) if format else ("raw", False)
        if isinstance(found, Chunked):
            return checks.guarded(found, reconcile(found, wanted, kind, may_reshape), self._source.path, kind)
        if isinstance(found, Layout):
            return dataclasses.replace(reconcile(found, wanted, kind, may_reshape), name=wanted.name)
        return reconcile(found, wanted, kind, may_reshape)


def new_layout(path: str, wanted: Wanted) -> tuple[Layout, bytes]:
    """Return the layout of a file yet to be made, and the header to write at its start."""
    with naming(path):
        format = FORMATS.get(wanted.format) if wanted.format else table.by_suffix(path)
        if not wanted.offset and table.is_plainly_raw(path, wanted):
            format = None
        if format and not format.new_header:
            raise _cannot_make(format)
        refuse_name(wanted.name)
        if wanted.dtype is None or not wanted.shape or wanted.shape[0] == -1:
            raise ValueError("a new array needs dtype and shape, with at least one axis and the number of rows")
        if format and wanted.offset:
            raise ValueError(f"offset is for raw files; the rows of a new {format.name} file follow its header")
        layout = checked_layout(wanted.dtype, wanted.shape, wanted.offset)
        header = format.new_header(layout, fbin.suffix_of(path)) if format and format.new_header else b""
        return checked_layout(wanted.dtype, wanted.shape, wanted.offset + len(header)), header


def header_of_copy(path: str, layout: Layout, is_raw: bool) -> tuple[bytes, int]:
    """Return the header for a copy of an array, and the offset of its rows.

    The suffix picks the format. With no known one, the arguments that opened the array will open the copy.
    """
    with naming(path):
        suffix, format = fbin.suffix_of(path), table.by_suffix(path)
        if is_raw and (not format or table.is_plainly_raw(path, Wanted(dtype=layout.dtype, shape=layout.shape))):
            return b"", layout.offset
        if format and format.new_header:
            header = format.new_header(layout, suffix)
        elif format and format.name != "safetensors":
            raise _cannot_make(format)
        elif format or layout.name is not None:
            header = safetensors.header_of_one(layout, "array" if layout.name is None else layout.name)
        else:
            header = npy.new_header(layout, suffix)
        return header, len(header)


def _cannot_make(format: Format) -> ValueError:
    return ValueError(f"gpufs cannot make a file of the format {format.name}; use its library, or make a .npy file")


@contextlib.contextmanager
def naming(path: str) -> Iterator[None]:
    """Put the path at the start of any ValueError's message."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path!r}: {error}") from None
