"""All that the server keeps for one mount: its memory, its files, and the threads that serve its rings."""

import contextlib
import errno
import functools
import mmap
import os
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from rpc_server.control.budget import UNLIMITED, Share
from rpc_server.control.changes import ChangeLog
from rpc_server.control.faults import Faults, GuardedPool
from rpc_server.control.inodes import Inodes
from rpc_server.control.metadata import MetadataRequests
from rpc_server.control.namespace import Namespace
from rpc_server.data.pool import WorkerPool
from rpc_server.stores.base import FetchingStore, Store
from rpc_server.stores.choice import Stores
from rpc_server.wire import messages
from rpc_server.wire.linux import cannot_shrink
from rpc_server.wire.names import NameTable
from rpc_server.wire.native import address_of
from rpc_server.wire.protocol import MAX_INODES, METADATA_SLOTS, Area, Geometry, Header

if TYPE_CHECKING:
    from rpc_server.stores.composite.registry import Composites

_CANCEL_EVERY_S = 0.005


class Session:
    """One mount's server. It is halted at first: either `start` gives it threads, or its owner calls `step`."""

    def __init__(
        self,
        memory_fd: int,
        store: Store,
        geometry: Geometry,
        max_open: int = MAX_INODES,
        max_fds: int = 1 << 31,
        share: Share = UNLIMITED,
        log: ChangeLog | None = None,
    ) -> None:
        names = NameTable(memory_fd, geometry)
        # A memfd that could shrink would let a client end the server with SIGBUS.
        if not cannot_shrink(memory_fd) or os.fstat(memory_fd).st_size < names.end:
            raise OSError(errno.EPROTO, "the shared memory is not sealed, or is too small")
        messages.check_version(int.from_bytes(os.pread(memory_fd, 8, Area.HEADER + Header.VERSION), "little"))
        self.geometry = geometry
        self._store, self._names, self._share = store, names, share
        self._graces_ns = {"store": 0, "decoders": 0}
        store.report_causes_to(names.put_remote_cause)
        self._threads: list[threading.Thread] = []
        with contextlib.ExitStack() as undo:
            shared = undo.enter_context(mmap.mmap(memory_fd, geometry.pinned_bytes + geometry.band_bytes))
            self._shared, self.address = shared, address_of(shared)
            self.faults = Faults(names, self.address + Area.HEADER + Header.ALIVE, isinstance(store, FetchingStore))
            self.workers = WorkerPool(memory_fd, self.address, store, geometry, self.faults.guard)
            undo.callback(self.workers.close)
            self._stores = stores = Stores(store, geometry.verify, self.address + Area.HEADER)
            self.inodes = Inodes(stores, self.workers.handles, names, max_open, max_fds, geometry.readonly, log)
            self.namespace = Namespace(stores, self.inodes, names, geometry.readonly)
            undo.callback(self.namespace.close)
            bands = range(self.address + geometry.pinned_bytes, self.address + len(shared))
            self._metadata = MetadataRequests(shared, bands, self.workers.words[0], self.namespace, self.inodes, names)
            self._undo = undo.pop_all()

    def rewind(self, ticket: int, held: list[int], version: int) -> None:
        """Have a halted session expect `ticket` next on every ring, and hold just these inodes (`Inodes.reconcile`)."""
        self.inodes.reconcile(held, version)
        self._stores.composites.forgive()
        self.workers.rewind(ticket)

    def start(self) -> None:
        """Serve the rings, and say in `Header.ALIVE` that the calling thread sees to them."""
        self._graces_ns["decoders"] = 0
        self._grant("store", 0)
        self._store.ask_for_time_of(functools.partial(self._grant, "store"))
        self.workers.resume()
        self.faults.arm(self.workers.stop)
        self._spawn("metadata", self._serve_metadata)
        self._spawn("waker", self.workers.run_waker)
        for worker in self.workers.addresses[1:]:
            self._spawn("worker", self.workers.run_worker, worker)

    def composites(self) -> "Composites":
        """Return the mount's composites, which load compiled code. Only the control thread may call this."""
        from rpc_server.stores.composite.registry import Composites

        if not isinstance(self._stores.composites, Composites):
            grant, report = functools.partial(self._grant, "decoders"), self._names.put_remote_cause
            readonly, renaming = self.geometry.readonly, self.namespace.renaming
            self._stores.composites = Composites(self._stores, readonly, renaming, grant, report, *self._share)
        return self._stores.composites

    def _grant(self, asker: str, grace_ns: int) -> None:
        self._graces_ns[asker] = grace_ns
        place, grace_ns = Area.HEADER + Header.GRACE_NS, max(self._graces_ns.values())
        with contextlib.suppress(ValueError):  # The session has been closed.
            self._shared[place : place + 8] = grace_ns.to_bytes(8, "little")

    @property
    def is_started(self) -> bool:
        return any(thread.is_alive() for thread in self._threads)

    @property
    def is_working(self) -> bool:
        """Whether a request is under way, or a worker still expects one."""
        return self.is_started and (self._metadata.is_working or self.workers.is_working)

    def step(self) -> bool:
        """Answer at most one request of each ring in this thread, and say whether there was any."""
        self.inodes.always_wait = True
        return any([self._metadata.serve_one(), *self.workers.step()])

    def halt(self, timeout_s: float) -> bool:
        """Take no more requests, and say whether those under way ended in time."""
        self.faults.disarm()
        self.workers.stop()
        deadline = time.monotonic() + timeout_s
        for thread in self._threads:
            while thread.is_alive() and (left_s := deadline - time.monotonic()) > 0:
                self._store.cancel()  # Again and again, since a request that was just taken may yet reach it.
                self._stores.composites.cancel()
                thread.join(min(left_s, _CANCEL_EVERY_S))
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        return not self._threads

    def close(self) -> None:
        """Close every file of a halted session."""
        with self._undo:
            self.inodes.close()
            self._store.cancel()  # A survey or a decoder may be waiting for it.
            self._stores.composites.close()

    def _serve_metadata(self) -> None:
        # The mount is to fail before the wait for the pool, which may be long.
        with GuardedPool(self.faults, "metadata pool", METADATA_SLOTS) as pool, self.faults.guard("metadata"):
            self._metadata.serve_until_stopped(self.workers.is_remote, pool.submit)

    def _spawn(self, role: str, target: Callable[..., None], *arguments: object) -> None:
        def run() -> None:
            with self.faults.guard(role):
                target(*arguments)

        thread = threading.Thread(target=run, name=f"gpufs-{role}", daemon=True)
        try:
            thread.start()
        except RuntimeError as error:
            self.faults.report(f"its {role} thread could not be started", error)
            raise
        self._threads.append(thread)
