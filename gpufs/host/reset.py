"""Bringing a mount's GPU state back to rest, after warps gave up their waits part-way through the protocols.

They let go of every frame and lock as they left, so the cache is whole. What they left behind is slots, places in
queues, views, and counts of opens that no descriptor stands for. The descriptors say what is really open.
"""

from typing import cast

import numpy as np
from numpy.typing import NDArray

from gpufs.device import layout
from gpufs.device.layout import TAKEN, WAYS, WRITES_CELLS, Appending, Descriptor, Frame, Inode, Set, State, View
from gpufs.host.tables import Inodes, Tables


def reset_rings(tables: Tables, ticket: int, open_count: int) -> None:
    """Free every slot and queue. It leaves State.FAILED, which keeps other calls out until the server is ready."""
    state = np.zeros(State.COUNTERS // 8, np.int64)
    state[State.TICKETS // 8 : State.OPENINGS // 8].reshape(-1, layout.LINE_BYTES // 8)[:, :2] = ticket
    state[State.OPEN_COUNT // 8] = open_count
    tables.backend.write(tables.fs.state + State.PROGRESS_NS, state[State.PROGRESS_NS // 8 :])


def _end_views(tables: Tables) -> None:
    """End every view. What a writable one covered stays dirty."""
    backend, fs = tables.backend, tables.fs
    entries = backend.read(fs.state + State.VIEWS, (State.STREAMS - State.VIEWS) // 8)
    for set_index in np.unique((entries[entries != 0] >> View.FRAME_SHIFT & View.FRAME_MASK) // WAYS).tolist():
        words = fs.frames + set_index * layout.SET_BYTES + WAYS * 8
        backend.write(words, backend.read(words, WAYS) & ~Frame.VIEWS)
        backend.write(fs.sets + set_index * Set.BYTES + Set.VIEWS, np.zeros((Set.BYTES - Set.VIEWS) // 8, np.int64))


def reset(tables: Tables, inodes: Inodes, ticket: int, same_server: bool) -> tuple[list[int], int]:
    """Rebuild the counts from `inodes`, as read with no kernel running. Return those to hold, and the top version."""
    backend, fs = tables.backend, tables.fs
    _end_views(tables)
    descriptors = backend.read(fs.state + State.DESCRIPTORS, fs.max_open)
    is_open = descriptors & Descriptor.OPEN != 0
    descriptors[~is_open] &= ~TAKEN
    backend.write(fs.state + State.DESCRIPTORS, descriptors)

    owners = descriptors >> layout.INODE_SHIFT & layout.INODE_MASK
    for field, counts in ((Inode.OPENS, is_open), (Inode.WRITERS, is_open & (descriptors & Descriptor.WRITES != 0))):
        inodes[field][:] = np.bincount(owners[counts], minlength=len(inodes[field]))
    held = (inodes[Inode.OPENS] > 0) | (inodes[Inode.DIRTY] > 0) | (inodes[Inode.TRUNCATING] > 0)
    inodes[Inode.EPOCH][inodes[Inode.WRITING] > 0] += 2  # An abandoned write may have landed after a fetch.
    inodes[Inode.FAILURES][held & (inodes[Inode.WRITING] > 0) & (inodes[Inode.WRITERS] == 0)] += 1  # Its close.
    inodes[Inode.OPEN_REFS][:] = held
    inodes[Inode.VIEWS][:] = 0
    inodes[Inode.APPENDING][inodes[Inode.APPENDING] > 0] = Appending.UNSURE  # The server may no longer have the lock.
    if not same_server:
        inodes[Inode.SCRATCH][~held] = 0
    inodes[Inode.EPOCH][~held] &= ~WRITES_CELLS
    for field in (Inode.WRITING, Inode.APPENDING, Inode.WRITTEN_FROM, Inode.WRITTEN_END, Inode.GRID):
        inodes[field][~held] = 0
    backend.write(fs.inodes, cast(NDArray[np.int64], inodes[Inode.EPOCH].base))

    reset_rings(tables, ticket, int(is_open.sum()))
    return np.flatnonzero(held).tolist(), int(inodes[Inode.VERSION].max(initial=0))
