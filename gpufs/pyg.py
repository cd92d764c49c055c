"""PyTorch Geometric's feature store, over arrays in files.

A loader's worker processes have no mount. There a read gives only a note of its ids, which becomes the rows when the
batch is unpickled in the process that made the store.
"""

import os
import secrets
import weakref
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np
import torch
import torch_geometric.data
from torch_geometric.data import TensorAttr

from gpufs.api.array import Array
from gpufs.torch.errors import raise_error
from gpufs.torch.launching import device_of, stream_of
from gpufs.torch.reading import dtype_of, gather

__all__ = ["FeatureStore"]

_Key = tuple[Any, str]  # A node type, or None in a homogeneous graph, and an attribute's name.

_stores: "weakref.WeakValueDictionary[str, FeatureStore]" = weakref.WeakValueDictionary()


class FeatureStore(torch_geometric.data.FeatureStore):
    """A graph's node features, which stay in their files. Give a loader the pair `(feature store, graph store)`.

    A read waits, and gives a tensor on the array's GPU. An id out of range raises IndexError.

    Args:
        arrays: A `gpufs.Array` with a row for each node, by a name such as "x"; or in a heterogeneous graph by a pair
            such as ("paper", "x"). Small attributes, such as labels, may be tensors instead.
    """

    def __init__(self, arrays: Mapping[Any, Array | torch.Tensor]) -> None:
        super().__init__()
        self._arrays: dict[_Key, Any] = {}
        self._token, self._pid = secrets.token_hex(), os.getpid()
        if not isinstance(arrays, Mapping):
            raise TypeError(f'a feature store takes a dict, such as {{"x": array}}, not {type(arrays).__name__}')
        for key, array in arrays.items():
            self._add(_checked_key(key), array)
        _stores[self._token] = self

    def _add(self, key: _Key, array: Any) -> None:
        if isinstance(array, np.ndarray):
            array = torch.as_tensor(array)
        if isinstance(array, Array):
            dtype_of(array)
        elif not (isinstance(array, torch.Tensor) and array.dim()):
            raise TypeError(f"{_name(key)} must be a gpufs.Array or a tensor with rows, not {type(array).__name__}")
        for other, found in self._arrays.items():
            if (other[0] is None) != (key[0] is None):
                raise ValueError(
                    f"give a node type for every array or for none, unlike {_name(other)} and {_name(key)}"
                )
            if other != key and other[0] == key[0] and len(found) != len(array):
                sizes = f"{_name(other)} has {len(found)} and {_name(key)} {len(array)}"
                raise ValueError(f"the arrays of a node type have a row for each node, but {sizes}")
        self._arrays[key] = array

    def get_all_tensor_attrs(self) -> list[TensorAttr]:
        return [TensorAttr(*key) for key in self._arrays]

    def _get_tensor_size(self, attr: TensorAttr) -> tuple[int, ...] | None:
        if (array := self._arrays.get((attr.group_name, attr.attr_name))) is None:
            return None
        rows = array.shape[:1] if attr.index is None else _ids(attr.index, len(array)).shape
        return *rows, *array.shape[1:]

    def _get_tensor(self, attr: TensorAttr) -> Any:
        if (key := (attr.group_name, attr.attr_name)) not in self._arrays:
            raise KeyError(f"the store has no {_name(key)}; it has {', '.join(map(_name, self._arrays))}")
        array = self._arrays[key]
        ids = _ids(attr.index, len(array))
        if os.getpid() == self._pid or (isinstance(array, torch.Tensor) and array.is_cpu):
            return _read(array, ids)
        if torch.utils.data.get_worker_info() is None:
            raise RuntimeError("a copy of a feature store serves only a loader's workers; make a store in each process")
        return _Deferred(self._token, key, ids)

    def _put_tensor(self, tensor: Any, attr: TensorAttr) -> bool:
        """Write rows of an attribute, or with no index add one."""
        if (key := (attr.group_name, attr.attr_name)) not in self._arrays and attr.index is None:
            self._add(_checked_key(key), tensor)
            return True
        if key not in self._arrays:
            raise KeyError(f"the store has no {_name(key)}; add all of it, with index=None")
        array, rows = self._arrays[key], torch.as_tensor(tensor).detach()
        ids = _ids(attr.index, len(array))
        if isinstance(array, Array):
            array.scatter(ids.to(device_of(array)), rows)
        else:
            array[ids.to(array.device)] = rows.to(array.device)
        return True

    def update_tensor(self, tensor: Any, *args: Any, **kwargs: Any) -> bool:
        """As `put_tensor`. The base class would first remove the attribute, and so all its other rows."""
        return bool(self.put_tensor(tensor, *args, **kwargs))

    def _remove_tensor(self, attr: TensorAttr) -> bool:
        """Forget an attribute. Its file stays as it is."""
        return self._arrays.pop((attr.group_name, attr.attr_name), None) is not None

    def __getstate__(self) -> dict[str, Any]:
        """For a spawned worker, keep only the shapes of the arrays."""
        return self.__dict__ | {"_arrays": {key: _hollow(array) for key, array in self._arrays.items()}, "_pid": 0}


