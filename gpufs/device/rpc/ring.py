"""The client's end of the rings that `rpc_server.wire.protocol` lays out.

Every request goes the same way. A team that holds a slot calls `start`, may `peek`, calls `finish`, and uses what came
back. It may then release the slot, or start another request in it.
"""

from typing import NamedTuple

from gpufs.device.layout import LINE_BYTES, Counter, Fs, State
from gpufs.device.rpc import slots
from gpufs.device.rpc.wait import LONGEST_PAUSE_NS, pause
from gpufs.device.values import PENDING, Address
from gpufs.device.warp.atomics import atomic_add
from gpufs.device.warp.lanes import ballot, count_bits, first_bit, lane_id, shuffle, sync, warp_id
from gpufs.device.warp.linkage import by_lane, by_team
from gpufs.device.warp.memory import load_host, load_host_acquire, store, store_host_pair, store_host_release
from gpufs.device.warp.primitives import WORD_BYTES, clock_ns, remainder
from gpufs.device.warp.team import broadcast, count, leader, leads, rank, release_fence
from rpc_server.wire import protocol
from rpc_server.wire.protocol import Area, Op, Slot, Status

_Word = protocol.Extent  # How a slot holds an extent.


class Extent(NamedTuple):
    """One lane's part of a request for file data. With a length of 0 the lane has none."""

    inode: int
    offset: int
    length: int
    place: int  # An offset in the slot's staging.


class Request(NamedTuple):
    slot: int
    receipt: int  # In the leader: the slot's DONE word once the server has answered, less the Status.


class Reply(NamedTuple):
    status: int  # A Status, or the error that has failed the mount.
    moved: int  # Per-lane: the bytes of its extent that were moved, or an error.


@by_lane
def _field(fs: Fs, slot: int, field: int) -> Address:
    return fs.host + Area.SLOTS + slot * protocol.SLOT_BYTES + field


@by_team
def _send(fs: Fs, slot: int, op: int, extents: int, worker_hash: int) -> Request:
    """Publish the request whose arguments the lanes have put in the slot."""
    if leads(fs):
        store_host_pair(_field(fs, slot, Slot.OP), op, extents)
    sync(fs)
    receipt = 0
    if leads(fs):
        ring = 0 if slot < protocol.METADATA_SLOTS else 1 + remainder(worker_hash, fs.workers)
        # The worker takes entries in order, so nothing may wait between the ticket and the entry.
        ticket = atomic_add(fs.state + State.TICKETS + ring * LINE_BYTES, 1)
        sequence = (ticket + 1) & protocol.SEQUENCE_MASK
        entry = fs.host + Area.RINGS + ring * protocol.RING_BYTES + (ticket & (protocol.MAX_SLOTS - 1)) * WORD_BYTES
        store_host_release(entry, sequence << protocol.SEQUENCE_SHIFT | slot)  # The server must see the whole request.
        count(fs, Counter.REQUESTS, 1)
        receipt = sequence << protocol.SEQUENCE_SHIFT | ring << 1
    return Request(slot, receipt)


@by_team
def start(fs: Fs, slot: int, op: int, extent: Extent) -> Request:
    """Send a request for the per-lane extents, unless all are empty.

    Reads and rows go to all workers. Other writes to one file go to one, since Linux makes them take turns in any case.
    """
    lanes = ballot(fs, extent.length)
    if lanes == 0:
        return Request(slot, 0)
    if extent.length:
        word = extent.inode | extent.length << _Word.LENGTH_SHIFT | extent.place << _Word.STAGE_SHIFT
        store_host_pair(_field(fs, slot, Slot.ARGUMENTS + rank(lanes) * _Word.BYTES), extent.offset, word)
    writes = op == Op.WRITE or op == Op.WRITE_MASKED
    worker_hash = shuffle(fs, extent.inode, first_bit(lanes)) if writes else slot - protocol.METADATA_SLOTS
    return _send(fs, slot, op, count_bits(lanes), worker_hash)


@by_lane
def peek(fs: Fs, request: Request) -> int:
    """In the leader, look once for the reply to a request that was sent. Return its Status, or PENDING."""
    done = load_host_acquire(_field(fs, request.slot, Slot.DONE))  # We must see the results and the staged bytes.
    return done & 1 if done & ~1 == request.receipt else PENDING


