"""Bringing a mount's GPU state back to rest, after warps gave up their waits part-way through the protocols.

They let go of every frame and lock as they left, so the cache is whole. What they left behind is slots, places in
queues, and counts of opens that no descriptor stands for. The descriptors say what is really open.
"""

import numpy as np

from gpufs._backend import Backend
from gpufs._settings import Settings
from gpufs.device.layout import LINE_BYTES, TAKEN, Descriptor, Fs, Record, State
from rpc_server.protocol import Extent


def reset_rings(backend: Backend, fs: Fs, ticket: int, open_count: int) -> None:
    state = np.zeros(State.COUNTERS // 8, np.int64)
    state[State.TICKETS // 8 : State.GATES // 8 : LINE_BYTES // 8] = ticket
    state[State.OPEN_COUNT // 8] = open_count
    backend.write(fs.state, state)


def reset(backend: Backend, fs: Fs, settings: Settings) -> tuple[list[int], int]:
    """With no kernel running. Returns the records that the server must hold, and the highest version seen."""
    descriptors = backend.read(fs.state + State.DESCRIPTORS, fs.max_open)
    is_open = descriptors & Descriptor.OPEN != 0
    descriptors[~is_open] &= ~TAKEN
    backend.write(fs.state + State.DESCRIPTORS, descriptors)

    count = settings.geometry.records
    records = backend.read(fs.files, count * Record.BYTES // 8).reshape(count, -1)
    opens = np.bincount(descriptors[is_open] >> Descriptor.RECORD_SHIFT & Extent.RECORD_MASK, minlength=count)
    records[:, Record.OPENS // 8] = opens
    records[:, Record.GRANTS // 8] = opens > 0
    backend.write(fs.files, records)

    reset_rings(backend, fs, settings.first_ticket, int(is_open.sum()))
    return np.flatnonzero(opens).tolist(), int(records[:, Record.VERSION // 8].max())
