"""The host's part in a write whose parity and checksums the GPU computes. `device.entry.parity` has the rest."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from gpufs.cuda.buffers import host_arrays
from gpufs.device.entry.parity import SCRATCH_PARITIES, Progress, Stripes, write_stripes
from gpufs.device.layout import INODE_MASK, INODE_SHIFT
from gpufs.device.values import Span
from gpufs.host.calls import HostCalls
from gpufs.host.completions import Record
from gpufs.host.workspace import Workspace
from rpc_server.wire.protocol import BLOCK_BYTES, MAX_BAND_ROWS, Area, Header, Striping


def _striping_of(calls: HostCalls, fd: int) -> Striping | None:
    """Return None unless the file is a volume. It waits for neither the server nor a kernel."""
    shared = calls.link.shared
    if not shared[Area.HEADER + Header.HAS_VOLUMES]:
        return None
    striping = shared.names.get((calls.tables.descriptor(fd) >> INODE_SHIFT) & INODE_MASK).striping
    return striping if striping.is_valid else None


def launch_stripes(
    calls: HostCalls,
    record: Record,
    stream: int,
    fd: int,
    span: Span,
    arrays: Sequence[Any],
    move: Callable[[Span], None],
) -> bool:
    """Queue a write of a span's whole stripes, and have `move` queue the bytes before and after them.

    Return False, with nothing queued, if the span has no stripe of a volume or there is no memory to encode it in.
    """
    if not (striping := _striping_of(calls, fd)):
        return False
    data_members, end = striping.members - striping.parities, span.offset + span.length
    row_bytes = data_members * BLOCK_BYTES
    stripe_bytes = row_bytes << striping.chunk_shift
    start, stop = span.offset + -span.offset % stripe_bytes, end - end % stripe_bytes
    if start >= stop or not (buffers := calls.bands.take(striping.members, calls.completions, record)):
        return False
    stripes = Stripes(span.buffer + start - span.offset, start // row_bytes, stop // row_bytes)
    rows = min(stripes.end_row - stripes.first_row, MAX_BAND_ROWS)
    warps = 1 << (rows.bit_length() - 1)  # A power of two fills its blocks, so the backend adds no warp.
    scratch_bytes = Progress.BYTES + warps * (data_members + SCRATCH_PARITIES) * BLOCK_BYTES
    backend = calls.tables.backend
    with contextlib.ExitStack() as stack:
        try:
            scratch = stack.enter_context(Workspace(backend, stream).scratch(scratch_bytes, int(Progress.BYTES)))
        except MemoryError:
            return False
        if span.offset < start:
            move(Span(span.buffer, span.offset, start - span.offset))
        arguments = calls.tables.fs, fd, striping, stripes, buffers, scratch.address, record.number
        on_host = *arrays, *host_arrays(scratch)
        calls.launches.run(backend.prepare(write_stripes, arguments, warps), stream, (), on_host)
    if stop < end:
        move(Span(span.buffer + stop - span.offset, stop, end - stop))
    return True
