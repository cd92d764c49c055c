"""All that the server keeps for one mount: its memory, its files, and the threads that serve its rings."""

import contextlib
import errno
import logging
import mmap
import os
import threading
import time
from collections.abc import Callable

import numpy as np

from rpc_server.control.inodes import Inodes
from rpc_server.control.metadata import MetadataRequests
from rpc_server.control.namespace import Namespace
from rpc_server.data import dispatcher, handles, job_threads, jobs, remote_workers, rings, sigbus, workers
from rpc_server.data.direct_io import StagingLock, is_in_memory
from rpc_server.data.metrics import Counts
from rpc_server.data.worker_state import Metrics, Total, Worker
from rpc_server.stores.base import FetchingStore, Store
from rpc_server.stores.choice import Stores
from rpc_server.stores.local import LocalStore
from rpc_server.wire import messages
from rpc_server.wire.linux import cannot_shrink, sealed_memory
from rpc_server.wire.names import NameTable
from rpc_server.wire.native import Address, address_of
from rpc_server.wire.protocol import (
    MAX_INODES,
    METADATA_SLOTS,
    SLOT_BYTES,
    VERSION,
    Area,
    Geometry,
    Header,
    staging_stride,
)

_CANCEL_EVERY_S = 0.005

_log = logging.getLogger(__name__)


