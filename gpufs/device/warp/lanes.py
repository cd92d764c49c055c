"""The primitives by which lanes find their places and exchange values."""

import numpy as np
from numba import cuda

from gpufs.device.layout import WHOLE_WARP, Fs
from gpufs.device.warp.primitives import collective, primitive

# mypy: disable-error-code="empty-body"


@primitive
def lane_id() -> int:
    """This lane's place in its warp."""


@primitive
def warp_id() -> int:
    """This warp's place in the grid."""


@primitive
def grid_threads() -> int: ...


@collective
def arrived() -> int:
    """The lanes that happen to be here together, which are a team from then on."""
    return int(np.int64(cuda.activemask()) & WHOLE_WARP)


@collective
def sync(fs: Fs) -> None:
    """Order the team's memory accesses; no other collective does."""
    cuda.syncwarp(fs.team)


@collective
def ballot(fs: Fs, vote: int) -> int:
    """One bit for each live lane of the team whose per-lane `vote` is not zero. Never negative."""
    return int(np.int64(cuda.ballot_sync(fs.team, vote != 0)) & WHOLE_WARP)


@collective
def shuffle(fs: Fs, value: int, lane: int) -> int:
    """The per-lane `value` of the lane of the team that each lane names."""
    return cuda.shfl_sync(fs.team, np.int64(value), np.int32(lane))


@collective
def match(fs: Fs, value: int) -> int:
    """One bit for each lane of the team whose per-lane `value` is the same as this lane's."""
    return int(np.int64(cuda.match_any_sync(fs.team, np.int64(value))) & WHOLE_WARP)


@collective
def agree(fs: Fs, a: int, b: int, c: int, d: int) -> bool:
    """`sync` a warp, which may have exited lanes, and return whether all 32 gave the same values."""
    sync(fs)
    differ = (a ^ shuffle(fs, a, 0)) | (b ^ shuffle(fs, b, 0)) | (c ^ shuffle(fs, c, 0)) | (d ^ shuffle(fs, d, 0))
    return ballot(fs, differ == 0) == WHOLE_WARP


@primitive
def count_bits(lanes: int) -> int:
    """Count the set bits of a ballot."""


@primitive
def first_bit(lanes: int) -> int:
    """The lowest set bit of a ballot, or -1."""
