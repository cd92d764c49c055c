"""The primitives that `gpufs.device.warp.primitives` declares and documents, under the same names, on plain ints.

Memory is sequentially consistent here, so the ordered variants are the relaxed ones. An atomic makes no call between
its load and its store, so Python cannot run another thread's `Simulator.write` between them.
"""

import functools
import math
import sys
from typing import Any

import numpy as np

from gpufs.cuda.dlpack import scalar_type
from gpufs.device.layout import Fs
from gpufs.device.warp.primitives import FOLD_BITS, LANES, ROW_BYTES, SHORT_BURST, VECTOR_BYTES, WORD_BYTES
from gpufs.device.warp.sums import Kind
from gpufs.sim.crc import crc_for
from gpufs.sim.memory import BYTES, POISON_BYTE, WORDS, Space, check_alignment, check_words, find
from gpufs.sim.warps import ALL_LANES, Collective, Warp, call_path, current_lane, meet, sleep, yield_point

POISON_WORD = int.from_bytes(bytes([POISON_BYTE]) * WORD_BYTES, signed=True)
_ROW_WORDS = ROW_BYTES // WORD_BYTES
_HALF = 1 << 63
_MASK = (1 << 64) - 1


def lanes_voting(votes: dict[int, object]) -> int:
    return sum([1 << lane for lane, vote in votes.items() if vote])


def _all_agree(values: dict[int, object]) -> int:
    return int(len(values) == LANES and len(set(values.values())) == 1)


@functools.lru_cache(maxsize=1 << 16)  # Far more than can be under way at once.
def _collective(name: str, team: int) -> Collective:
    return Collective(name, lanes_voting if name == "ballot" else dict, team, one_line=True)


@functools.cache
def arrival(name: str, site: object) -> Collective:
    """Return the collective of whichever lanes reach one place in a kernel together."""
    return Collective(name, lanes_voting, mask=0)


_AGREE = Collective("a warp call", _all_agree, one_stack=True)


def lane_id() -> int:
    return current_lane().index


def grid_threads() -> int:
    grid = current_lane().warp.grid
    return math.prod(map(int, (*grid.shape, *grid.block_shape)))


def warp_id() -> int:
    return current_lane().warp.number


def arrived() -> int:
    """Return the lanes that came by the same chain of calls. A GPU inlines calls, so it keeps the others apart too."""
    return meet(arrival("a lane call", call_path(sys._getframe())), True)


def sync(fs: Fs) -> None:
    meet(_collective("sync", fs.team), None)


def ballot(fs: Fs, vote: int) -> int:
    return meet(_collective("ballot", fs.team), vote)


def shuffle(fs: Fs, value: int, lane: int) -> int:
    return meet(_collective("shuffle", fs.team), value).get(lane % LANES, POISON_WORD)


def match(fs: Fs, value: int) -> int:
    return sum([1 << lane for lane, other in meet(_collective("match", fs.team), value).items() if other == value])


def agree(fs: Fs, a: int, b: int, c: int, d: int) -> int:
    return meet(_AGREE, (a, b, c, d))


def multiply_high(a: int, b: int) -> int:
    return (a * b) >> 64


def remainder(a: int, b: int) -> int:
    return (a & 0xFFFFFFFF) % (b & 0xFFFFFFFF)


def count_bits(lanes: int) -> int:
    return (lanes & ALL_LANES).bit_count()


@functools.lru_cache(maxsize=1024)
def first_bit(lanes: int) -> int:
    return (lanes & -lanes & ALL_LANES).bit_length() - 1


def _check_word(warp: Warp, word: int, space: Space, storing: bool, checked: set[int]) -> None:
    if check_words(warp.regions(), word, WORD_BYTES, space, storing).writable:
        checked.add(word)


def load(word: int) -> int:
    warp = yield_point()
    if word not in warp.grid.device_words:
        _check_word(warp, word, Space.DEVICE, False, warp.grid.device_words)
    warp.polled = True
    return WORDS[word >> 3]


