"""`nn.Embedding` and `nn.EmbeddingBag`, for a table that is a file."""

import operator
import os
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from gpufs.api.array import Array
from gpufs.torch import operators
from gpufs.torch.errors import BAD_OFFSETS
from gpufs.torch.floats import FORMATS
from gpufs.torch.operators import check_array, check_integers, checked_ids
from gpufs.torch.reading import NO_PADDING
from gpufs.torch.tables import table_of


class TableModule(torch.nn.Module):
    """What the two modules share. A trainable one has a parameter, `_anchor`, which `gradients` explains."""

    def __init__(self, a: Array, trainable: bool, padding_idx: int | None, group: Any, computes: bool) -> None:
        super().__init__()
        _check_table(a, trainable, computes)
        self.embedding_dim = a.shape[1]
        self.padding_idx = None if padding_idx is None else _padding_row(operator.index(padding_idx), len(a))
        self._padding = NO_PADDING if self.padding_idx is None else self.padding_idx
        self._table = table = table_of(a)
        self._handle, self._dtype, self._device = a._handle, table.dtype, table.device
        table.join(group, trainable)
        self.register_parameter("_anchor", table.gradients.anchor if trainable else None)

    @property
    def num_embeddings(self) -> int:
        return len(self._table.array)

    def prefetch(self, ids: Tensor) -> None:
        """Start to bring these rows into the GPU's cache, and while training their optimizer's state too.

        Nothing waits for them, and bad ids are ignored. With a process group, every rank must call it.
        """
        check_integers("ids", ids)
        self._table.prefetch(ids.to(self._device).contiguous(), self.training and self._trained_anchor() is not None)

    def _trained_anchor(self) -> Tensor | None:
        anchor = self._anchor
        return anchor if anchor is not None and anchor.requires_grad and torch.is_grad_enabled() else None

    @property
    def _group(self) -> Any:
        return self._table.group

    def _stored(self) -> dict[str, Array]:
        return {"table": self._table.array}

    def named_modules(self, *arguments: Any, **options: Any) -> Iterator[tuple[str, torch.nn.Module]]:
        walk = super().named_modules(*arguments, **options)
        if self._anchor is None or torch.compiler.is_compiling():
            yield from walk
            return
        with self._table.gradients.visit():
            yield from walk

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """For `half()` and the like, change the dtype of the results. The table stays what it is, and where."""
        self._dtype = fn(torch.empty(0, dtype=self._dtype, device=self._device)).dtype
        return self

    def get_extra_state(self) -> dict[str, Any]:
        array = self._table.array
        mount: Any = array._file._mount
        place = {"root": mount.root, "path": os.path.normpath(array._file.name), "offset": array._layout.offset}
        return place | {"shape": list(array.shape), "dtype": array.dtype.name}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        """Check that the state is of this table. The mount's root may have moved."""
        for name, own in self.get_extra_state().items():
            if name != "root" and state.get(name) != own:
                raise ValueError(
                    f"the state is of a table whose {name} is {state.get(name)!r}, and this one's is {own!r}; a "
                    "state_dict holds no rows, so open the same file, or use gpufs.torch.snapshot and restore"
                )

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.pop(f"{prefix}_anchor", None)  # So that a frozen module can load a trained one's state.

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        own = {} if self._anchor is None else {f"{prefix}_anchor": self._anchor}
        super()._load_from_state_dict(state_dict | own, prefix, *arguments)

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        sizes = f"{self.num_embeddings}, {self.embedding_dim}"
        return f"{self._table.array._file.name!r}, {sizes}{padding}, trainable={self._anchor is not None}"


class Embedding(TableModule):
    """As `nn.Embedding`, with the rows of an array of two dimensions as its table.

    Args:
        trainable: Keep gradients for an optimizer of `gpufs.torch`, which changes the file. The array must be
            writable, and of float32, float16 or bfloat16.
        padding_idx: A row that gets no gradient.
        group: A `torch.distributed` process group whose ranks share the rows, and make every call together. In a run
            of several ranks, a trainable table's default is the whole world.
    """

    def __init__(self, a: Array, *, trainable: bool = False, padding_idx: int | None = None, group: Any = None) -> None:
        super().__init__(a, trainable, padding_idx, group, computes=trainable)

    def forward(self, input: Tensor) -> Tensor:
        ids, anchor = checked_ids(input, self._device), self._trained_anchor()
        return operators.embed(anchor, self._handle, ids, self._padding, self.embedding_dim, self._dtype)


