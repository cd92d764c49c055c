"""A whole recommender's training step, with its table in a file and with the same table in GPU memory.

The model is MLPerf's DLRM for Criteo, with the batch that each of eight GPUs has there. Its 26 features share the one
table. Both sides run it eagerly under bfloat16 autocast, from the same weights and on the same batches.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gpufs
from gpufs.bench.harness import Harness
from gpufs.bench.peers import torch
from gpufs.bench.results import OURS, Row, Rows
from gpufs.bench.timing import Timing, in_turns, timed
from gpufs.bench.training.steps import needs_tensors
from gpufs.bench.training.twin import WIDTH, Twin, opened

_SAMPLES, _DENSE_FEATURES, _SPARSE_FEATURES = 8192, 13, 26
_BOTTOM, _TOP = (512, 256, WIDTH), (1024, 1024, 512, 256, 1)
_DENSE_RATE, _TABLE_RATE = 0.1, 24.0
_WATCHED_ROWS = 1024  # The hottest, which change the most.
_DRIFT = 0.25  # Of the largest change. The sides sum in different orders, and bfloat16 magnifies that.


class _Batch(NamedTuple):
    dense: Any
    ids: Any
    clicks: Any


def _layers(*widths: int) -> Any:
    """Linear layers, with a ReLU between each two."""
    pairs = [(torch.nn.Linear(*shape), torch.nn.ReLU()) for shape in itertools.pairwise(widths)]
    return torch.nn.Sequential(*itertools.chain(*pairs))[:-1]


class _Model:
    def __init__(self, embedding: Any, table_optimizer: Any, device: Any) -> None:
        torch.manual_seed(0)
        vectors = _SPARSE_FEATURES + 1
        rows, columns = torch.tril_indices(vectors, vectors, -1, device=device)
        self._pairs, self._embedding = rows * vectors + columns, embedding
        self._bottom = _layers(_DENSE_FEATURES, *_BOTTOM).to(device)
        self._top = _layers(WIDTH + len(self._pairs), *_TOP).to(device)
        dense_optimizer = torch.optim.SGD([*self._bottom.parameters(), *self._top.parameters()], _DENSE_RATE)
        self._optimizers = table_optimizer, dense_optimizer
        self.last_rows: Any = None

    def _logits(self, dense: Any, rows: Any) -> Any:
        own = self._bottom(dense).relu()
        vectors = torch.cat([own[:, None], rows.to(own.dtype)], 1)
        products = torch.bmm(vectors, vectors.mT).flatten(1).index_select(1, self._pairs)
        return self._top(torch.cat([own, products], 1)).squeeze(1)

    def train(self, batches: Sequence[_Batch], prefetch: bool = False) -> None:
        """Take a step for each batch but the last, which only has its rows prefetched."""
        for batch, following in itertools.pairwise(batches):
            rows = self._embedding(batch.ids)
            if prefetch:
                self._embedding.prefetch(following.ids)
            with torch.autocast(rows.device.type, torch.bfloat16):
                loss = torch.nn.functional.binary_cross_entropy_with_logits(
                    self._logits(batch.dense, rows), batch.clicks
                )
            loss.backward()
            for optimizer in self._optimizers:
                optimizer.step()
                optimizer.zero_grad()
        self.last_rows = rows.detach()


class _Race:
    """Our model and one over the twin, which takes each run's steps after it."""

    def __init__(self, twin: Twin, fs: gpufs.Mount, table: gpufs.Array) -> None:
        from gpufs.torch import SGD, Embedding  # PyTorch is optional.

        self._twin, self._fs, device = twin, fs, twin.table.device
        self.samples = max(1, twin.law.fitted(_SAMPLES * _SPARSE_FEATURES) // _SPARSE_FEATURES)
        self.steps = twin.law.in_a_run(self.samples * _SPARSE_FEATURES)
        in_file = Embedding(table, trainable=True)
        in_memory = torch.nn.Embedding.from_pretrained(twin.table, freeze=False, sparse=True)
        self._ours = _Model(in_file, SGD([in_file], _TABLE_RATE), device)
        self._theirs = _Model(in_memory, torch.optim.SGD(in_memory.parameters(), _TABLE_RATE), device)
        self._watched = twin.law.by_rank[:_WATCHED_ROWS]
        self._at_first = twin.table[self._watched]
        self._batches = [self._draw()]

    def _draw(self) -> _Batch:
        law = self._twin.law
        noise = torch.rand((self.samples, _DENSE_FEATURES + 1), device=law.device)
        ids = law.draw(self.samples * _SPARSE_FEATURES).view(self.samples, -1)
        return _Batch(noise[:, 1:].contiguous(), ids, noise[:, 0].round())

    def _run_ours(self, prefetch: bool) -> Timing:
        self._batches = [self._batches[-1], *(self._draw() for _ in range(self.steps))]
        return timed(lambda: self._ours.train(self._batches, prefetch), self._fs)

    def _run_theirs(self) -> Timing:
        timing, twin = timed(lambda: self._theirs.train(self._batches)), self._twin
        change = float((twin.table[self._watched] - self._at_first).abs().max())
        twin.tolerance = max(twin.tolerance, _DRIFT * change)
        twin.require(self._ours.last_rows, self._theirs.last_rows)
        return timing

    def runs(self, prefetch: bool) -> dict[str, Callable[[], Timing]]:
        return {OURS: lambda: self._run_ours(prefetch), "the table in GPU memory": self._run_theirs}


@needs_tensors("A recommender's step")
def dlrm(harness: Harness) -> Rows:
    twin = Twin(harness)
    with opened(twin) as (fs, table):
        race = _Race(twin, fs, table)
        warm_ups = -(-twin.law.rows // (race.steps * race.samples * _SPARSE_FEATURES))
        for prefetch, way in ((True, "with prefetch"), (False, "without prefetch")):
            figures = in_turns(race.runs(prefetch), harness.repeats, warm_ups if prefetch else 1)
            ours, theirs = (figure.times(1e6 / race.steps) for figure in figures)
            yield Row(f"A DLRM's step of {race.samples:,} samples of {_SPARSE_FEATURES} ids, {way}", "us", ours, theirs)
