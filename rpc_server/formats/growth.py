"""Files whose rows may grow in number while they stay where they are: .npy, the .fbin family and raw rows."""

import contextlib
import dataclasses
import zlib
from typing import NamedTuple

from rpc_server.formats import fbin, npy
from rpc_server.formats.detect import Container
from rpc_server.formats.layout import Layout, checked_layout
from rpc_server.formats.source import OneFile, Source, take
from rpc_server.formats.trailers import Trailer
from rpc_server.formats.wanted import Wanted

_WITH_COUNTS = {"npy": npy, "fbin": fbin}
FORMATS = (*_WITH_COUNTS, "raw")

_SECTOR_BYTES = 512  # A power cut leaves a write within one whole or undone.


class Plan(NamedTuple):
    """What an append writes besides the rows."""

    layout: Layout  # Afterwards.
    trailer: Trailer
    new_count: bytes  # For the header, at the trailer's `count_offset`.


def with_rows(layout: Layout, rows: int) -> Layout:
    return dataclasses.replace(layout, shape=(rows, *layout.shape[1:]))


def with_count(wanted: Wanted, rows: int) -> Wanted:
    """Return the arguments with this number of rows, or -1, in place of the one that they give, if any."""
    return dataclasses.replace(wanted, shape=(rows, *wanted.shape[1:])) if wanted.shape else wanted


def for_later(wanted: Wanted, format: str) -> Wanted:
    """Return the arguments that find an open array of this format again, once its file may have grown."""
    if format not in FORMATS:
        return wanted
    return dataclasses.replace(wanted if format == "raw" else with_count(wanted, -1), format=format)


def differ_only_in_rows(one: Layout, other: Layout) -> bool:
    return one == other or (bool(one.shape and other.shape) and with_rows(one, other.rows) == other)


def has_grown(source: Source, wanted: Wanted, layout: Layout) -> bool:
    """Tell whether a file's header has these rows, and perhaps more after them. The source may have an older size."""
    for name, module in _WITH_COUNTS.items():
        with contextlib.suppress(ValueError):
            grown = with_rows(layout, module.count_rows(source.read, layout.offset))
            if layout.shape and grown.rows >= layout.rows and _would_hold(source, for_later(wanted, name), grown):
                return True
    return _would_hold(source, wanted, layout)


def _would_hold(source: Source, wanted: Wanted, layout: Layout) -> bool:
    """Tell whether the file would give this layout if it ended where the rows do."""
    with contextlib.suppress(ValueError):
        return Container(OneFile(source.path, source.read, layout.end)).rows(wanted) == layout
    return False


def plan(source: Source, wanted: Wanted, old: Layout, added: int) -> Plan:
    """Plan to add so many rows to a file, whose arguments are `for_later`. Raise ValueError if it cannot take them."""
    if spare := source.size_bytes - old.end:
        advice = "; if those are rows too, open it with -1 for the number of rows" * (wanted.format == "raw")
        raise ValueError(f"{spare} bytes follow the array in its file, and new rows would overwrite them{advice}")
    new = checked_layout(old.dtype, (old.rows + added, *old.shape[1:]), old.offset)
    if not (module := _WITH_COUNTS.get(wanted.format or "")):
        return Plan(new, Trailer(old.end, new.end, 0, 0, 0), b"")
    before = take(source.read, 0, old.offset)
    after = module.with_count(before, new.rows)
    if not _would_hold(OneFile(source.path, lambda offset, count: after[offset : offset + count], 0), wanted, new):
        raise ValueError("its header would not describe the new rows; copy it with a.snapshot(path), and grow the copy")
    changed = [offset for offset, (one, other) in enumerate(zip(before, after, strict=True)) if one != other]
    if changed[0] // _SECTOR_BYTES != changed[-1] // _SECTOR_BYTES:
        raise ValueError("its header's shape lies in two sectors, which a power cut could part; keep the rows raw")
    count = after[changed[0] : changed[-1] + 1]
    return Plan(new, Trailer(old.end, new.end, changed[0], len(count), zlib.crc32(count)), count)
