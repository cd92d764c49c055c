"""What the host asks of the library. It goes through the same protocols as a kernel, so it may run beside one."""

from gpufs.device.entry import bulk, calls, lane_calls
from gpufs.device.files import lifecycle
from gpufs.device.files.report import where
from gpufs.device.io.flush import flush, help_flush
from gpufs.device.layout import FLUSH_WARPS, WHOLE_WARP, Client, Fs, Inode, Mailbox, Service
from gpufs.device.tables import descriptors, inodes
from gpufs.device.warp.linkage import device
from gpufs.device.warp.primitives import LANES, Address, lane_id, load_host, store_host, warp_id
from gpufs.device.warp.team import leads, with_team


@device
def _flush_many(fs: Fs, end: int) -> None:
    """Per warp. Flush this warp's share of the files."""
    for inode in range(warp_id(), end, FLUSH_WARPS):
        if inodes.agreed(fs, inode, Inode.DIRTY) and not inodes.agreed(fs, inode, Inode.SCRATCH):
            flush(fs, inode, 1)


@device
def _flush_one(fs: Fs, inode: int) -> int:
    """Per warp. Also let go of a file that was held only for its dirty bytes."""
    error = 0 if inodes.agreed(fs, inode, Inode.SCRATCH) else flush(fs, inode, 1)
    return error if error else lifecycle.retire(fs, inode)


@device
def _own_length(fs: Fs, mailbox: Address) -> int:
    """Per lane. The leader has the mailbox's data for its range, and the others none."""
    return load_host(mailbox + Mailbox.LENGTH) if leads(fs) else 0


@device
def serve(fs: Fs, service: int, first: int, second: int) -> int:
    """Per warp. An error is left in the mailbox with its Reason, and is not remembered."""
    fs = with_team(fs, WHOLE_WARP)
    mailbox = fs.host + Client.MAILBOX
    result = 0
    if service == Service.OPEN:
        result = calls.open_checked(fs, mailbox + Mailbox.DATA, second, first)
    elif service == Service.CLOSE:
        result, taken = descriptors.close(fs, first)
        if taken:
            descriptors.free(fs, first)
    elif service == Service.SIZE:
        word, size, _ = calls.view_file(fs, first, 0)
        result = word if word < 0 else size
    elif service == Service.INVALIDATE:
        for inode in range(first + lane_id(), second, LANES):
            inodes.invalidate(fs, inode)
    elif service == Service.SYNC:
        result = calls.sync_checked(fs, first)
    elif service == Service.TRUNCATE:
        result = calls.truncate_checked(fs, first, second)
    elif service == Service.TRUNCATE_AGAIN:
        result = lifecycle.truncate_file(fs, first, second)
    elif service == Service.READ:
        result = lane_calls.read_checked(fs, first, mailbox + Mailbox.DATA, second, _own_length(fs, mailbox), 0)
    elif service == Service.WRITE:
        result = lane_calls.write_checked(fs, first, mailbox + Mailbox.DATA, second, _own_length(fs, mailbox), 0)
    elif service == Service.BEGIN_READ or service == Service.BEGIN_WRITE:
        result = bulk.begin_on_host(fs, first, second, service == Service.BEGIN_WRITE)
    elif service == Service.END_WRITE:
        result = bulk.end_on_host(fs, first, second)
    elif service == Service.HELP:
        help_flush(fs, first, 1)
    elif service == Service.FLUSH:
        result = _flush_one(fs, first)
    elif service == Service.FLUSH_MANY:
        _flush_many(fs, first)
    if warp_id() == 0 and leads(fs):
        store_host(mailbox + Mailbox.RESULT, result)
        store_host(mailbox + Mailbox.WHERE, where(fs, result, first, 0))
    return 0
