"""What the benchmarks find."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

OURS = "gpufs"


class Cpu(NamedTuple):
    """CPU use: the server's for gpufs, and the whole process's for a peer."""

    seconds: float  # Of a run, on average.
    cores: float  # CPU seconds a timed second.


@dataclass(frozen=True)
class Figure:
    """The samples of one way of doing some work. It has none if that way is absent or failed."""

    samples: Sequence[float] = ()
    name: str = OURS
    detail: str = ""  # Its best settings, or why it is absent.
    cpu: Cpu | None = None
    error: str = ""  # A traceback. With samples, it is of a setting that the sweep left out.

    @property
    def median(self) -> float | None:
        return statistics.median(self.samples) if self.samples else None

    @property
    def label(self) -> str:
        return f"{self.name}, {self.detail}" if self.detail else self.name

    def facts(self, cpu_prefix: str = "") -> dict[str, Any]:
        seconds, cores = self.cpu or (None, None)
        found = {"samples": list(self.samples), "median": self.median, "detail": self.detail, "error": self.error}
        return found | {f"{cpu_prefix}cpu_seconds": seconds, f"{cpu_prefix}cores": cores}

    def rate(self, amount: float) -> Self:
        """Turn the seconds that this amount took into rates."""
        return replace(self, samples=[amount / sample for sample in self.samples])

    def times(self, factor: float) -> Self:
        return replace(self, samples=[sample * factor for sample in self.samples])


@dataclass(frozen=True)
class Row:
    """One piece of work: our figure, and those to compare it with, all in one unit."""

    work: str
    unit: str
    ours: Figure
    ceiling: Figure | None = None
    peers: Sequence[Figure] = ()
    hit_rate: float | None = None

    @property
    def figures(self) -> list[Figure]:
        """Ours, and then the others."""
        return [self.ours, *filter(None, [self.ceiling]), *self.peers]

    def ratio(self, other: Figure) -> float | None:
        """Our median over the other's, so for a time lower is better."""
        return self.ours.median / other.median if self.ours.median is not None and other.median else None

    def as_dict(self) -> dict[str, Any]:
        ceiling = self.ceiling or Figure(name="")
        return {
            "work": self.work,
            "unit": self.unit,
            **self.ours.facts(cpu_prefix="server_"),
            "hit_rate": self.hit_rate,
            "ceiling": ceiling.median,
            "ceiling_name": ceiling.label,
            **{f"ceiling_{key}": fact for key, fact in ceiling.facts().items() if key not in ("median", "detail")},
            "ratio": self.ratio(ceiling),
            "peers": [{"name": peer.name, **peer.facts(), "ratio": self.ratio(peer)} for peer in self.peers],
        }


Rows = Iterator[Row]
