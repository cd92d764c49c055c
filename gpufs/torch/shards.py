"""Sharing a table's rows among the ranks of a process group.

Rows are dealt out in *blocks* by a hash, so that hot ids spread evenly wherever they lie. On one machine a block is a
row. Several machines each write whole pages from their own page caches, so there a trained block is whole pages, of the
table and of every file of state.

A rank sends each distinct id to its owner once. Every call here is collective, and waits for the GPU to learn sizes.
"""

import errno
import math
import mmap
import os
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed

from gpufs.api.array import Array
from gpufs.host.errors import RowError
from gpufs.torch.errors import explained, take_error
from gpufs.torch.launching import device_of, is_capturing
from gpufs.torch.reading import gather
from gpufs.torch.runs import Gradient, coalesced, joined
from gpufs.torch.together import on_each_rank, size_of

_GOLDEN = 0x9E3779B1  # 2 ** 32 over the golden ratio: the multiples of that spread most evenly.
_STATE_BYTES = 4  # Every row of state is a multiple of this.
_BAD_ID, _FAILED = 1, 2


class _Place(NamedTuple):
    """Where a rank finds the table."""

    machine: str
    page_bytes: int
    layout: tuple[Any, ...]
    file: tuple[int, int] | None


class _Route(NamedTuple):
    """How some ids go to their owners."""

    order: torch.Tensor  # It puts them in the order of their owners.
    sent: list[int]  # The count for each rank.
    received: list[int]
    notes: list[int]  # From each rank.


def machine_id() -> str:
    """What processes have in common if they share a page cache."""
    return Path("/proc/sys/kernel/random/boot_id").read_text()


def _place_of(array: Array) -> _Place:
    mount: Any = array._file._mount
    try:
        name = os.fsdecode(array._header.spans[0].path) if array._header.spans else array._file.name
        status = os.stat(os.path.join(mount.root, name))
        file = status.st_dev, status.st_ino
    except OSError:  # It is in a volume, or at a URL.
        file = None
    return _Place(machine_id(), mmap.PAGESIZE, (array.shape, array.dtype.name, array._layout.offset), file)


def _block_rows(array: Array, places: list[_Place]) -> int:
    """The rows of a block that can be trained."""
    name, layout = array._file.name, array._layout
    if len({(place.machine, place.file) for place in places}) > (machines := len({place.machine for place in places})):
        raise ValueError(f"the ranks of a group train one file, and they have opened different ones as {name!r}")
    if machines == 1:
        return 1
    if array._header.spans:
        raise ValueError(
            f"the rows of {name!r} lie in several pieces, so two machines would write to one page and could undo each "
            "other's updates; train it on one machine, or copy it to a raw file with `snapshot`"
        )
    page_bytes = max(place.page_bytes for place in places)
    if layout.offset % page_bytes:
        raise ValueError(
            f"the rows of {name!r} start at byte {layout.offset}, so two machines would write to one page and could "
            f"undo each other's updates; use a raw file, or one whose rows start at a multiple of {page_bytes}"
        )
    return page_bytes // math.gcd(layout.row_bytes, _STATE_BYTES)


