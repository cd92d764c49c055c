"""The `Backend` for a real GPU. It works in the device's primary context, as Numba, CuPy and PyTorch do."""

import array
import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from cuda.bindings import driver
from numba import cuda
from numpy.typing import NDArray

from gpufs.backend import Prepared, Shape
from gpufs.cuda import compiler, launching, library
from gpufs.cuda.driver import checked, stream_handle, wait_for
from gpufs.device.entry import gather, scatter
from gpufs.device.warp.primitives import LANES
from gpufs.threads import beyond_handlers
from rpc_server.wire.topology import NO_NODE, node_of_device

_PCI_ADDRESS_BYTES = 32
_BLOCK_WARPS = 2  # Of the library's kernels.
_POOL_BYTES = 64 << 20  # Enough for the largest launch of a gather.
_KEPT_BYTES = driver.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
DEVICE_OF_POINTER = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
_STACK_BYTES = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES
_NON_BLOCKING = driver.CUstream_flags.CU_STREAM_NON_BLOCKING
_UNTIMED_EVENT = driver.CUevent_flags.CU_EVENT_DISABLE_TIMING
_SLEEPING_EVENT = driver.CUevent_flags.CU_EVENT_BLOCKING_SYNC | _UNTIMED_EVENT
_RELAXED = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
_AS_IT_IS = contextlib.nullcontext()
_NOT_CAPTURING = driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE


class _Pushed:
    """Makes a context the thread's own for the length of a `with`."""

    def __init__(self, context: Any) -> None:
        self._context = context

    def __enter__(self) -> None:
        checked(driver.cuCtxPushCurrent(self._context))

    def __exit__(self, *error: object) -> None:
        driver.cuCtxPopCurrent()


class _Aside:
    """Adds to one `with` that the thread's calls neither fail for another's graph capture nor break it."""

    def __init__(self, current: contextlib.AbstractContextManager[None]) -> None:
        self._current = current

    def __enter__(self) -> None:
        self._mode = checked(driver.cuThreadExchangeStreamCaptureMode(_RELAXED))
        self._current.__enter__()

    def __exit__(self, *error: Any) -> None:
        driver.cuThreadExchangeStreamCaptureMode(self._mode)
        self._current.__exit__(*error)


class _Event:
    """A CUDA event that ends with its last reference, so that threads can share it with no lock."""

    def __init__(self, flags: int) -> None:
        self.handle = checked(driver.cuEventCreate(flags))
        weakref.finalize(self, _destroy_event, self.handle, os.getpid()).atexit = False


def _destroy_event(handle: Any, pid: int) -> None:
    if pid == os.getpid():  # A forked child may not call CUDA.
        driver.cuEventDestroy(handle)


@functools.cache
def _module(cubin: Path, context_id: int) -> Any:
    """Load a module into the current context for good. The driver leaks 27 KB for each mount that has its own.

    A reset of the GPU ends the module. The context then has the same handle, but another id.
    """
    return checked(driver.cuModuleLoadData(cubin.read_bytes()))


def node_of_gpu(number: int) -> int:
    """Return the host's NUMA node that a GPU is attached to, or `NO_NODE`. It needs no context."""
    returned = driver.cuDeviceGetPCIBusId(_PCI_ADDRESS_BYTES, number)
    return NO_NODE if returned[0] else node_of_device(returned[1].split(b"\0")[0].decode(errors="replace"))


