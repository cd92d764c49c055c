"""Sorting a caller's bytes: the stripes that they cover whole, and the rows that the rest of them change."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from rpc_server.stores.volume import layout
from rpc_server.stores.volume.layout import Shape


class Update(NamedTuple):
    """New bytes for a range of the volume."""

    offset: int
    data: np.ndarray

    @property
    def end(self) -> int:
        return self.offset + len(self.data)


class Stripe(NamedTuple):
    """New bytes for all of a stripe."""

    number: int
    data: np.ndarray


class Patch(NamedTuple):
    """Consecutive rows of one stripe, and the updates that change every one of them. Each update is a piece."""

    rows: range
    updates: list[Update]


def by_stripe(shape: Shape, updates: Sequence[Update]) -> tuple[list[Stripe], list[Patch]]:
    """Sort updates that do not overlap into the stripes that they cover between them, and patches of other stripes."""
    stripe_bytes, parts = shape.stripe_bytes, dict[int, list[Update]]()
    for offset, data in updates:
        while len(data):
            number, skipped = divmod(offset, stripe_bytes)
            room = stripe_bytes - skipped
            parts.setdefault(number, []).append(Update(offset, data[:room]))
            offset, data = offset + room, data[room:]
    stripes, patches = [], []
    for number, its_parts in sorted(parts.items()):
        sources = [part.data for part in sorted(its_parts, key=lambda part: part.offset)]
        if sum(map(len, sources)) == stripe_bytes:
            stripes.append(Stripe(number, sources[0] if len(sources) == 1 else np.concatenate(sources)))
        else:
            patches += _patches(shape, its_parts)
    return stripes, patches


def _patches(shape: Shape, updates: Sequence[Update]) -> list[Patch]:
    """Group one stripe's updates by the runs of rows that they change."""
    patches: list[Patch] = []
    for rows, updates_of_rows in sorted(_by_piece(shape, updates), key=lambda patch: patch.rows.start):
        if patches and rows.start <= patches[-1].rows.stop:
            last = patches.pop()
            rows = range(last.rows.start, max(last.rows.stop, rows.stop))
            updates_of_rows = last.updates + updates_of_rows
        patches.append(Patch(rows, updates_of_rows))
    return patches


def _by_piece(shape: Shape, updates: Sequence[Update]) -> Iterator[Patch]:
    for update in updates:
        while len(update.data):
            yield (patch := first_patch(shape, update))
            update = Update(patch.updates[0].end, update.data[len(patch.updates[0].data) :])


def first_patch(shape: Shape, update: Update) -> Patch:
    """Return the patch for the longest piece that starts an update."""
    piece = layout.first_piece(shape, update.offset, len(update.data))
    return Patch(piece.rows, [Update(update.offset, update.data[: piece.length])])


def have_overlap(updates: Sequence[Update]) -> bool:
    ordered = sorted(updates, key=lambda update: update.offset)
    return any(first.end > second.offset for first, second in itertools.pairwise(ordered))
