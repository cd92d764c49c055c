"""Lanes, warps and blocks: who waits for whom within a block.

A lane is a greenlet. It is running, or in one place: its warp's `ready`, `sleeping` or `at_barrier` list, or one of its
warp's `meetings`; or it has exited. A *meeting* is a collective, such as a ballot, that some lanes have reached. A lane
that must wait adds itself to such a place and switches straight to the next ready lane, so lanes run one after another,
never in lockstep. The last one switches to the scheduler, where `Warp.run_turn` makes the lanes of every complete
meeting ready again. All of this runs on one thread, so nothing is locked.

Progress: each shared access spends the turn's budget, and the lane that finds it spent goes to the back of `ready`, so
a spinning lane starves no other. Lanes that wait for the rest of the warp to stop (sleepers, and callers of
`activemask`) do so for `_PATIENCE_TURNS` at most. A meeting to which no lane can still come is a divergent call.
"""

import itertools
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, cast

from greenlet import getcurrent, greenlet

from gpufs.device.warp.primitives import LANES
from gpufs.sim.errors import SimulationError, locate
from gpufs.sim.memory import NO_REGION, Region

ALL_LANES = (1 << LANES) - 1
_PATIENCE_TURNS = 256

Index = tuple[int, int, int]


@dataclass(eq=False)
class Grid:
    """What all lanes of a launch share."""

    body: Callable[[], object]
    shape: Index
    block_shape: Index
    dynamic_shared_bytes: int
    regions: list[list[Region]]  # Each simulator's own, to which other threads may add.
    arrays: list[Region]
    clock_ns: Callable[[], int]
    constants: dict[int, Region] = field(default_factory=dict)
    device_words: set[int] = field(default_factory=set)  # Addresses that have passed their check.
    host_words: set[int] = field(default_factory=set)


@dataclass(eq=False, frozen=True)
class Collective:
    """An operation for which lanes meet. `combine` maps their values, by lane, to a result that they all get."""

    name: str
    combine: Callable[[dict[int, Any]], Any]
    mask: int = ALL_LANES  # The lanes that must come unless they have exited. With 0, any lanes will do.
    one_line: bool = False  # Whether it is an error for lanes to come from different lines.
    one_stack: bool = False  # Whether it is an error for their callers' lines to differ, too.


class Meeting:
    __slots__ = ("mixed", "result", "site", "values")

    def __init__(self, site: int) -> None:
        self.values: dict[int, Any] = {}
        self.site = site
        self.mixed = False
        self.result: Any = None


class Lane(greenlet):
    __slots__ = ("index", "thread", "warp")
    index: int
    thread: Index
    warp: "Warp"

    def run(self) -> None:
        """Run the kernel each time that the lane is reused. In between, hold no reference to the last launch."""
        cast(greenlet, self.parent).switch()
        while True:
            self.warp.grid.body()
            self._exit().switch()

    def _exit(self) -> greenlet:
        warp = self.warp
        warp.live &= ~(1 << self.index)
        return warp.ready.pop() if warp.ready else warp.scheduler

    def is_live(self) -> bool:
        return bool((self.warp.live >> self.index) & 1)

    def stack(self) -> Iterator[tuple[Any, int]]:
        return traceback.walk_stack(self.gr_frame)


current_lane = cast(Callable[[], Lane], getcurrent)


class SpareLanes:
    """A launch's lanes that have exited, kept for reuse, since making a greenlet costs as much as thirty switches."""

    def __init__(self) -> None:
        self.lanes: list[Lane] = []

    def take(self) -> Lane:
        if self.lanes:
            return self.lanes.pop()
        lane = Lane()
        lane.switch()  # Start it from the scheduler: a greenlet inherits the stack depth of the one that starts it.
        return lane

    def end(self) -> None:
        """Unwind them all. A greenlet that its thread leaves suspended is never freed."""
        while self.lanes:
            self.lanes.pop().throw()


