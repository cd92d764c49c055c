"""The compiled `pread`. It serves intact blocks at home and rebuilds those of missing members; the rest is for Python.

It takes no lock. What it knows of a volume is in a `Window`, a seqlock that Python writes under the volume's lock:

    VERSION even (valid) -> odd (invalid) -> the next even number

A read is valid if the version was even and is the same afterwards, and so is the pulse of each watched member. A writer
in this process changes the version, and one in any other every pulse, before it touches a row's home. From then until
the journal is emptied the row's stripe is marked, and is not read here. Nothing waits, and nothing is tried twice.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from rpc_server.stores.volume import layout
from rpc_server.stores.volume.layout import Shape
from rpc_server.stores.volume.parity import shape_at, solve
from rpc_server.wire import libc, native
from rpc_server.wire.checksums import count_sound, make_checksums
from rpc_server.wire.native import Address, get, inner, load
from rpc_server.wire.protocol import BLOCK_BYTES, CHECKSUM_BYTES, Header, Layout, field

_MARK_WORDS = 1 << 15
_SCRATCH_BLOCKS = 2 * layout.MAX_MEMBERS


class Handle(Layout):
    """The words whose address is a volume's fd. The last two are callbacks that return a count or a negative errno."""

    WINDOW = field()
    SLOW_READ = field()
    WRITE = field()


class _Word(Layout):
    VERSION = field()
    HEADER = field()
    SIZE = field()
    HOME_BYTES = field()  # Of the stripes that have a home.
    MISSING = field()  # A mask of members.
    WATCHED = field()  # The members whose pulses a read compares.
    SHAPE = field(8 * len(Shape._fields))
    FDS = field(8 * layout.MAX_MEMBERS)
    PULSES = field(8 * layout.MAX_MEMBERS)
    MARKS = field(8 * _MARK_WORDS)  # By the stripe's number, modulo their count.
    END = field(0)


class _Scratch(Layout):
    """Offsets in the working memory of a read. It is on the reader's stack, where the client cannot write."""

    BLOCKS = field(_SCRATCH_BLOCKS * BLOCK_BYTES)
    EDGE = field(BLOCK_BYTES)  # A block of which only a part is wanted.
    CHECKSUMS = field(_SCRATCH_BLOCKS * CHECKSUM_BYTES)
    DIRECT_CHECKSUMS = field(layout.GROUP_ROWS * CHECKSUM_BYTES)  # Of a chunk that goes straight to the caller.
    END = field(0)


@native.operation(types.int64)
def _scratch(builder: Any) -> Any:
    space = cgutils.alloca_once(builder, ir.IntType(8), size=int(_Scratch.END))
    space.align = native.LINE_BYTES
    return builder.ptrtoint(space, ir.IntType(64))


