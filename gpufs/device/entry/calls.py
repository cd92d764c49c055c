"""The entries of the warp calls: each checks its arguments, does its work, and reports what went wrong.

They take an address and a size for a buffer or a path, and are compiled one by one with the C ABI. Those that are
inlined name their team, so that it is a constant.
"""

import errno

from gpufs.device.codes import Call, Reason
from gpufs.device.files import lifecycle, names, opening, paths, views
from gpufs.device.files.appends import ready_to_append
from gpufs.device.files.paths import Path
from gpufs.device.files.report import Subject, end_call, end_path_call, report
from gpufs.device.io.hits import longest_short, try_read, try_write
from gpufs.device.io.one_page import is_one_page, read_one_page
from gpufs.device.io.pieces import after, first_piece, with_length
from gpufs.device.io.ranges import read_ranges, write_ranges
from gpufs.device.io.read import read
from gpufs.device.io.write import write
from gpufs.device.layout import MAX_FILE_BYTES, PROT_READ, PROT_WRITE, REMEMBERED, WHOLE_WARP, Descriptor, Fs, Inode
from gpufs.device.tables import cache, inodes
from gpufs.device.tables.descriptors import get_file_for_warp, inode_of, is_cached, writes_cells
from gpufs.device.values import ABSENT, NONE, PENDING, STRIDED, Address, File, Span
from gpufs.device.warp.lanes import agree, shuffle, sync
from gpufs.device.warp.linkage import by_lane, by_warp, outlined_by_warp
from gpufs.device.warp.memory import is_local
from gpufs.device.warp.primitives import VECTOR_BYTES
from gpufs.device.warp.team import broadcast, leads, with_team
from rpc_server.wire.protocol import Op

_DISAGREE = -(errno.EINVAL | Reason.LANES)


@by_lane
def check_range(size_bytes: int, offset: int) -> int:
    """Return 0, or what is wrong with a buffer's size or an offset."""
    if size_bytes == STRIDED:
        return -(errno.EINVAL | Reason.STRIDED)
    return -(errno.EINVAL | Reason.NEGATIVE) if offset < 0 or size_bytes < 0 else 0


@by_lane
def _check_span(span: Span) -> int:
    error = check_range(span.length, span.offset)
    return -(errno.EFAULT | Reason.LOCAL) if error == 0 and span.length and is_local(span.buffer) else error


@by_warp
def _file_for(fs: Fs, fd: int, needed: int, span: Span) -> File:
    """Look a file up with no wait, unless something is wrong with the arguments."""
    error = _check_span(span) if agree(fs, fd, span.buffer, span.length, span.offset) else _DISAGREE
    return File(error, 0, 0) if error else get_file_for_warp(fs, fd, needed, False)


@outlined_by_warp
def gopen(fs: Fs, address: Address, size_bytes: int, flags: int) -> int:
    together = agree(fs, address, size_bytes, flags, 0)
    path = Path(address, paths.measure(fs, address, size_bytes) if together else _DISAGREE)
    return end_path_call(fs, Call.GOPEN, path.length if path.length < 0 else opening.open_path(fs, path, flags), path)


@outlined_by_warp
def gclose(fs: Fs, fd: int) -> int:
    result, taken = opening.close(fs, fd) if agree(fs, fd, 0, 0, 0) else (_DISAGREE, False)
    result = end_call(fs, Call.GCLOSE, result, fd)
    if taken:
        opening.free(fs, fd)
    return result


@by_warp
def gread(fs: Fs, fd: int, target: Address, size_bytes: int, offset: int) -> int:
    """Read long hits as several short ones. Keeping the file's size and epoch for all would take six more registers."""
    fs = with_team(fs, WHOLE_WARP)
    rest = Span(target, offset, size_bytes)
    while True:
        file = _file_for(fs, fd, Descriptor.READS, rest)
        done = try_read(fs, file, rest) if is_cached(file.word) and not writes_cells(file) else PENDING
        if done < 0:
            done = finish_gread(fs, fd, file, rest, done)
            return done if done < 0 else size_bytes - rest.length + done
        if done == rest.length or done < longest_short(fs, rest.offset):
            return size_bytes - rest.length + done
        rest = after(rest, done)


