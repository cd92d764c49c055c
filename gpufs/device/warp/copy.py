"""Copies by a team, at any alignment. They order nothing: the caller syncs the team around them."""

from gpufs.device.layout import WHOLE_WARP, Fs
from gpufs.device.values import Address
from gpufs.device.warp import primitives
from gpufs.device.warp.lanes import ballot, count_bits, first_bit, lane_id, shuffle, sync
from gpufs.device.warp.linkage import by_lane, by_team, by_warp, outlined_by_team, outlined_by_warp
from gpufs.device.warp.memory import is_local, load_byte, store_byte
from gpufs.device.warp.primitives import BURST, LANES, SHORT_BURST, VECTOR_BYTES
from gpufs.device.warp.team import place, width, with_team, without_first

SMALL = (1 << 31) - 1  # Masking with this tells the compiler that a number fits one register.

_GROUP_SHIFT = 3
_GROUP = 1 << _GROUP_SHIFT  # Lanes that move 128 bytes together, which is one request on the link.
_MANY_RANGES = 12


@by_lane
def _copy_share(
    target: Address, source: Address, size_bytes: int, its_place: int, sharers: int, is_still: int = 0
) -> None:
    """Copy one lane's share of a range. It loads the aligned vectors around the ends of the source whole."""
    start = its_place * VECTOR_BYTES - (source & (VECTOR_BYTES - 1))
    while max(start, 0) < size_bytes:
        primitives.copy_clipped(target, source, size_bytes, start, sharers * VECTOR_BYTES, is_still)
        start += SHORT_BURST * sharers * VECTOR_BYTES


@by_team
def copy_aligned(fs: Fs, target: Address, twin: Address, source: Address, size_bytes: int, burst: int = BURST) -> None:
    """Copy a range whose addresses and size are multiples of VECTOR_BYTES. `twin` is a second target, or 0."""
    if fs.team != WHOLE_WARP:
        _copy_share(target, source, size_bytes, place(fs), width(fs))
        if twin:
            _copy_share(twin, target, size_bytes, place(fs), width(fs))  # Each lane loads what it stored itself.
        return
    offset = lane_id() * VECTOR_BYTES
    count = (size_bytes - offset + primitives.ROW_BYTES - 1) >> primitives.ROW_SHIFT
    primitives.copy_vectors(target + offset, twin + offset if twin else 0, source + offset, count, burst)


@by_team
def _copy_few(fs: Fs, target: Address, source: Address, size_bytes: int) -> None:
    """Copy at most 32 bytes, one a lane."""
    index = place(fs)
    while index < size_bytes:
        store_byte(target + index, load_byte(source + index))
        index = size_bytes if fs.team == WHOLE_WARP else index + width(fs)


@by_team
def copy(fs: Fs, target: Address, source: Address, size_bytes: int, burst: int = BURST) -> None:
    """Copy at most 1 GiB. It touches no byte outside either range, and all but the ends go 16 bytes a lane."""
    # A shifted copy loads whole vectors around the bytes that it wants, so it keeps one vector away from each end.
    margin = VECTOR_BYTES if (target ^ source) & (VECTOR_BYTES - 1) else 0
    head = min(size_bytes, (-target & (VECTOR_BYTES - 1)) + margin)
    end = head + (max(0, size_bytes - head - margin) & -VECTOR_BYTES)
    _copy_few(fs, target, source, head)
    _copy_few(fs, target + end, source + end, size_bytes - end)  # First, so that few values outlast the rest.
    target, source, size_bytes = target + head, source + head, end - head
    if not margin:
        copy_aligned(fs, target, 0, source, size_bytes, burst)
        return
    offset = place(fs) * VECTOR_BYTES
    while offset < size_bytes:
        primitives.copy_shifted_vector(target + offset, source + offset)
        offset = (offset + width(fs) * VECTOR_BYTES) & SMALL


@by_team
def copy_pieces(fs: Fs, lanes: int, target: Address, source: Address, size_bytes: int, burst: int = BURST) -> None:
    """Copy the per-lane range of each of these lanes, one after another. None is in local memory."""
    while lanes:
        lane = first_bit(lanes)
        lanes &= lanes - 1
        copy(fs, shuffle(fs, target, lane), shuffle(fs, source, lane), shuffle(fs, size_bytes, lane), burst)


@outlined_by_warp
def copy_pieces_apart(fs: Fs, lanes: int, target: Address, source: Address, size_bytes: int) -> None:
    """`copy_pieces` as a call with a short burst, so that its loop reloads no register from the stack."""
    copy_pieces(fs, lanes, target, source, size_bytes, SHORT_BURST)


