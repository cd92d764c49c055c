"""Opens by path. Concurrent opens of one path share one request, so a whole grid may open the same file.

An open must see what was written before it began, so it may only join a request that has not been sent yet. Warps meet
at the Opening that their path hashes to, whose word goes round these states:

    IDLE -> PREPARING -> JOINABLE -> SENT -> IDLE

The *sender* takes an idle Opening, writes its path there, and lets others join until it has a slot. A *visitor* keeps
the Opening from being used again while it compares paths, and becomes a *waiter* if it is still joinable when it adds
itself. The sender counts the waiters' opens with its own and leaves the result for them. A warp that finds its path
sent waits for the next round; one that finds another path there goes alone. A sender waits for no waiter.
"""

from gpufs.device.files import lifecycle, paths
from gpufs.device.files.paths import Path
from gpufs.device.layout import OPENING_COUNT, Fs, Opening, State, assert_disjoint
from gpufs.device.rpc import ring, slots
from gpufs.device.rpc.wait import LONGEST_PAUSE_NS, back_off
from gpufs.device.values import Address
from gpufs.device.warp.atomics import atomic_add, atomic_add_acquire, atomic_cas_acquire
from gpufs.device.warp.lanes import sync
from gpufs.device.warp.linkage import by_warp
from gpufs.device.warp.memory import fence, load, load_acquire, store
from gpufs.device.warp.primitives import sleep_ns
from gpufs.device.warp.team import broadcast, leads
from rpc_server.wire.protocol import ACCESS_MASK, O_EXCL, Op

# An Opening's word, from its lowest bits.
_VISITOR = 1
_VISITORS = (1 << 15) - 1
_WAITER_SHIFT = 15
_STEP = 1 << 30
_IDLE, _PREPARING, _JOINABLE, _SENT = 0, _STEP, 2 * _STEP, 3 * _STEP
_STATE = 3 * _STEP
_HASH_SHIFT = 32
assert_disjoint(_VISITORS, _VISITORS << _WAITER_SHIFT, _STATE, paths.HASH_MASK << _HASH_SHIFT)

_ALONE, _SENDER, _WAITER, _LATE = range(4)
_PAUSE_NS = 30_000


@by_warp
def _try_to_take(fs: Fs, opening: Address, seen: int, path: Path, flags: int, path_hash: int) -> bool:
    """Become the sender if the idle word is still `seen`, and make the Opening joinable."""
    won = leads(fs) and atomic_cas_acquire(opening, seen, path_hash << _HASH_SHIFT | _PREPARING) == seen
    if not broadcast(fs, won):
        return False
    paths.put(opening + Opening.PATH, path)
    sync(fs)
    if leads(fs):
        store(opening + Opening.FLAGS, flags)
        store(opening + Opening.LENGTH, path.length)
        fence()  # A visitor must see the path.
        atomic_add(opening, _STEP)
    return True


@by_warp
def _leave(fs: Fs, opening: Address) -> None:
    sync(fs)
    if leads(fs):
        fence()  # We have read the path and the result before the next sender overwrites them.
        atomic_add(opening, -_VISITOR)


@by_warp
def _try_to_join(fs: Fs, opening: Address, path: Path, flags: int) -> int:
    """Visit the Opening, and return this warp's role. A waiter is still a visitor afterwards."""
    role = _LATE
    if broadcast(fs, atomic_add_acquire(opening, _VISITOR) if leads(fs) else 0) & _STATE == _JOINABLE:
        alike = load(opening + Opening.FLAGS) == flags and load(opening + Opening.LENGTH) == path.length
        if not (alike and paths.equal(fs, opening + Opening.PATH, path)):
            role = _ALONE
        elif broadcast(fs, atomic_add(opening, 1 << _WAITER_SHIFT) if leads(fs) else 0) & _STATE == _JOINABLE:
            return _WAITER
    _leave(fs, opening)
    return role


@by_warp
def _find_role(fs: Fs, opening: Address, path: Path, flags: int, path_hash: int) -> int:
    """Wait until this warp is the sender, a waiter or alone. Return which, or an error."""
    since_ns = 0
    while since_ns >= 0:
        seen = broadcast(fs, load(opening) if leads(fs) else 0)
        if seen & (_STATE | _VISITORS) == _IDLE:
            if _try_to_take(fs, opening, seen, path, flags, path_hash):
                if since_ns:
                    sleep_ns(2 * _PAUSE_NS)  # Others waited too: let them wake and join.
                return _SENDER
        elif seen >> _HASH_SHIFT != path_hash:
            return _ALONE
        elif seen & _STATE == _JOINABLE:
            role = _try_to_join(fs, opening, path, flags)
            if role != _LATE:
                return role
        since_ns = back_off(fs, since_ns, _PAUSE_NS)
    return since_ns


@by_warp
def _wait_for_result(fs: Fs, opening: Address) -> int:
    since_ns = 0
    while since_ns >= 0 and broadcast(fs, load_acquire(opening) if leads(fs) else 0) & _STATE != _IDLE:
        since_ns = back_off(fs, since_ns, LONGEST_PAUSE_NS)
    result = load(opening + Opening.RESULT) if since_ns >= 0 else since_ns
    _leave(fs, opening)
    return result


@by_warp
def open_inode(fs: Fs, path: Path, flags: int) -> int:
    """Count one open on the file's inode, and return the inode or an error."""
    path_hash = paths.hash_of(fs, path, flags)
    opening = fs.state + State.OPENINGS + path_hash % OPENING_COUNT * Opening.BYTES
    role = _ALONE if flags & O_EXCL else _find_role(fs, opening, path, flags, path_hash)  # Only one may win.
    if role < 0:
        return role
    if role == _WAITER:
        return _wait_for_result(fs, opening)
    slot = slots.claim_for_metadata(fs)
    opens = 1
    if role == _SENDER:
        opens += (broadcast(fs, atomic_add_acquire(opening, _STEP) if leads(fs) else 0) >> _WAITER_SHIFT) & _VISITORS
    if slot >= 0:
        paths.put(slots.metadata_staging(fs, slot), path)
    inode, version, size = ring.take_results(fs, ring.exchange(fs, slot, Op.OPEN, flags, path.length))
    if inode >= 0:
        inode = lifecycle.hold(fs, inode, version, size, opens, opens if flags & ACCESS_MASK else 0)
    if role == _SENDER and leads(fs):
        store(opening + Opening.RESULT, inode)
        fence()  # A waiter must see the result, and the inode as `hold` left it.
        atomic_add(opening, -_SENT)
    return inode
