"""A server for many mounts.

Each connection has a thread, and each mount a `Session` with its own workers, inodes and descriptors. Mounts share no
queue, so Linux's scheduler divides the CPUs among them, and a mount that waits for a disk delays no other. Their
metadata requests do share Python's lock.

A mount's thread closes its socket last of all, since the client takes the hang-up to mean that no write of this server
can still land. A session whose workers are stuck in the operating system therefore keeps its place until they return.
"""

import contextlib
import dataclasses
import errno
import gc
import itertools
import logging
import math
import os
import select
import signal
import socket
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from rpc_server.control import budget
from rpc_server.control.changes import ChangeLog
from rpc_server.control.channel import attend
from rpc_server.control.session import Session
from rpc_server.data import metrics
from rpc_server.data.precompile import compile_all
from rpc_server.stores.beneath import BeneathStore, Root
from rpc_server.wire import addresses, messages, protocol
from rpc_server.wire.addresses import Peer
from rpc_server.wire.protocol import Geometry
from rpc_server.wire.text import printable

_GREETING_S = 5  # A connection that says nothing for so long is closed.
_SPARE_CONNECTIONS = 64  # Beside those of mounts.
_QUIET_S = 1.0  # A draining server leaves a mount that has asked nothing for so long.
_LAST_REQUESTS_S = 5.0  # After the drain, for the requests that are under way.

_MakeStore = Callable[[Root, int], Any]

_log = logging.getLogger(__name__)


class Limits(NamedTuple):
    max_clients: int
    max_open: int


@dataclasses.dataclass(eq=False)
class _Client:
    number: int
    pid: int
    since_s: float
    workers: int
    session: Session | None = None