@inner
def _fetch(window: Address, shape: Shape, row: int, role: int, count: int, target: Address, checksums: Address) -> bool:
    """Read blocks of one chunk, and return whether all pass their checks."""
    fd = load(window + _Word.FDS + 8 * layout.member_of(shape, row // shape.chunk_blocks, role))
    block_offset, checksum_offset = layout.home_of(shape, row)
    return bool(
        libc.pread(fd, checksums, count * CHECKSUM_BYTES, checksum_offset) == count * CHECKSUM_BYTES
        and libc.pread(fd, target, count * BLOCK_BYTES, block_offset) == count * BLOCK_BYTES
        and count_sound(target, count, checksums, shape.tag, layout.number_of(shape, row, role)) == count
    )


@inner
def _rebuild(window: Address, shape: Shape, missing: int, row: int, count: int, scratch: Address) -> bool:
    """Put all the data of these rows in the scratch, by member, with the checksums of what was read."""
    stripe, needed = row // shape.chunk_blocks, shape.members - shape.parities
    for role in range(shape.members):
        member = layout.member_of(shape, stripe, role)
        if needed and not (missing >> member) & 1:
            needed -= 1
            blocks, checksums = scratch + member * count * BLOCK_BYTES, scratch + _Scratch.CHECKSUMS
            if not _fetch(window, shape, row, role, count, blocks, checksums + member * count * CHECKSUM_BYTES):
                return False
    solve(shape, stripe, missing, scratch, count * BLOCK_BYTES, count * BLOCK_BYTES)
    return True


@inner
def _read_strip(
    window: Address, row: int, rows: int, first: int, end: int, target: Address, checksums: Address, scratch: Address
) -> int:
    """Read those of the blocks from `first` to `end` that lie in these rows of one stripe. Return as `_read_blocks`."""
    shape, missing = shape_at(window + _Word.SHAPE), load(window + _Word.MISSING)
    stripe, data_members = row // shape.chunk_blocks, shape.members - shape.parities
    low, high, rebuilt = rows, 0, 0
    for role in range(data_members):
        number = layout.number_of(shape, row, role)
        top, bottom = max(first - number, 0), min(end - number, rows)
        if top < bottom and (missing >> layout.member_of(shape, stripe, role)) & 1:
            low, high, rebuilt = min(low, top), max(high, bottom), rebuilt + bottom - top
    if rebuilt and (
        rows * shape.members > _SCRATCH_BLOCKS or not _rebuild(window, shape, missing, row + low, high - low, scratch)
    ):
        return -1
    for role in range(data_members):
        number, member = layout.number_of(shape, row, role), layout.member_of(shape, stripe, role)
        top, bottom = max(first - number, 0), min(end - number, rows)
        if top >= bottom:
            continue
        place, count, sums = number + top - first, bottom - top, scratch + _Scratch.DIRECT_CHECKSUMS
        if low <= top and bottom <= high:
            held = member * (high - low) + top - low
            sums = scratch + _Scratch.CHECKSUMS + held * CHECKSUM_BYTES
            native.c_memcpy(target + place * BLOCK_BYTES, scratch + held * BLOCK_BYTES, count * BLOCK_BYTES)
            if checksums and (missing >> member) & 1:
                make_checksums(scratch + held * BLOCK_BYTES, count, sums, shape.tag, number + top)
        elif not _fetch(window, shape, row + top, role, count, target + place * BLOCK_BYTES, sums):
            return -1
        if checksums:
            native.c_memcpy(checksums + place * CHECKSUM_BYTES, sums, count * CHECKSUM_BYTES)
    return rebuilt


@inner
def _read_blocks(window: Address, first: int, end: int, target: Address, checksums: Address, scratch: Address) -> int:
    """Read the volume's blocks from `first` to `end`. Return how many were rebuilt, or -1 to leave it to Python."""
    shape = shape_at(window + _Word.SHAPE)
    chunk, rebuilt = shape.chunk_blocks, 0
    stripe_blocks = (shape.members - shape.parities) * chunk
    step = min(chunk, _SCRATCH_BLOCKS // shape.members) if load(window + _Word.MISSING) else chunk
    for stripe in range(first // stripe_blocks, (end - 1) // stripe_blocks + 1):
        if load(window + _Word.MARKS + 8 * (stripe % _MARK_WORDS)):
            return -1
        for top in range(0, chunk, step):
            row, rows = stripe * chunk + top, min(step, chunk - top)
            count = _read_strip(window, row, rows, first, end, target, checksums, scratch)
            if count < 0:
                return -1
            rebuilt += count
    return rebuilt


@inner
def _is_unchanged(window: Address, version: int) -> bool:
    native.fence()
    watched, word = load(window + _Word.WATCHED), native.stack_word()
    for member in range(layout.MAX_MEMBERS):
        if (watched >> member) & 1:
            count = libc.pread(load(window + _Word.FDS + 8 * member), word, 8, layout.PULSE_OFFSET)
            if count != 8 or get(word) != load(window + _Word.PULSES + 8 * member):
                return False
    return bool(load(window + _Word.VERSION) == version)


@inner
def _read(window: Address, target: Address, length: int, offset: int, checksums: Address) -> int:
    """Read any range of bytes. Return the count, or -1 to leave it to Python."""
    version = load(window + _Word.VERSION)
    if version & 1 or offset < 0:
        return -1
    length = max(0, min(length, load(window + _Word.SIZE) - offset))
    if length and offset + length > load(window + _Word.HOME_BYTES):
        return -1
    scratch, done, rebuilt = _scratch(), 0, 0
    while done < length:
        block, skipped = divmod(offset + done, BLOCK_BYTES)
        whole = 0 if skipped else (length - done) // BLOCK_BYTES
        into = target + done if whole else scratch + _Scratch.EDGE
        sums = checksums + done // BLOCK_BYTES * CHECKSUM_BYTES if checksums else 0
        count = _read_blocks(window, block, block + max(whole, 1), into, sums, scratch)
        if count < 0:
            return -1
        moved = whole * BLOCK_BYTES if whole else min(length - done, BLOCK_BYTES - skipped)
        if not whole:
            native.c_memcpy(target + done, into + skipped, moved)
        done, rebuilt = done + moved, rebuilt + count
    if not _is_unchanged(window, version):
        return -1
    if rebuilt:
        native.add_atomically(get(window + _Word.HEADER) + Header.BLOCKS_REBUILT, rebuilt)
    return length


@inner
def _as_libc(result: int) -> int:
    if result < 0:
        native.set_errno(-result)
    return max(result, -1)


@native.transfer_function
def pread(fd: Address, target: Address, length: int, offset: int, checksums: Address) -> int:
    """Read by any fd. Workers give a client no bytes by a write-only one, but look for the volume's end with it."""
    count = _read(get(fd + Handle.WINDOW), target, length, offset, checksums)
    if count >= 0:
        return count
    return _as_libc(native.call_transfer(get(fd + Handle.SLOW_READ), fd, target, length, offset, checksums))


@native.transfer_function
def pwrite(fd: Address, source: Address, length: int, offset: int, checksums: Address) -> int:
    """Pass a write to Python. errno is set here, since the return from Python could change it."""
    return _as_libc(native.call_transfer(get(fd + Handle.WRITE), fd, source, length, offset, checksums))


@native.brief
def add_to_counter(address: Address, amount: int) -> None:
    native.add_atomically(address, amount)


class Window:
    """What compiled reads know of a volume. Descriptors that it has published must stay taken while it lasts."""

    def __init__(self, header: Address) -> None:
        self._words = np.zeros(_Word.END // 8, np.int64)
        self._words[_Word.HEADER // 8] = header
        self.address: Address = self._words.ctypes.data
        self._version = 0
        self.invalidate()

    def invalidate(self) -> None:
        self._version |= 1
        native.store_in_order(self.address + _Word.VERSION, self._version)

    def publish(self, shape: Shape, home_rows: int, fds: Mapping[int, int], pulses: Mapping[int, bytes]) -> None:
        """Let compiled reads use this state, and void those under way. The shape must be the same each time."""
        self.invalidate()
        words = self._words
        words[_Word.SHAPE // 8 : _Word.FDS // 8] = shape
        words[_Word.HOME_BYTES // 8] = home_rows * shape.row_bytes
        words[_Word.MISSING // 8] = layout.mask_of(member for member in range(shape.members) if member not in fds)
        words[_Word.WATCHED // 8] = layout.mask_of(pulses)
        for member in range(shape.members):
            words[_Word.FDS // 8 + member] = fds.get(member, -1)
        for member, pulse in pulses.items():
            words[_Word.PULSES // 8 + member] = int.from_bytes(pulse[:8], "little", signed=True)
        self._version += 1
        native.store_in_order(self.address + _Word.VERSION, self._version)

    def unmark_all(self) -> None:
        self.invalidate()
        self._words[_Word.MARKS // 8 :] = 0

    def mark(self, stripes: Iterable[int], size: int) -> None:
        """Leave these stripes, which are in the journal, to Python, and set the volume's size."""
        for stripe in stripes:
            self._words[_Word.MARKS // 8 + stripe % _MARK_WORDS] = 1
        native.store_in_order(self.address + _Word.SIZE, size)
