"""Results as text."""

from collections.abc import Sequence

from rich import box
from rich.table import Column, Table
from rich.text import Text

from gpufs.bench.results import Figure, Row

_COLUMNS = {"Median": "{}", "Range": "range {}", "Ratio": "ratio {}", "CPU s": "{} CPU s", "Cores": "{} cores"}
_CAPTION = (
    "Ratio: our median over that line's, so for times lower is better. "
    "CPU s, a run's CPU time, and Cores, that over its length: of the server for gpufs, else of the whole process."
)


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def median(row: Row, figure: Figure) -> str:
    if figure.median is None:
        return "failed" if figure.error else "skipped" if figure is row.ours else "absent"
    return f"{_number(figure.median)} {row.unit}"


def label(row: Row, figure: Figure) -> str:
    return f"{figure.label}, {row.hit_rate:.1%} hits" if figure is row.ours and row.hit_rate else figure.label


def _cells(row: Row, figure: Figure) -> tuple[str, ...]:
    """One for each of `_COLUMNS`."""
    samples, ratio = figure.samples, None if figure is row.ours else row.ratio(figure)
    return (
        median(row, figure),
        f"{_number(min(samples))} - {_number(max(samples))}" if len(samples) > 1 else "",
        "" if ratio is None else f"{ratio:.2f}",
        "" if figure.cpu is None else f"{figure.cpu.seconds:.3f}",
        "" if figure.cpu is None else f"{figure.cpu.cores:.1f}",
    )


def lines(row: Row) -> str:
    """All that the table says of a row, for showing it as soon as it is known."""
    result = [row.work]
    for figure in row.figures:
        facts = zip(_COLUMNS.values(), _cells(row, figure), strict=True)
        result.append(f"  {label(row, figure)}: {', '.join(form.format(cell) for form, cell in facts if cell)}")
    return "\n".join(result)


def table(title: str, rows: Sequence[Row]) -> Table:
    numbers = [Column(name, justify="right", no_wrap=True) for name in _COLUMNS]
    result = Table("Work", *numbers, title=title, caption=_CAPTION, box=box.SIMPLE_HEAD)
    for row in rows:
        result.add_row(Text(row.work, "bold"))
        for figure in row.figures:
            style = "cyan" if figure is row.ours else None
            result.add_row(Text(f"  {label(row, figure)}"), *_cells(row, figure), style=style)
    return result
