"""The page cache's index: sets of WAYS frames, each with a key, a word, and a page of bytes.

A frame's word holds:

- REFS: warps that are copying out of it. While there is one, it keeps its key and is not filled again.
- VIEWS: mappings of it. While there is one its key stays, but it may be filled again.
- VALID and an epoch: its bytes are the file's, for a call that began in that epoch of the file.
- SWEPT: it is stale whatever its epoch, until it is filled again. Any lane may set this: see `sweeps`.
- BUSY: one lane owns it, and may change its key, its bytes and its epoch.
- DIRTY: it has bytes that the host has not, which its mask marks, and cannot be given another key. Readers ignore BUSY,
  so a write or a write-back delays none of them.
- STUCK: its write-back failed, so eviction leaves it to the next flush.
- ACCESSED: it was used since the set's CLOCK hand last passed.

A frame with a negative key holds rows in place of a page: see `row_frames`. It is never VALID or DIRTY, and counts its
dirty cells where a page has its epoch. A page can take it as it would any frame, unless its way is reserved.

A set's lock is held to give a frame a new key, which keeps a key from being in two frames.

Nothing here waits. Locks and frames are only tried, and a lane that fails gets PENDING. A holder of a reference or a
set's lock waits for nothing, and a holder of BUSY only for the server, so a later try succeeds.
"""

from gpufs.device.layout import MAX_OWNER, OWNER_BITS, PAGE_BITS, SET_BYTES, WAY_BITS, WAYS, Counter, Frame, Fs, Set
from gpufs.device.values import DIRTY_VICTIM, NONE, PENDING, SET_BLOCKED, SET_BUSY, Address
from gpufs.device.warp.atomics import (
    atomic_add,
    atomic_add_acquire,
    atomic_and,
    atomic_cas_acquire,
    atomic_or,
    atomic_or_acquire,
)
from gpufs.device.warp.lanes import ballot, first_bit, lane_id, shuffle
from gpufs.device.warp.linkage import by_lane, by_warp
from gpufs.device.warp.memory import fence, load, match_pair, prefetch, store
from gpufs.device.warp.primitives import WORD_BYTES, multiply_high
from gpufs.device.warp.team import broadcast, count, leads

_HASH_BITS = 31
_HASH_MASK = (1 << _HASH_BITS) - 1
_PRESENT, _DIRTY, _RECENT, _IN_USE_NOW, _KEPT = -1, WAYS, 2 * WAYS, 3 * WAYS, 4 * WAYS  # See `_claim_of`.
_HAND_SHIFT = 32  # A set's word is its hand above a count of tries at its lock, which is 0 while the lock is free.
_IN_USE = Frame.REFS | Frame.BUSY
_STAMP = Frame.VALID | Frame.EPOCHS | Frame.SWEPT
_EPOCH_MASK = Frame.EPOCHS // Frame.EPOCH


@by_lane
def key_of(inode: int, page: int) -> int:
    return (inode + 1) << PAGE_BITS | page


@by_lane
def inode_of(key: int) -> int:
    return (key >> PAGE_BITS) - 1


@by_lane
def page_number(key: int) -> int:
    return key & ((1 << PAGE_BITS) - 1)


@by_lane
def set_of(fs: Fs, inode: int, page: int) -> int:
    """The set of a page. Each run of `set_count` pages covers every set once, so a file that fits stays."""
    run = multiply_high(page << 2, fs.set_inverse)  # The quotient, or one less.
    if page - run * fs.set_count >= fs.set_count:
        run += 1
    mixed = (inode * 0x61C88647 + (run & _HASH_MASK) * 0x2C1B3C6D) & _HASH_MASK
    mixed = ((mixed ^ (mixed >> 15)) * 0x297A2D39) & _HASH_MASK
    set_index = page - run * fs.set_count + ((mixed * fs.set_count) >> _HASH_BITS)
    return set_index - fs.set_count if set_index >= fs.set_count else set_index


@by_lane
def key_address(fs: Fs, frame: int) -> Address:
    return fs.frames + (frame >> WAY_BITS) * SET_BYTES + (frame & (WAYS - 1)) * WORD_BYTES


@by_lane
def word_address(fs: Fs, frame: int) -> Address:
    return key_address(fs, frame) + WAYS * WORD_BYTES


@by_lane
def set_field(fs: Fs, set_index: int, offset: int) -> Address:
    return fs.sets + set_index * Set.BYTES + offset


