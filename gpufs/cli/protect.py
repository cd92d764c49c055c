"""`gpufs protect` and `gpufs verify`."""

import contextlib
import functools
import os
from collections.abc import Callable
from enum import IntEnum
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.markup import escape
from rich.progress import DownloadColumn, Progress, TransferSpeedColumn

from rpc_server.wire import sidecars

if TYPE_CHECKING:
    from rpc_server.stores.protection import Advance

Files = Annotated[list[str], typer.Argument(metavar="FILE...", help="Any sidecars among them are passed over.")]

_MOST_LISTED = 20
_VERDICTS = {
    sidecars.MISSING: "NOT PROTECTED: {}; run `gpufs protect`",
    sidecars.OUTDATED: "SIDECAR OUTDATED: {}; if that was meant, run `gpufs protect` again",
    sidecars.DAMAGED: "SIDECAR DAMAGED: {}; restore it, or run `gpufs protect` again",
}
_REPLACED = {
    sidecars.OUTDATED: " as it now is; it had changed since its last sidecar",
    sidecars.DAMAGED: " as it now is; its last sidecar was damaged",
}


class _Status(IntEnum):
    """Of several, the lowest that is not 0 is the command's. Status 2 is for a wrong command line."""

    SOUND = 0
    CORRUPT = 1
    NO_SIDECAR = 3
    FAILED = 4


def _size_of(path: str) -> int:
    with contextlib.suppress(OSError):
        return os.path.getsize(path)
    return 0


def _for_each(files: list[str], work: Callable[[str, "Advance"], tuple[_Status, str]]) -> None:
    """Print each file's outcome, with progress on a terminal, and exit."""
    sizes = {path: _size_of(path) for path in files if not path.endswith(sidecars.SUFFIX)}
    if not sizes:
        raise typer.BadParameter(f"name the files themselves, not their {sidecars.SUFFIX} sidecars")
    console, statuses, done = Console(stderr=True), set(), 0
    columns = *Progress.get_default_columns(), DownloadColumn(), TransferSpeedColumn()
    for path, size in sizes.items():
        name = os.fsencode(path).decode(errors="backslashreplace")
        with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
            task = progress.add_task(escape(name), total=sum(sizes.values()), completed=done)
            try:
                status, outcome = work(path, functools.partial(progress.advance, task))
            except OSError as error:
                status = _Status.NO_SIDECAR if error.errno in _VERDICTS else _Status.FAILED
                outcome = _VERDICTS.get(error.errno or 0, "FAILED: {}").format(error.strerror)
        typer.echo(f"{name}: {outcome}", err=status == _Status.FAILED)
        statuses.add(status)
        done += size
    raise typer.Exit(min(statuses - {_Status.SOUND}, default=_Status.SOUND))


def protect(
    files: Files,
    force: Annotated[bool, typer.Option("--force", help="Replace even a sidecar that seems current.")] = False,
) -> None:
    """Write each file's checksums to a sidecar, FILE.gpufs-pi, for mount(verify=True). The file stays as it is."""
    from rpc_server.stores import protection  # It loads Numba's compiler for the CPU.

    def work(path: str, advance: "Advance") -> tuple[_Status, str]:
        fault = sidecars.MISSING if force else protection.sidecar_fault(path)
        if not fault:  # A new one would vouch for any corruption since.
            return _Status.SOUND, "already protected; --force takes its bytes as they now are"
        protection.protect(path, advance)
        return _Status.SOUND, "protected" + _REPLACED.get(fault, "")

    _for_each(files, work)


def verify(files: Files) -> None:
    """Check files against their sidecars. Exit status: 1 if one is corrupt, 3 if a sidecar is no use, 4 on an error."""
    from rpc_server.stores import protection

    def work(path: str, advance: "Advance") -> tuple[_Status, str]:
        lines, count = [], 0
        for count, bad in enumerate(protection.bad_blocks(path, advance), 1):
            if count <= _MOST_LISTED:
                lines.append(
                    f"  offset {bad.offset}: {bad.field} is {bad.stored:#x} in the sidecar, not {bad.computed:#x}"
                )
        if not count:
            return _Status.SOUND, "ok"
        summary = f"CORRUPT: {count} bad block{'s' * (count > 1)}{f', the first {len(lines)}' * (count > len(lines))}"
        return _Status.CORRUPT, "\n".join([summary, *lines])

    _for_each(files, work)
