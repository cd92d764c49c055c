"""Arrays and records as a kernel sees them: NumPy's memory, with Numba's element types and few of NumPy's methods."""

from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
from numba.core.errors import TypingError
from numpy.typing import NDArray

from gpufs.sim.errors import SimulationError
from gpufs.sim.memory import Region, Space, region_of
from gpufs.sim.scalars import Int64, NumberType, UInt64, converter, dtype_of, reader, scalar
from gpufs.sim.warps import current_lane


class Array:
    __slots__ = ("_convert", "_read", "data", "region")

    def __init__(self, data: NDArray[Any], region: Region) -> None:
        self.data = data
        self.region = region  # Of the whole array, of which this may be a slice.
        self._read = reader(data.dtype)
        self._convert = converter(data.dtype)

    def __getitem__(self, index: Any) -> Any:
        current_lane().warp.advanced = True
        item = self.data[index]
        if type(item) is np.ndarray:
            return Array(item, self.region)
        return Record(item, self.region) if type(item) is np.void else self._read(item)

    def __setitem__(self, index: Any, value: Any) -> None:
        current_lane().warp.advanced = True
        self.require_writable()
        self.data[index] = _stored(value, self._convert)

    def __len__(self) -> int:
        return len(self.data)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self.data)))

    def __getattr__(self, name: str) -> Any:
        if name in (self.data.dtype.names or ()):
            return self[name]
        raise SimulationError(f"the simulator does not offer the array attribute {name}")

    def require_writable(self) -> None:
        if not self.region.writable:
            raise TypingError("cannot store to a read-only array")

    def address(self) -> int:
        """Return the first element's address, as the primitives take it. A local array has lane 0's in every lane."""
        lane, region = current_lane(), self.region
        if region.space is Space.CONSTANT:
            lane.warp.grid.constants[region.start] = region
        return self.data.ctypes.data - lane.index * region.lane_stride

    ctypes = property(lambda self: SimpleNamespace(data=UInt64(self.address())))
    shape = property(lambda self: tuple(map(Int64, self.data.shape)))
    strides = property(lambda self: tuple(map(Int64, self.data.strides)))
    size = property(lambda self: Int64(self.data.size))
    ndim = property(lambda self: Int64(self.data.ndim))
    itemsize = property(lambda self: Int64(self.data.itemsize))
    nbytes = property(lambda self: Int64(self.data.nbytes))
    dtype = property(lambda self: NumberType(self.data.dtype))
    T = property(lambda self: Array(self.data.T, self.region))

    def view(self, dtype: Any) -> "Array":
        return Array(self.data.view(dtype_of(dtype)), self.region)

    def reshape(self, *shape: Any) -> "Array":
        if not self.data.flags.c_contiguous:
            raise TypingError("only a contiguous array can be reshaped")
        return Array(self.data.reshape(*shape), self.region)


class Record:
    """An element of a structured array. Its fields are both attributes and items."""

    __slots__ = ("_data", "_region")
    _data: np.void
    _region: Region

    def __init__(self, data: np.void, region: Region) -> None:
        object.__setattr__(self, "_data", data)
        object.__setattr__(self, "_region", region)

    def __getitem__(self, name: str) -> Any:
        item = self._data[name]
        if isinstance(item, np.ndarray):
            return Array(item, self._region)
        return Record(item, self._region) if isinstance(item, np.void) else scalar(item)

    def __setitem__(self, name: str, value: Any) -> None:
        if not self._region.writable:
            raise TypingError("cannot store to a read-only record")
        self._data[name] = _stored(value, converter(self._data.dtype[name].base))

    __getattr__ = __getitem__
    __setattr__ = __setitem__


def _stored(value: Any, convert: Any) -> Any:
    if type(value) is Array:
        return value.data
    if type(value) is Record:
        return value._data
    return [convert(item) for item in value] if isinstance(value, tuple) else convert(value)


def constant(data: NDArray[Any]) -> Array:
    """Make a read-only copy of an array, as Numba does of one that a kernel finds among its globals."""
    frozen = np.array(data)
    frozen.flags.writeable = False
    return Array(frozen, region_of(frozen, Space.CONSTANT))
