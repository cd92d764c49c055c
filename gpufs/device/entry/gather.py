"""The kernels of `Array.gather` and `Array.prefetch`.

`gather_hits` fills the GPU for a moment, copies what is cached, and queues the rest. `gather_misses` has only a few
blocks, which nearly fill the link, so other work runs while it waits. A small gather needs the second alone.

A cached array's items are its rows, since a row must be whole. A batch with no buffer is a prefetch.

Each kernel has a twin for a `strided` array, so that the usual one spends no registers on that.
"""

import errno
from typing import NamedTuple

from gpufs.device.codes import Call
from gpufs.device.entry import miss_queue, repeats, strided
from gpufs.device.entry.batches import Batch, grown, locate, piece_of, report_rows
from gpufs.device.entry.miss_queue import Queue
from gpufs.device.entry.repeats import Repeats
from gpufs.device.entry.strided import Strided
from gpufs.device.io.row_pieces import Aim, Piece, count_rows, doubt_of, only_if, prefetch_index, row_at
from gpufs.device.io.row_reads import is_plain_row, read_rows, try_fetch, try_hits
from gpufs.device.layout import FD_MASK, WHOLE_WARP, Counter, Descriptor, Fs
from gpufs.device.rpc.wait import failure
from gpufs.device.tables import descriptors
from gpufs.device.tables.rows import NO_ARRAY, NO_ROW, Rows, find_array, require_whole
from gpufs.device.values import NONE, PENDING, Address, File, Span
from gpufs.device.warp.atomics import atomic_add
from gpufs.device.warp.copy import copy_rows
from gpufs.device.warp.lanes import ballot, lane_id, shuffle, warp_id
from gpufs.device.warp.linkage import by_lane, by_warp, outlined_by_warp
from gpufs.device.warp.memory import store_byte
from gpufs.device.warp.primitives import LANES, clock_ns, remainder
from gpufs.device.warp.team import leads, release_fence, with_team

_LEAST_SHARE = 4  # A request costs the server about as much as this many rows.
_FEW_MISSES = 4  # One item in so many.
_SLOW_NS = 5_000_000  # A turn that takes this long has waited for a disk or a network.


class Work(NamedTuple):
    """What a kernel's warps share."""

    items: int
    share: int  # The most that a warp takes at a time.
    aim: int
    workers: int  # The warps that usually stay to fetch.
    cursor: Address  # A word of 0 that deals out the turns after each warp's first. With none, they go round.


@by_warp
def _open(fs: Fs, batch: Batch) -> File:
    """The array's file, as the whole kernel takes it to be. If the array has gone, the gather fails."""
    file = descriptors.get_file_for_warp(fs, batch.array & FD_MASK, Descriptor.READS)
    error = shuffle(fs, find_array(fs, batch.array)[0], 0)
    word = NO_ARRAY if file.word == -errno.EBADF else error or file.word
    if word < 0 and batch.buffer:
        report_rows(fs, batch, Call.GATHER, word, 0)
    return File(word, file.size, file.epoch)


@by_lane
def _doubt(fs: Fs, file: File, rows: Rows) -> int:
    return doubt_of(fs, file, row_at(rows, 0, Span(0, rows.first, rows.row_bytes)))


@by_warp
def _read_hits(fs: Fs, file: File, piece: Piece, is_plain: bool, aim: int) -> bool:
    """Read each per-lane piece if it is cached, and return whether it was."""
    is_read = try_hits(fs, file, only_if(piece, is_plain), aim, True)
    other = only_if(piece, not is_plain and piece.offset != NO_ROW)
    if ballot(fs, other.length):
        done = read_rows(fs, file, other, aim | Aim.CACHED)
        is_read = is_read or (other.length != 0 and done == other.length)
    return is_read


