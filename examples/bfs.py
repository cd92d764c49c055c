"""Breadth-first search over a CSR graph on disk, as a CUDA C++ kernel. Only the depths are in GPU memory.

The kernel is given `gpufs::Array`s, whose cursors make a node's neighbours plain loads.
"""

import argparse
import sys
from typing import Any

import common
import numpy as np
from numpy.typing import NDArray

import gpufs

SOURCE = r"""
#include <gpufs.cuh>

// TEAM neighbouring threads share a node of the frontier, and list those of its neighbours that no one has reached.
extern "C" __global__ void expand(gpufs::Array<OFFSET> indptr, gpufs::Array<NODE> indices, int *depths,
                                  const int *frontier, int count, int *next, int *next_count) {
  auto offsets = indptr.cursor();
  auto neighbours = indices.cursor();
  const long long thread = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (thread / TEAM >= count) return;
  const int node = frontier[thread / TEAM], depth = depths[node] + 1;
  const long long first = offsets[node], end = offsets[node + 1];
  for (long long edge = first + thread % TEAM; edge < end; edge += TEAM) {
    const int neighbour = neighbours[edge];
    if (depths[neighbour] < 0 && atomicCAS(&depths[neighbour], -1, depth) < 0)
      next[atomicAdd(next_count, 1)] = neighbour;
  }
}
"""
TYPES = {"int32": "int", "int64": "long long"}
THREADS = 128
TEAM = 32


def compile_options(indptr: NDArray[Any], indices: NDArray[Any]) -> tuple[str, ...]:
    return f"-DOFFSET={TYPES[indptr.dtype.name]}", f"-DNODE={TYPES[indices.dtype.name]}", f"-DTEAM={TEAM}"


def search(cupy: Any, kernel: gpufs.RawKernel, graph: tuple[Any, ...], nodes: int, start: int) -> Any:
    """Find each node's depth, or -1, in a launch a level."""
    depths, frontiers = cupy.full(nodes, -1, np.int32), cupy.empty((2, nodes), np.int32)
    depths[start], frontiers[0, 0], count = 0, start, 1
    while count:
        found = cupy.zeros(1, np.int32)
        arguments = *graph, depths, frontiers[0], np.int32(count), frontiers[1], found
        kernel((-(-count * TEAM // THREADS),), (THREADS,), arguments)
        frontiers, count = frontiers[::-1], int(found[0])
    return depths


def reference(indptr: NDArray[Any], indices: NDArray[Any], start: int) -> NDArray[Any]:
    depths, frontier, depth = np.full(len(indptr) - 1, -1, np.int32), np.array([start]), 0
    while frontier.size:
        depths[frontier], depth = depth, depth + 1
        reached, counts = np.zeros(len(depths), bool), indptr[frontier + 1] - indptr[frontier]
        reached[indices[np.repeat(indptr[frontier + 1] - counts.cumsum(), counts) + np.arange(counts.sum())]] = True
        frontier = np.flatnonzero(reached & (depths < 0))
    return depths


def make_graph(folder: str, nodes: int, degree: int) -> list[str]:
    generator, paths = np.random.default_rng(0), [f"{folder}/indptr.npy", f"{folder}/indices.npy"]
    indptr = np.append(0, generator.integers(1, 2 * degree, nodes).cumsum())
    np.save(paths[0], indptr)
    np.save(paths[1], generator.integers(0, nodes, indptr[-1], np.int32))
    return paths


def run(options: argparse.Namespace, folder: str) -> bool:
    paths = options.graph or make_graph(folder, options.nodes, options.degree)
    indptr, indices = common.load_graph(paths)
    nodes = len(indptr) - 1
    if not 0 <= options.start < nodes < 2**31:
        raise ValueError(f"the graph must have node {options.start}, and fewer than 2**31 nodes; it has {nodes}")
    expected = reference(indptr, indices, options.start)
    print(f"graph: {nodes:,} nodes, {len(indices):,} edges; {(expected >= 0).sum():,} within {expected.max()} steps")

    with gpufs.mount("/", cache_size=options.cache_size, readonly=True, device=options.device) as fs:
        if fs.device == "sim":
            raise ValueError("CUDA C++ kernels need a GPU; the simulator runs only Numba's")
        cupy, kernel = common.array_module(fs), gpufs.RawKernel(SOURCE, "expand", compile_options(indptr, indices))
        graph = tuple(fs.array(common.in_mount(path), **common.WAYS[options.way]) for path in paths)
        depths = search(cupy, kernel, graph, nodes, options.start)
        fs.synchronize()  # Raises the errors of the launches.
    return common.verdict(f"gpufs, {options.way}", np.array_equal(depths.get(), expected))


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("bfs", description=__doc__)
    parser.add_argument("--graph", nargs=2, metavar=("INDPTR", "INDICES"), help="CSR .npy files (default: random)")
    parser.add_argument("--start", type=int, default=0, help="the node at depth 0 (default: %(default)s)")
    sizes = {"nodes": (500, 4_000_000, "of the random graph"), "degree": (4, 64, "its nodes' mean")}
    return common.main(run, parser, argv, "cache", **sizes)


if __name__ == "__main__":
    sys.exit(main())
