"""Applications whose table is the file. Every side runs the same code, and differs only in how it fetches rows.

The models are PyTorch's. Each search of a graph is one CUDA C++ template, and its node is a row of 64 words: the top 16
bits of each are a coordinate of the node, and lower bits name a neighbour.
"""

from functools import partial
from typing import Any

import numpy as np
from numba import cuda

import gpufs
from gpufs.bench.data import Words, require_words, words_at
from gpufs.bench.harness import THREADS, Batch, Fetch, Harness, Workload
from gpufs.bench.peers import cupy, in_memory, pytorch, torch, why_missing
from gpufs.bench.results import OURS, Figure, Row, Rows
from gpufs.bench.timing import Timing, Work, best, timed

_SEARCHES = """
#include <gpufs.cuh>
typedef long long Word;

__device__ Word neighbour(Word word, Word nodes) { return ((word >> 16) & 0xFFFFFFFF) % nodes; }

// A block is one warp, with one query. Each step reads 32 nodes, and goes on to the neighbours of the nearest.
template <class Read>
__device__ void search(Read read, Word nodes, const Word *queries, Word *ids, Word *out, Word steps) {
  const int lane = threadIdx.x;
  Word id = ids[blockIdx.x * 32 + lane];
  for (out += blockIdx.x * 32 * 64; steps--; out += gridDim.x * 32 * 64) {
    read(id, out);
    __syncwarp();
    Word key = lane;  // The distance goes above it.
    for (int axis = 0; axis < 64; ++axis) {
      const Word difference = (out[lane * 64 + axis] >> 48) - queries[blockIdx.x * 64 + axis];
      key += 32 * difference * difference;
    }
    for (int mask = 16; mask; mask /= 2) key = min(key, __shfl_xor_sync(~0u, key, mask));
    id = neighbour(out[key % 32 * 64 + lane], nodes);
  }
  ids[blockIdx.x * 32 + lane] = id;
}

extern "C" __global__ void search_file(
    gpufs::Fs fs, gpufs::Array<Word> file, Word nodes, const Word *queries, Word *ids, Word *out, Word steps) {
  auto read = [&](Word id, Word *rows) { gread_row(fs, file, id, rows + threadIdx.x * 64, 512); };
  search(read, nodes, queries, ids, out, steps);
}

// With no table, the rows are in `out` already.
extern "C" __global__ void search_memory(
    const uint4 *table, Word nodes, const Word *queries, Word *ids, Word *out, Word steps) {
  search([&](Word id, Word *rows) { if (table) copy_rows(table, id, rows); }, nodes, queries, ids, out, steps);
}

// `team` threads share a node. If it has this depth, they give the next to its neighbours that have none.
template <class Words>
__device__ void expand(Words &&words, Word nodes, int *depths, Word depth, Word team) {
  const Word thread = (Word)blockIdx.x * blockDim.x + threadIdx.x, node = thread / team;
  if (node >= nodes || depths[node] != depth) return;
  for (Word edge = thread % team; edge < 64; edge += team)
    if (int &found = depths[neighbour(words[node * 64 + edge], nodes)]; found < 0) found = depth + 1;
}

extern "C" __global__ void expand_file(gpufs::Array<Word> file, Word nodes, int *depths, Word depth, Word team) {
  expand(file.cursor(), nodes, depths, depth, team);
}

extern "C" __global__ void expand_memory(const Word *words, Word nodes, int *depths, Word depth, Word team) {
  expand(words, nodes, depths, depth, team);
}
"""
SOURCE = in_memory.COPY_ROWS + _SEARCHES

