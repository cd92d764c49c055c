"""P and Q in GF(2^8), compiled. `lost` has a bit for each member; member i's bytes are at `blocks + i * stride`."""

from typing import Any, cast

import numpy as np
from llvmlite import ir
from numba import types

from rpc_server.stores.volume.layout import Shape, member_of, number_of
from rpc_server.wire.checksums import count_sound, make_checksums
from rpc_server.wire.native import LINE_BYTES, Address, c_memcpy, c_memset, compiled, get, inner, operation, put
from rpc_server.wire.protocol import BLOCK_BYTES, CHECKSUM_BYTES

_POLYNOMIAL = 0x11D
_ORDER = 255
_BYTE = ir.IntType(8)
_LINE = ir.VectorType(_BYTE, LINE_BYTES)
_ZEROS = ir.Constant(_LINE, None)
_word = types.int64
_P, _ONE = cast(tuple[int, int], np.arange(2))  # Numba would compile a function again for a plain literal.
_NONE_LOST, _ONE_BLOCK = cast(tuple[int, int], np.array([0, BLOCK_BYTES]))


def _powers_of_two() -> np.ndarray:
    powers = [1]
    while len(powers) < _ORDER:
        powers.append((powers[-1] << 1) ^ ((powers[-1] >> 7) * _POLYNOMIAL))
    return np.array(powers)


_POWERS = _powers_of_two()
_LOGARITHMS = np.concatenate(([0], np.argsort(_POWERS)))


def _doubled(builder: Any, line: Any) -> Any:
    carries = builder.sext(builder.icmp_signed("<", line, _ZEROS), _LINE)
    return builder.xor(builder.add(line, line), builder.and_(carries, _LINE([_POLYNOMIAL & 0xFF] * LINE_BYTES)))


def _times(builder: Any, line: Any, factor: Any) -> Any:
    product = _ZEROS
    for bit in range(8):
        is_set = builder.trunc(builder.lshr(factor, factor.type(bit)), ir.IntType(1))
        product = builder.xor(product, builder.select(is_set, line, _ZEROS))
        line = _doubled(builder, line)
    return product


@operation(types.void, _word, _word, _word)
def _mix_line(builder: Any, target: Any, factor: Any, source: Any) -> None:
    """Do `_mix` on one cache line. With a constant factor, the compiler drops the steps that it does not need."""
    target, source = (builder.inttoptr(address, _LINE.as_pointer()) for address in (target, source))
    old, added = (builder.load(pointer, typ=_LINE, align=1) for pointer in (target, source))
    builder.store(builder.xor(_times(builder, old, factor), added), target, align=1)


@inner
def _mix(target: Address, factor: int, source: Address, length: int) -> None:
    """Set target = factor * target + source. With the target as its own source, that is a product with `factor ^ 1`."""
    for at in range(0, length, LINE_BYTES):
        if factor == 1:
            _mix_line(target + at, 1, source + at)
        elif factor == 2:
            _mix_line(target + at, 2, source + at)
        else:
            _mix_line(target + at, factor, source + at)


@inner
def _sum(
    shape: Shape, stripe: int, lost: int, blocks: Address, stride: int, length: int, target: Address, parity: int
) -> None:
    """Compute P (0) or Q (1) of the data that is not lost, by Horner's rule. Add the stored one unless it is lost."""
    data_members = shape.members - shape.parities
    c_memset(target, 0, length)
    for role in range(data_members - 1, -1, -1):
        member = member_of(shape, stripe, role)
        if not (lost >> member) & 1:
            _mix(target, 1 + parity, blocks + member * stride, length)
        elif parity:
            _mix(target, (1 + parity) ^ 1, target, length)
    member = member_of(shape, stripe, data_members + parity)
    if not (lost >> member) & 1:
        _mix(target, _ONE, blocks + member * stride, length)


@inner
def solve(shape: Shape, stripe: int, lost: int, blocks: Address, stride: int, length: int) -> None:
    """Fill in the lost data. No more members are lost than there are parities."""
    data_members = shape.members - shape.parities
    x = y = -1
    for role in range(data_members):
        if (lost >> member_of(shape, stripe, role)) & 1:
            x, y = role, x
    if x < 0:
        return
    at_x = blocks + member_of(shape, stripe, x) * stride
    needs_q = int(y >= 0) | ((lost >> member_of(shape, stripe, data_members)) & 1)
    _sum(shape, stripe, lost, blocks, stride, length, at_x, needs_q)
    if y >= 0:  # The sums are Dx + Dy and 2^x Dx + 2^y Dy.
        at_y = blocks + member_of(shape, stripe, y) * stride
        _sum(shape, stripe, lost, blocks, stride, length, at_y, _P)
        _mix(at_x, _POWERS[-y % _ORDER], at_y, length)
        _mix(at_x, _POWERS[-_LOGARITHMS[_POWERS[x - y] ^ 1] % _ORDER] ^ 1, at_x, length)
        _mix(at_y, _ONE, at_x, length)
    elif needs_q:
        _mix(at_x, _POWERS[-x % _ORDER] ^ 1, at_x, length)


@inner
def shape_at(words: Address) -> Shape:
    return Shape(get(words), get(words + 8), get(words + 16), get(words + 24), get(words + 32))


# The rest work on a `Band` or a `Batch`: blocks and checksums by member and row. `masks` has each row's lost members.


