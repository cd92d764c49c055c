"""A mount's link to its server. `control.py` describes what passes over it."""

import dataclasses
import errno
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import msgpack
import zmq

from rpc_server.protocol import Area, Geometry, Header

_COMMAND = (sys.executable, "-P", "-m", "rpc_server")
_START_TIMEOUT_S = 300  # The first start compiles the workers.


def child_environment() -> dict[str, str]:
    """For a Python that is to import this very copy of the packages, and what this process can."""
    search_path = [str(Path(__file__).parent.parent), *filter(None, sys.path)]
    return os.environ | {"PYTHONPATH": os.pathsep.join(search_path)}


class Server(Protocol):
    pid: int

    def call(self, method: str, *arguments: Any, timeout_s: float) -> Any:
        """A method of `control.Control`. Raises OSError."""

    def borrow(self, record: int, writes: bool, timeout_s: float) -> int | None:
        """As `Session.lend`. The caller closes the descriptor."""

    def stop(self, timeout_s: float) -> None:
        """End the server. It touches neither the shared memory nor a file after this returns."""

    def disown(self) -> None:
        """In a forked child: let go, so that the server still ends with the parent."""


class PrivateServer:
    """A process that serves one mount, and ends with it. It starts in the background; the first call waits for it."""

    def __init__(self, memory_fd: int, root_fd: int, geometry: Geometry) -> None:
        self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._lock = threading.Lock()
        self._requests: zmq.Socket[bytes] | None = None
        self._secret = b""
        environment = child_environment() | {"OPENBLAS_NUM_THREADS": "1"}
        with theirs:
            socket.send_fds(self._socket, [msgpack.packb(dataclasses.asdict(geometry))], [memory_fd, root_fd])
            # A session of its own keeps the terminal's Ctrl-C from it: the client still needs it to tidy up.
            self._process = subprocess.Popen(
                _COMMAND, stdin=theirs.fileno(), stdout=subprocess.DEVNULL, env=environment, start_new_session=True
            )
        self.pid = self._process.pid

    def call(self, method: str, *arguments: Any, timeout_s: float) -> Any:
        with self._lock:
            if self._socket.fileno() < 0:
                raise _lost()
            requests = self._requests or self._connect()
            requests.send(msgpack.packb([self._secret, method, arguments]))
            poller = zmq.Poller()
            poller.register(requests, zmq.POLLIN)
            poller.register(self._socket.fileno(), zmq.POLLIN)
            ready = dict(poller.poll(int(timeout_s * 1000)))
            if requests in ready:
                return _result(requests.recv())
            raise _lost() if ready else _silent()

    def borrow(self, record: int, writes: bool, timeout_s: float) -> int | None:
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with ours:
            ours.settimeout(timeout_s)
            try:
                with theirs:
                    socket.send_fds(self._socket, [msgpack.packb([record, writes])], [theirs.fileno()])
                reply, fds, _, _ = socket.recv_fds(ours, 4096, 1)
            except TimeoutError:
                raise _silent() from None
            except OSError:
                raise _lost() from None
        if not reply:
            raise _lost()
        _result(reply)
        for fd in fds:
            os.set_inheritable(fd, False)
        return fds[0] if fds else None

    def _connect(self) -> "zmq.Socket[bytes]":
        self._socket.settimeout(_START_TIMEOUT_S)
        try:
            reply = self._socket.recv(4096)
        except ConnectionError:
            reply = b""
        if not reply:
            raise OSError(errno.ECONNRESET, "the gpufs server ended while it started; its own message is on stderr")
        address, self._secret = _result(reply)
        requests: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.REQ)
        self._requests = requests
        for option in (zmq.REQ_RELAXED, zmq.REQ_CORRELATE):  # A call may follow one that timed out.
            requests.setsockopt(option, 1)
        requests.setsockopt(zmq.LINGER, 0)
        requests.connect(address)
        return requests

    def stop(self, timeout_s: float) -> None:
        with self._lock:
            self._socket.close()
            if self._requests is not None:
                self._requests.close()
        self._process.kill()  # It keeps nothing that would need saving.
        try:
            self._process.wait(timeout_s)
        except subprocess.TimeoutExpired:
            message = f"the gpufs server (process {self.pid}) is stuck in the operating system and cannot be ended"
            raise TimeoutError(errno.ETIMEDOUT, message) from None

    def disown(self) -> None:
        self._socket.close()


class SteppedServer:
    """The same session in this process and with no threads, for a simulator to step in an order that it can replay."""

    def __init__(
        self, memory_fd: int, root_fd: int, geometry: Geometry, make_store: Callable[[int], Any] | None
    ) -> None:
        from rpc_server.control import Control  # Only this server needs the compiled workers in the client.
        from rpc_server.session import Session
        from rpc_server.stores.local import LocalStore

        self.pid = os.getpid()
        self._session = Session(memory_fd, (make_store or LocalStore)(root_fd), geometry)
        self._control = Control(self._session)
        self.step = self._session.step
        os.pwrite(memory_fd, b"\1", Area.HEADER + Header.ALIVE)

    def call(self, method: str, *arguments: Any, timeout_s: float) -> Any:
        return (self._session.rewind if method == "start" else getattr(self._control, method))(*arguments)

    def borrow(self, record: int, writes: bool, timeout_s: float) -> int | None:
        return self._session.lend(record, writes)

    def stop(self, timeout_s: float) -> None:
        self._session.close()

    def disown(self) -> None:
        """Nothing here keeps another process alive."""


def _silent() -> OSError:
    return TimeoutError(errno.ETIMEDOUT, "the gpufs server does not answer; fs.recover() goes on with it, or another")


def _lost() -> OSError:
    return OSError(errno.ECONNRESET, "the gpufs server has ended; fs.recover() starts another")


def _result(reply: bytes) -> Any:
    code, result = msgpack.unpackb(reply)
    if code:
        raise OSError(code, result)
    return result