_ROW_BYTES, _WIDTH = 512, 64
_QUERIES, _MOST_STEPS = 256, 64
_MOST_NODES = 1 << 21  # Of a breadth-first search.
_BATCHES, _BATCH_NODES, _FANOUT = 4, 16_384, 16
_STEPS, _STEP_IDS, _EMBEDDING_BYTES = 200, 1024, 1024
_LAYERS = (_EMBEDDING_BYTES // 2, 128), (128, 8)


def _words_of(ids: Words) -> Words:
    return words_at(ids[..., None] * _WIDTH + np.arange(_WIDTH))


def _neighbours(ids: Words, nodes: int) -> Words:
    return ((_words_of(ids) >> 16) & 0xFFFFFFFF) % nodes


def visits(random: np.random.Generator, nodes: int, queries: Words, steps: int) -> Words:
    """The ids that `search` must read from a random start, by step, query and lane, worked out without the file."""
    ids = [random.integers(nodes, size=(len(queries), 32))]
    for _ in range(steps - 1):
        lanes = np.square((_words_of(ids[-1]) >> 48) - queries[:, None]).sum(axis=2).argmin(axis=1)
        ids.append(_neighbours(ids[-1][np.arange(len(queries)), lanes], nodes)[:, :32])
    return np.ravel(ids)


def nearest(harness: Harness) -> Rows:
    """Search greedily for each query's nearest node: in one launch, or for the host gather in a launch a step."""
    work, nodes = "Nearest neighbours: a step of 256 queries, pin=True, uncached", harness.size_bytes // _ROW_BYTES
    if why := why_missing("cupy"):
        yield Row(work, "us", Figure(detail=f"CuPy: {why}"))
        return
    module, queries = gpufs.RawModule(SOURCE), harness.random.integers(-(1 << 15), 1 << 15, (_QUERIES, _WIDTH))
    in_file, plain, on_gpu = *map(module.get_function, ("search_file", "search_memory")), cuda.to_device(queries)
    step_ids, shared = _QUERIES * 32, (np.int64(nodes), in_memory.address(on_gpu))
    steps = min(_MOST_STEPS, nodes // step_ids)
    load = Workload(harness, _ROW_BYTES, steps, partial(visits, harness.random, nodes, queries))

    def one_launch(kernel: gpufs.RawKernel, source: tuple[Any, ...], batch: Batch) -> Work:
        ids, count = cuda.to_device(batch.host_ids[:step_ids]), np.int64(len(batch.ids) // step_ids)
        return partial(kernel, (_QUERIES,), (32,), (*source, *shared, ids, batch.out, count))

    def round_trips(fetch: Fetch, batch: Batch) -> Work:
        ids, outs = pytorch.on_gpu(batch.ids)[:step_ids].clone(), pytorch.on_gpu(batch.out).split(step_ids)
        first = np.uintp(0), *shared, np.uintp(ids.data_ptr())

        def run() -> None:
            for out in outs:
                fetch(ids, out)
                plain((_QUERIES,), (32,), (*first, np.uintp(out.data_ptr()), np.int64(1)))

        return run

    by_host = pytorch.seconds(load, partial(pytorch.fetches, round_trips))
    zero_copy = in_memory.pinned_seconds(load, lambda table: {"": partial(one_launch, plain, (table,))})
    harness.data.warm()
    with harness.mount() as fs, load.open(fs, pin=True) as table:
        ours = load.measure(partial(one_launch, in_file, (fs, table)), fs)
    yield Row(work, "us", ours.times(1e6 / steps), peers=[peer.times(1e6 / steps) for peer in (by_host, zero_copy)])


def true_depths(nodes: int) -> Words:
    """Each node's depth from node 0, or -1, worked out without the file."""
    depths, depth = np.where(np.arange(nodes), -1, 0), 0
    while (frontier := np.flatnonzero(depths == depth)).size:
        depth += 1
        for some in np.array_split(frontier, 64):  # To bound the memory.
            found = _neighbours(some, nodes)
            depths[found[depths[found] < 0]] = depth
    return depths


def breadth_first(harness: Harness) -> Rows:
    """Find every node's depth, in a launch a level. Each side gets its best number of threads for a node."""
    nodes = min(harness.size_bytes // _ROW_BYTES, _MOST_NODES)
    if why := why_missing("cupy"):
        yield Row("Breadth-first search", "ms", Figure(detail=f"CuPy: {why}"))
        return
    module, expected = gpufs.RawModule(SOURCE), true_depths(nodes)

    def measure(name: str, graph: Any, fs: gpufs.Mount | None = None, cold: bool = False) -> Figure:
        kernel = module.get_function("expand_memory" if fs is None else "expand_file")

        def search(team: int, depths: Any) -> None:
            depths[0] = depth = 0
            while (depths == depth).any():
                arguments = graph, np.int64(nodes), depths, np.int64(depth), np.int64(team)
                kernel((-(-nodes * team // THREADS),), (THREADS,), arguments)
                depth += 1

        def run(team: int, _: int) -> Timing:
            if fs is not None and cold:
                fs.invalidate()
            timing = timed(partial(search, team, depths := cupy.full(nodes, -1, np.int32)), fs)
            require_words(depths.get(), expected)
            return timing

        runs = {f"teams of {team}": partial(run, team) for team in (1, 4, 32)}
        return best(runs, 1, harness.repeats, name).times(1e3)

    pinned = harness.copy_of_file(cuda.mapped_array, _ROW_BYTES, nodes)
    peer = measure(in_memory.PINNED, in_memory.address(pinned))
    with harness.mount(pinned.nbytes) as fs, fs.array(harness.warm_file(), dtype=np.int64, shape=(-1,)) as array:
        for cache in ("cold", "warm"):
            ours = measure(OURS, array, fs, cold=cache == "cold")
            yield Row(f"Breadth-first search, {cache} cache", "ms", ours, peers=[peer])


def _aggregate(fetch: Fetch, batch: Batch) -> Work:
    """Prepare a graph network's first layer: fetch a batch's distinct neighbours, and average each node's."""
    samples = _BATCH_NODES * _FANOUT
    all_ids, outs = (pytorch.on_gpu(array).split(samples) for array in (batch.ids, batch.out))
    rows = torch.zeros_like(outs[0])

    def work() -> None:
        for ids, out in zip(all_ids, outs, strict=True):
            distinct, places = torch.unique(ids, return_inverse=True)
            fetch(distinct, rows[: len(distinct)])
            torch.index_select(rows, 0, places, out=out).view(torch.float32).unflatten(0, (-1, _FANOUT)).mean(1)

    return work


def gnn(harness: Harness) -> Rows:
    """Aggregate neighbours that follow a power law: about half of them are of a scattered twentieth of the nodes."""
    work, order = "GNN: mean of 16 neighbours", harness.random.permutation(harness.size_bytes // _ROW_BYTES)
    if why := pytorch.why_absent():
        yield Row(work, "ms", Figure(detail=f"PyTorch: {why}"))
        return

    def neighbours(nodes: int) -> Words:
        return order[(len(order) * harness.random.random(nodes * _FANOUT) ** 4).astype(np.int64)]

    load = Workload(harness, _ROW_BYTES, min(_BATCHES * _BATCH_NODES, len(order) // _FANOUT), neighbours)
    by_host = pytorch.seconds(load, partial(pytorch.fetches, _aggregate))
    zero_copy = in_memory.pinned_seconds(load, partial(in_memory.fetches, _aggregate))
    with harness.mount() as fs, load.open(fs, pin=True) as table:
        ours = load.measure(partial(_aggregate, table.gather), fs)
    yield Row(f"{work}, pin=True, uncached", "ms", ours.times(1e3), peers=[by_host.times(1e3), zero_copy.times(1e3)])


def _captured(step: Work) -> Work:
    """A function that replays a step as a CUDA graph."""
    step()  # Libraries set themselves up at their first call, which a graph cannot hold.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return partial(lambda _: graph.replay(), step)  # The step holds the tensors that the graph uses.


def _classify(fetch: Fetch, batch: Batch, in_graph: bool = False) -> Work:
    """Prepare steps that each fetch rows, and replay a graph of two linear layers. The graph may hold the fetch too."""
    all_ids, outs = (pytorch.on_gpu(array).split(_STEP_IDS) for array in (batch.ids, batch.out))
    ids, rows = torch.zeros_like(all_ids[0]), torch.zeros_like(outs[0])
    first, second = (torch.rand(shape, device=ids.device) for shape in _LAYERS)

    def step() -> Any:
        if in_graph:
            fetch(ids, rows)
        return (rows.view(torch.float16).float() @ first).relu() @ second

    replay = _captured(step)

    def work() -> None:
        for new_ids, out in zip(all_ids, outs, strict=True):
            if in_graph:
                ids.copy_(new_ids)
            else:
                fetch(new_ids, rows)
            replay()
            out.copy_(rows)  # To be checked.

    return work


def embedding(harness: Harness) -> Rows:
    """Look up uniform ids through a cache of a quarter of the file, which is cold at each run."""
    work, rows = "Embedding in a CUDA graph: a step of 1,024 ids", harness.size_bytes // _EMBEDDING_BYTES
    if why := pytorch.why_absent():
        yield Row(work, "us", Figure(detail=f"PyTorch: {why}"))
        return
    steps = min(_STEPS, rows // _STEP_IDS)
    load = Workload(harness, _EMBEDDING_BYTES, steps, lambda n: harness.random.integers(rows, size=n * _STEP_IDS))
    peer = pytorch.seconds(load, partial(pytorch.fetches, _classify))
    with harness.mount(harness.size_bytes // 4) as fs, load.open(fs, cache=True) as table:

        def prepare(batch: Batch) -> Work:
            fs.invalidate()
            return _classify(table.gather, batch, in_graph=True)

        ours = load.measure(prepare, fs)
    yield Row(work, "us", ours.times(1e6 / steps), peers=[peer.times(1e6 / steps)])
