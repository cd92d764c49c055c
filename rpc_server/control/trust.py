"""Deciding at an open whether what a client has cached of a file is still the file's."""

import time

import numpy as np

from rpc_server.stores.base import UNWATCHED, WATCHED, Store
from rpc_server.wire.stamps import TICK_NS, UNKNOWN_TIME, Stamp

_WORTH_A_TICK_BYTES = 16 << 20
_NO_PIECES = np.empty(0, np.int64)


class Trust:
    """What is known of one file. Its stamp is trusted once that is no longer fresh, and its store watches it."""

    __slots__ = ("_seen_ns", "_stamp", "_watch", "pieces")

    def __init__(self) -> None:
        self._stamp: Stamp | None = None
        self._seen_ns = 0  # When that was first seen.
        self._watch = UNWATCHED
        self.pieces = _NO_PIECES  # Those that the client has yet to forget. Only a `changes.LoggedTrust` finds any.

    def end(self) -> None:
        self._stamp = None
        self.forget_pieces()

    def forget_pieces(self) -> None:
        self.pieces = _NO_PIECES

    def holds(self, stamp: Stamp) -> bool:
        """Whether this is the trusted stamp. No later file with the same inode number can have it."""
        return self._watch != UNWATCHED and stamp == self._stamp

    def has_seen_times_of(self, stamp: Stamp) -> bool:
        """Whether the last review found this size and these times, under whatever identity."""
        return self._stamp is not None and self._stamp[2:] == stamp[2:]

    def review(self, store: Store, fd: int, is_writable: bool, stamp: Stamp) -> int | None:
        """Return None if the file cannot have changed since the last review.

        Otherwise return the nanoseconds until the stamp is no longer fresh, if that is worth waiting for; or else 0.
        """
        if stamp != self._stamp:
            self._stamp, self._seen_ns, self._watch, seen_for_ns = stamp, time.monotonic_ns(), UNWATCHED, 0
        elif self._watch == WATCHED:
            return None
        else:
            seen_for_ns = time.monotonic_ns() - self._seen_ns
        last_watch, self._watch, now_ns = self._watch, UNWATCHED, store.now_ns()
        if wait_ns := stamp.fresh_for_ns(now_ns, seen_for_ns):
            # By an unknown clock every stamp is fresh at first, and a small file is sooner fetched twice.
            is_worth_it = wait_ns <= TICK_NS and (now_ns != UNKNOWN_TIME or stamp.size >= _WORTH_A_TICK_BYTES)
            return wait_ns if is_worth_it else 0
        try:
            self._watch = self._begin_watching(store, fd, is_writable)
        except OSError:
            return 0
        return None if self._watch == last_watch != UNWATCHED else 0

    def _begin_watching(self, store: Store, fd: int, is_writable: bool) -> int:
        return store.watch(fd, is_writable)
