"""What passes between a client and a server, outside the rings: msgpack, with descriptors beside it.

The first message on a Unix socket is `[version, verb, argument]`, in every version of the protocol. The verbs are

    attach     a Geometry, with the shared memory and the root -> the control address and its secret
    describe   -> the root and the limits, of a shared server
    stat       -> its counters

A reply is `[0, result]` or `[errno, message]`.
"""

import array
import contextlib
import errno
import os
import socket
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgpack

from rpc_server.wire import protocol

MAX_SOCKET_BYTES = 4096  # Of a client's message on the Unix socket.
MAX_CONTROL_BYTES = 8 << 20  # Of one by ZeroMQ. It can name every inode.
MAX_REPLY_BYTES = 192 << 10  # Linux's default lets a Unix socket carry no more at once.

_MAX_FDS = 2


def too_long(most_bytes: int) -> OSError:
    return OSError(errno.EMSGSIZE, f"a message to the gpufs server may have {most_bytes} bytes at most")


def send(peer: socket.socket, value: Any, fds: Sequence[int] = ()) -> None:
    """Send a message without waiting. A peer that has gone, or reads nothing, misses it, and no error is raised."""
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))] if fds else []
    with contextlib.suppress(ConnectionError, BlockingIOError, TimeoutError):
        peer.sendmsg([msgpack.packb(value)], rights, socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)


@contextlib.contextmanager
def received(peer: socket.socket, most_bytes: int) -> Iterator[tuple[bytes, list[int]]]:
    """Yield the next message, empty after a hang-up, and its descriptors, which are closed at the end.

    A message that is too long is cut to `most_bytes` + 1.
    """
    arguments = most_bytes + 1, socket.CMSG_SPACE(4 * _MAX_FDS), socket.MSG_CMSG_CLOEXEC
    try:
        message, rights, _, _ = peer.recvmsg(*arguments)
    except ConnectionResetError:  # The peer left a message of ours unread. Its own last words come next.
        message, rights, _, _ = peer.recvmsg(*arguments)
    fds = [fd for _, kind, data in rights if kind == socket.SCM_RIGHTS for fd in array.array("i", data)]
    try:
        yield message, fds
    finally:
        for fd in fds:
            os.close(fd)


def decode(message: bytes, most_bytes: int) -> Any:
    if len(message) > most_bytes:
        raise too_long(most_bytes)
    try:
        return msgpack.unpackb(message)
    except (ValueError, msgpack.UnpackException):
        raise ValueError("that is no message of gpufs's") from None


def greeting(verb: str, argument: Any = None) -> list[Any]:
    return [protocol.VERSION, verb, argument]


def check_version(version: object) -> None:
    if version != protocol.VERSION:
        client, server = f"version {version!r:.20} of the protocol", f"version {protocol.VERSION}"
        advice = "run both from one installation of gpufs"
        raise OSError(errno.EPROTO, f"the client speaks {client}, and the server {server}; {advice}")


def read_greeting(message: bytes) -> tuple[Any, Any]:
    """Check the version of a connection's first message, and return its verb and argument."""
    version, *rest = decode(message, MAX_SOCKET_BYTES)
    check_version(version)
    verb, argument = rest
    return verb, argument


def refusal(error: Exception) -> list[Any]:
    """The reply that reports an error."""
    if isinstance(error, OSError):
        return [error.errno or errno.EIO, error.strerror or str(error)]
    if isinstance(error, MemoryError | RuntimeError):  # The latter is for a thread that could not start.
        return [errno.ENOMEM, f"the gpufs server has no room for more: {error}"]
    return [errno.EINVAL, str(error)[:200]]


REFUSED = OSError, ValueError, TypeError, MemoryError, RuntimeError  # What a bad or untimely request can raise.


def reply_to(request: Callable[[], Any]) -> list[Any]:
    try:
        return [0, request()]
    except REFUSED as error:
        return refusal(error)


def result_of(reply: bytes) -> Any:
    code, result = msgpack.unpackb(reply)
    if code:
        raise OSError(code, result)
    return result
