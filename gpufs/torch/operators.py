"""The operators that PyTorch knows tables by, so that autograd and `torch.compile` can handle them.

An operator names an array by its handle. It is also told its result's shape and dtype, since a compiled graph is cached
on disk, and another process may give that handle to another array.

An operator's dispatch costs more than its work, so a lookup that nothing is tracing calls the same functions directly.
"""

import ctypes
import functools
import itertools
import weakref
from typing import Any

import torch
from torch import Tensor

from gpufs.api.array import Array
from gpufs.torch.errors import NEGATIVE_ID, raise_error
from gpufs.torch.launching import device_of
from gpufs.torch.reading import Bags, dtype_of, gather
from gpufs.torch.tables import BY_HANDLE, Table, bag_of_each_id

_library = torch.library.Library("gpufs", "DEF")
_arrays: "weakref.WeakValueDictionary[int, Array]" = weakref.WeakValueDictionary()  # By handle.
_serials = itertools.count()
_RUNS_PYTHON = (torch.Tag.cudagraph_unsafe,)  # The compiler's own CUDA graphs would skip it on a replay.


def _define(schema: str, run: Any, fake: Any, tags: tuple[Any, ...] = ()) -> Any:
    name = _library.define(schema, tags=tags)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"gpufs::{name}", fake, lib=_library)
    return getattr(torch.ops.gpufs, name).default


def _is_traced() -> bool:
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0


def _define_lookup(schema: str, run: Any, fake: Any, save: Any, backward: Any) -> Any:
    """Define an operator with its gradient, and return what calls it. `backward` is first given an `add_gradient`."""
    operator = _define(schema, run, fake, _RUNS_PYTHON)
    traced_backward = functools.partial(backward, _add_gradient)
    torch.library.register_autograd(operator, traced_backward, setup_context=save, lib=_library)

    class Lookup(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: Any) -> Any:
            save(ctx, inputs, output := run(*inputs))
            return output

        @staticmethod
        def backward(ctx: Any, *values: Tensor) -> Any:
            return backward(_add_gradient if _is_traced() else _run_add_gradient, ctx, *values)

    def call(*inputs: Any) -> Any:
        return operator(*inputs) if _is_traced() else Lookup.apply(*inputs)

    return call


def checked_ids(ids: Tensor, device: torch.device) -> Tensor:
    """A copy of some ids as the operators take them: int64, on the table's device, and with none that would wrap."""
    check_integers("ids", ids)
    return torch.threshold(ids.to(device, torch.int64), -1, NEGATIVE_ID)


def check_integers(name: str, value: Tensor) -> None:
    if not isinstance(value, Tensor) or value.dtype not in (torch.int32, torch.int64):
        kind = value.dtype if isinstance(value, Tensor) else type(value).__name__
        raise TypeError(f"{name} must be a tensor of int32 or int64, not {kind}")


def check_array(array: Array) -> None:
    if not isinstance(array, Array):
        raise TypeError(f"a table is a gpufs.Array, which fs.array(path) returns, not {type(array).__name__}")


# gather_rows


def gather_rows(a: Array, ids: Tensor) -> Tensor:
    """Return the rows with these ids, as a tensor of the array's dtype and of the shape `ids.shape + a.shape[1:]`.

    It only queues its work, on the current stream, and works under `torch.compile` and in CUDA graphs. An id that is
    negative or too large gives zeros, and a later call or `Mount.synchronize` raises IndexError.
    """
    check_array(a)
    handle, row_shape, dtype, device = _enrol(id(a))
    return _gather_rows(handle, checked_ids(ids, device), row_shape, dtype)


@torch.compiler.assume_constant_result
def _enrol(identity: int) -> tuple[int, tuple[int, ...], torch.dtype, torch.device]:
    """Describe the live array with this `id`. The compiler runs this as it traces, and guards on the identity."""
    array = ctypes.cast(identity, ctypes.py_object).value
    _arrays[array._handle] = array
    return array._handle, array.shape[1:], dtype_of(array), device_of(array)


def _run_gather_rows(handle: int, ids: Tensor, row_shape: list[int], dtype: torch.dtype) -> Tensor:
    if (array := _arrays.get(handle)) is None:
        raise ValueError("the array that this graph was made for no longer exists")
    raise_error(array)
    return gather(array, ids, dtype)


