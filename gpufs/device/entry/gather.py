"""The kernels of `Array.gather` and `Array.prefetch`.

`gather_hits` fills the GPU for a moment, copies what is cached, and queues the rest. `gather_misses` has only a few
blocks, which are enough to fill the link, so other work runs while it waits. A small gather needs the second alone.

A cached array's items are its rows, since a row must be whole. A batch with no buffer is a prefetch.
"""

from gpufs.device.codes import Call
from gpufs.device.entry import miss_queue, repeats
from gpufs.device.entry.batches import Batch, descriptor_of, locate, report_rows
from gpufs.device.entry.miss_queue import Queue
from gpufs.device.entry.repeats import Repeats
from gpufs.device.io.row_pieces import Aim, Piece, count_rows, only_if, row_at
from gpufs.device.io.row_reads import read_rows
from gpufs.device.layout import FD_MASK, WHOLE_WARP, Counter, Descriptor, Fs
from gpufs.device.tables import descriptors
from gpufs.device.tables.rows import NO_ROW, Rows, require_whole, rows_of
from gpufs.device.values import NONE, File
from gpufs.device.warp.copy import copy_rows
from gpufs.device.warp.lanes import ballot, lane_id, warp_id
from gpufs.device.warp.linkage import by_lane, by_warp
from gpufs.device.warp.memory import store_byte
from gpufs.device.warp.team import release_fence, with_team

_LEAST_SHARE = 4  # Each request costs the server about as much as this many rows.


@by_warp
def _can_begin(fs: Fs, batch: Batch) -> bool:
    """Whether the array is still there. If not, a gather fails."""
    word = descriptor_of(fs, batch)
    if word < 0 and batch.buffer:
        report_rows(fs, batch, Call.GATHER, word, 0)
    return word >= 0


@by_lane
def _piece_of(batch: Batch, rows: Rows, item: int) -> tuple[int, Piece]:
    """An item's id and its bytes. As for `locate`, their offset is NO_ROW for a bad id."""
    given, span = locate(batch, rows, item)
    return given, row_at(rows, given + rows.total if given < 0 else given, span)


@by_warp
def gather_hits(fs: Fs, batch: Batch, queue: Queue, items: int, share: int, warps: int) -> int:
    """The first kernel. A warp takes `share` items at a time."""
    fs = with_team(fs, WHOLE_WARP)
    rows, first = rows_of(fs, batch.array), warp_id() * share
    file = descriptors.get_file(fs, batch.array & FD_MASK, Descriptor.READS)
    if not _can_begin(fs, batch):
        return 0
    aim = Aim.CACHED | (0 if batch.buffer else Aim.AHEAD + 0)
    while first < items:
        item = first + lane_id() if lane_id() < min(share, items - first) else NONE
        piece = _piece_of(batch, rows, item)[1]
        is_read = piece.offset != NO_ROW and rows.shape != 0
        is_read &= read_rows(fs, file, only_if(piece, is_read), aim) == piece.length
        miss_queue.push(fs, queue, NONE if is_read else item, piece.offset - rows.first)
        first += warps * share
    return 0


@by_warp
def _read_once(fs: Fs, batch: Batch, rows: Rows, table: Repeats, file: File, item: int, piece: Piece) -> int:
    """Read each per-lane piece that missed, unless another item has the same bytes. Return its count or error."""
    slot, leading = 0, item
    if table.address and piece.length:
        slot, leading = repeats.enter(table, batch, rows, item, piece.offset)
    done = read_rows(fs, file, only_if(piece, leading == item), Aim.MISSED + 0)
    release_fence(fs)
    if slot and leading == item:
        repeats.mark(table, slot, item, done == piece.length)
    if ballot(fs, leading != item) == 0:
        return done
    copies = repeats.wait_for_leader(fs, table, slot, NONE if leading == item else leading)
    source = locate(batch, rows, leading if copies else NONE)[1].buffer
    copy_rows(fs, piece.buffer, source, piece.length if copies else 0)
    count_rows(fs, Counter.HITS, copies and rows.shape != 0)
    again = read_rows(fs, file, only_if(piece, leading != item and not copies), Aim.READ + 0)
    return done if leading == item else piece.length if copies else again


@by_warp
def _read_items(fs: Fs, batch: Batch, rows: Rows, table: Repeats, item: int, looks: bool) -> None:
    """Read each per-lane item, unless NONE. If it `looks`, some may be cached. A row that does not exist reads as 0."""
    given, piece = _piece_of(batch, rows, item)
    file = descriptors.get_file(fs, batch.array & FD_MASK, Descriptor.READS)
    if batch.buffer == 0:
        read_rows(fs, file, only_if(piece, piece.offset != NO_ROW), Aim.AHEAD | (0 if looks else Aim.MISSED + 0))
        return
    is_bad = piece.offset == NO_ROW
    for index in range(piece.length if is_bad else 0):
        store_byte(piece.buffer + index, 0)
    piece = only_if(piece, not is_bad)
    if looks:
        piece = only_if(piece, read_rows(fs, file, piece, Aim.CACHED + 0) != piece.length)
    done = _read_once(fs, batch, rows, table, file, item, piece) if ballot(fs, piece.length) else min(file.word, 0)
    report_rows(fs, batch, Call.GATHER, NO_ROW if is_bad else require_whole(done, piece.length), given)


@by_warp
def gather_misses(fs: Fs, batch: Batch, queue: Queue, table: Repeats, items: int, share: int, warps: int) -> int:
    """The second kernel. A warp takes up to `share` items at a time, and fewer if that gives more warps work."""
    fs = with_team(fs, WHOLE_WARP)
    rows, length = rows_of(fs, batch.array), miss_queue.length_of(queue, 0, items)
    if not _can_begin(fs, batch):
        return 0
    if queue.windows == 1:
        share = min(share, max(_LEAST_SHARE, (length + warps - 1) // warps))
    first = warp_id() * share
    for window in range(queue.windows):
        length = miss_queue.length_of(queue, window, items) if window else length
        while first < length:
            has_item = lane_id() < min(share, length - first)
            item = miss_queue.item_at(queue, window, first + lane_id()) if has_item else NONE
            _read_items(fs, batch, rows, table, item, queue.address == 0 and rows.shape != 0)
            first += warps * share
        first -= (length + share - 1) // share * share  # The next window's turns go on where these ended.
    return 0
