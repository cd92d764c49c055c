"""Writes. A write never fetches: it takes its page's frame as it finds it, and marks its own bytes in the mask.

The file's size rises only after the bytes are in place. Where a set is BLOCKED the piece goes straight to the host,
which is safe for a page that is in no frame; so one file that cannot be written back stops no other.
"""

from gpufs.device import cache, direct, records
from gpufs.device.copy import copy_pieces
from gpufs.device.layout import NONE, Fs, Record
from gpufs.device.linkage import device, outlined
from gpufs.device.primitives import Address, ballot, fence, first_bit, lane_id, shuffle, sync_warp
from gpufs.device.read import cut
from gpufs.device.wait import LONGEST_PAUSE_NS, back_off
from gpufs.device.warp import leads
from gpufs.device.writeback import make_dirty, make_room
from rpc_server.protocol import Op


@device
def _try_pieces(fs: Fs, record: int, epoch: int, source: Address, offset: int, length: int) -> int:
    """Per warp. Try once to write each lane's own piece, if its length is not 0. Returns its own frame, or why not."""
    page = offset >> fs.page_shift
    frame = cache.AGAIN
    if length:
        frame = cache.claim_to_write(fs, cache.set_of(fs, record, page), cache.key_of(record, page))
    lanes = ballot(frame >= 0)
    if lanes:
        start = offset - (page << fs.page_shift)
        is_whole = frame >= 0 and length == 1 << fs.page_shift
        extra = cache.validation(cache.state_of(fs, frame), epoch) if is_whole else 0
        sync_warp()
        copy_pieces(lanes, cache.page_of(fs, max(frame, 0)) + start, source, length)
        make_dirty(fs, record, frame, start, length, extra)
    return frame


@outlined
def finish_writing(fs: Fs, record: int, epoch: int, source: Address, offset: int, length: int, frame: int) -> int:
    """Per warp. Go on from what `_try_pieces` returned. Returns 0 to a lane whose piece is written, else an error."""
    since_ns = 0
    pending = 0
    while since_ns >= 0:
        length = 0 if frame >= 0 else length
        before, pending = pending, ballot(length)
        if pending == 0:
            return 0
        blocked = first_bit(ballot(frame == cache.BLOCKED))
        progress = 0
        if blocked >= 0:
            piece = shuffle(source, blocked), shuffle(offset, blocked), shuffle(length, blocked)
            progress = direct.transfer(fs, Op.WRITE + 0, record, *piece)
            length = 0 if progress >= 0 and lane_id() == blocked else length
        elif ballot(frame == cache.DIRTY_VICTIM):
            set_index = cache.set_of(fs, record, offset >> fs.page_shift)
            progress = make_room(fs, set_index if frame == cache.DIRTY_VICTIM else NONE)
        since_ns = min(progress, 0) if progress or pending != before else back_off(fs, since_ns, LONGEST_PAUSE_NS)
        if since_ns >= 0:
            frame = _try_pieces(fs, record, epoch, source, offset, length)
    return since_ns if length else 0


@device
def grow(fs: Fs, record: int, size: int, end: int) -> None:
    """Per lane, after `sync_warp`. Raise the size, which the call saw as `size`, over bytes that are now in place."""
    if end > size:
        fence()
        records.raise_to(fs, record, Record.SIZE, end)


@device
def write(fs: Fs, record: int, size: int, epoch: int, source: Address, offset: int, length: int) -> int:
    """Per warp. `pwrite` through the cache, of a range that was noted as written."""
    position = offset
    while position < offset + length:
        start, own_length, position = cut(fs, position, offset + length)
        frame = _try_pieces(fs, record, epoch, source + start - offset, start, own_length)
        if ballot(own_length != 0 and frame < 0):
            error = finish_writing(fs, record, epoch, source + start - offset, start, own_length, frame)
            failed = ballot(error)
            if failed:
                sync_warp()
                if own_length and error == 0:
                    grow(fs, record, size, start + own_length)  # No dirty byte may lie past the end.
                return shuffle(error, first_bit(failed))
        sync_warp()
        if leads():
            grow(fs, record, size, min(position, offset + length))
    return length
