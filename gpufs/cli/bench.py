"""`gpufs bench`."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Annotated, NoReturn

import typer
from numba import cuda
from rich.console import Console

from gpufs._settings import format_size, parse_size, usable_cpus
from gpufs.bench import GROUPS, Rig, report

_STEP_BYTES = 64 << 20


def _refuse(message: str) -> NoReturn:
    typer.echo(f"gpufs bench: {message}", err=True)
    raise typer.Exit(1)


def _checked_size(size: str, folder: Path) -> int:
    try:
        size_bytes = parse_size("--size", size) // _STEP_BYTES * _STEP_BYTES
    except ValueError as error:
        _refuse(str(error))
    if not size_bytes:
        _refuse(f"--size must be at least {format_size(_STEP_BYTES)}")
    if not cuda.is_available():
        _refuse("there is no GPU here, and the simulator's speed says nothing about one")
    needs = {
        "GPU memory": (2.3 * size_bytes, cuda.current_context().get_memory_info().free),
        f"space in {folder}": (1.6 * size_bytes, shutil.disk_usage(folder).free),
    }
    for what, (needed, free) in needs.items():
        if needed > free:
            _refuse(f"this needs {format_size(needed)} of {what}, and {format_size(free)} is free; lower --size")
    return size_bytes


def bench(
    folder: Annotated[
        Path, typer.Argument(exists=True, file_okay=False, writable=True, help="Where to put the temporary files.")
    ] = Path("."),
    size: Annotated[str, typer.Option(help="Of the file to read; rounded down to a multiple of 64 MiB.")] = "8GiB",
    only: Annotated[list[str] | None, typer.Option(help=f"Run just these groups: {', '.join(GROUPS)}.")] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Timed runs of each row.")] = 5,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of the table.")] = False,
) -> None:
    """Measure gpufs on this machine, each figure beside its ceiling. Every byte that is moved is checked."""
    if unknown := set(only or ()) - GROUPS.keys():
        _refuse(f"there is no group {unknown.pop()!r}; there are {', '.join(GROUPS)}")
    size_bytes = _checked_size(size, folder)
    rows: list[report.Row] = []
    with tempfile.TemporaryDirectory(prefix="gpufs-bench-", dir=folder) as scratch:
        rig = Rig(Path(scratch), size_bytes, repeats)
        for name in only or GROUPS:
            with Console(stderr=True).status(f"Measuring {name}"):
                rows.extend(GROUPS[name](rig))
    if as_json:
        machine = {"gpu": rig.gpu_name, "cpus": usable_cpus(), "file_bytes": size_bytes}
        typer.echo(json.dumps(machine | {"rows": [row.as_dict() for row in rows]}, indent=2))
    else:
        title = f"{rig.gpu_name}, {usable_cpus()} CPUs, a file of {format_size(size_bytes)}"
        Console(width=None if Console().is_terminal else 160).print(report.table(title, rows))
