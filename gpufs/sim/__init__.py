"""Run kernels without a GPU, from the same source, with every address checked and the schedule drawn from a seed.

The layers, from the bottom: errors and scalars; memory; warps; arrays and scheduler; the stand-ins for what a kernel
calls (primitives, intrinsics, halves, standard, arguments); rebind and typed; simulator.
"""

from gpufs.sim.errors import SimulationError
from gpufs.sim.simulator import Simulator

__all__ = ["SimulationError", "Simulator"]
