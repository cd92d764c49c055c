"""The kernels of `gpufs.integrity`. They need no mount: a `Job` in memory says what to do, and takes the results.

A warp takes a block at a time. Its lanes share the block's CRC, and then each has one byte of the tuple, so a tuple may
lie at any alignment and across any segments. The host writes a job before the launch, and only its results change.
"""

from gpufs.device.layout import WHOLE_WARP, Fs
from gpufs.device.values import Address
from gpufs.device.warp.atomics import atomic_max, atomic_xor
from gpufs.device.warp.copy import copy
from gpufs.device.warp.crc import crc_of_range
from gpufs.device.warp.lanes import ballot, lane_id, shuffle, warp_id
from gpufs.device.warp.linkage import by_lane, by_warp
from gpufs.device.warp.memory import load_byte, load_constant, store_byte
from gpufs.device.warp.primitives import ROW_BYTES, WORD_BYTES, crc_shift
from gpufs.device.warp.team import leads, with_team
from rpc_server.wire.protocol import Layout, field

LONGEST_TUPLE_BYTES = 16
APP_TAG_BYTES = 2

_LONGEST_PIECE_BYTES = 1 << 30


class Segment(Layout):
    """An entry of a scatter-gather list. None is empty."""

    END = field()  # As an offset in the whole list.
    BASE = field()  # Its address less the offset of its start.
    BYTES = field(0)


class Series(Layout):
    """Where the blocks are, or the tuples: number n starts `SKIP + n * STRIDE` bytes into a list of segments."""

    SEGMENTS = field()  # As an offset in the job.
    COUNT = field()  # Of those. 0 if the job has no such series.
    SKIP = field()
    STRIDE = field()
    BYTES = field(0)


class Tags(Layout):
    """The first block's tags. The reference tag is in halves, so that counting cannot overflow."""

    APP = field()
    REF_LOW = field()
    REF_HIGH = field()
    REF_STEP = field()
    BYTES = field(0)


class Job(Layout):
    """What a kernel is to do. Its lists of segments follow it."""

    # `sum_bytes` leaves the CRC in the first word. `protect_blocks` has a word for each byte of a tuple, and raises it
    # to `(BLOCKS - block) << 16 | expected << 8 | actual` for a block that fails, so that the lowest block's remain.
    RESULTS = field(WORD_BYTES * LONGEST_TUPLE_BYTES)
    MASKS = field(WORD_BYTES * LONGEST_TUPLE_BYTES)  # For each byte of a tuple, the bits that are compared.
    DATA = field(Series.BYTES)
    TUPLES = field(Series.BYTES)
    OUT_DATA = field(Series.BYTES)
    OUT_TUPLES = field(Series.BYTES)
    TAGS = field(Tags.BYTES)
    OUT_TAGS = field(Tags.BYTES)
    GUARD = field()
    SEED = field()
    BLOCKS = field()
    BLOCK_BYTES = field()  # For `sum_bytes`, all the data is one block.
    TUPLE_BYTES = field()
    REF_TAG_BYTES = field()
    ESCAPE = field()  # A bit for each byte of a tuple that is 0xFF if its block is not checked; or 0.
    BYTES = field(0)


@by_lane
def _has(series: Address) -> bool:
    return load_constant(series + Series.COUNT) != 0


@by_lane
def _locate(job: Address, series: Address, block: int, offset: int) -> tuple[Address, int]:
    """Where a byte of a block or of its tuple is, and how many its segment has from there on."""
    offset += load_constant(series + Series.SKIP) + block * load_constant(series + Series.STRIDE)
    segment, count = job + load_constant(series + Series.SEGMENTS), load_constant(series + Series.COUNT)
    while count > 1:
        half = count >> 1
        if load_constant(segment + (half - 1) * Segment.BYTES + Segment.END) <= offset:
            segment += half * Segment.BYTES
        count -= half
    return load_constant(segment + Segment.BASE) + offset, load_constant(segment + Segment.END) - offset


