"""From single timed runs to a figure, in seconds. A run that raises costs only its figure, which keeps the error."""

import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from gpufs.bench.results import OURS, Cpu, Figure
from gpufs.bench.timing import Timing

Run = Callable[[int], Timing]  # Does so many units of some work, and checks them.

_WARM_UP_SHARE = 64
_FINALISTS = 3
_REST_S = 0.02  # The workers of the last run's server have stopped spinning by then.


def _figure(timings: Sequence[Timing], name: str) -> Figure:
    seconds, cpu_seconds = zip(*timings, strict=True)
    return Figure(seconds, name, cpu=Cpu(sum(cpu_seconds) / len(timings), sum(cpu_seconds) / sum(seconds)))


def measure(run: Callable[[], Timing], repeats: int, name: str = OURS, warm_ups: int = 1) -> Figure:
    """The runs that come first, to compile and warm up, are not counted."""
    try:
        timings = [run() for _ in range(warm_ups + repeats)][warm_ups:]
    except Exception:
        return Figure(name=name, error=traceback.format_exc())
    return _figure(timings, name)


def _after_a_rest(run: Callable[[], Timing]) -> Timing:
    time.sleep(_REST_S)
    return run()


def in_turns(runs: Mapping[str, Callable[[], Timing]], repeats: int) -> list[Figure]:
    """A figure for each name, from runs that alternate. The first round is not counted."""
    try:
        rounds = [[_after_a_rest(run) for run in runs.values()] for _ in range(1 + repeats)][1:]
    except Exception:
        return [Figure(name=name, error=traceback.format_exc()) for name in runs]
    return [_figure(timings, name) for name, timings in zip(runs, zip(*rounds, strict=True), strict=True)]


def best(runs: Mapping[str, Run], count: int, repeats: int, name: str, trial_share: int = 4) -> Figure:
    """The fastest of several settings. All are tried on a share of the work, and the best few on all of it.

    The winner is then timed anew, since the run that made it win may have been a lucky one. A setting that fails is
    left out, and the figure says so.
    """
    errors: list[str] = []

    def ranked(settings: list[str], *shares: int) -> list[str]:
        """By the run of the last share."""
        seconds = {}
        for setting in settings:
            try:
                seconds[setting] = [runs[setting](max(1, count // share)) for share in shares][-1].seconds
            except Exception:
                errors.append(f"With {setting}: {traceback.format_exc()}")
        return sorted(seconds, key=seconds.__getitem__)

    finalists = ranked(ranked(list(runs), _WARM_UP_SHARE, trial_share)[:_FINALISTS], 1)
    if not finalists:
        return Figure(name=name, error=errors[0])
    winner = measure(partial(runs[finalists[0]], count), repeats, name, warm_ups=0)
    if not errors:
        return replace(winner, detail=finalists[0])
    detail = f"{finalists[0]} ({len(errors)} of {len(runs)} settings failed)"
    return replace(winner, detail=detail, error=winner.error or errors[0])
