"""Rows of arrays that are not one range of one file: shards, and a compressed Zarr array."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numba import cuda

from gpufs.bench.data import pattern, require_words, words_at
from gpufs.bench.harness import Harness
from gpufs.bench.peers import why_missing
from gpufs.bench.results import OURS, Figure, Row, Rows
from gpufs.bench.timing import Timing, in_turns, timed
from gpufs.bench.training.steps import EXPONENT, LARGE, ROW_BYTES, UNIFORM, Meter, Steps, needs_tensors
from rpc_server.wire.cgroups import usable_cpus

SHARDS = 64
CHUNK_BYTES = 1 << 20
_ZARR_IDS = 1 << 16
_ZARR_SHARES = 16, 4  # Of the file's size. By default, half and twice the host's cache of chunks.
_TUNED_CONCURRENCY = 64


@contextlib.contextmanager
def _shards_of(load: Steps) -> Iterator[list[str]]:
    """Write the table as shards, which stay in the host's page cache."""
    rows = -(-load.rows // SHARDS)
    paths = [load.harness.folder / f"part-{number}.npy" for number in range(SHARDS)]

    def save(number: int) -> None:
        count = max(0, min(rows, load.rows - number * rows))
        np.save(paths[number], pattern(number * rows * ROW_BYTES, count * ROW_BYTES).reshape(count, ROW_BYTES // 8))

    try:
        with ThreadPoolExecutor(usable_cpus()) as pool:
            list(pool.map(save, range(SHARDS)))
        yield [path.name for path in paths]
    finally:
        for path in paths:
            path.unlink(missing_ok=True)


@needs_tensors(f"Rows from {SHARDS} shards")
def shards(harness: Harness) -> Rows:
    loads = {"Zipf": Steps(harness, exponent=EXPONENT), "uniform": Steps(harness, exponent=UNIFORM)}
    loads["Zipf"].file()
    with _shards_of(loads["Zipf"]) as names:
        for law, load in loads.items():
            with load.mount() as fs, load.mount() as other, load.warmed(other) as whole, fs.array(names) as joined:
                load.warm(joined.gather, fs)
                ours, one = Meter(load, fs, joined.gather, LARGE), Meter(load, other, whole.gather, LARGE)
                found = in_turns({OURS: ours.run, "from one file": one.run}, harness.repeats)
            first, second = (figure.times(1e6 / ours.steps) for figure in found)
            work = f"A step of {load.fitted(LARGE):,} {law} ids, from {SHARDS} shards"
            yield Row(work, "us", first, peers=[second], hit_rate=ours.hit_rate)


def _values_at(rows: np.ndarray) -> np.ndarray:
    """Rows of 12-bit numbers that look random, so that Zstandard shrinks them only to about half."""
    words = rows[:, None] * (ROW_BYTES // 4) + np.arange(ROW_BYTES // 4)
    mixed = words_at(words)
    return (words_at(mixed ^ mixed >> 29) >> 52 & 0xFFF).astype(np.int32)


def _save_zarr(path: Path, rows: int, zarr: Any) -> Any:
    chunk_rows = min(rows, CHUNK_BYTES // ROW_BYTES)
    shapes = {"shape": (rows, ROW_BYTES // 4), "chunks": (chunk_rows, ROW_BYTES // 4)}
    array = zarr.create_array(path, **shapes, dtype="int32", compressors=zarr.codecs.ZstdCodec(), overwrite=True)

    def save(start: int) -> None:
        array[start : start + 4 * chunk_rows] = _values_at(np.arange(start, min(rows, start + 4 * chunk_rows)))

    with ThreadPoolExecutor(usable_cpus()) as pool:
        list(pool.map(save, range(0, rows, 4 * chunk_rows)))
    return array


def _zarr_rows(harness: Harness, size_bytes: int, zarr: Any) -> Row:
    rows, name = size_bytes // ROW_BYTES, "table.zarr"
    theirs, count = _save_zarr(harness.folder / name, rows, zarr), min(_ZARR_IDS, rows // 4)
    out = cuda.device_array((count, ROW_BYTES // 4), np.int32)
    firsts: dict[str, float] = {}

    def by_zarr(concurrency: int | None, ids: np.ndarray) -> Timing:
        with zarr.config.set({"async.concurrency": concurrency} if concurrency else {}):
            return timed(lambda: out.copy_to_device(theirs.oindex[ids]))

    def run(who: str, gather: Any) -> Timing:
        timing = gather(ids := harness.random.integers(0, rows, count))
        require_words(out.copy_to_host(), _values_at(ids))
        firsts.setdefault(who, count / timing.seconds)
        return timing

    with harness.mount(size_bytes // 10) as fs, fs.array(name) as array:
        ways = {
            OURS: lambda ids: timed(partial(array.gather, cuda.to_device(ids), out), fs),
            "zarr and a copy": partial(by_zarr, None),
            f"the same, {_TUNED_CONCURRENCY} chunks at once": partial(by_zarr, _TUNED_CONCURRENCY),
        }
        found = in_turns({who: partial(run, who, gather) for who, gather in ways.items()}, harness.repeats)
    ours, *peers = (
        replace(figure.rate(count / 1e3), detail=f"first call {firsts.get(figure.name, 0) / 1e3:,.0f}")
        for figure in found
    )
    return Row(f"{count:,} random rows of a Zstd Zarr array of {size_bytes >> 20:,} MiB", "K rows/s", ours, peers=peers)


def zarr_rows(harness: Harness) -> Rows:
    if why := why_missing("zarr"):
        yield Row("Random rows of a Zstd Zarr array", "K rows/s", Figure(detail=f"zarr: {why}"))
        return
    import zarr

    for share in _ZARR_SHARES:
        yield _zarr_rows(harness, harness.size_bytes // share, zarr)
