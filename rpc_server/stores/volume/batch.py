"""A batch: the rows of one journal record, with their parity and checksums. They need not be consecutive."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rpc_server.stores.volume.band import Band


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
