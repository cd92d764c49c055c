"""A benchmark's results, and how they are shown."""

import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from rich import box
from rich.table import Table


@dataclass(frozen=True)
class Row:
    work: str
    unit: str
    samples: Sequence[float]
    ceiling: float | None = None  # In the same unit.
    ceiling_name: str = ""

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def ratio(self) -> float | None:
        return self.median / self.ceiling if self.ceiling else None

    def as_dict(self) -> dict[str, Any]:
        return asdict(self) | {"median": self.median, "ratio": self.ratio}


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"


def table(title: str, rows: Sequence[Row]) -> Table:
    result = Table("Work", "Median", "Range", "Beside", "Ratio", title=title, box=box.SIMPLE_HEAD)
    for row in rows:
        spread = f"{_number(min(row.samples))} - {_number(max(row.samples))}" if len(row.samples) > 1 else ""
        ceiling = "" if row.ceiling is None else f"{_number(row.ceiling)}  {row.ceiling_name}"
        ratio = "" if row.ratio is None else f"{row.ratio:.2f}"
        result.add_row(row.work, f"{_number(row.median)} {row.unit}", spread, ceiling or row.ceiling_name, ratio)
    return result
