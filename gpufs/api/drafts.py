"""Making a large file that appears whole or not at all.

It is written under a hidden name beside its place, and locked meanwhile. A draft that no one has locked was left by a
crash, and the next one in that folder removes it.
"""

import contextlib
import fcntl
import os
import re
import secrets
from collections.abc import Iterator
from pathlib import Path

from rpc_server.wire.file_io import closing_fd, sync_folder

_NAME = re.compile(r"\.gpufs-draft-[0-9a-f]{16}")


@contextlib.contextmanager
def replacing(path: Path, mode: int = 0o666, syncs: bool = True) -> Iterator[int]:
    """Yield the descriptor of an empty file, which then takes the place of `path`; durably, if it `syncs`."""
    _remove_abandoned(path.parent)
    draft, fd = _create_locked(path.parent, mode)
    try:
        keep_mode(fd, path)
        yield fd
        if syncs:
            os.fsync(fd)
        else:
            os.close(os.dup(fd))  # A network file system now sends the writes on, and reports their errors.
        os.replace(draft, path)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise
    finally:
        os.close(fd)
    if syncs:
        sync_folder(path.parent)


def keep_mode(fd: int, old: Path, added: int = 0) -> None:
    """Give a new file the permissions of the one that it replaces, if there is one."""
    with contextlib.suppress(FileNotFoundError, PermissionError):
        os.fchmod(fd, old.stat().st_mode & 0o777 | added)


def _create_locked(folder: Path, mode: int) -> tuple[Path, int]:
    while True:
        draft = folder / f".gpufs-draft-{secrets.token_hex(8)}"
        fd = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode)
        with contextlib.suppress(OSError):  # Where there are no locks, no draft is ever taken for abandoned.
            fcntl.flock(fd, fcntl.LOCK_EX)
        if draft.exists():
            return draft, fd
        os.close(fd)  # Another process removed it before it was locked.


def _remove_abandoned(folder: Path) -> None:
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK  # A draft for a read-only file is read-only too.
    with contextlib.suppress(PermissionError):
        for name in filter(_NAME.fullmatch, os.listdir(folder)):
            with contextlib.suppress(OSError), closing_fd(os.open(folder / name, flags)) as fd:
                fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
                os.unlink(folder / name)
