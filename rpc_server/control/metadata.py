"""The calls of ring 0, which Python answers.

One thread answers those that are quick on a local disk, since more threads would only fight over the GIL. A call that
has to wait returns the rest of its work as a function, for a pool to run. With a remote store, every call does.
"""

import errno
import functools
import logging
import operator
import struct
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from mmap import mmap
from typing import Any

from rpc_server.control.inodes import Inodes
from rpc_server.control.namespace import Namespace
from rpc_server.data import rings
from rpc_server.data.worker_state import Worker
from rpc_server.wire.file_io import os_error
from rpc_server.wire.names import NameTable
from rpc_server.wire.native import Address
from rpc_server.wire.protocol import LOW_MASK, METADATA_SLOTS, METADATA_STAGE_BYTES, PATH_BYTES, Area, Extent, Op

Results = tuple[int, int, int]
Work = Callable[[], "Results | Work"]

_REQUEST = struct.Struct("<4q")
_DONE = (0, 0, 0)
_log = logging.getLogger(__name__)


class MetadataRequests:
    def __init__(self, shared: mmap, worker: Any, namespace: Namespace, inodes: Inodes, names: NameTable) -> None:
        self._shared = shared
        self._request = memoryview(worker).cast("B")[Worker.REQUEST :]
        self._worker: Address = worker.ctypes.data
        self._namespace = namespace
        self._inodes = inodes
        self._names = names
        self._answering = threading.Lock()
        self._under_way: set[int] = set()  # Their slots.
        self._handlers: dict[int, Callable[[int, int, int, int], Results | Work]] = {
            Op.OPEN: self._open,
            Op.CLOSE: self._close,
            Op.SYNC: self._sync,
            Op.TRUNCATE: self._truncate,
            Op.UNLINK: self._unlink,
            Op.RENAME: self._rename,
            Op.MKDIR: self._mkdir,
            Op.LIST: self._list,
        }

    @property
    def is_working(self) -> bool:
        return bool(self._under_way)

    def serve_one(self) -> bool:
        """Answer the next call, if there is one, before returning."""
        entry = rings.take(self._worker)
        if entry != rings.NONE:
            self._finish(entry, time.monotonic_ns(), self._work_of(entry), operator.call)
        return entry != rings.NONE

    def serve_until_stopped(self, all_wait: bool) -> None:
        """When it returns, no call is under way."""
        self._under_way.clear()  # An earlier run leaves a call there if it could not start a thread for it.
        with ThreadPoolExecutor(METADATA_SLOTS) as pool:
            begin: Callable[..., object] = pool.submit if all_wait else operator.call
            while (entry := rings.take_when_ready(self._worker)) != rings.NONE:
                if entry & LOW_MASK not in self._under_way:  # A sound client's never is. This bounds the pool's queue.
                    self._under_way.add(entry & LOW_MASK)
                    begin(self._finish, entry, time.monotonic_ns(), self._work_of(entry), pool.submit)

    def _work_of(self, entry: int) -> Work:
        """For the request that the worker has just taken."""
        op, warp, first, second = _REQUEST.unpack_from(self._request)
        staging = Area.METADATA_STAGING + (entry & LOW_MASK) * METADATA_STAGE_BYTES
        return functools.partial(self._handlers.get(op, self._refuse), staging, warp, first, second)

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
            rings.answer(self._worker, entry, *outcome, time.monotonic_ns() - taken_ns)

    def _path(self, staging: int, length: int) -> bytes:
        if not 0 <= length < PATH_BYTES:
            raise os_error(errno.ENAMETOOLONG)
        path = self._shared[staging : staging + length]
        if b"\0" in path:
            raise os_error(errno.EINVAL)
        return path

    def _refuse(self, staging: int, warp: int, first: int, second: int) -> Results:
        raise os_error(errno.EINVAL)

    def _open(self, staging: int, warp: int, flags: int, length: int) -> Results | Work:
        path = self._path(staging, length)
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

    def _close(self, staging: int, warp: int, inode: int, open_refs: int) -> Results:
        return self._inodes.release(inode & Extent.INODE_MASK, open_refs, inode & ~Extent.INODE_MASK)

    def _sync(self, staging: int, warp: int, inode: int, unused: int) -> Work:
        def sync() -> Results:
            self._inodes.sync(inode)
            return _DONE

        return sync

    def _truncate(self, staging: int, warp: int, inode: int, size: int) -> Work:
        return lambda: (0, self._inodes.truncate(inode, size), 0)

    def _unlink(self, staging: int, warp: int, unused: int, length: int) -> Results:
        dropped = self._namespace.unlink(self._path(staging, length))
        return dropped[:3] if dropped else _DONE

    def _rename(self, staging: int, warp: int, new_length: int, length: int) -> Results:
        dropped = self._namespace.rename(self._path(staging, length), self._path(staging + PATH_BYTES, new_length))
        return dropped[:3] if dropped else _DONE

    def _mkdir(self, staging: int, warp: int, unused: int, length: int) -> Results:
        self._namespace.mkdir(self._path(staging, length))
        return _DONE

    def _list(self, staging: int, warp: int, index: int, length: int) -> Results:
        names = self._namespace.list(self._path(staging, length))
        name = names[index][: PATH_BYTES - 1] if 0 <= index < len(names) else b""
        self._shared[staging + PATH_BYTES : staging + PATH_BYTES + len(name) + 1] = name + b"\0"
        return len(name), 0, 0
