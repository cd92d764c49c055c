"""The control plane: msgpack over ZeroMQ, for what a mount's host code asks of its server.

ZeroMQ cannot pass a descriptor, so a plain Unix socket beside it carries the shared memory and the root one way, and
the control address with a secret the other. Its hang-up tells the server that the client is gone. The address is an
abstract socket, which leaves no file behind; any local user could connect to it, so every message carries the secret.

A request is `[secret, method, arguments]`. A reply is `[errno, result]`, or `[errno, message]` when errno is not 0.

A request for a file's descriptor goes by the Unix socket, as `[record, writes]` with a new socket for its reply.
"""

import contextlib
import ctypes
import errno
import os
import secrets
import socket
from typing import Any

import msgpack
import zmq

from rpc_server.protocol import Area, Geometry, Header
from rpc_server.session import Session
from rpc_server.stores.local import LocalStore

_MAX_MESSAGE_BYTES = 8 << 20


class Control:
    """The methods that a client may call."""

    METHODS = ("start", "halt", "find", "totals")

    def __init__(self, session: Session) -> None:
        self._session = session

    def start(self, ticket: int, held: list[int], version: int) -> None:
        if not self._session.halt(0):
            raise ValueError("the rings are being served already")
        self._session.rewind(ticket, held, version)
        self._session.start()

    def halt(self, timeout_s: float) -> bool:
        return self._session.halt(timeout_s)

    def find(self, path: bytes) -> int | None:
        return self._session.namespace.find(path)

    def totals(self) -> dict[str, int]:
        return self._session.totals()


def serve(client: socket.socket) -> None:
    """Serve the mount at the other end of the socket until it hangs up. The process is to end when this returns."""
    message, fds, _, _ = socket.recv_fds(client, 4096, 2)
    if not message:
        return
    memory_fd, root_fd = fds
    try:
        session = Session(memory_fd, LocalStore(root_fd), Geometry(**msgpack.unpackb(message)))
    except ValueError as error:
        client.send(msgpack.packb([errno.EPROTO, str(error)]))
        return
    session.compile_threads()
    _hold_until_death(session.address + Area.HEADER + Header.ALIVE)
    control = Control(session)
    address, secret = f"ipc://@gpufs-{secrets.token_hex(12)}", secrets.token_bytes(16)
    requests = zmq.Context().socket(zmq.REP)
    requests.setsockopt(zmq.MAXMSGSIZE, _MAX_MESSAGE_BYTES)
    requests.bind(address)
    client.send(msgpack.packb([0, [address, secret]]))
    poller = zmq.Poller()
    poller.register(requests, zmq.POLLIN)
    poller.register(client.fileno(), zmq.POLLIN)
    while True:
        ready = dict(poller.poll())
        if client.fileno() in ready and not _lend(session, client):
            return
        if requests in ready:
            requests.send(msgpack.packb(_answer(control, secret, requests.recv_multipart()[0])))


def _lend(session: Session, client: socket.socket) -> bool:
    """Answer a request for a descriptor. Returns False if the client has hung up instead."""
    message, fds, _, _ = socket.recv_fds(client, 4096, 1)
    for fd in fds:
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:  # The client may have given up.
            reply = stack.enter_context(socket.socket(fileno=fd))
            try:
                lent = session.lend(*msgpack.unpackb(message))
            except OSError as error:
                reply.send(msgpack.packb([error.errno, error.strerror]))
                continue
            if lent is not None:
                stack.callback(os.close, lent)
            socket.send_fds(reply, [msgpack.packb([0, None])], [] if lent is None else [lent])
    return bool(message)


def _answer(control: Control, secret: bytes, message: bytes) -> list[Any]:
    try:
        given, method, arguments = msgpack.unpackb(message)
        if not secrets.compare_digest(given, secret):
            return [errno.EACCES, "that is not this mount's secret"]
        if method not in Control.METHODS:
            return [errno.EINVAL, f"there is no method {method!r}"]
        return [0, getattr(control, method)(*arguments)]
    except OSError as error:
        return [error.errno or errno.EIO, error.strerror]
    except (ValueError, TypeError, OverflowError) as error:
        return [errno.EINVAL, str(error)]


def _hold_until_death(mutex: int) -> None:
    """Lock a robust mutex for good. Waiting warps then see this process die, with no help from any host thread."""
    libc = ctypes.CDLL(None)
    attributes = ctypes.create_string_buffer(64)
    process_shared = robust = 1
    failed = (
        libc.pthread_mutexattr_init(attributes)
        or libc.pthread_mutexattr_setpshared(attributes, process_shared)
        or libc.pthread_mutexattr_setrobust(attributes, robust)
        or libc.pthread_mutex_init(ctypes.c_void_p(mutex), attributes)
        or libc.pthread_mutex_lock(ctypes.c_void_p(mutex))
    )
    if failed:
        raise OSError(failed, "this system has no robust mutexes")
