"""Writing dirty bytes back from the host's side, where many warps can share the work."""

import numpy as np

from gpufs.device.io.flush import BIG_FLUSH_BYTES
from gpufs.device.layout import FLUSH_WARPS, Inode, Service
from gpufs.host.engine import Engine
from gpufs.host.recovery import read_inodes


def _help(engine: Engine, inode: int, dirty_pages: int) -> None:
    if dirty_pages * engine.settings.page_bytes >= BIG_FLUSH_BYTES:
        engine.serve("flush", Service.HELP, inode, warps=FLUSH_WARPS)


def get_ahead(engine: Engine, fd: int) -> None:
    """Write most of a large file back, before the one warp of a close or a sync sees to the rest."""
    inode, fields = engine.inode(fd)
    if not fields[Inode.SCRATCH]:
        _help(engine, inode, fields[Inode.DIRTY])


def flush_all(engine: Engine) -> None:
    """Try every file, then raise the first error."""
    inodes = read_inodes(engine.backend, engine.fs)
    dirty = inodes[Inode.DIRTY] * (inodes[Inode.SCRATCH] == 0)
    if dirty.any():
        for inode in np.flatnonzero(dirty).tolist():
            _help(engine, inode, int(dirty[inode]))
        engine.serve("flush", Service.FLUSH_MANY, len(dirty), warps=min(len(dirty), FLUSH_WARPS))
        inodes = read_inodes(engine.backend, engine.fs)
    # What is left takes a launch a file, so that an error can name its own.
    still_dirty = (inodes[Inode.DIRTY] > 0) & (inodes[Inode.SCRATCH] == 0)
    unreleased = (inodes[Inode.OPEN_REFS] > 0) & (inodes[Inode.OPENS] == 0)
    unretired = (inodes[Inode.WRITING] > 0) & (inodes[Inode.WRITERS] == 0) & (inodes[Inode.SCRATCH] == 0)
    errors = []
    for inode in np.flatnonzero(still_dirty | unreleased | unretired).tolist():
        try:
            engine.serve("flush", Service.FLUSH, inode, path=engine.shared.names.get(inode).path)
        except OSError as error:
            errors.append(error)
    if errors:
        raise errors[0]


def flush_to_close(engine: Engine) -> None:
    """`flush_all`, with another server if the mount has lost its own."""
    try:
        flush_all(engine)
    except OSError:
        if not engine.has_failed():
            raise
        with engine.recovered_to_close():
            flush_all(engine)
