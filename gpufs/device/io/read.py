"""Reads through the cache.

The lanes look their pieces' pages up side by side, their misses travel as one request, and the team copies together.
Of the lanes that want one page, one takes a reference to it or fetches it. After a fetch the others hit.
"""

from gpufs.device.io.fetch import Lookup, Purpose, fetch
from gpufs.device.io.pieces import after, cut, find_long_span, first_piece, owner_of, with_length, work_of
from gpufs.device.io.readahead import SMALL_STEP_PAGES
from gpufs.device.io.writeback import make_room
from gpufs.device.layout import Counter, Fs, Set
from gpufs.device.rpc.wait import LONGEST_PAUSE_NS, back_off
from gpufs.device.tables import cache
from gpufs.device.tables.descriptors import inode_of, writes_cells
from gpufs.device.values import DIRTY_VICTIM, NONE, PENDING, File, Span
from gpufs.device.warp.copy import copy_out, copy_pieces_apart
from gpufs.device.warp.lanes import ballot, count_bits, first_bit, lane_id, shuffle, sync
from gpufs.device.warp.linkage import by_team, outlined_by_team
from gpufs.device.warp.memory import prefetch
from gpufs.device.warp.team import count, leads


@by_team
def _read_hits(fs: Fs, file: File, piece: Span, scattered: bool, looks: bool) -> tuple[bool, bool, Lookup]:
    """Read each per-lane piece if its page is ready.

    Return whether it did, whether this is the lane to fetch the page, and what it found of that page.
    """
    inode, page = inode_of(file.word), piece.offset >> fs.page_shift
    key, set_index = cache.key_of(inode, page), cache.set_of(fs, inode, page)
    owner = owner_of(fs, file, piece) if scattered else lane_id()
    owns = piece.length != 0 and owner == lane_id()
    found = cache.find(fs, set_index, key) if owns and looks else NONE
    has_ref = found != NONE and cache.try_ref(fs, found, key, file.epoch)
    frame = found if has_ref else NONE
    if scattered:
        frame = shuffle(fs, frame, owner)
    hits = ballot(fs, frame != NONE)
    if hits:
        sync(fs)
        source = cache.page_of(fs, frame) + (piece.offset & ((1 << fs.page_shift) - 1))
        if scattered:
            copy_out(fs, piece.buffer, source, 0 if frame == NONE else piece.length)
        else:
            copy_pieces_apart(fs, hits, piece.buffer, source, piece.length)
        sync(fs)
        if has_ref:
            cache.unref(fs, frame)
        if leads(fs):
            count(fs, Counter.HITS, count_bits(hits))
    return frame != NONE, owns and not has_ref, Lookup(set_index, found)


@by_team
def _try_pieces(fs: Fs, file: File, piece: Span, scattered: bool, looks: bool, purpose: int) -> int:
    """Try once to read each per-lane piece. Return its count, an error, PENDING or DIRTY_VICTIM."""
    hit, fetches, lookup = _read_hits(fs, file, piece, scattered, looks)
    if ballot(fs, fetches) == 0:
        return piece.length
    if fetches:
        prefetch(cache.set_field(fs, lookup.set_index, Set.LOCK))
    fetched = fetch(fs, file, with_length(piece, piece.length if fetches else 0), lookup, purpose)
    return fetched if fetches else piece.length if hit or piece.length == 0 else PENDING


@outlined_by_team
def finish_pieces(fs: Fs, file: File, piece: Span, done: int) -> int:
    """Go on from PENDING, or from what `_try_pieces` returned, until each per-lane piece has its count or error."""
    since_ns = 0
    pending = 0
    while since_ns >= 0:
        before, pending = pending, ballot(fs, done <= PENDING)
        if pending == 0:
            return done
        cleaned = 0
        if ballot(fs, done == DIRTY_VICTIM):
            set_index = cache.set_of(fs, inode_of(file.word), piece.offset >> fs.page_shift)
            cleaned = make_room(fs, set_index if done == DIRTY_VICTIM else NONE)
        since_ns = min(cleaned, 0) if cleaned or pending != before else back_off(fs, since_ns, LONGEST_PAUSE_NS)
        if since_ns >= 0:
            left = with_length(piece, piece.length if done <= PENDING else 0)
            again = _try_pieces(fs, file, left, True, True, Purpose.READ)
            done = again if done <= PENDING else done
    return since_ns if done <= PENDING else done


@by_team
def read(fs: Fs, file: File, span: Span, inline: bool, looks: bool) -> int:
    """Read one span together, up to the end of the file. Return its count or an error.

    With `inline`, which is for a whole warp only, the first try is inlined; and unless it `looks`, that try takes the
    pages to have no frames.
    """
    purpose = Purpose.STEP if span.length <= SMALL_STEP_PAGES << fs.page_shift else Purpose.READ
    span = with_length(span, min(span.length, file.size - span.offset))
    position = span.offset
    while position < span.offset + span.length:
        piece, position = cut(fs, span, position)
        done = _try_pieces(fs, file, piece, False, looks, purpose) if inline else PENDING
        if ballot(fs, done != piece.length):
            done = finish_pieces(fs, file, piece, done)
            short = ballot(fs, done != piece.length)
            if short:
                return shuffle(fs, done if done < 0 else piece.offset + done - span.offset, first_bit(short))
    return max(0, span.length)


@by_team
def read_scattered(fs: Fs, file: File, span: Span) -> int:
    """Read each per-lane span, which lies within its per-lane file. Return its count or error."""
    rest, error = span, 0
    while ballot(fs, rest.length):
        lane = find_long_span(fs, rest)
        if lane == NONE:
            piece = first_piece(fs, rest)
            wanted, done = piece.length, finish_pieces(fs, file, piece, PENDING)
        else:
            its_file, its_span = work_of(fs, lane, file, rest)
            done = read(fs, its_file, its_span, False, True)
            wanted, done = (rest.length, done) if lane == lane_id() else (0, 0)
        rest = after(rest, max(done, 0))
        if done != wanted:
            rest, error = with_length(rest, 0), min(done, 0)
    return error if error else rest.offset - span.offset


@by_team
def read_if_cached(fs: Fs, file: File, span: Span) -> int:
    """Read each per-lane span up to its first page that is not ready. Return its count."""
    done, length = 0, 0 if writes_cells(file) else span.length
    while ballot(fs, done < length):
        piece = first_piece(fs, after(with_length(span, length), done))
        if _read_hits(fs, file, piece, True, True)[0]:
            done += piece.length
        else:
            length = done
    return done
