"""A file system that GPU kernels call. The names here are the whole public interface; other submodules are private."""

from gpufs import integrity
from gpufs._version import __version__ as __version__
from gpufs.api.array import Array
from gpufs.api.checking import check
from gpufs.api.extensions import get_include, get_libraries, to_cpp
from gpufs.api.file import File
from gpufs.api.mount import Mount, MountSettings, mount
from gpufs.api.paths import paths
from gpufs.api.raw import RawKernel, RawModule
from gpufs.api.worker_mounts import worker_mount
from gpufs.cuda import calls as _calls
from gpufs.cuda.calls import *  # noqa: F403
from gpufs.device.layout import PROT_READ, PROT_WRITE
from gpufs.host.errors import ChecksumError
from gpufs.host.futures import Future
from gpufs.host.stats import Stats
from gpufs.sim import SimulationError
from rpc_server.wire.protocol import O_CREAT, O_EXCL, O_GWRONCE, O_NOCACHE, O_NOSYNC, O_RDONLY, O_RDWR, O_WRONLY

__all__ = [
    "O_CREAT",
    "O_EXCL",
    "O_GWRONCE",
    "O_NOCACHE",
    "O_NOSYNC",
    "O_RDONLY",
    "O_RDWR",
    "O_WRONLY",
    "PROT_READ",
    "PROT_WRITE",
    "Array",
    "ChecksumError",
    "File",
    "Future",
    "Mount",
    "MountSettings",
    "RawKernel",
    "RawModule",
    "SimulationError",
    "Stats",
    "check",
    "get_include",
    "get_libraries",
    "integrity",
    "mount",
    "paths",
    "to_cpp",
    "worker_mount",
]
__all__ += _calls.NAMES
