"""Whole reads and writes of descriptors, and syncing a folder, for Python on either side."""

import errno
import os
from collections.abc import Callable
from typing import Any


def os_error(code: int) -> OSError:
    return OSError(code, os.strerror(code))


def read_fully(fd: int, buffer: Any, offset: int) -> int:
    """The count, which is short only at the end of the file."""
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
    except PermissionError:  # It is a drop box.
        return
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno != errno.EINVAL:  # This file system has no such thing.
            raise
    finally:
        os.close(fd)