@outlined_by_warp
def finish_gread(fs: Fs, fd: int, file: File, span: Span, first_try: int) -> int:
    """Do all of a `gread` that its first try could not."""
    if first_try == ABSENT and is_one_page(fs, file, span):
        first_try = read_one_page(fs, file, span)
        if first_try != PENDING:
            return end_call(fs, Call.GREAD, first_try, fd)
    if file.word == PENDING:
        file = get_file_for_warp(fs, fd, Descriptor.READS)
    if file.word < 0:
        result = file.word
    elif writes_cells(file) or not is_cached(file.word):
        result = shuffle(fs, read_ranges(fs, file, with_length(span, span.length if leads(fs) else 0)), 0)
    else:
        result = read(fs, file, span, True, first_try != ABSENT)
    return end_call(fs, Call.GREAD, result, fd)


@by_warp
def _write(fs: Fs, fd: int, file: File, span: Span, appends: bool) -> int:
    """Return the count, or the offset of an append, or an error."""
    if file.word == PENDING:
        file = get_file_for_warp(fs, fd, Descriptor.WRITES)
    if appends and file.word >= 0 and span.length:
        file = ready_to_append(fs, fd, file)
    if file.word < 0 or span.length == 0:
        return file.word if file.word < 0 else file.size if appends else 0
    if (file.size if appends else span.offset) > MAX_FILE_BYTES - span.length:
        return -errno.EFBIG
    inode = inode_of(file.word)
    if appends:
        offset = broadcast(fs, inodes.add(fs, inode, Inode.SIZE, span.length) if leads(fs) else 0)
        file, span = File(file.word, offset + span.length, file.epoch), Span(span.buffer, offset, span.length)
    # Only a volume is both verified and written. Eviction would tear its stripes, and each part costs a read.
    if file.word & Descriptor.VERIFIED and span.length >= fs.stage_bytes:
        file = File(file.word | Descriptor.UNCACHED, file.size, file.epoch)
    if file.word & Descriptor.UNCACHED or writes_cells(file):
        done = shuffle(fs, write_ranges(fs, file, with_length(span, span.length if leads(fs) else 0)), 0)
    else:
        if leads(fs):
            inodes.note_written(fs, inode, span.offset, span.offset + span.length)
        done = write(fs, file, span, not appends)
    return span.offset if appends and done >= 0 else done


@by_warp
def gwrite(fs: Fs, fd: int, source: Address, size_bytes: int, offset: int) -> int:
    fs, span = with_team(fs, WHOLE_WARP), Span(source, offset, size_bytes)
    file = _file_for(fs, fd, Descriptor.WRITES, span)
    if file.word >= 0 and file.word & Descriptor.UNCACHED == 0 and not writes_cells(file) and try_write(fs, file, span):
        return size_bytes
    return finish_gwrite(fs, fd, file, span)


@outlined_by_warp
def finish_gwrite(fs: Fs, fd: int, file: File, span: Span) -> int:
    """Do a `gwrite` that its first try could not."""
    return end_call(fs, Call.GWRITE, _write(fs, fd, file, span, False), fd)


@outlined_by_warp
def gappend(fs: Fs, fd: int, source: Address, size_bytes: int) -> int:
    span = Span(source, 0, size_bytes)
    return end_call(fs, Call.GAPPEND, _write(fs, fd, _file_for(fs, fd, Descriptor.WRITES, span), span, True), fd)


@by_warp
def gfsize(fs: Fs, fd: int) -> int:
    fs = with_team(fs, WHOLE_WARP)
    file = get_file_for_warp(fs, fd, 0) if agree(fs, fd, 0, 0, 0) else File(_DISAGREE, 0, 0)
    return end_call(fs, Call.GFSIZE, file.word if file.word < 0 else file.size, fd)


@outlined_by_warp
def gfsync(fs: Fs, fd: int) -> int:
    return end_call(fs, Call.GFSYNC, lifecycle.sync_file(fs, fd) if agree(fs, fd, 0, 0, 0) else _DISAGREE, fd)


@outlined_by_warp
def gftruncate(fs: Fs, fd: int, size: int) -> int:
    result = lifecycle.truncate_file(fs, fd, size) if agree(fs, fd, size, 0, 0) else _DISAGREE
    return end_call(fs, Call.GFTRUNCATE, result, fd)


