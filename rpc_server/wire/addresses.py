"""Where a shared server is found: a Unix socket, never a network port.

An address is a socket's path, or `@name` for one in Linux's abstract namespace, which leaves no file behind. Anyone can
connect to such a name, or take it first, so each side asks Linux who the other is.
"""

import contextlib
import errno
import fcntl
import os
import re
import socket
import stat
import struct
from collections.abc import Iterator
from typing import NamedTuple

from rpc_server.wire.file_io import closing_fd

_MAX_NAME_BYTES = 107
_MAX_FILE_NAME_BYTES = _MAX_NAME_BYTES - len("/proc/self/fd/1234567/")
_CREDENTIALS = struct.Struct("iII")


class Peer(NamedTuple):
    pid: int
    uid: int


def default() -> str:
    return f"@gpufs-{os.geteuid()}"


def parse(address: str | bytes | os.PathLike[str] | os.PathLike[bytes]) -> str:
    """Check an address, and return it in a form that outlasts a `chdir`."""
    try:
        text = os.fsdecode(address)
    except TypeError:
        raise TypeError(f"a server's address is a socket's path or \"@name\", not {address!r}") from None
    if text in ("", "@") or "\0" in text or re.match(r"\w+://|[\w.\[\]:-]*:\d+$", text):
        raise ValueError(f'a gpufs server uses no network, so its address is a socket\'s path or "@name", not {text!r}')
    is_abstract = text.startswith("@")
    name, most = (text[1:], _MAX_NAME_BYTES) if is_abstract else (os.path.basename(text), _MAX_FILE_NAME_BYTES)
    if len(os.fsencode(name)) > most:
        raise ValueError(f"the socket's name may have {most} bytes at most, and {name!r} has more")
    return text if is_abstract else os.path.abspath(text)


def peer_of(connection: socket.socket) -> Peer:
    pid, uid, _ = _CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return Peer(pid, uid)


@contextlib.contextmanager
def _short(address: str) -> Iterator[str]:
    """Yield a name that is short enough for `bind` or `connect`, however deep the socket's folder is."""
    if address.startswith("@"):
        yield "\0" + address[1:]
    elif len(os.fsencode(address)) <= _MAX_NAME_BYTES:
        yield address
    else:
        with closing_fd(os.open(os.path.dirname(address), os.O_PATH | os.O_DIRECTORY)) as folder_fd:
            yield f"/proc/self/fd/{folder_fd}/{os.path.basename(address)}"


def _is_no_socket(address: str) -> bool:
    """Whether the address names a file that is not a socket."""
    with contextlib.suppress(OSError):
        return not address.startswith("@") and not stat.S_ISSOCK(os.lstat(address).st_mode)
    return False


def connect(address: str, timeout_s: float) -> socket.socket:
    """Connect to a server of this user. Raises ConnectionRefusedError if no one listens there."""
    with contextlib.ExitStack() as undo:
        connection = undo.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        connection.settimeout(timeout_s)
        try:
            with _short(address) as name:
                connection.connect(name)
        except (FileNotFoundError, ConnectionRefusedError):
            advice = f"start one with `gpufs serve ROOT --address {address}`"
            if _is_no_socket(address):
                advice = "that is no socket, and the address is what `gpufs serve` printed"
            raise OSError(errno.ECONNREFUSED, f"no gpufs server listens at {address}; {advice}") from None
        except OSError as error:
            raise OSError(error.errno, f"cannot reach a gpufs server at {address}: {error.strerror}") from None
        if (owner := peer_of(connection).uid) != os.geteuid():
            message = f"the server at {address} belongs to user {owner}, and only that user may use it"
            raise OSError(errno.EACCES, message)
        undo.pop_all()
    return connection


def check_free(address: str) -> None:
    """Raise unless a server could take the address. A socket that a killed server left is no obstacle."""
    with contextlib.suppress(ConnectionRefusedError):
        connect(address, 1).close()
        raise OSError(errno.EADDRINUSE, f"a server is at {address} already; give this one another --address")
    if _is_no_socket(address):
        raise OSError(errno.EEXIST, f"{address} exists and is no socket; give another --address")
    if not address.startswith("@") and not os.path.isdir(os.path.dirname(address)):
        raise OSError(errno.ENOENT, f"there is no folder {os.path.dirname(address)} for the socket of --address")


@contextlib.contextmanager
def _folder_locked(path: str) -> Iterator[None]:
    """Lock a socket's folder, so that of two servers that start together neither removes the other's socket."""
    with closing_fd(os.open(os.path.dirname(path), os.O_RDONLY | os.O_DIRECTORY)) as folder_fd:
        with contextlib.suppress(OSError):  # Some network file systems lock no folders.
            fcntl.flock(folder_fd, fcntl.LOCK_EX)
        yield


@contextlib.contextmanager
def listening(address: str) -> Iterator[socket.socket]:
    """Yield a socket that listens at the address, and remove its file afterwards."""
    is_file = not address.startswith("@")
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        with _folder_locked(address) if is_file else contextlib.nullcontext(), _short(address) as name:
            check_free(address)
            if is_file:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(address)
                os.fchmod(listener.fileno(), 0o600)  # The file is made with this mode.
            listener.bind(name)
            listener.listen(socket.SOMAXCONN)
            made = os.lstat(address) if is_file else None
        try:
            yield listener
        finally:
            with contextlib.suppress(OSError):
                if made and os.path.samestat(made, os.lstat(address)):  # While it listens, no server will replace it.
                    os.unlink(address)
