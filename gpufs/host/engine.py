"""A mount's working parts and their lifetime: the device, the shared memory and the server.

The lock keeps host calls, which share one mailbox, apart from each other and from recovery. Launches do not take it.
"""

import contextlib
import errno
import logging
import os
import queue
import threading
from collections.abc import Callable, Iterator

import numpy as np

from gpufs.backend import Backend
from gpufs.device.layout import (
    MAILBOX_DATA_BYTES,
    OUTCOME_COUNT,
    Client,
    Descriptor,
    Detail,
    Inode,
    Mailbox,
    Outcome,
    Report,
    Service,
    State,
)
from gpufs.device.tables.descriptors import detail_address, word_offset
from gpufs.host.errors import read_report, to_exception, warn_user
from gpufs.host.futures import Background
from gpufs.host.memory import SharedMemory, set_up_device
from gpufs.host.recovery import read_inodes, reset, reset_rings
from gpufs.host.settings import Settings
from rpc_server.wire.client import PrivateServer, Server
from rpc_server.wire.protocol import Extent, Geometry

StartServer = Callable[[int, int, Geometry], Server]  # Given the shared memory's descriptor and the root's.

_DATA = Client.MAILBOX + Mailbox.DATA
_HALT_TIMEOUT_S = 0.15
_CONTROL_TIMEOUT_S = 30.0

_log = logging.getLogger("gpufs")


def outcome_place(number: int) -> int:
    """In the shared memory."""
    return Client.OUTCOMES + number * Outcome.BYTES


def _open_root(root: str) -> int:
    try:
        return os.open(root, os.O_PATH | os.O_DIRECTORY)
    except (FileNotFoundError, NotADirectoryError) as error:
        advice = "mount a folder that exists, and open its files by their paths in it"
        raise OSError(error.errno, f"{error.strerror}; {advice}", root) from None


