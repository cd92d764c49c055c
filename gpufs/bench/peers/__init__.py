"""Other ways to do what gpufs does. Each function returns them by the name of their settings, for a sweep."""

import importlib

from rpc_server.wire.cgroups import usable_cpus


def why_missing(module: str) -> str:
    """Empty if it can be imported."""
    try:
        importlib.import_module(module)
    except Exception as error:  # A broken installation may raise anything.
        missing = isinstance(error, ModuleNotFoundError) and error.name == module
        cause = str(error).partition("\n")[0]
        return "not installed" if missing else f"cannot be imported: {cause}"
    return ""


def thread_counts(*counts: int) -> list[int]:
    """For threads that keep a CPU busy, so none is above the CPUs."""
    return sorted({max(1, min(count, usable_cpus())) for count in counts})


def many_thread_counts() -> list[int]:
    """For work that memory bounds, where all the CPUs may be no better than some."""
    cpus = usable_cpus()
    return thread_counts(8, 16, cpus // 2, cpus - 2, cpus)
