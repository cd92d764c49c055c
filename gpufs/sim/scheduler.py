"""Which warp runs next, and what time it is.

Warps run one at a time, each for a *turn* of some accesses to memory that others can see. A warp of a resident block is
`runnable`, among the `sleepers`, `stalled` (held back on purpose; one at most), or in none of them because it waits at
a barrier or has exited. Between two turns the *actor* may run: a function that plays the host, such as a stepped
server. With one, time is virtual and a seed repeats, unless the kernel also waits for a server that is not stepped.

Progress: turns go to runnable warps at random. One due sleeper joins them every `wake_turns`, so that many pollers
cannot crowd out a warp that has work, or at once if nothing else can run. A stall ends after a bounded number of turns.
A block that ends makes room for the next. A wait that nothing can end is reported as a deadlock.
"""

import contextlib
import heapq
import itertools
import os
import random
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numba.core.errors import TypingError

from gpufs.sim.errors import SimulationError, locate
from gpufs.sim.scalars import Int32
from gpufs.sim.warps import Block, Grid, Index, SpareLanes, Warp

_TURN_NS = 1_000
_LONGEST_SLEEP_NS = 1_000_000  # As on a GPU.
_SHORTEST_NAP_NS = 50_000  # The host cannot sleep for less.
_IDLE_NAP_NS = 200_000
_WAKEUPS_PER_STRETCH = 4
_LONGEST_STALL_TURNS = 2_000
_WAKEUP_TURNS = 16  # What a wakeup with nothing else to run counts for, towards the end of a stall and a deadlock.
_DEADLOCK_TURNS = 20_000
_DEADLOCK_REAL_NS = 3_000_000_000  # In real time, a host thread may yet store the word that a kernel waits for.
_DESCRIBED_WARPS = 8


class Schedule:
    """The state that lasts across launches: the random source, a hash of its choices, the actor and the clock."""

    def __init__(self, seed: int, actor: Callable[[], bool] | None, has_unstepped_server: bool = False) -> None:
        self.random = random.Random(seed)
        self.actor = actor
        self.trace = 0
        self.virtual_ns = 1
        self._ahead_ns = 0  # Of the host's clock, in real time.
        self._has_unstepped_server = has_unstepped_server

    @property
    def is_virtual(self) -> bool:
        return self.actor is not None and not self._has_unstepped_server

    def clock_ns(self) -> int:
        return self.virtual_ns if self.is_virtual else time.monotonic_ns() + self._ahead_ns

    def advance_to(self, time_ns: int) -> None:
        """Move the clock on to a time, unless it is past that."""
        if self.is_virtual:
            self.virtual_ns = max(self.virtual_ns, time_ns)
        else:
            self._ahead_ns = max(self._ahead_ns, time_ns - time.monotonic_ns())


@contextlib.contextmanager
def joined(schedules: Sequence[Schedule]) -> Iterator[Schedule]:
    """Lend the schedule for a kernel of these simulators. The first seeds it, and it steps the actors of all.

    A mount's tables hold times, so its clock must never go back. The joint one starts at the latest, and all go on from
    where it ends.
    """
    if len(schedules) == 1:
        yield schedules[0]
        return
    actors = [schedule.actor for schedule in schedules if schedule.actor]

    def step_all() -> bool:
        return sum(actor() for actor in actors) > 0

    joint = Schedule(schedules[0].random.getrandbits(64), step_all, len(actors) < len(schedules))
    joint.advance_to(max(schedule.clock_ns() for schedule in schedules))
    try:
        yield joint
    finally:
        for schedule in schedules:
            schedule.advance_to(joint.clock_ns())
            schedule.trace = hash((schedule.trace, joint.trace))


