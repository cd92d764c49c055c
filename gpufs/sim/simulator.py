"""The `Backend` that needs no GPU.

Kernels take turns, and each runs to its end in one thread, since greenlets cannot change threads. That is never the
main thread, so signal handlers find what they would beside a GPU: a kernel that goes on while they call or raise.
`read` and `write` need no turn.

Each mount has its own simulator. A kernel of several mounts has the turn of each, and takes them in one fixed order.
"""

import contextlib
import ctypes
import functools
import inspect
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpufs.backend import Prepared, Shape
from gpufs.cuda.dry_run import wrong_argument
from gpufs.device.layout import Fs
from gpufs.device.warp.primitives import LANES, WORD_BYTES
from gpufs.sim.arrays import Array, Record
from gpufs.sim.errors import SimulationError, usage
from gpufs.sim.memory import WORDS, Region, Space, check_words, new_bytes, region_of
from gpufs.sim.rebind import Rebinder
from gpufs.sim.scalars import Int32, map_tuple, scalar
from gpufs.sim.scheduler import Launch, Schedule, joined
from gpufs.sim.typed import check_types
from gpufs.sim.warps import Grid
from gpufs.threads import beyond_handlers
from rpc_server.wire.topology import NO_NODE

_DEFAULT_CACHE_BYTES = 16 << 20


@dataclass
class _Run:
    thread: int = 0
    is_abandoned: bool = False  # An exception has ended the wait for it.
    is_interrupted: bool = False  # That was Ctrl-C.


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
        self._turn = threading.Lock()
        self._running: _Run | None = None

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

    def numa_node(self) -> int:
        return NO_NODE

    def allocate(self, size_bytes: int, zeroed_bytes: int) -> int:
        region = region_of(new_bytes(size_bytes, zeroed_bytes), Space.DEVICE)
        self._regions.append(region)
        return region.start

    def share(self, address: int, size_bytes: int, readonly: bool = False) -> int:
        self._regions.append(Region(address, address + size_bytes, Space.HOST, not readonly))
        return address

    def unshare(self, address: int) -> None:
        def remove() -> None:
            for region in [region for region in self._regions if region.start == address]:
                self._regions.remove(region)

        self._in_turn(remove)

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
        others: Sequence["Simulator"] = (),
    ) -> None:
        """Run a kernel to its end, whatever `stream` and `wait` say. The mount has checked its kind and its shape.

        It runs on the `others` too: it reaches their memory, steps their actors, and keeps their own kernels waiting.
        """
        try:
            inspect.signature(kernel.py_func).bind(*args)
        except TypeError:
            advice = "pass each one after grid and block, the mount too, and not in a tuple"
            raise SimulationError(f"{usage(kernel.py_func)} cannot take {len(args)} argument(s); {advice}") from None
        check_types(kernel, args)
        arrays: list[Region] = []
        self._start(kernel, grid, block, [_argument(value, arrays) for value in args], arrays, shared_bytes, others)

    def prepare(self, entry: Any, args: Sequence[Any], warps: int, blocks: int = 0) -> Prepared:
        warps = min(warps, self._resident_blocks)

        def launch(stream: int, words: Sequence[int] = (), arrays: Sequence[Any] = ()) -> None:
            late = iter(words)

            def fill(value: Any) -> Any:
                return map_tuple(fill, value) if isinstance(value, tuple) else next(late) if value is None else value

            regions = [region_of(array, Space.DEVICE) for array in arrays]
            self._start(entry, (warps, 1, 1), (LANES, 1, 1), [*map(fill, args), warps], regions, 0)

        return launch

    def idle_stream(self) -> contextlib.AbstractContextManager[int]:
        return contextlib.nullcontext(0)

    def mark(self, stream: int) -> Callable[[], None]:
        return self.synchronize

    def record(self, stream: int, event: object = None) -> object:
        return self  # Every launch has ended when it returns.

    def has_passed(self, event: object) -> bool:
        return True

    def wait_for_events(self, events: Sequence[object]) -> None:
        """Return at once, since every event has passed."""

    def wait_for(self, stream: int) -> None:
        self.synchronize()

    def synchronize(self) -> None:
        """Wait for the kernel that is running. Ctrl-C ends one that was interrupted before, as it may never end."""
        try:
            if self._turn.locked():
                self._in_turn(lambda: None)
        except KeyboardInterrupt:
            self._end_interrupted()
            raise

    def close(self) -> None:
        self._end_interrupted()
        self._in_turn(self._regions.clear)
        self._rebinder = Rebinder()

    def _words(self, address: int, count: int, storing: bool) -> memoryview:
        if count:
            check_words(self._regions, address, count * WORD_BYTES, Space.DEVICE, storing)
        return WORDS[address // WORD_BYTES : address // WORD_BYTES + count]

    def _in_turn(self, work: Callable[[], None], others: Sequence["Simulator"] = ()) -> None:
        beyond_handlers(functools.partial(_take_turns, _in_fixed_order([self, *others]), work))

    def _end_interrupted(self) -> None:
        if (run := self._running) and run.is_interrupted:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(run.thread), ctypes.py_object(KeyboardInterrupt))

    def _start(
        self,
        kernel: Any,
        shape: Shape,
        block: Shape,
        args: list[Any],
        arrays: list[Region],
        shared_bytes: int,
        others: Sequence["Simulator"] = (),
    ) -> None:
        run, simulators = _Run(), [self, *others]

        def run_to_end() -> None:
            if run.is_abandoned:  # A `synchronize` may have come and gone before this turn.
                return
            try:
                run.thread = threading.get_ident()
                for simulator in simulators:
                    simulator._running = run
                body = functools.partial(self._rebinder.rebuild(kernel.py_func), *args)
                regions = [simulator._regions for simulator in simulators]
                with joined([simulator._schedule for simulator in simulators]) as schedule:
                    grid = Grid(body, _dim3(shape), _dim3(block), shared_bytes, regions, arrays, schedule.clock_ns)
                    Launch(grid, schedule, self._resident_blocks).run()
            finally:
                for simulator in simulators:
                    simulator._running = None

        try:
            self._in_turn(run_to_end, others)
        except KeyboardInterrupt:
            run.is_interrupted = True
            raise
        finally:
            run.is_abandoned = True


def _in_fixed_order(simulators: list[Simulator]) -> list[Simulator]:
    return sorted(simulators, key=id)


def _take_turns(simulators: list[Simulator], work: Callable[[], None]) -> None:
    """Do some work with the turn of each of these."""
    first, *later = simulators
    with first._turn:
        _take_turns(later, work) if later else work()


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
    raise wrong_argument(value)
