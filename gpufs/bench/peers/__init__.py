"""Other ways to do what gpufs does. Each function returns them by the name of their settings, for a sweep."""

import importlib
import itertools
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from gpufs.units import format_size
from rpc_server.wire.cgroups import usable_cpus


class _Optional:
    """A module that may be absent or slow to load, and so is imported at its first use."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        found = vars(self)[name] = getattr(importlib.import_module(self._name), name)  # Timed code finds it at once.
        return found


cupy, kvikio, kvikio_defaults, torch = map(_Optional, ("cupy", "kvikio", "kvikio.defaults", "torch"))


def why_missing(module: str) -> str:
    """Why a module cannot be imported, or nothing if it can."""
    try:
        importlib.import_module(module)
    except Exception as error:  # A broken installation may raise anything.
        missing = isinstance(error, ModuleNotFoundError) and error.name == module
        cause = str(error).partition("\n")[0]
        return "not installed" if missing else f"cannot be imported: {cause}"
    return ""


def sweep(function: Callable[..., Any], thread_counts: Iterable[int], sizes: Iterable[int]) -> dict[str, Any]:
    """Bind a function to each count of threads and size of chunk."""
    settings = itertools.product(thread_counts, sizes)
    return {f"{threads} x {format_size(size)}": partial(function, threads, size) for threads, size in settings}


def thread_counts(*counts: int) -> list[int]:
    """These counts of busy threads, each cut down to the CPUs."""
    return sorted({max(1, min(count, usable_cpus())) for count in counts})


def many_thread_counts() -> list[int]:
    """Counts of threads for work that memory bounds, where all the CPUs may be no better than some."""
    return thread_counts(8, 16, usable_cpus() // 2, usable_cpus() - 2, usable_cpus())