class Strategy(NamedTuple):
    """How one launch is scheduled. It is drawn at random, since different bugs show under different schedules."""

    budget_bits: int  # A turn has fewer than 2 ** budget_bits shared accesses, and is most often short.
    stall_chance: float
    actor_chance: float
    wake_turns: int

    @classmethod
    def draw(cls, source: random.Random) -> "Strategy":
        choice = source.choice
        return cls(choice((4, 6, 8)), choice((0, 0.001, 0.01)), choice((0.02, 0.2, 1)), choice((16, 64)))


def _indices(shape: Index) -> "itertools.product[Index]":
    """Iterate over the indices of a shape as (z, y, x), so that x runs fastest."""
    x, y, z = (map(Int32, range(size)) for size in shape)
    return itertools.product(z, y, x)


class Launch:
    def __init__(self, grid: Grid, schedule: Schedule, resident_blocks: int) -> None:
        self._grid = grid
        self._schedule = schedule
        self._strategy = Strategy.draw(schedule.random)
        self._room = resident_blocks
        self._threads = [index[::-1] for index in _indices(grid.block_shape)]
        self._waiting_blocks = enumerate(_indices(grid.shape))
        self._blocks: list[Block] = []
        self._spare = SpareLanes()
        self._runnable: list[Warp] = []
        self._sleepers: list[tuple[int, int, Warp]] = []  # A heap by waking time.
        self._stalled: Warp | None = None
        self._stall_turns = 0
        self._turns = 0
        self._idle_wakeups = 0  # Since bytes last moved, a warp ended or the actor had work.
        self._quiet_turns = 0
        self._quiet_since_ns: int | None = None

    def run(self) -> None:
        try:
            with np.errstate(all="ignore"):
                while self._admit_blocks():
                    self._step_actor()
                    self._run_turn()
        finally:
            for block in self._blocks:
                block.discard()
            self._spare.end()

    def _admit_blocks(self) -> bool:
        """Start as many waiting blocks as there is room for, and return whether any block is resident."""
        while len(self._blocks) < self._room and (waiting := next(self._waiting_blocks, None)):
            number, index = waiting
            block = Block(self._grid, number, index[::-1], self._threads, self._spare)
            self._blocks.append(block)
            for warp in block.warps:
                self._schedule.random.shuffle(warp.ready)
            self._runnable += block.warps
        return bool(self._blocks)

    def _step_actor(self) -> None:
        """Run the actor, at random. It always runs if no warp can, before virtual time jumps."""
        actor = self._schedule.actor
        if actor is None or (self._runnable and self._schedule.random.random() >= self._strategy.actor_chance):
            return
        if actor():
            self._schedule.trace = hash((self._schedule.trace, -1))
            self._idle_wakeups = self._quiet_turns = 0

    def _run_turn(self) -> None:
        schedule, runnable = self._schedule, self._runnable
        self._turns += 1
        if self._stalled or not runnable or self._turns % self._strategy.wake_turns == 0:
            self._wake()
        chance = schedule.random.random
        warp = runnable.pop(int(chance() * len(runnable)))
        budget = int(2 ** (chance() * self._strategy.budget_bits)) - 1
        schedule.trace = hash((schedule.trace, warp.number, budget))
        schedule.virtual_ns += _TURN_NS
        try:
            warp.run_turn(budget)
        except Exception as error:
            _raise_with_place(warp, error)
            raise
        self._requeue(warp)
        self._quiet_turns += 1
        if self._quiet_turns > _DEADLOCK_TURNS:
            self._check_for_deadlock()

    def _requeue(self, warp: Warp) -> None:
        """Put a warp where it belongs after its turn."""
        source = self._schedule.random
        if warp.copied:
            warp.copied = False
            self._idle_wakeups = self._quiet_turns = 0
        if warp.ready:
            if self._stalled is None and source.random() < self._strategy.stall_chance:
                self._stalled, self._stall_turns = warp, source.randrange(_LONGEST_STALL_TURNS)
            else:
                self._runnable.append(warp)
        elif warp.sleeping:
            heapq.heappush(self._sleepers, (self._waking_time_ns(warp), self._turns, warp))
        else:
            self._runnable += warp.block.open_barrier()
            if not warp.live:
                self._retire(warp.block)

    def _retire(self, block: Block) -> None:
        self._idle_wakeups = self._quiet_turns = 0
        self._quiet_since_ns = None
        if not any(warp.live for warp in block.warps):
            self._blocks.remove(block)
            block.discard()

    def _waking_time_ns(self, warp: Warp) -> int:
        """Return when a warp's sleep ends. Virtual sleeps stretch while all is idle, so a timeout takes few polls."""
        stretch = 1 + self._idle_wakeups // _WAKEUPS_PER_STRETCH if self._schedule.is_virtual else 1
        return self._schedule.clock_ns() + min(max(warp.sleep_ns, 0), _LONGEST_SLEEP_NS) * stretch

    def _wake(self) -> None:
        """Make the stalled warp or a sleeper runnable if its time has come, and one of them if nothing else is."""
        runnable, sleepers = self._runnable, self._sleepers
        if self._stalled:
            self._stall_turns -= 1 if runnable else _WAKEUP_TURNS
            if self._stall_turns < 0 or not (runnable or sleepers):
                runnable.append(self._stalled)
                self._stalled = None
        if not runnable:
            self._quiet_turns += _WAKEUP_TURNS
            if not self._stalled:  # A stall is the simulator's doing, and must not make anyone time out.
                self._idle_until(sleepers[0][0])
        elif not sleepers or self._turns % self._strategy.wake_turns or sleepers[0][0] > self._schedule.clock_ns():
            return
        runnable.append(heapq.heappop(sleepers)[-1])

    def _idle_until(self, time_ns: int) -> None:
        schedule = self._schedule
        self._idle_wakeups += 1
        if schedule.is_virtual:
            schedule.advance_to(time_ns)
            return
        nap_ns = min(time_ns - schedule.clock_ns(), _LONGEST_SLEEP_NS)
        if self._idle_wakeups > 4 * (len(self._sleepers) + 4):  # Each sleeper has polled in vain several times.
            nap_ns = max(nap_ns, _IDLE_NAP_NS)
        if nap_ns >= _SHORTEST_NAP_NS:
            time.sleep(nap_ns / 1e9)
        else:
            os.sched_yield()

    def _check_for_deadlock(self) -> None:
        """Raise if, since the last check, no warp has advanced and all that can run have polled."""
        warps = [warp for block in self._blocks for warp in block.warps if warp.live]
        spinning = [warp for warp in warps if warp.ready or warp.sleeping]
        stuck = not any(warp.advanced for warp in warps) and all(warp.polled for warp in spinning)
        for warp in warps:
            warp.advanced = warp.polled = False
        self._quiet_turns = 0
        self._quiet_since_ns = (self._quiet_since_ns or time.monotonic_ns()) if stuck else None
        if self._quiet_since_ns is None:
            return
        if not self._schedule.is_virtual and time.monotonic_ns() - self._quiet_since_ns < _DEADLOCK_REAL_NS:
            return
        lines = ["deadlock: every warp waits for a word that nothing changes"]
        lines += [warp.describe() for warp in spinning[:_DESCRIBED_WARPS]]
        if next(self._waiting_blocks, None):
            lines.append(f"Only {self._room} blocks are resident at once: the others start when these have ended.")
        raise SimulationError("\n".join(lines))


def _raise_with_place(warp: Warp, error: Exception) -> None:
    """If the error came out of a lane, raise it with that lane's name and line."""
    for lane in warp.lanes:
        if lane.dead:
            stack = reversed(list(traceback.walk_tb(error.__traceback__)))
            place = f"in block {warp.block.index}, thread {lane.thread}, at {locate(stack)}"
            if isinstance(error, TypingError):
                raise TypingError(f"{error}\n  {place}") from error
            kind = "" if isinstance(error, SimulationError) else f"{type(error).__name__}: "
            raise SimulationError(f"{kind}{error}\n  {place}") from error
