"""What all the modules of one array share: its ranks, its gradient and the claim to train it."""

import weakref
from typing import Any, NoReturn

import torch
import torch.distributed

from gpufs.api.array import Array
from gpufs.torch.claims import claim
from gpufs.torch.errors import Pace, raise_error
from gpufs.torch.gradients import Gradients
from gpufs.torch.launching import device_of, is_capturing
from gpufs.torch.reading import NO_PADDING, Bags, dtype_of, gather, pool, pool_rows
from gpufs.torch.runs import Gradient
from gpufs.torch.shards import Shards

BY_HANDLE: "weakref.WeakValueDictionary[int, Table]" = weakref.WeakValueDictionary()


def table_of(array: Array) -> "Table":
    return BY_HANDLE.get(array._handle) or BY_HANDLE.setdefault(array._handle, Table(array))


def bag_of_each_id(bounds: torch.Tensor, count: int) -> torch.Tensor:
    return torch.searchsorted(bounds[1:], torch.arange(count, device=bounds.device), right=True)


class Table:
    gradients: Gradients  # Once it is trained.

    def __init__(self, array: Array) -> None:
        self.array, self.dtype, self.device = array, dtype_of(array), device_of(array)
        self.shards: Shards | None = None
        self.is_trained = False
        self.steps = Pace(array)
        self.state: weakref.WeakSet[Array] = weakref.WeakSet()  # Its optimizers' arrays that have a row for each.
        self._reads = Pace(array)

    @property
    def group(self) -> Any:
        return self.shards and self.shards.group

    def join(self, group: Any, trainable: bool) -> None:
        """Take a new module's arguments. With a group it is a collective call."""
        if group is not None and group is not self.group and (self.shards or self.is_trained):
            raise ValueError(f"the modules of {self.array._file.name!r} must all have the same group")
        if trainable and not self.is_trained:
            self._train(self.group if group is None else group)
        elif group is not None and not self.shards:
            self.shards = Shards(self.array, group, is_trained=False)
        if self.is_trained or self.shards:  # The optimizers' state and the ranks' checks are for so many rows.
            self.array._growth.needing_length.add(self)

    def _train(self, group: Any) -> None:
        distributed = torch.distributed
        if group is None and distributed.is_available() and distributed.is_initialized():
            group = distributed.group.WORLD if distributed.get_world_size() > 1 else None
        shards = None if group is None else Shards(self.array, group, is_trained=True)
        self._claim = claim(self.array, group)
        self._id_dtype = torch.int32 if len(self.array) < 1 << 31 else torch.int64  # Short ids sort sooner.
        self.shards, self.gradients, self.is_trained = shards, Gradients(self.device, shards), True

    def read(self, ids: torch.Tensor, will_step: bool) -> torch.Tensor:
        """Queue the read of some rows. Unless an optimizer `will_step`, the next read raises this one's errors."""
        if self.shards:
            return self.shards.gather(ids, self.dtype)
        return self._queue(lambda: gather(self.array, ids, self.dtype), will_step)

    def pool(self, bags: Bags, will_step: bool, keeps_rows: bool) -> tuple[torch.Tensor, torch.Tensor]:
        """Queue each bag's sum. Return those, and the rows if it `keeps_rows`, or else an empty tensor."""
        if keeps_rows or self.shards:
            sums, rows = pool_rows(self.read(bags.ids, will_step), bags)
            return sums, rows if keeps_rows else rows.new_empty(0)
        sums = self._queue(lambda: pool(self.array, bags), will_step)
        return sums, sums.new_empty(0)

    def _queue(self, work: Any, will_step: bool) -> torch.Tensor:
        if not will_step:
            return self._reads.take_turn(work)
        raise_error(self.array)
        return work()

    def prefetch(self, ids: torch.Tensor, with_state: bool) -> None:
        ids = self.shards.own_ids(ids) if self.shards else ids
        for array in (self.array, *(self.state if with_state else ())):
            array.prefetch(ids)

    def add_gradient(self, values: torch.Tensor, bags: Bags) -> None:
        """Keep a lookup's gradient, which has a row for each bag, or with no bounds for each id.

        It keeps copies, since compiled code uses its buffers again.
        """
        ids = bags.ids.reshape(-1).clamp(-1, len(self.array)).to(self._id_dtype)
        if bags.padding != NO_PADDING:
            ids.masked_fill_(ids == bags.padding, -1)
        values = values.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        sources = None if bags.bounds is None else bag_of_each_id(bags.bounds, len(ids))
        scales = None if bags.weights is None else bags.weights.clone()
        gradient = Gradient(ids, values.view(-1, self.array.shape[1]), sources, scales)
        self.gradients.stage(gradient, is_capturing(self.array))

    def __deepcopy__(self, memo: object) -> "Table":
        if self.is_trained:
            raise TypeError("a trainable table cannot be copied in memory; take a snapshot of its array, and open that")
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a table in a file cannot be pickled; save the state_dict(), or take a gpufs.torch.snapshot")
