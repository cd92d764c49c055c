"""Grouping a file's tensors into runs, which are each read at once, and making the tensors that a run fills."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from gpufs.torch.weights.files import WeightsFile

BLOCK_BYTES = 4096
GAP_BYTES = 16 << 10  # A run reads through a gap of up to this size, such as a zip archive's header.

# A tensor that lies in its file as in memory: its start and end there, its name, dtype and shape.
Place = tuple[int, int, str, torch.dtype, tuple[int, ...]]


class Run(NamedTuple):
    """A range of a file, and the tensors in it, in order. The first and the last may reach beyond it."""

    file: WeightsFile
    start: int
    end: int
    places: list[Place]

    @property
    def size_bytes(self) -> int:
        return self.end - self.start


def cut(whole: Run, most_bytes: int) -> Iterator[Run]:
    """Cut a run at wide gaps and overlaps, and so that the blocks which each part touches take at most this size."""
    places: list[Place] = []
    file, first, last, _ = whole
    start = end = limit = 0
    for place in whole.places:
        begin = place[0] if place[0] > first else first
        if places and not (end <= begin <= end + GAP_BYTES and begin < limit):
            yield Run(file, start, end, places)
            places = []
        if not places:
            start, limit = begin, (begin & -BLOCK_BYTES) + most_bytes
        places.append(place)
        end = place[1] if place[1] < last else last
        while end > limit:
            yield Run(file, start, limit, places)
            start, limit, places = limit, limit + most_bytes, [place]
    if places:
        yield Run(file, start, end, places)


class Targets:
    """The tensors of a load. Each has an allocation of its own, made on the current stream when it is first needed."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.tensors: dict[str, torch.Tensor] = {}
        self._gap = self.new_bytes(GAP_BYTES)

    def new_bytes(self, count: int) -> torch.Tensor:
        return torch.empty(count, dtype=torch.uint8, device=self.device)

    def pieces(self, run: Run) -> tuple[list[int], list[torch.Tensor]]:
        """Return the sizes of the pieces that make up a run from end to end, and the bytes that each goes to."""
        sizes, pieces = [], []
        tensors, device, uint8, done, last = self.tensors, self.device, torch.uint8, run.start, run.end
        for start, end, name, dtype, shape in run.places:
            if start > done:
                sizes.append(start - done)
                pieces.append(self._gap[: start - done])
                done = start
            if (tensor := tensors.get(name)) is None:
                tensor = tensors[name] = torch.empty(size=shape, dtype=dtype, device=device)
            piece = tensor.ravel().view(uint8)
            if start < done or end > last:
                end = min(end, last)
                piece = piece[done - start : end - start]
            sizes.append(end - done)
            pieces.append(piece)
            done = end
        return sizes, pieces
