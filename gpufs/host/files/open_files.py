"""Closing the descriptors that the host opened: when asked to, or once nothing can refer to them.

The collector only notes that a `Claim` is gone, since it may run anywhere. The next open, or the mount's keeper, closes
the descriptor when its work has ended. One that is *exposed* stays open, as a kernel or a graph may hold its number.
"""

import errno
import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass

from gpufs.device.codes import Service
from gpufs.device.layout import Detail
from gpufs.device.values import NONE
from gpufs.host.calls import HostCalls, Opened
from gpufs.host.files.headers import Headers
from gpufs.host.files.pins import Pins
from gpufs.host.files.reserves import Reserves
from gpufs.host.flush import flush_most
from gpufs.host.launches import USERS
from gpufs.threads import Turns
from rpc_server.formats.recipes import name_in
from rpc_server.wire.protocol import ACCESS_MASK, O_RDONLY


@dataclass(eq=False)
class OpenFile:
    """A descriptor. Whatever uses it holds its `Claim`."""

    opened: Opened
    is_writable: bool
    is_array: bool = False
    is_exposed: bool = False  # Its number, or its array's handle, has been given out.
    is_closed: bool = False

    def take(self, fd: int) -> None:
        self.opened = self.opened._replace(fd=fd)


class Claim:
    """Keeps a descriptor open. It exists before the descriptor does, so that no exception can leave one unwatched."""

    def __init__(self, file: OpenFile) -> None:
        self.file = file


class OpenFiles:
    """Any thread or signal handler may call it."""

    def __init__(self, calls: HostCalls, pins: Pins, headers: Headers, reserves: Reserves) -> None:
        self._calls = calls
        self._reserves = reserves
        self._headers = headers
        self._pins = pins
        self._watched: dict[weakref.ref[Claim], OpenFile] = {}
        self._dropped: set[weakref.ref[Claim]] = set()
        self._releases = Turns("the release of a file")

    def open(self, path: bytes, flags: int, is_composite: bool = False) -> Claim:
        self.release_dropped()
        claim = Claim(
            file := OpenFile(Opened(NONE, name_in(path) if is_composite else path), flags & ACCESS_MASK != O_RDONLY)
        )
        self._watched[weakref.ref(claim, self._dropped.add)] = file
        try:
            self._calls.open(path, flags, file.take)
        except OSError as error:
            if error.errno != errno.EMFILE or self._releases.tickets.has_this_thread():
                raise
            self._releases.run(self._release_dropped)  # The keeper may have been part-way through them.
            self._calls.open(path, flags, file.take)
        return claim

    def close(self, file: OpenFile, on_closing: Callable[[], None]) -> None:
        """Wait for the work that may use a file, and close it. It is closed, even by an error, after `on_closing`."""
        fd = file.opened.fd
        owners = {fd, USERS} if file.is_exposed or file.is_writable else {fd}
        wait = functools.partial(self._calls.wait_for_work, owners)
        wait()
        self._close(file, wait, on_closing)
        self._calls.background.raise_unseen(fd)

    def write_back(self, file: OpenFile) -> None:
        """Do all that others can see of a close, and leave the descriptor open."""
        self._calls.wait()
        if file.is_writable:
            inode = self._calls.tables.inode(file.opened.fd)[0]
            self._calls.serve("close", Service.FLUSH, inode, path=file.opened.path)

    def release_dropped(self) -> None:
        """Close the files that nothing refers to, unless their work goes on. Errors are kept, as those of futures."""
        if self._dropped and not self._releases.tickets:  # No open waits for another thread's slow close.
            self._releases.run(self._release_dropped)

    def _release_dropped(self) -> None:
        for reference in self._dropped.copy():
            if (file := self._watched.get(reference)) is None or self._release(file):
                self._watched.pop(reference, None)
                self._dropped.discard(reference)

    def _release(self, file: OpenFile) -> bool:
        """Close a dropped file if that is due. Return False if it may be later."""
        calls = self._calls
        may_come = bool(calls.completions.abandoned)
        if (fd := file.opened.fd) < 0:
            return not may_come
        if file.is_closed or file.is_exposed or fd in calls.launches.unseen:
            return True
        if calls.background.is_using(fd) or calls.launches.pending({fd}) or calls.recovery.has_failed():
            return False
        calls.wait_for_abandoned()
        try:
            if calls.tables.is_open(fd):  # An exception may have ended its close late.
                self._close(file, calls.wait_for_abandoned, lambda: None)
        except OSError as error:
            if file.is_writable:
                calls.background.remember(error, fd)
        return True

    def _close(self, file: OpenFile, wait: Callable[[], None], on_closing: Callable[[], None]) -> None:
        calls, (fd, path) = self._calls, file.opened
        if file.is_writable:
            flush_most(calls, fd)
        self._pins.remove(fd, wait)
        self._reserves.remove(fd)
        on_closing()
        file.is_exposed = False
        if file.is_array:
            self._headers.forget(fd)
            calls.tables.set_detail(fd, Detail.HANDLE, 0)
        calls.launches.unseen.discard(fd)
        calls.serve("close", Service.CLOSE, fd, path=path)
        file.is_closed = True