class Gpu:
    def __init__(self, number: int | None) -> None:
        count = len(cuda.gpus) if cuda.is_available() else 0
        if number is not None and not 0 <= number < count:
            raise ValueError(f'there is no GPU {number}: CUDA sees {count}; see `gpufs doctor`, or use device="sim"')
        device = cuda.get_current_device() if number is None else cuda.gpus[number]
        if device.compute_capability < (7, 0):
            raise ValueError(f"gpufs needs compute capability 7.0 or later, and GPU {device.id} is older")
        self.number: int = device.id
        self.name: str = checked(driver.cuDeviceGetName(256, self.number)).split(b"\0")[0].decode()
        self._context = checked(driver.cuDevicePrimaryCtxRetain(self.number))
        self._handle, self._pushed = int(self._context), _Pushed(self._context)
        self._is_alone = count == 1
        self._undo = contextlib.ExitStack()
        self._idle_streams: list[int] = []
        self._kernels: dict[Any, Any] = {}
        self._resident_blocks = 0
        self._shared: set[int] = set()

    @property
    def current(self) -> contextlib.AbstractContextManager[None]:
        """For one `with`, in which the GPU's context is the thread's. It usually is already."""
        return _AS_IT_IS if int(driver.cuCtxGetCurrent()[1] or 0) == self._handle else self._pushed

    @property
    def aside(self) -> _Aside:
        return _Aside(self.current)

    def is_current(self) -> bool:
        status, device = driver.cuCtxGetDevice()
        return bool(status == driver.CUresult.CUDA_SUCCESS and int(device) == self.number)

    def check_reach(self, address: int) -> None:
        if self._is_alone:
            return
        with self.current:
            status, number = driver.cuPointerGetAttribute(DEVICE_OF_POINTER, address)
        if status == driver.CUresult.CUDA_SUCCESS and number != self.number:
            raise ValueError(f"an array is on GPU {number}, and the mount is on GPU {self.number}")

    def default_cache_bytes(self) -> int:
        with self.current:
            return int(checked(driver.cuMemGetInfo())) // 4

    def numa_node(self) -> int:
        return node_of_gpu(self.number)

    def _load(self, cubin: Path, entries: Sequence[Any]) -> None:
        """Load kernels of the library, and make room for their stacks. Later, either would wait for the GPU."""
        module = _module(cubin, int(checked(driver.cuCtxGetId(self._context))))
        for entry in entries:
            self._kernels[entry] = checked(driver.cuModuleGetFunction(module, compiler.kernel_name(entry).encode()))
        stack_bytes = max(checked(driver.cuFuncGetAttribute(_STACK_BYTES, kernel)) for kernel in self._kernels.values())
        if stack_bytes > checked(driver.cuCtxGetLimit(driver.CUlimit.CU_LIMIT_STACK_SIZE)):
            checked(driver.cuCtxSetLimit(driver.CUlimit.CU_LIMIT_STACK_SIZE, stack_bytes))

    def _count_resident(self, entry: Any) -> int:
        """Count the blocks of a kernel of the library that run at once."""
        threads = _BLOCK_WARPS * LANES
        blocks = checked(driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(self._kernels[entry], threads, 0))
        return int(blocks * cuda.gpus[self.number].MULTIPROCESSOR_COUNT)

    def allocate(self, size_bytes: int, zeroed_bytes: int) -> int:
        with self.idle_stream() as stream:
            if not self._kernels:
                self._load(library.file(compiler.KERNELS), compiler.OWN_KERNELS)
                self._resident_blocks = self._count_resident(scatter.scatter)
            address = checked(driver.cuMemAlloc(size_bytes))
            self._undo.callback(driver.cuMemFree, address)
            checked(driver.cuMemsetD8Async(address, 0, zeroed_bytes, stream))
            checked(driver.cuStreamSynchronize(stream))
            return int(address)

    def share(self, address: int, size_bytes: int, readonly: bool = False) -> int:
        flags = driver.CU_MEMHOSTREGISTER_DEVICEMAP | (driver.CU_MEMHOSTREGISTER_READ_ONLY if readonly else 0)
        with self.aside:
            self._shared.add(address)  # First, since Ctrl-C would strike just as the driver returns.
            checked(driver.cuMemHostRegister(address, size_bytes, flags))
            return int(checked(driver.cuMemHostGetDevicePointer(address, 0)))

    def unshare(self, address: int) -> None:
        self._shared.discard(address)
        with self.aside:
            driver.cuMemHostUnregister(address)

    def read(self, address: int, count: int) -> NDArray[np.int64]:
        words = np.empty(count, np.int64)
        self._copy(driver.cuMemcpyDtoHAsync, words.ctypes.data, address, words.nbytes)
        return words

    def write(self, address: int, words: NDArray[np.int64]) -> None:
        words = np.ascontiguousarray(words)
        self._copy(driver.cuMemcpyHtoDAsync, address, words.ctypes.data, words.nbytes)

    def _copy(self, copy: Any, target: int, source: int, size_bytes: int) -> None:
        if size_bytes:
            with self.idle_stream() as stream:
                checked(copy(target, source, size_bytes, stream))
                checked(driver.cuStreamSynchronize(stream))

    def launch(
        self, kernel: Any, grid: Shape, block: Shape, args: Sequence[Any], stream: Any, shared_bytes: int, wait: bool
    ) -> None:
        with self.current:
            launching.launch(self.number, kernel, grid, block, args, stream_handle(stream), shared_bytes, wait)

    def prepare(self, entry: Any, args: Sequence[Any], warps: int, blocks: int = 0) -> Prepared:
        block_warps = min(-(-warps // blocks), LANES) if blocks else min(warps, _BLOCK_WARPS)
        blocks = min(-(-warps // block_warps), blocks or self._resident_blocks)
        if entry is gather.gather_misses:
            blocks += -blocks % compiler.CLUSTER_BLOCKS
        given: list[int | None] = [0]  # The driver wants a list of pointers: this word, to the parameter after it.
        for value in (*args, blocks * block_warps):
            given += value if isinstance(value, tuple) else (value,)
        places = [place for place, word in enumerate(given) if word is None]
        template = array.array("q", [word or 0 for word in given])
        kernel, threads = self._kernels[entry], block_warps * LANES

        def launch(stream: int, words: Sequence[int] = (), arrays: Sequence[Any] = ()) -> None:
            packed = template[:]
            address = packed.buffer_info()[0]
            packed[0] = address + packed.itemsize
            for index, place in enumerate(places):
                packed[place] = words[index]
            with self.current:
                checked(driver.cuLaunchKernel(kernel, blocks, 1, 1, threads, 1, 1, 0, stream, address, 0))

        return launch

    @functools.cached_property
    def pool(self) -> Any:
        """For memory in a stream's order. It keeps some while the GPU is idle, unlike the default pool."""
        properties = driver.CUmemPoolProps()
        properties.allocType = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = self.number
        pool = checked(driver.cuMemPoolCreate(properties))
        self._undo.callback(driver.cuMemPoolDestroy, pool)
        checked(driver.cuMemPoolSetAttribute(pool, _KEPT_BYTES, driver.cuuint64_t(_POOL_BYTES)))
        return pool

    @functools.cached_property
    def side_stream(self) -> int:
        """A stream for work that nothing waits for. Its blocks go before those of other kernels."""
        with self.aside:
            highest = driver.cuCtxGetStreamPriorityRange()[2]
            stream = checked(driver.cuStreamCreateWithPriority(_NON_BLOCKING, highest))
        self._undo.callback(driver.cuStreamDestroy, stream)
        return int(stream)

    @contextlib.contextmanager
    def idle_stream(self) -> Iterator[int]:
        with self.aside:
            try:
                stream = self._idle_streams.pop()
            except IndexError:
                stream = int(checked(driver.cuStreamCreate(_NON_BLOCKING)))
            try:
                yield stream
            except BaseException:
                if driver.cuStreamQuery(stream)[0]:  # Its kernel may be stuck, and would hold up the next user.
                    driver.cuStreamDestroy(stream)
                else:
                    self._idle_streams.append(stream)
                raise
            self._idle_streams.append(stream)

    def mark(self, stream: int) -> Callable[[], None]:
        with self.current:
            event = _Event(_SLEEPING_EVENT)
            checked(driver.cuEventRecord(event.handle, stream))

        def wait() -> None:
            with self.aside:
                checked(driver.cuEventSynchronize(event.handle))

        return wait

    def record(self, stream: int, event: _Event | None = None) -> _Event | None:
        with self.current:
            if checked(driver.cuStreamIsCapturing(stream)) != _NOT_CAPTURING:
                return None
            event = event or _Event(_UNTIMED_EVENT)
            checked(driver.cuEventRecord(event.handle, stream))
        return event

    def has_passed(self, event: _Event) -> bool:
        with self.aside:
            return bool(driver.cuEventQuery(event.handle)[0] != driver.CUresult.CUDA_ERROR_NOT_READY)

    def wait_for_events(self, events: Sequence[_Event]) -> None:
        with self.idle_stream() as stream:
            for event in events:
                checked(driver.cuStreamWaitEvent(stream, event.handle, 0))
            wait_for(stream)

    def wait_for(self, stream: Any) -> None:
        with self.aside:
            wait_for(stream)

    def is_capturing(self, stream: int) -> bool:
        with self.current:
            returned = driver.cuStreamIsCapturing(stream)
        if returned[0] == driver.CUresult.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT:
            advice = "give this call another stream, or capture on one that is non-blocking"
            raise ValueError(f"CUDA bars its default stream while a blocking stream is being captured; {advice}")
        return bool(checked(returned) != _NOT_CAPTURING)

    def synchronize(self) -> None:
        def wait() -> None:
            with self.current:
                checked(driver.cuCtxSynchronize())

        beyond_handlers(wait)  # A context cannot be polled, and Ctrl-C cannot end a wait inside the driver.

    def close(self) -> None:
        for address in list(self._shared):
            self.unshare(address)
        with self.aside:
            while self._idle_streams:
                driver.cuStreamDestroy(self._idle_streams.pop())
            self._undo.close()