class EmbeddingBag(TableModule):
    """As `nn.EmbeddingBag`, with the rows of an array of float32, float16 or bfloat16 as its table.

    Args:
        mode: "sum" or "mean".
        trainable: As for `Embedding`, and so is `group`.
        padding_idx: A row that is left out of every bag.
    """

    def __init__(
        self,
        a: Array,
        *,
        mode: str = "mean",
        trainable: bool = False,
        padding_idx: int | None = None,
        group: Any = None,
    ) -> None:
        if mode not in ("sum", "mean"):
            raise ValueError(f'mode must be "sum" or "mean", not {mode!r}')
        super().__init__(a, trainable, padding_idx, group, computes=True)
        self.mode = mode

    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        """Pool each row of a 2-D `input`, or the bags of a 1-D one that start at `offsets`."""
        ids, bounds = _bags_of(checked_ids(input, self._device), offsets)
        weights = None if per_sample_weights is None else self._checked_weights(per_sample_weights, input)
        if bounds.shape[0] == 1:  # No id is in a bag.
            ids, bounds, weights = ids[:0], bounds * 0, None if weights is None else weights[:0]
        keeps_rows = weights is not None and weights.requires_grad and torch.is_grad_enabled()
        bags = ids, bounds, weights, self._padding
        sums, _ = operators.pool(self._trained_anchor(), self._handle, *bags, self.embedding_dim, keeps_rows)
        if self.mode == "mean":
            counted = bounds if self.padding_idx is None else pad((ids != self._padding).cumsum(0), (1, 0))[bounds]
            sums = sums / counted.diff().clamp(min=1)[:, None]
        return sums.to(self._dtype)

    def _checked_weights(self, weights: Tensor, ids: Tensor) -> Tensor:
        if self.mode != "sum":
            raise NotImplementedError(f'per_sample_weights need mode="sum", and this bag has {self.mode!r}')
        if not (isinstance(weights, Tensor) and weights.is_floating_point()):
            raise TypeError("per_sample_weights must be a tensor of floats")
        if weights.shape != ids.shape:
            raise ValueError(f"per_sample_weights must have the ids' shape, {ids.shape}, not {weights.shape}")
        return weights.to(self._device, torch.float32).reshape(-1)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"


def _check_table(array: Array, trainable: bool, computes: bool) -> None:
    check_array(array)
    array._lifetime.check()
    name = array._file.name
    if array.ndim != 2 or array.shape[1] == 0:
        raise ValueError(f"a table has rows and one or more columns, and {name!r} has the shape {array.shape}")
    if computes and array.dtype.name not in FORMATS:
        raise TypeError(f"a table that is trained or pooled holds {', '.join(FORMATS)}; {name!r} holds {array.dtype}")
    if trainable and not array._file._writable:
        raise ValueError(f'{name!r} is open for reading; open it with mode="r+" to train it')


def _padding_row(index: int, rows: int) -> int:
    if not -rows <= index < rows:
        raise ValueError(f"padding_idx must be one of the table's {rows} rows, not {index}")
    return index % rows


def _bags_of(ids: Tensor, offsets: Tensor | None) -> tuple[Tensor, Tensor]:
    """Flatten the ids, and find the bounds of their bags. Offsets that are wrong make every id a bad one."""
    if ids.dim() == 2 and offsets is None:
        return ids.reshape(-1), torch.arange(ids.shape[0] + 1, device=ids.device) * ids.shape[1]
    if ids.dim() != 1 or offsets is None:
        raise ValueError(f"bags are 2-D ids with no offsets, or 1-D ids with offsets; these ids are {ids.dim()}-D")
    check_integers("offsets", offsets)
    if offsets.dim() != 1:
        raise ValueError(f"offsets must be 1-D, not {offsets.dim()}-D")
    bounds = pad(offsets.to(ids.device, torch.int64), (0, 1), value=ids.shape[0])
    is_wrong = (bounds.diff() < 0).any() | (bounds[0] != 0)
    return ids.masked_fill(is_wrong, BAD_OFFSETS), pad(bounds[:-1].masked_fill(is_wrong, 0), (0, 1), value=ids.shape[0])
