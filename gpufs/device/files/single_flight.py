"""Opens by path. Concurrent opens of one path share one request, so a whole grid may open the same file.

An open must see what was written before it began, so it may only join a request that has not been sent yet. Warps
gather at the gate that their path hashes to, whose word goes round these states:

    IDLE -> PREPARING -> BOARDING -> SENT -> IDLE

The *leader* takes an idle gate, writes its path there, and lets others board until it has a slot. A *visitor* keeps
the gate from being used again while it compares paths, and becomes a *rider* if the gate is still boarding when it adds
itself. The leader counts the riders' opens with its own and leaves the result at the gate. A warp that finds its path
sent waits for the next round; one that finds another path there goes alone. A leader waits for no rider.
"""

from gpufs.device.files import lifecycle, paths
from gpufs.device.layout import GATE_COUNT, Fs, Gate, State
from gpufs.device.rpc import ring
from gpufs.device.rpc.wait import LONGEST_PAUSE_NS, back_off
from gpufs.device.warp.linkage import device
from gpufs.device.warp.primitives import (
    Address,
    atomic_add,
    atomic_add_acquire,
    atomic_cas_acquire,
    fence,
    load,
    load_acquire,
    sleep_ns,
    store,
    sync,
)
from gpufs.device.warp.team import leads, share
from rpc_server.wire.protocol import ACCESS_MASK, O_EXCL, Op

# A gate's word, from its lowest bits.
_VISITOR = 1
_VISITORS = (1 << 15) - 1
_RIDER_SHIFT = 15
_STEP = 1 << 30
_IDLE, _PREPARING, _BOARDING, _SENT = 0, _STEP, 2 * _STEP, 3 * _STEP
_STATE = 3 * _STEP
_HASH_SHIFT = 32

_ALONE, _LEADER, _RIDER, _LATE = range(4)
_PAUSE_NS = 30_000


@device
def _try_to_lead(fs: Fs, gate: Address, seen: int, path: Address, length: int, flags: int, path_hash: int) -> bool:
    """Per warp."""
    if not share(
        fs, atomic_cas_acquire(gate, seen, path_hash << _HASH_SHIFT | _PREPARING) == seen if leads(fs) else False
    ):
        return False
    paths.put(gate + Gate.PATH, path, length)
    sync(fs)
    if leads(fs):
        store(gate + Gate.FLAGS, flags)
        store(gate + Gate.LENGTH, length)
        fence()  # A visitor must see the path.
        atomic_add(gate, _STEP)
    return True


@device
def _leave(fs: Fs, gate: Address) -> None:
    """Per warp."""
    sync(fs)
    if leads(fs):
        fence()  # We have read the path and the result before the next leader overwrites them.
        atomic_add(gate, -_VISITOR)


@device
def _try_to_board(fs: Fs, gate: Address, path: Address, length: int, flags: int) -> int:
    """Per warp. A rider is still a visitor afterwards."""
    role = _LATE
    if share(fs, atomic_add_acquire(gate, _VISITOR) if leads(fs) else 0) & _STATE == _BOARDING:
        alike = load(gate + Gate.FLAGS) == flags and load(gate + Gate.LENGTH) == length
        if not (alike and paths.equal(fs, gate + Gate.PATH, path, length)):
            role = _ALONE
        elif share(fs, atomic_add(gate, 1 << _RIDER_SHIFT) if leads(fs) else 0) & _STATE == _BOARDING:
            return _RIDER
    _leave(fs, gate)
    return role


@device
def _approach(fs: Fs, gate: Address, path: Address, length: int, flags: int, path_hash: int) -> int:
    """Per warp. This warp's role, or an error."""
    since_ns = 0
    while since_ns >= 0:
        seen = share(fs, load(gate) if leads(fs) else 0)
        if seen & (_STATE | _VISITORS) == _IDLE:
            if _try_to_lead(fs, gate, seen, path, length, flags, path_hash):
                if since_ns:
                    sleep_ns(2 * _PAUSE_NS)  # Others waited too: let them wake and board.
                return _LEADER
        elif seen >> _HASH_SHIFT != path_hash:
            return _ALONE
        elif seen & _STATE == _BOARDING:
            role = _try_to_board(fs, gate, path, length, flags)
            if role != _LATE:
                return role
        since_ns = back_off(fs, since_ns, _PAUSE_NS)
    return since_ns


@device
def _ride(fs: Fs, gate: Address) -> int:
    """Per warp. The leader's result."""
    since_ns = 0
    while since_ns >= 0 and share(fs, load_acquire(gate) if leads(fs) else 0) & _STATE != _IDLE:
        since_ns = back_off(fs, since_ns, LONGEST_PAUSE_NS)
    result = load(gate + Gate.RESULT) if since_ns >= 0 else since_ns
    _leave(fs, gate)
    return result


@device
def open_inode(fs: Fs, path: Address, length: int, flags: int) -> int:
    """Per warp. Count one open on the file's inode, and return the inode or an error."""
    path_hash = paths.hash_of(fs, path, length, flags)
    gate = fs.state + State.GATES + path_hash % GATE_COUNT * Gate.BYTES
    role = _ALONE if flags & O_EXCL else _approach(fs, gate, path, length, flags, path_hash)  # Only one may win.
    if role < 0:
        return role
    if role == _RIDER:
        return _ride(fs, gate)
    slot = ring.claim_metadata_slot(fs)
    opens = 1
    if role == _LEADER:
        opens += share(fs, atomic_add_acquire(gate, _STEP) if leads(fs) else 0) >> _RIDER_SHIFT & _VISITORS
    if slot >= 0:
        paths.put(ring.metadata_staging(fs, slot), path, length)
    inode, version, size = ring.call(fs, slot, Op.OPEN, flags, length)
    if inode >= 0:
        inode = lifecycle.hold(fs, inode, version, size, opens, opens if flags & ACCESS_MASK else 0)
    if role == _LEADER and leads(fs):
        store(gate + Gate.RESULT, inode)
        fence()  # A rider must see the result, and the inode as `hold` left it.
        atomic_add(gate, -_SENT)
    return inode
