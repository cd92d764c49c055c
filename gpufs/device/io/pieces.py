"""Cutting spans into *pieces*, one for each page that they touch. A team takes a piece a lane at a time.

The lanes of a warp call have one span, and so each a different page. Those of a lane call are *scattered*: each has a
span of its own, and some may want the same page.
"""

from gpufs.device.layout import Fs
from gpufs.device.tables import cache
from gpufs.device.tables.descriptors import inode_of
from gpufs.device.values import NONE, File, Span
from gpufs.device.warp.lanes import ballot, count_bits, first_bit, match, shuffle
from gpufs.device.warp.linkage import by_lane, by_team
from gpufs.device.warp.memory import is_local
from gpufs.device.warp.team import place, width


@by_lane
def cut(fs: Fs, span: Span, position: int) -> tuple[Span, int]:
    """Deal out the team's next pieces of one span, from this offset. Return this lane's, and where they all end."""
    page = (position >> fs.page_shift) + place(fs)
    start = max(position, page << fs.page_shift)
    length = max(0, min(span.offset + span.length, (page + 1) << fs.page_shift) - start)
    end = ((position >> fs.page_shift) + width(fs)) << fs.page_shift
    return Span(span.buffer + start - span.offset, start, length), end


@by_lane
def with_length(span: Span, length: int) -> Span:
    return Span(span.buffer, span.offset, length)


@by_lane
def after(span: Span, done: int) -> Span:
    """What is left of a span after its first bytes."""
    return Span(span.buffer + done, span.offset + done, span.length - done)


@by_lane
def first_piece(fs: Fs, span: Span) -> Span:
    return with_length(span, min(span.length, (((span.offset >> fs.page_shift) + 1) << fs.page_shift) - span.offset))


@by_team
def find_long_span(fs: Fs, span: Span) -> int:
    """A lane whose per-lane span is done sooner by the whole team than beside the others' spans, or NONE."""
    busy = count_bits(ballot(fs, span.length))
    more_pages = ((span.offset + span.length - 1) >> fs.page_shift) - (span.offset >> fs.page_shift)
    return first_bit(ballot(fs, span.length != 0 and more_pages >= busy and not is_local(span.buffer)))


@by_team
def work_of(fs: Fs, lane: int, file: File, span: Span) -> tuple[File, Span]:
    """Give every lane the per-lane file and span of one."""
    file = File(shuffle(fs, file.word, lane), shuffle(fs, file.size, lane), shuffle(fs, file.epoch, lane))
    return file, Span(shuffle(fs, span.buffer, lane), shuffle(fs, span.offset, lane), shuffle(fs, span.length, lane))


@by_team
def owner_of(fs: Fs, file: File, piece: Span) -> int:
    """The lane that acts for all whose per-lane pieces are of this lane's page, in its epoch."""
    key = cache.key_of(inode_of(file.word), piece.offset >> fs.page_shift) if piece.length else NONE
    return first_bit(match(fs, key) & match(fs, file.epoch))
