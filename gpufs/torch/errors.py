"""Raising the errors that queued kernels have met, without making the host wait for the work that it has just queued.

An id that must not be read is replaced by one that no array has, so the device library reports it as it would any
other. Its value then tells what was wrong.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from gpufs.api.array import Array
from gpufs.host.errors import RowError
from gpufs.torch.launching import is_capturing, stream_of

Result = TypeVar("Result")

NEGATIVE_ID = -(1 << 62)
BAD_OFFSETS = NEGATIVE_ID - 1
_CAUSES = {
    NEGATIVE_ID: "an id is negative; a table's ids do not count from its end",
    BAD_OFFSETS: "a bag's offsets must start at 0, never fall, and not exceed the number of ids",
}


def explained(error: OSError) -> OSError:
    """The error, in a user's terms if it is of a replaced id."""
    for stand_in, cause in _CAUSES.items():
        if isinstance(error, RowError) and str(stand_in) in str(error):
            return RowError(error.errno, cause, error.filename)
    return error


def take_error(array: Array) -> OSError | None:
    """Take the first error that the array's mount has remembered. It waits only if there is one."""
    return array._lifetime.run(_take_error, array)


def _take_error(array: Array) -> OSError | None:
    completions = array._parts.completions
    error = completions.take_remembered()
    if error and not is_capturing(array):
        array._calls.wait_for(stream_of(array))  # Or the same batch's other bad ids would fail a later call.
        later = completions.take_remembered()
        error = later if later and not isinstance(later, RowError) and isinstance(error, RowError) else error
    return error and explained(error)


def raise_error(array: Array) -> None:
    if error := take_error(array):
        raise error


class Pace:
    """Keeps the host at most one turn ahead of the GPU, so that each turn's errors are raised by the next."""

    def __init__(self, array: Array) -> None:
        self._array, self._backend = array, array._parts.backend
        self._last: Any = None  # The event after the last turn.
        self._spare: Any = None

    def end_turn(self) -> None:
        """Wait for the turn before the one that was just queued. In a CUDA graph's capture it does nothing."""
        self._array._lifetime.run(self._end_turn)

    def _end_turn(self) -> None:
        if (event := self._backend.record(stream_of(self._array), self._spare)) is None:
            return
        earlier, self._spare, self._last = self._last, self._last, event
        if earlier is not None and not self._backend.has_passed(earlier):
            self._backend.wait_for_events([earlier])

    def take_turn(self, queue: Callable[[], Result]) -> Result:
        """Queue some work, and raise the errors of the turns before it."""
        had_ended = self._last is None or self._backend.has_passed(self._last)
        raise_error(self._array)
        result = queue()
        self.end_turn()
        if not had_ended:
            raise_error(self._array)
        return result
