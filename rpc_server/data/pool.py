"""A session's workers, as Python sees them: their memory, their threads' set-up, and their counts."""

import contextlib
import logging
import os

import numpy as np
from numpy.typing import NDArray

from rpc_server.data import handles, jobs, pacing, workers
from rpc_server.data.direct_io import StagingLock
from rpc_server.data.hints import HINT_JOBS
from rpc_server.data.job_threads import Guard
from rpc_server.data.mapped import sigbus
from rpc_server.data.metrics import Counts
from rpc_server.data.precompile import compile_all
from rpc_server.data.worker_state import Metrics, Total, Worker
from rpc_server.stores.base import FetchingStore, Store
from rpc_server.wire.linux import ask_for_slice
from rpc_server.wire.native import Address, private_memory
from rpc_server.wire.placement import claimed_cpus, keep_to
from rpc_server.wire.protocol import MAX_EXTENTS, MAX_SLOTS, METADATA_SLOTS, Geometry, staging_stride

_TOTALS = [total for total in Total if total != Total.BYTES]

_log = logging.getLogger(__name__)


class WorkerPool:
    """A worker for each ring of the shared memory at `shared`. Python runs ring 0's. They are stopped at first."""

    def __init__(self, memory_fd: int, shared: Address, store: Store, geometry: Geometry, guard: Guard) -> None:
        compile_all()
        self.is_remote = isinstance(store, FetchingStore)  # Any call of the mount's store may take a round trip.
        memory = private_memory((1 + geometry.workers) * Worker.BYTES)  # Aligned, so that fields keep to their lines.
        self.words = np.frombuffer(memory, np.int64).reshape(-1, Worker.BYTES // 8)
        self.addresses: list[Address] = [worker.ctypes.data for worker in self.words]
        self._geometry = geometry
        self._guard = guard
        self._is_plain = store.is_plain
        direct_io = bool(geometry.direct_io) and store.is_plain
        with contextlib.ExitStack() as undo:
            self._cpus = undo.enter_context(claimed_cpus(geometry.gpu_node, geometry.workers))
            self.handles = handles.Handles(geometry.inodes, self.addresses, store, direct_io, guard)
            undo.callback(self.handles.close)
            self._staging_lock = undo.enter_context(contextlib.closing(StagingLock(memory_fd))) if direct_io else None
            for ring, worker in enumerate(self.words):
                undo.callback(os.close, wake_fd := os.eventfd(0))
                settings = {
                    Worker.SHARED: shared,
                    Worker.RING: ring,
                    Worker.RINGS: len(self.words),
                    Worker.FIRST_SLOT: METADATA_SLOTS if ring else 0,
                    Worker.END_SLOT: METADATA_SLOTS + (geometry.slots if ring else 0),
                    Worker.STAGE_BYTES: geometry.stage_bytes,
                    Worker.STAGING_STRIDE: staging_stride(geometry.stage_bytes),
                    Worker.HANDLES: self.handles.address,
                    Worker.INODES: geometry.inodes,
                    Worker.WAKE_FD: wake_fd,
                    Worker.FD_CEILING: store.fd_ceiling,
                    Worker.STOP: 1,
                    Worker.CLIENT_FD: -1,
                }
                worker[[field // 8 for field in settings]] = list(settings.values())
            self._jobs = {worker: jobs.Supply(worker, *self._supply(direct_io)) for worker in self.addresses[1:]}
            self._undo = undo.pop_all()

    def _supply(self, direct_io: bool) -> tuple[int, int]:
        """How many jobs a worker has, and how many requests it can keep."""
        if self.is_remote:  # Enough that it never waits, so no hit is behind a miss.
            requests = -(-self._geometry.slots // self._geometry.workers) + 1  # Of its own ring.
            for_others = jobs.JOBS_A_WORKER  # It takes from their rings only within so many jobs.
            return requests * MAX_EXTENTS + for_others + HINT_JOBS, requests + for_others
        count = jobs.count_for_disk(self._geometry.stage_bytes, direct_io)
        return count, count + 1  # Each kept request has a job, but for the one in hand.

    def _column(self, field: Worker) -> NDArray[np.int64]:
        return self.words[:, field // 8]

    def rewind(self, ticket: int) -> None:
        """Have the stopped workers expect `ticket` next, in their rings of requests and of hints, and nothing older."""
        self._column(Worker.HEAD)[:] = self._column(Worker.HINT_HEAD)[:] = ticket
        self._column(Worker.HINT_END)[:] = self._column(Worker.PASSED_HEAD)[:] = self._column(Worker.PASSED_TAIL)[:] = 0
        self.words[:, Worker.PASSED // 8 :][:, :MAX_SLOTS] = 0

    def watch_client(self, socket_fd: int) -> None:
        """Have the workers change nothing once this socket hangs up. It must stay open until they have stopped."""
        self._column(Worker.CLIENT_FD)[:] = socket_fd

    def resume(self) -> None:
        """Undo `stop`, before the workers' threads are started."""
        if self._staging_lock:
            self._staging_lock.acquire()
        self._column(Worker.STOP)[:] = 0

    def stop(self) -> None:
        """Tell every worker, and so the waker, to stop. It does not wait for them."""
        self._column(Worker.STOP)[:] = 1
        for wake_fd in self._column(Worker.WAKE_FD).tolist():
            os.eventfd_write(wake_fd, 1)

    def run_waker(self) -> None:
        keep_to(self._cpus)
        ask_for_slice(pacing.SLICE_NS)
        pacing.run_waker(self.addresses[0])

    def run_worker(self, worker: Address) -> None:
        """Serve the data rings in the calling thread, until the worker is told to stop."""
        keep_to(self._cpus)  # First, so that the threads and buffers of its jobs are near the GPU too.
        with contextlib.ExitStack() as stack:
            if self._is_plain:
                stack.enter_context(sigbus.guarding(worker))
                try:
                    stack.enter_context(self._jobs[worker].running(self._geometry, self._staging_lock, self._guard))
                except OSError as error:
                    _log.warning("a gpufs worker will read by pread alone, through the host's page cache: %s", error)
            ask_for_slice(pacing.SLICE_NS)  # Only now, since the threads of its jobs would inherit it.
            workers.serve(worker, False)

    def step(self) -> list[bool]:
        """Have each stopped worker answer one request for file data in this thread. Returns which of them had one."""
        return [workers.serve(worker, True) for worker in self.addresses[1:]]

    @property
    def is_working(self) -> bool:
        """Whether a job is under way, or a worker has yet to park."""
        return bool(self._column(Worker.JOBS).any() or not self._column(Worker.PARKED).all())

    def totals(self) -> dict[str, int]:
        return {total.name.lower(): int(self.words[:, (Worker.TOTALS + total) // 8].sum()) for total in _TOTALS}

    def metrics(self) -> Counts:
        """The sum of the workers' metrics. Any thread may ask, even after `close`."""
        return self.words[:, Worker.METRICS // 8 : (Worker.METRICS + Metrics.BYTES) // 8].sum(axis=0)

    def close(self) -> None:
        """Close the stopped workers' descriptors."""
        for worker in self.addresses:
            handles.close_reopened(worker, True)
        self._undo.close()
