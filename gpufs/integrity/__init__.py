"""T10 protection information and its CRCs, for arrays on a GPU. No mount is needed.

Each block has a *tuple*: a CRC of its bytes, an application tag and a reference tag. A tuple follows its block (DIF)
unless the call is given an array for the tuples alone (DIX).

Wherever a call takes an array, it also takes a list of arrays, which counts as their bytes end to end. Every call runs
after the work that is queued on `stream`, and returns when it is done. After an `IntegrityError`, what the outputs hold
is undefined.
"""

from typing import Any

from gpufs.device.entry.integrity import Job, sum_bytes
from gpufs.device.warp import polynomials
from gpufs.integrity._blocks import Side, protect
from gpufs.integrity._format import Format, IntegrityError, in_range
from gpufs.integrity._segments import Segments
from gpufs.integrity._work import Work

__all__ = ["Format", "IntegrityError", "check", "crc16", "crc32c", "crc64", "insert", "strip", "update"]

_LEAST_WARP_BYTES = 16 << 10  # Joining a warp's CRC to the others' costs about as much as taking it of this many.


def check(data: Any, format: Format, *, tuples: Any = None, stream: Any = None) -> None:
    """Raise `IntegrityError` for the first block whose tuple is wrong."""
    protect(format, _source(data, format, tuples, stream), Side(None, None), stream)


def insert(data: Any, format: Format, *, out: Any = None, tuples: Any = None, stream: Any = None) -> None:
    """Make the tuples of bare blocks.

    `out` gets each block followed by its tuple. With `tuples`, those go there instead, and `out` may be left out.
    """
    target = _target(format, out, "tuples", tuples, stream)
    protect(format, Side(None, Segments("data", data, stream)), target, stream)


def strip(data: Any, format: Format, *, out: Any, tuples: Any = None, stream: Any = None) -> None:
    """Check the blocks as `check` does, and copy them to `out` without their tuples."""
    target = Side(None, Segments("out", out, stream, is_output=True))
    protect(format, _source(data, format, tuples, stream), target, stream)


def update(
    data: Any,
    format: Format,
    new_format: Format,
    *,
    tuples: Any = None,
    out: Any = None,
    out_tuples: Any = None,
    stream: Any = None,
) -> None:
    """Check the blocks, and then `insert` tuples with the tags of `new_format`, into `out` and `out_tuples`.

    A block that escapes its check gets a tuple of all ones, and not a guard that would vouch for it.
    """
    source, target = _source(data, format, tuples, stream), _target(new_format, out, "out_tuples", out_tuples, stream)
    if (new_format.block_size, new_format.guard) != (format.block_size, format.guard):
        raise ValueError("update changes only tags; for another block_size or guard, strip and then insert")
    protect(format, source, target, stream)


def crc16(data: Any, seed: int = 0, *, stream: Any = None) -> int:
    """Return the CRC16-T10DIF. `seed` is the CRC of what came before: `crc16(b, crc16(a)) == crc16([a, b])`."""
    return _crc(polynomials.CRC16, data, seed, stream)


def crc32c(data: Any, seed: int = 0, *, stream: Any = None) -> int:
    """Return the CRC32C. `seed` is the CRC of what came before: `crc32c(b, crc32c(a)) == crc32c([a, b])`."""
    return _crc(polynomials.CRC32C, data, seed, stream)


def crc64(data: Any, seed: int = 0, *, stream: Any = None) -> int:
    """Return the CRC64-NVMe. `seed` is the CRC of what came before: `crc64(b, crc64(a)) == crc64([a, b])`."""
    return _crc(polynomials.CRC64, data, seed, stream)


def _crc(guard: int, data: Any, seed: int, stream: Any) -> int:
    ones = (1 << guard) - 1
    seed, segments = in_range("seed", seed, 0, ones), Segments("data", data, stream)
    if not segments.size_bytes:
        return seed
    work = Work(stream)
    work[Job.GUARD], work[Job.SEED], work[Job.BLOCK_BYTES] = guard, seed, segments.size_bytes
    work.add_series(Job.DATA, segments)
    return work.run(sum_bytes, -(-segments.size_bytes // _LEAST_WARP_BYTES))[0] & ones


def _checked(format: Any) -> Format:
    if not isinstance(format, Format):
        raise TypeError(f"a format must be a gpufs.integrity.Format, not {type(format).__name__}")
    return format


def _source(data: Any, format: Format, tuples: Any, stream: Any) -> Side:
    apart = None if tuples is None else Segments("tuples", tuples, stream)
    return Side(_checked(format), Segments("data", data, stream), apart)


def _target(format: Format, out: Any, tuples_name: str, tuples: Any, stream: Any) -> Side:
    if out is None and tuples is None:
        raise TypeError(f"the new tuples need a place: pass out= to have each after its block, or {tuples_name}=")
    blocks = None if out is None else Segments("out", out, stream, is_output=True)
    apart = None if tuples is None else Segments(tuples_name, tuples, stream, is_output=True)
    return Side(_checked(format), blocks, apart)
