"""The `Backend` that needs no GPU.

A kernel runs on the thread that launched it, under `_idle`, so launches take turns. `_launch` is the kernel that has
started and not ended. It outlives a call only after an interrupt, and then only its own thread can resume it, since
greenlets cannot change threads: other threads wait until that one has. `read` and `write` take no lock.
"""

import contextlib
import functools
import inspect
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpufs.backend import Shape
from gpufs.device.layout import Fs
from gpufs.device.warp.primitives import LANES, WORD_BYTES
from gpufs.sim.arrays import Array, Record
from gpufs.sim.errors import SimulationError, usage
from gpufs.sim.memory import WORDS, Region, Space, check_words, new_bytes, region_of
from gpufs.sim.rebind import Rebinder
from gpufs.sim.scalars import Int32, map_tuple, scalar
from gpufs.sim.scheduler import Launch, Schedule
from gpufs.sim.warps import Grid

_DEFAULT_CACHE_BYTES = 16 << 20
_ADVICE: dict[type, str] = {
    str: "; for a path, pass gpufs.paths([path])[0]",
    list: "; pass np.array(values), or gpufs.paths(names)",
}


class Simulator:
    """Runs `@cuda.jit` kernels on the CPU, in an order drawn from `seed`, `resident_blocks` blocks at a time.

    `actor` is one step of an in-process server, and returns whether it did anything. With one, time is virtual and the
    seed replays a run exactly.
    """

    name = "simulator"

    def __init__(self, seed: int = 0, resident_blocks: int = 4, actor: Callable[[], bool] | None = None) -> None:
        if resident_blocks < 1:
            raise ValueError(f"at least one block must be resident, not {resident_blocks}")
        self._resident_blocks = resident_blocks
        self._schedule = Schedule(seed, actor)
        self._rebinder = Rebinder()
        self._regions: list[Region] = []
        self._idle = threading.Condition()
        self._launch: Launch | None = None
        self._launcher = threading.get_ident()

    @property
    def actor(self) -> Callable[[], bool] | None:
        return self._schedule.actor

    @actor.setter
    def actor(self, actor: Callable[[], bool] | None) -> None:
        self._schedule.actor = actor

    @property
    def trace(self) -> int:
        """A digest of every turn so far: equal for two runs only if they were scheduled alike."""
        return self._schedule.trace

    def default_cache_bytes(self) -> int:
        return _DEFAULT_CACHE_BYTES

    def allocate(self, size_bytes: int, zeroed_bytes: int) -> int:
        region = region_of(new_bytes(size_bytes, zeroed_bytes), Space.DEVICE)
        self._regions.append(region)
        return region.start

    def share(self, address: int, size_bytes: int, readonly: bool = False) -> int:
        self._regions.append(Region(address, address + size_bytes, Space.HOST, not readonly))
        return address

    def unshare(self, address: int) -> None:
        with self._own_turn():
            self._regions[:] = [region for region in self._regions if region.start != address]

    def read(self, address: int, count: int) -> NDArray[np.int64]:
        return np.array(self._words(address, count, storing=False), np.int64)

    def write(self, address: int, words: NDArray[np.int64]) -> None:
        flat = np.ascontiguousarray(words, np.int64).reshape(-1)
        self._words(address, len(flat), storing=True)[:] = flat.data.cast("B").cast("q")

    def launch(
        self,
        kernel: Any,
        grid: Shape,
        block: Shape,
        args: Sequence[Any],
        stream: Any = None,
        shared_bytes: int = 0,
        wait: bool = True,
    ) -> None:
        """Run a kernel to its end, whatever `stream` and `wait` say. The mount has checked its kind and its shape."""
        try:
            inspect.signature(kernel.py_func).bind(*args)
        except TypeError:
            advice = "pass each one after grid and block, the mount too, and not in a tuple"
            raise SimulationError(f"{usage(kernel.py_func)} cannot take {len(args)} argument(s); {advice}") from None
        arrays: list[Region] = []
        self._start(kernel, grid, block, [_argument(value, arrays) for value in args], arrays, shared_bytes)

    def launch_library(
        self, entry: Any, args: Sequence[Any], warps: int, stream: int, groups: int = 1, arrays: Sequence[Any] = ()
    ) -> None:
        warps = min(warps, self._resident_blocks)
        regions = [region_of(array, Space.DEVICE) for array in arrays]
        self._start(entry, (groups * warps, 1, 1), (LANES, 1, 1), [*args, warps], regions, 0)

    def idle_stream(self) -> contextlib.AbstractContextManager[int]:
        return contextlib.nullcontext(0)

    def mark(self, stream: int) -> Callable[[], None]:
        return self.synchronize

    def wait_for(self, stream: int) -> None:
        self.synchronize()

    def synchronize(self) -> None:
        with self._own_turn():
            self._finish()

    def close(self) -> None:
        with self._own_turn():
            self._end()
            self._regions.clear()
            self._rebinder = Rebinder()

    def _words(self, address: int, count: int, storing: bool) -> memoryview:
        if count:
            check_words(self._regions, address, count * WORD_BYTES, Space.DEVICE, storing)
        return WORDS[address // WORD_BYTES : address // WORD_BYTES + count]

    @contextlib.contextmanager
    def _own_turn(self) -> Iterator[None]:
        with self._idle:
            self._idle.wait_for(lambda: self._launch is None or self._launcher == threading.get_ident())
            yield

    def _start(
        self, kernel: Any, shape: Shape, block: Shape, args: list[Any], arrays: list[Region], shared_bytes: int
    ) -> None:
        with self._own_turn():
            self._finish()
            body = functools.partial(self._rebinder.rebuild(kernel.py_func), *args)
            schedule = self._schedule
            grid = Grid(body, _dim3(shape), _dim3(block), shared_bytes, self._regions, arrays, schedule.clock_ns)
            self._launcher = threading.get_ident()
            self._launch = Launch(grid, schedule, self._resident_blocks)
            self._finish()

    def _finish(self) -> None:
        """Run the launch, if there is one, to its end. Only an interrupt between two turns leaves it resumable."""
        launch = self._launch
        if launch is None:
            return
        resumable = False
        try:
            with _deferred_interrupts() as interrupts, np.errstate(all="ignore"):
                while launch.admit_blocks():
                    try:
                        while interrupts:
                            interrupts.pop()()
                        launch.step_actor()
                    except KeyboardInterrupt:
                        resumable = True
                        raise
                    launch.run_turn()
        finally:
            if not resumable:
                self._end()

    def _end(self) -> None:
        launch, self._launch = self._launch, None
        self._idle.notify_all()
        if launch is not None:
            launch.discard()


@contextlib.contextmanager
def _deferred_interrupts() -> Iterator[list[Callable[[], object]]]:
    """Hold SIGINT's handler back, as a call in the list. A second signal is not held: a lane may never end its turn."""
    pending: list[Callable[[], object]] = []
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield pending
        return

    def defer(number: int, frame: Any) -> None:
        if pending:
            pending.pop()()
        else:
            pending.append(functools.partial(handler, number, None))

    signal.signal(signal.SIGINT, defer)
    try:
        yield pending
    finally:
        signal.signal(signal.SIGINT, handler)
        while pending:
            pending.pop()()


def _dim3(shape: Shape) -> Shape:
    return Int32(shape[0]), Int32(shape[1]), Int32(shape[2])


def _argument(value: Any, arrays: list[Region]) -> Any:
    """What the kernel gets for a host value. The regions of arrays are added to `arrays`."""
    if hasattr(type(value), "_device_view"):
        view = value._device_view()
        return view if isinstance(view, Fs) else scalar(view)
    if isinstance(value, np.ndarray) and value.dtype.isnative and not value.dtype.hasobject:
        arrays.append(region_of(value, Space.DEVICE))
        return Array(np.asarray(value), arrays[-1])
    if isinstance(value, np.void):
        holder = _argument(np.array([value]), arrays)
        return Record(holder.data[0], holder.region)
    if isinstance(value, tuple):
        return map_tuple(lambda item: _argument(item, arrays), value)
    if value is None or isinstance(value, int | float | complex | np.number | np.bool_):
        return scalar(value)
    kind = type(value).__name__ + ("; pass its fd" if hasattr(type(value), "fd") else _ADVICE.get(type(value), ""))
    raise TypeError(f"a simulated kernel takes NumPy arrays, numbers, tuples, mounts and their arrays, not {kind}")