class Session:
    """It is halted at first. Either `start` gives it threads, or its owner calls `step`."""

    def __init__(self, memory_fd: int, store: Store, geometry: Geometry, max_open: int = MAX_INODES) -> None:
        names = NameTable(memory_fd, geometry)
        # A memfd that could shrink would let a client end the server with SIGBUS.
        if not cannot_shrink(memory_fd) or os.fstat(memory_fd).st_size < names.end:
            raise OSError(errno.EPROTO, "the shared memory is not sealed, or is too small")
        messages.check_version(int.from_bytes(os.pread(memory_fd, 8, Area.HEADER + Header.VERSION), "little"))
        self.geometry = geometry
        self._store = store
        self._fast = store.is_plain and sigbus.KNOWN_MACHINE
        direct_io = bool(geometry.direct_io) and self._fast
        self._threads: list[threading.Thread] = []
        self._workers = np.zeros((1 + geometry.workers, Worker.BYTES // 8), np.int64)
        self._addresses: list[int] = [worker.ctypes.data for worker in self._workers]
        table = handles.Handles(geometry.inodes, self._addresses[0], len(self._workers), direct_io, store.fd_ceiling)
        self._compile(table)
        self.lends = 0
        with contextlib.ExitStack() as undo:
            shared = undo.enter_context(mmap.mmap(memory_fd, geometry.pinned_bytes))
            self.address = address_of(shared)
            stores = Stores(store, geometry.verify, self.address + Area.HEADER)
            self.inodes = Inodes(geometry, max_open, stores, table, names)
            self.namespace = Namespace(stores, self.inodes, names, geometry.readonly)
            self._staging_lock = None
            if direct_io:
                self._staging_lock = undo.enter_context(contextlib.closing(StagingLock(memory_fd)))
            self._metadata = MetadataRequests(shared, self._workers[0], self.namespace, self.inodes, names)
            for ring in range(len(self._workers)):
                undo.callback(os.close, wake_fd := os.eventfd(0))
                self._set_up(ring, table, wake_fd)
            self._undo = undo.pop_all()

    def _set_up(self, ring: int, table: handles.Handles, wake_fd: int) -> None:
        settings = {
            Worker.SHARED: self.address,
            Worker.RING: ring,
            Worker.FIRST_SLOT: METADATA_SLOTS if ring else 0,
            Worker.END_SLOT: METADATA_SLOTS + (self.geometry.slots if ring else 0),
            Worker.STAGE_BYTES: self.geometry.stage_bytes,
            Worker.HANDLES: table.address,
            Worker.INODES: self.geometry.inodes,
            Worker.PREAD: self._store.pread_address,
            Worker.FORGET: self._store.forget_address,
            Worker.STAGING_STRIDE: staging_stride(self.geometry.stage_bytes),
            Worker.WAKE_FD: wake_fd,
            Worker.FD_CEILING: self._store.fd_ceiling,
        }
        for field, value in settings.items():
            self._workers[ring, field // 8] = value

    def _compile(self, table: handles.Handles) -> None:
        """Run compiled functions once, to no effect, so that no request waits for the compiler."""
        self._workers[:, Worker.STOP // 8] = 1
        slot = np.zeros(SLOT_BYTES, np.uint8)  # Not the client's, which another session may be serving.
        self._workers[0, Worker.SHARED // 8] = slot.ctypes.data - Area.SLOTS
        rings.answer(self._addresses[0], 0, 0, 0, 0, 0)
        self._metrics[:] = 0
        table.offer(0, self._store, None, None)
        table.withdraw(0)

    def compile_threads(self) -> None:
        """While halted: the same for what only threads run, which takes a while if it is not cached."""
        idle = self._addresses[0]
        rings.keep_watch(idle, 0)
        rings.take_when_ready(idle)
        if isinstance(self._store, FetchingStore):
            remote_workers.serve_until_stopped(idle)
            dispatcher.answer(0, 0)
        else:
            workers.serve_until_stopped(idle)
            sigbus.handler()
            job_threads.serve(idle, -1)

    def rewind(self, ticket: int, held: list[int], version: int) -> None:
        """While halted: expect `ticket` next on every ring, and hold just these inodes (see `Inodes.reconcile`)."""
        self.inodes.reconcile(held, version)
        self._workers[:, Worker.HEAD // 8] = self._workers[:, Worker.HINT_HEAD // 8] = ticket
        self._workers[:, Worker.HINT_END // 8] = 0

    def start(self) -> None:
        self.compile_threads()
        if self._staging_lock:
            self._staging_lock.acquire()
        self._workers[:, Worker.STOP // 8] = 0
        self._spawn(self._metadata.serve_until_stopped, isinstance(self._store, FetchingStore))
        self._spawn(rings.keep_watch, self._addresses[0], len(self._addresses))
        if isinstance(self._store, FetchingStore):
            self._spawn(dispatcher.serve, self._store, self._addresses[1:], self.geometry)
        else:
            for worker in self._addresses[1:]:
                self._spawn(self._serve_data, worker)

    @property
    def is_started(self) -> bool:
        return any(thread.is_alive() for thread in self._threads)

    @property
    def is_working(self) -> bool:
        """Whether a request is under way, or a worker still expects one."""
        parked, queued = self._workers[:, Worker.PARKED // 8], self._workers[:, Worker.JOBS // 8]
        return self.is_started and bool(self._metadata.is_working or queued.any() or not parked.all())

    def step(self) -> bool:
        """Answer at most one request of each ring in this thread, and say whether there was any."""
        self.inodes.always_wait = True
        return any([self._metadata.serve_one(), *map(workers.serve_one, self._addresses[1:])])

    def halt(self, timeout_s: float) -> bool:
        """Take no more requests, and say whether those under way ended in time."""
        self._workers[:, Worker.STOP // 8] = 1
        for worker in self._workers:
            os.eventfd_write(int(worker[Worker.WAKE_FD // 8]), 1)
        deadline = time.monotonic() + timeout_s
        for thread in self._threads:
            while thread.is_alive() and (left_s := deadline - time.monotonic()) > 0:
                self._store.cancel()  # Again and again, since a request that was just taken may yet reach it.
                thread.join(min(left_s, _CANCEL_EVERY_S))
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        return not self._threads

    def lend(self, inode: int, kind: int) -> int | None:
        """As `Inodes.lend`."""
        self.lends += 1
        return self.inodes.lend(inode, kind)

    def totals(self) -> dict[str, int]:
        return {total.name.lower(): int(self._workers[:, (Worker.TOTALS + total) // 8].sum()) for total in Total}

    @property
    def _metrics(self) -> Counts:
        return self._workers[:, Worker.METRICS // 8 : (Worker.METRICS + Metrics.BYTES) // 8]

    def metrics(self) -> Counts:
        """Any thread may ask, even after `close`."""
        return self._metrics.sum(axis=0)

    def close(self) -> None:
        """While halted: let go of every file."""
        self.inodes.close()
        for worker in self._addresses:
            handles.close_own(worker, True)
        self._undo.close()

    def _spawn(self, target: Callable[..., None], *arguments: object) -> None:
        thread = threading.Thread(target=target, args=arguments, daemon=True)
        thread.start()
        self._threads.append(thread)

    def _serve_data(self, worker: Address) -> None:
        with contextlib.ExitStack() as stack:
            if self._fast:
                stack.enter_context(sigbus.guarding(worker))
                try:
                    stack.enter_context(jobs.running(worker, self.geometry, self._staging_lock))
                except OSError as error:
                    _log.warning("a gpufs worker will read by pread alone, through the host's page cache: %s", error)
            workers.serve_until_stopped(worker)


def compile_all() -> None:
    """Have every compiled function ready, so that no session waits for the compiler."""
    geometry = Geometry(workers=1, slots=1, stage_bytes=4096, inodes=1)
    with open(sealed_memory(NameTable(-1, geometry).end), "wb", buffering=0) as memory:
        os.pwrite(memory.fileno(), VERSION.to_bytes(8, "little"), Area.HEADER + Header.VERSION)
        with contextlib.closing(Session(memory.fileno(), LocalStore(-1), geometry)) as session:
            session.compile_threads()
        is_in_memory(memory.fileno())
