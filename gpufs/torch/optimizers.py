"""The optimizers of tables in files. Each gives what PyTorch's of the same name does with a sparse gradient."""

import copy
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from gpufs.api.array import Array
from gpufs.api.paths import PathName
from gpufs.torch import updates
from gpufs.torch.errors import raise_error
from gpufs.torch.gradients import UNIT
from gpufs.torch.launching import nothing
from gpufs.torch.modules import TableModule
from gpufs.torch.runs import joined
from gpufs.torch.state_files import NO_RUN, StateFiles
from gpufs.torch.tables import Table
from gpufs.torch.updates import Rule

Modules: TypeAlias = torch.nn.Module | Iterable[torch.nn.Module] | Iterable[dict[str, Any]]
Group = dict[str, Any]


class TableOptimizer(torch.optim.Optimizer):
    """What the optimizers share. A parameter group holds the handles of its tables, which `gradients` explains."""

    def __init__(self, modules: Modules, defaults: Group, state: PathName | None = None) -> None:
        self._folder = state
        self._tables: dict[Tensor, Table] = {}  # By handle.
        self._files: dict[Tensor, StateFiles] = {}
        given = [modules] if isinstance(modules, torch.nn.Module | Tensor) else list(modules)
        super().__init__(given if given and isinstance(given[0], dict) else [{"params": given}], defaults)

    def add_param_group(self, param_group: Group) -> None:
        """Add a group, whose "params" are modules."""
        _check_options(self.defaults | param_group)
        tables = {table.gradients.handle: table for table in _tables_in(param_group["params"])}
        files = {handle: self._new_files(table, self.defaults | param_group) for handle, table in tables.items()}
        super().add_param_group(param_group | {"params": list(tables)})
        self._tables |= tables
        for handle, own in files.items():
            if own:
                self._files[handle] = own
                self.state[handle] = {"step": torch.zeros((), dtype=torch.int64, device=handle.device), "run": NO_RUN}

    def _new_files(self, table: Table, group: Group) -> StateFiles | None:
        return None

    def _rule(self, group: Group) -> dict[str, Any]:
        """The fields of a `Rule` that are this optimizer's own."""
        raise NotImplementedError

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Queue the update of each table that has a gradient. Then wait for the step before, and raise its errors."""
        with torch.enable_grad():
            loss = closure() if closure else None
        self._step_all()
        return loss

    @torch.compiler.disable
    def _step_all(self) -> None:
        for group in self.param_groups:
            for handle in group["params"]:
                self._update(handle, group)
        alone = [table for table in self._tables.values() if not table.shards]  # Ranks raise together, at a lookup.
        for table in alone:
            table.steps.end_turn()
        for table in alone:
            raise_error(table.array)

    def _update(self, handle: Tensor, group: Group) -> None:
        table, files = self._tables[handle], self._files.get(handle)
        gradients, shards = table.gradients, table.shards
        parts = gradients.parts()
        gradient = shards.own_gradient(parts) if shards else joined(parts) if parts else None
        if gradient is None:
            return
        if files:
            state = self.state[handle]
            state["run"] = files.begin(state["run"])
            step = state["step"].add_(1)
        else:
            step = nothing(table.device, torch.int64)
        scale, factor = 1 / shards.size if shards else 1.0, gradients.factor
        scale, factor = (scale, nothing(table.device, torch.float32)) if factor is None else (scale / UNIT, factor)
        rule = Rule(*_rate(group["lr"], table.device), scale, factor, step, **self._rule(group))
        updates.update([table.array, *(files.of_rows if files else ())], gradient, rule)
        gradients.note_step()

    def zero_grad(self, set_to_none: bool = True) -> None:
        for table in self._tables.values():
            table.gradients.zero(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        """A copy of the options, the step counts and the numbers of the runs. The rows' state stays in its files."""
        return copy.deepcopy(super().state_dict())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on with the options and step counts of a `state_dict`, and with the state that is in the files now."""
        for own, saved in zip(self.param_groups, state_dict["param_groups"], strict=False):
            if saved.get("rule") != own["rule"] or saved.get("rowwise") != own.get("rowwise"):
                raise ValueError(f"the state is not that of a gpufs.torch.{own['rule']} with the same files")
        steps = {handle: self.state[handle]["step"] for handle in self._files}
        super().load_state_dict(state_dict)
        for handle, step in steps.items():  # A CUDA graph may have the tensor.
            self.state[handle] = self.state[handle] | {"step": step.copy_(self.state[handle]["step"])}
            self._files[handle].forget_run()

    @property
    def _group(self) -> Any:
        return next((table.group for table in self._tables.values() if table.shards), None)

    def _stored(self) -> dict[str, Array]:
        files = [self._files.get(handle) for handle in self._tables]
        return {f"{at}.{name}": array for at, own in enumerate(files) if own for name, array in own.arrays.items()}

    def __getstate__(self) -> Any:
        raise TypeError("an optimizer of files cannot be copied; save its state_dict(), or take a gpufs.torch.snapshot")


class SGD(TableOptimizer):
    """As `torch.optim.SGD` with no momentum, for trainable tables.

    Args:
        modules: An `Embedding` or `EmbeddingBag`, a model that has some, a list of those, or a list of parameter groups
            whose "params" are those.
        lr: A number; or a tensor on the GPU, which a scheduler can change between the replays of a CUDA graph.
    """

    def __init__(self, modules: Modules, lr: float | Tensor) -> None:
        super().__init__(modules, {"rule": "SGD", "lr": lr})

    def _rule(self, group: Group) -> dict[str, Any]:
        return {"kind": updates.SGD}


class Adagrad(TableOptimizer):
    """As `torch.optim.Adagrad`, for trainable tables. It takes `modules` and `lr` as `SGD` does.

    Its state is in files, which its first step empties unless it has loaded a `state_dict`.

    Args:
        rowwise: Keep one sum for a row, of the mean of its squared gradient.
        state: A folder under the mount's root for the files. By default they are beside each table.
    """

    def __init__(
        self,
        modules: Modules,
        lr: float | Tensor,
        *,
        eps: float = 1e-10,
        rowwise: bool = False,
        state: PathName | None = None,
    ) -> None:
        super().__init__(modules, {"rule": "Adagrad", "lr": lr, "eps": eps, "rowwise": rowwise}, state)

    def _new_files(self, table: Table, group: Group) -> StateFiles:
        rule, width = ("rowwise_adagrad", 1) if group["rowwise"] else ("adagrad", table.array.shape[1])
        return StateFiles(table, rule, {"sum": width}, self._folder)

    def _rule(self, group: Group) -> dict[str, Any]:
        return {"kind": updates.ROWWISE_ADAGRAD if group["rowwise"] else updates.ADAGRAD, "eps": float(group["eps"])}


class SparseAdam(TableOptimizer):
    """As `torch.optim.SparseAdam`, for trainable tables. It takes `modules`, `lr` and `state` as `Adagrad` does."""

    def __init__(
        self,
        modules: Modules,
        lr: float | Tensor,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        state: PathName | None = None,
    ) -> None:
        super().__init__(modules, {"rule": "SparseAdam", "lr": lr, "betas": betas, "eps": eps}, state)

    def _new_files(self, table: Table, group: Group) -> StateFiles:
        return StateFiles(table, "adam", dict.fromkeys(("exp_avg", "exp_avg_sq"), table.array.shape[1]), self._folder)

    def _rule(self, group: Group) -> dict[str, Any]:
        beta1, beta2 = map(float, group["betas"])
        return {"kind": updates.ADAM, "eps": float(group["eps"]), "beta1": beta1, "beta2": beta2}


def _tables_in(modules: Any) -> list[Table]:
    given = [modules] if isinstance(modules, torch.nn.Module | Tensor) else list(modules)
    tables = []
    for module in given:
        if not isinstance(module, torch.nn.Module):
            raise TypeError(f"this optimizer takes modules, and not their parameters or a {type(module).__name__}")
        found = [each._table for each in module.modules() if isinstance(each, TableModule) and each._anchor is not None]
        if not found:
            raise ValueError(f"this {type(module).__name__} has no table of gpufs.torch with trainable=True")
        tables += found
    if not tables:
        raise ValueError("the optimizer was given no modules")
    return tables


def _check_options(group: Group) -> None:
    for name in ("lr", "eps"):
        if not group.get(name, 0) >= 0:
            raise ValueError(f"{name} must be 0 or more, not {group[name]}")
    if len(betas := group.get("betas", (0, 0))) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise ValueError(f"betas must be two numbers from 0 up to 1, not {betas}")
    for name in ("momentum", "weight_decay", "lr_decay", "initial_accumulator_value", "maximize"):
        if group.get(name):
            raise ValueError(f"the optimizers of gpufs.torch have no {name}")


def _rate(lr: float | Tensor, device: torch.device) -> tuple[float, Tensor]:
    """A learning rate as the two factors of a `Rule`."""
    if isinstance(lr, Tensor) and lr.device == device:
        return 1.0, lr.to(torch.float64)
    return float(lr), nothing(device, torch.float64)
