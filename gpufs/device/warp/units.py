"""The primitives by which a lane moves `count` numbers that lie at even steps. Each is aligned to its own size."""

from gpufs.device.values import Address
from gpufs.device.warp.primitives import primitive

# mypy: disable-error-code="empty-body"


@primitive
def copy_units(target: Address, target_step: int, source: Address, source_step: int, count: int, size: int) -> None:
    """Copy units of 1, 2, 4, 8 or 16 bytes."""


@primitive
def convert_units(
    target: Address, target_step: int, source: Address, source_step: int, count: int, target_kind: int, source_kind: int
) -> None:
    """Convert floats from one `sums.Kind` to another, through float32, rounding to the nearest even.

    A value that is too large becomes infinite; or NaN in FLOAT8_E4M3FN, which has no infinity.
    """
