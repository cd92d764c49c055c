"""What a checkpoint holds of the objects that it is given: their arrays, their other state, and an outline of both."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed

from gpufs.api.array import Array
from gpufs.torch.modules import TableModule
from gpufs.torch.together import size_of


class Table(NamedTuple):
    """A writable array of a module or an optimizer, and the group whose ranks share it."""

    array: Array
    group: Any


class Contents:
    def __init__(self, objects: Sequence[Any]) -> None:
        if not objects:
            raise TypeError("name what to save or restore after the folder, such as a model and its optimizers")
        self._objects = objects
        self.outline: dict[str, str] = {}
        self.tables: dict[str, Table] = {}
        self.group: Any = None  # The ranks that make the call together.
        for number, each in enumerate(objects, 1):
            self.outline |= _outline(f"object {number}", each)
            for prefix, part in each.named_modules() if isinstance(each, torch.nn.Module) else [("", each)]:
                if hasattr(part, "_stored"):
                    self._add_arrays(f"object {number}, array {prefix}{'.' * bool(prefix)}", part)

    def _add_arrays(self, prefix: str, owner: Any) -> None:
        group = owner._group if size_of(owner._group) > 1 else None
        if group is not None:
            self._add_group(group)
        for name, array in owner._stored().items():
            array._lifetime.check()
            key, description = prefix + name, f"{array.dtype} {array.shape}"
            twins = [other for other, table in self.tables.items() if _place(table.array) == _place(array)]
            if twins:
                description = f"the same as {twins[0]}"
            elif array._file._writable:
                self.tables[key] = Table(array, group)
            else:
                description += ', open for reading and not with mode="r+"'
            self.outline[key] = description

    def _add_group(self, group: Any) -> None:
        ranks = torch.distributed.get_process_group_ranks
        if self.group is None:
            self.group = group
        elif ranks(group) != ranks(self.group):
            raise ValueError("these tables are shared by different process groups; give each group a folder of its own")

    def states(self) -> list[Any]:
        """Copy the state of each object, but for its arrays, to host memory."""
        states = [_on_host(_state_of(each)) for each in self._objects]
        for each, state in zip(self._objects, states, strict=True):
            for key in _places_of_tables(each):
                del state[key]
        return states

    def load(self, states: list[Any]) -> None:
        for each, state in zip(self._objects, states, strict=True):
            if isinstance(each, torch.nn.Module):
                state.update(_places_of_tables(each))
            else:
                state = _placed_like(state, _state_of(each))
            if isinstance(each, torch.Generator):
                each.set_state(state)
            elif isinstance(each, dict):
                each.clear()
                each.update(state)
            else:
                each.load_state_dict(state)


def _places_of_tables(each: Any) -> dict[str, Any]:
    """The entries of a module's state that say where its writable tables are. Saved rows may go to any other file."""
    if not isinstance(each, torch.nn.Module):
        return {}
    parts = [part for part in each.modules() if isinstance(part, TableModule)]
    places = [part.get_extra_state() for part in parts if part._stored()["table"]._file._writable]
    entries = ((key, value) for key, value in each.state_dict().items() if isinstance(value, dict))
    return {key: value for key, value in entries if any(value.keys() == own.keys() and value == own for own in places)}


def _place(array: Array) -> tuple[int, int, int, int]:
    return id(array._parts), array._header.inode, array._layout.offset, array.nbytes


def _state_of(each: Any) -> Any:
    if isinstance(each, torch.Generator):
        return each.get_state()
    return dict(each) if isinstance(each, dict) else each.state_dict()


def _on_host(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True)
    if type(value) in (list, tuple):
        return type(value)(map(_on_host, value))
    if isinstance(value, dict):
        value = copy.copy(value)  # A module's state has attributes, and a scheduler's may be a Counter.
        for key in value:
            value[key] = _on_host(value[key])
    return value


def _placed_like(saved: Any, present: Any) -> Any:
    """Move each saved tensor to the device of the one that it replaces, as a learning rate on the GPU needs."""
    if isinstance(saved, torch.Tensor) and isinstance(present, torch.Tensor):
        return saved.to(present.device)
    if type(saved) in (list, tuple) and type(present) is type(saved) and len(saved) == len(present):
        return type(saved)(map(_placed_like, saved, present))
    if isinstance(saved, dict) and isinstance(present, dict):
        for key in saved.keys() & present.keys():
            saved[key] = _placed_like(saved[key], present[key])
    return saved


def _outline(name: str, each: Any) -> Iterator[tuple[str, str]]:
    is_plain = isinstance(each, torch.Generator | dict)
    if not (is_plain or (hasattr(each, "state_dict") and hasattr(each, "load_state_dict"))):
        kinds = "a dict, a torch.Generator, or anything with state_dict and load_state_dict"
        raise TypeError(f"{name} is a {type(each).__name__}, and a checkpoint takes {kinds}")
    if isinstance(each, torch.nn.Module):
        yield name, "a module"
        for key, value in each.state_dict().items():
            yield f"{name}, {key}", _describe(value)
        return
    yield name, type(each).__name__
    if isinstance(each, torch.optim.Optimizer):
        for number, group in enumerate(each.param_groups):
            for index, parameter in enumerate(group["params"]):
                yield f"{name}, parameter {index} of group {number}", _describe(parameter)


def _describe(value: Any) -> str:
    if torch.nn.parameter.is_lazy(value):
        raise ValueError("the model has a lazy module with no shape yet; call it once first")
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')} {tuple(value.shape)}"
    return "extra state"
