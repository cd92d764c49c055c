"""Writing dirty bytes back from the host's side, where many warps can share the work."""

import os
from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from gpufs.device.codes import Service
from gpufs.device.io.flush import BIG_FLUSH_BYTES
from gpufs.device.layout import FLUSH_WARPS, Inode
from gpufs.host.calls import HostCalls
from gpufs.host.tables import Inodes
from rpc_server.formats.recipes import name_in


def _help(calls: HostCalls, inode: int, dirty_pages: int) -> None:
    if dirty_pages << calls.tables.fs.page_shift >= BIG_FLUSH_BYTES:
        calls.serve("flush", Service.HELP_FLUSH, inode, warps=FLUSH_WARPS)


def flush_most(calls: HostCalls, fd: int) -> None:
    """Write most of a large file back, before the one warp of a close or a sync sees to the rest."""
    inode, fields = calls.tables.inode(fd)
    if not fields[Inode.SCRATCH]:
        _help(calls, inode, fields[Inode.DIRTY])


def pages_to_flush(inodes: Inodes) -> NDArray[np.int64]:
    """For each inode, the pages that a flush would write."""
    return inodes[Inode.DIRTY] * (inodes[Inode.SCRATCH] == 0)


def dirty_paths(calls: HostCalls) -> list[bytes]:
    inodes = np.flatnonzero(pages_to_flush(calls.tables.inodes())).tolist()
    return [name_in(calls.link.shared.names.get(inode).path) for inode in inodes]


def flush_dirty(calls: HostCalls, inodes: Inodes) -> None:
    """Write back the files that were dirty in this copy of the inodes. Bytes that fail stay dirty, with no error."""
    dirty = pages_to_flush(inodes)
    for inode in np.flatnonzero(dirty).tolist():
        _help(calls, inode, int(dirty[inode]))
    calls.serve("flush", Service.FLUSH_MANY, len(dirty), warps=min(len(dirty), FLUSH_WARPS))


def flush_paths(calls: HostCalls, inodes: Inodes, paths: Collection[bytes]) -> None:
    """Write back those files that are open for writing in this copy of the inodes, and have one of these paths."""
    if writing := np.flatnonzero(inodes[Inode.WRITING] * (inodes[Inode.SCRATCH] == 0)).tolist():
        wanted = set(map(os.path.normpath, paths))
        for inode in writing:
            if os.path.normpath(path := calls.link.shared.names.get(inode).path) in wanted:
                calls.wait_for_work()
                _help(calls, inode, int(inodes[Inode.DIRTY][inode]))
                calls.serve("flush", Service.FLUSH, inode, path=path)


def flush_all(calls: HostCalls) -> None:
    """Try every file, then raise the first error."""
    inodes = calls.tables.inodes()
    if pages_to_flush(inodes).any():
        flush_dirty(calls, inodes)
        inodes = calls.tables.inodes()
    # What is left takes a launch a file, so that an error can name its own.
    still_dirty = pages_to_flush(inodes) > 0
    unreleased = (inodes[Inode.OPEN_REFS] > 0) & (inodes[Inode.OPENS] == 0)
    unretired = (inodes[Inode.WRITING] > 0) & (inodes[Inode.WRITERS] == 0) & (inodes[Inode.SCRATCH] == 0)
    errors = []
    for inode in np.flatnonzero(still_dirty | unreleased | unretired).tolist():
        try:
            calls.serve("flush", Service.FLUSH, inode, path=name_in(calls.link.shared.names.get(inode).path))
        except OSError as error:
            errors.append(error)
    if errors:
        raise errors[0]


def flush_to_close(calls: HostCalls) -> None:
    """`flush_all`, with another server if the mount has lost its own."""
    try:
        flush_all(calls)
    except OSError:
        if not calls.recovery.has_failed():
            raise
        with calls.recovery.recovered_to_close():
            flush_all(calls)
