"""The calls of ring 0, which Python answers.

One thread answers those that are quick on a local disk, since more threads would only fight over the GIL. A call that
has to wait returns the rest of its work as a function, for a pool to run.
"""

import errno
import logging
import struct
import time
from collections.abc import Callable
from mmap import mmap
from typing import Any

from rpc_server import rings
from rpc_server.names import NameTable
from rpc_server.native import Address
from rpc_server.protocol import LOW_MASK, O_RDONLY, PATH_BYTES, SLOW_STAGE_BYTES, Area, Op
from rpc_server.records import Records
from rpc_server.stores.local import os_error
from rpc_server.worker_state import Worker

Results = tuple[int, int, int]
Work = Callable[[], "Results | Work"]

_REQUEST = struct.Struct("<4q")
_DONE = (0, 0, 0)
_log = logging.getLogger(__name__)


class SlowCalls:
    def __init__(self, shared: mmap, worker: Any, records: Records, names: NameTable) -> None:
        self._shared = shared
        self._request = memoryview(worker).cast("B")[Worker.REQUEST :]
        self._worker: Address = worker.ctypes.data
        self._records = records
        self._names = names
        self._handlers: dict[int, Callable[[int, int, int, int], Results | Work]] = {
            Op.OPEN: self._open,
            Op.CLOSE: self._close,
        }

    def serve(self, entry: int, run_later: Callable[..., object]) -> None:
        """Answer the request that the worker has just taken."""
        op, warp, first, second = _REQUEST.unpack_from(self._request)
        handler = self._handlers.get(op, self._refuse)
        staging = Area.SLOW_STAGING + (entry & LOW_MASK) * SLOW_STAGE_BYTES
        self._finish(entry, lambda: handler(staging, warp, first, second), run_later)

    def _finish(self, entry: int, work: Work, run_later: Callable[..., object]) -> None:
        try:
            outcome = work()
        except OSError as error:
            outcome = (-(error.errno or errno.EIO), 0, 0)
        except Exception:
            _log.exception("a call failed unexpectedly")  # The warp still gets an answer.
            outcome = (-errno.EIO, 0, 0)
        if callable(outcome):
            run_later(self._finish, entry, outcome, run_later)
        else:
            rings.answer(self._worker, entry, *outcome)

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
            if flags != O_RDONLY:
                raise os_error(errno.EINVAL)
            check = self._records.open(path, flags)
        except OSError as error:
            self._names.put_failure(warp, error.errno or errno.EIO, path)
            raise
        if not check.wait_s:
            return check[:3]

        def check_again() -> Results:
            time.sleep(check.wait_s)
            try:
                return self._records.check(check.record)[:3]
            except OSError:
                return check[:3]  # Still right, only not trusted for the next open.

        return check_again

    def _close(self, staging: int, warp: int, record: int, grants: int) -> Results:
        self._records.release(record, grants)
        return _DONE
