"""`gpufs bench`."""

import contextlib
import json
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, NoReturn

import typer
from numba import cuda
from rich.console import Console

from gpufs.bench import report, runner
from gpufs.bench.harness import Harness
from gpufs.bench.peers import why_missing
from gpufs.bench.results import Row
from gpufs.bench.runner import GROUPS, SHARD_GROUPS, TABLE_GROUPS, TRAINING_GROUPS, plan
from gpufs.progress import progress_bar
from gpufs.units import format_size, parse_size
from rpc_server.wire.cgroups import usable_cpus
from rpc_server.wire.text import printable

_JSON, _CHART = "gpufs-bench.json", "gpufs-bench.png"
_STEP_BYTES = 64 << 20


def _say(message: str) -> None:
    typer.echo(printable(message), err=True)


def _refuse(message: str) -> NoReturn:
    _say(f"gpufs bench: {message}")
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
    files = 1.6 + sum(
        not kind.isdisjoint(groups) for kind in ({"volumes"}, SHARD_GROUPS, TABLE_GROUPS, TRAINING_GROUPS)
    )
    needs = {
        "GPU memory": (2.3 * size_bytes, cuda.current_context().get_memory_info().free),
        f"space in {folder}": (files * size_bytes, shutil.disk_usage(folder).free),
    }
    for what, (needed, free) in needs.items():
        if needed > free:
            _refuse(f"this needs {format_size(needed)} of {what}, and {format_size(free)} is free; lower --size")
    return size_bytes


def _measure(
    make_harness: Callable[[], Harness], groups: Sequence[str], timeout_s: float, failed: list[str]
) -> Iterator[Row]:
    """Show each row as it comes. A benchmark that fails is shown and noted, and does not cost the others."""
    benchmarks, started = plan(groups), time.monotonic()
    events = runner.run(make_harness, list(benchmarks), timeout_s)
    with contextlib.closing(events), progress_bar("", len(benchmarks), of_bytes=False) as update:
        for done, group in enumerate(benchmarks.values()):
            update(description=f"Measuring {group}", completed=done)
            if not sys.stderr.isatty():
                when = f"{done + 1} of {len(benchmarks)}, at {time.monotonic() - started:.0f} s"
                print(f"Measuring {group} ({when})", file=sys.stderr)
            while isinstance(event := next(events), Row):
                print(report.lines(event), file=sys.stderr)
                yield event
            if event:
                print(report.quoted(event), file=sys.stderr)
                failed.append(group)


def _save(output: Path, document: str) -> Path:
    output.mkdir(parents=True, exist_ok=True)
    (output / _JSON).write_text(document + "\n")
    return output / _JSON


def _draw(output: Path, title: str, rows: Sequence[Row]) -> str:
    """Draw the chart if that is possible, and return the end of a sentence that says so."""
    if why := why_missing("matplotlib"):
        return f'. For a chart, run `pip install "gpufs[bench]"` (matplotlib: {why})'
    report.draw(title, rows, output / _CHART)
    return f" and {output / _CHART}"


def bench(
    folder: Annotated[
        Path, typer.Argument(exists=True, file_okay=False, writable=True, help="Where to put the temporary files.")
    ] = Path("."),
    size: Annotated[str, typer.Option(help="The file's size, rounded down to a multiple of 64 MiB.")] = "8GiB",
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
    gpu, cpus = cuda.get_current_device().name, usable_cpus()
    rows: list[Row] = []
    failed: list[str] = []

    def document() -> str:
        found = [row.as_dict() for row in rows]
        return json.dumps({"gpu": gpu, "cpus": cpus, "file_bytes": size_bytes, "rows": found}, indent=2)

    with tempfile.TemporaryDirectory(prefix="gpufs-bench-", dir=folder) as scratch:
        for row in _measure(partial(Harness, Path(scratch), size_bytes, repeats), groups, timeout, failed):
            rows.append(row)
            with contextlib.suppress(OSError):  # For a run that is cut short. The last save reports any error.
                _save(output, document())
    title = f"{gpu}, {cpus} CPUs, a file of {format_size(size_bytes)}"
    if as_json:
        typer.echo(document())
    else:
        Console(width=None if Console().is_terminal else 160).print(report.table(title, rows))
    try:
        _say(f"Wrote {_save(output, document())}{_draw(output, title, rows)}")
    except OSError as error:  # The figures have been printed, so this is no failure.
        _say(f"gpufs bench: cannot save the results ({error}); choose another --output")
    if failed:
        _refuse(f"figures are missing, because of the errors above in: {', '.join(dict.fromkeys(failed))}")