@compiled
def find_lost(words: Address, first_row: int, rows: int, blocks: Address, checksums: Address, masks: Address) -> None:
    """Set the bit of each block that fails its check."""
    shape = shape_at(words)
    for role in range(shape.members):
        at = 0
        while at < rows:
            row = first_row + at
            member = member_of(shape, row // shape.chunk_blocks, role)
            place, count = member * rows + at, min(rows - at, shape.chunk_blocks - row % shape.chunk_blocks)
            stored, number, valid = checksums + place * CHECKSUM_BYTES, number_of(shape, row, role), 0
            if get(stored):  # Only to be quick with a missing member.
                valid = count_sound(blocks + place * BLOCK_BYTES, count, stored, shape.tag, number)
            at += valid
            if valid < count:
                put(masks + 8 * at, get(masks + 8 * at) | (1 << member))
                at += 1


@compiled
def fill_in(words: Address, first_row: int, rows: int, blocks: Address, checksums: Address, masks: Address) -> None:
    """Compute the lost blocks and their checksums."""
    shape = shape_at(words)
    data_members, stride = shape.members - shape.parities, rows * BLOCK_BYTES
    at = 0
    while at < rows:
        row, wanted, count = first_row + at, get(masks + 8 * at), 1
        while at + count < rows and (row + count) % shape.chunk_blocks and get(masks + 8 * (at + count)) == wanted:
            count += 1
        stripe, start, length = row // shape.chunk_blocks, blocks + at * BLOCK_BYTES, count * BLOCK_BYTES
        if wanted > 0:
            solve(shape, stripe, wanted, start, stride, length)
        for role in range(shape.members):
            member = member_of(shape, stripe, role)
            if (wanted >> member) & 1:
                target, sums = start + member * stride, checksums + (member * rows + at) * CHECKSUM_BYTES
                if role >= data_members:
                    _sum(shape, stripe, 1 << member, start, stride, length, target, role - data_members)
                make_checksums(target, count, sums, shape.tag, number_of(shape, row, role))
        at += count


@compiled
def place_bytes(
    words: Address, first_row: int, blocks: Address, rows: int, offset: int, source: Address, length: int
) -> None:
    """Copy bytes of one stripe to the members that hold them. Each member has `rows`, and `blocks` is `first_row`."""
    shape = shape_at(words)
    stripe, skipped_rows = divmod(first_row, shape.chunk_blocks)
    chunk_bytes, end = shape.chunk_blocks * BLOCK_BYTES, offset + length
    while offset < end:
        chunk, within = divmod(offset, chunk_bytes)
        member = member_of(shape, stripe, chunk % (shape.members - shape.parities))
        count = min(end - offset, chunk_bytes - within)
        c_memcpy(blocks + (member * rows - skipped_rows) * BLOCK_BYTES + within, source, count)
        offset, source = offset + count, source + count


@compiled
def encode_rows(words: Address, first_row: int, count: int, blocks: Address, checksums: Address, rows: int) -> None:
    """Make the parity and all the checksums of `count` rows of one stripe. Each member has `rows`."""
    shape = shape_at(words)
    stripe, data_members, stride = first_row // shape.chunk_blocks, shape.members - shape.parities, rows * BLOCK_BYTES
    for role in range(shape.members):
        member = member_of(shape, stripe, role)
        target, sums = blocks + member * stride, checksums + member * rows * CHECKSUM_BYTES
        if role >= data_members:
            _sum(shape, stripe, 1 << member, blocks, stride, count * BLOCK_BYTES, target, role - data_members)
        make_checksums(target, count, sums, shape.tag, number_of(shape, first_row, role))


@compiled
def encode_stripes(words: Address, table: Address, count: int, blocks: Address, checksums: Address) -> None:
    """Copy whole stripes to their members, and encode each copy while it is in the CPU's cache.

    The table has two words for each stripe: its number, and the address of its bytes.
    """
    shape = shape_at(words)
    chunk = shape.chunk_blocks
    stripe_bytes, rows = (shape.members - shape.parities) * chunk * BLOCK_BYTES, count * chunk
    for index in range(count):
        stripe, source, at = get(table + 16 * index), get(table + 16 * index + 8), index * chunk
        place_bytes(words, stripe * chunk, blocks + at * BLOCK_BYTES, rows, stripe * stripe_bytes, source, stripe_bytes)
        encode_rows(words, stripe * chunk, chunk, blocks + at * BLOCK_BYTES, checksums + at * CHECKSUM_BYTES, rows)


@inner
def is_at_odds(shape: Shape, row: int, blocks: Address, rows: int, scratch: Address) -> bool:
    """Tell whether a row's parity disagrees with its data. Each member has `rows`, and the scratch is a block."""
    bits = 0
    for parity in range(shape.parities):
        _sum(shape, row // shape.chunk_blocks, _NONE_LOST, blocks, rows * BLOCK_BYTES, _ONE_BLOCK, scratch, parity)
        for word in range(BLOCK_BYTES // 8):
            bits |= get(scratch + 8 * word)
    return bits != 0


@compiled
def find_contradictions(words: Address, first_row: int, rows: int, blocks: Address, scratch: Address) -> None:
    """Leave a word that is not 0 for each row whose parity disagrees with its data, after a block of scratch."""
    shape = shape_at(words)
    for at in range(rows):
        is_wrong = is_at_odds(shape, first_row + at, blocks + at * BLOCK_BYTES, rows, scratch)
        put(scratch + BLOCK_BYTES + 8 * at, int(is_wrong))
