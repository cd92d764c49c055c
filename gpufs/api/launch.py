"""`Mount.launch`: one call on the launching mount, and on every other mount among the kernel's arguments.

It takes its tickets from all of them or from none, first in `closing` and then in `host.launches`. So it never waits
for one mount's snapshot or recovery while it holds up another's, and the order of the mounts does not matter.
"""

import errno
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from gpufs.api.array import Array
from gpufs.api.closing import ClosedError, Closing, Lifetime
from gpufs.api.file import File
from gpufs.api.raw import NEEDS_GPU, RawKernel
from gpufs.backend import Shape
from gpufs.cuda.driver import stream_handle
from gpufs.cuda.launching import host_arrays_as_numpy
from gpufs.device.warp.primitives import LANES
from gpufs.host.launches import USERS
from gpufs.host.parts import Parts
from gpufs.host.recovery import interrupt
from gpufs.sim import Simulator

_USAGE = "the call is fs.launch(kernel, grid, block, *args)"
_MAY_HOLD_A_MOUNT = Closing, tuple


class _Mount(Protocol):
    _parts: Parts
    _lifetime: Lifetime

    @property
    def device(self) -> int | str: ...


class Launch(NamedTuple):
    """The arguments of `Mount.launch`."""

    kernel: Any
    grid: int | Sequence[int]
    block: int | Sequence[int]
    args: Sequence[Any]
    stream: Any
    shared_mem: int
    wait: bool
    check: bool

    def run_on(self, fs: _Mount) -> None:
        """Launch on this mount's device, while it and the other mounts among the arguments are open."""
        mounts = [fs]
        _add_mounts(self.args, mounts)
        if len(mounts) == 1:
            return fs._lifetime.run(self._run, mounts)
        fs._lifetime.check()
        for other in mounts[1:]:
            _check_partner(fs, other)
        fs._lifetime.run_with([other._lifetime for other in mounts[1:]], functools.partial(self._run, mounts))

    def _run(self, mounts: list[_Mount]) -> None:
        _check_kernel(self.kernel, mounts[0])
        blocks, threads = _shape("grid", self.grid), _shape("block", self.block)
        if math.prod(threads) % LANES or not 0 < math.prod(threads) <= 1024:
            raise ValueError(f"a block is a multiple of {LANES} threads, up to 1024, not {self.block}")
        interrupts = [mount._parts.recovery.interrupts for mount in mounts]
        if math.prod(blocks):
            with host_arrays_as_numpy(self.args) as converted:
                try:
                    self._start(mounts, blocks, threads, converted)
                except KeyboardInterrupt:
                    interrupt([mount._parts.recovery for mount in mounts])
                    raise
        if self.check:
            _raise_remembered(mounts, interrupts)

    def _start(self, mounts: list[_Mount], blocks: Shape, threads: Shape, args: Sequence[Any]) -> None:
        parts, others = mounts[0]._parts, []
        start: Callable[..., None] = parts.backend.launch
        if len(mounts) > 1:
            others = [mount._parts.launches for mount in mounts[1:]]
            if isinstance(parts.backend, Simulator):  # Each has its own memory, where a GPU holds that of all.
                start = functools.partial(start, others=[mount._parts.backend for mount in mounts[1:]])
        arguments = self.kernel, blocks, threads, args, self.stream, self.shared_mem, self.wait
        stream = stream_handle(self.stream)
        parts.launches.run_and_follow(USERS, stream, start, *arguments, waits=self.wait, others=others)


def _add_mounts(values: Sequence[Any], mounts: list[Any]) -> None:
    """Add to a list the mounts that it lacks: those among these values, in their tuples, and of the arrays there."""
    for value in values:
        if not isinstance(value, _MAY_HOLD_A_MOUNT):
            continue
        if isinstance(value, tuple):
            _add_mounts(value, mounts)
        elif isinstance(value, File):
            raise TypeError(f"a kernel cannot take {value!r} itself; pass its fd, and its mount")
        elif (mount := value._file._mount if isinstance(value, Array) else value) not in mounts:
            mounts.append(mount)


def _check_partner(fs: _Mount, other: _Mount) -> None:
    """Raise unless a kernel of one mount can use another."""
    if other._lifetime.is_closed:
        raise ClosedError(f"the kernel's arguments need {other!r}: {other._lifetime.refusal}")
    if other.device != fs.device:
        raise ValueError(f"one kernel cannot use both {fs!r} and {other!r}; mount them on the same device")


def _check_kernel(kernel: Any, fs: _Mount) -> None:
    if isinstance(kernel, RawKernel):
        if fs.device == "sim":
            raise RuntimeError(NEEDS_GPU)
    elif type(kernel).__module__.startswith("numba_cuda_mlir."):
        raise TypeError("launch a kernel of gpufs.mlir.jit as kernel[grid, block](fs, ...), then fs.synchronize()")
    elif not hasattr(kernel, "py_func"):
        kinds = "a kernel made by @cuda.jit, without [grid, block], or a gpufs.RawKernel"
        raise TypeError(f"launch takes {kinds}, not {kernel!r}; {_USAGE}")


def _shape(name: str, value: int | Sequence[int]) -> Shape:
    if type(value) is int and value >= 0:  # The usual case, which takes a tenth as long.
        return value, 1, 1
    try:
        sizes = [operator.index(size) for size in (value if isinstance(value, Sequence) else [value])]
    except TypeError:
        raise TypeError(f"{name} must be a whole number or up to three of them, not {value!r}; {_USAGE}") from None
    if not 1 <= len(sizes) <= 3 or min(sizes) < 0:
        raise ValueError(f"{name} must be up to three sizes, none negative, not {value!r}")
    x, y, z = [*sizes, 1, 1][:3]
    return x, y, z


def _raise_remembered(mounts: list[_Mount], interrupts: list[int]) -> None:
    """Take every mount's error, and raise the first with the others as its notes.

    `interrupts` has each mount's count of Ctrl-Cs from before the launch.
    """
    first = None
    for mount, earlier in zip(mounts, interrupts, strict=True):
        error = mount._parts.completions.take_remembered()
        if not error and mount._parts.recovery.interrupts != earlier:  # The recovery may have dropped the error.
            error = OSError(errno.ECANCELED, "launch: Ctrl-C in another thread cancelled the kernel's calls")
        if error and first:
            first.add_note(f"{mount!r} also had an error: {error}")
        elif error:
            first = error
            if len(mounts) > 1:
                first.add_note(f"This error is of {mount!r}.")
    if first:
        raise first
