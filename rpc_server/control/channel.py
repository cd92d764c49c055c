"""The control plane of one mount: what its host code asks of the server, from the attach to the hang-up.

Calls go by ZeroMQ, as `[secret, method, arguments]`, to an abstract socket, which leaves no file behind. Other users
are refused as they connect, and the secret keeps other mounts out.

ZeroMQ cannot pass a descriptor, so the Unix socket of the attach stays open beside it. A request for a file's
descriptor goes that way, as `[inode, kind]` with a new socket for its reply. If the server cannot use that socket, it
sends its error on the one of the attach. A sole writer is told the same way, as `[inode, ranges]`, what such a
descriptor has written. The hang-up of the attach's socket tells the server that the client is gone, and the client that
the server will never again touch its memory or files.
"""

import contextlib
import errno
import functools
import os
import secrets
import socket
from collections.abc import Callable, Sequence
from typing import Any

import msgpack
import zmq

from rpc_server.control.session import Session
from rpc_server.wire import messages
from rpc_server.wire.file_io import os_error
from rpc_server.wire.linux import marked_alive
from rpc_server.wire.messages import MAX_CONTROL_BYTES, MAX_SOCKET_BYTES
from rpc_server.wire.protocol import PATH_BYTES, SEQUENCE_MASK, Area, Header, PassedFd

_MAX_VERSION = 1 << 62
_MAX_HALT_S = 1e9
_QUEUED_MESSAGES = 4
_MAX_TICKET_BYTES = 32


def _check_below(name: str, value: Any, end: float, kind: type | tuple[type, ...] = int) -> None:
    if not (isinstance(value, kind) and 0 <= value < end):  # type: ignore[operator]
        raise ValueError(f"{value!r:.40} is no {name}")


def _check_path(path: Any) -> None:
    if not isinstance(path, bytes) or len(path) >= PATH_BYTES:
        raise os_error(errno.ENAMETOOLONG if isinstance(path, bytes) else errno.EINVAL)


def _check_ticket(ticket: Any) -> None:
    if not (isinstance(ticket, bytes) and ticket.isalnum() and len(ticket) <= _MAX_TICKET_BYTES):
        raise ValueError(f"{ticket!r:.40} is no composite's ticket")


class Control:
    """The methods that a client may call. They trust none of their arguments."""

    METHODS = ("start", "halt", "find", "query", "define", "forget", "doubt", "totals")

    def __init__(self, session: Session, on_start: Callable[[], object] = lambda: None) -> None:
        self._session = session
        self._on_start = on_start

    def start(self, ticket: int, held: list[int], version: int) -> None:
        _check_below("ticket", ticket, SEQUENCE_MASK + 1)
        _check_below("version", version, _MAX_VERSION)
        if not isinstance(held, list):
            raise ValueError(f"{held!r:.40} is no list of inodes")
        for inode in held:
            _check_below("inode", inode, self._session.geometry.inodes)
        if self._session.is_started:
            raise ValueError("the rings are being served already")
        self._session.rewind(ticket, held, version)
        self._on_start()
        self._session.start()

    def halt(self, timeout_s: float) -> bool:
        _check_below("timeout", timeout_s, _MAX_HALT_S + 1, (int, float))
        return self._session.halt(timeout_s)

    def find(self, path: bytes) -> Sequence[int]:
        _check_path(path)
        return self._session.namespace.find(path)

    def query(self, number: int, kind: str, path: bytes, start: int) -> tuple[int, bytes]:
        """Return a page of what the namespace says of a path. See `queries`."""
        _check_below("query's number", number, _MAX_VERSION)
        _check_below("place in an answer", start, _MAX_VERSION)
        _check_path(path)
        namespace = self._session.namespace
        kinds = {"list": namespace.listing, "info": namespace.info, "exists": namespace.is_listed}
        if kind not in kinds:
            raise ValueError(f"there is no query {kind!r:.40}")
        return namespace.queries.page(number, functools.partial(kinds[kind], path), start)

    def define(self, ticket: bytes, recipe: bytes) -> list[Any] | None:
        """See `Composites.define`."""
        _check_ticket(ticket)
        return self._session.composites().define(ticket, recipe)

    def forget(self, ticket: bytes) -> None:
        _check_ticket(ticket)
        self._session.composites().forget(ticket)

    def doubt(self) -> None:
        self._session.composites().doubt(None)

    def totals(self) -> dict[str, int]:
        return self._session.workers.totals()


