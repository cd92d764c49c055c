"""Copies by a whole warp, at any alignment. They order nothing: the caller syncs the warp around them."""

from gpufs.device.linkage import device
from gpufs.device.primitives import (
    BURST,
    ROW_BYTES,
    ROW_SHIFT,
    VECTOR_BYTES,
    Address,
    copy_shifted_vector,
    copy_vectors,
    first_bit,
    lane_id,
    load_byte,
    shuffle,
    store_byte,
)


@device
def copy_aligned(target: Address, twin: Address, source: Address, size_bytes: int) -> None:
    """Per warp. All are multiples of VECTOR_BYTES. `twin` is a second target, or 0."""
    offset = lane_id() * VECTOR_BYTES
    while offset < size_bytes:
        copy_vectors(
            target + offset,
            twin + offset if twin else 0,
            source + offset,
            size_bytes - offset + ROW_BYTES - 1 >> ROW_SHIFT,
        )
        offset += BURST * ROW_BYTES


@device
def _copy_few(target: Address, source: Address, size_bytes: int) -> None:
    """Per warp. A byte a lane."""
    if lane_id() < size_bytes:
        store_byte(target + lane_id(), load_byte(source + lane_id()))


@device
def copy(target: Address, source: Address, size_bytes: int) -> None:
    """Per warp. It touches no byte outside either range, and all but the ends go 16 bytes a lane."""
    # A shifted copy loads whole vectors around the bytes that it wants, so it keeps one vector away from each end.
    margin = VECTOR_BYTES if (target ^ source) & (VECTOR_BYTES - 1) else 0
    head = min(size_bytes, (-target & (VECTOR_BYTES - 1)) + margin)
    end = head + (max(0, size_bytes - head - margin) & -VECTOR_BYTES)
    _copy_few(target, source, head)
    if margin:
        offset = head + lane_id() * VECTOR_BYTES
        while offset < end:
            copy_shifted_vector(target + offset, source + offset)
            offset += ROW_BYTES
    else:
        copy_aligned(target + head, 0, source + head, end - head)
    _copy_few(target + end, source + end, size_bytes - end)


@device
def copy_pieces(lanes: int, target: Address, source: Address, size_bytes: int) -> None:
    """Per warp. Copy the own range of each of these lanes."""
    while lanes:
        lane = first_bit(lanes)
        lanes &= lanes - 1
        copy(shuffle(target, lane), shuffle(source, lane), shuffle(size_bytes, lane))
