"""The row cache's index: the cells of row frames, each with a key and a word.

A cell's word holds:

- VALID and an epoch: its bytes are the host's, for a call that began in that epoch of the file.
- DIRTY: its bytes are newer than the host's, whatever the epoch. See `dirty_cells`.
- STUCK: its write-back failed, so it is no victim.
- BUSY: one lane is filling it, writing it or writing it back, and has a reference to its frame.
- A serial, which is new at each fill or write. While a clean cell is BUSY that field has a hash of the key, which is
  stored a moment later.
- USES: how often the row was wanted, up to 7.
- AHEAD: it was prefetched, and not read yet.

A reader takes no lock. It loads the word, copies, and believes the copy only if word and frame are then as they were.
Two lanes that miss at once may give one key two cells. If one of those is DIRTY, it hides the other.

Rows that touch a dirty page are read from the pages. Before a page becomes clean, the cells that overlap it lose VALID,
even BUSY ones, which may be getting the old bytes.

A miss replaces the cell of its column with the fewest USES, and of those a clean one, and the oldest. It starts with
the count of its own recent *sightings*, so a scan keeps replacing one cell while a row that returns works its way in.
One miss in eight also takes a use from some cell, so that rows which were hot once do not stay for ever.

Nothing here waits for long: `forget_pages` waits only for a lane that waits for nothing.
"""

from typing import NamedTuple

from gpufs.device.layout import WAY_BITS, WAYS, Cell, Counter, Frame, Fs, Set, State, Tag
from gpufs.device.tables import cache, row_frames
from gpufs.device.tables.row_frames import Column, Need, cell_for, cells_of, frame_in, tag_in
from gpufs.device.values import CONTENDED, NONE, PENDING, Address
from gpufs.device.warp.atomics import atomic_add, atomic_add_acquire, atomic_and, atomic_cas, atomic_cas_acquire
from gpufs.device.warp.hashing import HALF_BITS, HALF_MASK, mix
from gpufs.device.warp.lanes import ballot, first_bit, shuffle
from gpufs.device.warp.linkage import by_lane, by_team, outlined_by_team
from gpufs.device.warp.memory import fence, load, load_acquire, load_byte, prefetch, store
from gpufs.device.warp.team import count, leader, leads, place, release_fence, width

SERIAL_MASK = Cell.SERIALS // Cell.SERIAL
STANDING = Cell.USES | Cell.AHEAD  # What readers change. As a number, it ranks the cells.

# What `claim` may add to a way.
CLEAN_CELL = WAYS  # The cell is BUSY, but has another row that is DIRTY. Write that back, and then `take_over`.
CLEAN_FRAME = 2 * WAYS  # Nothing is taken. Write back the cells of that way's frame, and try again.

_SERIAL_SHIFT = Cell.SERIAL.bit_length() - 1
_EPOCH_MASK = Cell.EPOCHS // Cell.EPOCH
_MOST_USES = Cell.USES // Cell.USE
_ALL_WAYS = (1 << WAYS) - 1
_RANK_SHIFT = 32  # A cell's claim to be the victim is `rank << _RANK_SHIFT | youth << WAY_BITS | way`.
_PRESENT, _FREE, _LIVE, _KEPT = 0, 1, 4, 1 << 8  # A free cell ranks one more if its way is not reserved.
_MOST_SIGHTINGS = 1 << 32
_LEEWAY = 1 << 20  # A serial may be this far ahead of a lane's own, and still count as young.


class Filler(NamedTuple):
    """What a lane brings to a claim."""

    epoch: int
    serial: int
    standing: int  # The USES and AHEAD that the cell is to have; and DIRTY if the lane will write it.
    owner: int  # The number of its array's reserve, or 0.


@by_lane
def stamp(epoch: int) -> int:
    return Cell.VALID | (((epoch >> 1) & _EPOCH_MASK) * Cell.EPOCH)


@by_lane
def _is_ready(word: int, epoch: int) -> bool:
    is_current = word & (Cell.VALID | Cell.BUSY | Cell.EPOCHS) == stamp(epoch)
    return is_current | (word & (Cell.DIRTY | Cell.BUSY) == Cell.DIRTY)


