"""Checking the blocks of protected files, at the last hop. The rest of the library knows only `covers` and `read`, or
`transfer_verified` for a read that passes the cache by.

In a mount that verifies, each slot for reads has a *landing* in GPU memory, laid out as its staging is. Blocks and
checksums are copied there from host memory, and checked there; whoever asked then copies from the landing. So the bytes
that were checked are the bytes that are used, whatever happens to the host's meanwhile. A landing goes with its slot.
"""

import errno

from gpufs.device.layout import NONE, PENDING, TAG_BITS, TAG_MASK, Counter, Detail, Fs, Inode, Reason, State
from gpufs.device.rpc import ring
from gpufs.device.rpc.wait import fails_mount
from gpufs.device.tables import descriptors, inodes
from gpufs.device.tables.cache import key_of
from gpufs.device.warp.copy import copy_pieces, deliver
from gpufs.device.warp.crc import crc32c_of_block
from gpufs.device.warp.linkage import device, outlined_for_teams
from gpufs.device.warp.primitives import (
    Address,
    ballot,
    count_bits,
    first_bit,
    lane_id,
    load,
    load_byte,
    load_constant,
    match,
    shuffle,
    store,
    sync,
)
from gpufs.device.warp.team import count, place, rank, release_fence, sums, width
from rpc_server.wire.protocol import BLOCK_BYTES, BLOCK_SHIFT, CHECKSUM_BYTES, Op

_COUNT_BITS = 24

_word_offset = device(descriptors.word_offset)


@device
def covers(fs: Fs, inode: int) -> bool:
    """Per lane. Whether no byte of this file may be used unchecked."""
    return load_constant(fs.state + State.LANDINGS) != 0 and inodes.get(fs, inode, Inode.PROTECTION) != 0


@device
def _landing(fs: Fs, slot: int) -> Address:
    return load_constant(fs.state + State.LANDINGS) + ring.staging_offset(fs, slot)


@device
def _checksum_bytes(size_bytes: int) -> int:
    return (size_bytes >> BLOCK_SHIFT) * CHECKSUM_BYTES


@device
def _is_sound(fs: Fs, block: Address, its_checksum: Address, tag: int, number: int) -> bool:
    """Per team."""
    guard, differs = crc32c_of_block(fs, block), False
    index = place(fs)
    while index < CHECKSUM_BYTES:
        word = guard if index < 4 else tag << 16 if index < 8 else number >> 32 if index < 12 else number
        differs |= load_byte(its_checksum + index) != word >> 24 - 8 * (index & 3) & 0xFF
        index += width(fs)
    return ballot(fs, differs) == 0


@device
def _count_sound(fs: Fs, landing: Address, at: int, blocks: int, tag: int, number: int) -> int:
    """Per team. Of each lane's own blocks, which have landed `at` some place, how many come before a bad one."""
    lanes = ballot(fs, blocks)
    while lanes:
        lane = first_bit(lanes)
        lanes &= lanes - 1
        done = 0
        while done < shuffle(fs, blocks, lane):
            its_place = shuffle(fs, at, lane) + (done << BLOCK_SHIFT)
            its_checksum = landing + fs.stage_bytes + _checksum_bytes(its_place)
            if _is_sound(
                fs, landing + its_place, its_checksum, shuffle(fs, tag, lane), shuffle(fs, number, lane) + done
            ):
                done += 1
            elif lane == lane_id():
                blocks = done
    return blocks


@device
def _check(fs: Fs, landing: Address, inode: int, start: int, at: int, moved: int) -> int:
    """Per team. The offset of the first bad block among the bytes that were `moved` for each lane, or NONE."""
    tag = inodes.get(fs, inode, Inode.PROTECTION) & TAG_MASK if moved > 0 else 0
    blocks = moved + BLOCK_BYTES - 1 >> BLOCK_SHIFT if tag else 0
    sound = _count_sound(fs, landing, at, blocks, tag, start >> BLOCK_SHIFT)
    if sound:
        count(fs, Counter.BLOCKS_VERIFIED, sound)
    if lane_id() == first_bit(ballot(fs, sound < blocks) & match(fs, inode)):
        store(inodes.field(fs, inode, Inode.PROTECTION), (start >> BLOCK_SHIFT) + sound << TAG_BITS | tag)
    if sound < blocks:
        count(fs, Counter.BAD_BLOCKS, 1)
    sync(fs)
    return NONE if sound == blocks else start + (sound << BLOCK_SHIFT)


