"""Timing runs, and making a figure of them, in seconds. A run that raises costs only its figure."""

import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from numba import cuda

import gpufs
from gpufs.bench.results import OURS, Cpu, Figure


class Timing(NamedTuple):
    seconds: float
    cpu_seconds: float


Work = Callable[[], object]
Run = Callable[[int], Timing]  # Does so many units of some work, and checks them.

_SCHEDULER_CLOCK = 2
_WARM_UP_SHARE = 64
_FINALISTS = 3
_REST_S = 0.02  # The workers of the last run's server have stopped spinning by then.


def cpu_seconds(pid: int) -> float:
    """The CPU time of all of a process's threads, even ended ones. The clock's id is `clock_getcpuclockid`'s."""
    return time.clock_gettime((~pid << 3) | _SCHEDULER_CLOCK)


def timed(work: Work, fs: gpufs.Mount | None = None) -> Timing:
    """Time work by the host's clock, from an idle GPU to an idle GPU. CPU time is the mount's server's, or ours."""
    pid = 0 if fs is None else fs.server_pid
    cuda.synchronize()
    cpu_before = cpu_seconds(pid)
    started = time.perf_counter()
    work()
    cuda.synchronize()
    timing = Timing(time.perf_counter() - started, cpu_seconds(pid) - cpu_before)
    if fs is not None:
        fs.synchronize()  # Raises the errors of work that did not wait.
    return timing


def _figure(timings: Sequence[Timing], name: str) -> Figure:
    seconds, cpu = zip(*timings, strict=True)
    return Figure(seconds, name, cpu=Cpu(sum(cpu) / len(timings), sum(cpu) / sum(seconds)))


def in_turns(
    runs: Mapping[str, Callable[[], Timing]], repeats: int, warm_ups: int = 1, rest_s: float = _REST_S
) -> list[Figure]:
    """Alternate the runs, so that a change in the machine's speed meets all. Warm-up rounds are not counted."""
    timings: dict[str, list[Timing]] = {name: [] for name in runs}
    try:
        for name in list(runs) * (warm_ups + repeats):
            if rest_s:
                time.sleep(rest_s)
            timings[name].append(runs[name]())
    except Exception:
        return [Figure(name=name, error=traceback.format_exc()) for name in runs]
    return [_figure(timings[name][warm_ups:], name) for name in runs]


def measure(run: Callable[[], Timing], repeats: int, name: str = OURS, warm_ups: int = 1) -> Figure:
    return in_turns({name: run}, repeats, warm_ups, rest_s=0)[0]


class Choice(NamedTuple):
    """What a sweep of settings found."""

    setting: str | None  # The fastest, unless all failed.
    tried: int
    errors: list[str]

    def noted(self, figure: Figure) -> Figure:
        """Add to the winner's figure its setting, and whether any failed."""
        failures = f" ({len(self.errors)} of {self.tried} settings failed)" if self.errors else ""
        return replace(figure, detail=f"{self.setting}{failures}", error=figure.error or "".join(self.errors[:1]))


def fastest(runs: Mapping[str, Run], count: int, trial_share: int) -> Choice:
    """Try all the settings on a share of the work, and the best few on all of it. One that fails is left out."""
    errors: list[str] = []

    def ranked(settings: list[str], *shares: int) -> list[str]:
        """Run each setting on these shares of the work, and sort them by the last run."""
        seconds = {}
        for setting in settings:
            try:
                seconds[setting] = [runs[setting](max(1, count // share)) for share in shares][-1].seconds
            except Exception:
                errors.append(f"With {setting}: {traceback.format_exc()}")
        return sorted(seconds, key=seconds.__getitem__)

    finalists = ranked(ranked(list(runs), _WARM_UP_SHARE, trial_share)[:_FINALISTS], 1)
    return Choice(finalists[0] if finalists else None, len(runs), errors)


def best(runs: Mapping[str, Run], count: int, repeats: int, name: str, trial_share: int = 4) -> Figure:
    """Find the fastest of several settings, and time it anew, since the run that made it win may have been lucky."""
    choice = fastest(runs, count, trial_share)
    if choice.setting is None:
        return Figure(name=name, error=choice.errors[0])
    return choice.noted(measure(partial(runs[choice.setting], count), repeats, name, warm_ups=0))