@by_lane
def serial_of(word: int) -> int:
    return word >> _SERIAL_SHIFT


@by_lane
def _mark(key: int) -> int:
    """The serial field of a BUSY cell."""
    return (mix(key) & SERIAL_MASK) * Cell.SERIAL


@by_lane
def address_of(fs: Fs, column: Column, way: int) -> Address:
    return cache.page_of(fs, frame_in(column, way)) + column.start


@by_lane
def ways_holding(fs: Fs, column: Column) -> int:
    """A bit for each way whose cell had the column's key a moment ago."""
    matches = 0
    for way in range(WAYS):
        matches |= (1 if load(tag_in(column, way) + Tag.KEY) == column.key else 0) << way
    return matches & cache.ways_with(fs, column.set_index, column.frame_key)


@by_lane
def _first_unhidden(column: Column, ways: int) -> int:
    """The first of these ways whose cell is DIRTY, or else the first; or NONE."""
    first, left = first_bit(ways), ways if ways & (ways - 1) else 0
    while left and load_acquire(tag_in(column, first_bit(left)) + Tag.WORD) & Cell.DIRTY == 0:
        left &= left - 1
    return first_bit(left) if left else first


@by_lane
def find(fs: Fs, column: Column, epoch: int) -> tuple[int, int]:
    """The way whose cell was ready with the column's bytes a moment ago, or NONE; and its word then."""
    way = _first_unhidden(column, ways_holding(fs, column))
    if way == NONE:
        return NONE, 0
    word = load_acquire(tag_in(column, way) + Tag.WORD)
    return way if _is_ready(word, epoch) and load(tag_in(column, way) + Tag.KEY) == column.key else NONE, word


@by_lane
def _replace_word(fs: Fs, column: Column, way: int, word: int, new_word: int) -> None:
    """Change a cell's standing, unless its word has changed."""
    frame, in_band = frame_in(column, way), column.tag_step != Tag.BYTES
    if not in_band:
        atomic_cas(tag_in(column, way) + Tag.WORD, word, new_word)
    elif row_frames.try_ref(fs, frame, column.frame_key):
        atomic_cas_acquire(tag_in(column, way) + Tag.WORD, word, new_word)
        cache.change(fs, frame, -Frame.REF)


@by_lane
def confirm(fs: Fs, column: Column, way: int, word: int, is_ahead: bool) -> bool:
    """After a fence, say whether a cell has held its bytes ever since `find` gave this word. If so, count the use.

    The frame's key comes first. If the frame has changed hands and has the same key again, its tags are cleared by
    then.
    """
    frame = frame_in(column, way)
    if load_acquire(cache.key_address(fs, frame)) != column.frame_key:
        return False
    now, frame_word = load(tag_in(column, way) + Tag.WORD), cache.state_of(fs, frame)
    if (now ^ word) & ~STANDING:
        return False
    if frame_word & Frame.ACCESSED == 0:
        cache.touch(fs, frame)
    used = now | Cell.AHEAD if is_ahead else now & ~Cell.AHEAD
    if now & Cell.AHEAD == 0 and now & Cell.USES != Cell.USES:  # A prefetch and the read after it are one use.
        used += Cell.USE
    if used != now:
        _replace_word(fs, column, way, now, used)
    return True


@by_team
def take_serials(fs: Fs, wanted: int) -> int:
    """The first of so many serials that no other fill has. One more is left out, so that none follows them."""
    return shuffle(fs, atomic_add(fs.state + State.FILLS, wanted + 1) if leads(fs) else 0, leader(fs))


@by_lane
def _sighting_address(fs: Fs, column: Column, shape: int) -> Address:
    table, size = row_frames.sightings(fs)
    size = min(size, 2 * WAYS * fs.set_count * cells_of(shape), _MOST_SIGHTINGS)
    return table + ((mix(column.key) & HALF_MASK) * size >> HALF_BITS)


