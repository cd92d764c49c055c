"""Compiling, caching and linking the device library; GPU memory and launches."""

import numpy as np
from numba import config

if config.ENABLE_CUDASIM:
    raise ImportError(
        "gpufs cannot run on Numba's simulator, which has no warps; unset NUMBA_ENABLE_CUDASIM, and gpufs.mount uses "
        "a simulator of its own where there is no GPU"
    )

# numba-cuda looks this name up at its first compile, and NumPy 2.5 no longer has it.
if not hasattr(np, "row_stack"):
    np.__dict__["row_stack"] = np.vstack
