"""Running kernels without a GPU, from the same source, with every address checked and the schedule drawn from a seed.

In layers: errors, scalars < memory < warps < arrays, scheduler < what stands in for real objects (primitives,
intrinsics, standard, arguments) < rebind < simulator.
"""

from gpufs.sim.errors import SimulationError
from gpufs.sim.simulator import Simulator

__all__ = ["SimulationError", "Simulator"]
