"""The mark of an array that is half restored.

A restore overwrites rows in place, so it first puts a *mark* beside the file, and removes it last. An array that is
opened while its mark is there refuses all but `close` and another restore.
"""

import errno
import os
from pathlib import Path

from gpufs.api.snapshots import Stored
from rpc_server.wire.file_io import sync_folder


def mark_path(file: str, offset: int) -> Path:
    """The path of the mark for the rows that begin at this offset in a file."""
    return Path(f"{os.path.realpath(file)}.gpufs-restoring-{offset}")


def remove(mark: Path) -> None:
    if os.path.lexists(mark):
        mark.unlink(missing_ok=True)
        sync_folder(mark.parent)


def notice(array: Stored, is_new: bool) -> None:
    """Look for the mark of an array that has just been opened. One that `is_new` has replaced the marked rows."""
    if not array.parts.settings.remote:
        mark = mark_path(os.path.join(array.file._mount.root, array.file.name), array.layout.offset)
        if is_new:
            remove(mark)
        elif os.path.lexists(mark):
            guard(array, mark)


def guard(array: Stored, mark: Path) -> None:
    """Have an array refuse its calls for as long as the mark is there."""
    lifetime, mount, name = array.file._lifetime, array.file._mount, array.file.name
    is_composite = bool(array.header.spans)

    def refuse() -> None:
        lifetime.check()
        if os.path.lexists(mark):
            advice = f"finish it with gpufs.torch.restore, or delete {str(mark)!r} to take the rows as they are"
            raise OSError(errno.EUCLEAN, f"a restore of this array has not finished; {advice}", name)
        mount.invalidate(None if is_composite else name)  # Another process may have finished it.
        lifetime.guard = None

    lifetime.guard = refuse
