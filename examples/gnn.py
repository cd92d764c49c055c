"""A graph neural network's first step: sample each node's neighbours, and average their rows of a .npy feature table.

The graph is in GPU memory and the table stays in its file. The sampled ids never leave the GPU, since `Array.gather`
takes them there. Neighbours are drawn with replacement, and a node that has none gets zeros.
"""

import argparse
import sys
from typing import Any

import common
import numpy as np
from numpy.lib.format import open_memmap
from numpy.typing import NDArray

TOLERANCE = 1e-5
MEAN_DEGREE = 8


def aggregate(xp: Any, gather: common.Gather, rows: Any, indptr: Any, indices: Any, seeds: Any, draws: Any) -> Any:
    """One batch. `draws` has a random number for each sample, and `rows` has room for a row for each."""
    first = indptr[seeds][:, None]
    degrees = indptr[seeds + 1][:, None] - first
    sampled = indices[first + draws % xp.maximum(degrees, 1)]
    ids, places = xp.unique(sampled.ravel(), return_inverse=True)  # A popular node is read once.
    gather(ids.astype(np.int64, copy=False), rows[: len(ids)])
    means = rows[places.reshape(draws.shape)].astype(np.float32, copy=False).mean(axis=1)
    return xp.where(degrees > 0, means, np.float32(0))


def reference(
    features: NDArray[Any], indptr: NDArray[Any], indices: NDArray[Any], seeds: NDArray[Any], draws: NDArray[Any]
) -> NDArray[Any]:
    """One batch's means, and the error allowed in each. That is relative to the terms, since they may cancel."""
    degrees = indptr[seeds + 1] - indptr[seeds]
    some = degrees > 0
    rows = features[indices[indptr[seeds[some], None] + draws[some] % degrees[some, None]]]
    result = np.zeros((2, len(seeds), features.shape[1]), np.float32)
    result[0, some] = rows.mean(axis=1, dtype=np.float64)
    result[1, some] = TOLERANCE * np.nan_to_num(abs(rows).max(axis=1))
    return result


def make_features(path: str, nodes: int, width: int) -> str:
    table = open_memmap(path, "w+", np.float32, (nodes, width))
    common.fill(table, lambda generator, count: generator.random((count, width), np.float32))
    return path


def make_graph(nodes: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """A power law: about half of the edges lead to a scattered twentieth of the nodes."""
    generator = np.random.default_rng(2)
    indptr = np.append(0, generator.integers(0, 2 * MEAN_DEGREE + 1, nodes).cumsum())
    ranks = (nodes * generator.random(indptr[-1]) ** 4).astype(np.int64)
    return indptr, generator.permutation(nodes)[ranks]


def run(options: argparse.Namespace, folder: str) -> int:
    path = options.features or make_features(f"{folder}/features.npy", options.nodes, options.width)
    features = common.map_npy(path, 2, "float16", "float32")
    if not features.size:
        raise ValueError(f"{path} is empty")
    nodes, width = features.shape
    indptr, indices = common.load_graph(options.graph, nodes) if options.graph else make_graph(nodes)
    print(f"graph: {nodes:,} nodes, {len(indices):,} edges, {features.nbytes:,} bytes of features")
    print(f"work: {options.batches:,} batches of {options.batch:,} nodes, {options.fanout} neighbours each")

    generator = np.random.default_rng(0)
    seeds = generator.integers(0, nodes, (options.batches, options.batch))
    draws = generator.integers(0, 1 << 62, (*seeds.shape, options.fanout))
    expected = [reference(features, indptr, indices, *batch) for batch in zip(seeds, draws, strict=True)]

    def is_right(results: list[Any]) -> bool:
        pairs = zip(map(common.to_numpy, results), expected, strict=True)
        return all(np.allclose(got, means, 0, allowed, equal_nan=True) for got, (means, allowed) in pairs)

    with (
        common.mount(options, features) as fs,
        fs.array(common.in_mount(path), **common.WAYS[options.way]) as table,
    ):
        xp = common.array_module(fs)
        graph = xp.asarray(indptr), xp.asarray(np.append(indices, 0))  # Nodes without neighbours may look at the end.
        batches = list(zip(xp.asarray(seeds), xp.asarray(draws), strict=True))
        rows = xp.empty((options.batch * options.fanout, width), features.dtype)

        def epoch(gather: common.Gather) -> list[Any]:
            rows.fill(0)
            return [aggregate(xp, gather, rows, *graph, *batch) for batch in batches]

        return common.compare(fs, options.way, features, lambda: epoch(table.gather), epoch, is_right)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("gnn", description=__doc__)
    parser.add_argument("features", nargs="?", help="a 2-D float16 or float32 .npy (default: a temporary, random one)")
    parser.add_argument("--graph", nargs=2, metavar=("INDPTR", "INDICES"), help="CSR .npy files (default: random)")
    return common.main(
        run,
        parser,
        argv,
        nodes=(500, 4_000_000, "rows of the random table"),
        width=(16, 128, "columns of the random table"),
        batches=(2, 4, "batches in a run"),
        batch=(16, 16_384, "nodes in a batch"),
        fanout=(4, 16, "neighbours sampled for each"),
    )


if __name__ == "__main__":
    sys.exit(main())
