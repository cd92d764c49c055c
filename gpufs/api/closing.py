"""The `with` of a mount, a file and an array."""

from typing import Self


class Closing:
    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """An error already on its way is the cause, so one from `close` joins it as a note."""
        try:
            self.close()
        except OSError as later:
            if error is None:
                raise
            error.add_note(f"Closing {self!r} failed too: {later}")
