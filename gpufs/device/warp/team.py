"""Small things that lanes do together.

A call's *team* is the lanes that make it: all 32 for a warp call, and any for a lane call. Its lowest lane is its
*leader*. Work is dealt out by `place` and `width`, which for a whole warp compile to the lane's number and 32.
"""

from gpufs.device.layout import COUNTER_SHARDS, LINE_BYTES, WHOLE_WARP, Fs, State
from gpufs.device.warp.atomics import atomic_add
from gpufs.device.warp.lanes import arrived, count_bits, first_bit, lane_id, match, shuffle, sync, warp_id
from gpufs.device.warp.linkage import by_lane, by_team
from gpufs.device.warp.memory import fence
from gpufs.device.warp.primitives import LANES


@by_lane
def with_team(fs: Fs, team: int) -> Fs:
    return Fs(team, *fs[1:])


@by_lane
def with_arrived_team(fs: Fs) -> Fs:
    """Form the team of a lane call: the lanes that arrive together with the same mount."""
    return with_team(fs, match(with_team(fs, arrived()), fs.state))


@by_lane
def leader(fs: Fs) -> int:
    return first_bit(fs.team)


@by_lane
def leads(fs: Fs) -> bool:
    """Whether this is the lane that acts for its team."""
    return lane_id() == first_bit(fs.team)


@by_lane
def rank(lanes: int) -> int:
    """Count those of these lanes that come before this one."""
    return count_bits(lanes & ((1 << lane_id()) - 1))


@by_lane
def place(fs: Fs) -> int:
    """This lane's rank in its team."""
    return lane_id() if fs.team == WHOLE_WARP else rank(fs.team)


@by_lane
def width(fs: Fs) -> int:
    """The number of lanes in the team."""
    return count_bits(fs.team)


@by_lane
def without_first(lanes: int, count: int) -> int:
    """These lanes less the lowest `count`."""
    for _ in range(count):
        lanes &= lanes - 1
    return lanes


@by_team
def broadcast(fs: Fs, value: int) -> int:
    """Give every lane the leader's value. What the leader acquired, the other lanes then see too."""
    sync(fs)
    return shuffle(fs, value, first_bit(fs.team))


@by_team
def release_fence(fs: Fs) -> None:
    """Make any lane's next store or atomic a release of all that the team has read and written."""
    sync(fs)
    fence()


@by_team
def prefix_sum(fs: Fs, value: int) -> tuple[int, int]:
    """Sum a per-lane value over the lanes before this one, and over all."""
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


@by_lane
def count(fs: Fs, counter: int, amount: int) -> None:
    """Add to one of the mount's statistics."""
    atomic_add(fs.state + State.COUNTERS + (warp_id() & (COUNTER_SHARDS - 1)) * LINE_BYTES + counter, amount)
