"""Bringing a mount's GPU state back to rest, after warps gave up their waits part-way through the protocols.

They let go of every frame and lock as they left, so the cache is whole. What they left behind is slots, places in
queues, views, and counts of opens that no descriptor stands for. The descriptors say what is really open.
"""

from typing import cast

import numpy as np
from numpy.typing import NDArray

from gpufs.backend import Backend
from gpufs.device.layout import LINE_BYTES, SET_BYTES, TAKEN, WAYS, Descriptor, Frame, Fs, Inode, Set, State, View
from rpc_server.wire.protocol import Extent

InodeTable = dict[Inode, NDArray[np.int64]]


def reset_rings(backend: Backend, fs: Fs, ticket: int, open_count: int) -> None:
    """It leaves State.FAILED, which keeps other threads' calls out until the server is ready too."""
    state = np.zeros(State.COUNTERS // 8, np.int64)
    state[State.TICKETS // 8 : State.GATES // 8].reshape(-1, LINE_BYTES // 8)[:, :2] = ticket
    state[State.OPEN_COUNT // 8] = open_count
    backend.write(fs.state + State.PROGRESS_NS, state[State.PROGRESS_NS // 8 :])


def inodes_used(backend: Backend, fs: Fs) -> int:
    """No inode from this one on has ever stood for a file."""
    return int(backend.read(fs.state + State.INODE_END, 1)[0])


def read_inodes(backend: Backend, fs: Fs) -> InodeTable:
    """Each field of the inodes that were ever used. They are columns of one table, which is their `base`."""
    count = inodes_used(backend, fs)
    table = backend.read(fs.files, count * Inode.BYTES // 8).reshape(count, Inode.BYTES // 8)
    return {field: table[:, field // 8] for field in Inode if field != Inode.BYTES}


def _end_views(backend: Backend, fs: Fs) -> None:
    """What a writable one covered stays dirty."""
    entries = backend.read(fs.state + State.VIEWS, (State.STREAMS - State.VIEWS) // 8)
    for set_index in np.unique((entries[entries != 0] >> View.FRAME_SHIFT & View.FRAME_MASK) // WAYS).tolist():
        words = fs.frames + set_index * SET_BYTES + WAYS * 8
        backend.write(words, backend.read(words, WAYS) & ~Frame.VIEWS)
        backend.write(fs.sets + set_index * Set.BYTES + Set.VIEWS, np.zeros((Set.BYTES - Set.VIEWS) // 8, np.int64))


def reset(backend: Backend, fs: Fs, inodes: InodeTable, ticket: int, same_server: bool) -> tuple[list[int], int]:
    """No kernel may have run since `inodes` was read. Returns those for the server to hold, and the top version."""
    _end_views(backend, fs)
    descriptors = backend.read(fs.state + State.DESCRIPTORS, fs.max_open)
    is_open = descriptors & Descriptor.OPEN != 0
    descriptors[~is_open] &= ~TAKEN
    backend.write(fs.state + State.DESCRIPTORS, descriptors)

    owners = descriptors >> Descriptor.INODE_SHIFT & Extent.INODE_MASK
    for field, counts in ((Inode.OPENS, is_open), (Inode.WRITERS, is_open & (descriptors & Descriptor.WRITES != 0))):
        inodes[field][:] = np.bincount(owners[counts], minlength=len(inodes[field]))
    held = (inodes[Inode.OPENS] > 0) | (inodes[Inode.DIRTY] > 0) | (inodes[Inode.TRUNCATING] > 0)
    inodes[Inode.EPOCH][inodes[Inode.WRITING] > 0] += 2  # An abandoned write may have landed after a fetch.
    inodes[Inode.FAILURES][held & (inodes[Inode.WRITING] > 0) & (inodes[Inode.WRITERS] == 0)] += 1  # Its close.
    inodes[Inode.OPEN_REFS][:] = held
    inodes[Inode.VIEWS][:] = 0
    if not same_server:
        inodes[Inode.SCRATCH][~held] = 0
    for field in (Inode.WRITING, Inode.WRITTEN_FROM, Inode.WRITTEN_END):
        inodes[field][~held] = 0
    backend.write(fs.files, cast(NDArray[np.int64], inodes[Inode.EPOCH].base))

    reset_rings(backend, fs, ticket, int(is_open.sum()))
    return np.flatnonzero(held).tolist(), int(inodes[Inode.VERSION].max(initial=0))