@by_lane
def key_in(fs: Fs, frame: int) -> int:
    return load(key_address(fs, frame))


@by_lane
def state_of(fs: Fs, frame: int) -> int:
    return load(word_address(fs, frame))


@by_lane
def change(fs: Fs, frame: int, amount: int) -> int:
    """Add to the fields of a frame's word that this lane owns, and return the old word."""
    return atomic_add(word_address(fs, frame), amount)


@by_lane
def page_of(fs: Fs, frame: int) -> Address:
    return fs.pages + (frame << fs.page_shift)


@by_lane
def _stamp(epoch: int) -> int:
    """The bits of a frame that is good for this epoch, which is even."""
    return Frame.VALID | (((epoch >> 1) & _EPOCH_MASK) * Frame.EPOCH)


@by_lane
def is_ready(word: int, epoch: int) -> bool:
    return word & _STAMP == _stamp(epoch)


@by_lane
def has_dirty_cells(word: int) -> bool:
    return (word & Frame.VALID == 0) & (word & Frame.EPOCHS != 0)


@by_lane
def holds_dirty(word: int) -> bool:
    """Whether a frame has to be written back before it can have another key."""
    return (word & Frame.DIRTY != 0) | has_dirty_cells(word)


@by_lane
def ways_with(fs: Fs, set_index: int, key: int) -> int:
    """A bit for each way that had this key a moment ago."""
    prefetch(word_address(fs, set_index * WAYS))  # Whatever we find, the words are needed next.
    matches = 0
    for pair in range(WAYS // 2):
        matches |= match_pair(fs.frames + set_index * SET_BYTES + pair * 2 * WORD_BYTES, key) << (2 * pair)
    return matches


@by_lane
def find(fs: Fs, set_index: int, key: int) -> int:
    """The frame that had this key a moment ago, or NONE."""
    matches = ways_with(fs, set_index, key)
    return set_index * WAYS + first_bit(matches) if matches else NONE


@by_lane
def touch(fs: Fs, frame: int) -> None:
    atomic_or(word_address(fs, frame), Frame.ACCESSED)


@by_lane
def find_dirty(fs: Fs, inode: int, page: int) -> int:
    """The frame in which this page was dirty a moment ago, and neither STUCK nor mapped; or NONE."""
    frame = find(fs, set_of(fs, inode, page), key_of(inode, page))
    is_dirty = frame != NONE and state_of(fs, frame) & (Frame.DIRTY | Frame.STUCK | Frame.VIEWS) == Frame.DIRTY
    return frame if is_dirty else NONE


@by_lane
def count_mapped(fs: Fs, set_index: int, but: int) -> int:
    """Count the set's frames that have a view, but for one frame or NONE."""
    mapped = 0
    for way in range(WAYS):
        frame = set_index * WAYS + way
        mapped += 1 if state_of(fs, frame) & Frame.VIEWS and frame != but else 0
    return mapped


@by_lane
def try_ref_once(fs: Fs, frame: int, key: int, epoch: int) -> bool:
    """Take a reference to a frame if it is ready. Pairs with `release`. Any further try must be `try_ref`."""
    word = word_address(fs, frame)
    seen = atomic_add_acquire(word, Frame.REF)
    if not is_ready(seen, epoch) or key_in(fs, frame) != key:
        atomic_add(word, -Frame.REF)
        return False
    if not seen & Frame.ACCESSED:
        touch(fs, frame)
    return True


@by_lane
def try_ref(fs: Fs, frame: int, key: int, epoch: int) -> bool:
    """`try_ref_once` after a look, since the brief references of warps that poll would starve one that must claim."""
    return is_ready(state_of(fs, frame), epoch) and try_ref_once(fs, frame, key, epoch)


@by_lane
def unref(fs: Fs, frame: int) -> None:
    """Drop a reference, after `sync`."""
    fence()  # The warp has read the page before the next owner overwrites it.
    atomic_add(word_address(fs, frame), -Frame.REF)


@by_lane
def seize(fs: Fs, frame: int, seen: int) -> bool:
    """Make the frame BUSY and not VALID, if its word is still `seen`."""
    seized = (seen & ~_STAMP) | Frame.BUSY | Frame.ACCESSED | Frame.KEYED
    return atomic_cas_acquire(word_address(fs, frame), seen, seized) == seen


@by_lane
def owner_of(owners: int, way: int) -> int:
    """The number of the array that has reserved a way, or 0, by its set's OWNERS."""
    return (owners >> (way * OWNER_BITS)) & MAX_OWNER


@by_lane
def _claim_of(fs: Fs, set_index: int, way: int, owners: int, key: int, hand: int) -> tuple[int, int]:
    """A way's claim to be the victim, and its frame's word.

    A claim is the way's distance from the hand, plus a penalty if it is dirty or used. The lowest one wins.
    """
    keys = key_address(fs, set_index * WAYS)
    its_key, word = load(keys + way * WORD_BYTES), load(keys + (WAYS + way) * WORD_BYTES)
    claim = (way - hand) & (WAYS - 1)
    if word & Frame.ACCESSED:
        claim += _RECENT
    elif holds_dirty(word):
        claim += _DIRTY
    if word & _IN_USE:
        claim = _IN_USE_NOW
    if (word & (Frame.VIEWS | Frame.STUCK)) | ((its_key >> 63) & owner_of(owners, way)):
        claim = _KEPT
    return _PRESENT if its_key == key else claim, word


@by_lane
def _survey(fs: Fs, set_index: int, key: int, hand: int) -> tuple[int, int, int]:
    """Find the best claim to be the victim, that frame's word, and the ACCESSED ways."""
    owners = load(set_field(fs, set_index, Set.OWNERS))
    best = _KEPT
    best_word = 0
    used = 0
    for way in range(WAYS):
        claim, word = _claim_of(fs, set_index, way, owners, key, hand)
        if word & Frame.ACCESSED:
            used |= 1 << way
        if claim < best:
            best, best_word = claim, word
    return best, best_word, used


@by_warp
def _survey_together(fs: Fs, set_index: int, key: int, hand: int) -> tuple[int, int, int]:
    """`_survey` by a lane for each way. The results are the leader's."""
    claim, word = _KEPT, 0
    if lane_id() < WAYS:
        claim, word = _claim_of(fs, set_index, lane_id(), load(set_field(fs, set_index, Set.OWNERS)), key, hand)
    for step in range(WAY_BITS):
        claim = min(claim, shuffle(fs, claim, lane_id() ^ (1 << step)))
    return claim, shuffle(fs, word, (hand + claim) & (WAYS - 1)), ballot(fs, word & Frame.ACCESSED)


@by_lane
def _sweep(fs: Fs, set_index: int, hand: int, claim: int, used: int) -> None:
    """With the set's lock, take ACCESSED from these ways, as far as the hand passed them on its way to the victim."""
    passed = ((1 << min(claim, WAYS)) - 1) << hand
    used &= passed | passed >> WAYS
    while used:
        atomic_and(word_address(fs, set_index * WAYS + first_bit(used)), ~Frame.ACCESSED)
        used &= used - 1


@by_lane
def try_lock(fs: Fs, set_index: int) -> int:
    """Take a set's lock, and return its hand; or return PENDING."""
    seen = atomic_add_acquire(set_field(fs, set_index, Set.LOCK), 1)
    return PENDING if seen & ((1 << _HAND_SHIFT) - 1) else seen >> _HAND_SHIFT


@by_lane
def unlock(fs: Fs, set_index: int, hand: int) -> None:
    fence()  # The next holder must see any new key.
    store(set_field(fs, set_index, Set.LOCK), hand << _HAND_SHIFT)


@by_lane
def _take_victim(fs: Fs, set_index: int, key: int, hand: int, survey: tuple[int, int, int]) -> int:
    """With the set's lock, give its victim this key and return it as BUSY; or unlock the set and return why not."""
    claim, word, used = survey
    way = (hand + claim) & (WAYS - 1)
    frame = set_index * WAYS + way
    if not (_PRESENT < claim < _IN_USE_NOW and not holds_dirty(word) and seize(fs, frame, word)):
        unlock(fs, set_index, hand)
        if claim >= _IN_USE_NOW:
            return SET_BUSY if claim == _IN_USE_NOW else SET_BLOCKED
        return DIRTY_VICTIM if claim != _PRESENT and holds_dirty(word) else PENDING
    store(key_address(fs, frame), key)
    _sweep(fs, set_index, hand, claim, used & ~(1 << way))
    if word & Frame.KEYED:
        count(fs, Counter.EVICTIONS, 1)
    return frame


@by_lane
def _insert(fs: Fs, set_index: int, key: int) -> int:
    """Give the set's victim this key, and return it as BUSY with the set still locked; or return why not."""
    hand = try_lock(fs, set_index)
    return PENDING if hand == PENDING else _take_victim(fs, set_index, key, hand, _survey(fs, set_index, key, hand))


@by_warp
def insert_together(fs: Fs, set_index: int, key: int) -> int:
    """`_insert` one key for a whole warp, whose leader then has the frame and the lock."""
    hand = broadcast(fs, try_lock(fs, set_index) if leads(fs) else 0)
    if hand == PENDING:
        return PENDING
    survey = _survey_together(fs, set_index, key, hand)
    return broadcast(fs, _take_victim(fs, set_index, key, hand, survey) if leads(fs) else 0)


@by_lane
def finish_insert(fs: Fs, frame: int) -> None:
    """Unlock the set of a frame that was claimed for a new key, and move its hand past the frame."""
    unlock(fs, frame >> WAY_BITS, (frame + 1) & (WAYS - 1))


@by_lane
def claim_to_fill(fs: Fs, set_index: int, frame: int, key: int, epoch: int) -> int:
    """Take a frame with this key and no references as BUSY, and return it or why not. `frame` is what `find` gave.

    If that was NONE and a frame is claimed, its set stays locked until `finish_insert`, with no wait in between.
    A stale frame is filled again in place: with the epoch in the key, dirty bytes would be left under an old one.
    """
    if frame == NONE:
        return _insert(fs, set_index, key)
    seen = state_of(fs, frame)
    if seen & _IN_USE or is_ready(seen, epoch) or key_in(fs, frame) != key or not seize(fs, frame, seen):
        return PENDING
    if key_in(fs, frame) != key:
        release(fs, frame, 0)
        return PENDING
    return frame


@by_lane
def try_own(fs: Fs, frame: int, key: int, needed: int) -> bool:
    """Take BUSY on a frame as it is, if it has this key and these bits."""
    seen = atomic_or_acquire(word_address(fs, frame), Frame.BUSY)
    if seen & Frame.BUSY:
        return False
    if seen & needed != needed or key_in(fs, frame) != key:
        release(fs, frame, 0)
        return False
    return True


@by_lane
def try_outdate(fs: Fs, inode: int, page: int) -> bool:
    """Have a page fetched again before it is next read. Return False if it is BUSY, and so may be getting old bytes."""
    frame = find(fs, set_of(fs, inode, page), key_of(inode, page))
    if frame == NONE or state_of(fs, frame) & (Frame.VALID | Frame.BUSY) == 0:
        return True
    if not try_own(fs, frame, key_of(inode, page), 0):
        return False
    release(fs, frame, -(state_of(fs, frame) & _STAMP))
    return True


@by_lane
def claim_to_write(fs: Fs, set_index: int, key: int) -> int:
    """Take a frame with this key as BUSY, and return it or why not."""
    frame = find(fs, set_index, key)
    if frame != NONE:
        return frame if try_own(fs, frame, key, 0) else PENDING
    frame = _insert(fs, set_index, key)
    if frame >= 0:
        finish_insert(fs, frame)
    return frame


@by_lane
def dirty_victim(fs: Fs, set_index: int) -> int:
    """The frame that has to be written back before this set can take a new key, or NONE."""
    hand = load(set_field(fs, set_index, Set.LOCK)) >> _HAND_SHIFT
    claim, word, _ = _survey(fs, set_index, NONE, hand)
    return set_index * WAYS + ((hand + claim) & (WAYS - 1)) if claim < _IN_USE_NOW and holds_dirty(word) else NONE


@by_lane
def next_dirty(fs: Fs, set_index: int, first_key: int, end_key: int) -> tuple[int, int]:
    """The set's dirty frame with the lowest key in this range, or NONE; and that key."""
    frame = NONE
    for way in range(WAYS):
        key = key_in(fs, set_index * WAYS + way)
        if state_of(fs, set_index * WAYS + way) & Frame.DIRTY and first_key <= key < end_key:
            frame, end_key = set_index * WAYS + way, key
    return frame, end_key


@by_lane
def validation(word: int, epoch: int) -> int:
    """What `release` must add to make a frame that has this word good for this epoch."""
    return _stamp(epoch) - (word & _STAMP)


@by_lane
def release(fs: Fs, frame: int, amount: int) -> None:
    """Give up BUSY, and add to the word. After `release_fence` if anything was changed: the next user must see it."""
    change(fs, frame, amount - Frame.BUSY)
