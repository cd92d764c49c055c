"""Results as a picture: bars for each row that has something to compare, each row on a scale of its own."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gpufs.bench import report
from gpufs.bench.results import Figure, Row

_COLOURS = {"gpufs": "#1f77b4", "ceiling": "#b8bcc2", "peer": "#f0a04b"}
_INCHES_A_LINE = 0.21
_LINES_A_HEADING = 1.5
_LABELS_AT = -0.02  # The longest bar of each row spans 0 to 1.
_LEFT, _RIGHT = -0.8, 1.45


def _draw_figure(axes: Any, line: float, row: Row, figure: Figure, scale: float) -> None:
    axes.text(_LABELS_AT, line, report.label(row, figure), ha="right", va="center", size=8)
    text, end = report.median(row, figure), 0.0
    if figure.median is not None:
        kind = "gpufs" if figure is row.ours else "ceiling" if figure is row.ceiling else "peer"
        end = max(figure.samples) / scale
        axes.barh(line, figure.median / scale, height=0.8, color=_COLOURS[kind])
        axes.hlines(line, min(figure.samples) / scale, end, color="black", linewidth=1)
    if figure is not row.ours and (ratio := row.ratio(figure)):
        text += f"   (gpufs: {ratio:.2f}x)"
    axes.text(end - _LABELS_AT, line, text, va="center", size=8)


def _draw_rows(axes: Any, rows: Sequence[Row]) -> float:
    """Returns the lines that they take."""
    line = 0.0
    for row in rows:
        scale = max((sample for figure in row.figures for sample in figure.samples), default=0) or 1
        line += _LINES_A_HEADING
        axes.text(0, line, row.work + " (lower is better)" * row.is_time, va="center", size=9, weight="bold")
        for figure in row.figures:
            line += 1
            _draw_figure(axes, line, row, figure, scale)
    return line + 1


def draw(title: str, rows: Sequence[Row], path: Path) -> None:
    from matplotlib import figure, patches  # It takes most of a second, which no other command should pay.

    picture = figure.Figure()
    axes = picture.add_axes((0, 0, 1, 1))
    lines = _draw_rows(axes, [row for row in rows if row.others])
    picture.set_size_inches(10, lines * _INCHES_A_LINE)
    axes.set(xlim=(_LEFT, _RIGHT), ylim=(lines, 0))
    axes.set_axis_off()
    axes.legend(
        handles=[patches.Patch(color=colour, label=kind) for kind, colour in _COLOURS.items()],
        title=f"{title}. Bars are medians, and lines are ranges.",
        loc="lower center",
        bbox_to_anchor=(0.5, 1),
        ncols=len(_COLOURS),
        frameon=False,
    )
    picture.savefig(path, dpi=130, bbox_inches="tight")
