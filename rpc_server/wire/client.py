"""A mount's link to its server. `messages.py` and `control/channel.py` describe what passes over it."""

import contextlib
import dataclasses
import errno
import os
import re
import select
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

import msgpack
import zmq

from rpc_server.wire import addresses, messages
from rpc_server.wire.messages import MAX_CONTROL_BYTES, MAX_REPLY_BYTES
from rpc_server.wire.names import NameTable
from rpc_server.wire.protocol import Geometry

_START_TIMEOUT_S = 300  # The first start compiles the workers.
_GOODBYE_S = 2
_ZEROMQ_FDS = 8  # What a process's first control socket takes.

_ROOT = {"root": bytes, "readonly": bool}
_SUMS = dict.fromkeys(("requests", "bytes_read", "bytes_written", "errors"), int)
_SHAPES: dict[str, Any] = {  # Of the results of verbs and methods. See `messages.has_shape`.
    "attach": (str, bytes, bool),
    "describe": _ROOT,
    "stat": {
        **_ROOT,
        **_SUMS,
        **dict.fromkeys(("pid", "protocol", "refused"), int),
        "uptime_s": float,
        "limits": {"max_clients": int, "max_open": int},
        "clients": [{"id": int, "pid": int, "attached_s": float, "open_files": int, **_SUMS}],
        "errors_by_name": {str: int},
        "latencies": [(int, int)],
    },
    "halt": bool,
    "find": [int],
    "query": (int, bytes),
    "totals": {str: int},
}


def server_command(module: str) -> list[str]:
    return [sys.executable, "-P", "-m", module]


def child_environment() -> dict[str, str]:
    """The environment for a Python that is to import this very copy of gpufs, and whatever this process can."""
    # An import skips what is not text, and the variable cannot hold these two characters.
    usable = [entry for entry in sys.path if isinstance(entry, str) and entry and not {os.pathsep, "\0"} & set(entry)]
    search_path = dict.fromkeys([str(Path(__file__).parents[2]), *usable])
    return os.environ | {"PYTHONPATH": os.pathsep.join(search_path)}


class Server(Protocol):
    pid: int
    is_sole_writer: bool

    def call(self, method: str, *arguments: Any, timeout_s: float) -> Any:
        """Call a method of the server's `channel.Control`. Raises OSError."""

    def borrow(self, inode: int, kind: int, timeout_s: float) -> int | None:
        """A new descriptor of an inode's file, by `PassedFd`, for the caller to close; None if it has no such thing."""

    def give_back(self, inode: int, ranges: list[tuple[int, int]], timeout_s: float) -> None:
        """Tell a sole writer the starts and ends of all that may have been written by a borrowed descriptor."""

    def can_be_stopped(self) -> bool:
        """Whether the server is sure to touch neither the shared memory nor the mount's files after `stop`."""

    def stop(self, timeout_s: float) -> None:
        """End a private server, or leave a shared one."""

    def disown(self) -> None:
        """Let go of the link in a forked child, so that the server still sees the parent end."""


