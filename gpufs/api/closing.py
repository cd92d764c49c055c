"""The end of a mount, a file or an array."""

from typing import Self


class Lifetime:
    """What a mount's files must know of it."""

    ended: str | None = None  # Why the mount can no longer be used.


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