@by_team
def copy_in(fs: Fs, target: Address, source: Address, size_bytes: int) -> None:
    """Copy each per-lane range, which may be empty, from any kind of memory to the library's."""
    alone = size_bytes != 0 and is_local(source) != 0
    if alone:
        copy(with_team(fs, 1 << lane_id()), target, source, size_bytes)
    copy_pieces(fs, ballot(fs, size_bytes != 0 and not alone), target, source, size_bytes)


@outlined_by_warp
def copy_short_ranges(fs: Fs, target: Address, source: Address, size_bytes: int) -> None:
    """`copy_ranges` as a call, so that it has all the registers: a reload would wait behind the loads in flight."""
    primitives.copy_ranges(target, source, size_bytes, 0)


@outlined_by_warp
def copy_still_ranges(fs: Fs, target: Address, source: Address, size_bytes: int) -> None:
    """The same, from memory that nothing changes."""
    primitives.copy_ranges(target, source, size_bytes, 1)


@by_team
def are_many_and_short(fs: Fs, target: Address, source: Address, size_bytes: int) -> bool:
    """Whether `copy_out` moves all the per-lane ranges side by side, as quickly as if they were one."""
    if fs.team != WHOLE_WARP or count_bits(ballot(fs, size_bytes)) < _MANY_RANGES:
        return False
    is_odd = ((target | source | size_bytes) & (VECTOR_BYTES - 1)) | is_local(target) != 0
    return ballot(fs, size_bytes != 0 and (is_odd or size_bytes > primitives.SHORT_RANGE_BYTES)) == 0


@by_team
def copy_out(fs: Fs, target: Address, source: Address, size_bytes: int, is_still: int = 0) -> None:
    """Copy each per-lane range, which may be empty, from the library's memory to any kind.

    A whole warp takes at least four ranges at a time, so that small ones too keep many loads in flight.
    """
    if are_many_and_short(fs, target, source, size_bytes):
        if is_still:
            copy_still_ranges(fs, target, source, size_bytes)
        else:
            copy_short_ranges(fs, target, source, size_bytes)
        return
    alone = size_bytes != 0 and is_local(target) != 0
    if alone:
        _copy_share(target, source, size_bytes, 0, 1, is_still)
    lanes = ballot(fs, size_bytes != 0 and not alone)
    while lanes:
        splits = fs.team == WHOLE_WARP and count_bits(lanes) > 2
        lane = first_bit(without_first(lanes, lane_id() >> _GROUP_SHIFT) if splits else lanes)
        giver = lane if lane >= 0 else lane_id()
        its_target, its_source = shuffle(fs, target, giver), shuffle(fs, source, giver)
        its_bytes = shuffle(fs, size_bytes, giver)
        its_place, sharers = (lane_id() & (_GROUP - 1), _GROUP) if splits else (place(fs), width(fs))
        _copy_share(its_target, its_source, its_bytes if lane >= 0 else 0, its_place, sharers, is_still)
        lanes = without_first(lanes, LANES >> _GROUP_SHIFT if splits else 1)


@outlined_by_team
def copy_out_apart(fs: Fs, target: Address, source: Address, size_bytes: int) -> None:
    """`copy_out` as a call."""
    copy_out(fs, target, source, size_bytes)


@by_team
def alike_bytes(fs: Fs, target: Address, source: Address, size_bytes: int) -> int:
    """The one size of the per-lane ranges that are not empty, if `copy_alike` can move them; or else 0."""
    if fs.team != WHOLE_WARP:
        return 0
    size = shuffle(fs, size_bytes, max(first_bit(ballot(fs, size_bytes)), 0))
    is_odd = ((target | source | size_bytes) & (VECTOR_BYTES - 1)) | is_local(target) | (size_bytes ^ size) != 0
    return 0 if ballot(fs, size_bytes != 0 and is_odd) or size > primitives.ALIKE_RANGE_BYTES else size


@by_warp
def copy_alike(fs: Fs, target: Address, twin: Address, source: Address, lanes: int, size: int, is_still: int) -> None:
    """Copy the ranges of these lanes, as the rows of one array usually allow. It ends with a `sync`."""
    primitives.copy_alike(target, twin, source, lanes, size, is_still, fs.state)
    sync(fs)


@by_team
def copy_rows(fs: Fs, target: Address, source: Address, size_bytes: int) -> None:
    """`copy_out` for ranges that are likely to be alike. Those it copies with no call."""
    size = alike_bytes(fs, target, source, size_bytes)
    if size:
        copy_alike(fs, target, 0, source, ballot(fs, size_bytes), size, 0)
    else:
        copy_out_apart(fs, target, source, size_bytes)


@by_team
def copy_rows_in(fs: Fs, target: Address, source: Address, size_bytes: int) -> None:
    """`copy_in` for ranges that are likely to be alike."""
    size = alike_bytes(fs, source, target, size_bytes)
    if size:
        copy_alike(fs, target, 0, source, ballot(fs, size_bytes), size, 0)
    else:
        copy_in(fs, target, source, size_bytes)
