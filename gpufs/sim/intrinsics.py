"""The stand-ins for `numba.cuda` in a simulated kernel. `INTRINSICS` has them by name."""

import functools
import math
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numba.core.errors import TypingError

from gpufs.device.warp.primitives import LANES
from gpufs.sim.arrays import Array
from gpufs.sim.errors import SimulationError, Unsupported
from gpufs.sim.memory import Space, new_bytes, region_of
from gpufs.sim.primitives import POISON_WORD, arrival, fence, lanes_voting
from gpufs.sim.scalars import Int32, Integer, UInt32, UInt64, converter, dtype_of, reader, scalar
from gpufs.sim.warps import ALL_LANES, Block, Collective, Index, Lane, barrier, current_lane, meet, sleep, yield_point

_STATIC_SHARED_LIMIT_BYTES = 48 << 10
_LOCAL_ALIGNMENT_BYTES = 16


class _Namespace:
    def __init__(self, name: str, **members: Any) -> None:
        self._name = name
        vars(self).update(members)

    def __getattr__(self, member: str) -> Any:
        return Unsupported(f"cuda.{self._name}.{member}")


# Indices


class _Dim3:
    def __init__(self, of: Callable[[Lane], Index]) -> None:
        self._of = of

    x = property(lambda self: self._of(current_lane())[0])
    y = property(lambda self: self._of(current_lane())[1])
    z = property(lambda self: self._of(current_lane())[2])


def _by_axis(dimensions: int, value: Callable[[int], int]) -> Any:
    if dimensions not in (1, 2, 3):
        raise TypingError(f"a grid has 1, 2 or 3 dimensions, not {dimensions}")
    return value(0) if dimensions == 1 else tuple(map(value, range(dimensions)))


def _grid(dimensions: int) -> Any:
    lane = current_lane()
    block, shape = lane.warp.block.index, lane.warp.grid.block_shape
    return _by_axis(dimensions, lambda axis: block[axis] * shape[axis] + lane.thread[axis])


def _gridsize(dimensions: int) -> Any:
    grid = current_lane().warp.grid
    return _by_axis(dimensions, lambda axis: grid.shape[axis] * grid.block_shape[axis])


# Memory. As on a GPU, each place in the source that declares an array has one, however often it is reached.


def _call_site() -> tuple[object, int]:
    """Identify the instruction of the kernel that called this function's caller."""
    frame = sys._getframe(2)
    return id(frame.f_code), frame.f_lasti


def _size_bytes(shape: Any, dtype: Any) -> int:
    return int(math.prod(shape) if isinstance(shape, tuple) else shape) * dtype_of(dtype).itemsize


def _static_shared_bytes(block: Block) -> int:
    dynamic_bytes = block.grid.dynamic_shared_bytes if "dynamic" in block.shared_arrays else 0
    return sum(region.end - region.start for region in block.shared_regions) - dynamic_bytes


def _shared_array(shape: Any, dtype: Any, alignment: int | None = None) -> Array:
    block, site = current_lane().warp.block, _call_site()
    if site not in block.shared_arrays:
        size_bytes = _size_bytes(shape, dtype)
        if (total_bytes := _static_shared_bytes(block) + size_bytes) > _STATIC_SHARED_LIMIT_BYTES:
            raise SimulationError(f"a kernel's static shared arrays have at most 48 KiB, not {total_bytes} bytes")
        key = site if size_bytes else "dynamic"  # All dynamic arrays are one memory.
        if key not in block.shared_arrays:
            memory = new_bytes(size_bytes or block.grid.dynamic_shared_bytes)
            block.shared_regions.append(region_of(memory, Space.SHARED))
            block.shared_arrays[key] = Array(memory, block.shared_regions[-1])
        whole = block.shared_arrays[key]
        shape = shape if size_bytes else len(whole) // dtype_of(dtype).itemsize
        block.shared_arrays[site] = Array(np.ndarray(shape, dtype_of(dtype), whole.data), whole.region)
    return block.shared_arrays[site]