@by_warp
def _queue_misses(fs: Fs, batch: Batch, rows: Rows, out: Strided | None, queue: Queue, work: Work, warps: int) -> int:
    fs = with_team(fs, WHOLE_WARP)
    rows = grown(fs, batch, rows)
    file, first = _open(fs, batch), warp_id() * work.share
    doubt = _doubt(fs, file, rows)
    while first < work.items and file.word >= 0:
        item = first + lane_id() if lane_id() < min(work.share, work.items - first) else NONE
        piece = piece_of(batch, rows, item)
        is_done = piece.length == 0 and piece.offset != NO_ROW
        if out is None:
            if rows.shape and _read_hits(fs, file, piece, is_plain_row(fs, file, piece, doubt), work.aim):
                is_done = True
        else:
            is_done = rows.shape != 0 and strided.read_items(fs, batch, rows, out, file, item, work.aim)
        miss_queue.push(fs, queue, NONE if is_done else item, piece.offset - rows.first)
        first += warps * work.share
    return 0


@by_warp
def gather_hits(fs: Fs, batch: Batch, rows: Rows, queue: Queue, work: Work, warps: int) -> int:
    """The first kernel."""
    return _queue_misses(fs, batch, rows, None, queue, work, warps)


@by_warp
def gather_strided_hits(fs: Fs, batch: Batch, rows: Rows, out: Strided, queue: Queue, work: Work, warps: int) -> int:
    return _queue_misses(fs, batch, rows, out, queue, work, warps)


@outlined_by_warp
def follow_leaders(
    fs: Fs, file: File, piece: Piece, table: Repeats, slot: Address, leading: int, source: Address
) -> int:
    """Copy each per-lane piece from where its `leading` item goes. Return its count, or what a read of its own gave."""
    copies = repeats.wait_for_leader(fs, table, slot, leading if piece.length else NONE)
    copy_rows(fs, piece.buffer, source, piece.length if copies else 0)
    count_rows(fs, Counter.HITS, copies and piece.shape != 0)
    rest = only_if(piece, not copies)
    done = read_rows(fs, file, rest, Aim.READ + 0) if ballot(fs, rest.length) else 0
    return piece.length if copies else done


@by_warp
def _fetch(fs: Fs, file: File, piece: Piece, is_plain: bool, aim: int) -> int:
    """Read each per-lane piece that has missed. Return its count or error, after `release_fence`."""
    done = try_fetch(fs, file, only_if(piece, is_plain), aim, True)
    rest = only_if(piece, done == PENDING or not is_plain)
    if ballot(fs, rest.length):
        later = read_rows(fs, file, rest, aim)
        release_fence(fs)
        done = later if rest.length else done
    return done


@by_warp
def _read_items(fs: Fs, batch: Batch, rows: Rows, table: Repeats, file: File, item: int, doubt: int, aim: int) -> int:
    """Read each per-lane item, unless NONE, and return 0 or an error. A row that does not exist reads as 0."""
    piece = piece_of(batch, rows, item)
    is_bad, is_plain = piece.offset == NO_ROW, is_plain_row(fs, file, piece, doubt)
    for index in range(piece.length if is_bad and batch.buffer else 0):
        store_byte(piece.buffer + index, 0)
    is_hit = aim & Aim.MISSED == 0 and _read_hits(fs, file, piece, is_plain, aim)
    piece, slot, leading = only_if(piece, not (is_bad or is_hit)), 0, item
    prefetch_index(fs, file, only_if(piece, is_plain))
    if table.address and piece.length:
        slot, leading = repeats.enter(table, batch, rows, item, piece.offset)
    done = _fetch(fs, file, only_if(piece, leading == item), is_plain, aim & ~Aim.MISSED)
    if slot and leading == item:
        repeats.mark(table, slot, item, done == piece.length)
    if ballot(fs, leading != item):
        source = locate(batch, rows, leading)[1].buffer
        copied = follow_leaders(fs, file, only_if(piece, leading != item), table, slot, leading, source)
        done = done if leading == item else copied
    return NO_ROW if is_bad else min(require_whole(done, piece.length), 0)