class Shards:
    def __init__(self, array: Array, group: Any, is_trained: bool) -> None:
        self.group, self.size = group, size_of(group)
        self._array, self._device = array, device_of(array)
        uses_nccl = self._device.type == "cuda" and "cuda:nccl" in torch.distributed.get_backend_config(group)
        self._wire = self._device if uses_nccl else torch.device("cpu")
        places = on_each_rank(group, lambda: _place_of(array))
        if len(layouts := {place.layout for place in places}) > 1:
            raise ValueError(f"the ranks of a group share one table, and theirs differ: {sorted(layouts)}")
        self.block_rows = _block_rows(array, places) if is_trained else 1

    def owners_of(self, ids: torch.Tensor) -> torch.Tensor:
        return (ids.long() // self.block_rows * _GOLDEN & 0xFFFFFFFF) * self.size >> 32

    def gather(self, ids: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Get rows from their owners. If any rank has a bad id or a remembered error, every rank raises."""
        self._refuse_capture()
        distinct, places = torch.unique(ids, return_inverse=True)
        error = take_error(self._array) or self._find_bad_id(distinct)
        route = self._route(distinct, 0 if error is None else _BAD_ID if isinstance(error, RowError) else _FAILED)
        if error or any(route.notes):
            raise error or self._error_of_other(route.notes)
        asked = self._exchange(distinct[route.order], route.sent, route.received)
        rows = self._exchange(gather(self._array, asked, dtype), route.received, route.sent)
        return rows[route.order.argsort()[places]]

    def own_ids(self, ids: torch.Tensor) -> torch.Tensor:
        """The ids of this rank's rows, among those that all the ranks give."""
        self._refuse_capture()
        distinct = torch.unique(ids)
        route = self._route(distinct, 0)
        return torch.unique(self._exchange(distinct[route.order], route.sent, route.received))

    def own_gradient(self, parts: list[Gradient]) -> Gradient | None:
        """The gradient of this rank's rows, from the parts of all the ranks; or None if no rank has any."""
        self._refuse_capture()
        if parts:
            ids, values = coalesced(self._array, joined(parts))[:2]
        else:
            ids = torch.empty(0, dtype=torch.int64, device=self._device)
            values = torch.empty(0, self._array.shape[1], dtype=torch.float32, device=self._device)
        route = self._route(ids, len(parts))
        if not any(route.notes):
            return None
        return Gradient(*(self._exchange(each[route.order], *route[1:3]) for each in (ids.long(), values)))

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        total = tensor.to(self._wire, copy=True)
        torch.distributed.all_reduce(total, group=self.group)
        return total.to(self._device)

    def _refuse_capture(self) -> None:
        if is_capturing(self._array):
            raise ValueError(
                "a table with a process group cannot be captured in a CUDA graph: its messages vary in size"
            )

    def _find_bad_id(self, distinct: torch.Tensor) -> OSError | None:
        for row in distinct[[0, -1]].tolist() if len(distinct) else ():
            if not 0 <= row < len(self._array):
                return explained(RowError(errno.ERANGE, f"the array has no row {row}", self._array._file.name))
        return None

    def _error_of_other(self, notes: list[int]) -> OSError:
        if _FAILED in notes:
            return OSError(errno.EIO, f"rank {notes.index(_FAILED)} has met an error", self._array._file.name)
        return RowError(errno.ERANGE, f"rank {notes.index(_BAD_ID)} gave an id out of range", self._array._file.name)

    def _route(self, ids: torch.Tensor, note: int) -> _Route:
        """Tell each rank how many of these ids it owns, along with a number."""
        owners, order = torch.sort(self.owners_of(ids), stable=True)
        counts = torch.bincount(owners, minlength=self.size).to(self._wire)
        told = torch.stack([counts, torch.full_like(counts, note)], 1)
        heard = torch.empty_like(told)
        torch.distributed.all_to_all_single(heard, told, group=self.group)
        received, notes = heard.T.tolist()
        return _Route(order, counts.tolist(), received, notes)

    def _exchange(self, items: torch.Tensor, sent: list[int], received: list[int]) -> torch.Tensor:
        """Send so many items to each rank, and return those that come. They go as bytes, which every backend takes."""
        arrived = torch.empty((sum(received), *items.shape[1:]), dtype=items.dtype, device=self._wire)
        item_bytes = math.prod(items.shape[1:]) * items.element_size()
        torch.distributed.all_to_all_single(
            _as_bytes(arrived),
            _as_bytes(items.to(self._wire)),
            [count * item_bytes for count in received],
            [count * item_bytes for count in sent],
            group=self.group,
        )
        return arrived.to(self._device)


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(-1).view(torch.uint8) if tensor.numel() else tensor.new_empty(0, dtype=torch.uint8)
