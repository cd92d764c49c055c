"""A GPU for the kernels of `gpufs.integrity`, which need no mount and none of the device library's files."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence

from cuda.bindings import driver
from numba import cuda

from gpufs.cuda import compiler, library
from gpufs.cuda.gpu import DEVICE_OF_POINTER, Gpu, checked

Copy = tuple[int, int, int]  # An address on the GPU, one on the host, and a size in bytes.

_KEPT_BYTES = 1 << 20


class UnmountedGpu(Gpu):
    """A GPU that lasts as long as the process. Any thread may call it."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self._spare: list[int] = []
        major, minor = cuda.gpus[number].compute_capability
        with self.current:
            self._load(library.integrity_file((major, minor)), compiler.INTEGRITY_KERNELS)
            self._resident_blocks = min(map(self._count_resident, compiler.INTEGRITY_KERNELS))

    @contextlib.contextmanager
    def scratch(self, size_bytes: int) -> Iterator[int]:
        """Memory for one call. Small pieces are kept, since freeing one waits for the whole GPU.

        After an exception a kernel may still be using it, and that wait is needed.
        """
        is_kept, address = size_bytes <= _KEPT_BYTES, 0
        with contextlib.suppress(IndexError):
            address = self._spare.pop() if is_kept else 0
        with self.current:
            address = address or int(checked(driver.cuMemAlloc(max(size_bytes, _KEPT_BYTES))))
            try:
                yield address
            except BaseException:
                driver.cuCtxSynchronize()
                driver.cuMemFree(address)
                raise
            if is_kept:
                self._spare.append(address)
            else:
                checked(driver.cuMemFree(address))

    def send(self, copies: Iterable[Copy], stream: int) -> None:
        """Queue copies to the GPU."""
        with self.current:
            for on_gpu, on_host, size_bytes in copies:
                checked(driver.cuMemcpyHtoDAsync(on_gpu, on_host, size_bytes, stream))

    def receive(self, copies: Iterable[Copy], stream: int) -> None:
        """Wait for a stream, and copy to the host."""
        self.wait_for(stream)
        with self.current:
            for on_gpu, on_host, size_bytes in copies:
                checked(driver.cuMemcpyDtoHAsync(on_host, on_gpu, size_bytes, stream))
            checked(driver.cuStreamSynchronize(stream))


_numbered = functools.cache(UnmountedGpu)


def gpu_with(addresses: Sequence[int]) -> UnmountedGpu:
    """The GPU that has all this memory, or the current one if there is none."""
    if len(cuda.gpus) == 1:
        return _numbered(0)
    numbers = sorted({int(checked(driver.cuPointerGetAttribute(DEVICE_OF_POINTER, address))) for address in addresses})
    if len(numbers) > 1:
        raise ValueError(f"the arrays of one call must be on one GPU, and these are on GPUs {numbers}")
    return _numbered(numbers[0] if numbers else int(cuda.get_current_device().id))
