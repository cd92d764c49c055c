"""Train a recommender whose embedding table is a file, four times the size of the GPU's cache.

The clicks are made up: each item has a hidden appeal, and a basket is clicked if its items' appeal adds up. A few items
are in most baskets, as in real logs. The table ends as an ordinary .npy file. It needs PyTorch.
"""

import argparse
import itertools
import os
import sys
from collections.abc import Iterator

import common
import numpy as np
from rich.progress import Progress

import gpufs

try:
    import torch
    from torch import nn

    from gpufs.torch import Adagrad, EmbeddingBag
except ModuleNotFoundError as error:
    print(f"recommender: {error}; run `pip install torch`", file=sys.stderr)
    sys.exit(2)

CACHE_SHARE = 4
BASKET_ITEMS, HIDDEN = 4, 64
REPORTS = 10

Batch = tuple[torch.Tensor, torch.Tensor]  # A row of items for each basket, and whether it was clicked.


def made_up_clicks(items: int, baskets: int, device: str) -> Iterator[Batch]:
    by_popularity, appeal = torch.randperm(items, device=device), torch.randn(items, device=device)
    while True:
        ranks = ((items + 1) ** torch.rand(baskets, BASKET_ITEMS, device=device)).long() - 1  # About Zipf's law.
        ids = by_popularity[ranks.clamp(max=items - 1)]
        yield ids, (appeal[ids].sum(1) > 0).float()


def train(table: gpufs.Array, batches: Iterator[Batch], steps: int, device: str) -> list[float]:
    """Return the mean loss of each tenth of the steps."""
    embedding = EmbeddingBag(table, mode="sum", trainable=True)
    head = nn.Sequential(nn.Linear(table.shape[1], HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, 1)).to(device)
    optimizers = Adagrad([embedding], lr=0.1, rowwise=True), torch.optim.Adam(head.parameters(), lr=0.01)
    pairs, means = itertools.pairwise(batches), []
    with Progress(transient=True, disable=not sys.stdout.isatty()) as bar:
        task = bar.add_task("Training", total=steps)
        for part in np.array_split(np.arange(steps), min(REPORTS, steps)):
            losses = []
            for (ids, clicks), (next_ids, _) in itertools.islice(pairs, len(part)):
                baskets = embedding(ids)
                embedding.prefetch(next_ids)  # The next step's rows arrive while this one computes.
                loss = nn.functional.binary_cross_entropy_with_logits(head(baskets).squeeze(1), clicks)
                loss.backward()
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
                losses.append(loss.detach())  # `item` would wait for the GPU at each step.
                bar.advance(task)
            means.append(torch.stack(losses).mean().item())
            print(f"step {part[-1] + 1:,}: loss {means[-1]:.3f}")
    return means


def run(options: argparse.Namespace, folder: str) -> bool:
    torch.manual_seed(0)
    folder, name = os.path.split(os.path.abspath(options.table or f"{folder}/table.npy"))
    shape = options.items, options.width
    cache_size = options.cache_size or max(4 * options.items * options.width // CACHE_SHARE, 256 << 10)
    with gpufs.mount(folder, cache_size=cache_size, device=options.device) as fs:
        device = common.torch_device(fs)
        with fs.array(name, mode="x+", dtype=np.float32, shape=shape) as table:  # A new file of zeros.
            print(f"table: {shape[0]:,} x {shape[1]:,}, {table.nbytes:,} bytes; cache: {fs.cache_size:,} bytes")
            losses = train(table, made_up_clicks(options.items, options.batch, device), options.steps, device)
    return common.verdict("the loss fell", losses[-1] < losses[0])


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("recommender", description=__doc__)
    parser.add_argument("table", nargs="?", help="a new .npy file for the table (default: a temporary one)")
    return common.main(
        run,
        parser,
        argv,
        way=None,
        items=(4096, 8_000_000, "rows of the table"),
        width=(64, 64, "columns of the table"),
        steps=(20, 1000, "training steps"),
        batch=(16, 16_384, "baskets in each"),
    )


if __name__ == "__main__":
    sys.exit(main())