class _Link:
    """A link to a server in another process. Making it sends the attach, whose reply `_connect` takes."""

    def __init__(self, connection: socket.socket, memory_fd: int, root_fd: int, geometry: Geometry) -> None:
        self._socket = connection
        self._lock = threading.Lock()
        self._requests: zmq.Socket[bytes] | None = None
        self._address, self._secret = "", b""
        self.is_sole_writer = False
        self._names = NameTable(memory_fd, geometry)
        messages.send(connection, messages.greeting("attach", dataclasses.asdict(geometry)), [memory_fd, root_fd])

    def call(self, method: str, *arguments: Any, timeout_s: float) -> Any:
        with self._lock:
            if self._socket.fileno() < 0:
                raise _lost()
            requests = self._requests or self._connect(_START_TIMEOUT_S)
            message = msgpack.packb([self._secret, method, arguments])
            if len(message) > MAX_CONTROL_BYTES:
                raise messages.too_long(MAX_CONTROL_BYTES)
            with contextlib.suppress(zmq.Again):  # A stalled server's queue is full.
                requests.send(message, zmq.NOBLOCK)
            poller = zmq.Poller()
            poller.register(requests, zmq.POLLIN)
            poller.register(self._socket.fileno(), zmq.POLLERR)  # Its hang-up. What it brings is for `borrow`.
            deadline_s = time.monotonic() + timeout_s
            while (left_s := deadline_s - time.monotonic()) > 0:
                ready = dict(poller.poll(int(min(left_s, 3600) * 1000) + 1))
                with contextlib.suppress(zmq.Again):  # What came may be the late reply to an earlier call.
                    if requests in ready:
                        return messages.result_of(requests.recv_multipart(zmq.NOBLOCK)[0], _SHAPES.get(method, object))
                if self._socket.fileno() in ready:
                    raise _lost(self._names.get_fault())
            raise _silent()

    def borrow(self, inode: int, kind: int, timeout_s: float) -> int | None:
        return self._ask([inode, kind], timeout_s)

    def give_back(self, inode: int, ranges: list[tuple[int, int]], timeout_s: float) -> None:
        self._ask([inode, ranges], timeout_s)

    def _ask(self, request: list[Any], timeout_s: float) -> int | None:
        """Send a request by the socket of the attach, and return the descriptor that its reply brings, if any."""
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with ours:
            with theirs:
                if self._socket.fileno() < 0:
                    raise _lost()
                self._socket.settimeout(timeout_s)
                started_s = time.monotonic()
                messages.send(self._socket, request, [theirs.fileno()])
                if time.monotonic() - started_s >= timeout_s:
                    raise _silent()
            with contextlib.suppress(EOFError), _reply(ours, timeout_s, EOFError()) as (_, fds):
                return os.dup(fds[0]) if fds else None
        # The server has dropped our socket. It says why on the other, unless it has ended.
        with contextlib.suppress(EOFError), _reply(self._socket, timeout_s, EOFError()):
            raise OSError(errno.EPROTO, "the gpufs server has passed no descriptor, and gives no reason")
        raise _lost(self._names.get_fault())

    def _connect(self, timeout_s: float) -> "zmq.Socket[bytes]":
        ended = OSError(errno.ECONNRESET, "the gpufs server ended while it started; its own message is on its stderr")
        if not self._address:
            with _reply(self._socket, timeout_s, ended, _SHAPES["attach"]) as (result, _):
                self._address, self._secret, self.is_sole_writer = result
        _check_reach(self._address)
        try:
            requests: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.REQ)
        except zmq.ZMQError as error:
            raise OSError(error.errno, f"gpufs cannot make a control socket: {error}") from None
        self._requests = requests
        for option in (zmq.REQ_RELAXED, zmq.REQ_CORRELATE):  # A call may follow one that timed out.
            requests.setsockopt(option, 1)
        requests.setsockopt(zmq.LINGER, 0)
        requests.setsockopt(zmq.MAXMSGSIZE, MAX_CONTROL_BYTES)
        requests.connect(self._address)
        return requests

    def _close(self) -> None:
        with self._lock:
            self._socket.close()
            if self._requests is not None:
                self._requests.close()

    def disown(self) -> None:
        self._socket.close()


class PrivateServer(_Link):
    """A process that serves one mount, and ends with it. It starts in the background; the first call waits for it."""

    def __init__(self, memory_fd: int, root_fd: int, geometry: Geometry) -> None:
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs, contextlib.ExitStack() as undo:
            undo.enter_context(ours)
            super().__init__(ours, memory_fd, root_fd, geometry)
            # A session of its own keeps the terminal's Ctrl-C from it: the client still needs it to tidy up.
            self._process = subprocess.Popen(
                server_command("rpc_server.control.private"),
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=child_environment(),
                start_new_session=True,
            )
            undo.pop_all()
        self.pid = self._process.pid

    def can_be_stopped(self) -> bool:
        return True

    def stop(self, timeout_s: float) -> None:
        self._close()
        self._process.kill()  # It keeps nothing that would need saving.
        try:
            self._process.wait(timeout_s)
        except subprocess.TimeoutExpired:
            message = f"the gpufs server (process {self.pid}) is stuck in the operating system and cannot be ended"
            raise TimeoutError(errno.ETIMEDOUT, message) from None


