"""`gpufs protect` and `gpufs verify`."""

import errno
import os
from collections.abc import Callable
from enum import IntEnum
from typing import Annotated

import typer

from gpufs.cli.folders import files_in, is_volume
from gpufs.progress import progress_bar
from rpc_server.wire import sidecars
from rpc_server.wire.text import printable

Advance = Callable[[int], None]  # Takes the bytes that were just done.
Files = Annotated[list[str], typer.Argument(metavar="PATH...", help="Files or folders. Sidecars are passed over.")]

_MOST_LISTED = 20
_VERDICTS = {
    sidecars.MISSING: "NOT PROTECTED: {}; run `gpufs protect`",
    sidecars.OUTDATED: "SIDECAR OUTDATED: {}; if that was meant, run `gpufs protect` again",
    sidecars.DAMAGED: "SIDECAR DAMAGED: {}; restore it, or run `gpufs protect` again",
}
_REPLACED = {
    sidecars.OUTDATED: " as it now is; its last sidecar was outdated",
    sidecars.DAMAGED: " as it now is; its last sidecar was damaged",
}


class _Status(IntEnum):
    """A file's exit status. The command's is the lowest that is not 0. Status 2 is for a wrong command line."""

    SOUND = 0
    CORRUPT = 1
    NO_SIDECAR = 3
    FAILED = 4


def _expand(paths: list[str], with_lost: bool) -> tuple[list[str], set[_Status]]:
    """Put each folder's files in its place, and say what was left out. Return them, and the statuses so far."""
    paths = [path for path in paths if not path.endswith(sidecars.SUFFIX)]
    if not paths:
        raise typer.BadParameter(f"name the files themselves, not their {sidecars.SUFFIX} sidecars")
    files, statuses = [], set()
    for path in paths:
        if not os.path.isdir(path):
            files.append(path)
            continue
        found = files_in(path, with_lost)
        files += found.paths
        for folder in found.passed_over:
            typer.echo(printable(f"{folder}: passed over; name it to include it"))
        for error in found.errors:
            typer.echo(printable(f"{error.filename}: FAILED: {error.strerror}"), err=True)
            statuses.add(_Status.FAILED)
    return files, statuses


def _for_each(paths: list[str], work: Callable[[str, Advance], tuple[_Status, str]], with_lost: bool = False) -> None:
    """Print each file's outcome, with progress on a terminal, and exit."""
    files, statuses = _expand(paths, with_lost)
    sizes = {path: os.path.getsize(path) if os.path.isfile(path) else 0 for path in files}
    total, done = sum(sizes.values()), 0
    for path, size in sizes.items():
        name = printable(path)
        with progress_bar(name, total) as update:
            update(completed=done)
            try:
                status, outcome = work(path, lambda count: update(advance=count))
            except OSError as error:
                status = _Status.NO_SIDECAR if error.errno in _VERDICTS else _Status.FAILED
                outcome = _VERDICTS.get(error.errno or 0, "FAILED: {}").format(printable(str(error.strerror)))
        typer.echo(f"{name}: {outcome}", err=status == _Status.FAILED)
        statuses.add(status)
        done += size
    raise typer.Exit(min(statuses - {_Status.SOUND}, default=_Status.SOUND))


def protect(
    files: Files,
    force: Annotated[bool, typer.Option("--force", help="Take the bytes as they are, unchecked.")] = False,
) -> None:
    """Write each file's checksums to a sidecar, FILE.gpufs-pi, which mounts then check. The file stays as it is."""
    from rpc_server.stores import protection  # It loads Numba's compiler for the CPU.

    def work(path: str, advance: Advance) -> tuple[_Status, str]:
        if is_volume(path):
            return _Status.SOUND, "a volume, which has checksums of its own"
        fault = sidecars.MISSING if force else protection.sidecar_fault(path)
        if not fault:  # A new one would vouch for any corruption since.
            return _Status.SOUND, "already protected; --force takes its bytes as they now are"
        try:
            protection.protect(path, advance, compare=not force)
        except protection.BlocksDiffer as found:
            blocks = f"{found.count} block{'s' * (found.count > 1)}, the first at offset {found.offset}"
            advice = "restore the file, or if it was rewritten on purpose, use --force"
            return _Status.CORRUPT, f"CORRUPT OR REWRITTEN: it differs from its sidecar in {blocks}; {advice}"
        return _Status.SOUND, "protected" + _REPLACED.get(fault, "")

    _for_each(files, work)


def verify(files: Files) -> None:
    """Check files against their sidecars. Exit status: 1 if one is corrupt, 3 if a sidecar is no use, 4 on an error."""
    from rpc_server.stores import protection

    def work(path: str, advance: Advance) -> tuple[_Status, str]:
        if is_volume(path):
            raise OSError(errno.EISDIR, "it is a volume, which `gpufs volume scrub` checks")
        lines, count = [], 0
        for count, bad in enumerate(protection.bad_blocks(path, advance), 1):
            if count <= _MOST_LISTED:
                values = f"{bad.stored:#x} in the sidecar, not {bad.computed:#x}"
                lines.append(f"  offset {bad.offset}: {bad.field} is {values}")
        if not count:
            return _Status.SOUND, "ok"
        summary = f"CORRUPT: {count} bad block{'s' * (count > 1)}{f', the first {len(lines)}' * (count > len(lines))}"
        return _Status.CORRUPT, "\n".join([summary, *lines])

    _for_each(files, work, with_lost=True)
