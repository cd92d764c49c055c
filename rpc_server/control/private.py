"""A private server. `client.PrivateServer` starts it, with a socket to the mount as its standard input."""

import os
import socket
import stat
import sys
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from rpc_server.stores.base import Store
from rpc_server.stores.local import LocalStore
from rpc_server.wire import messages
from rpc_server.wire.linux import prepare_process
from rpc_server.wire.protocol import Geometry
from rpc_server.wire.remote import Remote


def _store_at(root_fd: int) -> Store:
    """The store of a folder, or of the remote root that a file of settings describes."""
    if stat.S_ISDIR(os.fstat(root_fd).st_mode):
        return LocalStore(root_fd)
    from rpc_server.stores.remote import process
    from rpc_server.stores.remote.store import RemoteStore

    process.prepare()
    return RemoteStore(Remote.read(root_fd))


def _serve(client: socket.socket, make_store: Callable[[int], Any]) -> None:
    prepare_process()
    from rpc_server.control.channel import attend  # These load Numba, so they follow `prepare_process`.
    from rpc_server.control.session import Session
    from rpc_server.wire.caches import announcing_compiles

    with announcing_compiles(), messages.received(client, messages.MAX_SOCKET_BYTES) as (message, fds):
        if not message:  # The client left while the server was starting.
            return
        try:
            geometry = Geometry(**messages.read_greeting(message)[1])
            memory_fd, root_fd = fds
            session = Session(memory_fd, make_store(root_fd), geometry)
        except (OSError, ValueError) as error:
            messages.send(client, messages.refusal(error))
            return
        attend(client, session)
        os._exit(0)  # A thread may be stuck in a read, and nothing here is worth waiting for it.


def serve(client: socket.socket, make_store: Callable[[int], Any] = _store_at) -> NoReturn:
    """Serve the mount at the other end of the socket, and end the process when it hangs up."""
    try:
        _serve(client, make_store)
    except Exception:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    if not stat.S_ISSOCK(os.fstat(0).st_mode):
        sys.exit("a private server is started by gpufs.mount(); to share one, run `gpufs serve ROOT`")
    serve(socket.socket(fileno=0))
