"""What code that nvcc builds needs from Python: the headers, the files to link, and its kernels' arguments."""

from numba import cuda

from gpufs.api.array import Array
from gpufs.api.mount import Mount
from gpufs.cuda import exports, library
from gpufs.device.tables.rows import ANY_DTYPE


def get_include() -> str:
    """Return the folder of <gpufs.cuh>, for nvcc's `-I`. Compile with `-rdc=true`. It needs no GPU."""
    return str(exports.include_folder())


def get_libraries(arch: str | None = None) -> list[str]:
    """Return the object files to give both the device link and the host's. It needs nvcc, and may first compile them.

    Args:
        arch: Such as "sm_90" or "9.0", which needs no GPU. By default the current GPU's.
    """
    if arch is None and not cuda.is_available():
        raise ValueError('there is no GPU to take the architecture from; name one, as in get_libraries("sm_90")')
    capability = library.capability() if arch is None else library.parse_architecture(arch)
    return [str(path) for path in exports.object_files(capability)]


def to_cpp(value: Mount | Array) -> tuple[int, ...]:
    """Return a mount or an array as 64-bit words, of which `gpufs::from_python` makes a kernel's argument.

    Call it for each launch, with the mount's GPU current: it raises once `value` is closed, and the words cannot. A
    close waits for the kernels that are queued by then.
    """
    if not isinstance(value, Mount | Array):
        raise TypeError(f"to_cpp takes a mount or what fs.array returned, not {type(value).__name__}")
    code = value._dtype_code if isinstance(value, Array) else ANY_DTYPE
    return exports.stamp(), code, *map(int, value._cpp_words())
