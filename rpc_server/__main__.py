"""A private server. `client.PrivateServer` starts it, with a socket to the mount as its standard input."""

import contextlib
import os
import resource
import socket
import stat
import sys
import traceback


def main() -> None:
    if not stat.S_ISSOCK(os.fstat(0).st_mode):
        sys.exit("rpc_server is started by gpufs.mount(), and not by hand")
    sys.modules["scipy"] = None  # type: ignore[assignment]  # Numba would spend a third of the start importing it.
    from rpc_server.control import serve

    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    try:
        with contextlib.suppress(ConnectionError):  # The client left while the server was starting.
            serve(socket.socket(fileno=0))
    except Exception:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)  # A thread may be stuck in a read, and nothing here is worth waiting for it.


if __name__ == "__main__":
    main()