class Warp:
    def __init__(self, block: "Block", number: int, threads: list[Index]) -> None:
        self.block = block
        self.grid = block.grid
        self.number = number
        self.scheduler = getcurrent()
        self.lanes = [self._take_lane(index, thread) for index, thread in enumerate(threads)]
        self.live = (1 << len(threads)) - 1
        self.ready = self.lanes.copy()  # The last runs next.
        self.sleeping: list[Lane] = []
        self.at_barrier: list[Lane] = []
        self.meetings: dict[Collective, Meeting] = {}
        self.budget = 0
        self.sleep_ns = 0
        self.busy_turns = 0
        self.local_arrays: dict[object, Any] = {}
        self.local_regions: list[Region] = []
        self.last_source = self.last_target = NO_REGION
        # What the lanes did, for the scheduler to read and clear.
        self.polled = False  # Looked at a word and left it as it was.
        self.advanced = False  # Did something that an endless wait would not.
        self.copied = False  # Stored bytes, as opposed to a word.

    def _take_lane(self, index: int, thread: Index) -> Lane:
        lane = self.block.spare.take()
        lane.index, lane.thread, lane.warp = index, thread, self
        lane.parent, lane.gr_context = self.scheduler, self.scheduler.gr_context
        return lane

    def regions(self) -> Iterable[Region]:
        grid = self.grid
        return itertools.chain(
            *grid.regions, grid.arrays, self.block.shared_regions, self.local_regions, grid.constants.values()
        )

    def run_turn(self, budget: int) -> None:
        """Run lanes until they have made `budget` shared accesses, or none is ready."""
        ready = self.ready
        self.budget = budget
        self.busy_turns += 1
        if not ready or self.busy_turns > _PATIENCE_TURNS:
            self.busy_turns = 0
            self._finish_meetings()
            ready[:0] = self.sleeping
            self.sleeping.clear()
        while ready and self.budget >= 0:
            ready.pop().switch()
            if not ready:
                self._finish_meetings()
                self.budget -= 1
        if self.meetings and not ready and not self.sleeping:
            raise self._divergence()

    def _finish_meetings(self) -> None:
        for collective, meeting in list(self.meetings.items()):
            if len(meeting.values) < (collective.mask & self.live).bit_count():
                continue
            lanes = [self.lanes[index] for index in meeting.values]
            if (collective.one_stack or (collective.one_line and meeting.mixed)) and not _same_lines(lanes):
                raise self._divergence()
            del self.meetings[collective]
            meeting.result = collective.combine(meeting.values)
            self.ready[:0] = lanes

    def _divergence(self) -> SimulationError:
        return SimulationError(
            f"divergent call: the lanes of a warp wait at different places\n{self.describe()}\n"
            "Make the condition the same for the whole warp. For a range for each lane, use ggather or gscatter."
        )

    def describe(self) -> str:
        """Say where each live lane is, for an error's message."""
        waits = {index: f"wait at {kind.name}" for kind, meeting in self.meetings.items() for index in meeting.values}
        waits |= {lane.index: "wait at syncthreads" for lane in self.at_barrier}
        places: dict[str, list[int]] = {}
        for lane in self.lanes:
            if lane.is_live():
                places.setdefault(f"{waits.get(lane.index, 'spin')}, {locate(lane.stack())}", []).append(lane.index)
        name = f"block {self.block.index}, warp {self.number % len(self.block.warps)}"
        return "\n".join(f"  {name}, lanes {_ranges(lanes)} {place}" for place, lanes in places.items())


class Block:
    def __init__(self, grid: Grid, number: int, index: Index, threads: list[Index], spare: SpareLanes) -> None:
        self.grid = grid
        self.spare = spare
        self.index = index
        self.shared_arrays: dict[object, Any] = {}
        self.shared_regions: list[Region] = []
        self.votes: list[bool] = []
        starts = range(0, len(threads), LANES)
        self.warps = [
            Warp(self, number * len(starts) + start // LANES, threads[start : start + LANES]) for start in starts
        ]

    def open_barrier(self) -> list[Warp]:
        """If every live lane is at the barrier, make them ready and return their warps."""
        if len(self.votes) < sum(warp.live.bit_count() for warp in self.warps):
            return []
        self.votes = []
        for warp in self.warps:
            warp.ready += warp.at_barrier
            warp.at_barrier.clear()
        return [warp for warp in self.warps if warp.live]

    def discard(self) -> None:
        """Unwind the lanes that are still live, and break the cycles that would keep the launch's arrays alive."""
        for warp in self.warps:
            for lane in warp.lanes:
                if lane.is_live():
                    lane.throw()
                elif not lane.dead:
                    self.spare.lanes.append(lane)
                del lane.warp
        self.warps.clear()


def call_path(frame: FrameType | None) -> tuple[int, ...]:
    """Return the bytecode offset of each call that led to a frame. Within one kernel, these identify the calls."""
    offsets = []
    while frame is not None:
        offsets.append(frame.f_lasti)
        frame = frame.f_back
    return tuple(offsets)


def _same_lines(lanes: list[Lane]) -> bool:
    """Tell whether lanes are at the same lines. Equal offsets prove it quickly, but one line may compile twice."""
    offsets = {call_path(lane.gr_frame) for lane in lanes}
    return len(offsets) == 1 or len({tuple((frame.f_code, n) for frame, n in lane.stack()) for lane in lanes}) == 1


def _ranges(numbers: list[int]) -> str:
    runs = [[number for _, number in run] for _, run in itertools.groupby(enumerate(numbers), lambda x: x[1] - x[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


# The rest is called by a running lane.


def yield_point() -> Warp:
    """Let other lanes run, if the turn is spent, before an access that they could see. Return the caller's warp."""
    lane = current_lane()
    warp = lane.warp
    warp.budget -= 1
    if warp.budget < 0:
        warp.ready.insert(0, lane)
        warp.scheduler.switch()
    return warp


def meet(collective: Collective, value: Any) -> Any:
    """Wait for the other lanes of a collective, on behalf of the caller's caller, and return its result."""
    lane = current_lane()
    warp = lane.warp
    site = sys._getframe(2).f_lasti
    meeting = warp.meetings.get(collective)
    if meeting is None:
        meeting = warp.meetings[collective] = Meeting(site)
    elif site != meeting.site:
        meeting.mixed = True
    meeting.values[lane.index] = value
    (warp.ready.pop() if warp.ready else warp.scheduler).switch()
    return meeting.result


def sleep(duration_ns: int) -> None:
    lane = current_lane()
    warp = lane.warp
    if not warp.sleeping or duration_ns < warp.sleep_ns:
        warp.sleep_ns = duration_ns
    warp.sleeping.append(lane)
    (warp.ready.pop() if warp.ready else warp.scheduler).switch()


def barrier(vote: bool) -> list[bool]:
    """Wait for every live lane of the block, and return their votes."""
    lane = current_lane()
    warp = lane.warp
    votes = warp.block.votes
    votes.append(vote)
    warp.at_barrier.append(lane)
    (warp.ready.pop() if warp.ready else warp.scheduler).switch()
    return votes
