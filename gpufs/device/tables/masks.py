"""A frame's mask has a bit for each of its bytes, set while the host lacks the byte.

Only the holder of BUSY touches it, and it is all zeros unless the frame is DIRTY.
"""

from gpufs.device.layout import Fs
from gpufs.device.tables import cache
from gpufs.device.values import NONE, Address
from gpufs.device.warp.atomics import atomic_or
from gpufs.device.warp.lanes import ballot, first_bit, lane_id, shuffle, sync
from gpufs.device.warp.linkage import by_lane, by_team, outlined_by_team
from gpufs.device.warp.memory import load, load_int32, store, store_byte
from gpufs.device.warp.primitives import SHORT_BURST, VECTOR_BYTES, WORD_BYTES, copy_vectors
from gpufs.device.warp.team import place, width

_WORD_BITS = 64
_VECTOR_BITS = (1 << VECTOR_BYTES) - 1


@by_lane
def mask_of(fs: Fs, frame: int) -> Address:
    return fs.masks + (frame << (fs.page_shift - 3))


@by_lane
def _from_bit(bit: int) -> int:
    """A word with this bit and all above it set."""
    return 0 if bit >= _WORD_BITS else -1 << max(bit, 0)


@by_team
def mark(fs: Fs, lanes: int, frame: int, start: int, end: int, dirty: bool) -> None:
    """Set or clear the bits of a per-lane range, within its page, of the frame of each of these lanes."""
    while lanes:
        lane = first_bit(lanes)
        lanes &= lanes - 1
        mask, first, last = mask_of(fs, shuffle(fs, frame, lane)), shuffle(fs, start, lane), shuffle(fs, end, lane)
        bit = (first & -_WORD_BITS) + place(fs) * _WORD_BITS
        while bit < last:
            bits = _from_bit(first - bit) & ~_from_bit(last - bit)
            others = 0 if bits == -1 else load(mask + (bit >> 3)) & ~bits
            store(mask + (bit >> 3), others | bits if dirty else others)
            bit += width(fs) * _WORD_BITS
        sync(fs)  # The next range may be in the same frame.


@by_lane
def mark_alone(fs: Fs, frame: int, start: int, end: int) -> None:
    """Set the bits of a short range, while the team's other lanes may set others in the same words."""
    for bit in range(start & -_WORD_BITS, end, _WORD_BITS):
        atomic_or(mask_of(fs, frame) + (bit >> 3), _from_bit(start - bit) & ~_from_bit(end - bit))


@by_lane
def last_bit(word: int) -> int:
    """The highest set bit of a word that is not 0."""
    if word < 0:
        return _WORD_BITS - 1
    bit, step = 0, _WORD_BITS // 2
    while step:
        bit += step if word >> (bit + step) else 0
        step >>= 1
    return bit


@by_team
def dirty_end(fs: Fs, frame: int) -> int:
    """Where the last dirty byte of one frame ends in its page, or 0."""
    top = 1 << fs.page_shift
    while top > 0:
        bit = top - (place(fs) + 1) * _WORD_BITS
        word = load(mask_of(fs, frame) + (bit >> 3)) if bit >= 0 else 0
        found = ballot(fs, word != 0)
        if found:
            return shuffle(fs, bit + last_bit(word) + 1, first_bit(found))
        top -= width(fs) * _WORD_BITS
    return 0


@outlined_by_team
def dirty_ends(fs: Fs, frame: int) -> int:
    """The `dirty_end` of each per-lane frame, or 0 for NONE."""
    lanes, own = ballot(fs, frame != NONE), 0
    while lanes:
        lane = first_bit(lanes)
        lanes &= lanes - 1
        end = dirty_end(fs, shuffle(fs, frame, lane))
        own = end if lane == lane_id() else own
    return own


@by_lane
def _staged_word(address: Address) -> int:
    """Load a word from the host's memory or the GPU's."""
    return load_int32(address + 4) << 32 | (load_int32(address) & 0xFFFFFFFF)


@by_lane
def _merge_vector(target: Address, source: Address, dirty_bits: int) -> None:
    """Copy a vector around its dirty bytes. Those are not even stored again, since a view may be writing them."""
    if dirty_bits == 0:
        copy_vectors(target, 0, source, 1, SHORT_BURST)
    elif dirty_bits != _VECTOR_BITS:
        low, high = _staged_word(source), _staged_word(source + WORD_BYTES)
        for index in range(VECTOR_BYTES):
            if (dirty_bits >> index) & 1 == 0:
                store_byte(target + index, (low if index < WORD_BYTES else high) >> (8 * (index & (WORD_BYTES - 1))))


@outlined_by_team
def merge(fs: Fs, frame: int, source: Address) -> int:
    """Fill each per-lane frame, unless NONE, from its page at `source`, around the dirty bytes."""
    lanes = ballot(fs, frame != NONE)
    while lanes:
        lane = first_bit(lanes)
        lanes &= lanes - 1
        its_frame, staged = shuffle(fs, frame, lane), shuffle(fs, source, lane)
        for offset in range(place(fs) * VECTOR_BYTES, 1 << fs.page_shift, width(fs) * VECTOR_BYTES):
            word = load(mask_of(fs, its_frame) + (offset >> 6) * WORD_BYTES)
            dirty_bits = (word >> (offset & (_WORD_BITS - 1))) & _VECTOR_BITS
            _merge_vector(cache.page_of(fs, its_frame) + offset, staged + offset, dirty_bits)
    return 0
