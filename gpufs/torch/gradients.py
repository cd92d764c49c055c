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
                gradients.zero(set_to_none=True)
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
        self._zeroings = 0  # Of the anchor's gradient in place, since the last backward pass.
        self._awaits_step = False
        self._is_captured = False  # Then each replay of a CUDA graph fills the parts anew, unseen by us.

    def stage(self, gradient: Gradient, is_captured: bool) -> None:
        """Keep a part for `accumulate`. A pass of `torch.autograd.grad` never gets there, and its parts are dropped."""
        if self.anchor.grad is None or self._zeroings:
            self._drop()
        if (task := torch._C._current_graph_task_id()) not in self._staged:
            self._staged[task] = []
            torch.autograd.Variable._execution_engine.queue_callback(lambda: self._staged.pop(task, None))
        self._staged[task].append(gradient)
        self._is_captured = is_captured

    def accumulate(self) -> None:
        parts = self._staged.pop(torch._C._current_graph_task_id(), None)
        if parts is None and self._is_captured:
            raise RuntimeError("make_graphed_callables cannot train a table in a file; use torch.cuda.graph")
        if parts:
            self._parts += parts
            self.factor, self._awaits_step = None, True
            self._watch_for_zero()
            if self._is_captured:  # A replay must renew the factor too.
                self.make_factor()

    def parts(self) -> list[Gradient]:
        """What a step is to apply.

        A dense optimizer that has the anchor may have stepped and cleared it already. That is not meant for the table.
        """
        if not self._awaits_step and (self.anchor.grad is None or (self._zeroings and not self._is_captured)):
            self._drop()
        return self._parts

    def note_step(self) -> None:
        self._awaits_step = False
        self._watch_for_zero()  # DDP may have replaced the anchor's gradient.

    def zero(self, set_to_none: bool) -> None:
        """Do `zero_grad`. In place, it keeps the tensors that a CUDA graph fills."""
        self._staged.clear()  # Of a backward pass that failed.
        if self._is_captured and not set_to_none:
            self._zeroings = 0
            for part in self._parts:
                part.ids.fill_(-1)
        else:
            self._drop()
            self.anchor.grad = None

    @contextlib.contextmanager
    def visit(self) -> Iterator[None]:
        """For while a walk over a model is at the anchor. If that clears it, the walk is the model's `zero_grad`."""
        had_gradient, zeroings = self.anchor.grad is not None, self._zeroings
        yield
        if had_gradient and (self.anchor.grad is None or self._zeroings > zeroings):
            self.zero(set_to_none=self.anchor.grad is None)

    def make_factor(self) -> torch.Tensor | None:
        """The handle's gradient, which is NaN unless the table's is finite. With shards, every rank must ask for it."""
        if (self.parts() or self._shards) and self.factor is None:
            zero = sum((part.values.sum() * 0 for part in self._parts), torch.zeros_like(self.anchor))
            self.factor = (self._shards.sum(zero) if self._shards else zero) + UNIT
            if not self._parts:  # This rank too must see the next `zero_grad`.
                self.anchor.grad, self._awaits_step = torch.zeros_like(self.anchor), True
                self._watch_for_zero()
        return self.factor

    def _drop(self) -> None:
        self._parts, self.factor, self._zeroings = [], None, 0

    def _watch_for_zero(self) -> None:
        """See `zero_grad(set_to_none=False)`, whose only trace is its call of this method."""
        if self.anchor.grad is not None:
            self.anchor.grad.zero_ = self._on_zero


def _accumulate(reference: "weakref.ref[Gradients]", anchor: torch.Tensor) -> None:
    if gradients := reference():
        gradients.accumulate()


def _note_zeroed(reference: "weakref.ref[Gradients]") -> torch.Tensor | None:
    if (gradients := reference()) is None or gradients.anchor.grad is None:
        return None
    gradients._zeroings += 1
    return torch.Tensor.zero_(gradients.anchor.grad)
