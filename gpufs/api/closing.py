"""The one rule of lifetime, for a mount, a file and an array.

A close waits for the calls that began before it, and refuses those that begin after. Closes take turns, so a second one
returns when the first has. A file's call is also a call on its mount, and so is the file's close.

A signal handler's close cannot wait for the call that it has interrupted, nor for another thread's, which may be
waiting for that one. It *overtakes*: it refuses new calls, writes the dirty bytes back and returns. Each call that was
under way then writes back again before it returns, and the interrupted one finishes the close.

A snapshot *pauses* a mount in the same way: it waits for the calls that began before it, and other threads' later calls
wait for it, unless they are on a file that is only read.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, TypeVar, cast

from gpufs.device.warp.linkage import Function
from gpufs.threads import Tickets, interrupted, poll

Result = TypeVar("Result")


class ClosedError(ValueError):
    """The call came after a close."""


class _Overtaking(NamedTuple):
    finish: Callable[[], None]
    write_back: Callable[[], None]


class Lifetime:
    """Whether something is open, and who is using it. `refusal` tells a call that it is not."""

    def __init__(self, refusal: str, mount: "Lifetime | None" = None, may_write: bool = True) -> None:
        self.calls = Tickets()
        self.refusal = refusal
        self.has_ended = False
        self.after_close: set[Callable[[], None]] = set()  # Run once a close has ended it, and has written back.
        self.guard: Callable[[], None] | None = None  # It may raise to refuse a call, but never a close.
        self._mount = mount
        self._may_write = may_write
        self._pauses = Tickets()  # A mount's. The first is in force.
        self._closes = Tickets()
        self._overtaking: _Overtaking | None = None
        self._owed: dict[Lifetime, int] = {}  # A mount's: the overtaken lifetimes, and the thread that is to end each.

    @property
    def is_closed(self) -> bool:
        """Whether it refuses calls. If a close that is under way fails, it takes them again."""
        return bool(self.has_ended or self._closes or self._overtaking or (self._mount and self._mount.is_closed))

    def check(self) -> None:
        if self.is_closed:
            why = f": {self._mount.refusal}" if self._mount and self._mount.is_closed else ""
            raise ClosedError(self.refusal + why)

    def run(self, work: Callable[..., Result], /, *arguments: Any, **options: Any) -> Result:
        """Make a call, which a close will wait for. Raise if it comes too late."""
        if self.guard:
            self.guard()
        if self._mount is None:
            return self._run(self, work, arguments, options)
        return self._mount._run(self, self._run, (self, work, arguments, options), {})

    def run_past_guard(self, work: Callable[..., Result], /, *arguments: Any) -> Result:
        """`run` a file's call, whatever its `guard` would say."""
        return (self._mount or self)._run(self, self._run, (self, work, arguments, {}), {})

    def run_with(self, others: Sequence["Lifetime"], work: Callable[[], None]) -> None:
        """Make one call on this mount and on others. It waits for a pause of any with a ticket of none."""
        mounts = [self, *others]

        def work_unless_paused() -> Lifetime | None:
            for mount in mounts:
                if mount._must_sit_out():
                    return mount
            work()
            return None

        attempt: Callable[[], Lifetime | None] = work_unless_paused
        for mount in mounts:
            attempt = functools.partial(mount._run, mount, attempt, (), {}, sits_out=False)
        while paused := attempt():
            poll(paused._may_go_on)

    def _run(
        self, subject: "Lifetime", work: Callable[..., Result], arguments: Any, options: Any, sits_out: bool = True
    ) -> Result:
        ticket, me = object(), threading.get_ident()
        try:
            try:
                self.calls[ticket] = me  # Before the check, as a close has its ticket before it looks at these.
                if self._pauses and subject._may_write and sits_out:
                    self._sit_out_pauses(ticket)
                if self.has_ended or self._closes or self._overtaking:
                    subject.check()
                result = work(*arguments, **options)
                if overtaking := self._overtaking:
                    overtaking.write_back()
                return result
            finally:
                self.calls.pop(ticket, None)
        finally:
            if self._owed and not self._is_in_use_here():
                self._finish_owed()

    def _sit_out_pauses(self, ticket: object) -> None:
        """Wait without a ticket for as long as the call must."""
        me = threading.get_ident()
        while self._must_sit_out():
            del self.calls[ticket]
            poll(self._may_go_on)
            self.calls[ticket] = me

    def _must_sit_out(self) -> bool:
        """Whether another thread's pause holds up this thread's call. It does not if that is part of an older one."""
        return not self._may_go_on() and [*self.calls.copy().values()].count(threading.get_ident()) == 1

    def _may_go_on(self) -> bool:
        """Whether no other thread's pause is in force."""
        me = threading.get_ident()
        return next(iter(self._pauses.copy().values()), me) == me

    def run_alone(self, work: Callable[[], Result]) -> Result:
        """Do some work with the mount paused."""
        mount, ticket, me = self._mount or self, object(), threading.get_ident()
        if mount._is_in_use_here():
            raise interrupted("another call on the mount")
        try:
            mount._pauses[ticket] = me
            mount._pauses.wait_for_earlier()
            mount.calls.wait_for_others()
            return work()
        finally:
            mount._pauses.pop(ticket, None)

    def _finish_owed(self) -> None:
        for lifetime, thread in self._owed.copy().items():
            if thread == threading.get_ident():
                self._owed.pop(lifetime, 0)
                if overtaking := lifetime._overtaking:
                    lifetime.close(*overtaking)

    def close(self, finish: Callable[[], None], write_back: Callable[[], None]) -> None:
        """Have `finish` run in turn, unless the lifetime has ended.

        It must first wait for the other threads' `calls`. It calls `end`, or raises to leave the lifetime open.
        """
        if (mount := self._mount) is None:
            return self._close(finish, write_back, False)
        is_nested = mount._is_in_use_here()
        while not self.has_ended or self._closes:
            try:
                return mount.run(self._close, finish, write_back, is_nested)
            except ClosedError:
                if is_nested:  # A signal handler's, which cannot wait for the mount's close.
                    return mount._run_late(write_back)
                mount._closes.wait_for_others()
                if mount.is_closed:
                    return

    def end(self) -> None:
        self.has_ended = True

    def end_after_fork(self) -> None:
        """End a mount's lifetime in a child, which lacks the threads that have tickets."""
        self.refusal = 'a mount cannot be used after a fork; mount in the child, started with the "spawn" method'
        self.has_ended, self._overtaking = True, None
        self.calls, self._closes, self._pauses, self._owed = Tickets(), Tickets(), Tickets(), {}

    def _run_late(self, write_back: Callable[[], None]) -> None:
        """Write back for a handler, unless the mount has been freed. It cannot be while this thread is using it."""
        if not self.calls.has_this_thread():
            self._closes.wait_for_earlier()
        if not self.has_ended:
            write_back()

    def _close(self, finish: Callable[[], None], write_back: Callable[[], None], is_nested: bool) -> None:
        if self._is_in_use_here():
            return self._overtake(finish, write_back)
        ticket, me = object(), threading.get_ident()
        try:
            self._closes[ticket] = me
            if is_nested and (self.calls or len(self._closes) > 1):
                return self._overtake(finish, write_back)
            self._closes.wait_for_earlier()
            try:
                if not self.has_ended:
                    finish()
            finally:
                self._overtaking = None
                while self.has_ended and self.after_close:
                    self.after_close.pop()()
        finally:
            self._closes.pop(ticket, None)

    def _overtake(self, finish: Callable[[], None], write_back: Callable[[], None]) -> None:
        mount, earlier = self._mount or self, self._overtaking
        try:
            if mount.calls.has_this_thread():  # Otherwise it has interrupted the mount's close, which goes on.
                self._overtaking, mount._owed[self] = _Overtaking(finish, write_back), threading.get_ident()
            mount._run_late(write_back)
        except OSError:
            self._overtaking = earlier
            raise

    def _is_in_use_here(self) -> bool:
        return self.calls.has_this_thread() or self._closes.has_this_thread()


def while_open(method: Function) -> Function:
    """Make a method a call on its object's `_lifetime`."""

    @functools.wraps(method)
    def call(self: Any, /, *arguments: Any, **options: Any) -> Any:
        return self._lifetime.run(method, self, *arguments, **options)

    return cast(Function, call)


class Closing:
    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Close it. An error already on its way is the cause, so one from `close` joins it as a note."""
        try:
            self.close()
        except OSError as later:
            if error is None:
                raise
            error.add_note(f"Closing {self!r} failed too: {later}")
