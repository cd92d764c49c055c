"""A trainable table's gradient, from the backward passes that add to it until a `zero_grad`.

The table is no tensor, so two tensors of one element stand in for it.

- The *anchor* is its modules' parameter. It makes their outputs need gradients, and shows us the model's `zero_grad`
  and `requires_grad_`. Its value and its gradient are zero, so DDP, clipping and dense optimizers change nothing.
- The *handle* is in the parameter groups of our optimizers. Its `grad` is a factor of the table's gradient, which
  `GradScaler` checks and unscales as it would any other.
"""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from gpufs.torch.runs import Gradient
from gpufs.torch.shards import Shards

UNIT = 2.0**-40  # The handle's gradient for a factor of 1. It is too small to count in a norm.


class Handle(torch.nn.Parameter):
    """Makes its `grad` when that is first read, since it takes a pass over the gradient."""

    gradients: "weakref.ref[Gradients]"

    @property
    def grad(self) -> torch.Tensor | None:
        gradients = self.gradients()
        return gradients and gradients.make_factor()

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        if gradients := self.gradients():
            if value is None:
                gradients.clear()
            gradients.factor = value


class Gradients:
    def __init__(self, device: torch.device, shards: Shards | None) -> None:
        with torch.inference_mode(False):
            self.anchor = torch.nn.Parameter(torch.zeros(1, dtype=torch.float32, device=device))
            self.handle = Handle(torch.zeros(1, dtype=torch.float32, device=device))
        self.handle.gradients = reference = weakref.ref(self)
        self.anchor.register_post_accumulate_grad_hook(functools.partial(_accumulate, reference))
        self.factor: torch.Tensor | None = None
        self._shards = shards
        self._parts: list[Gradient] = []
        self._staged: dict[int, list[Gradient]] = {}  # By backward pass, until that reaches the anchor.
        self._on_zero = functools.partial(_note_zeroed, reference)
        self._is_zeroed = False
        self._awaits_step = False
        self._was_captured = False

    def stage(self, gradient: Gradient, is_captured: bool) -> None:
        """Keep a part for `accumulate`. A pass of `torch.autograd.grad` never gets there, and its parts are dropped."""
        if self._is_cleared():
            self.clear()
        if (task := torch._C._current_graph_task_id()) not in self._staged:
            self._staged[task] = []
            torch.autograd.Variable._execution_engine.queue_callback(lambda: self._staged.pop(task, None))
        self._staged[task].append(gradient)
        self._was_captured = is_captured

    def accumulate(self) -> None:
        parts = self._staged.pop(torch._C._current_graph_task_id(), None)
        if parts is None and self._was_captured:
            raise RuntimeError("make_graphed_callables cannot train a table in a file; use torch.cuda.graph")
        if parts:
            self._parts += parts
            self.factor, self._awaits_step = None, True
            self._watch_for_zero()

    def parts(self) -> list[Gradient]:
        """What a step is to apply.

        A dense optimizer that has the anchor may have stepped and cleared it already. That is not meant for the table.
        """
        if self._is_cleared() and not self._awaits_step:
            self.clear()
        return self._parts

    def note_step(self) -> None:
        self._awaits_step = False
        self._watch_for_zero()  # DDP may have replaced the anchor's gradient.

    @contextlib.contextmanager
    def visit(self) -> Iterator[None]:
        """For while a walk over a model is at the anchor. If that clears it, the walk is the model's `zero_grad`."""
        was_cleared = self._is_cleared()
        yield
        if self._is_cleared() and not was_cleared:
            self.clear()

    def clear(self) -> None:
        self._parts, self._is_zeroed = [], False
        self.factor = self.anchor.grad = None

    def clear_all(self) -> None:
        """`clear`, between backward passes. One that failed may have left parts staged."""
        self.clear()
        self._staged.clear()

    def make_factor(self) -> torch.Tensor | None:
        """The handle's gradient, which is NaN unless the table's is finite. With shards, every rank must ask for it."""
        if (self.parts() or self._shards) and self.factor is None:
            zero = sum((part.values.sum() * 0 for part in self._parts), torch.zeros_like(self.anchor))
            self.factor = (self._shards.sum(zero) if self._shards else zero) + UNIT
        return self.factor

    def _is_cleared(self) -> bool:
        return bool(self._parts) and (self._is_zeroed or self.anchor.grad is None)

    def _watch_for_zero(self) -> None:
        """See `zero_grad(set_to_none=False)`, whose only trace is its call of this method."""
        if self.anchor.grad is not None:
            self.anchor.grad.zero_ = self._on_zero


def _accumulate(reference: "weakref.ref[Gradients]", anchor: torch.Tensor) -> None:
    if gradients := reference():
        gradients.accumulate()


def _note_zeroed(reference: "weakref.ref[Gradients]") -> Any:
    if gradients := reference():
        gradients._is_zeroed = bool(gradients._parts)
        return gradients.anchor.grad is not None and torch.Tensor.zero_(gradients.anchor.grad)
    return None
