"""File I/O for Python on either side: whole reads and writes, and files that appear whole or not at all."""

import contextlib
import errno
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any


def os_error(code: int) -> OSError:
    return OSError(code, os.strerror(code))


@contextlib.contextmanager
def closing_fd(fd: int, close: Callable[[int], None] = os.close) -> Iterator[int]:
    """Yield a descriptor, or a store's fd, and close it at the end."""
    try:
        yield fd
    finally:
        close(fd)


def read_fully(fd: int, buffer: Any, offset: int) -> int:
    """Fill a buffer from a file. Returns the count, which is short only at the end of the file."""
    target, done = memoryview(buffer).cast("B"), 0
    while done < len(target) and (count := os.preadv(fd, [target[done:]], offset + done)):
        done += count
    return done


def write_fully(fd: int, data: Any, offset: int) -> None:
    rest = memoryview(data).cast("B")
    while rest:
        count = os.pwrite(fd, rest, offset)
        if not count:
            raise os_error(errno.EIO)
        rest, offset = rest[count:], offset + count


def sync_folder(path: Any, open_path: Callable[[Any, int], int] = os.open) -> None:
    try:
        fd = open_path(path, os.O_RDONLY | os.O_DIRECTORY)
    except PermissionError:  # The folder may be written but not read.
        return
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno != errno.EINVAL:  # This file system does not sync folders.
            raise
    finally:
        os.close(fd)


@contextlib.contextmanager
def drafted(path: Path) -> Iterator[Path]:
    """Yield a path at which to make a file, or a folder of files. It is then synced and renamed to `path`.

    After an error or a crash, `path` is as it was.
    """
    with tempfile.TemporaryDirectory(prefix=".gpufs-draft-", dir=path.parent) as folder:
        draft = Path(folder, "draft")
        yield draft
        for made in [*draft.glob("*"), draft]:
            with closing_fd(os.open(made, os.O_RDONLY)) as fd:
                os.fsync(fd)
        draft.replace(path)
    sync_folder(path.parent)