@by_lane
def _first_turn(work: Work, length: int, warps: int) -> tuple[int, int]:
    """This warp's first turn, or NONE if it is to leave; and how many warps stay.

    A large gather has more blocks of LANES warps than usually stay, for misses that will soon be gone. If one turn a
    warp clears them, a few warps of every block stay. If they are a small part of the items, twice the usual warps do.
    """
    in_a_block, workers = LANES, work.workers
    if work.cursor and length <= workers * work.share:
        in_a_block = min(LANES, (LANES * workers + warps - 1) // warps)
    elif length * _FEW_MISSES <= work.items:
        workers *= 2
    workers = min(workers, warps // LANES * in_a_block + min(warps % LANES, in_a_block))
    turn = warp_id() // LANES * in_a_block + warp_id() % LANES
    return turn if warp_id() % LANES < in_a_block and turn < workers else NONE, workers


@by_lane
def _even_share(work: Work, length: int, workers: int) -> int:
    """The items of a turn, such that every warp has as many turns."""
    turns = workers * max(1, (length + workers * work.share - 1) // (workers * work.share))
    return min(work.share, max(_LEAST_SHARE, (length + turns - 1) // turns))


@by_warp
def _next_turn(fs: Fs, work: Work, turn: int, workers: int, began_ns: int) -> int:
    """A warp's next turn; or NONE if it is one of the extra ones, and the misses have proved slow."""
    if work.cursor == 0:
        return turn + workers
    stays = warp_id() < work.workers or clock_ns() - began_ns < _SLOW_NS
    return shuffle(fs, workers + atomic_add(work.cursor, 1) if stays and leads(fs) else NONE, 0)


@by_warp
def _take_turns(
    fs: Fs, batch: Batch, rows: Rows, out: Strided | None, queue: Queue, table: Repeats, work: Work, warps: int
) -> int:
    """Read the queue's items. A warp's *turn* is a share of one window's."""
    fs = with_team(fs, WHOLE_WARP)
    total, length = miss_queue.total_of(queue, work.items), miss_queue.length_of(queue, 0, work.items)
    turn, workers = _first_turn(work, total, warps)
    if turn == NONE or total == 0:
        return 0
    rows = grown(fs, batch, rows)
    file, window, skipped = _open(fs, batch), 0, 0
    share, doubt = _even_share(work, total, workers), _doubt(fs, file, rows)
    while turn != NONE and window < queue.windows and file.word >= 0:
        index = turn * share - skipped
        if index >= length:
            skipped, window = skipped + length + remainder(share - remainder(length, share), share), window + 1
            length = miss_queue.length_of(queue, window, work.items) if window < queue.windows else 0
            continue
        began_ns, error = clock_ns(), failure(fs)
        item = miss_queue.item_at(queue, window, index + lane_id()) if lane_id() < min(share, length - index) else NONE
        has_failed = ballot(fs, error)
        if out is None:
            error = error if has_failed else _read_items(fs, batch, rows, table, file, item, doubt, work.aim)
        elif not has_failed:
            strided.read_items(fs, batch, rows, out, file, item, work.aim)
        if batch.buffer and ballot(fs, error):
            report_rows(fs, batch, Call.GATHER, error, locate(batch, rows, item)[0])
        turn = NONE if has_failed else _next_turn(fs, work, turn, workers, began_ns)
    return 0


@by_warp
def gather_misses(fs: Fs, batch: Batch, rows: Rows, queue: Queue, table: Repeats, work: Work, warps: int) -> int:
    """The second kernel."""
    return _take_turns(fs, batch, rows, None, queue, table, work, warps)


@by_warp
def gather_strided_misses(fs: Fs, batch: Batch, rows: Rows, out: Strided, queue: Queue, work: Work, warps: int) -> int:
    """It has no table of repeats, since a leader's row of `out` may be converted, or be another id's too."""
    return _take_turns(fs, batch, rows, out, queue, Repeats(0, 0, 0), work, warps)
