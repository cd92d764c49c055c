"""What gpufs must know of PyTorch, which it never imports: a program that has a tensor has done that."""

import functools
import sys
from typing import Any

import numpy as np

from gpufs.cuda.dlpack import scalar_type


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


@functools.cache
def element_type(dtype: Any) -> np.dtype:
    """NumPy's dtype for PyTorch's. One that it lacks, such as packed FP4, is opaque bytes."""
    name = str(dtype).removeprefix("torch.")
    if name.startswith("q"):
        raise TypeError(f"the memory of a {dtype} tensor lacks its scale; pass its int_repr() or dequantize()")
    return np.dtype(scalar_type(name) or f"V{dtype.itemsize}")


def memory_of(tensor: Any) -> tuple[int, int]:
    """A tensor's address, and the size of its memory from there on. Raise TypeError unless that memory is plain.

    Many kinds of tensor have a `data_ptr` that is only an offset from 0, and only their storage shows it.
    """
    try:
        storage = tensor.untyped_storage()
        is_plain = (tensor.is_cuda or tensor.is_cpu) and not tensor.is_nested
        start = storage.data_ptr()
    except (RuntimeError, ValueError):
        is_plain = False
    if not is_plain:
        raise TypeError(
            f"a tensor must be dense, with memory of its own on the CPU or a GPU, and this {type(tensor).__name__} on "
            f"{tensor.device} is not; meta, sparse and nested tensors have none, nor do wrappers such as vmap's"
        )
    address = tensor.data_ptr()
    return address, start + storage.nbytes() - address if start else 0


def plain_on(gpu: int, value: Any) -> tuple[int, int, tuple[int, ...], np.dtype] | None:
    """The address, bytes, shape and dtype of an ordinary, contiguous tensor on this GPU that is not empty; or None."""
    torch = sys.modules.get("torch")
    if not (torch and type(value) is torch.Tensor and value.is_cuda and value.get_device() == gpu):
        return None
    address, held_bytes = memory_of(value)
    size_bytes = value.nbytes
    if not (0 < size_bytes <= held_bytes and value.is_contiguous()) or value.is_conj() or value.is_neg():
        return None
    return address, size_bytes, value.shape, element_type(value.dtype)


def note_written(value: Any) -> None:
    """If this is a tensor, have autograd refuse to use what it saved of it, as after any change in place."""
    if is_tensor(value):
        sys.modules["torch"].autograd.graph.increment_version(value)


def current_stream(gpu: int) -> int:
    """The handle of PyTorch's current stream, by the call that Triton uses: a `Stream` takes microseconds to make."""
    return int(sys.modules["torch"]._C._cuda_getCurrentRawStream(gpu))