class Engine:
    def __init__(self, root: str, settings: Settings, backend: Backend, start_server: StartServer) -> None:
        self.settings = settings
        self.backend = backend
        self._start_server = start_server
        self._is_shared = settings.server is not None
        self._lock = threading.RLock()
        self._reports_taken = 0
        self._outcomes: queue.SimpleQueue[int] = queue.SimpleQueue()
        # Those of futures come back only through the background's threads, whose own work may need one first.
        self.outcomes_for_futures = threading.Semaphore(OUTCOME_COUNT * 3 // 4)
        for number in range(OUTCOME_COUNT):
            self._outcomes.put(number)
        with contextlib.ExitStack() as undo:
            self.root_fd = settings.remote.write() if settings.remote else _open_root(root)
            undo.callback(os.close, self.root_fd)
            self.shared = SharedMemory(settings.geometry)
            undo.callback(self.shared.close)
            undo.callback(backend.close)
            self.server = start_server(self.shared.fd, self.root_fd, settings.geometry)  # It starts while we go on.
            undo.callback(lambda: self.server.stop(_CONTROL_TIMEOUT_S))
            undo.callback(self.shared.rewind, settings.first_ticket)  # A stalled server must find no request left.
            self.fs = set_up_device(backend, settings, self.shared)
            reset_rings(backend, self.fs, settings.first_ticket, 0)
            self._start_rings([], 0)
            self.background = undo.enter_context(Background())
            self.close = undo.pop_all().close

    def _start_rings(self, held: list[int], version: int) -> None:
        self.shared.rewind(self.settings.first_ticket)
        self.shared[Client.ABORT] = 0
        self.control("start", self.settings.first_ticket, held, version)
        self._store(self.fs.state + State.FAILED, 0)

    def _load(self, address: int) -> int:
        return int(self.backend.read(address, 1)[0])

    def _store(self, address: int, *words: int) -> None:
        self.backend.write(address, np.array(words, np.int64))

    def control(self, method: str, *arguments: object) -> object:
        return self.server.call(method, *arguments, timeout_s=_CONTROL_TIMEOUT_S)

    def serve(
        self, call: str, service: Service, first: int = 0, second: int = 0, path: bytes | None = None, warps: int = 1
    ) -> int:
        """Have the device library do something, and raise its error as that of `call` on `path`."""
        with self._lock, self.interruptible():
            if service == Service.OPEN:
                self._post(path or b"")
            self.backend.serve(self.fs, (service, first, second), warps)
            result, where = (self.shared[Client.MAILBOX + field] for field in (Mailbox.RESULT, Mailbox.WHERE))
        if result < 0:
            raise to_exception(call, -result, path, where)
        return result

    def ask(self, call: str, service: Service, fd: int, offset: int, length: int, path: bytes) -> dict[Mailbox, int]:
        """`serve` for a range, with all that it leaves in the mailbox."""
        with self._lock:
            self.shared[Client.MAILBOX + Mailbox.LENGTH] = length
            self.serve(call, service, fd, offset, path)
            return {field: self.shared[Client.MAILBOX + field] for field in Mailbox}

    def read_bytes(self, fd: int, path: bytes, offset: int, count: int) -> bytes:
        """`pread` through the cache, for a header. Unlike `File.read`, it waits for no stream and needs no CuPy."""
        data = bytearray()
        while len(data) < count:
            length = min(count - len(data), MAILBOX_DATA_BYTES)
            with self._lock:
                done = self.ask("read", Service.READ, fd, offset + len(data), length, path)[Mailbox.RESULT]
                data += self.shared.bytes[_DATA : _DATA + done]
            if done == 0:
                break
        return bytes(data)

    def write_bytes(self, fd: int, path: bytes, offset: int, data: bytes) -> None:
        while piece := data[:MAILBOX_DATA_BYTES]:
            with self._lock:
                self._post(piece)
                done = self.ask("write", Service.WRITE, fd, offset, len(piece), path)[Mailbox.RESULT]
            offset, data = offset + done, data[done:]

    def _post(self, data: bytes) -> None:
        self.shared.bytes[_DATA : _DATA + len(data)] = data

    def borrow(self, inode: int, kind: int) -> int | None:
        """As `Server.borrow`. A lost server fails the mount, as it would for a warp, so later calls do not wait."""
        try:
            return self.server.borrow(inode, kind, self.settings.timeout_s)
        except (TimeoutError, ConnectionResetError) as error:
            self._fail(error.errno or errno.EIO)
            raise

    def descriptor(self, fd: int) -> int:
        """Its word, as `layout.Descriptor` describes it."""
        return self._load(self.fs.state + State.DESCRIPTORS + word_offset(fd))

    def mark_pinned(self, fd: int) -> None:
        """No kernel may know of the descriptor yet."""
        self._store(self.fs.state + State.DESCRIPTORS + word_offset(fd), self.descriptor(fd) | Descriptor.PINNED)

    def inode(self, fd: int) -> tuple[int, dict[Inode, int]]:
        """The number of an open descriptor's inode, and its fields."""
        inode = self.descriptor(fd) >> Descriptor.INODE_SHIFT & Extent.INODE_MASK
        words = self.backend.read(self.fs.files + inode * Inode.BYTES, Inode.BYTES // 8)
        return inode, {field: int(words[field // 8]) for field in Inode if field != Inode.BYTES}

    def set_detail(self, fd: int, first: Detail, *words: int) -> None:
        self._store(detail_address(self.fs, fd) + first, *words)

    def set_pin_checksums(self, fd: int, address: int) -> None:
        self._store(self._load(self.fs.state + State.PIN_CHECKSUMS) + word_offset(fd), address)

    @contextlib.contextmanager
    def outcome(self, call: str, path: bytes) -> Iterator[int]:
        """Lend the number of an Outcome to a kernel that is queued and waited for in the block, and raise its error."""
        number = self._outcomes.get()
        place = outcome_place(number)
        try:
            if self.shared[place + Outcome.IS_SHORT]:
                self._store(self.fs.state + State.SHORTFALLS + 8 * number, 0)
            self.shared[place + Outcome.ERROR] = self.shared[place + Outcome.IS_SHORT] = 0
            with self.interruptible():
                yield number
            if error := self.shared[place + Outcome.ERROR]:
                raise to_exception(call, error, path, self.shared[place + Outcome.WHERE])
        finally:
            self._outcomes.put(number)

    def shortfall(self, number: int) -> int:
        """The bytes that the transfer with this Outcome did not move."""
        is_short = self.shared[outcome_place(number) + Outcome.IS_SHORT]
        return self._load(self.fs.state + State.SHORTFALLS + 8 * number) if is_short else 0

    def take_error(self) -> OSError | None:
        """What kernels remembered. It makes no CUDA call unless there is something."""
        if self.shared[Client.REPORT + Report.SERIAL] == self._reports_taken:
            return None
        with self._lock:
            if self.shared[Client.REPORT + Report.SERIAL] == self._reports_taken:
                return None
            self._reports_taken += 1
            error = read_report(self.shared)
            self._store(self.fs.state + State.REPORT_TAKEN, 0)
            return error

    def wait(self) -> None:
        """For the GPU, and for the transfers that have futures."""
        with self.interruptible():
            self.background.drain()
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
        return bool(self._load(self.fs.state + State.FAILED))

    def _fail(self, code: int) -> None:
        self.shared[Client.ABORT] = code  # Waiting warps see this one even if the copy below has to queue.
        self._store(self.fs.state + State.FAILED, code)

    def recover(self, *, promptly: bool = False, start_server: StartServer | None = None) -> None:
        """A stalled private server is killed. But scratch files end with it, and a shared one is not ours to kill.
        Those are given the mount's timeout; or, `promptly`, they are left alone and the mount stays failed."""
        self.backend.synchronize()
        _log.info("recovering the mount of server %d", self.server.pid)
        with self._lock:
            inodes = read_inodes(self.backend, self.fs)
            has_scratch = bool(inodes[Inode.SCRATCH].any())
            is_worth_waiting = has_scratch or self._is_shared
            try:
                halted = self._halt(self.settings.timeout_s if is_worth_waiting and not promptly else _HALT_TIMEOUT_S)
                if not halted:
                    if is_worth_waiting and promptly:
                        return
                    self._replace_server(has_scratch, start_server or self._start_server)
                self._start_rings(*reset(self.backend, self.fs, inodes, self.settings.first_ticket, halted))
            except BaseException as error:  # No one serves the rings.
                code = errno.ETIMEDOUT if isinstance(error, TimeoutError) else errno.ECONNRESET
                self._fail(code if isinstance(error, OSError) else errno.ECANCELED)
                raise
            finally:
                self.take_error()
            for inode in np.flatnonzero(inodes[Inode.TRUNCATING]).tolist():
                with contextlib.suppress(OSError):  # Its caller has been told that it failed.
                    self.serve("truncate", Service.TRUNCATE_AGAIN, inode, int(inodes[Inode.TRUNCATING][inode]) - 1)

    @contextlib.contextmanager
    def recovered_to_close(self) -> Iterator[None]:
        """If a shared server has ended, a private one stands in for the last flush, and for nothing else."""
        lost = self.server
        try:
            self.recover(start_server=PrivateServer)
            yield
        except BaseException:
            if self._is_shared and self.server is not lost:
                self._fail(errno.ECONNRESET)
                self.server.stop(self.settings.timeout_s)
            raise

    def _halt(self, timeout_s: float) -> bool:
        try:
            return bool(self.server.call("halt", timeout_s, timeout_s=timeout_s + _HALT_TIMEOUT_S))
        except OSError:
            return False

    def _replace_server(self, has_scratch: bool, start_server: StartServer) -> None:
        lost = self.server.pid
        if not self.server.can_be_stopped():
            advice = "call fs.recover() again once it goes on, or has been killed and started anew"
            raise OSError(errno.ETIMEDOUT, f"the shared gpufs server (process {lost}) is stalled; {advice}")
        self.server.stop(self.settings.timeout_s)
        self.server = start_server(self.shared.fd, self.root_fd, self.settings.geometry)
        _log.info("server %d takes the place of server %d", self.server.pid, lost)
        if has_scratch:
            warn_user("gpufs had to replace its server, and the mount's O_NOSYNC files ended with it")
