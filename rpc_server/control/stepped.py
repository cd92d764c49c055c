"""A server inside the mount's own process, which the simulator steps so that a seed can replay a run."""

import os
from collections.abc import Callable
from typing import Any

from rpc_server.control.channel import Control
from rpc_server.control.session import Session
from rpc_server.stores.local import LocalStore
from rpc_server.wire.protocol import Area, Geometry, Header


class SteppedServer:
    """A `client.Server` whose session has no threads. Each call of `step` answers at most one request of each ring.

    Other requests take the session's locks too. `run` does their work where no signal handler can interrupt it.
    """

    def __init__(
        self,
        memory_fd: int,
        root_fd: int,
        geometry: Geometry,
        make_store: Callable[[int], Any] | None,
        run: Callable[[Callable[[], Any]], Any],
    ) -> None:
        self.pid = os.getpid()
        self._run = run
        self._session = Session(memory_fd, (make_store or LocalStore)(root_fd), geometry)
        self._control = Control(self._session)
        self.is_sole_writer = self._session.inodes.log is not None
        self.step = self._session.step
        os.pwrite(memory_fd, b"\1", Area.HEADER + Header.ALIVE)

    def call(self, method: str, *arguments: Any, timeout_s: float) -> Any:
        work = self._session.rewind if method == "start" else getattr(self._control, method)
        return self._run(lambda: work(*arguments))

    def borrow(self, inode: int, kind: int, timeout_s: float) -> int | None:
        fd: int | None = self._run(lambda: self._session.inodes.descriptor_to_pass(inode, kind))
        return fd

    def give_back(self, inode: int, ranges: list[tuple[int, int]], timeout_s: float) -> None:
        self._run(lambda: self._session.inodes.take_back(inode, ranges))

    def can_be_stopped(self) -> bool:
        return True

    def stop(self, timeout_s: float) -> None:
        self._session.close()

    def disown(self) -> None:
        """Do nothing, since no other process is watching this one."""
