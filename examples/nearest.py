"""Search a graph for each query's nearest vectors in an .fbin file, in one launch, where each read picks the next.

A warp keeps a query's *beam*, the nearest nodes so far. It takes the nearest that it has not yet expanded, reads that
node's neighbours with `gread_row`, and merges them in, until none is left. The graph is in GPU memory.

A node in a beam is a *key*, which sorts by distance and then by id: `distance's bits << 32 | id << 1 | expanded`.
Distances are squared, summed in float64 and rounded to float32, so that the order of the sum does not decide a tie.
"""

import argparse
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import common
import numpy as np
from numba import cuda
from numpy.typing import NDArray

from gpufs import gread_row

ALL_LANES = 0xFFFFFFFF
ID_MASK = (1 << 31) - 1
EMPTY = (1 << 63) - 1  # It sorts last, and counts as expanded.
CHECKED_QUERIES = 100
INTRINSIC_DIMENSION = 8
TREES, EDGES_A_TREE, RANDOM_EDGES, LEAF_NODES = 7, 4, 4, 64


@cuda.jit(device=True)
def key_of(node: int, row: Any, query: Any) -> Any:
    total = 0.0
    for axis in range(len(query)):
        difference = np.float64(row[axis]) - query[axis]
        total += difference * difference
    return (np.int64(np.float32(total).view(np.int32)) << 32) | (node << 1)


@cuda.jit(device=True)
def advance(graph: Any, beam: Any, pool: Any, ids: Any) -> bool:
    """Per warp. Merge the keys that start `pool` into `beam`, and set `ids` to what to read next, or return False."""
    lane = cuda.threadIdx.x
    for place in range(lane, len(beam), 32):
        pool[len(ids) + place] = beam[place]
    cuda.syncwarp()
    for place in range(lane, len(pool), 32):
        key, rank = pool[place], 0
        for other in pool:
            rank += other < key
        if key != EMPTY and rank < len(beam):
            beam[rank] = key
    cuda.syncwarp()
    for place in range(len(beam)):
        key, found = beam[place], False
        if key & 1:
            continue
        edges = graph[(key >> 1) & ID_MASK]
        for edge in range(lane, len(ids), 32):
            node, known = edges[edge], False
            for earlier in range(edge):
                known |= edges[earlier] == node
            for other in beam:
                known |= ((other >> 1) & ID_MASK) == node
            ids[edge] = -1 if known else node
            found |= ids[edge] >= 0
        cuda.syncwarp()
        if lane == 0:
            beam[place] = key | 1
        cuda.syncwarp()
        if cuda.any_sync(ALL_LANES, found):
            return True
    return False


@cuda.jit
def search(fs: Any, base: Any, graph: Any, queries: Any, beams: Any, pools: Any, ids: Any, rows: Any) -> None:
    """Search for one query in each block, which is one warp. A lane has a row of `rows` to itself."""
    query, lane, more = cuda.blockIdx.x, cuda.threadIdx.x, True
    row = rows[32 * query + lane]
    while more:
        for edge in range(lane, ids.shape[1], 32):
            node = ids[query, edge]
            was_read = node >= 0 and gread_row(fs, base, node, row) > 0  # `launch` raises a failure.
            pools[query, edge] = key_of(node, row, queries[query]) if was_read else EMPTY
        more = advance(graph, beams[query], pools[query], ids[query])


def distances(rows: NDArray[Any], query: NDArray[Any]) -> NDArray[Any]:
    return np.square(rows.astype(np.float64) - query).sum(axis=-1).astype(np.float32)


def reference(base: NDArray[Any], graph: NDArray[Any], query: NDArray[Any], start: int, width: int) -> list[int]:
    """Make the same search in NumPy, and return the ids of its last beam, padded with -1."""
    beam, seen, expanded = [(distances(base[start], query).item(), start)], {start, -1}, set()
    while (node := next((node for _, node in beam if node not in expanded), None)) is not None:
        new = list(set(graph[node].tolist()) - seen)
        expanded.add(node)
        seen.update(new)
        beam = sorted(beam + list(zip(distances(base[new], query).tolist(), new, strict=True)))[:width]
    return [node for _, node in beam] + [-1] * (width - len(beam))


def recall(base: NDArray[Any], queries: NDArray[Any], found: NDArray[Any]) -> float:
    """The share of the k found that are as near as the k-th nearest by brute force, so that ties count either way."""
    k, nearest = found.shape[1], np.empty((len(queries), 0))
    for block in common.row_blocks(base):
        rows = block.astype(np.float64)
        scores = np.hstack([nearest, np.einsum("ij,ij->i", rows, rows) - 2 * queries @ rows.T])
        nearest = np.partition(scores, min(k, scores.shape[1]) - 1)[:, :k]
    norms = np.square(queries, dtype=np.float64).sum(axis=1, keepdims=True)
    limits = (nearest.max(axis=1, keepdims=True) + norms) * (1 + 1e-6) + 1e-12 * norms
    return float(np.mean((found >= 0) & (distances(base[found], queries[:, None]) <= limits)))