def _local_array(shape: Any, dtype: Any, alignment: int | None = None) -> Array:
    lane, site = current_lane(), _call_site()
    warp = lane.warp
    if site not in warp.local_arrays:
        size_bytes = _size_bytes(shape, dtype)
        stride = size_bytes + -size_bytes % _LOCAL_ALIGNMENT_BYTES
        memory = new_bytes(LANES * stride)
        warp.local_regions.append(region_of(memory[:size_bytes], Space.LOCAL, stride))
        warp.local_arrays[site] = memory, warp.local_regions[-1]
    memory, region = warp.local_arrays[site]
    return Array(np.ndarray(shape, dtype_of(dtype), memory, lane.index * region.lane_stride), region)


def _constant_array(array: Any) -> Array:
    if not isinstance(array, Array) or array.region.space is not Space.CONSTANT:
        raise TypingError("cuda.const.array_like takes a global NumPy array")
    return array


# Atomics


def _update(array: Array, index: Any, operation: Callable[..., Any], *operands: Any) -> Any:
    """Apply an atomic operation to an array's element, and return the old value."""
    array.require_writable()
    data = array.data
    if array.region.space is Space.LOCAL or data.itemsize < 4 or data.dtype.kind not in "iuf":
        raise TypingError(f"there are no atomics on {data.dtype} in {array.region.space.value}")
    warp, convert = yield_point(), converter(data.dtype)
    old = reader(data.dtype)(data[index])
    new = convert(operation(old, *map(convert, operands)))
    if new == old:
        warp.polled = True
    else:
        warp.advanced = True
    if new != old or data.dtype.kind == "f":  # A poll stores nothing, so it cannot undo a host thread's store.
        data[index] = new
    return old


