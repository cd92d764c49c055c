"""A child Python, for work that may crash or hang.

A bad kernel ruins its process's CUDA context, a broken driver can crash its caller, and only a kill ends a wait inside
the driver or on a dead file system. `gpufs bench` and `gpufs doctor` must outlive all of these.
"""

import contextlib
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection, Pipe
from typing import Any

from rpc_server.wire.client import child_environment, server_command

EXIT_S = 10


class Child:
    """Runs generator functions, one at a time. It ends when its parent hangs up."""

    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [*server_command(__name__), str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=2,  # Whatever a library prints must stay out of the JSON.
                pass_fds=[theirs.fileno()],
                env=child_environment(),
                start_new_session=True,  # Ctrl-C is for the parent, which ends the child.
            )

    def run(self, timeout_s: float, function: Callable[..., Iterable[Any]], *arguments: Any) -> Iterator[Any]:
        """Yield what the function yields there. Raise TimeoutError if an item is late, or EOFError if it dies."""
        try:
            self._connection.send((function, arguments))
            while self._connection.poll(timeout_s):
                if (item := self._connection.recv()) is None:
                    return
                yield item
        except ConnectionError:
            raise EOFError from None
        raise TimeoutError

    def close(self, patience_s: float = 0) -> int | None:
        """Hang up, and kill it unless it exits in time. Return its status, or None if even a kill leaves it stuck."""
        self._connection.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._process.wait(patience_s)
        self._process.kill()  # Its servers end when it hangs up.
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._process.wait(EXIT_S)
        return None


if __name__ == "__main__":
    with contextlib.suppress(EOFError, ConnectionError), Connection(int(sys.argv[1])) as parent:
        while True:
            function, arguments = parent.recv()
            for item in function(*arguments):
                parent.send(item)
            parent.send(None)