_gather_rows = _define(
    "gather_rows(int handle, Tensor ids, int[] row_shape, ScalarType dtype) -> Tensor",
    _run_gather_rows,
    lambda handle, ids, row_shape, dtype: ids.new_empty((*ids.shape, *row_shape), dtype=dtype),
)


# The lookups of modules. Each takes the table's anchor if the table is to get a gradient.


def _table(handle: int, anchor: Tensor | None) -> Table:
    if (table := BY_HANDLE.get(handle)) is None:
        raise ValueError("the module that this graph was made for no longer exists")
    if anchor is not None and anchor.data_ptr() != table.gradients.anchor.data_ptr():
        raise RuntimeError("a table's parameter was replaced; keep its module out of FSDP and DataParallel")
    return table


def _run_add_gradient(values: Tensor, handle: int, *arguments: Any) -> Tensor:
    """Give a table a lookup's gradient, and return the anchor's. The serial keeps the compiler from merging calls."""
    if table := BY_HANDLE.get(handle):
        table.add_gradient(values, Bags(*arguments[:-1]))
    return values.new_zeros(1, dtype=torch.float32)


_add_gradient = _define(
    "add_gradient(Tensor values, int handle, Tensor ids, Tensor? bounds, Tensor? weights, int padding, int serial) "
    "-> Tensor",
    _run_add_gradient,
    lambda values, *rest: values.new_empty(1, dtype=torch.float32),
    _RUNS_PYTHON,
)


def _run_embed(anchor: Tensor | None, handle: int, ids: Tensor, padding: int, width: int, dtype: torch.dtype) -> Tensor:
    return _table(handle, anchor).read(ids, anchor is not None).to(dtype)


def _save_embed(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, ctx.handle, ids, ctx.padding, _, _ = inputs
    ctx.save_for_backward(ids)


def _embed_backward(add_gradient: Any, ctx: Any, values: Tensor) -> tuple[Tensor | None, ...]:
    (ids,) = ctx.saved_tensors
    return add_gradient(values.detach(), ctx.handle, ids, None, None, ctx.padding, next(_serials)), *[None] * 5


embed = _define_lookup(
    "embed(Tensor? anchor, int handle, Tensor ids, int padding, int width, ScalarType dtype) -> Tensor",
    _run_embed,
    lambda anchor, handle, ids, padding, width, dtype: ids.new_empty((*ids.shape, width), dtype=dtype),
    _save_embed,
    _embed_backward,
)


def _run_pool(anchor: Tensor | None, handle: int, *arguments: Any) -> tuple[Tensor, Tensor]:
    *bags, _, keeps_rows = arguments
    return _table(handle, anchor).pool(Bags(*bags), anchor is not None, keeps_rows)


def _fake_pool(anchor: Tensor | None, handle: int, ids: Tensor, bounds: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *_, width, keeps_rows = rest
    sums = ids.new_empty((bounds.shape[0] - 1, width), dtype=torch.float32)
    return sums, sums.new_empty((ids.shape[0], width) if keeps_rows else 0)


def _save_pool(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    anchor, ctx.handle, ids, bounds, weights, ctx.padding, _, ctx.keeps_rows = inputs
    ctx.trains = anchor is not None
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(ids, bounds, weights, output[1])


_weights_gradient = _define(  # An operator, since PyTorch 2.11 compiles its search to one that finds the wrong bags.
    "weights_gradient(Tensor values, Tensor bounds, Tensor rows) -> Tensor",
    lambda values, bounds, rows: (values[bag_of_each_id(bounds, len(rows))] * rows).sum(1),
    lambda values, bounds, rows: rows.new_empty(rows.shape[0]),
)


def _pool_backward(add_gradient: Any, ctx: Any, values: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    ids, bounds, weights, rows = ctx.saved_tensors
    of_anchor = of_weights = None
    if ctx.trains:
        scales = None if weights is None else weights.detach()
        of_anchor = add_gradient(values.detach(), ctx.handle, ids, bounds, scales, ctx.padding, next(_serials))
    if ctx.keeps_rows:
        of_weights = _weights_gradient(values.detach(), bounds, rows)
    return of_anchor, None, None, None, of_weights, None, None, None


pool = _define_lookup(
    "pool(Tensor? anchor, int handle, Tensor ids, Tensor bounds, Tensor? weights, int padding, int width, "
    "bool keeps_rows) -> (Tensor, Tensor)",
    _run_pool,
    _fake_pool,
    _save_pool,
    _pool_backward,
)
