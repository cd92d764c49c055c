"""A mount's launches: keeping them out of a recovery, and knowing which may still be running.

A wait for the whole GPU breaks any CUDA graph that a thread is capturing, and waits for work that is none of ours. So
each launch that its call does not wait for is followed by an event, under its *owner*: the descriptor that it moves
rows of, or USERS for a user's kernel, which may use any descriptor. An owner is *unseen* once it can have work that no
event follows: a graph has captured it, or a kernel was launched with the mount by other means than `Mount.launch`.
"""

import contextlib
import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeVar

from gpufs.backend import Backend
from gpufs.threads import Tickets, Turns, interrupted

Result = TypeVar("Result")

USERS = -1

_RECOVERY = "the mount's recovery"
_PER_THREAD_STREAM = 2  # Each thread has its own stream under this one handle.
_FEW_EVENTS = 64


class _Queued(NamedTuple):
    event: Any  # The entry is made anew each time that its event is recorded.


class Launches:
    """Any thread or signal handler may call it."""

    def __init__(self, backend: Backend) -> None:
        self.under_way = Tickets()
        self.unseen: set[int] = set()
        self._backend = backend
        self._recoveries = Turns(_RECOVERY)
        self._queued: dict[tuple[int, int], _Queued] = {}  # By owner and stream.
        self._prune_at = _FEW_EVENTS

    def run(self, launch: Callable[..., None], *arguments: Any, others: Sequence["Launches"] = ()) -> None:
        """Call a function that launches a kernel, once no recovery is under way here or in the kernel's other mounts.

        While it waits for one mount's recovery, it holds up no other's.
        """
        while recovering := self._run_unless_recovering(others, launch, arguments):
            if not recovering.can_hold_back():
                raise interrupted(_RECOVERY)
            recovering._recoveries.tickets.wait_for_others()

    def _run_unless_recovering(
        self, others: Sequence["Launches"], launch: Callable[..., None], arguments: tuple[Any, ...]
    ) -> "Launches | None":
        """Launch with a ticket of each mount, or return one that is recovering. A loop could leave a ticket behind."""
        ticket, me = object(), threading.get_ident()
        try:
            self.under_way[ticket] = me
            if self._recoveries.tickets:
                return self
            if others:
                return others[0]._run_unless_recovering(others[1:], launch, arguments)
            launch(*arguments)
            return None
        finally:
            self.under_way.pop(ticket, None)

    def run_and_follow(
        self,
        owner: int,
        stream: int,
        launch: Callable[..., None],
        *arguments: Any,
        waits: bool = False,
        others: Sequence["Launches"] = (),
    ) -> None:
        """`run`, for a kernel that may outlast its call. If `launch` itself `waits`, it does only by an exception."""

        def launch_and_follow() -> None:
            has_ended = False
            try:
                launch(*arguments)
                has_ended = waits
            finally:
                if not has_ended:
                    for launches in (self, *others):
                        launches._follow(owner, stream)

        self.run(launch_and_follow, others=others)

    def can_hold_back(self) -> bool:
        """Whether this is no signal handler that has interrupted a launch or a recovery."""
        return not (self.under_way.has_this_thread() or self._recoveries.tickets.has_this_thread())

    def hold_back(self, recover: Callable[[], Result]) -> Result:
        """Do some work with no launch under way, while new ones wait."""
        if self.under_way.has_this_thread():
            raise interrupted("a launch")

        def recover_alone() -> Result:
            self.under_way.wait_for_others()
            return recover()

        return self._recoveries.run(recover_alone)

    def owners(self) -> set[int]:
        """The owners that may have work running."""
        return self.unseen | {owner for owner, _ in self._queued.copy()}

    def pending(self, owners: Collection[int] | None = None) -> list[Any]:
        """The events that have not passed, of these owners or of all. Those that have are forgotten."""
        events = []
        for key, queued in self._queued.copy().items():
            if owners is None or key[0] in owners:
                if not self._backend.has_passed(queued.event):
                    events.append(queued.event)
                    continue
                with contextlib.suppress(KeyError):
                    if self._queued[key] is queued:  # No thread switch can come between this test and its use.
                        del self._queued[key]
        return events

    def _follow(self, owner: int, stream: int) -> None:
        key = owner, -threading.get_ident() if stream == _PER_THREAD_STREAM else stream
        known = self._queued.get(key)
        if (event := self._backend.record(stream, known and known.event)) is None:
            self.unseen.add(owner)
            return
        self._queued[key] = _Queued(event)
        if len(self._queued) > self._prune_at:
            self._prune_at = _FEW_EVENTS + 2 * len(self.pending())