def _atomic(operation: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda ary, idx, val: _update(ary, idx, operation, val)


def _swap_if_equal(old: Any, expected: Any, value: Any) -> Any:
    return value if old == expected else old


_ATOMICS = _Namespace(
    "atomic",
    add=_atomic(operator.add),
    sub=_atomic(operator.sub),
    and_=_atomic(operator.and_),
    or_=_atomic(operator.or_),
    xor=_atomic(operator.xor),
    exch=_atomic(lambda old, value: value),
    inc=_atomic(lambda old, limit: 0 if old >= limit else old + 1),
    dec=_atomic(lambda old, limit: limit if old == 0 or old > limit else old - 1),
    max=_atomic(max),
    min=_atomic(min),
    nanmax=_atomic(lambda old, value: value if old != old else max(old, value)),
    nanmin=_atomic(lambda old, value: value if old != old else min(old, value)),
    cas=lambda ary, idx, old, val: _update(ary, idx, _swap_if_equal, old, val),
    compare_and_swap=lambda ary, old, val: _update(ary, 0, _swap_if_equal, old, val),
)


# Collectives. A warp's lanes meet if they give the same operation and mask, from whichever line.


@functools.cache
def _collective(name: str, mask: int) -> Collective:
    combine = lanes_voting if name in ("ballot_sync", "any_sync") else dict
    return Collective(f"{name}({mask:#x})", combine, mask)


def _meet(name: str, mask: int, value: Any) -> Any:
    mask = int(mask) & ALL_LANES
    if not (mask >> current_lane().index) & 1:
        raise SimulationError(f"a lane calls {name} with the mask {mask:#x}, which leaves it out")
    return meet(_collective(name, mask), value)


def _syncthreads() -> None:
    barrier(True)


def _syncwarp(mask: int = ALL_LANES) -> None:
    _meet("syncwarp", mask, None)


def _shuffle(name: str, source_lane: Callable[[int, int], int]) -> Callable[..., Any]:
    def shuffle(mask: int, value: Any, operand: int) -> Any:
        values = _meet(name, mask, value)
        source = source_lane(current_lane().index, int(operand) % LANES)
        if source in values:
            return values[source]
        if not 0 <= source < LANES:
            return value
        return value.cast(POISON_WORD) if isinstance(value, Integer) else type(value)(POISON_WORD)

    return shuffle


def _match_any(mask: int, value: Any) -> int:
    values = _meet("match_any_sync", mask, value)
    return Int32.cast(lanes_voting({lane: other is value or other == value for lane, other in values.items()}))


def _match_all(mask: int, value: Any) -> tuple[int, bool]:
    same = len(set(_meet("match_all_sync", mask, value).values())) == 1
    return Int32.cast(mask if same else 0), same


def _activemask() -> int:
    return UInt32(meet(arrival("activemask", _call_site()), True))


# Bits


def _unsigned_bits(value: Any) -> tuple[type[Integer], int]:
    value = scalar(value)
    if not isinstance(value, Integer):
        raise TypingError(f"a bit operation takes an integer, not {type(value).__name__}")
    return type(value), int(value) & value.mask


def _popc(value: Any) -> int:
    kind, bits = _unsigned_bits(value)
    return kind(bits.bit_count())


def _clz(value: Any) -> int:
    kind, bits = _unsigned_bits(value)
    return kind(kind.bits - bits.bit_length())


def _ffs(value: Any) -> int:
    _, bits = _unsigned_bits(value)
    return UInt32((bits & -bits).bit_length())


def _brev(value: Any) -> int:
    kind = UInt64 if _unsigned_bits(value)[0].bits == 64 else UInt32
    return kind(int(f"{kind.cast(value):0{kind.bits}b}"[::-1], 2))


def _fma(a: Any, b: Any, c: Any) -> Any:
    kind = np.float32 if all(type(value) in (np.float16, np.float32) for value in (a, b, c)) else np.float64
    return kind(np.longdouble(a) * np.longdouble(b) + np.longdouble(c))


# Per-lane values, which a kernel must read afresh from the module each time.
LANE_VALUES: dict[str, Callable[[], int]] = {
    "laneid": lambda: Int32(current_lane().index),
    "warpsize": lambda: Int32(LANES),
}

INTRINSICS: dict[str, Any] = {
    "threadIdx": _Dim3(lambda lane: lane.thread),
    "blockIdx": _Dim3(lambda lane: lane.warp.block.index),
    "blockDim": _Dim3(lambda lane: lane.warp.grid.block_shape),
    "gridDim": _Dim3(lambda lane: lane.warp.grid.shape),
    "grid": _grid,
    "gridsize": _gridsize,
    "shared": _Namespace("shared", array=_shared_array),
    "local": _Namespace("local", array=_local_array),
    "const": _Namespace("const", array_like=_constant_array),
    "atomic": _ATOMICS,
    "syncthreads": _syncthreads,
    "syncthreads_count": lambda predicate: Int32(sum(barrier(bool(predicate)))),
    "syncthreads_and": lambda predicate: Int32(all(barrier(bool(predicate)))),
    "syncthreads_or": lambda predicate: Int32(any(barrier(bool(predicate)))),
    "syncwarp": _syncwarp,
    "ballot_sync": lambda mask, predicate: Int32.cast(_meet("ballot_sync", mask, predicate)),
    "any_sync": lambda mask, predicate: _meet("any_sync", mask, predicate) != 0,
    "all_sync": lambda mask, predicate: all(_meet("all_sync", mask, predicate).values()),
    "eq_sync": lambda mask, predicate: len(set(_meet("eq_sync", mask, bool(predicate)).values())) == 1,
    "shfl_sync": _shuffle("shfl_sync", lambda lane, source: source),
    "shfl_up_sync": _shuffle("shfl_up_sync", operator.sub),
    "shfl_down_sync": _shuffle("shfl_down_sync", operator.add),
    "shfl_xor_sync": _shuffle("shfl_xor_sync", operator.xor),
    "match_any_sync": _match_any,
    "match_all_sync": _match_all,
    "activemask": _activemask,
    "lanemask_lt": lambda: UInt32((1 << current_lane().index) - 1),
    "popc": _popc,
    "clz": _clz,
    "ffs": _ffs,
    "brev": _brev,
    "selp": lambda predicate, a, b: a if predicate else b,
    "fma": _fma,
    "cbrt": np.cbrt,
    "threadfence": fence,
    "threadfence_block": fence,
    "threadfence_system": fence,
    "nanosleep": lambda duration_ns: sleep(int(duration_ns)),
}