class SharedServer(_Link):
    """An attachment to a running `gpufs serve`. If none is at the address, it waits up to `timeout_s` for one."""

    def __init__(self, address: str, timeout_s: float, memory_fd: int, root_fd: int, geometry: Geometry) -> None:
        deadline_s = time.monotonic() + timeout_s
        while True:
            try:
                with contextlib.ExitStack() as undo:
                    connection = undo.enter_context(addresses.connect(address, timeout_s))
                    super().__init__(connection, memory_fd, root_fd, geometry)
                    self.pid = addresses.peer_of(connection).pid
                    self._connect(timeout_s)
                    undo.pop_all()
                    return
            except ConnectionError:
                if time.monotonic() >= deadline_s:
                    raise
                time.sleep(0.05)

    def _hangs_up_within(self, seconds: float) -> bool:
        if self._socket.fileno() < 0:
            return True
        poller = select.poll()
        poller.register(self._socket, select.POLLHUP)
        return bool(poller.poll(seconds * 1000))

    def can_be_stopped(self) -> bool:
        """Whether the server has hung up. It is not ours to kill, and a stalled one may yet act on an old request."""
        return self._hangs_up_within(0)

    def stop(self, timeout_s: float) -> None:
        """Hang up, and wait a little for the server to let go of the mount's files and of its place."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
        self._hangs_up_within(min(timeout_s, _GOODBYE_S))
        self._close()


def inquire(address: str, verb: str, timeout_s: float) -> Any:
    """Ask a shared server to "describe" itself, or for its "stat"."""
    with addresses.connect(address, timeout_s) as connection:
        messages.send(connection, messages.greeting(verb))
        ended = OSError(errno.ECONNRESET, f"the server at {address} hung up")
        try:
            with _reply(connection, timeout_s, ended, _SHAPES[verb]) as (result, _):
                return result
        except TimeoutError:
            pid = addresses.peer_of(connection).pid
            raise OSError(errno.ETIMEDOUT, f"the server at {address}, process {pid}, does not answer") from None


def _silent() -> OSError:
    return TimeoutError(errno.ETIMEDOUT, "the gpufs server does not answer; fs.recover() goes on with it, or another")


def _lost(fault: str = "") -> OSError:
    event = f"has failed, as {fault}" if fault else "has ended"
    return OSError(errno.ECONNRESET, f"the gpufs server {event}; fs.recover() goes on with another")


@contextlib.contextmanager
def _reply(
    connection: socket.socket, timeout_s: float, hang_up: Exception, shape: Any = object
) -> Iterator[tuple[Any, list[int]]]:
    """Wait for a reply, and yield its result and its descriptors, which are closed at the end."""
    connection.settimeout(timeout_s)
    try:
        with messages.received(connection, MAX_REPLY_BYTES) as (reply, fds):
            if not reply:
                raise hang_up
            yield messages.result_of(reply, shape), fds
    except TimeoutError as error:
        raise error if error.errno else _silent() from None


def _check_reach(control_address: str) -> None:
    """Raise if the control socket cannot be reached. ZeroMQ would go on trying in silence, or abort the process."""
    if not re.fullmatch(r"ipc://@gpufs-[0-9a-f]{24}", control_address):
        raise OSError(errno.EPROTO, f"the server's control socket is none of gpufs's: {control_address!r:.80}")
    with contextlib.ExitStack() as stack:
        probe, *_ = [stack.enter_context(socket.socket(socket.AF_UNIX)) for _ in range(_ZEROMQ_FDS)]
        if probe.connect_ex(control_address.replace("ipc://@", "\0")):
            where = "it has just ended, or is in another network namespace, such as another container's"
            raise OSError(errno.ENETUNREACH, f"the gpufs server's control socket cannot be reached: {where}")
