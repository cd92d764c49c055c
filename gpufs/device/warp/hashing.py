"""The library's hash of a word."""

from gpufs.device.warp.linkage import by_lane

HALF_BITS = 31  # A product of two such numbers fits a word.
HALF_MASK = (1 << HALF_BITS) - 1


@by_lane
def mix(value: int) -> int:
    """Hash a word that is not negative. With a single product, values at certain strides would crowd together."""
    mixed = (value & HALF_MASK) * 0x4F1BBCDD + (value >> HALF_BITS) * 0x2545F491
    mixed = ((mixed ^ (mixed >> HALF_BITS)) & HALF_MASK) * 0x6A09E667
    return mixed ^ (mixed >> HALF_BITS)
