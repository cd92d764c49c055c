"""The client's end of the rings that `rpc_server.wire.protocol` lays out.

A team claims a slot, fills it, submits it, waits, uses what came back, and releases the slot.

Metadata requests, reads and writes each have a pool of slots, so none can take the others'. A pool admits as many warps as it
has slots, in the order of their arrival, and an admitted warp then finds a free one: no warp starves, and a request
that takes long delays no other's claim. A holder of a slot waits only for the server.

A *long* read, which fills over half a slot, is admitted as if its pool were smaller, and short ones may pass it. A
stream so keeps to staging that fits the CPU's cache, where the server fills it much faster. Short reads need all the
slots to hide their round trips.

After an error from a claim or `wait` the mount has failed, and the slot must not be released: the server may
still write to it. Recovery frees it.
"""

from gpufs.device.layout import LINE_BYTES, TAKEN, Counter, Fs, Pool, State
from gpufs.device.rpc.wait import LONGEST_PAUSE_NS, claim_any, pause
from gpufs.device.warp.linkage import device
from gpufs.device.warp.primitives import (
    WORD_BYTES,
    Address,
    atomic_add,
    atomic_cas_acquire,
    ballot,
    clock_ns,
    lane_id,
    load,
    load_host,
    load_host_acquire,
    remainder,
    shuffle,
    store,
    store_host_pair,
    store_host_release,
    sync,
    warp_id,
)
from gpufs.device.warp.team import count, leader, leads, release_fence, share
from rpc_server.wire.protocol import (
    HINT_ENTRIES,
    HINT_RING_BYTES,
    HINT_UNIT_SHIFT,
    MAX_HINT_UNITS,
    MAX_SLOTS,
    METADATA_SLOTS,
    METADATA_STAGE_BYTES,
    RING_BYTES,
    SEQUENCE_MASK,
    SEQUENCE_SHIFT,
    SLOT_BYTES,
    WRITE_SLOTS,
    Area,
    Extent,
    Op,
    Slot,
    Status,
    staging_stride,
)

_staging_stride = device(staging_stride)
_QUEUE_STEP_NS = 64  # No queue moves faster, so a warp that sleeps this long for each one ahead is never late.


@device
def _admit(fs: Fs, pool: Address, room: int, turn: int, released: int) -> int:
    """Per lane. Wait for a turn, and return the slot to look at first, or an error."""
    since_ns = 0
    while turn - released >= room:
        pause_ns = min((turn - released - room + 1) * _QUEUE_STEP_NS, LONGEST_PAUSE_NS)
        since_ns = pause(fs, since_ns, pause_ns, pause_ns, False)
        if since_ns < 0:
            return since_ns
        released = load(pool + Pool.RELEASED)
    # Under a light load this keeps to the first few slots, and so to a few workers that are awake.
    return ((turn & 0xFFFF) * 0x9E37 & 0xFFFF) * (max(turn - released, 0) + 1) >> 16


@device
def _claim(fs: Fs, pool: Address, first: int, size: int, most: int) -> int:
    """One of `size` slots, with admission as if there were at `most` so many."""
    room = min(size, most)
    table = fs.state + State.SLOTS + first * WORD_BYTES
    index = 0
    taken = False
    if leads(fs):
        released = load(pool + Pool.RELEASED)
        turn = atomic_add(pool + Pool.ASKED, 1)
        taken = atomic_cas_acquire(table, 0, TAKEN) == 0  # All in one trip: a lone warp has no need to search.
        if taken and turn - released >= room:
            atomic_add(table, -TAKEN)  # It is not our turn. An atomic passes the last holder's release on.
            taken = False
        index = 0 if taken else _admit(fs, pool, room, turn, released)
    if ballot(fs, taken):
        sync(fs)
        return first
    index = shuffle(fs, index, leader(fs))
    if index >= 0:
        index = claim_any(fs, table, size, index)
    return index if index < 0 else first + index


@device
def claim_read_slot(fs: Fs, size_bytes: int) -> int:
    """Per team. A slot for a request of about this size, or an error."""
    most = load(fs.state + State.LONG_READ_SLOTS) if size_bytes > fs.stage_bytes >> 1 else MAX_SLOTS
    return _claim(fs, fs.state + State.READ_POOL, METADATA_SLOTS, fs.slots, most)


@device
def claim_write_slot(fs: Fs) -> int:
    """Per team. A slot, or an error."""
    return _claim(fs, fs.state + State.WRITE_POOL, METADATA_SLOTS + fs.slots, min(fs.slots, WRITE_SLOTS), MAX_SLOTS)


@device
def claim_metadata_slot(fs: Fs) -> int:
    """Per warp. A slot for a metadata request, or an error."""
    return _claim(fs, fs.state + State.METADATA_POOL, 0, min(fs.slots, METADATA_SLOTS), MAX_SLOTS)


@device
def release_slot(fs: Fs, slot: int) -> None:
    """Per team, after `release_fence`: every lane has read its staging before the next holder lets the server overwrite it."""
    if leads(fs):
        store(fs.state + State.SLOTS + slot * WORD_BYTES, 0)
        pool = (
            State.METADATA_POOL
            if slot < METADATA_SLOTS
            else State.READ_POOL
            if slot < METADATA_SLOTS + fs.slots
            else State.WRITE_POOL
        )
        atomic_add(fs.state + pool + Pool.RELEASED, 1)


@device
def _field(fs: Fs, slot: int, field: int) -> Address:
    return fs.host + Area.SLOTS + slot * SLOT_BYTES + field


@device
def staging_offset(fs: Fs, slot: int) -> int:
    """Per lane. Of a slot for file data, from that of the first."""
    return (slot - METADATA_SLOTS) * _staging_stride(fs.stage_bytes)