def build_graph(base: NDArray[Any]) -> NDArray[Any]:
    """Link each node to its nearest in a leaf of several random projection trees, and to a few at random."""
    generator, count = np.random.default_rng(2), len(base)
    sample = base[generator.integers(0, count, 1024)]
    centre = sample.mean(axis=0)
    axes = np.linalg.svd(sample - centre, full_matrices=False)[2][:32].T
    points = np.vstack([(block - centre) @ axes for block in common.row_blocks(base)])
    levels = max(1, count // LEAF_NODES).bit_length() - 1

    def tree(generator: np.random.Generator) -> NDArray[Any]:
        leaves = np.resize(np.arange(count), (1, max(EDGES_A_TREE + 1, -(-count >> levels) << levels)))
        for _ in range(levels):
            along = np.einsum("ij,j", points, generator.standard_normal(points.shape[1], np.float32))[leaves]
            halves = np.take_along_axis(leaves, along.argpartition(leaves.shape[1] // 2), 1)
            leaves = halves.reshape(2 * len(leaves), -1)
        edges = np.empty((count, EDGES_A_TREE), np.int32)
        for some in np.array_split(leaves, -(-len(leaves) // 64)):
            near = points[some]
            scores = np.square(near).sum(axis=2)[:, None] - 2 * near @ near.mT
            edges[some] = np.take_along_axis(some[:, None], scores.argsort()[..., 1 : EDGES_A_TREE + 1], 2)
        return edges

    with ThreadPoolExecutor(common.CPUS) as pool:
        near = list(pool.map(tree, generator.spawn(TREES)))
    return np.hstack([*near, generator.integers(0, count, (count, RANDOM_EDGES), np.int32)])


def make_base(path: str, count: int, width: int) -> str:
    """Write points that lie in a subspace of few dimensions, as real embeddings nearly are."""
    np.array([count, width], np.uint32).tofile(path)
    basis = np.random.default_rng(3).standard_normal((INTRINSIC_DIMENSION, width), np.float32)
    base = np.memmap(path, np.float32, "r+", 8, (count, width))
    common.fill(base, lambda random, rows: np.einsum("ij,jk", random.random((rows, len(basis)), np.float32), basis))
    return path


def map_bin(path: str, suffix: str, dtype: Any) -> NDArray[Any]:
    shape = tuple(np.fromfile(path, np.uint32, 2).tolist())
    whole = len(shape) == 2 and 0 < 4 * shape[0] * shape[1] == os.path.getsize(path) - 8 and shape[0] <= ID_MASK
    if not whole or not path.lower().endswith(suffix):
        raise ValueError(f"{path} is not a whole {suffix} file of 1 to {ID_MASK} rows; its header says {shape}")
    array = np.asarray(np.memmap(path, dtype, "r", 8, shape))
    if not all(np.isfinite(block).all() for block in common.row_blocks(array)):
        raise ValueError(f"{path} holds numbers that are not finite")
    return array


def load(options: argparse.Namespace, path: str) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    base = map_bin(path, ".fbin", np.float32)
    if not (0 <= options.start < len(base) and options.k <= min(options.beam, len(base))):
        raise ValueError(f"--start must be one of the {len(base)} nodes, and --k no more than they or --beam")
    if options.queries:
        queries = np.array(map_bin(options.queries, ".fbin", np.float32))
    else:
        queries = base[np.random.default_rng(0).integers(0, len(base), (2, options.batch))].mean(axis=0)
    graph = map_bin(options.graph, ".ibin", np.int32) if options.graph else build_graph(base)
    if (len(graph), queries.shape[1]) != base.shape:
        raise ValueError(f"the graph must have {len(base)} rows and the queries {base.shape[1]} columns, as {path} has")
    common.check_ids(options.graph, graph, -1, len(base))
    return base, queries, graph


def run(options: argparse.Namespace, folder: str) -> bool:
    path = options.base or make_base(f"{folder}/base.fbin", options.nodes, options.width)
    base, queries, graph = load(options, path)
    count, degree = len(queries), graph.shape[1]
    print(f"base: {len(base):,} x {base.shape[1]:,}, {base.nbytes:,} bytes, {degree} edges a node")
    print(f"work: {count:,} queries, with a beam of {options.beam}")

    beams, ids = np.full((count, options.beam), EMPTY), np.full((count, degree), -1)
    pools, rows = np.empty((count, degree + options.beam), np.int64), np.empty((32 * count, base.shape[1]), np.float32)
    ids[:, 0] = options.start
    with common.mount(options, base) as fs, fs.array(common.in_mount(path), **common.WAYS[options.way]) as table:
        fs.launch(search, count, 32, fs, table, np.array(graph), queries, beams, pools, ids, rows)

    checked = slice(None, None, -(-count // CHECKED_QUERIES))
    found = np.where(beams == EMPTY, -1, (beams >> 1) & ID_MASK)[checked]
    expected = [reference(base, graph, query, options.start, options.beam) for query in queries[checked]]
    if is_right := common.verdict(f"gpufs, {options.way}", np.array_equal(found, expected)):
        share = recall(base, queries[checked], found[:, : options.k])
        print(f"recall@{options.k}: {share:.3f} on {len(found)} queries, against brute force")
    return is_right


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("nearest", description=__doc__)
    parser.add_argument("base", nargs="?", help="an .fbin of vectors (default: a temporary, random one)")
    parser.add_argument("--queries", metavar="FILE", help="an .fbin (default: midpoints of random pairs of the base)")
    parser.add_argument("--graph", metavar="FILE", help="an .ibin of neighbours, padded with -1 (default: build one)")
    parser.add_argument("--start", type=int, default=0, help="the node where each search begins (default: 0)")
    return common.main(
        run,
        parser,
        argv,
        way="pin",
        nodes=(500, 1 << 20, "rows of the random base"),
        width=(16, 256, "columns of the random base"),
        batch=(2, 256, "queries to make"),
        beam=(8, 64, "nodes that a search keeps"),
        k=(4, 10, "neighbours that recall counts"),
    )


if __name__ == "__main__":
    sys.exit(main())
