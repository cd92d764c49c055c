"""Refusing, on the simulator, a kernel that Numba would not compile for a GPU.

Python runs much that a GPU cannot, and no list of such things would be whole. So Numba itself types the kernel, which
needs neither a GPU nor CUDA's compilers.
"""

import functools
import os
from collections.abc import Sequence
from typing import Any

from numba.core.errors import TypingError

from gpufs.cuda import dry_run
from gpufs.cuda.diagnosis import diagnose
from gpufs.cuda.target import H100, compiling_for


def check_types(kernel: Any, args: Sequence[Any]) -> None:
    """Have Numba type a user's kernel for these arguments, once. Raise what it would for a GPU."""
    is_ours = str(kernel.py_func.__module__).startswith("gpufs.")
    if not is_ours and _is_wanted():
        _require_compiles(kernel, dry_run.argument_types(kernel, args))


def _is_wanted() -> bool:
    setting = os.environ.get("GPUFS_SIM_CHECK") or "1"
    if setting not in ("0", "1"):
        raise ValueError(f"GPUFS_SIM_CHECK must be 0 or 1, not {setting!r}")
    return setting == "1"


@functools.lru_cache(maxsize=256)
def _require_compiles(kernel: Any, kinds: dry_run.Types) -> None:
    try:
        with compiling_for(H100):
            code = dry_run.lower(kernel, kinds)
    except Exception as error:  # Numba refuses a kernel with errors of many classes, AssertionError among them.
        message = f"{kernel.__name__} would not compile for a GPU: {diagnose(error)}"
        raise TypingError(message, highlighting=False) from error  # Or it has escape codes where colorama is installed.
    dry_run.check_options(kernel, code)
