"""Steps that the ranks of a process group take together, and fail together. A group of None is one lone process."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed

Result = TypeVar("Result")


def rank_in(group: Any) -> int:
    return 0 if group is None else int(torch.distributed.get_rank(group))


def size_of(group: Any) -> int:
    return 1 if group is None else int(torch.distributed.get_world_size(group))


def on_each_rank(group: Any, work: Callable[[], Result]) -> list[Result]:
    """Do some work on every rank, and return all their results. If any raises, all do, so that none is left waiting."""
    if size_of(group) == 1:
        return [work()]
    outcomes: list[Any] = [None] * size_of(group)
    try:
        result = work()
    except Exception as error:
        shareable = error if type(error).__module__ == "builtins" else RuntimeError(repr(error))
        torch.distributed.all_gather_object(outcomes, (None, shareable), group)
        raise
    torch.distributed.all_gather_object(outcomes, (result, None), group)
    for rank, (_, failure) in enumerate(outcomes):
        if failure:
            failure.add_note(f"It was raised on rank {rank}.")
            raise failure
    return [result for result, _ in outcomes]
