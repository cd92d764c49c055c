"""Small things that lanes do together.

A call's *team* is the lanes that make it: all 32 for a warp call, and any for a lane call. Its lowest lane is its
*leader*. Work is dealt out by `place` and `width`, which for a whole warp compile to the lane's number and 32.
"""

from gpufs.device.layout import COUNTER_SHARDS, LINE_BYTES, WHOLE_WARP, Fs, State
from gpufs.device.warp.linkage import device
from gpufs.device.warp.primitives import (
    LANES,
    Address,
    arrived,
    atomic_add,
    count_bits,
    fence,
    first_bit,
    lane_id,
    load_constant,
    match,
    shuffle,
    sync,
    warp_id,
)


@device
def with_team(fs: Fs, team: int) -> Fs:
    """Per lane."""
    return Fs(team, *fs[1:])


@device
def with_own_team(fs: Fs) -> Fs:
    """Per lane. The team of a lane call: those that arrive together with the same mount."""
    return with_team(fs, match(with_team(fs, arrived()), fs.state))


@device
def leader(fs: Fs) -> int:
    """Per lane."""
    return first_bit(fs.team)


@device
def leads(fs: Fs) -> bool:
    """Per lane. Whether this is the lane that acts for its team."""
    return lane_id() == first_bit(fs.team)


@device
def rank(lanes: int) -> int:
    """Per lane. How many of these lanes come before this one."""
    return count_bits(lanes & ((1 << lane_id()) - 1))


@device
def place(fs: Fs) -> int:
    """Per lane. Its rank in its team."""
    return lane_id() if fs.team == WHOLE_WARP else rank(fs.team)


@device
def width(fs: Fs) -> int:
    """Per lane. The size of its team."""
    return count_bits(fs.team)


@device
def without_first(lanes: int, count: int) -> int:
    """Per lane. These lanes less the lowest `count`."""
    for _ in range(count):
        lanes &= lanes - 1
    return lanes


@device
def share(fs: Fs, value: int) -> int:
    """Per team. The leader's own value. What the leader acquired, the other lanes then see too."""
    sync(fs)
    return shuffle(fs, value, first_bit(fs.team))


@device
def release_fence(fs: Fs) -> None:
    """Per team. Make any lane's next store or atomic a release of all that the team has read and written."""
    sync(fs)
    fence()


@device
def sums(fs: Fs, value: int) -> tuple[int, int]:
    """Per team. The sum of the own values of the lanes before this one, and that of all."""
    if fs.team == WHOLE_WARP:
        so_far, distance = value, 1
        while distance < LANES:
            earlier = shuffle(fs, so_far, max(lane_id() - distance, 0))
            so_far += earlier if lane_id() >= distance else 0
            distance <<= 1
        return so_far - value, shuffle(fs, so_far, LANES - 1)
    before = total = 0
    lanes = fs.team
    while lanes:
        before = total if first_bit(lanes) == lane_id() else before
        total += shuffle(fs, value, first_bit(lanes))
        lanes &= lanes - 1
    return before, total


@device
def count(fs: Fs, counter: int, amount: int) -> None:
    """Per lane. Add to one of the mount's statistics."""
    atomic_add(fs.state + State.COUNTERS + (warp_id() & (COUNTER_SHARDS - 1)) * LINE_BYTES + counter, amount)


@device
def load_fs(team: int, state: Address) -> Fs:
    """Per lane."""
    fields = state + State.FS
    return Fs(
        team,
        state,
        load_constant(fields + 16),
        load_constant(fields + 24),
        load_constant(fields + 32),
        load_constant(fields + 40),
        load_constant(fields + 48),
        load_constant(fields + 56),
        load_constant(fields + 64),
        load_constant(fields + 72),
        load_constant(fields + 80),
        load_constant(fields + 88),
        load_constant(fields + 96),
        load_constant(fields + 104),
        load_constant(fields + 112),
        load_constant(fields + 120),
    )
