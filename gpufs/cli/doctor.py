"""`gpufs doctor`: its options and its two forms of output. `checks` has the checks, and `checkup` runs them."""

import contextlib
import json
import platform
import tempfile
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gpufs._version import __version__
from gpufs.cli.checks import CHECKS, Result, Status
from gpufs.cli.checkup import Checkup

_STYLES = {Status.OK: "green", Status.WARNING: "yellow", Status.FAILED: "bold red", Status.SKIPPED: "dim"}
_UNWRAPPED = 10_000


def _parse_device(device: str | None) -> int | str | None:
    if device is None or device == "sim":
        return device
    if not device.isdecimal():
        raise typer.BadParameter(f'it is a GPU\'s number or "sim", not {device!r}', param_hint="--device")
    return int(device)


def _show(console: Console, name: str, result: Result) -> None:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(width=max(map(len, Status)), style=_STYLES[result.status])
    grid.add_column(width=max(len(check.name) for check in CHECKS), style="bold")
    grid.add_column(overflow="fold")
    grid.add_row(result.status, name, Text(result.detail))
    if result.fix:
        grid.add_row("", "", Text(f"Fix: {result.fix}", "dim" if result.status == Status.SKIPPED else "cyan"))
    for line in console.render_lines(grid, pad=False):
        text = Text.assemble(*((part.text, part.style or "") for part in line))
        text.rstrip()
        console.print(text)


def _summary(results: dict[str, Result]) -> str:
    counts = Counter(result.status for result in results.values())
    plural = {Status.WARNING: "s" if counts[Status.WARNING] > 1 else ""}
    return ", ".join(f"{counts[status]} {status}{plural.get(status, '')}" for status in Status if counts[status])


def doctor(
    folder: Annotated[
        Path | None, typer.Argument(help="Try this folder's file system. By default the temporary folder's.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of the list.")] = False,
    device: Annotated[str | None, typer.Option(help='A GPU\'s number, or "sim". By default the first GPU.')] = None,
    timeout: Annotated[
        float | None,
        typer.Option(min=1, max=86400, help="Seconds for each check. By default 60, and 600 for the round trip."),
    ] = None,
) -> None:
    """Check that gpufs works on this machine, and say how to mend what does not. Exits with 1 if a check fails."""
    wanted = _parse_device(device)
    console = Console(width=None if Console().is_terminal else _UNWRAPPED, markup=False, highlight=False, emoji=False)
    system = f"{platform.system()} {platform.release()} {platform.machine()}"
    about = {"gpufs": __version__, "python": platform.python_version(), "system": system}
    if not as_json:
        console.print("gpufs {gpufs}, Python {python}, {system}".format(**about))
    results: dict[str, Result] = {}
    with contextlib.closing(Checkup(folder or Path(tempfile.gettempdir()), wanted)) as checkup:
        for check in CHECKS:
            if check.notice:
                typer.echo(f"gpufs doctor: {check.notice}", err=True)
            results[check.name] = checkup.run(check, timeout or check.timeout_s)
            if not as_json:
                _show(console, check.name, results[check.name])
    passed = all(result.status != Status.FAILED for result in results.values())
    if as_json:
        checks = [{"name": name} | result._asdict() for name, result in results.items()]
        typer.echo(json.dumps(about | {"ok": passed, "device": checkup.machine.device, "checks": checks}, indent=2))
    else:
        console.print(_summary(results))
    if not passed:
        raise typer.Exit(1)
