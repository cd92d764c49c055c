"""Protection information of blocks that are in GPU memory. A rate counts each block's bytes once, and no checksum's."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numba import cuda

from gpufs import integrity
from gpufs.bench.data import require_words
from gpufs.bench.harness import PAGE_BYTES, Harness
from gpufs.bench.results import Row, Rows
from gpufs.bench.timing import Timing, timed
from gpufs.integrity import Format

Titled = tuple[str, Callable[[], Timing]]

_CRC32C = Format(PAGE_BYTES, "crc32c")
_CHECKS = {
    "CRC32C, 4 KiB": _CRC32C,
    "CRC16, 4 KiB": Format(PAGE_BYTES, "crc16"),
    "CRC64, 4 KiB": Format(PAGE_BYTES, "crc64"),
    "CRC16, 512 B": Format(512, "crc16"),
}


def _flip_bit(words: Any, index: int) -> None:
    words[index : index + 1].copy_to_device(np.array([words[index] ^ 1], np.int64))


def _room(harness: Harness, format: Format, with_blocks: bool) -> Any:
    """An array for the checksums of the harness's buffer, alone or between its blocks."""
    block_bytes = format.tuple_size + with_blocks * format.block_size
    return cuda.device_array(harness.size_bytes // format.block_size * block_bytes // 8, np.int64)


def _check(harness: Harness, words: Any, format: Format, tuples: Any = None) -> Timing:
    """Time a check. Then flip a bit of some block, which the same check must find."""
    check = partial(integrity.check, words, format, tuples=tuples)
    timing, blocks, found = timed(check), harness.size_bytes // format.block_size, None
    block = int(harness.random.integers(blocks))
    index = block * (words.size // blocks) + int(harness.random.integers(format.block_size // 8))
    _flip_bit(words, index)
    try:
        check()
    except integrity.IntegrityError as error:
        found = error.block, error.field
    _flip_bit(words, index)
    if found != (block, "guard"):
        raise AssertionError(f"a flipped bit of block {block} was reported as {found}; please report this")
    return timing


def _checks(harness: Harness) -> Iterator[Titled]:
    for name, format in _CHECKS.items():
        protected = _room(harness, format, with_blocks=True)
        integrity.insert(harness.buffer, format, out=protected)
        yield f"Check DIF, {name} blocks", partial(_check, harness, protected, format)
        if format is _CRC32C:
            protected = _room(harness, format, with_blocks=False)
            integrity.insert(harness.buffer, format, tuples=protected)
            yield f"Check DIX, {name} blocks", partial(_check, harness, harness.buffer, format, protected)


def _copies(harness: Harness, order: Any) -> Iterator[Titled]:
    """Yield the runs that copy blocks. Each writes new tags, or to zeroed memory, so none can pass on old work."""
    protected, retagged = (_room(harness, _CRC32C, with_blocks=True) for _ in range(2))
    formats = (replace(_CRC32C, ref_tag=number) for number in itertools.count(1))

    def write(work: Callable[..., None], out: Any) -> Timing:
        format = next(formats)
        timing = timed(lambda: work(format, out=out))
        integrity.check(out, format)
        return timing

    strip = partial(integrity.strip, protected, _CRC32C, out=harness.buffer)
    integrity.insert(harness.buffer, _CRC32C, out=protected)
    yield "Insert DIF, CRC32C, 4 KiB blocks", partial(write, partial(integrity.insert, harness.buffer), retagged)
    yield "Update DIF, CRC32C, 4 KiB blocks", partial(write, partial(integrity.update, protected, _CRC32C), retagged)
    yield "Strip DIF, CRC32C, 4 KiB blocks", partial(harness.time_read, strip, harness.rows(PAGE_BYTES), order)


def _bare_crc(harness: Harness) -> Timing:
    """Time a CRC, and check it against the same in two parts."""
    found: list[int] = []
    timing = timed(lambda: found.append(integrity.crc32c(harness.buffer)))
    cut = int(harness.random.integers(1, harness.buffer.size))
    require_words(found, [integrity.crc32c(harness.buffer[cut:], integrity.crc32c(harness.buffer[:cut]))])
    return timing


def protection(harness: Harness) -> Rows:
    """Time whole calls of `gpufs.integrity`, on all of the harness's buffer."""
    ceiling, order = harness.memory_rate.times(1e-9), cuda.to_device(np.arange(harness.size_bytes // PAGE_BYTES))
    harness.fill(order, harness.rows(PAGE_BYTES))
    bare: list[Titled] = [("CRC32C of one buffer", partial(_bare_crc, harness))]
    for work, run in itertools.chain(_checks(harness), bare, _copies(harness, order)):
        yield Row(work, "GB/s", harness.measure(run).rate(harness.size_bytes / 1e9), ceiling)
