"""What a caller asks of a file, and how that is squared with what the file holds."""

import bisect
import dataclasses
import difflib
import math
from typing import TypeVar

import numpy as np

from rpc_server.formats import npy
from rpc_server.formats.contents import Chunked, Contents, Scattered
from rpc_server.formats.layout import Layout, Shape, brief, checked_layout, native, split_subarray

_Rows = TypeVar("_Rows", Layout, Scattered, Chunked)


@dataclasses.dataclass(frozen=True)
class Wanted:
    name: str | None = None
    dtype: np.dtype | None = None
    shape: Shape | None = None  # The first axis may be -1.
    offset: int = 0
    format: str | None = None

    @property
    def may_be_raw(self) -> bool:
        return self.dtype is not None and self.name is None

    @property
    def is_plain_bytes(self) -> bool:
        return self.may_be_raw and self.dtype == np.uint8 and (self.shape is None or len(self.shape) == 1)

    @property
    def has_row_count(self) -> bool:
        return self.shape is not None and self.shape[:1] != (-1,)


def refuse_name(name: str | None) -> None:
    """Raise if a name is given for a file that is one array."""
    if name is not None:
        advice = "leave it out, or give a mode or a dtype by keyword"
        raise ValueError(f"name={name!r} picks a tensor of a file that holds several, and this is one array; {advice}")


def choose(contents: Contents, name: str | None) -> str | None:
    """Return which array to read: `name`, or the only one. Otherwise raise, listing the closest."""
    if name in contents:
        return name
    if None in contents:
        refuse_name(name)
    if not contents:
        raise ValueError("it holds no tensors")
    if name is None and len(contents) == 1:
        return next(iter(contents))
    names = sorted(map(str, contents))
    place = bisect.bisect(names, name or "")  # Matching is slow, so only the neighbours are tried.
    near = [each for each in names[max(0, place - 1000) : place + 1000] if len(each) < 500]
    close = difflib.get_close_matches(name, near) if name else []
    listed = ", ".join(brief(repr(each)) for each in list(dict.fromkeys(close + names[:5]))[:5])
    problem = "name must say which tensor to read" if name is None else f"no tensor is named {name!r}"
    raise ValueError(f"{problem}; it holds {len(names)}: {listed}{', ...' * (len(names) > 5)}")


def reconcile(found: _Rows, wanted: Wanted, format: str, may_reshape: bool) -> _Rows:
    """Check the caller's dtype and shape against the header's. The caller's dtype may name what is opaque there."""
    if wanted.dtype is None and wanted.shape is None:
        return found
    dtype, inner = split_subarray(found.dtype if wanted.dtype is None else wanted.dtype)
    shape: Shape = found.shape[: max(1, len(found.shape) - len(inner))] if wanted.shape is None else wanted.shape
    shape += inner
    may_reshape = may_reshape and wanted.shape is not None and isinstance(found, Layout)
    if shape[:1] == (-1,):
        is_reshaped = may_reshape and shape[1:] != found.shape[1:] and 0 not in shape
        rows = math.prod(found.shape) // math.prod(shape[1:]) if is_reshaped else math.prod(found.shape[:1])
        shape = (rows, *shape[1:])
    dtype = checked_layout(native(dtype) if isinstance(found, Chunked) else dtype, shape, 0).dtype
    is_same = found.dtype in (dtype, npy.as_saved(dtype)) or dtype == npy.as_saved(found.dtype)
    is_one_row = not found.shape and shape == (1,) and isinstance(found, Layout | Chunked)
    fits = shape == found.shape or is_one_row or (may_reshape and math.prod(shape) == math.prod(found.shape))
    if not (is_same and fits):
        advice = "leave dtype and shape out"
        if isinstance(found, Layout) and format in ("npy", "fbin"):
            advice += f", or add offset={found.offset} to read it as raw rows"
        raise ValueError(
            f"its {format} header says shape {found.shape} of {brief(found.dtype)}, not {shape} of {brief(dtype)}; "
            f"{advice}"
        )
    return dataclasses.replace(found, dtype=dtype, shape=shape)
