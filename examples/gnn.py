"""A graph neural network's first step: sample each node's neighbours, and average their rows of a .npy feature table.

The graph is in GPU memory and the table stays in its file. The sampled ids never leave the GPU, since `Array.gather`
takes them there. Neighbours are drawn with replacement, and a node that has none gets zeros.
"""

import argparse
import sys
from typing import Any

import common
import numpy as np
from numpy.typing import NDArray

import gpufs

TOLERANCE = 1e-5
MEAN_DEGREE = 8


def aggregate(xp: Any, table: gpufs.Array, rows: Any, indptr: Any, indices: Any, seeds: Any, draws: Any) -> Any:
    """Average one batch. `draws` has a random number for each sample, and `rows` has room for a row for each."""
    first = indptr[seeds][:, None]
    degrees = indptr[seeds + 1][:, None] - first
    sampled = indices[first + draws % xp.maximum(degrees, 1)]
    ids, places = xp.unique(sampled.ravel(), return_inverse=True)  # A popular node is read once.
    table.gather(ids.astype(np.int64, copy=False), rows[: len(ids)])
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


def make_graph(nodes: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Make a power-law graph: about half of the edges lead to a scattered twentieth of the nodes."""
    generator = np.random.default_rng(2)
    indptr = np.append(0, generator.integers(0, 2 * MEAN_DEGREE + 1, nodes).cumsum())
    ranks = (nodes * generator.random(indptr[-1]) ** 4).astype(np.int64)
    return indptr, generator.permutation(nodes)[ranks]


def run(options: argparse.Namespace, folder: str) -> bool:
    path = options.features or common.random_table(f"{folder}/features.npy", options.nodes, options.width)
    features = common.map_npy(path, 2, "float16", "float32")
    nodes, width = features.shape
    indptr, indices = common.load_graph(options.graph, nodes) if options.graph else make_graph(nodes)
    print(f"graph: {nodes:,} nodes, {len(indices):,} edges, {features.nbytes:,} bytes of features")
    print(f"work: {options.batches:,} batches of {options.batch:,} nodes, {options.fanout} neighbours each")

    generator = np.random.default_rng(0)
    seeds = generator.integers(0, nodes, (options.batches, options.batch))
    draws = generator.integers(0, 1 << 62, (*seeds.shape, options.fanout))
    is_right = True
    with common.mount(options, features) as fs, fs.array(common.in_mount(path), **common.WAYS[options.way]) as table:
        xp = common.array_module(fs)
        graph = xp.asarray(indptr), xp.asarray(np.append(indices, 0))  # Nodes without neighbours may look at the end.
        rows = xp.zeros((options.batch * options.fanout, width), features.dtype)
        for batch in zip(seeds, draws, strict=True):
            means = aggregate(xp, table, rows, *graph, *map(xp.asarray, batch))
            fs.synchronize()  # `gather` does not wait, so this raises its errors.
            expected, allowed = reference(features, indptr, indices, *batch)
            is_right &= np.allclose(common.to_numpy(means), expected, 0, allowed, equal_nan=True)
    return common.verdict(f"gpufs, {options.way}", is_right)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("gnn", description=__doc__)
    parser.add_argument("features", nargs="?", help="a 2-D float16 or float32 .npy (default: a temporary, random one)")
    parser.add_argument("--graph", nargs=2, metavar=("INDPTR", "INDICES"), help="CSR .npy files (default: random)")
    return common.main(
        run,
        parser,
        argv,
        way="pin",
        nodes=(500, 4_000_000, "rows of the random table"),
        width=(16, 128, "columns of the random table"),
        batches=(2, 4, "batches to average"),
        batch=(16, 16_384, "nodes in a batch"),
        fanout=(4, 16, "neighbours sampled for each"),
    )


if __name__ == "__main__":
    sys.exit(main())
