"""Filling in a `Job`, and running it: on the GPU that has its arrays, or on the simulator where there is none."""

import functools
from typing import Any

import numpy as np
from numba import cuda
from numpy.typing import NDArray

from gpufs.cuda import tensors, unmounted
from gpufs.cuda.buffers import host_bytes
from gpufs.device.entry.integrity import LONGEST_TUPLE_BYTES, Job, Segment, Series
from gpufs.device.layout import WHOLE_WARP, Fs
from gpufs.device.warp.primitives import VECTOR_BYTES, WORD_BYTES
from gpufs.host.errors import warn_user
from gpufs.host.workspace import Workspace
from gpufs.integrity._segments import Segments, refuse_overlaps
from gpufs.sim import Simulator

Words = NDArray[np.int64]

_NO_MOUNT = Fs(WHOLE_WARP, *[0] * (len(Fs._fields) - 1))


@functools.cache
def _simulator() -> Simulator | None:
    if cuda.is_available():
        return None
    warn_user("gpufs found no GPU, so gpufs.integrity runs on its simulator, which is far slower; see `gpufs doctor`")
    return Simulator()


def _aligned(size_bytes: Any) -> Any:
    return (size_bytes + VECTOR_BYTES - 1) & -VECTOR_BYTES


class Work:
    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._header = np.zeros(Job.BYTES // WORD_BYTES, np.int64)
        self._lists: dict[Segments, int] = {}  # With the offset of each in the job.
        self._job_bytes: int = Job.BYTES

    def __setitem__(self, field: int, value: int) -> None:
        """Set a field of the job to any 64 bits."""
        self._header[field // WORD_BYTES] = value - (value >> 63 << 64)

    def add_series(self, series: int, segments: Segments, stride: int = 0, skip: int = 0) -> None:
        if segments not in self._lists:
            self._lists[segments] = self._job_bytes
            self._job_bytes += len(segments.buffers) * Segment.BYTES
        self[series + Series.SEGMENTS], self[series + Series.COUNT] = self._lists[segments], len(segments.buffers)
        self[series + Series.STRIDE], self[series + Series.SKIP] = stride, skip

    def run(self, entry: Any, warps: int) -> list[int]:
        """Wait for a kernel of at most so many warps, and return the job's results."""
        if outputs := [buffer for segments in self._lists if segments.is_output for buffer in segments.buffers]:
            refuse_overlaps(self._lists)
        for buffer in outputs:
            tensors.note_written(buffer.owner)
        if simulator := _simulator():
            return self._simulate(simulator, entry, warps).tolist()
        return self._run_on_gpu(entry, warps).tolist()

    def _job(self, addresses: list[list[int]]) -> Words:
        """The job's words, for segments that a kernel finds at these addresses."""
        parts = [self._header]
        for segments, starts in zip(self._lists, addresses, strict=True):
            table = np.empty((len(starts), Segment.BYTES // WORD_BYTES), np.int64)
            ends = table[:, Segment.END // WORD_BYTES] = np.cumsum(segments.sizes)
            table[:, Segment.BASE // WORD_BYTES] = starts - (ends - segments.sizes)
            parts.append(table.ravel())
        return np.concatenate(parts)

    def _simulate(self, simulator: Simulator, entry: Any, warps: int) -> Words:
        for segments in self._lists:
            if any(buffer.on_gpu for buffer in segments.buffers):
                raise TypeError(f"{segments.name} is on a GPU, but gpufs found none; see `gpufs doctor`")
        job = self._job([[buffer.address for buffer in segments.buffers] for segments in self._lists])
        arrays = [host_bytes(buffer) for segments in self._lists for buffer in segments.buffers]
        try:
            simulator.prepare(entry, (_NO_MOUNT, job.ctypes.data), warps)(0, arrays=[job, *arrays])
        except KeyboardInterrupt:
            simulator.close()  # Or the next call would first run this kernel to its end.
            raise
        return job[Job.RESULTS // WORD_BYTES :][:LONGEST_TUPLE_BYTES]

    def _run_on_gpu(self, entry: Any, warps: int) -> Words:
        """Run the job, with segments on the host copied behind it. An output comes back only if no block failed."""
        buffers = [buffer for segments in self._lists for buffer in segments.buffers]
        on_gpu = [buffer for buffer in buffers if buffer.on_gpu]
        gpu = unmounted.gpu_with([buffer.address for buffer in on_gpu])
        space = Workspace(gpu, self._stream, *on_gpu)
        if space.capturing:
            raise ValueError("this call cannot be captured in a CUDA graph, because it waits for its result")
        staged_bytes = sum(_aligned(buffer.size_bytes) for buffer in buffers if not buffer.on_gpu)
        results = np.empty(LONGEST_TUPLE_BYTES, np.int64)
        with gpu.scratch(_aligned(self._job_bytes) + staged_bytes) as scratch:
            addresses, inputs, outputs = self._stage(scratch + _aligned(self._job_bytes))
            job = self._job(addresses)
            gpu.send([(scratch, job.ctypes.data, job.nbytes), *inputs], space.stream)
            gpu.prepare(entry, (_NO_MOUNT, scratch), warps)(space.stream)
            gpu.receive([(scratch + Job.RESULTS, results.ctypes.data, results.nbytes)], space.stream)
            if outputs and not results.any():
                gpu.receive(outputs, space.stream)
        return results

    def _stage(self, free: int) -> tuple[list[list[int]], list[unmounted.Copy], list[unmounted.Copy]]:
        """Where each segment is on the GPU, and what must be copied there and back."""
        addresses: list[list[int]] = []
        inputs: list[unmounted.Copy] = []
        outputs: list[unmounted.Copy] = []
        for segments in self._lists:
            addresses.append([])
            for buffer, size_bytes in zip(segments.buffers, segments.sizes, strict=True):
                addresses[-1].append(buffer.address if buffer.on_gpu else free)
                if not buffer.on_gpu:
                    (outputs if segments.is_output else inputs).append((free, buffer.address, size_bytes))
                    free += _aligned(size_bytes)
        return addresses, inputs, outputs
