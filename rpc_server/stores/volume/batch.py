"""A batch: the rows of one journal record, with their parity and checksums. They need not be consecutive."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rpc_server.stores.volume.band import Band
from rpc_server.stores.volume.layout import GROUP_ROWS, Shape
from rpc_server.stores.volume.parity import encode_stripes
from rpc_server.wire.protocol import BLOCK_BYTES, CHECKSUM_BYTES


class Batch(NamedTuple):
    runs: tuple[range, ...]  # Of rows. Each is within one group, and none is empty.
    blocks: np.ndarray  # By member, and then run after run, like the next.
    checksums: np.ndarray

    @staticmethod
    def of(bands: Sequence[Band]) -> "Batch":
        runs = tuple(band.rows for band in bands if band.rows)
        if len(bands) == 1:
            return Batch(runs, bands[0].blocks, bands[0].checksums)
        blocks, checksums = [band.blocks for band in bands], [band.checksums for band in bands]
        return Batch(runs, np.concatenate(blocks, axis=1), np.concatenate(checksums, axis=1))


class Stripe(NamedTuple):
    """New bytes for all of a stripe."""

    number: int
    data: np.ndarray


class Encoder:
    """Makes batches of whole stripes. They share one buffer, since fresh pages would cost more than the encoding."""

    def __init__(self, shape: Shape) -> None:
        self._shape = shape
        self._words = np.array(shape, np.int64)
        self._buffer = np.empty(shape.members * shape.record_rows * BLOCK_BYTES, np.uint8)

    def encode(self, stripes: Sequence[Stripe]) -> Batch:
        """Copy as many stripes as a record holds, or fewer, and encode the copy. The next call overwrites the batch."""
        members, chunk = self._shape.members, self._shape.chunk_blocks
        rows = len(stripes) * chunk
        blocks = self._buffer[: members * rows * BLOCK_BYTES].reshape(members, rows, BLOCK_BYTES)
        checksums = np.empty((members, rows, CHECKSUM_BYTES), np.uint8)
        table = np.array([(number, data.ctypes.data) for number, data in stripes], np.int64)
        encode_stripes(
            self._words.ctypes.data, table.ctypes.data, len(table), blocks.ctypes.data, checksums.ctypes.data
        )
        runs: list[range] = []
        for start in (stripe.number * chunk for stripe in stripes):
            joins_last = runs and runs[-1].stop == start and start % GROUP_ROWS
            runs.append(range(runs.pop().start if joins_last else start, start + chunk))
        return Batch(tuple(runs), blocks, checksums)