@by_lane
def sighting_of(fs: Fs, column: Column, shape: int) -> tuple[Address, int]:
    """Where a miss is counted, and the byte to store there.

    A sighting is a byte: five bits of a hash, and a count. A row's is overwritten after about twice as many misses as
    the cache has cells, so a race loses nothing that lasts.
    """
    address, mark = _sighting_address(fs, column, shape), (1 + ((mix(column.key) & 0xFF) * 31 >> 8)) << 3
    seen = load_byte(address)
    return address, mark | (min((seen & _MOST_USES) + 1, _MOST_USES) if seen & ~_MOST_USES == mark else 0)


@by_lane
def prefetch_for_claim(fs: Fs, column: Column, shape: int) -> None:
    """Start what a claim will load on its way from memory, so that it waits once and not for each in turn."""
    prefetch(_sighting_address(fs, column, shape))
    prefetch(tag_in(column, 0))
    prefetch(tag_in(column, WAYS // 2))
    prefetch(cache.set_field(fs, column.set_index, Set.OWNERS))


@by_lane
def uses_earned(sighting: int) -> int:
    return (sighting & _MOST_USES) * Cell.USE


@by_lane
def _survey(fs: Fs, column: Column, filler: Filler, ageing: int) -> tuple[int, int, int, int]:
    """In one trip, find the best claim to be the victim, which is the lowest, and that cell's word.

    Also return the ways that have cells, and the word of the way that is `ageing`, or 0 if there is none.
    """
    owners, mark = load(cache.set_field(fs, column.set_index, Set.OWNERS)), _mark(column.key) | Cell.BUSY
    ways = cache.ways_with(fs, column.set_index, column.frame_key)
    best, best_word, aged_word = _KEPT << _RANK_SHIFT, 0, 0
    for way in range(WAYS):
        key, word = load(tag_in(column, way) + Tag.KEY), load(tag_in(column, way) + Tag.WORD)
        owner, is_ours = cache.owner_of(owners, way), cache.inode_of(key) == cache.inode_of(column.key)
        is_busy, is_stale = word & Cell.BUSY != 0, word & (Cell.VALID | Cell.EPOCHS) != stamp(filler.epoch)
        is_dirty = word & Cell.DIRTY != 0
        is_old = ((word & Cell.VALID == 0) | (is_ours & is_stale)) & (not is_dirty)
        is_free = (is_old | ((owner != 0) & (not is_ours))) & (not is_busy)
        rank = _FREE + (0 if owner else 1) if is_free else _LIVE + (word & STANDING) + (1 if is_dirty else 0)
        youth = SERIAL_MASK if is_busy else (serial_of(word) - filler.serial - _LEEWAY) & SERIAL_MASK
        if ((owner != 0) & (owner != filler.owner)) | (word & Cell.STUCK != 0):
            rank = _KEPT
        if (key == column.key) | (word & (Cell.SERIALS | Cell.BUSY) == mark):
            rank, youth = _PRESENT, 0 if is_dirty else 1  # As for `find`.
        claim = (rank if ways >> way & 1 else _KEPT) << _RANK_SHIFT | youth << WAY_BITS | way
        if claim < best:
            best, best_word = claim, word
        aged_word = word if way == ageing else aged_word
    return best, best_word, ways, aged_word if ways >> (ageing & (WAYS - 1)) & 1 else 0


@by_lane
def _need(rank: int, filler: Filler) -> int:
    uses = filler.standing & Cell.USES
    if rank < _LIVE or rank == _KEPT:
        return Need.ANY + 0 if rank == _KEPT else Need.NONE + 0
    if filler.owner and filler.standing == 0:
        return Need.UNUSED + 0
    return Need.RETURNED + 0 if uses > Cell.USE else Need.ROOM + 0


@by_lane
def _busy_word(column: Column, epoch: int, standing: int) -> int:
    return _mark(column.key) | stamp(epoch) | (standing & STANDING) | Cell.BUSY


@by_lane
def try_seize(fs: Fs, frame: int, frame_key: int, tag: Address, word: int, busy_word: int) -> bool:
    """Make a cell BUSY if it still has this word, and take a reference to its frame."""
    if not row_frames.try_ref(fs, frame, frame_key):
        return False
    is_seized = atomic_cas_acquire(tag + Tag.WORD, word, busy_word) == word
    if not is_seized:
        cache.change(fs, frame, -Frame.REF)
    return is_seized


@by_lane
def let_go(fs: Fs, frame: int, tag: Address) -> None:
    """Undo `try_seize` of a cell that was DIRTY, and whose bytes are as they were."""
    atomic_and(tag + Tag.WORD, ~Cell.BUSY)
    cache.unref(fs, frame)


@by_lane
def claim(fs: Fs, column: Column, filler: Filler, refills: bool) -> int:
    """Take a cell as BUSY and return its way; or return NONE if the bytes are not to be cached, or CONTENDED.

    The result is PENDING if another lane is filling a cell with these bytes, or has done so. But this one `refills` a
    ready cell all the same, if it says so, as a writer does.
    """
    writes = filler.standing & Cell.DIRTY != 0
    ageing = (mix(column.key + filler.serial) >> 8) & (WAYS * WAYS - 1)  # One time in eight, that is a way.
    best, word, ways, aged = _survey(fs, column, filler, ageing)
    rank, way, standing = best >> _RANK_SHIFT, best & (WAYS - 1), filler.standing
    if rank == _PRESENT:
        if word & Cell.BUSY or (_is_ready(word, filler.epoch) and not refills):
            return PENDING
        if word & Cell.DIRTY and not writes:
            return NONE
        standing = max(standing & Cell.USES, word & Cell.USES) | (standing & Cell.AHEAD)
    elif ways != _ALL_WAYS and (rank >= _LIVE or (filler.owner != 0 and rank != _FREE)):
        need = _need(rank, filler)
        outcome = row_frames.take_frame(fs, column.set_index, column.frame_key, filler.owner, ways, need)
        if outcome != NONE:
            return outcome if outcome == CONTENDED else outcome + CLEAN_FRAME
    if rank == _KEPT or word & Cell.BUSY:  # The next coldest cell is worth more than this row.
        return PENDING if writes and rank != _KEPT else NONE
    frame, tag, is_dirty = frame_in(column, way), tag_in(column, way), word & Cell.DIRTY != 0
    busy = word | Cell.BUSY if is_dirty else _busy_word(column, filler.epoch, standing)
    if not try_seize(fs, frame, column.frame_key, tag, word, busy):
        return CONTENDED
    if not is_dirty:
        store(tag + Tag.KEY, column.key)  # The request for the bytes releases it to whoever forgets cells.
    elif rank == _PRESENT and load(tag + Tag.KEY) != column.key:  # The survey saw one row's key and the next's word.
        let_go(fs, frame, tag)
        return CONTENDED
    if standing & Cell.AHEAD:
        cache.touch(fs, frame)
    if rank >= _LIVE:
        count(fs, Counter.EVICTIONS, 1)
        if aged & STANDING and aged & Cell.BUSY == 0:
            _replace_word(fs, column, ageing, aged, aged - (Cell.AHEAD if aged & Cell.AHEAD else Cell.USE))
    return way + CLEAN_CELL if is_dirty and rank != _PRESENT else way


@by_lane
def take_over(column: Column, way: int, filler: Filler) -> None:
    """End a claim whose victim has been written back."""
    store(tag_in(column, way) + Tag.WORD, _busy_word(column, filler.epoch, filler.standing))
    fence()  # Whoever sees the new key and forgets the cell must change the new word.
    store(tag_in(column, way) + Tag.KEY, column.key)


@by_lane
def release(fs: Fs, column: Column, way: int, serial: int, is_whole: bool) -> None:
    """After `release_fence`, end the fill of a cell. Pairs with `find`."""
    word = tag_in(column, way) + Tag.WORD
    if not is_whole:
        atomic_and(word, ~Cell.VALID)
    atomic_add_acquire(word, ((serial & SERIAL_MASK) << _SERIAL_SHIFT) - _mark(column.key) - Cell.BUSY)
    cache.change(fs, frame_in(column, way), -Frame.REF)  # Last: the frame may now change hands.


@by_lane
def forget_cell(fs: Fs, frame: int, frame_key: int, tag: Address) -> None:
    if row_frames.ref(fs, frame, frame_key):
        atomic_and(tag + Tag.WORD, ~Cell.VALID)
        cache.unref(fs, frame)


@by_lane
def _forget_starts(fs: Fs, set_index: int, frame_key: int, ways: int, inode: int, first: int, last: int) -> None:
    """Forget the cells of these ways that begin from `first` to `last`, which are offsets in one page.

    Only a few columns can have them, and the tags of each are loaded in one trip.
    """
    shape, low = row_frames.shape_in(frame_key), cache.key_of(inode, cache.page_number(first))
    cells, step, high = cells_of(shape), row_frames.tag_step_of(fs, shape), low + last - first
    for cell in range(cell_for(fs, first, shape), cell_for(fs, last, shape) + 1):
        tag, found = row_frames.tag_of(fs, set_index * WAYS, shape, cell - cells if cell >= cells else cell), 0
        for way in range(WAYS):
            key = load(tag + way * step + Tag.KEY)
            found |= (1 if (low <= key) & (key <= high) else 0) << way
        found &= ways
        while found:
            forget_cell(fs, set_index * WAYS + first_bit(found), frame_key, tag + first_bit(found) * step)
            found &= found - 1


@by_lane
def forget_bytes(fs: Fs, inode: int, start: int, end: int) -> None:
    """Take VALID from the cells that overlap a range within one page. They begin in that page or in the one before."""
    for page in range(max((start >> fs.page_shift) - 1, 0), (start >> fs.page_shift) + 1):
        set_index, last, left = cache.set_of(fs, inode, page), min(end, (page + 1) << fs.page_shift) - 1, 0
        for way in range(WAYS):
            left |= ((cache.key_in(fs, set_index * WAYS + way) >> 63) & 1) << way
        while left:  # A turn for each size of cell, and most sets have one.
            frame_key = cache.key_in(fs, set_index * WAYS + first_bit(left))
            ways = cache.ways_with(fs, set_index, frame_key)
            first = max(start - row_frames.cell_bytes_of(row_frames.shape_in(frame_key)) + 1, page << fs.page_shift)
            if frame_key < 0 and first <= last:
                _forget_starts(fs, set_index, frame_key, ways, inode, first, last)
            left &= ~ways & (left - 1)


@by_lane
def _forget_in_frame(fs: Fs, frame: int, page_key: int, first_cell: int) -> None:
    """Forget every second cell of a frame that overlaps this page."""
    frame_key, start = cache.key_in(fs, frame), cache.page_number(page_key) << fs.page_shift
    shape = row_frames.shape_in(frame_key) if frame_key < 0 else 0
    for cell in range(first_cell, cells_of(shape), 2):
        tag = row_frames.tag_of(fs, frame, shape, cell)
        key = load(tag + Tag.KEY)
        distance = row_frames.offset_in(frame_key, key) - start
        overlaps = -row_frames.cell_bytes_of(shape) < distance < 1 << fs.page_shift
        if overlaps and cache.inode_of(key) == cache.inode_of(page_key):
            forget_cell(fs, frame, frame_key, tag)


@by_lane
def _set_before(fs: Fs, page_key: int, back: int) -> int:
    return cache.set_of(fs, cache.inode_of(page_key), max(cache.page_number(page_key) - back, 0))


@outlined_by_team
def forget_pages(fs: Fs, page_key: int) -> None:
    """Take VALID from the cells that overlap each per-lane page, unless its key is 0.

    They begin in that page or in the one before, so two lanes look through each frame of those pages' sets.
    """
    any_key = 0
    if page_key:
        for back in range(2):
            first = _set_before(fs, page_key, back) * WAYS
            for way in range(WAYS):
                any_key |= cache.key_in(fs, first + way)
    lanes = ballot(fs, any_key < 0)
    if lanes == 0:
        return
    while lanes:
        its_key = shuffle(fs, page_key, first_bit(lanes))
        lanes &= lanes - 1
        share = place(fs)
        while share < 4 * WAYS:
            frame = _set_before(fs, its_key, share >> (WAY_BITS + 1)) * WAYS + (share & (WAYS - 1))
            _forget_in_frame(fs, frame, its_key, (share >> WAY_BITS) & 1)
            share += width(fs)
    release_fence(fs)
