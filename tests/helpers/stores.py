"""Stores that misbehave. Servers import this, so it loads no CUDA."""

import ctypes
import time

from rpc_server.stores.local import LocalStore

_NOT_WATCHED = {"is_plain", "open_beside_target", "now_ns", "cancel", "unlock_appends", "folders_in"}
OPERATIONS = {name for name in vars(LocalStore) if not name.startswith("_")} - _NOT_WATCHED

_TRANSFER = ctypes.CFUNCTYPE(
    ctypes.c_ssize_t, ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int64, use_errno=True
)


def _intercept(address, hook):
    """Wrap a pread or pwrite. `hook(offset, length)` returns how many bytes may move, or raises the OSError to give."""
    real = _TRANSFER(address)

    @_TRANSFER
    def transfer(fd, buffer, length, offset):
        try:
            return real(fd, buffer, hook(offset, length), offset)
        except OSError as error:
            ctypes.set_errno(error.errno)
            return -1

    return transfer, ctypes.cast(transfer, ctypes.c_void_p).value


def hooked_store(on_read=None, on_write=None, base=LocalStore):
    class Store(base):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            if on_read:
                self._read_hook, self.pread_address = _intercept(self.pread_address, on_read)
            if on_write:
                self._write_hook, self.pwrite_address = _intercept(self.pwrite_address, on_write)

    return Store


def watched_store(before, after=lambda name: None, base=LocalStore):
    """Make a store that calls `before`, which may raise, at each operation. A transfer takes two steps, to be torn."""

    def transfer(name):
        def step(offset, length):
            before(name)
            return length if offset % 2 or length < 2 else length // 2 | 1

        return step

    def watched(name):
        def operation(self, *arguments):
            if name != "close":  # Which frees the descriptor even when it fails.
                before(name)
            result = getattr(base, name)(self, *arguments)
            (before if name == "close" else after)(name)
            return result

        return operation

    hooked = hooked_store(transfer("pread"), transfer("pwrite"), base)
    return type("Store", (hooked,), {name: watched(name) for name in OPERATIONS})


class CoarseStore(LocalStore):
    """A file system whose clock ticks in seconds."""

    def stamp(self, fd):
        stamp = super().stamp(fd)
        return stamp._replace(mtime_ns=stamp.mtime_ns // 10**9 * 10**9, ctime_ns=stamp.ctime_ns // 10**9 * 10**9)


class SettledStore(LocalStore):
    """A store whose stamps all look old at once, so that no open waits or depends on the real clock."""

    def now_ns(self):
        return time.time_ns() + 10**10
