"""What the host asks of the library. It goes through the same protocols as a kernel, so it may run beside one."""

from gpufs.device.codes import Call, Service
from gpufs.device.entry import bulk
from gpufs.device.files import lifecycle, names, opening
from gpufs.device.files.paths import Path
from gpufs.device.files.report import Subject, record_of, report
from gpufs.device.io.flush import flush, help_flush
from gpufs.device.io.ranges import write_fd
from gpufs.device.layout import WHOLE_WARP, Completion, Fs, Inode
from gpufs.device.tables import inodes, reserves
from gpufs.device.tables.descriptors import get_file_for_warp
from gpufs.device.values import NONE, Address, Span
from gpufs.device.warp.lanes import lane_id, warp_id
from gpufs.device.warp.linkage import by_warp
from gpufs.device.warp.memory import fence, load_host, store_host
from gpufs.device.warp.primitives import LANES
from gpufs.device.warp.team import broadcast, leads, with_team


@by_warp
def _flush_many(fs: Fs, end: int, warps: int) -> None:
    """Flush this warp's share of the files."""
    for inode in range(warp_id(), end, warps):
        if inodes.team_get(fs, inode, Inode.DIRTY) and not inodes.team_get(fs, inode, Inode.SCRATCH):
            flush(fs, inode, 1)


@by_warp
def _flush_one(fs: Fs, inode: int) -> int:
    """Flush a file, and let go of it if it was held only for its dirty bytes."""
    error = 0 if inodes.team_get(fs, inode, Inode.SCRATCH) else flush(fs, inode, 1)
    return error or lifecycle.retire(fs, inode)


@by_warp
def _length(fs: Fs, record: Address) -> int:
    return broadcast(fs, load_host(record + Completion.LENGTH))


@by_warp
def serve(fs: Fs, service: int, first: int, second: int, completion: int, warps: int) -> int:
    """The kernel. It leaves its result, or its error, in the completion record."""
    fs = with_team(fs, WHOLE_WARP)
    record = record_of(fs, completion)
    result = 0
    if service == Service.OPEN:
        result = opening.open_path(fs, Path(record + Completion.DATA, second), first)
    elif service == Service.CHANGE_NAME:
        new = Path(record + Completion.DATA + second, _length(fs, record))
        result = names.change_name(fs, first, Path(record + Completion.DATA, second), new)
    elif service == Service.CLOSE:
        result, taken = opening.close(fs, first)
        if taken:
            opening.free(fs, first)
    elif service == Service.SIZE:
        file = get_file_for_warp(fs, first, 0)
        result = file.word if file.word < 0 else file.size
    elif service == Service.INVALIDATE:
        for inode in range(first + lane_id(), second, LANES):
            inodes.add(fs, inode, Inode.CHANGES, 1)  # First, so that no old pin fills a cell in the new epoch.
            fence()
            inodes.invalidate(fs, inode)
    elif service == Service.SYNC:
        result = lifecycle.sync_file(fs, first)
    elif service == Service.TRUNCATE:
        result = lifecycle.truncate_file(fs, first, second)
    elif service == Service.TRUNCATE_AGAIN:
        result = lifecycle.truncate_inode(fs, first, second)
    elif service == Service.READ or service == Service.WRITE:
        length = _length(fs, record)
        span = Span(record + Completion.DATA, second, length if leads(fs) else 0)
        result = bulk.move_spans(fs, first, 0, span) if service == Service.READ else write_fd(fs, first, span, 0)
    elif service == Service.BEGIN_READ or service == Service.BEGIN_WRITE:
        span = Span(0, second, _length(fs, record))
        result = bulk.begin_on_host(fs, record, first, span, service == Service.BEGIN_WRITE)
    elif service == Service.END_WRITE:
        result = bulk.end_on_host(fs, first, NONE, second)
    elif service == Service.END_APPEND:
        result = bulk.end_on_host(fs, first, second, second + _length(fs, record))
    elif service == Service.HELP_FLUSH:
        help_flush(fs, first, 1)
    elif service == Service.FLUSH:
        result = _flush_one(fs, first)
    elif service == Service.FLUSH_MANY:
        _flush_many(fs, first, warps)
    elif service == Service.RESERVE:
        reserves.reserve(fs, first, second, warps)
    elif service == Service.END_RESERVE:
        reserves.end_reserve(fs, first, warps)
    if warp_id() == 0 and leads(fs):
        store_host(record + Completion.RESULT, report(fs, completion, Call.HOST, result, Subject(first, NONE, 0)))
    return 0
