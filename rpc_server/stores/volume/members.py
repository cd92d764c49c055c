"""A member's file, and which members make up the volume."""

import contextlib
import ctypes
import errno
import fcntl
import itertools
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from enum import IntEnum
from typing import Any, TypeVar

import numpy as np

from rpc_server.stores.base import Store
from rpc_server.stores.volume import PASSING
from rpc_server.stores.volume.extents import move_most
from rpc_server.stores.volume.formats import PULSE_BYTES, WHOLE, Superblock
from rpc_server.stores.volume.layout import PULSE_OFFSET, mask_of
from rpc_server.wire.file_io import write_fully
from rpc_server.wire.linux import blocking_lock_start, c_library, set_byte_lock
from rpc_server.wire.protocol import BLOCK_BYTES

Result = TypeVar("Result")

FORBIDDEN = errno.EACCES, errno.EPERM, errno.EROFS

_PAUSES_S = 0.001, 0.01, 0.1, 0.5
_SYNC_FILE_RANGE_WRITE = 2


class Lock(IntEnum):
    """A member's locks, each by the byte that it covers."""

    WRITER = 0  # For as long as the volume is open to write.
    HOME = 1  # While rows are written at home, by the writer or as a repair.
    JOURNAL = 2  # Once the writer has a journal of its own, which no power loss can have torn.


def patiently(call: Callable[..., Result], *arguments: Any) -> Result:
    """Make a call that may be repeated, and repeat it a few times while its error is a passing one."""
    for pause_s in _PAUSES_S:
        try:
            return call(*arguments)
        except OSError as error:
            if error.errno not in PASSING:
                raise
        time.sleep(pause_s)
    return call(*arguments)


class Member:
    """The file behind one of a volume's links. `error` says why it has no `fd`, or else why it is read-only."""

    def __init__(self, fd: int = -1, error: int = 0) -> None:
        self.fd = fd
        self.error = error
        status = os.fstat(fd) if fd >= 0 else None
        self.identity = status and (status.st_dev, status.st_ino)

    def read(self, length: int, offset: int) -> bytes:
        """Return the bytes at an offset: fewer or none, if they cannot be read. Only a passing error is raised."""
        try:
            return patiently(os.pread, self.fd, length, offset)
        except OSError as error:
            if error.errno in PASSING:
                raise
            return b""

    def read_into(self, buffer: Any, offset: int) -> bool:
        try:
            return bool(patiently(os.preadv, self.fd, [buffer], offset) == buffer.nbytes)
        except OSError as error:
            if error.errno in PASSING:
                raise
            return False

    def write(self, data: Any, offset: int) -> None:
        write_fully(self.fd, data, offset)

    def read_extents(self, buffer: np.ndarray, extents: np.ndarray) -> bool:
        return all(self.read_into(*extent) for extent in move_most(self.fd, buffer, extents, is_write=False))

    def write_extents(self, buffer: np.ndarray, extents: np.ndarray) -> None:
        for extent in move_most(self.fd, buffer, extents, is_write=True):
            self.write(*extent)

    def start_sync(self, start: int, end: int) -> None:
        """Start the write-back of a range, so that the next sync has less to do. That sync reports any error."""
        if start < end:
            length = ctypes.c_int64(end - start)
            c_library.sync_file_range(self.fd, ctypes.c_int64(start), length, _SYNC_FILE_RANGE_WRITE)

    def sync(self) -> None:
        os.fsync(self.fd)

    def evict(self) -> None:
        """Drop the member from the host's page cache, so that the next reads see what the disk holds."""
        with contextlib.suppress(OSError):
            self.sync()
            os.posix_fadvise(self.fd, 0, 0, os.POSIX_FADV_DONTNEED)

    def length(self) -> int:
        return os.fstat(self.fd).st_size

    def allocate(self, start: int, end: int) -> None:
        os.posix_fallocate(self.fd, start, end - start)

    def trim(self, length: int) -> None:
        if self.length() > length:
            os.ftruncate(self.fd, length)

    def pulse(self) -> bytes:
        return self.read(PULSE_BYTES, PULSE_OFFSET)

    def superblock(self) -> Superblock | None:
        """Return the later of the member's two superblocks, or None if neither is valid."""
        both = (Superblock.unpack(self.read(BLOCK_BYTES, offset)) for offset in (0, BLOCK_BYTES))
        return max(filter(None, both), key=lambda sb: (sb.state.generation, sb.rebuilt_rows == WHOLE), default=None)

    def write_superblock(self, superblock: Superblock) -> None:
        """Write a superblock. Generations alternate between two places, so that a torn write leaves the one before."""
        self.write(superblock.pack(), superblock.state.generation % 2 * BLOCK_BYTES)

    def try_lock(self, lock: Lock) -> bool:
        try:
            set_byte_lock(self.fd, fcntl.F_WRLCK, lock)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def unlock(self, lock: Lock) -> None:
        with contextlib.suppress(OSError):
            set_byte_lock(self.fd, fcntl.F_UNLCK, lock)

    def is_locked_elsewhere(self, lock: Lock) -> bool:
        return blocking_lock_start(self.fd, fcntl.F_RDLCK, lock) is not None


