"""`gpufs bench`."""

import contextlib
import json
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from numba import cuda
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TimeElapsedColumn

from gpufs.bench import GROUPS, Harness, chart, plan, report, runner
from gpufs.bench.results import Row
from gpufs.units import format_size, parse_size
from rpc_server.wire.cgroups import usable_cpus

_JSON, _CHART = "gpufs-bench.json", "gpufs-bench.png"
_STEP_BYTES = 64 << 20


def _refuse(message: str) -> NoReturn:
    typer.echo(f"gpufs bench: {message}", err=True)
    raise typer.Exit(1)


def _checked_size(size: str, folder: Path, groups: Sequence[str]) -> int:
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
        f"space in {folder}": ((2.6 if "volumes" in groups else 1.6) * size_bytes, shutil.disk_usage(folder).free),
    }
    for what, (needed, free) in needs.items():
        if needed > free:
            _refuse(f"this needs {format_size(needed)} of {what}, and {format_size(free)} is free; lower --size")
    return size_bytes


def _gpu_name() -> str:
    name = cuda.get_current_device().name
    return name.decode() if isinstance(name, bytes) else name


def _measure(
    make_harness: Callable[[], Harness], groups: Sequence[str], timeout_s: float, failed: list[str]
) -> Iterator[Row]:
    """Show each row as it comes. A benchmark that fails is shown and noted, and does not cost the others."""
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    columns = SpinnerColumn(), "{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    benchmarks = plan(groups)
    with (
        contextlib.closing(runner.run(make_harness, list(benchmarks), timeout_s)) as events,
        Progress(
            *columns, console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal
        ) as bar,
    ):
        task = bar.add_task("", total=len(benchmarks))
        for done, group in enumerate(benchmarks.values()):
            bar.update(task, description=f"Measuring {group}", completed=done)
            if not console.is_terminal:
                console.print(f"Measuring {group} ({done + 1} of {len(benchmarks)}, at {bar.tasks[0].elapsed:.0f} s)")
            while isinstance(event := next(events), Row):
                console.print(report.lines(event))
                yield event
            if event.error:
                console.print(event.error)
                failed.append(group)


def _document(machine: dict[str, Any], rows: Sequence[Row]) -> str:
    return json.dumps(machine | {"rows": [row.as_dict() for row in rows]}, indent=2)


def _save_json(output: Path, document: str) -> None:
    output.mkdir(parents=True, exist_ok=True)
    (output / _JSON).write_text(document + "\n")


def _present(machine: dict[str, Any], rows: Sequence[Row], as_json: bool, output: Path) -> None:
    """The figures are printed first, so a folder that cannot be written is no failure."""
    document = _document(machine, rows)
    title = f"{machine['gpu']}, {machine['cpus']} CPUs, a file of {format_size(machine['file_bytes'])}"
    if as_json:
        typer.echo(document)
    else:
        Console(width=None if Console().is_terminal else 160).print(report.table(title, rows))
    try:
        _save_json(output, document)
        chart.draw(title, rows, output / _CHART)
    except OSError as error:
        typer.echo(f"gpufs bench: cannot save the results ({error}); choose another --output", err=True)
    else:
        typer.echo(f"Wrote {output / _JSON} and {output / _CHART}", err=True)


def bench(
    folder: Annotated[
        Path, typer.Argument(exists=True, file_okay=False, writable=True, help="Where to put the temporary files.")
    ] = Path("."),
    size: Annotated[str, typer.Option(help="Of the file to read; rounded down to a multiple of 64 MiB.")] = "8GiB",
    only: Annotated[list[str] | None, typer.Option(help=f"Run just these groups: {', '.join(GROUPS)}.")] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Timed runs of each row.")] = 5,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of the table.")] = False,
    output: Annotated[Path, typer.Option(file_okay=False, help=f"The folder for {_JSON} and {_CHART}.")] = Path("."),
    timeout: Annotated[float, typer.Option(min=1, help="Seconds to wait for a row before giving it up.")] = 600,
) -> None:
    """Measure gpufs on this machine, beside its ceilings and its peers. Every byte that is moved is checked."""
    if unknown := set(only or ()) - GROUPS.keys():
        _refuse(f"there is no group {unknown.pop()!r}; there are {', '.join(GROUPS)}")
    groups = only or list(GROUPS)
    size_bytes = _checked_size(size, folder, groups)
    machine = {"gpu": _gpu_name(), "cpus": usable_cpus(), "file_bytes": size_bytes}
    rows: list[Row] = []
    failed: list[str] = []
    with tempfile.TemporaryDirectory(prefix="gpufs-bench-", dir=folder) as scratch:
        for row in _measure(partial(Harness, Path(scratch), size_bytes, repeats), groups, timeout, failed):
            rows.append(row)
            with contextlib.suppress(OSError):  # For a run that is cut short. The last save reports any error.
                _save_json(output, _document(machine, rows))
    _present(machine, rows, as_json, output)
    if failed:
        _refuse(f"figures are missing, because of the errors above in: {', '.join(dict.fromkeys(failed))}")
