"""The format of a tuple, and the error for one that is wrong."""

import dataclasses
import errno
import operator
from typing import Any, Literal, NamedTuple

from gpufs.device.entry.integrity import APP_TAG_BYTES
from gpufs.device.warp.polynomials import CRC16, CRC32C, CRC64
from rpc_server.wire.numbers import is_integer

Field = Literal["guard", "app_tag", "ref_tag"]

_LARGEST_BLOCK_BYTES = 1 << 30
_LARGEST_BLOCK_NUMBER = (1 << 64) - 1


class Layout(NamedTuple):
    """A tuple starts with the guard and the application tag, and ends with the reference tag."""

    guard_bits: int
    tuple_bytes: int
    ref_tag_bytes: int

    @property
    def fields(self) -> dict[Field, slice]:
        """The bytes of each field, in the order in which failures are reported."""
        guard_bytes = self.guard_bits // 8
        return {
            "guard": slice(0, guard_bytes),
            "app_tag": slice(guard_bytes, guard_bytes + APP_TAG_BYTES),
            "ref_tag": slice(self.tuple_bytes - self.ref_tag_bytes, self.tuple_bytes),
        }


LAYOUTS = {"crc16": Layout(CRC16, 8, 4), "crc32c": Layout(CRC32C, 16, 8), "crc64": Layout(CRC64, 16, 6)}


def in_range(name: str, value: Any, least: int, most: int) -> int:
    if not is_integer(value):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    number = operator.index(value)
    if not least <= number <= most:
        raise ValueError(f"{name} must be from {least} to {most:{'#x' if most > 9 else 'd'}}, not {number}")
    return number


@dataclasses.dataclass(frozen=True)
class Format:
    """How blocks are protected.

    `block_size` counts a block's data alone. `ref_tag` is the first block's: for type 1 its number, of which a tuple
    holds the low bits. Types 1 and 2 count up from it; type 3 gives it to every block, and does not compare it.
    `app_mask` has the bits of `app_tag` that are compared. With `escapes`, a block is not checked if its tuple's
    application tag is 0xFFFF and, for type 3, its reference tag is all ones too.
    """

    block_size: int = 4096
    guard: Literal["crc16", "crc32c", "crc64"] = "crc32c"
    _: dataclasses.KW_ONLY
    type: Literal[1, 2, 3] = 1
    app_tag: int = 0
    app_mask: int = 0xFFFF
    ref_tag: int = 0
    escapes: bool = True

    def __post_init__(self) -> None:
        if self.guard not in tuple(LAYOUTS):
            raise ValueError(f'guard must be "crc16", "crc32c" or "crc64", not {self.guard!r}')
        largest_ref_tag = _LARGEST_BLOCK_NUMBER if self.type == 1 else 256 ** LAYOUTS[self.guard].ref_tag_bytes - 1
        ranges = {
            "block_size": (1, _LARGEST_BLOCK_BYTES),
            "type": (1, 3),
            "app_tag": (0, 0xFFFF),
            "app_mask": (0, 0xFFFF),
            "ref_tag": (0, largest_ref_tag),
        }
        for name, (least, most) in ranges.items():
            object.__setattr__(self, name, in_range(name, getattr(self, name), least, most))

    @property
    def tuple_size(self) -> int:
        """A tuple's size in bytes: 8 with the CRC16 guard, and otherwise 16."""
        return LAYOUTS[self.guard].tuple_bytes


class IntegrityError(OSError):
    """A block failed its check. The errno is EILSEQ.

    `block` counts from the start of the data. `field` is "guard", "app_tag" or "ref_tag". `actual` is what the tuple
    holds there, and `expected` is the CRC of the block's bytes, or the format's tag for it.
    """

    def __init__(self, block: int, field: Field, expected: int, actual: int) -> None:
        super().__init__(errno.EILSEQ, f"block {block}: its {field} is {actual:#x}, expected {expected:#x}")
        self.block, self.field, self.expected, self.actual = block, field, expected, actual

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.block, self.field, self.expected, self.actual), vars(self)
