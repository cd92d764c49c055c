"""The progress bar of every command, and of the calls that may take long."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator

from rich import progress
from rich.console import Console

_LONG_S = 1.0


@contextlib.contextmanager
def progress_bar(description: str, total: int | None = None, of_bytes: bool = True) -> Iterator[Callable[..., None]]:
    """Show a bar on stderr, if that is a terminal. Yield a function that takes the options of `Progress.update`."""
    console = Console(stderr=True, soft_wrap=True)
    if not console.is_terminal:  # Even a disabled bar prints an empty line in older versions of Rich.
        yield lambda **options: None
        return
    columns = [progress.TextColumn("{task.description}", markup=False), progress.BarColumn()]
    if of_bytes:
        columns += [progress.DownloadColumn(True), progress.TransferSpeedColumn(), progress.TimeRemainingColumn()]
    else:
        columns += [progress.MofNCompleteColumn(), progress.TimeElapsedColumn()]
    with progress.Progress(*columns, console=console, transient=True, refresh_per_second=2) as bar:
        yield functools.partial(bar.update, bar.add_task(description, total=total))


@contextlib.contextmanager
def bar_when_long(description: str, total_bytes: int) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes the bytes done so far. Once it has been a second, its calls show a bar."""
    due_s, update = time.monotonic() + _LONG_S, None

    def show(done_bytes: int) -> None:
        nonlocal update
        if time.monotonic() >= due_s:
            update = update or stack.enter_context(progress_bar(description, total_bytes))
            update(completed=done_bytes)

    with contextlib.ExitStack() as stack:
        yield show
