"""A file system that GPU kernels call. The names here are the whole public interface; every submodule is private."""

from gpufs._calls import gclose, gfsize, gopen, gread
from gpufs._file import File
from gpufs._mount import Mount, mount
from gpufs._paths import paths
from gpufs._stats import Stats
from gpufs.sim import SimulationError
from rpc_server.protocol import O_RDONLY

__all__ = [
    "O_RDONLY",
    "File",
    "Mount",
    "SimulationError",
    "Stats",
    "gclose",
    "gfsize",
    "gopen",
    "gread",
    "mount",
    "paths",
]