@device
def staging(fs: Fs, slot: int) -> Address:
    """Per lane. Of a slot for file data."""
    return fs.host + Area.STAGING + staging_offset(fs, slot)


@device
def pages_a_request(fs: Fs) -> int:
    """Per lane. It may exceed the lanes."""
    return fs.stage_bytes >> fs.page_shift


@device
def metadata_staging(fs: Fs, slot: int) -> Address:
    """Per lane."""
    return fs.host + Area.METADATA_STAGING + slot * METADATA_STAGE_BYTES


@device
def put_arguments(fs: Fs, slot: int, index: int, first: int, second: int) -> None:
    """Per lane."""
    store_host_pair(_field(fs, slot, Slot.ARGUMENTS + index * Extent.BYTES), first, second)


@device
def put_extent(fs: Fs, slot: int, index: int, inode: int, offset: int, length: int, place: int) -> None:
    """Per lane. `place` is an offset into the slot's staging."""
    put_arguments(fs, slot, index, offset, inode | length << Extent.LENGTH_SHIFT | place << Extent.STAGE_SHIFT)


@device
def put_dense(fs: Fs, slot: int, start: int, end: int) -> None:
    """Per lane."""
    store_host_pair(_field(fs, slot, Slot.DENSE), start, end)


@device
def result(fs: Fs, slot: int, index: int) -> int:
    """Per lane, after `wait`."""
    return load_host(_field(fs, slot, Slot.RESULTS + index * WORD_BYTES))


@device
def submit(fs: Fs, slot: int, op: int, extents: int, inode: int) -> int:
    """Per team. Send the request that the lanes have put in the slot. Returns what the leader needs for `wait`.

    Reads go to all workers. Writes to one `inode` go to one, since Linux makes them take turns in any case.
    """
    if leads(fs):
        store_host_pair(_field(fs, slot, Slot.OP), op, extents)
    sync(fs)
    receipt = 0
    if leads(fs):
        reads = op != Op.WRITE and op != Op.WRITE_MASKED
        ring = 0 if slot < METADATA_SLOTS else 1 + remainder(slot - METADATA_SLOTS if reads else inode, fs.workers)
        # The worker takes entries in order, so nothing may wait between the ticket and the entry.
        ticket = atomic_add(fs.state + State.TICKETS + ring * LINE_BYTES, 1)
        sequence = (ticket + 1) & SEQUENCE_MASK
        entry = fs.host + Area.RINGS + ring * RING_BYTES + (ticket & (MAX_SLOTS - 1)) * WORD_BYTES
        store_host_release(entry, sequence << SEQUENCE_SHIFT | slot)  # The server must see the whole request.
        count(fs, Counter.REQUESTS, 1)
        receipt = sequence << SEQUENCE_SHIFT | ring << 1
    return receipt


@device
def hint(fs: Fs, inode: int, offset: int, end: int) -> None:
    """Per lane. Tell the server that these bytes will be read. It takes no slot, and the hint may be overwritten."""
    ring = 1 + remainder(warp_id() + lane_id(), fs.workers)
    ticket = atomic_add(fs.state + State.TICKETS + ring * LINE_BYTES + WORD_BYTES, 1)
    first = offset >> HINT_UNIT_SHIFT
    units = min((end - 1 >> HINT_UNIT_SHIFT) + 1 - first, MAX_HINT_UNITS)
    entry = fs.host + Area.HINTS + ring * HINT_RING_BYTES + (ticket & HINT_ENTRIES - 1) * 2 * WORD_BYTES
    store_host_pair(entry, (ticket + 1 & SEQUENCE_MASK) << SEQUENCE_SHIFT | units, first << Extent.LENGTH_SHIFT | inode)


@device
def _poll(fs: Fs, slot: int, receipt: int) -> int:
    """Per lane."""
    since_ns = 0
    while since_ns >= 0:
        done = load_host_acquire(_field(fs, slot, Slot.DONE))  # We must see the results and the staged bytes.
        if done & ~1 == receipt:
            store(fs.state + State.PROGRESS_NS, clock_ns())
            return done & 1
        since_ns = pause(fs, since_ns, 0, LONGEST_PAUSE_NS, True)
    return since_ns


@device
def wait(fs: Fs, slot: int, receipt: int) -> int:
    """Per team. Returns the reply's Status, or an error."""
    sync(fs)  # No lane is left behind with a lock while the leader polls.
    return share(fs, _poll(fs, slot, receipt) if leads(fs) else 0)


@device
def written(fs: Fs, slot: int) -> int:
    """Per lane, after `wait`."""
    return load_host(_field(fs, slot, Slot.WRITTEN))


@device
def moved(fs: Fs, slot: int, status: int, index: int, length: int) -> int:
    """Per lane. The bytes that were moved of an extent of this length, or an error."""
    return length if status == Status.WHOLE else status if status < 0 else result(fs, slot, index)


@device
def exchange(fs: Fs, slot: int, op: int, first: int, second: int) -> int:
    """Per warp. Make a metadata request. Returns as `wait` does."""
    if leads(fs):
        put_arguments(fs, slot, 0, first, second)
    return wait(fs, slot, submit(fs, slot, op, warp_id(), 0))


@device
def call(fs: Fs, slot: int, op: int, first: int, second: int) -> tuple[int, int, int]:
    """Per warp. Make a metadata request and release its slot, which may be the error of a claim. Returns the three results."""
    status = slot if slot < 0 else exchange(fs, slot, op, first, second)
    if status < 0:
        return status, 0, 0
    own = result(fs, slot, lane_id()) if lane_id() < 3 else 0
    release_fence(fs)
    release_slot(fs, slot)
    return shuffle(fs, own, 0), shuffle(fs, own, 1), shuffle(fs, own, 2)
