"""NVTX ranges, which show the host's calls on a profiler's timeline. With no profiler they cost nothing."""

import nvtx

from gpufs.device.warp.linkage import Function


def traced(function: Function) -> Function:
    return nvtx.annotate(function.__qualname__, domain="gpufs")(function)
