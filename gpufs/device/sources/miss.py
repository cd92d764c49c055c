"""The one interface for a miss. The flags of the file's descriptor choose its source.

    neither    `server`: the server puts the bytes in a slot's staging.
    VERIFIED   `verified`: they are copied from there, or from a pin, to GPU memory, and checked.
    PINNED     `pinned`: they lie in host memory already, and `read_in_place` takes them with no slot.

A team that holds a slot calls `start` and `finish`, and copies the bytes from where they have arrived before it
releases the slot. The cache and the reads that pass it by know no more of a source than that.
"""

from typing import NamedTuple

from gpufs.device.layout import Descriptor, Fs, Inode
from gpufs.device.rpc.ring import Extent, Request
from gpufs.device.sources import pinned, server, verified
from gpufs.device.tables import inodes
from gpufs.device.values import Address, File, Span
from gpufs.device.warp.lanes import ballot
from gpufs.device.warp.linkage import by_lane, by_team
from rpc_server.wire.protocol import Mark


class Miss(NamedTuple):
    request: Request
    is_verified: bool  # If one lane's file is, that source serves the whole team.
    host_size: int  # Per-lane: its inode's HOST_SIZE, from before the request was sent.


class Arrival(NamedTuple):
    status: int  # WHOLE if every extent came in full, at its place in staging; or the error that has failed the mount.
    address: Address  # Per-lane, like the rest.
    carried: int  # The bytes of the extent that the request had room for. With 0, the lane must try again.
    moved: int  # How many of those the file has, or an error. Zeros follow them.


@by_lane
def note_source(fs: Fs, inode: int, reply: int) -> None:
    """With the inode's lock, note what the server's reply to an open says of the file's source."""
    verified.set_tag(fs, inode, reply >> Mark.TAG_SHIFT)


@by_lane
def flags_of(fs: Fs, inode: int) -> int:
    """The flags that choose the source of a new descriptor. The host may add PINNED."""
    return Descriptor.VERIFIED if verified.tag_of(fs, inode) else 0


@by_lane
def with_current_pin(fs: Fs, file: File, end: int) -> File:
    """The file, still PINNED only if its pin can serve a range that ends here."""
    return file if file.word & Descriptor.PINNED and pinned.is_current(fs, file.word, end) else unpinned(file)


@by_lane
def unpinned(file: File) -> File:
    return File(file.word & ~Descriptor.PINNED, file.size, file.epoch)


@by_lane
def is_plain(file: File) -> bool:
    """Whether the file's stored bytes may be used as they are."""
    return file.word & Descriptor.VERIFIED == 0


@by_lane
def address_in_place(fs: Fs, file: File, offset: int) -> Address:
    """Where a file's byte lies in host memory that nothing changes, if its source needs no request; or else 0."""
    return pinned.address_of(fs, file.word, offset) if file.word & Descriptor.PINNED and is_plain(file) else 0


@by_team
def begin_in_place(fs: Fs, source: Address, total_bytes: int) -> None:
    """Note that the team will copy so many bytes from such per-lane addresses, unless 0."""
    pinned.begin(fs, source, total_bytes)


@by_team
def read_in_place(fs: Fs, file: File, span: Span) -> int:
    """Read each per-lane span whose source needs no request. Return its count, or 0 for any other."""
    length = span.length if file.word & Descriptor.PINNED and is_plain(file) else 0
    if ballot(fs, length):
        pinned.read(fs, file.word, Span(span.buffer, span.offset, length))
    return length


@by_team
def start(fs: Fs, slot: int, file: File, extent: Extent, total_bytes: int) -> Miss:
    """Begin to bring the per-lane extents, which add up to `total_bytes`, of the per-lane files."""
    host_size = inodes.get(fs, extent.inode, Inode.HOST_SIZE) if fs.masks else file.size
    if ballot(fs, extent.length != 0 and not is_plain(file)):
        return Miss(Request(slot, verified.start_verified(fs, slot, file.word, extent)), True, host_size)
    return Miss(server.start(fs, slot, extent, total_bytes), False, host_size)


@by_team
def finish(fs: Fs, miss: Miss, file: File, extent: Extent) -> Arrival:
    """Wait for the bytes that `start` was asked for."""
    if miss.is_verified:
        status, address, carried, moved = verified.finish(fs, miss.request, file.word, extent)
    else:
        status, address, carried, moved = server.finish(fs, miss.request, extent)
    # What the host's file lacks is a hole where this mount has grown the file. Anywhere else it was truncated.
    if 0 <= moved < carried and miss.host_size <= extent.offset + moved < file.size:
        moved = max(moved, min(carried, inodes.get(fs, extent.inode, Inode.SIZE) - extent.offset))
    return Arrival(status, address, carried, moved)


# For a caller that has ruled out every other source, and any hole, and has no instruction to spare.
start_plain, finish_plain = server.start, server.finish


@by_lane
def fault_offset(fs: Fs, inode: int) -> int:
    """Where the file's source has lately found it corrupt."""
    return verified.bad_offset(fs, inode)
