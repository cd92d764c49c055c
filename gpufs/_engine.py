"""A mount's working parts and their lifetime: the device, the shared memory and the server.

The lock keeps host calls, which share one mailbox, apart from each other and from recovery. Launches do not take it.
"""

import contextlib
import errno
import os
import threading
import warnings
from collections.abc import Callable, Iterator

import numpy as np

from gpufs._backend import Backend
from gpufs._errors import read_report, to_exception
from gpufs._memory import SharedMemory, set_up_device
from gpufs._reset import read_records, reset, reset_rings
from gpufs._settings import Settings
from gpufs.device.layout import Client, Mailbox, Record, Report, Service, State
from rpc_server.client import Server
from rpc_server.protocol import Geometry

StartServer = Callable[[int, int, Geometry], Server]  # Given the shared memory's descriptor and the root's.

_HALT_TIMEOUT_S = 0.15
_CONTROL_TIMEOUT_S = 30.0


class Engine:
    def __init__(self, root: str, settings: Settings, backend: Backend, start_server: StartServer) -> None:
        self.settings = settings
        self.backend = backend
        self._start_server = start_server
        self._lock = threading.RLock()
        self._reports_taken = 0
        with contextlib.ExitStack() as undo:
            self._root_fd = os.open(root, os.O_PATH | os.O_DIRECTORY)
            undo.callback(os.close, self._root_fd)
            self.shared = SharedMemory(settings.geometry)
            undo.callback(self.shared.close)
            undo.callback(backend.close)
            self.server = start_server(self.shared.fd, self._root_fd, settings.geometry)  # It starts while we go on.
            undo.callback(lambda: self.server.stop(_CONTROL_TIMEOUT_S))
            self.fs = set_up_device(backend, settings, self.shared)
            reset_rings(backend, self.fs, settings.first_ticket, 0)
            self._start_rings([], 0)
            self.close = undo.pop_all().close

    def _start_rings(self, held: list[int], version: int) -> None:
        self.shared.rewind(self.settings.first_ticket)
        self.shared[Client.ABORT] = 0
        self.control("start", self.settings.first_ticket, held, version)

    def control(self, method: str, *arguments: object) -> object:
        return self.server.call(method, *arguments, timeout_s=_CONTROL_TIMEOUT_S)

    def serve(
        self, call: str, service: Service, first: int = 0, second: int = 0, path: bytes | None = None, warps: int = 1
    ) -> int:
        """Have the device library do something, and raise its error as that of `call` on `path`."""
        with self._lock, self.interruptible():
            mailbox = Client.MAILBOX
            self.shared.bytes[mailbox + Mailbox.PATH : mailbox + Mailbox.PATH + len(path or b"")] = path or b""
            self.backend.serve(self.fs, (service, first, second), warps)
            result = self.shared[mailbox + Mailbox.RESULT]
        if result < 0:
            raise to_exception(call, -result, path)
        return result

    def take_error(self) -> OSError | None:
        """What kernels remembered. It makes no CUDA call unless there is something."""
        if self.shared[Client.REPORT + Report.SERIAL] == self._reports_taken:
            return None
        with self._lock:
            if self.shared[Client.REPORT + Report.SERIAL] == self._reports_taken:
                return None
            self._reports_taken += 1
            error = read_report(self.shared)
            self.backend.write(self.fs.state + State.REPORT_TAKEN, np.zeros(1, np.int64))
            return error

    def wait(self) -> None:
        with self.interruptible():
            self.backend.synchronize()

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """On Ctrl-C, fail the calls of the running kernels so that they end, and recover."""
        try:
            yield
        except KeyboardInterrupt:
            self._fail(errno.ECANCELED)
            self.recover(promptly=True)
            raise

    def has_failed(self) -> bool:
        return bool(self.backend.read(self.fs.state + State.FAILED, 1)[0])

    def _fail(self, code: int) -> None:
        self.shared[Client.ABORT] = code  # Waiting warps see this one even if the copy below has to queue.
        self.backend.write(self.fs.state + State.FAILED, np.array([code], np.int64))

    def recover(self, *, promptly: bool = False) -> None:
        """Scratch files end with their server. So where there are any, a busy server is given the mount's timeout; or,
        `promptly`, it is left alone and the mount stays failed."""
        self.backend.synchronize()
        with self._lock:
            records = read_records(self.backend, self.fs)
            has_scratch = bool(records[Record.SCRATCH].any())
            try:
                halted = self._halt(self.settings.timeout_s if has_scratch and not promptly else _HALT_TIMEOUT_S)
                if not halted:
                    if has_scratch and promptly:
                        return
                    self._replace_server(has_scratch)
                self._start_rings(*reset(self.backend, self.fs, records, self.settings.first_ticket, halted))
            except BaseException:
                self._fail(errno.ECANCELED)  # No one serves the rings.
                raise
            finally:
                self.take_error()
            for record in np.flatnonzero(records[Record.TRUNCATING]).tolist():
                with contextlib.suppress(OSError):  # Its caller has been told that it failed.
                    self.serve("truncate", Service.TRUNCATE_AGAIN, record, int(records[Record.TRUNCATING][record]) - 1)

    def _halt(self, timeout_s: float) -> bool:
        try:
            return bool(self.server.call("halt", timeout_s, timeout_s=timeout_s + _HALT_TIMEOUT_S))
        except OSError:
            return False

    def _replace_server(self, has_scratch: bool) -> None:
        self.server.stop(self.settings.timeout_s)
        self.server = self._start_server(self.shared.fd, self._root_fd, self.settings.geometry)
        if has_scratch:
            warnings.warn("gpufs had to replace its server, and the mount's O_NOSYNC files ended with it", stacklevel=4)
