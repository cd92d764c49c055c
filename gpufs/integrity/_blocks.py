"""The host's side of the kernel `protect_blocks`, which does all of check, insert, strip and update."""

from typing import Any, NamedTuple

from gpufs.device.entry.integrity import APP_TAG_BYTES, Job, Tags, protect_blocks
from gpufs.device.warp.primitives import WORD_BYTES
from gpufs.integrity._format import LAYOUTS, Format, IntegrityError
from gpufs.integrity._segments import Segments
from gpufs.integrity._work import Work


class Side(NamedTuple):
    """What a call reads, or what it writes."""

    format: Format | None  # None for bare blocks. With one and no `tuples`, each tuple follows its block.
    data: Segments | None
    tuples: Segments | None = None

    def stride(self, block_bytes: int) -> int:
        return block_bytes + (self.format.tuple_size if self.format and self.tuples is None else 0)


def protect(format: Format, source: Side, target: Side, stream: Any) -> None:
    """Run the kernel, and raise for the first bad block. `format` gives the block size and the guard of both sides."""
    assert source.data is not None
    blocks, rest = divmod(source.data.size_bytes, source.stride(format.block_size))
    if rest:
        unit = _unit(format, source)
        raise ValueError(f"data has {source.data.size_bytes:,} bytes, which is not a whole number of {unit}")
    layout, work = LAYOUTS[format.guard], Work(stream)
    work[Job.GUARD], work[Job.TUPLE_BYTES], work[Job.REF_TAG_BYTES] = layout
    work[Job.BLOCKS], work[Job.BLOCK_BYTES] = blocks, format.block_size
    _add_side(work, format, blocks, source, (Job.DATA, Job.TUPLES, Job.TAGS))
    _add_side(work, format, blocks, target, (Job.OUT_DATA, Job.OUT_TUPLES, Job.OUT_TAGS))
    masks = _masks(format)
    for index, mask in enumerate(masks):
        work[Job.MASKS + index * WORD_BYTES] = mask
    work[Job.ESCAPE] = _escape(format)
    if blocks and any(findings := work.run(protect_blocks, blocks)):
        raise _failure(format, blocks, findings)


def _unit(format: Format, side: Side) -> str:
    extra = side.stride(format.block_size) - format.block_size
    return f"blocks of {format.block_size:,} bytes" + (f", each with a tuple of {extra}" if extra else "")


def _require_size(segments: Segments, count: int, each_bytes: int, unit: str) -> None:
    if segments.size_bytes != count * each_bytes:
        wanted = f"{count * each_bytes:,}, for {count:,} {unit}"
        raise ValueError(f"{segments.name} has {segments.size_bytes:,} bytes, and must have {wanted}")


def _add_side(work: Work, format: Format, blocks: int, side: Side, fields: tuple[int, int, int]) -> None:
    data, tuples, tags = fields
    stride = side.stride(format.block_size)
    if side.data is not None:
        _require_size(side.data, blocks, stride, _unit(format, side))
        work.add_series(data, side.data, stride)
    if side.format is None:
        return
    if side.tuples is not None:
        _require_size(side.tuples, blocks, format.tuple_size, f"tuples of {format.tuple_size} bytes")
        work.add_series(tuples, side.tuples, format.tuple_size)
    elif side.data is not None:
        work.add_series(tuples, side.data, stride, skip=format.block_size)
    work[tags + Tags.APP], work[tags + Tags.REF_STEP] = side.format.app_tag, int(side.format.type != 3)
    work[tags + Tags.REF_HIGH], work[tags + Tags.REF_LOW] = divmod(side.format.ref_tag, 1 << 32)


def _masks(format: Format) -> bytearray:
    """Return the bits of a tuple that are compared."""
    layout = LAYOUTS[format.guard]
    masks, fields = bytearray(layout.tuple_bytes), layout.fields
    masks[fields["guard"]] = b"\xff" * (layout.guard_bits // 8)
    masks[fields["app_tag"]] = format.app_mask.to_bytes(APP_TAG_BYTES)
    if format.type != 3:
        masks[fields["ref_tag"]] = b"\xff" * layout.ref_tag_bytes
    return masks


def _escape(format: Format) -> int:
    """Return a mask of the bytes of a tuple that, if all are 0xFF, excuse its block from the check."""
    fields = LAYOUTS[format.guard].fields
    spans = [fields["app_tag"], fields["ref_tag"]] if format.type == 3 else [fields["app_tag"]]
    return sum((1 << span.stop) - (1 << span.start) for span in spans) if format.escapes else 0


def _failure(format: Format, blocks: int, findings: list[int]) -> IntegrityError:
    tuples = bytes((word >> 8) & 0xFF for word in findings), bytes(word & 0xFF for word in findings), _masks(format)
    for field, span in LAYOUTS[format.guard].fields.items():
        expected, actual, mask = (int.from_bytes(whole[span]) for whole in tuples)
        if (expected ^ actual) & mask:
            return IntegrityError(blocks - (findings[0] >> 16), field, expected, actual)
    raise AssertionError(f"a block failed in none of its fields: {findings}")
