"""What the plans of an array's calls share. A plan is the prepared launches for one form of a call."""

from typing import Any, TypeVar

from gpufs.device.entry.batches import ITEM_BYTES, Batch

LATE: Any = None  # In a kernel's arguments, a word that each launch gives.

_MOST_PLANS = 64

Plan = TypeVar("Plan")


class Plans(dict[Any, Plan]):
    """The plans of recent calls: a dict that starts again once it is full."""

    def add(self, key: Any, plan: Plan) -> Plan:
        if len(self) >= _MOST_PLANS:
            self.clear()
        self[key] = plan
        return plan


def batch_for(array: int, id_bytes: int, parts: int, skip: int | None = None) -> Batch:
    """Make a batch that lacks the words which each launch gives."""
    return Batch(array, LATE, id_bytes, parts, LATE, LATE, LATE, int(skip is not None), skip or 0)


def items_in(row_bytes: int) -> int:
    """Count the items of a row that is cut up."""
    return max(1, -(-row_bytes // ITEM_BYTES))


def records_for(completion: int, for_bad_id: int | None) -> tuple[int, int]:
    """Return a batch's completion records. A bad id's error goes to the call's own, unless another is given."""
    return completion, completion if for_bad_id is None else for_bad_id