def _read(array: Any, ids: torch.Tensor) -> torch.Tensor:
    if not isinstance(array, Array):
        return array[ids.to(array.device)]
    rows = gather(array, ids.to(device_of(array)), dtype_of(array))
    array._lifetime.run(array._calls.wait_for, stream_of(array))  # Or a row that failed would be trained on as zeros.
    raise_error(array)
    return rows


class _Deferred:
    """The rows that a worker was asked for."""

    def __init__(self, token: str, key: _Key, ids: torch.Tensor) -> None:
        self._arguments = token, key, ids.numpy()

    def __reduce__(self) -> tuple[Any, ...]:
        return _read_deferred, self._arguments

    @classmethod
    def __torch_function__(cls, *arguments: Any, **options: Any) -> NoReturn:
        raise RuntimeError("a loader's worker cannot use a gpufs store's features; give it filter_per_worker=False")

    __getitem__ = __len__ = __add__ = __sub__ = __mul__ = __truediv__ = __torch_function__

    def __getattr__(self, name: str) -> NoReturn:
        if hasattr(torch.Tensor, name) and not name.startswith("_"):
            self.__torch_function__()
        raise AttributeError(name)


def _read_deferred(token: str, key: _Key, ids: np.ndarray) -> torch.Tensor:
    return _stores[token].get_tensor(*key, torch.from_numpy(ids))


def _hollow(array: Any) -> torch.Tensor:
    return array if isinstance(array, torch.Tensor) and array.is_cpu else torch.empty(array.shape, device="meta")


def _checked_key(key: Any) -> _Key:
    match key:
        case str(name) | (None, str(name)):
            return None, name
        case (str(node_type), str(name)):
            return node_type, name
    raise TypeError(f'a key is a name such as "x", or a node type and a name such as ("paper", "x"), not {key!r}')


def _name(key: _Key) -> str:
    return repr(key[1] if key[0] is None else key)


def _ids(index: Any, rows: int) -> torch.Tensor:
    """Turn any index of a feature store into checked ids."""
    if index is None or isinstance(index, slice):
        numbers = range(rows)[index or slice(None)]
        return numbers.start + numbers.step * torch.arange(len(numbers))
    ids = torch.as_tensor(index)
    if ids.dtype == torch.bool and ids.shape == (rows,):
        return ids.nonzero().view(-1)
    if ids.numel() and (ids.dtype == torch.bool or ids.is_floating_point()):
        raise IndexError(f"an index is node ids, a slice or a mask of {rows}, not {ids.dtype} of {tuple(ids.shape)}")
    ids = ids.long()
    if ids.numel() and not -rows <= ids.min() <= ids.max() < rows:
        raise IndexError(f"there are {rows} nodes, and the ids go from {int(ids.min())} to {int(ids.max())}")
    return ids