def load_pair_acquire(vector: int) -> int:
    check_alignment(vector, VECTOR_BYTES)
    first = load(vector)
    return (WORDS[(vector >> 3) + 1] << FOLD_BITS) | (first & ((1 << FOLD_BITS) - 1))


def match_pair(vector: int, value: int) -> int:
    check_alignment(vector, VECTOR_BYTES)
    return (load(vector) == value) | ((load(vector + WORD_BYTES) == value) << 1)


def prefetch(word: int) -> None:
    """Do nothing, since there is no cache to fill."""


def _before_store(word: int) -> Warp:
    warp = yield_point()
    if word not in warp.grid.device_words:
        _check_word(warp, word, Space.DEVICE, True, warp.grid.device_words)
    return warp


def store(word: int, value: int) -> None:
    _before_store(word).advanced = True
    WORDS[word >> 3] = value


def fence() -> None:
    yield_point()


def _atomic(operation: str, word: int, operand: int, replacement: int = 0) -> int:
    """Change a word and return its old value. Note for the deadlock check whether it stayed as it was."""
    warp = _before_store(word)
    old = WORDS[word >> 3]
    match operation:
        case "add":
            new = ((old + operand + _HALF) & _MASK) - _HALF
        case "cas":
            new = replacement if old == operand else old
        case "and":
            new = old & operand
        case "or":
            new = old | operand
        case "xor":
            new = old ^ operand
        case "max":
            new = operand if operand > old else old
    if new == old:
        warp.polled = True
    else:
        WORDS[word >> 3] = new
        warp.advanced = True
    return old


def _before_host_access(word: int) -> Warp:
    warp = yield_point()
    if word not in warp.grid.host_words:
        _check_word(warp, word, Space.HOST, False, warp.grid.host_words)
    warp.advanced = True  # A wait for the host is no deadlock: the host may yet answer.
    return warp


def load_host(word: int) -> int:
    _before_host_access(word)
    return WORDS[word >> 3]


def store_host(word: int, value: int) -> None:
    _before_host_access(word)
    WORDS[word >> 3] = value


def store_host_pair(vector: int, first: int, second: int) -> None:
    check_alignment(vector, VECTOR_BYTES)
    check_words(_before_host_access(vector).regions(), vector, VECTOR_BYTES, Space.HOST, True)
    WORDS[vector >> 3] = first
    WORDS[(vector >> 3) + 1] = second


load_acquire = load_constant = load
atomic_add = atomic_add_acquire = functools.partial(_atomic, "add")
atomic_cas = atomic_cas_acquire = functools.partial(_atomic, "cas")
atomic_and = functools.partial(_atomic, "and")
atomic_or = atomic_or_acquire = functools.partial(_atomic, "or")
atomic_xor = functools.partial(_atomic, "xor")
atomic_max = functools.partial(_atomic, "max")
load_host_acquire = load_host
store_host_release = store_host
fence_host = fence


def _source(warp: Warp, address: int, size_bytes: int) -> int:
    """Check a load, and return where this lane's bytes really are."""
    region = warp.last_source
    if not region.start <= address <= region.end - size_bytes:
        region = warp.last_source = find(warp.regions(), address, size_bytes, False)
    return address + current_lane().index * region.lane_stride if region.lane_stride else address


def _target(warp: Warp, address: int, size_bytes: int) -> int:
    """Check a store, and return where this lane's bytes really go."""
    region = warp.last_target
    if not region.start <= address <= region.end - size_bytes:
        region = warp.last_target = find(warp.regions(), address, size_bytes, True)
    warp.copied = warp.advanced = True
    return address + current_lane().index * region.lane_stride if region.lane_stride else address


def load_byte(address: int) -> int:
    return BYTES[_source(yield_point(), address, 1)]


def load_int32(address: int) -> int:
    check_alignment(address, 4)
    start = _source(yield_point(), address, 4)
    return int.from_bytes(BYTES[start : start + 4], sys.byteorder, signed=True)


