"""Writing dirty bytes back from the host's side, where many warps can share the work."""

import numpy as np

from gpufs.device.io.flush import BIG_FLUSH_BYTES
from gpufs.device.layout import FLUSH_WARPS, Record, Service
from gpufs.host.engine import Engine
from gpufs.host.recovery import read_records


def _help(engine: Engine, record: int, dirty_pages: int) -> None:
    if dirty_pages * engine.settings.page_bytes >= BIG_FLUSH_BYTES:
        engine.serve("flush", Service.HELP, record, warps=FLUSH_WARPS)


def get_ahead(engine: Engine, fd: int) -> None:
    """Write most of a large file back, before the one warp of a close or a sync sees to the rest."""
    record, fields = engine.record(fd)
    if not fields[Record.SCRATCH]:
        _help(engine, record, fields[Record.DIRTY])


def flush_all(engine: Engine) -> None:
    """Try every file, then raise the first error."""
    records = read_records(engine.backend, engine.fs)
    dirty = records[Record.DIRTY] * (records[Record.SCRATCH] == 0)
    if dirty.any():
        for record in np.flatnonzero(dirty).tolist():
            _help(engine, record, int(dirty[record]))
        engine.serve("flush", Service.FLUSH_MANY, len(dirty), warps=min(len(dirty), FLUSH_WARPS))
        records = read_records(engine.backend, engine.fs)
    # What is left takes a launch a file, so that an error can name its own.
    still_dirty = (records[Record.DIRTY] > 0) & (records[Record.SCRATCH] == 0)
    unreleased = (records[Record.GRANTS] > 0) & (records[Record.OPENS] == 0)
    unretired = (records[Record.WRITING] > 0) & (records[Record.WRITERS] == 0) & (records[Record.SCRATCH] == 0)
    errors = []
    for record in np.flatnonzero(still_dirty | unreleased | unretired).tolist():
        try:
            engine.serve("flush", Service.FLUSH, record, path=engine.shared.names.get(record).path)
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
