"""The slots that hold requests, and their staging memory.

Metadata requests, reads and writes each have a pool of slots, so none can take the others'. A pool admits as many warps
as it has slots, in the order of their arrival, and an admitted warp then finds a free one: no warp starves, and a
request that takes long delays no other's claim. A holder of a slot waits only for the server. Prefetches have
slots too, which `tables.prefetches` deals out.

A *long* read, which fills over half a slot, is admitted as if its pool were smaller, and short ones may pass it. A
stream so keeps to staging that fits the CPU's cache, where the server fills it much faster. Short reads need all the
slots to hide their round trips.

After an error from a claim or from `ring.finish` the mount has failed, and the slot must not be released: the server
may still write to it. Recovery frees it.
"""

from gpufs.device.layout import TAKEN, Fs, Pool, State
from gpufs.device.rpc.wait import LONGEST_PAUSE_NS, claim_any, pause
from gpufs.device.values import Address
from gpufs.device.warp.atomics import atomic_add, atomic_cas_acquire
from gpufs.device.warp.lanes import ballot, shuffle, sync
from gpufs.device.warp.linkage import by_lane, by_team
from gpufs.device.warp.memory import load, store
from gpufs.device.warp.primitives import WORD_BYTES
from gpufs.device.warp.team import leader, leads
from rpc_server.wire.protocol import METADATA_SLOTS, METADATA_STAGE_BYTES, WRITE_SLOTS, Area, staging_stride

_staging_stride = by_lane(staging_stride)
_QUEUE_STEP_NS = 64  # No queue moves faster, so a warp that sleeps this long for each one ahead is never late.


@by_lane
def _admit(fs: Fs, pool: Address, room: int, turn: int, released: int) -> int:
    """Wait for a turn, and return the slot to look at first, or an error."""
    since_ns = 0
    while turn - released >= room:
        pause_ns = min((turn - released - room + 1) * _QUEUE_STEP_NS, LONGEST_PAUSE_NS)
        since_ns = pause(fs, since_ns, pause_ns, pause_ns, False)
        if since_ns < 0:
            return since_ns
        released = load(pool + Pool.RELEASED)
    # Under a light load this keeps to the first few slots, and so to a few workers that are awake.
    return ((((turn & 0xFFFF) * 0x9E37) & 0xFFFF) * (max(turn - released, 0) + 1)) >> 16


@by_team
def _claim(fs: Fs, pool: Address, first: int, size: int, room: int) -> int:
    """Take one of the `size` slots from `first`, once fewer than `room` warps are ahead. Return it, or an error."""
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


@by_team
def claim_for_read(fs: Fs, staged_bytes: int) -> int:
    """Take a slot for a request that stages about so many bytes. Return it, or an error."""
    room = load(fs.state + State.LONG_READ_SLOTS) if staged_bytes > fs.stage_bytes >> 1 else fs.slots
    return _claim(fs, fs.state + State.READ_POOL, METADATA_SLOTS, fs.slots, room)


@by_team
def claim_for_write(fs: Fs) -> int:
    size = min(fs.slots, WRITE_SLOTS)
    return _claim(fs, fs.state + State.WRITE_POOL, METADATA_SLOTS + fs.slots, size, size)


@by_team
def claim_for_metadata(fs: Fs) -> int:
    size = min(fs.slots, METADATA_SLOTS)
    return _claim(fs, fs.state + State.METADATA_POOL, 0, size, size)


@by_team
def release(fs: Fs, slot: int) -> None:
    """Free a slot, after `release_fence`: every lane has read its staging before the server may overwrite that."""
    if leads(fs):
        store(fs.state + State.SLOTS + slot * WORD_BYTES, 0)
        data_pool = State.READ_POOL if slot < METADATA_SLOTS + fs.slots else State.WRITE_POOL
        atomic_add(fs.state + (State.METADATA_POOL if slot < METADATA_SLOTS else data_pool) + Pool.RELEASED, 1)


@by_lane
def staging_offset(fs: Fs, slot: int) -> int:
    """How far the staging of a slot for file data lies from that of the first."""
    return (slot - METADATA_SLOTS) * _staging_stride(fs.stage_bytes)


@by_lane
def staging(fs: Fs, slot: int) -> Address:
    """The staging of a slot for file data."""
    return fs.host + Area.STAGING + staging_offset(fs, slot)


@by_lane
def metadata_staging(fs: Fs, slot: int) -> Address:
    return fs.host + Area.METADATA_STAGING + slot * METADATA_STAGE_BYTES


@by_lane
def pages_a_request(fs: Fs) -> int:
    """The pages that fit in a slot's staging. They may be more than the lanes."""
    return fs.stage_bytes >> fs.page_shift