class Server:
    """The connections and the mounts of `gpufs serve`. Any thread may call it."""

    def __init__(
        self, root: Root, readonly: bool, limits: Limits, sole_writer: bool, make_store: _MakeStore = BeneathStore
    ) -> None:
        self._root = root
        self._change_log = ChangeLog() if sole_writer else None
        self._readonly = readonly
        self._limits = limits
        self._share = budget.share_of_a_mount(root.fd_ceiling)
        self._make_store = make_store
        self._since_s = time.monotonic()
        self._leave_by_s: float | None = None  # Set by the drain.
        self._lock = threading.Lock()  # For the rest. It is never held while waiting.
        self._connections = 0
        self._clients: list[_Client] = []
        self._numbers = itertools.count(1)
        self._refused = 0
        self._of_those_who_left = metrics.empty()

    def accept_until(self, listener: socket.socket, stop_fd: int) -> None:
        """Accept connections until `stop_fd` can be read."""
        listener.setblocking(False)
        poller = select.poll()
        for fd in (listener.fileno(), stop_fd):
            poller.register(fd, select.POLLIN)
        while stop_fd not in dict(poller.poll()):
            try:
                self._admit(listener.accept()[0])
            except OSError as error:
                _log.warning("cannot accept a connection: %s", error)
                time.sleep(0.1)

    def drain(self, seconds: float) -> None:
        """From now on, leave each mount once it is quiet, or when `seconds` have passed."""
        self._leave_by_s = time.monotonic() + seconds

    @property
    def is_idle(self) -> bool:
        return not self._clients

    def _admit(self, connection: socket.socket) -> None:
        peer = addresses.peer_of(connection)
        try:
            if peer.uid != os.geteuid():
                raise OSError(errno.EACCES, f"this gpufs server is for user {os.geteuid()} alone")
            with self._lock:
                if self._connections >= self._limits.max_clients + _SPARE_CONNECTIONS:
                    raise OSError(errno.EUSERS, "the gpufs server has too many connections")
                threading.Thread(target=self._converse, args=(connection, peer), daemon=True).start()
                self._connections += 1
        except (OSError, RuntimeError) as error:
            with connection:
                self._refuse(connection, peer, error)

    def _refuse(self, connection: socket.socket, peer: Peer, error: Exception) -> None:
        with self._lock:
            self._refused += 1
        reply = messages.refusal(error)
        messages.send(connection, reply)
        if peer.uid == os.geteuid():  # Others must not be able to fill the log.
            _log.warning("refused process %d: %s", peer.pid, reply[1])

    def _converse(self, connection: socket.socket, peer: Peer) -> None:
        try:
            connection.settimeout(_GREETING_S)
            with messages.received(connection, messages.MAX_SOCKET_BYTES) as (message, fds):
                connection.settimeout(None)
                if message:
                    self._answer(connection, peer, *messages.read_greeting(message), fds)
        except messages.REFUSED as error:
            self._refuse(connection, peer, error)
        finally:
            with self._lock:
                self._connections -= 1
            connection.close()

    def _answer(self, connection: socket.socket, peer: Peer, verb: Any, argument: Any, fds: list[int]) -> None:
        if verb == "describe":
            self._root.check_present()
            messages.send(connection, [0, self._describe()])
        elif verb == "stat":
            messages.send(connection, [0, self._stat()])
        elif verb == "attach":
            self._serve_mount(connection, peer, *messages.read_attach(argument, fds))
            gc.collect()  # A session's tables are large, and in cycles.
        else:
            raise ValueError(f"there is no verb {verb!r:.40}")

    def _serve_mount(
        self, connection: socket.socket, peer: Peer, geometry: Geometry, memory_fd: int, root_fd: int
    ) -> None:
        if self._readonly and not geometry.readonly:
            raise OSError(errno.EROFS, "the gpufs server is read-only, and the mount is not")
        self._root.check_present()
        store = self._make_store(self._root, root_fd)
        max_fds = budget.files_a_mount(self._root.fd_ceiling)
        client = self._enrol(peer, geometry.workers)
        try:
            max_open = min(self._limits.max_open, max_fds)
            session = Session(memory_fd, store, geometry, max_open, max_fds, self._share, self._change_log)
            client.session = session
            _log.info("process %d attached", peer.pid)
            try:
                attend(connection, session, self._stay_with(session))
            finally:
                session.halt(math.inf)
                session.close()
                _log.info("process %d left", peer.pid)
        finally:
            with self._lock:
                self._clients.remove(client)
                if client.session:
                    self._of_those_who_left += client.session.workers.metrics()

    def _enrol(self, peer: Peer, workers: int) -> _Client:
        with self._lock:
            if self._leave_by_s is not None:
                raise OSError(errno.ECONNREFUSED, "the gpufs server is shutting down")
            if len(self._clients) >= self._limits.max_clients:
                limit = f"{self._limits.max_clients} mounts, which is its --max-clients"
                raise OSError(errno.EUSERS, f"the gpufs server already has {limit}")
            if not budget.covers(self._root.fd_ceiling, [workers, *(client.workers for client in self._clients)]):
                advice = "mount with fewer workers, or start the server with a higher `ulimit -Hn`"
                raise OSError(errno.EMFILE, f"the gpufs server has too few descriptors for this mount; {advice}")
            self._clients.append(_Client(next(self._numbers), peer.pid, time.monotonic(), workers))
            return self._clients[-1]

    def _stay_with(self, session: Session) -> Callable[[], bool]:
        """A function that says whether to go on serving a mount, which during a drain means while it is busy."""
        answered, busy_s = -1, 0.0

        def stay() -> bool:
            nonlocal answered, busy_s
            if self._leave_by_s is None:
                return True
            before, now_s = answered, time.monotonic()
            answered = metrics.requests(session.workers.metrics()) + session.inodes.descriptors_asked_for
            if answered != before or session.is_working:
                busy_s = now_s
            return now_s < min(busy_s + _QUIET_S, self._leave_by_s)

        return stay

    def _describe(self) -> dict[str, Any]:
        return {"root": self._root.path(), "readonly": self._readonly}

    def _stat(self) -> dict[str, Any]:
        now_s = time.monotonic()
        with self._lock:
            sessions = [(client, client.session) for client in self._clients if client.session]
            whole, refused = self._of_those_who_left.copy(), self._refused
        clients = []
        for client, session in sessions:
            counts = session.workers.metrics()
            whole += counts
            about = {"id": client.number, "pid": client.pid, "attached_s": now_s - client.since_s}
            clients.append(about | {"open_files": session.inodes.held_count} | metrics.sums(counts))
        return self._describe() | {
            "pid": os.getpid(),
            "protocol": protocol.VERSION,
            "uptime_s": now_s - self._since_s,
            "limits": self._limits._asdict(),
            "refused": refused,
            "clients": clients,
            **metrics.sums(whole),
            **metrics.details(whole),
        }


def run(root_fd: int, address: str, readonly: bool, limits: Limits, drain_s: float, sole_writer: bool) -> None:
    """Serve until SIGTERM or SIGINT, and drain. The process is to end when this returns."""
    root = Root(root_fd, budget.ceiling_for(limits.max_clients))
    if limits.max_open > (most := budget.files_a_mount(root.fd_ceiling)):
        limits = limits._replace(max_open=most)
        _log.info("each mount may have %d files open; a higher `ulimit -Hn` would allow more", limits.max_open)
    _log.info("starting; the first time, this compiles the workers")
    compile_all()
    gc.freeze()  # Numba's objects are many, and a collection holds every mount's metadata requests up.
    server = Server(root, readonly, limits, sole_writer)
    signals_fd, wake_fd = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake_fd, warn_on_full_buffer=False)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, frame: None)
    with addresses.listening(address) as listener:
        _log.info("serving %s%s at %s", printable(root.path()), ", read-only," if readonly else "", printable(address))
        with contextlib.suppress(OSError):
            os.write(1, os.fsencode(printable(address)) + b"\n")
        server.accept_until(listener, signals_fd)
    os.read(signals_fd, 1)
    _log.info("draining for up to %g s", drain_s)
    server.drain(drain_s)
    deadline_s = time.monotonic() + drain_s + _LAST_REQUESTS_S
    while not server.is_idle and time.monotonic() < deadline_s and not select.select([signals_fd], [], [], 0.02)[0]:
        pass
    _log.info("ended" if server.is_idle else "ended, with mounts still attached")