def store_byte(address: int, value: int) -> None:
    BYTES[_target(yield_point(), address, 1)] = value & 0xFF


def copy_vectors(target: int, twin: int, source: int, count: int, burst: int) -> None:
    if twin:
        copy_vectors(twin, 0, source, count, burst)
    if count == 0:
        return
    if count < 0:
        raise ValueError(f"copy_vectors takes no negative count, such as {count}: a GPU would copy by its low bits")
    if (target | source) % VECTOR_BYTES:
        check_alignment(target, VECTOR_BYTES)
        check_alignment(source, VECTOR_BYTES)
    warp = yield_point()
    size_bytes = (count - 1) * ROW_BYTES + VECTOR_BYTES
    to, start, words = _target(warp, target, size_bytes) >> 3, _source(warp, source, size_bytes) >> 3, size_bytes >> 3
    WORDS[to : to + words : _ROW_WORDS] = WORDS[start : start + words : _ROW_WORDS]
    WORDS[to + 1 : to + words : _ROW_WORDS] = WORDS[start + 1 : start + words : _ROW_WORDS]


def copy_shifted_vector(target: int, source: int) -> None:
    check_alignment(target, VECTOR_BYTES)
    warp = yield_point()
    # A GPU cannot fault on a vector that holds a valid byte, but an aligned source has none in its second.
    start = _source(warp, source, VECTOR_BYTES if source % VECTOR_BYTES else VECTOR_BYTES + 1)
    to = _target(warp, target, VECTOR_BYTES)
    BYTES[to : to + VECTOR_BYTES] = BYTES[start : start + VECTOR_BYTES]


def copy_clipped(target: int, source: int, size_bytes: int, start: int, stride: int, is_still: int) -> None:
    check_alignment(source + start, VECTOR_BYTES)
    warp = yield_point()
    for offset in range(start, min(size_bytes, start + SHORT_BURST * stride), stride):
        first = max(offset, 0)
        length = min(offset + VECTOR_BYTES, size_bytes) - first
        to, at = _target(warp, target + first, length), _source(warp, source + first, length)
        BYTES[to : to + length] = BYTES[at : at + length]


def copy_ranges(target: int, source: int, size_bytes: int, is_still: int) -> None:
    if size_bytes:
        for number in (target, source, size_bytes):
            check_alignment(number, VECTOR_BYTES)
        warp = yield_point()
        to, at = _target(warp, target, size_bytes), _source(warp, source, size_bytes)
        BYTES[to : to + size_bytes] = BYTES[at : at + size_bytes]


def copy_alike(target: int, twin: int, source: int, lanes: int, size_bytes: int, is_still: int, at_hand: int) -> None:
    for address in (target, twin):
        if address and lanes >> lane_id() & 1:
            copy_ranges(address, source, size_bytes, is_still)


@functools.cache
def _dtype_of(kind: int) -> np.dtype:
    return np.dtype(scalar_type(Kind(kind).name.lower()))


def _own_numbers(kind: int, row: int, sums: int, row_bytes: int, changes_row: bool) -> tuple[Any, Any]:
    """This lane's elements of a row and of its sums."""
    warp, dtype = yield_point(), _dtype_of(kind)
    wide = np.dtype(np.float32) if dtype.itemsize == 2 else dtype
    check_alignment(row, dtype.itemsize)
    check_alignment(sums, wide.itemsize)
    sums_bytes = row_bytes // dtype.itemsize * wide.itemsize
    row, sums = (_target if changes_row else _source)(warp, row, row_bytes), _target(warp, sums, sums_bytes)
    views = np.frombuffer(BYTES[row : row + row_bytes], dtype), np.frombuffer(BYTES[sums : sums + sums_bytes], wide)
    return views[0][lane_id() :: LANES], views[1][lane_id() :: LANES]


def accumulate(kind: int, sums: int, row: int, row_bytes: int) -> None:
    elements, totals = _own_numbers(kind, row, sums, row_bytes, False)
    with np.errstate(all="ignore"):
        totals += elements.astype(totals.dtype)


