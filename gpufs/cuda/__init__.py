"""Compiling, caching and linking the device library; GPU memory and launches."""

import numpy as np

# numba-cuda looks this name up at its first compile, and NumPy 2.5 no longer has it.
if not hasattr(np, "row_stack"):
    np.__dict__["row_stack"] = np.vstack
