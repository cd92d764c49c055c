"""What the benchmarks find."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

OURS = "gpufs"

_TIME_UNITS = ("s", "us")


class Cpu(NamedTuple):
    """The server's for gpufs, and otherwise the whole process's."""

    seconds: float  # Of a run, on average.
    cores: float  # CPU seconds a timed second.


@dataclass(frozen=True)
class Figure:
    """One way of doing some work. One that is absent, or that failed, has no samples."""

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

    def rate(self, amount: float) -> Self:
        """From the seconds that this amount took."""
        return replace(self, samples=[amount / sample for sample in self.samples])

    def times(self, factor: float) -> Self:
        return replace(self, samples=[sample * factor for sample in self.samples])


@dataclass(frozen=True)
class Row:
    """Its figures share its unit."""

    work: str
    unit: str
    ours: Figure
    ceiling: Figure | None = None
    peers: Sequence[Figure] = ()
    hit_rate: float | None = None

    @property
    def others(self) -> list[Figure]:
        return [self.ceiling, *self.peers] if self.ceiling else [*self.peers]

    @property
    def figures(self) -> list[Figure]:
        return [self.ours, *self.others]

    @property
    def is_time(self) -> bool:
        return self.unit in _TIME_UNITS

    def ratio(self, other: Figure) -> float | None:
        """Our median over the other's, so for a time lower is better."""
        return self.ours.median / other.median if self.ours.median is not None and other.median else None

    def _peer_as_dict(self, peer: Figure) -> dict[str, Any]:
        found = {"name": peer.name, "detail": peer.detail, "samples": list(peer.samples), "median": peer.median}
        return found | {"ratio": self.ratio(peer), "error": peer.error} | _cpu_as_dict("", peer.cpu)

    def as_dict(self) -> dict[str, Any]:
        ceiling = self.ceiling or Figure(name="")
        return {
            "work": self.work,
            "unit": self.unit,
            "samples": list(self.ours.samples),
            "median": self.ours.median,
            "detail": self.ours.detail,
            "error": self.ours.error,
            **_cpu_as_dict("server_", self.ours.cpu),
            "hit_rate": self.hit_rate,
            "ceiling": ceiling.median,
            "ceiling_name": ceiling.label,
            "ceiling_samples": list(ceiling.samples),
            "ceiling_error": ceiling.error,
            **_cpu_as_dict("ceiling_", ceiling.cpu),
            "ratio": self.ratio(ceiling),
            "peers": [self._peer_as_dict(peer) for peer in self.peers],
        }


def _cpu_as_dict(prefix: str, cpu: Cpu | None) -> dict[str, float | None]:
    seconds, cores = cpu or (None, None)
    return {f"{prefix}cpu_seconds": seconds, f"{prefix}cores": cores}
