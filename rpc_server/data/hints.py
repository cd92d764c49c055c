"""Hints, passed on to Linux as POSIX_FADV_WILLNEED, or to a fetching store.

Either can wait, so it takes a job. Hints get a small share of the jobs; those that must wait for one stay in their
ring, where newer ones may overwrite them.
"""

from rpc_server.data import jobs
from rpc_server.data.handles import borrow, give_back, handle_of, known_of, reads_directly, source_of
from rpc_server.data.requests import Read
from rpc_server.data.rings import NONE, peek_hint
from rpc_server.data.worker_state import Handle, Source, Total, Worker
from rpc_server.wire import protocol
from rpc_server.wire.native import Address, add, get, inner, load, put, store
from rpc_server.wire.protocol import Extent

HINT_JOBS = 16
PIECE_BYTES = 128 << 10  # Linux cuts one call short at the disk's read-ahead size, which is this by default.


@inner
def _borrow_if_hinted(worker: Address, inode: int) -> bool:
    """Borrow an inode, and say whether it is open and a hint can speed its reads."""
    if borrow(worker, inode, False) < 0:
        return False
    if source_of(worker, inode) == Source.HOST_FILE and get(worker + Worker.RUNNER):
        return not reads_directly(handle_of(worker, inode), known_of(worker, inode))
    return source_of(worker, inode) == Source.FETCHING


@inner
def _take(worker: Address) -> bool:
    """Move along the ring, if it has anything new. A valid hint becomes the one in hand."""
    place, word = peek_hint(worker)
    if word == NONE:
        return False
    fields, sequence, units = load(place + 8), word >> protocol.SEQUENCE_SHIFT, word & protocol.LOW_MASK
    overwritten = (sequence - (get(worker + Worker.HINT_HEAD) + 1)) & protocol.SEQUENCE_MASK
    if overwritten:  # Go on from the oldest that may be left.
        store(worker + Worker.HINT_HEAD, (sequence - protocol.HINT_ENTRIES) & protocol.SEQUENCE_MASK)
        add(worker + Worker.TOTALS + Total.HINTS_DROPPED, overwritten - protocol.HINT_ENTRIES + 1)
        return True
    store(worker + Worker.HINT_HEAD, sequence)
    inode, offset = fields & Extent.INODE_MASK, (fields >> Extent.LENGTH_SHIFT) << protocol.HINT_UNIT_SHIFT
    is_whole = load(place) == word and offset >= 0 and 0 < units <= protocol.MAX_HINT_UNITS
    if is_whole and _borrow_if_hinted(worker, inode):
        put(worker + Worker.HINT_INODE, inode)
        put(worker + Worker.HINT_OFFSET, offset)
        put(worker + Worker.HINT_END, offset + (units << protocol.HINT_UNIT_SHIFT))
        add(worker + Worker.TOTALS + Total.HINTS, 1)
    else:
        add(worker + Worker.TOTALS + Total.HINTS_DROPPED, 1)
    return True


@inner
def hint_now(worker: Address, inode: int, offset: int, length: int) -> None:
    """Queue a hint for the borrowed inode, if a job is free."""
    if get(worker + Worker.FREE_JOBS):
        handle, job = handle_of(worker, inode), jobs.take_first(worker + Worker.FREE_JOBS)
        jobs.start(worker, job, handle, Read(load(handle + Handle.READ_FD), 0, length, offset))


@inner
def _queue_piece(worker: Address) -> None:
    inode, offset = get(worker + Worker.HINT_INODE), get(worker + Worker.HINT_OFFSET)
    if not _borrow_if_hinted(worker, inode):
        put(worker + Worker.HINT_END, 0)
        return
    length = min(get(worker + Worker.HINT_END) - offset, PIECE_BYTES)
    hint_now(worker, inode, offset, length)
    add(worker + Worker.HINT_OFFSET, length)


@inner
def follow_hints(worker: Address) -> bool:
    """Take a few steps that do not wait, and say whether there was any to take."""
    steps = 0
    while steps < 2 * HINT_JOBS and get(worker + Worker.HINT_JOBS) < HINT_JOBS and get(worker + Worker.FREE_JOBS):
        if get(worker + Worker.HINT_OFFSET) < get(worker + Worker.HINT_END):
            _queue_piece(worker)
        elif not _take(worker):
            break
        steps += 1
    if steps:
        give_back(worker)
        jobs.submit(worker)
    return steps > 0