@by_lane
def _poll(fs: Fs, request: Request) -> int:
    since_ns = 0
    while since_ns >= 0:
        status = peek(fs, request)
        if status != PENDING:
            store(fs.state + State.PROGRESS_NS, clock_ns())
            return status
        since_ns = pause(fs, since_ns, 0, LONGEST_PAUSE_NS, True)
    return since_ns


@by_team
def _wait(fs: Fs, request: Request) -> int:
    sync(fs)  # No lane is left behind with a lock while the leader polls.
    return broadcast(fs, _poll(fs, request) if leads(fs) else 0)


@by_lane
def _result(fs: Fs, slot: int, index: int) -> int:
    return load_host(_field(fs, slot, Slot.RESULTS + index * WORD_BYTES))


@by_team
def finish(fs: Fs, request: Request, length: int) -> Reply:
    """Wait for the reply to what `start` sent. `length` is that of the per-lane extent."""
    lanes = ballot(fs, length)
    status = _wait(fs, request) if lanes else 0
    if status == Status.SEE_RESULTS and length:
        return Reply(status, _result(fs, request.slot, rank(lanes)))
    return Reply(status, status if status < 0 else length)


@by_lane
def finish_alone(fs: Fs, request: Request, index: int, length: int) -> Reply:
    """Wait for the reply to any team's request, as far as it concerns the extent with this index and length."""
    status = _poll(fs, request)
    if status == Status.SEE_RESULTS:
        return Reply(status, _result(fs, request.slot, index))
    return Reply(status, status if status < 0 else length)


@by_lane
def put_dense(fs: Fs, slot: int, start: int, end: int) -> None:
    """Before the `start` of a write-back, name a range of its file that will mostly be written."""
    store_host_pair(_field(fs, slot, Slot.DENSE), start, end)


@by_lane
def written(fs: Fs, slot: int) -> int:
    """The bytes that a finished write-back put in the file."""
    return load_host(_field(fs, slot, Slot.WRITTEN))


@by_team
def exchange(fs: Fs, slot: int, op: int, first: int, second: int) -> int:
    """Start and finish a metadata request in a slot, or the error of a claim. Return that slot, or an error."""
    if slot < 0:
        return slot
    if leads(fs):
        store_host_pair(_field(fs, slot, Slot.ARGUMENTS), first, second)
    status = _wait(fs, _send(fs, slot, op, warp_id(), 0))
    return status if status < 0 else slot


@by_team
def results_of(fs: Fs, slot: int) -> tuple[int, int, int]:
    """The three results of what `exchange` returned. The first is an error if it failed."""
    first, second, third = slot, 0, 0
    if slot >= 0 and leads(fs):
        first, second, third = _result(fs, slot, 0), _result(fs, slot, 1), _result(fs, slot, 2)
    return shuffle(fs, first, leader(fs)), shuffle(fs, second, leader(fs)), shuffle(fs, third, leader(fs))


@by_team
def take_results(fs: Fs, slot: int) -> tuple[int, int, int]:
    """`results_of` a reply that leaves nothing in the slot's staging. It releases the slot."""
    results = results_of(fs, slot)
    if slot >= 0:
        release_fence(fs)
        slots.release(fs, slot)
    return results


@by_lane
def hint(fs: Fs, inode: int, offset: int, end: int) -> None:
    """Tell the server that these bytes will be read. It takes no slot, and the hint may be overwritten."""
    ring = 1 + remainder(warp_id() + lane_id(), fs.workers)
    ticket = atomic_add(fs.state + State.TICKETS + ring * LINE_BYTES + WORD_BYTES, 1)
    first = offset >> protocol.HINT_UNIT_SHIFT
    units = min(((end - 1) >> protocol.HINT_UNIT_SHIFT) + 1 - first, protocol.MAX_HINT_UNITS)
    hints = fs.host + Area.HINTS + ring * protocol.HINT_RING_BYTES
    entry = hints + (ticket & (protocol.HINT_ENTRIES - 1)) * 2 * WORD_BYTES
    sequence = (ticket + 1) & protocol.SEQUENCE_MASK
    store_host_pair(entry, sequence << protocol.SEQUENCE_SHIFT | units, first << _Word.LENGTH_SHIFT | inode)
