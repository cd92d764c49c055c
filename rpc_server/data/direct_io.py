"""What reads with O_DIRECT need: a descriptor, alignment, and a lock on staging that outlasts a killed server.

Writes always go through the host's page cache. Linux writes a range back before it reads it directly, so reads see
them; but a direct write that meets a buffered one in the same folio can leave stale bytes cached and fail an fsync.
"""

import errno
import fcntl
import os
import time

from rpc_server.wire.linux import is_in_memory

ALIGNMENT = 4096  # Of offsets, lengths and addresses. A disk that needs more answers EINVAL, and is read as usual.

_LOCK_TIMEOUT_S = 20


def reopen(fd: int) -> int | None:
    """Open a descriptor's file again with O_DIRECT, unless that is refused or there is no cache to bypass."""
    if is_in_memory(fd):
        return None
    try:
        direct_fd = os.open(f"/proc/self/fd/{fd}", os.O_RDONLY | os.O_DIRECT | os.O_NONBLOCK)
    except OSError:
        return None
    os.set_blocking(direct_fd, True)
    return direct_fd


def bounce_bytes(stage_bytes: int) -> int:
    """Room for the longest run, widened to alignment at both ends."""
    return (stage_bytes & -ALIGNMENT) + 2 * ALIGNMENT


class StagingLock:
    """Keeps a server from using staging while a disk may still write there for the one before it.

    A killed process can be reaped before the direct reads of its io_uring have ended. Linux keeps a ring's registered
    files open until they have, so every ring registers `fd`, which holds an `flock` on the shared memory.
    """

    def __init__(self, memory_fd: int) -> None:
        self.fd = os.open(f"/proc/self/fd/{memory_fd}", os.O_RDONLY)  # Not a duplicate, which the client would share.

    def acquire(self) -> None:
        deadline = time.monotonic() + _LOCK_TIMEOUT_S
        while True:
            try:
                return fcntl.flock(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    message = "the disk has not finished the reads of the mount's last server; try fs.recover() again"
                    raise TimeoutError(errno.ETIMEDOUT, message) from None
                time.sleep(0.005)

    def close(self) -> None:
        """Release the lock. No read may be under way."""
        fcntl.flock(self.fd, fcntl.LOCK_UN)
        os.close(self.fd)
