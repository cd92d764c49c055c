"""From what a user indexes an array by to the ids that a kernel takes."""

from types import ModuleType
from typing import Any

import numpy as np

from gpufs.cuda import tensors
from gpufs.cuda.buffers import Buffer, Shape, describe, on_host
from gpufs.host.workspace import Workspace, bytes_of
from rpc_server.wire.numbers import is_integer

ID_DTYPES = np.dtype(np.int32), np.dtype(np.int64)

_FEW_IDS = 8192  # CUDA takes up to 64 KiB of pageable memory with no wait for the stream.


def split_key(key: Any, ndim: int) -> tuple[Any, slice | None]:
    """Return the ids and any columns that `a[key]` picks, in an array of so many axes. A 0-d array is its row 0."""
    if ndim and not isinstance(key, tuple):
        return key, None
    indices = list(key) if isinstance(key, tuple) else [key]
    ellipses = [place for place, index in enumerate(indices) if index is Ellipsis]
    if len(ellipses) > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    if len(indices) - len(ellipses) > ndim:
        advice = "" if ndim else "; take its value with a[...]"
        raise IndexError(f"too many indices for an array that is {ndim}-dimensional{advice}")
    for place in ellipses:
        indices[place : place + 1] = [slice(None)] * (ndim + 1 - len(indices))
    ids, columns, *others = indices + [slice(None)] * 2
    if not (isinstance(columns, slice) and all(map(_takes_all, others))):
        advice = "index the result, as in a[ids, 0:1][:, 0]"
        raise IndexError(f"a gpufs.Array is indexed by rows alone, or by rows and a slice of its second axis; {advice}")
    return ids if ndim else 0, None if _takes_all(columns) else columns


def _takes_all(index: Any) -> bool:
    return isinstance(index, slice) and index.start is index.stop is index.step is None


def range_of(ids: Any, total: int) -> range | None:
    """Return the rows that a slice or an ellipsis picks of so many, or None for any other ids."""
    if isinstance(ids, slice):
        return picked_by(ids, total)
    return range(total) if ids is Ellipsis else None


def picked_by(key: slice, length: int) -> range:
    """Return the indices that a slice picks of an axis of this length."""
    if not all(bound is None or is_integer(bound) for bound in (key.start, key.stop, key.step)):
        raise TypeError(f"a slice's bounds are integers or None, unlike those of {key}")
    return range(length)[key]


def describe_ids(ids: Any, total: int, stream: Any) -> Buffer:
    """Find the memory of integers or of a mask, for an array of so many rows. Raise IndexError for anything else."""
    if (numbers := range_of(ids, total)) is not None:
        ids = np.arange(numbers.start, numbers.stop, numbers.step)
    given = describe(ids, stream)
    if given.dtype.kind == "b" and given.shape != (total,):
        raise IndexError(f"a mask needs a value for each of the {total} rows, and has the shape {given.shape}")
    if given.dtype.kind not in "biu" and given.size:
        raise IndexError(f"row ids are integers of up to 64 bits, a slice or a mask, not of the type {given.dtype}")
    if given.on_gpu or given.dtype.isnative:
        return given
    return describe(on_host(given).astype(given.dtype.newbyteorder()))


def few_on_host(ids: Any) -> tuple[np.ndarray, int, Shape, np.dtype] | None:
    """Describe a few plain ids on the host as `tensors.plain_on` would, with a flat copy of them for an address."""
    if type(ids) is list and len(ids) <= _FEW_IDS:
        ids = np.asarray(ids)
    elif tensors.is_tensor(ids) and ids.is_cpu and (given := describe(ids)).dtype in ID_DTYPES:
        ids = given.owner.numpy()
    if type(ids) is np.ndarray and 0 < ids.size <= _FEW_IDS and ids.dtype in ID_DTYPES:
        return ids.flatten(), ids.nbytes, ids.shape, ids.dtype
    return None


def plain_ids(space: Workspace, ids: Buffer) -> Buffer:
    """Return the ids as a kernel takes them."""
    if space.holds(ids) and ids.dtype in ID_DTYPES:
        return ids
    with space.arrays("the ids are not a contiguous int32 or int64 array on the GPU") as xp:
        return describe(as_int64(xp, ids))


def plain_places(space: Workspace, name: str, places: Buffer, ids: Buffer) -> Buffer:
    """Return `out_ids` or `row_ids` as a kernel takes them. `ids` are integers."""
    if not space.reaches(places):  # Pinned memory would be read after the call, when the caller may have changed it.
        places = describe(on_host(places).copy())
    places = plain_ids(space, places)
    if places.shape != ids.shape:
        raise ValueError(f"{name} must have the shape of the ids, {ids.shape}, and has {places.shape}")
    return places


def named_rows(xp: ModuleType, ids: Buffer, places: Buffer | None, skip: int | None, total: int) -> Any:
    """Return an index of the rows of `out` that a gather fills. With `places`, it has `total` rows."""
    moves = as_int64(xp, ids) != skip if skip is not None else xp.ones(ids.shape, bool)
    if places is None:
        return moves
    numbers = as_int64(xp, places)
    if skip is not None and skip < 0:
        moves = moves & (numbers != skip)
    return numbers[moves & (-total <= numbers) & (numbers < total)]


def as_int64(xp: ModuleType, ids: Buffer) -> Any:
    """Return the ids, or those that a mask picks, as a contiguous array of `xp`."""
    if ids.size == 0:
        return xp.empty(ids.shape, np.int64)
    values = xp.ascontiguousarray(bytes_of(xp, ids)).reshape(-1).view(ids.dtype)
    if ids.dtype.kind == "b":
        return xp.flatnonzero(values).astype(np.int64, copy=False)
    if ids.dtype == np.uint64:  # What is too large must not wrap round to a row.
        values = xp.minimum(values, np.uint64(np.iinfo(np.int64).max))
    return values.astype(np.int64, copy=False).reshape(ids.shape)


def lay_out_slices(xp: ModuleType, starts: Buffer, stops: Buffer, total: int) -> tuple[Any, Any, int]:
    """Check slices of an array of so many rows. Return their first rows, their bounds in the result, and its rows."""
    if len(starts.shape) != 1 or stops.shape != starts.shape:
        raise ValueError(f"starts and stops must be 1-D and of one length, not of {starts.shape} and {stops.shape}")
    given = xp.stack([as_int64(xp, starts), as_int64(xp, stops)])
    firsts, ends = xp.where(given < 0, given + total, given)
    is_bad = (firsts < 0) | (ends < firsts) | (ends > total)
    bounds = xp.zeros(len(firsts) + 1, np.int64)
    bounds[1:] = xp.where(is_bad, 0, ends - firsts).cumsum()
    bad_count, least, rows = xp.stack([is_bad.sum(dtype=np.int64), bounds.min(), bounds[-1]]).tolist()  # One wait.
    if bad_count:
        index = int(is_bad.argmax())
        start, stop = given[:, index].tolist()
        raise IndexError(f"slices: {start}:{stop}, at index {index}, is no range within the array's {total} rows")
    if least < 0:
        raise ValueError("slices: these ranges have more rows together than any array can hold")
    return firsts, bounds, rows
