"""The columns that Arrow and Parquet files can serve: numbers, in any depth of lists that each have one length."""

import collections
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rpc_server.formats.contents import Contents, Rows, library
from rpc_server.formats.layout import Shape, brief
from rpc_server.formats.libraries import Refusal, blaming


class Column(NamedTuple):
    what: str  # Its name in messages.
    dtype: np.dtype
    lists: list[Any]  # The Arrow types around its numbers, outermost first.
    tensor_shape: Shape | None  # Of a row, if the type is a fixed-shape tensor.

    def row_shape(self, lengths: Sequence[int]) -> Shape:
        """Return the shape of a row, given the length of the lists at each depth."""
        if self.tensor_shape is None or math.prod(self.tensor_shape) != math.prod(lengths):
            return tuple(lengths)
        return self.tensor_shape

    def has_nulls(self) -> Refusal:
        return Refusal(f"{self.what} has nulls, which no number stands for; fill or drop them, and save it again")

    def is_ragged(self) -> Refusal:
        return Refusal(f"{self.what} has lists of several lengths; pad them, or save their values as one flat column")


def contents_of(format: str, schema: Any, rows: Callable[[int, Column], Rows]) -> Contents:
    """Offer each column of a schema by its name. `rows` takes the column's place in the schema."""
    counts = collections.Counter(schema.names)

    def look(place: int, name: str) -> Rows:
        what = f"{format} column {brief(repr(name))}"
        if counts[name] > 1:
            raise Refusal(f"{what} is there {counts[name]} times; save it with a name of its own")
        with blaming(what):
            return rows(place, _column(what, schema.field(place).type))

    return {name: partial(look, place, name) for place, name in enumerate(schema.names)}


def storage_type(kind: Any) -> Any:
    return getattr(kind, "storage_type", kind)


def fixed_length(kind: Any) -> int | None:
    return getattr(kind, "list_size", None)


def _column(what: str, whole: Any) -> Column:
    types = library("pyarrow", "arrow").types
    tensor_shape = None
    if getattr(whole, "extension_name", None) == "arrow.fixed_shape_tensor":
        if whole.permutation and whole.permutation != sorted(whole.permutation):
            raise Refusal(f"{what} holds tensors with permuted axes; save them in C order")
        tensor_shape = tuple(whole.shape)
    kind, lists = storage_type(whole), []
    while types.is_fixed_size_list(kind) or types.is_list(kind) or types.is_large_list(kind):
        lists.append(kind)
        kind = storage_type(kind.value_type)
    if types.is_boolean(kind):
        return Column(what, np.dtype(bool), lists, tensor_shape)
    if not (types.is_integer(kind) or types.is_floating(kind)):
        raise Refusal(f"{what} is of type {brief(whole)}; gpufs reads numbers, and lists of them with one length")
    letter = "f" if types.is_floating(kind) else "i" if types.is_signed_integer(kind) else "u"
    return Column(what, np.dtype(f"{letter}{kind.bit_width // 8}"), lists, tensor_shape)


def unpack_bits(data: Any, first: int, count: int) -> np.ndarray:
    """Return some of Arrow's booleans, which it packs eight to a byte."""
    return np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little")[first : first + count].view(bool)


def items_of(array: Any, dtype: np.dtype) -> np.ndarray:
    """View an Arrow array of numbers. Arrow's own way would import pandas."""
    data = array.buffers()[1] or b""
    if dtype.kind == "b":
        return unpack_bits(data, array.offset, len(array))
    return np.frombuffer(data, dtype, len(array), array.offset * dtype.itemsize)


def offsets_of(lists: Any) -> np.ndarray:
    return items_of(lists.offsets, np.dtype(f"i{lists.offsets.type.bit_width // 8}"))
