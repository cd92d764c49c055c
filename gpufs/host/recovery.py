"""Failing a mount and bringing it back: after Ctrl-C, a timeout, or the loss of its server."""

import contextlib
import errno
import logging
from collections.abc import Iterator, Sequence

import numpy as np

from gpufs.device.codes import Service
from gpufs.device.layout import ABORT, Inode, State
from gpufs.host.appends import AppendGuard
from gpufs.host.completions import Completions
from gpufs.host.composites import Composites
from gpufs.host.errors import warn_user
from gpufs.host.launches import Launches
from gpufs.host.link import HALT_TIMEOUT_S, Link, StartServer
from gpufs.host.reset import reset
from gpufs.host.settings import Settings
from gpufs.host.tables import Tables
from rpc_server.wire.client import PrivateServer

_log = logging.getLogger("gpufs")


class Recovery:
    def __init__(
        self,
        settings: Settings,
        link: Link,
        tables: Tables,
        completions: Completions,
        launches: Launches,
        composites: Composites,
    ) -> None:
        self._composites = composites
        self.interrupts = 0
        self._appends = AppendGuard(tables, link.shared.names, link.root_fd)
        self._launches = launches
        self._settings = settings
        self._link = link
        self._tables = tables
        self._completions = completions

    def has_failed(self) -> bool:
        return bool(self._tables[State.FAILED])

    def fail(self, code: int) -> None:
        """End every wait of the mount's kernels, and fail their later calls, with this errno."""
        self._link.shared[ABORT] = code  # Waiting warps see this one even if the copy below has to queue.
        self._tables[State.FAILED] = code

    def start_rings(self, held: list[int], version: int) -> None:
        """With both sides at rest, have the server keep these inodes open and serve the rings."""
        self._link.shared.rewind(self._settings.first_ticket)
        self._link.shared[ABORT] = 0
        with self._composites.defined_again(held):
            self._link.call("start", self._settings.first_ticket, held, version)
        self._tables[State.FAILED] = 0

    def interruptible(self) -> "Recovery":
        """For a `with`: on Ctrl-C, fail the calls of the running kernels so that they end, and recover."""
        return self

    def __enter__(self) -> None:
        """Do nothing. A generator would cost each gather some microseconds."""

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, KeyboardInterrupt):
            interrupt([self])

    def recover(self, *, promptly: bool = False, start_server: StartServer | None = None) -> None:
        """Halt or replace the server, rebuild the GPU's state, and start the rings again.

        A stalled private server is killed. But scratch files end with it, and a shared one is not ours to kill. Those
        are given the mount's timeout; or, `promptly`, they are left alone and the mount stays failed.
        """
        self._completions.synchronize()  # With launches still let through, since a kernel may be waiting for one.
        _log.info("recovering the mount of server %d", self._link.server.pid)
        self._launches.hold_back(lambda: self._rebuild(promptly, start_server))

    def _rebuild(self, promptly: bool, start_server: StartServer | None) -> None:
        tables, completions = self._tables, self._completions
        completions.synchronize()
        inodes = tables.inodes()
        has_scratch = bool(inodes[Inode.SCRATCH].any())
        is_worth_waiting = has_scratch or self._settings.server is not None
        patience_s = self._settings.timeout_s if is_worth_waiting and not promptly else HALT_TIMEOUT_S
        try:
            halted = self._link.halt(patience_s)
            if not halted:
                if is_worth_waiting and promptly:
                    return
                self._link.replace(start_server)
                if has_scratch:
                    warn_user("gpufs had to replace its server, and the mount's O_NOSYNC files ended with it")
            self._appends.note_unstored(inodes)
            self.start_rings(*reset(tables, inodes, self._settings.first_ticket, halted))
            for inode in np.flatnonzero(inodes[Inode.TRUNCATING]).tolist():
                size = int(inodes[Inode.TRUNCATING][inode]) - 1  # Its caller has been told that it failed.
                completions.run_service(completions.for_recovery, Service.TRUNCATE_AGAIN, inode, size)
        except BaseException as error:  # No one serves the rings, or a truncation is left to do.
            code = errno.ETIMEDOUT if isinstance(error, TimeoutError) else errno.ECONNRESET
            self.fail(code if isinstance(error, OSError) else errno.ECANCELED)
            raise
        finally:
            completions.take_remembered()

    @contextlib.contextmanager
    def recovered_to_close(self) -> Iterator[None]:
        """Recover for a last flush. If a shared server has ended, a private one stands in, and for nothing else."""
        lost = self._link.server
        try:
            self.recover(start_server=PrivateServer)
            yield
        except BaseException:
            if self._settings.server is not None and self._link.server is not lost:
                self.fail(errno.ECONNRESET)
                self._link.server.stop(self._settings.timeout_s)
            raise


def interrupt(recoveries: Sequence[Recovery]) -> None:
    """Answer Ctrl-C for these mounts. All fail before any recovers, which waits for a kernel that may use them all."""
    for recovery in recoveries:
        recovery.interrupts += 1
        recovery.fail(errno.ECANCELED)
    with contextlib.ExitStack() as each:  # One that cannot recover stops no other.
        for recovery in recoveries:
            if recovery._launches.can_hold_back():  # Else this is a handler's call; the interrupted one comes here too.
                each.callback(recovery.recover, promptly=True)