def check_room(members: Iterable[Member], length: int) -> None:
    """Raise ENOSPC unless the members can grow to this length. An allocation would fill the disk before it failed."""
    wanted: Counter[int] = Counter()
    for member in members:
        try:
            status, disk = os.fstat(member.fd), os.fstatvfs(member.fd)
        except OSError:
            continue  # The allocation will fail too.
        wanted[status.st_dev] += max(0, length - status.st_size)
        if disk.f_blocks and wanted[status.st_dev] > disk.f_bavail * disk.f_frsize:
            raise OSError(errno.ENOSPC, f"a disk has no room for members of {length:,} bytes")


def follow_link(base: Store, path: bytes, known: Member, to_write: bool) -> Member:
    """Open a link's member. Return `known` if it is the same file, unless `to_write` and it has become writable."""
    try:
        is_same = base.stamp_of_path(path)[:2] == known.identity
        if is_same and not (to_write and known.error):
            return known
        try:
            return Member(base.open(path, os.O_RDWR))
        except OSError as error:
            if error.errno not in FORBIDDEN:
                raise
            return known if is_same else Member(base.open(path, os.O_RDONLY), error.errno)
    except OSError as error:
        if error.errno in (*PASSING, errno.EXDEV):
            raise
        return known if (known.fd, known.error) == (-1, error.errno) else Member(error=error.errno or errno.EIO)


def _live_members(top: Superblock, found: Mapping[Member, Superblock]) -> dict[int, Member]:
    """Return the members that have missed no write as of the superblock `top`, by index.

    A crash can leave such a member one generation behind, or with another try at this one. One that is whole at this
    very state counts even if it is off the roster: a rebuild was about to add it.
    """
    state = top.state
    return {
        sb.index: member
        for member, sb in sorted(found.items(), key=lambda item: (item[1].index, item[1].state.generation))
        if (sb.state.nonce == state.parent or sb.state.parent == state.parent)
        and (sb.shape, sb.rebuilt_rows) == (top.shape, WHOLE)
        and ((state.roster >> sb.index) & 1 or sb.state == state)
    }


def elect(found: Mapping[Member, Superblock]) -> tuple[Superblock, dict[int, Member]]:
    """Return the latest of one volume's superblocks, and the members that are live by it, by index.

    Among rivals, the one with the most live members wins, and then the one that most members hold.
    """
    latest = max(sb.state.generation for sb in found.values())
    votes = Counter((sb.shape, sb.state) for sb in found.values())
    tops = {(sb.shape, sb.state): sb for sb in found.values() if sb.state.generation == latest}
    choices = ((top, _live_members(top, found)) for top in tops.values())
    return max(choices, key=lambda choice: (len(choice[1]), votes[choice[0].shape, choice[0].state]))


def is_split(found: Mapping[Member, Superblock], live: Mapping[int, Member]) -> bool:
    """Tell whether some member was written without any that is live, as two of RAID6's four can be."""
    ours = mask_of(live)
    return bool(live) and any(not (sb.state.roster | (1 << sb.index)) & ours for sb in found.values())


def unsettled(found: Mapping[Member, Superblock], live: Mapping[int, Member]) -> set[Member]:
    """Return the live members that would stop being so if others were lost, as many as the parity is to make up for.

    Crashes during changes of state can leave rival superblocks, which outvote each other once some members are gone.
    """
    ours = {member: found[member] for member in live.values()}
    if len({sb.state for sb in ours.values()}) <= 1:
        return set()
    shaky, spare = set[Member](), len(ours) - next(iter(ours.values())).shape.data_members
    for lost in itertools.chain.from_iterable(itertools.combinations(ours, count + 1) for count in range(spare)):
        left = {member: sb for member, sb in found.items() if member not in lost}
        shaky |= ours.keys() - {*lost, *elect(left)[1].values()}
    return shaky
