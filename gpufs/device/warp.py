"""Small things that a warp does together."""

from gpufs.device.layout import COUNTER_SHARDS, LINE_BYTES, Fs, State
from gpufs.device.linkage import device
from gpufs.device.primitives import (
    LANES,
    Address,
    atomic_add,
    count_bits,
    fence,
    lane_id,
    load_constant,
    shuffle,
    sync_warp,
    warp_id,
)


@device
def leads() -> bool:
    """Per lane. Whether this is the lane that acts for its warp."""
    return lane_id() == 0


@device
def share(value: int) -> int:
    """Per warp. The leader's own value. What the leader acquired, the other lanes then see too."""
    sync_warp()
    return shuffle(value, 0)


@device
def settle() -> None:
    """Per warp. Make any lane's next store or atomic a release of all that the warp has read and written."""
    sync_warp()
    fence()


@device
def rank(lanes: int) -> int:
    """Per lane. How many of these lanes come before this one."""
    return count_bits(lanes & ((1 << lane_id()) - 1))


@device
def total(value: int) -> int:
    """Per warp. The sum of the lanes' own values."""
    distance = LANES // 2
    while distance:
        value += shuffle(value, lane_id() ^ distance)
        distance >>= 1
    return value


@device
def count(fs: Fs, counter: int, amount: int) -> None:
    """Per lane. Add to one of the mount's statistics."""
    atomic_add(fs.state + State.COUNTERS + (warp_id() & (COUNTER_SHARDS - 1)) * LINE_BYTES + counter, amount)


@device
def load_fs(state: Address) -> Fs:
    """Per lane."""
    fields = state + State.FS
    return Fs(
        state,
        load_constant(fields + 8),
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
    )