@by_warp
def _map(fs: Fs, fd: int, offset: int, length: int, prot: int, item_bytes: int) -> int:
    if offset < 0 or length < 0:
        return -(errno.EINVAL | Reason.NEGATIVE)
    if prot == 0 or prot & ~(PROT_READ | PROT_WRITE):
        return -(errno.EINVAL | Reason.FLAGS)
    file = get_file_for_warp(fs, fd, 0)
    needed = Descriptor.READS | (Descriptor.WRITES if prot & PROT_WRITE else 0)
    if file.word < 0 or file.word & needed != needed:
        return file.word if file.word < 0 else -(errno.EACCES | Reason.ACCESS)
    if file.size - offset < item_bytes or length == 0:
        return 0
    piece = first_piece(fs, Span(0, offset, min(length, file.size - offset)))
    if piece.length < item_bytes or offset & (min(item_bytes & -item_bytes, VECTOR_BYTES) - 1):
        return -(errno.EINVAL | Reason.ELEMENT)
    return views.map_view(fs, file, piece, item_bytes, prot & PROT_WRITE)


@outlined_by_warp
def gmmap(fs: Fs, fd: int, offset: int, length: int, prot: int, item_bytes: int) -> int:
    result = _map(fs, fd, offset, length, prot, item_bytes) if agree(fs, fd, offset, length, prot) else _DISAGREE
    return end_call(fs, Call.GMMAP, result, fd)


@by_warp
def _on_view(fs: Fs, call: int, address: Address, size_bytes: int) -> int:
    """Sync or unmap a view, unless it is empty. C++ may give the error of a `gmmap` as the size of an empty one."""
    is_empty = size_bytes <= 0 and size_bytes != STRIDED
    result = _DISAGREE if not agree(fs, address, size_bytes, 0, 0) else 0 if is_empty else PENDING
    inode = NONE
    while result == PENDING:  # A warp of another kernel may have the same number, and take our entry for its own.
        frame, lane = views.find_view(fs, address)
        if frame == NONE:
            result = -(errno.EINVAL | Reason.NO_VIEW)
        else:
            inode = cache.inode_of(cache.key_in(fs, frame))
            result = views.sync_view(fs, frame) if call == Call.GMSYNC else views.unmap_view(fs, frame, lane)
    result = report(fs, REMEMBERED, call, result, Subject(0, inode, 0))
    sync(fs)
    return result


@outlined_by_warp
def gmsync(fs: Fs, address: Address, size_bytes: int) -> int:
    return _on_view(fs, Call.GMSYNC, address, size_bytes)


@outlined_by_warp
def gmunmap(fs: Fs, address: Address, size_bytes: int) -> int:
    return _on_view(fs, Call.GMUNMAP, address, size_bytes)


@by_warp
def _change_name(fs: Fs, call: int, op: int, given: Path, new_given: Path) -> int:
    """Check the buffers that hold one path, or for a rename two, and make the request."""
    together = agree(fs, given.address, given.length, new_given.address, new_given.length)
    path = Path(given.address, paths.measure(fs, given.address, given.length) if together else _DISAGREE)
    has_new = path.length >= 0 and op == Op.RENAME
    new_length = paths.measure(fs, new_given.address, new_given.length) if has_new else min(path.length, 0)
    result = new_length if new_length < 0 else names.change_name(fs, op, path, Path(new_given.address, new_length))
    return end_path_call(fs, call, result, path)


@outlined_by_warp
def gunlink(fs: Fs, address: Address, size_bytes: int) -> int:
    return _change_name(fs, Call.GUNLINK, Op.UNLINK, Path(address, size_bytes), Path(0, 0))


@outlined_by_warp
def grename(fs: Fs, old: Address, old_bytes: int, new: Address, new_bytes: int) -> int:
    return _change_name(fs, Call.GRENAME, Op.RENAME, Path(old, old_bytes), Path(new, new_bytes))


@outlined_by_warp
def gmkdir(fs: Fs, address: Address, size_bytes: int) -> int:
    return _change_name(fs, Call.GMKDIR, Op.MKDIR, Path(address, size_bytes), Path(0, 0))


@outlined_by_warp
def glistdir(fs: Fs, address: Address, path_bytes: int, index: int, target: Address, size_bytes: int) -> int:
    together = agree(fs, address, path_bytes, index, target) and agree(fs, size_bytes, 0, 0, 0)
    path = Path(address, paths.measure(fs, address, path_bytes) if together else _DISAGREE)
    result = path.length if path.length < 0 else _check_span(Span(target, index, size_bytes))
    return end_path_call(fs, Call.GLISTDIR, result or names.list_folder(fs, path, index, target, size_bytes), path)


INLINED = (gread, gwrite, gfsize)