def attend(client: socket.socket, session: Session, stay: Callable[[], bool] | None = None) -> None:
    """Answer an attach, and then the client's calls until it hangs up, or `stay`, which is asked often, says no.

    The session is left as it is, running or not. Until the first start, nothing touches the shared memory: the
    client may have given this attach up, and be using another.
    """
    address, secret = f"ipc://@gpufs-{secrets.token_hex(12)}", secrets.token_bytes(16)
    alive = marked_alive(session.address + Area.HEADER + Header.ALIVE)
    with contextlib.ExitStack() as stack, _bound(address) as requests:
        control = Control(session, functools.cache(lambda: stack.enter_context(alive)))
        session.workers.watch_client(client.fileno())
        messages.send(client, [0, [address, secret, session.inodes.log is not None]])
        poller = zmq.Poller()
        poller.register(requests, zmq.POLLIN)
        poller.register(client.fileno(), zmq.POLLIN)
        with session.faults.guard("control"):
            while stay is None or stay():
                ready = dict(poller.poll(None if stay is None else 100))
                if client.fileno() in ready and not _pass_descriptor(session, client):
                    return
                with contextlib.suppress(zmq.Again):  # Also after a poll, if what came was no request.
                    message = requests.recv_multipart(zmq.NOBLOCK)[0]
                    requests.send(msgpack.packb(_answer(control, secret, message)))


def _bound(address: str) -> "zmq.Socket[bytes]":
    try:
        with contextlib.ExitStack() as undo:
            requests: zmq.Socket[bytes] = undo.enter_context(zmq.Context.instance().socket(zmq.REP))
            requests.setsockopt(zmq.LINGER, 0)
            requests.setsockopt(zmq.RCVHWM, _QUEUED_MESSAGES)
            requests.setsockopt(zmq.MAXMSGSIZE, 2 * MAX_CONTROL_BYTES)  # Past this, ZeroMQ hangs up with no reply.
            requests.setsockopt(zmq.IPC_FILTER_UID, os.geteuid())
            requests.bind(address)
            undo.pop_all()
    except zmq.ZMQError as error:
        raise OSError(error.errno, f"the gpufs server cannot make a control socket: {error}") from None
    return requests


def _answer(control: Control, secret: bytes, message: bytes) -> list[Any]:
    def call() -> Any:
        given, method, arguments = messages.decode(message, MAX_CONTROL_BYTES, (bytes, str, list))
        if not secrets.compare_digest(given, secret):
            raise OSError(errno.EACCES, "that is not this mount's secret")
        if method not in Control.METHODS:
            raise ValueError(f"there is no method {method!r:.40}")
        return getattr(control, method)(*arguments)

    return messages.reply_to(call)


def _pass_descriptor(session: Session, client: socket.socket) -> bool:
    """Answer a request for a descriptor. Returns False if the client has hung up instead."""
    try:
        with messages.received(client, MAX_SOCKET_BYTES) as (message, fds):
            if fds:
                _send_descriptor(session, message, fds[0])
            return bool(message)
    except OSError as error:  # There was no room for the reply's socket, or what came is none.
        messages.send(client, [error.errno, f"the gpufs server cannot pass a descriptor: {error.strerror}"])
        return True


def _send_descriptor(session: Session, request: bytes, asker_fd: int) -> None:
    def duplicate() -> int | None:
        inode, what = messages.decode(request, MAX_SOCKET_BYTES, (int, object))
        if messages.has_shape(what, [(int, int)]):
            session.inodes.take_back(inode, what)
            return None
        _check_below("kind of descriptor", what, len(PassedFd))
        return session.inodes.descriptor_to_pass(inode, what)

    with contextlib.ExitStack() as stack:
        asker = socket.socket(fileno=asker_fd)
        stack.callback(asker.detach)
        code, result = messages.reply_to(duplicate)
        if code or result is None:
            messages.send(asker, [code, result])
        else:
            stack.callback(os.close, result)
            messages.send(asker, [0, None], [result])