@device
def _ask(fs: Fs, slot: int, op: int, inode: int, start: int, at: int, span: int) -> int:
    """Per team. A request for each lane's own blocks. Returns its own count or error. A failed mount's goes to all."""
    lanes = ballot(fs, span)
    if lanes == 0:
        return 0
    if span:
        ring.put_extent(fs, slot, rank(lanes), inode, start, span, at)
    status = ring.wait(fs, slot, ring.submit(fs, slot, op, count_bits(lanes), inode))
    return ring.moved(fs, slot, status, rank(lanes), span) if span or status < 0 else 0


@outlined_for_teams
def land_blocks(fs: Fs, slot: int, pinned_fd: int, inode: int, offset: int, length: int) -> int:
    """Per team. Returns the lane's own `place in the landing << _COUNT_BITS | count`, an error, or PENDING."""
    start = offset & -BLOCK_BYTES
    span = min((offset + length + BLOCK_BYTES - 1 & -BLOCK_BYTES) - start, fs.stage_bytes) if length else 0
    owner = first_bit(match(fs, key_of(inode, start >> BLOCK_SHIFT) if span else NONE) & match(fs, span))
    span = span if owner == lane_id() else 0
    at = min(sums(fs, span)[0], fs.stage_bytes)
    span = min(span, fs.stage_bytes - at)
    moved = _ask(fs, slot, Op.READ_WITH_CHECKSUMS + 0, inode, start, at, span if pinned_fd == NONE else 0)
    if fails_mount(moved):
        return moved
    source, checksums = ring.staging(fs, slot) + at, ring.staging(fs, slot) + fs.stage_bytes + _checksum_bytes(at)
    if span and pinned_fd != NONE:
        source, moved = descriptors.detail(fs, pinned_fd, Detail.PIN_ADDRESS) + start, span
        checksums = load(load_constant(fs.state + State.PIN_CHECKSUMS) + _word_offset(pinned_fd)) + _checksum_bytes(
            start
        )
    if moved > 0:
        count(fs, Counter.BYTES_FETCHED, moved)
    landing = _landing(fs, slot)
    deliver(fs, landing + fs.stage_bytes + _checksum_bytes(at), checksums, _checksum_bytes(span))
    copy_pieces(fs, ballot(fs, span), landing + at, source, span)
    sync(fs)
    bad = _check(fs, landing, inode, start, at, moved)
    told = _ask(fs, slot, Op.FORGET + 0, inode, bad, 0, BLOCK_BYTES if bad != NONE and pinned_fd == NONE else 0)
    if fails_mount(told):
        return told
    moved = moved if bad == NONE else -(errno.EIO | Reason.CORRUPT)
    moved, at = shuffle(fs, moved if span else PENDING, owner), shuffle(fs, at, owner)
    return moved if moved < 0 else at + offset - start << _COUNT_BITS | max(0, min(length, start + moved - offset))


@device
def read(fs: Fs, slot: int, pinned_fd: int, inode: int, offset: int, length: int) -> tuple[int, Address, int]:
    """Per team, with a slot. Bring each lane's own range, which may be empty, from its pin, or if NONE from the server.

    Returns 0, or the error of a failed mount; then where the own bytes are until the slot is released, and their count,
    an error, or PENDING if none had room. The count is short at the end of the file, where zeros follow, or of room.
    """
    result = land_blocks(fs, slot, pinned_fd, inode, offset, length)
    if result < 0:
        return result if fails_mount(result) else 0, 0, result
    return 0, _landing(fs, slot) + (result >> _COUNT_BITS), result & (1 << _COUNT_BITS) - 1


@outlined_for_teams
def transfer_verified(fs: Fs, pinned_fd: int, inode: int, target: Address, offset: int, length: int) -> int:
    """Per team. Read each lane's own range, of which no page is dirty, to its `target`. Returns its count or error."""
    done = error = 0
    while ballot(fs, done < length):
        has_holes = fs.masks != 0 and done < length and inodes.is_being_written(fs, inode)
        slot = ring.claim_read_slot(fs, sums(fs, length - done if pinned_fd == NONE else 0)[1])
        status, source, moved = slot, 0, slot
        if slot >= 0:
            status, source, moved = read(fs, slot, pinned_fd, inode, offset + done, length - done)
        if status < 0:
            return status if done < length else error if error else done
        if has_holes and moved >= 0:  # What had room.
            moved = min(length - done, _landing(fs, slot) + fs.stage_bytes - source)
        deliver(fs, target + done, source, max(moved, 0))
        release_fence(fs)
        ring.release_slot(fs, slot)
        if moved > 0:
            done += moved
        elif moved != PENDING and done < length:
            length, error = done, moved
    return error if error else done
