"""The device's part in `File.read` and `File.write`.

Both act as O_NOCACHE does, so a long transfer evicts nothing and a write is in the file when it ends; but a read takes
the pages that are cached from the cache. `move_array` moves the bytes of an array on the GPU. Those of an array on the
host are moved by the host, between `begin_on_host` and, for a write, `end_on_host`. `parity` writes a volume's whole
stripes.
"""

from gpufs.device.codes import Call
from gpufs.device.files.report import Subject, record_of, report
from gpufs.device.io.flush import flush_range
from gpufs.device.io.pieces import after, with_length
from gpufs.device.io.ranges import read_ranges, write_ranges
from gpufs.device.io.read import read_if_cached
from gpufs.device.io.row_flush import settle_for_warp
from gpufs.device.io.write import grow
from gpufs.device.layout import Completion, Descriptor, Frame, Fs, Inode, State
from gpufs.device.sources import miss
from gpufs.device.tables import cache, inodes
from gpufs.device.tables.descriptors import get_file_for_warp, inode_of
from gpufs.device.values import NONE, Address, File, Span
from gpufs.device.warp.atomics import atomic_max
from gpufs.device.warp.lanes import ballot, lane_id, warp_id
from gpufs.device.warp.linkage import by_lane, by_warp, outlined_by_warp
from gpufs.device.warp.memory import store_host
from gpufs.device.warp.primitives import LANES, WORD_BYTES
from gpufs.device.warp.team import leads

PIECE_BYTES = 4096
STEP_BYTES = LANES * PIECE_BYTES


@by_warp
def move_spans(fs: Fs, fd: int, writes: int, span: Span) -> int:
    """Move each per-lane span, and return its count or error."""
    file = get_file_for_warp(fs, fd, Descriptor.WRITES if writes else Descriptor.READS)
    if file.word < 0:
        return file.word
    file = File(file.word | Descriptor.UNCACHED, file.size, file.epoch)
    if writes:
        return write_ranges(fs, file, span)
    span = with_length(span, max(0, min(span.length, file.size - span.offset)))
    cached = read_if_cached(fs, file, span)
    done = read_ranges(fs, file, after(span, cached))
    return done if done < 0 else cached + done


@outlined_by_warp
def move_bytes(fs: Fs, fd: int, writes: int, span: Span, completion: int, warp: int, warps: int) -> int:
    """Move one warp's share of a span, and stop at the first piece that fails or is short."""
    buffer, offset, end = span.buffer, span.offset, span.offset + span.length
    step = (offset & -PIECE_BYTES) + warp * STEP_BYTES
    while step < end:
        start = max(offset, step + lane_id() * PIECE_BYTES)
        wanted = max(0, min(end, step + (lane_id() + 1) * PIECE_BYTES) - start)
        done = move_spans(fs, fd, writes, Span(buffer + start - offset, start, wanted))
        if done < 0:
            report(fs, completion, Call.HOST, done, Subject(fd, NONE, 0))
        elif done != wanted:
            atomic_max(fs.state + State.SHORTFALLS + completion * WORD_BYTES, end - start - done)
            store_host(record_of(fs, completion) + Completion.IS_SHORT, 1)
        step = end if ballot(fs, done != wanted) else step + warps * STEP_BYTES
    return 0


@by_warp
def move_array(fs: Fs, fd: int, writes: int, span: Span, completion: int, warps: int) -> int:
    """Run `move_bytes` as a kernel."""
    return move_bytes(fs, fd, writes, span, completion, warp_id(), warps)


@by_warp
def begin_on_host(fs: Fs, record: Address, fd: int, span: Span, writes: bool) -> int:
    """Write a range back, and tell a completion record whether the host may move it. Return the size or an error."""
    file = settle_for_warp(fs, get_file_for_warp(fs, fd, Descriptor.WRITES if writes else Descriptor.READS), span)
    if file.word < 0:
        return file.word
    inode, end = inode_of(file.word), span.offset + span.length
    if writes and leads(fs):
        inodes.note_written(fs, inode, span.offset, end)
    flushed = flush_range(fs, inode, span.offset, end)
    host_size = inodes.team_get(fs, inode, Inode.HOST_SIZE)
    if leads(fs):
        store_host(record + Completion.INODE, inode)
        store_host(record + Completion.HOST_SIZE, host_size)
        store_host(record + Completion.HOST_MAY_MOVE, 1 if flushed == 0 and (writes or miss.is_plain(file)) else 0)
    return min(file.size, inodes.team_get(fs, inode, Inode.SIZE))  # After HOST_SIZE, as `inodes.resize` requires.


@by_lane
def _may_be_cached(fs: Fs, file: File, start: int, end: int) -> bool:
    """Whether a frame may have the old bytes of a range, or zeros in their place. Only its first page is looked up."""
    inode, page = inode_of(file.word), start >> fs.page_shift
    if start > file.size or (min(end, file.size) - 1) >> fs.page_shift > page:
        return True
    frame = cache.find(fs, cache.set_of(fs, inode, page), cache.key_of(inode, page))
    word = 0 if frame == NONE else cache.state_of(fs, frame)
    return cache.is_ready(word, file.epoch) | (word & (Frame.BUSY | Frame.DIRTY) != 0)


@by_warp
def end_on_host(fs: Fs, fd: int, start: int, end: int) -> int:
    """Outdate a file's frames and raise its size, after the host wrote bytes that end here. Return 0 or an error.

    `start` is NONE unless no cell overlaps those bytes, as after an append. All that is cached of the file then stays,
    unless one of their pages may be cached.
    """
    file = get_file_for_warp(fs, fd, Descriptor.WRITES)
    if file.word >= 0 and leads(fs):
        if start == NONE or _may_be_cached(fs, file, start, end):
            inodes.invalidate(fs, inode_of(file.word))
        inodes.note_stored(fs, file, inode_of(file.word), end)
        grow(fs, file, end)
    return min(file.word, 0)