def add_sums(kind: int, row: int, sums: int, row_bytes: int) -> None:
    elements, totals = _own_numbers(kind, row, sums, row_bytes, True)
    with np.errstate(all="ignore"):
        elements[...] = elements.astype(totals.dtype) + totals


def _units(warp: Warp, address: int, step: int, count: int, dtype: np.dtype, storing: bool) -> np.ndarray:
    check_alignment(address | (step if count > 1 else 0), dtype.itemsize)
    before, size_bytes = max(0, -step) * (count - 1), abs(step) * (count - 1) + dtype.itemsize
    start = (_target if storing else _source)(warp, address - before, size_bytes)
    return np.ndarray(count, dtype, BYTES[start : start + size_bytes], before, step)


def copy_units(target: int, target_step: int, source: int, source_step: int, count: int, size: int) -> None:
    if count > 0:
        warp, dtype = yield_point(), np.dtype(f"V{size}")
        units = _units(warp, source, source_step, count, dtype, False)
        _units(warp, target, target_step, count, dtype, True)[:] = units


def convert_units(
    target: int, target_step: int, source: int, source_step: int, count: int, target_kind: int, source_kind: int
) -> None:
    if count > 0:
        warp, dtype = yield_point(), _dtype_of(target_kind)
        with np.errstate(all="ignore"):
            values = _units(warp, source, source_step, count, _dtype_of(source_kind), False).astype(np.float32)
            _units(warp, target, target_step, count, dtype, True)[:] = values.astype(dtype)


def crc_share(guard: int, seed: int, address: int, size_bytes: int, place: int) -> int:
    if not 0 < size_bytes <= 1 << 30:
        raise ValueError(f"crc_share takes 1 to 2**30 bytes, not {size_bytes}")
    crc, warp, skipped = crc_for(guard), yield_point(), address % VECTOR_BYTES
    warp.advanced = True
    start = _source(warp, address, size_bytes)
    data, offsets = BYTES[start : start + size_bytes], range(place * VECTOR_BYTES - skipped, size_bytes, ROW_BYTES)
    vectors = [
        int.from_bytes(data[at : at + VECTOR_BYTES] if at >= 0 else bytes(-at) + data[: at + VECTOR_BYTES], "little")
        for at in offsets
    ]
    inversion = 0 if place else crc.inversion
    register = crc.fold(0 if place else crc.move(crc.to_register(seed) ^ inversion, -skipped), vectors)
    return crc.from_register(crc.move(register, size_bytes - offsets.start - len(offsets) * ROW_BYTES) ^ inversion)


def crc_shift(guard: int, crc: int, size_bytes: int) -> int:
    arithmetic = crc_for(guard)
    return arithmetic.from_register(arithmetic.move(arithmetic.to_register(crc), size_bytes))


def sum_parities(vector: int, blocks: int, block_bytes: int) -> None:
    check_alignment(vector | block_bytes, VECTOR_BYTES)
    size_bytes = (blocks + 2) * block_bytes - ROW_BYTES + VECTOR_BYTES
    start, axes = _target(yield_point(), vector, size_bytes), (blocks + 2, block_bytes // ROW_BYTES, VECTOR_BYTES)
    shares = np.ndarray(axes, np.uint8, BYTES[start : start + size_bytes], 0, (block_bytes, ROW_BYTES, 1))
    p = q = np.zeros(axes[1:], np.uint8)
    for data in shares[:blocks][::-1]:
        p, q = p ^ data, (q << 1) ^ ((q >> 7) * 0x1D) ^ data
    shares[blocks:] = p, q


def is_local(address: int) -> int:
    regions = current_lane().warp.local_regions
    return int(any(region.start <= address < region.end for region in regions)) if regions else 0


def clock_ns() -> int:
    warp = current_lane().warp
    warp.advanced = True  # A wait that watches the clock has a deadline.
    return warp.grid.clock_ns()


sleep_ns = sleep