@by_warp
def _pass_over(fs: Fs, job: Address, block: int, start: int, end: int, crc: int, copies: bool) -> int:
    """Take these bytes of a block into a CRC, and perhaps copy them out."""
    while start < end:
        source, length = _locate(job, job + Job.DATA, block, start)
        target, room = _locate(job, job + Job.OUT_DATA, block, start) if copies else (source, length)
        length = min(length, room, end - start, _LONGEST_PIECE_BYTES)
        crc = crc_of_range(fs, load_constant(job + Job.GUARD), crc, source, length)
        if copies:
            copy(fs, target, source, length)
        start += length
    return crc


@by_lane
def _tuple_byte(job: Address, tags: Address, block: int, crc: int) -> int:
    """What this lane's byte of a block's tuple should be."""
    to_guards_end = (load_constant(job + Job.GUARD) >> 3) - 1 - lane_id()
    to_end = load_constant(job + Job.TUPLE_BYTES) - 1 - lane_id()
    if to_guards_end >= 0:
        return (crc >> (8 * to_guards_end)) & 0xFF
    if to_guards_end + APP_TAG_BYTES >= 0:
        return (load_constant(tags + Tags.APP) >> (8 * (to_guards_end + APP_TAG_BYTES))) & 0xFF
    if to_end >= load_constant(job + Job.REF_TAG_BYTES):
        return 0
    low = load_constant(tags + Tags.REF_LOW) + block * load_constant(tags + Tags.REF_STEP)
    half = low if to_end < 4 else load_constant(tags + Tags.REF_HIGH) + (low >> 32)
    return (half >> (8 * (to_end & 3))) & 0xFF


@by_warp
def _protect(fs: Fs, job: Address, block: int) -> bool:
    """Do to one block all that the job has series for. Return whether it passed."""
    crc = _pass_over(fs, job, block, 0, load_constant(job + Job.BLOCK_BYTES), 0, _has(job + Job.OUT_DATA))
    has_byte, escapes = lane_id() < load_constant(job + Job.TUPLE_BYTES), False
    if _has(job + Job.TUPLES):
        expected = actual = wrong = 0
        if has_byte:
            actual = load_byte(_locate(job, job + Job.TUPLES, block, lane_id())[0])
            expected = _tuple_byte(job, job + Job.TAGS, block, crc)
            wrong = (expected ^ actual) & load_constant(job + Job.MASKS + lane_id() * WORD_BYTES)
        escape = load_constant(job + Job.ESCAPE)
        escapes = ballot(fs, actual == 0xFF) & escape == escape and escape != 0
        if ballot(fs, wrong) != 0 and not escapes:
            if has_byte:
                finding = (load_constant(job + Job.BLOCKS) - block) << 16 | expected << 8 | actual
                atomic_max(job + Job.RESULTS + lane_id() * WORD_BYTES, finding)
            return False
    if has_byte and _has(job + Job.OUT_TUPLES):
        made = 0xFF if escapes else _tuple_byte(job, job + Job.OUT_TAGS, block, crc)
        store_byte(_locate(job, job + Job.OUT_TUPLES, block, lane_id())[0], made)
    return True


@by_warp
def protect_blocks(fs: Fs, job: Address, warps: int) -> int:
    """Protect this warp's blocks in order. It stops at a failure, so the lowest one of all is always reached."""
    fs, block, blocks = with_team(fs, WHOLE_WARP), warp_id(), load_constant(job + Job.BLOCKS)
    while block < blocks:
        same_job = shuffle(fs, job, 0)  # Has its fields loaded again: no registers can keep them all.
        block = block + warps if _protect(fs, same_job, block) else blocks
    return 0


@by_warp
def sum_bytes(fs: Fs, job: Address, warps: int) -> int:
    """Take the CRC of this warp's stretch of the data, and add what that means for the CRC of all."""
    fs, size_bytes = with_team(fs, WHOLE_WARP), load_constant(job + Job.BLOCK_BYTES)
    stretch = (size_bytes // warps + ROW_BYTES) & -ROW_BYTES
    start = warp_id() * stretch
    end = min(start + stretch, size_bytes)
    if start < end:
        crc = _pass_over(fs, job, 0, start, end, 0 if start else load_constant(job + Job.SEED), False)
        if leads(fs):
            atomic_xor(job + Job.RESULTS, crc_shift(load_constant(job + Job.GUARD), crc, size_bytes - end))
    return 0
