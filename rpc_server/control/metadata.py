"""The metadata requests of ring 0, which Python answers.

One thread answers those that are quick on a local disk, since more threads would only fight over the GIL. A request
that has to wait returns the rest of its work as a function, for a pool to run. With a remote store the pool runs all.
So it does while one that should have been quick is not, as `standby.py` describes.
"""

import errno
import functools
import logging
import operator
import struct
import threading
import time
from collections.abc import Callable
from mmap import mmap
from typing import Any

from rpc_server.control.inodes import Inodes
from rpc_server.control.namespace import Namespace
from rpc_server.control.standby import Standby
from rpc_server.data import pacing, replies, rings
from rpc_server.data.worker_state import Metrics, Worker
from rpc_server.wire.file_io import os_error
from rpc_server.wire.names import NameTable
from rpc_server.wire.native import Address
from rpc_server.wire.protocol import BLOCK_BYTES, LOW_MASK, METADATA_STAGE_BYTES, PATH_BYTES, Area, Extent, Mark, Op

Results = tuple[int, int, int]
Work = Callable[[], "Results | Work"]

_REQUEST = struct.Struct("<4q")
_DONE = (0, 0, 0)
_log = logging.getLogger(__name__)


class MetadataRequests:
    def __init__(
        self, shared: mmap, bands: range, worker: Any, namespace: Namespace, inodes: Inodes, names: NameTable
    ) -> None:
        self._shared = shared
        self._bands = bands  # The addresses of the buffers for them.
        self._request = memoryview(worker).cast("B")[Worker.REQUEST :]
        self._words = worker
        self._worker: Address = worker.ctypes.data
        self._namespace = namespace
        self._inodes = inodes
        self._names = names
        self._answering = threading.Lock()
        self._under_way: set[int] = set()  # Their slots.

    @property
    def is_working(self) -> bool:
        return bool(self._under_way)

    def serve_one(self) -> bool:
        """Answer the next request, if there is one, before returning."""
        entry = rings.take(self._worker)
        if entry != rings.NONE:
            self._finish(entry, time.monotonic_ns(), self._work_of(entry), operator.call)
        return entry != rings.NONE

    def serve_until_stopped(self, all_wait: bool, run_later: Callable[..., object]) -> None:
        """Serve ring 0 until its worker is told to stop. `run_later` calls a function in a thread of the pool."""
        self._under_way.clear()  # An earlier run leaves a slot there if it could not start a thread for it.
        standby = Standby(run_later, functools.partial(self._pass_on, run_later), self._is_stopped)
        begin: Callable[..., object] = run_later if all_wait else standby.run_now
        while (entry := pacing.take_when_ready(self._worker)) != rings.NONE:
            self._begin(entry, begin, run_later)

    def _is_stopped(self) -> bool:
        return bool(self._words[Worker.STOP // 8])

    def _pass_on(self, run_later: Callable[..., object]) -> bool:
        if (entry := rings.take(self._worker)) != rings.NONE:
            self._begin(entry, run_later, run_later)
        return entry != rings.NONE

    def _begin(self, entry: int, begin: Callable[..., object], run_later: Callable[..., object]) -> None:
        if entry & LOW_MASK not in self._under_way:  # Only a faulty client's is. This bounds the pool's queue.
            self._under_way.add(entry & LOW_MASK)
            begin(self._finish, entry, time.monotonic_ns(), self._work_of(entry), run_later)

    def _work_of(self, entry: int) -> Work:
        """The function that answers the request which the worker has just taken."""
        op, warp, first, second = _REQUEST.unpack_from(self._request)
        staging = Area.METADATA_STAGING + (entry & LOW_MASK) * METADATA_STAGE_BYTES
        return functools.partial(self._perform, op, staging, warp, first, second)

    def _finish(self, entry: int, taken_ns: int, work: Work, run_later: Callable[..., object]) -> None:
        try:
            outcome = work()
        except OSError as error:
            outcome = (-(error.errno or errno.EIO), 0, 0)
        except Exception:
            _log.exception("a call failed unexpectedly")  # The warp still gets an answer.
            outcome = (-errno.EIO, 0, 0)
        if callable(outcome):
            run_later(self._finish, entry, taken_ns, outcome, run_later)
            return
        self._under_way.discard(entry & LOW_MASK)
        with self._answering:
            replies.reply_to_metadata(self._worker, entry, *outcome, time.monotonic_ns() - taken_ns)

    def _path(self, staging: int, length: int) -> bytes:
        if not 0 <= length < PATH_BYTES:
            raise os_error(errno.ENAMETOOLONG)
        path = self._shared[staging : staging + length]
        if b"\0" in path:
            raise os_error(errno.EINVAL)
        return path

    def _perform(self, op: int, staging: int, warp: int, first: int, second: int) -> Results | Work:
        """Do what a request asks, or the part of it that does not wait. `Op` says what the last two arguments are."""
        scratch = None
        match op:
            case Op.OPEN:
                return self._open(self._path(staging, second), first, warp)
            case Op.CLOSE:
                return self._inodes.release(first & Extent.INODE_MASK, second, first & ~Extent.INODE_MASK)
            case Op.SYNC:
                return functools.partial(self._sync, first)
            case Op.TRUNCATE:
                return lambda: (0, self._inodes.truncate(first, second), 0)
            case Op.WRITE_BAND:
                return functools.partial(self._write_band, first, second)
            case Op.MEASURE | Op.APPEND:
                return self._inodes.measure(first, to_append=op == Op.APPEND)
            case Op.CHANGES:
                return self._changes(first & Extent.INODE_MASK, first >> Mark.TAG_SHIFT, second, staging)
            case Op.LIST:
                return self._list(self._path(staging, second), first, staging + PATH_BYTES)
            case Op.UNLINK:
                scratch = self._namespace.unlink(self._path(staging, second))
            case Op.RENAME:
                scratch = self._namespace.rename(self._path(staging, second), self._path(staging + PATH_BYTES, first))
            case Op.MKDIR:
                self._namespace.mkdir(self._path(staging, second))
            case _:
                raise os_error(errno.EINVAL)
        return scratch[:3] if scratch else _DONE

    def _open(self, path: bytes, flags: int, warp: int) -> Results | Work:
        try:
            check = self._namespace.open(path, flags)
        except OSError as error:
            self._names.put_failure(warp, error.errno or errno.EIO, path)
            raise
        if not check.wait_s:
            return check[:3]

        def check_again() -> Results:
            time.sleep(check.wait_s)
            try:
                return self._inodes.check(check.inode & Extent.INODE_MASK)[:3]
            except OSError:
                return check[:3]  # Still right, only not trusted for the next open.

        return check_again

    def _sync(self, inode: int) -> Results:
        self._namespace.sync(inode)
        return _DONE

    def _changes(self, inode: int, most: int, known: int, target: int) -> Results:
        packed, version, size = self._inodes.take_pieces(inode, known, most, METADATA_STAGE_BYTES // 8)
        self._shared[target : target + len(packed)] = packed
        return len(packed) // 8, version, size

    def _write_band(self, first_row: int, word: int) -> Results:
        rows = range(first_row, first_row + ((word >> Extent.LENGTH_SHIFT) & Extent.LENGTH_MASK))
        memory = self._bands[(word % (1 << 64) >> Extent.STAGE_SHIFT) * BLOCK_BYTES :]
        written = self._inodes.write_band(word & Extent.INODE_MASK, rows, memory.start, len(memory))
        with self._answering:
            self._words[(Worker.METRICS + Metrics.BYTES_WRITTEN) // 8] += written
        return _DONE

    def _list(self, path: bytes, index: int, target: int) -> Results:
        name = self._namespace.name_at(path, index)[: PATH_BYTES - 1]
        self._shared[target : target + len(name) + 1] = name + b"\0"
        return len(name), 0, 0
