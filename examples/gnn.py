"""Train GraphSAGE with PyTorch Geometric, on node features that stay in a .npy file.

A `NeighborLoader` samples each batch's subgraph, and `gpufs.pyg.FeatureStore` brings its nodes' rows to the GPU. With
no labels given, a node's class is the largest of its neighbours' first few features, on average.
"""

import argparse
import sys
from typing import Any, NoReturn

import common
import numpy as np
import torch
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import track
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.loader import NeighborLoader
from torch_geometric.nn import GraphSAGE
from torch_geometric.sampler import BaseSampler, NodeSamplerInput, SamplerOutput
from torch_geometric.utils import scatter

from gpufs.pyg import FeatureStore

MEAN_DEGREE, CLASSES, HIDDEN, HOPS = 8, 4, 64, 2


class Sampler(BaseSampler):
    """Draws neighbours with replacement. PyG's own sampler is quicker, but needs pyg-lib, which is not on PyPI."""

    def __init__(self, graph: Data, fanouts: list[int]) -> None:
        self.neighbours, self.offsets, _ = graph.csc()
        self.fanouts = fanouts

    def sample_from_nodes(self, index: NodeSamplerInput) -> SamplerOutput:
        nodes, sources, targets, first = index.node, [], [], 0
        for fanout in self.fanouts:
            frontier = first + (self.offsets[nodes[first:] + 1] > self.offsets[nodes[first:]]).nonzero()[:, 0]
            targets.append(frontier.repeat_interleave(fanout))
            starts, ends = self.offsets[nodes[targets[-1]]], self.offsets[nodes[targets[-1]] + 1]
            drawn = self.neighbours[starts + torch.randint_like(starts, 1 << 62) % (ends - starts)]
            new = drawn.unique()
            first, nodes = len(nodes), torch.cat([nodes, new[~torch.isin(new, nodes)]])
            ordered, places = nodes.sort()
            sources.append(places[torch.searchsorted(ordered, drawn)])
        return SamplerOutput(nodes, torch.cat(sources), torch.cat(targets), None, metadata=(index.input_id, None))

    def sample_from_edges(self, *arguments: Any, **options: Any) -> NoReturn:
        raise NotImplementedError("this sampler starts only from nodes")


def train(loader: NeighborLoader, model: torch.nn.Module, device: str) -> tuple[list[float], Data]:
    """Return the loss of each batch, and the last batch."""
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=0.01), []
    for batch in track(loader, "training", console=Console(stderr=True), transient=True):
        batch = batch.to(device)  # The features are there already.
        seeds = slice(batch.batch_size)
        loss = torch.nn.functional.cross_entropy(model(batch.x.float(), batch.edge_index)[seeds], batch.y[seeds])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, batch


def run(options: argparse.Namespace, folder: str) -> bool:
    path = options.features or common.random_table(f"{folder}/features.npy", options.nodes, options.width)
    features = common.map_npy(path, 2, "float16", "float32")
    nodes, width = features.shape
    graph = as_graph_store(*(common.load_graph(options.graph, nodes) if options.graph else make_graph(nodes)))
    labels = load_labels(options.labels, nodes) if options.labels else make_labels(features, graph)
    print(f"graph: {nodes:,} nodes, {graph.num_edges:,} edges, {features.nbytes:,} bytes of features")
    print(f"work: {options.batches:,} batches of {options.batch:,} nodes, {HOPS} hops of {options.fanout} neighbours")

    torch.manual_seed(0)
    with common.mount(options, features) as fs, fs.array(common.in_mount(path), **common.WAYS[options.way]) as table:
        device, fanouts = common.torch_device(fs), [options.fanout] * HOPS
        loader = NeighborLoader(
            (FeatureStore({"x": table, "y": labels}), graph),
            fanouts,
            input_nodes=torch.randint(nodes, (options.batches * options.batch,)),
            batch_size=options.batch,
            neighbor_sampler=Sampler(graph, fanouts),  # With pyg-lib, leave this out.
        )
        model = GraphSAGE(width, HIDDEN, HOPS, int(labels.max()) + 1).to(device)
        losses, batch = train(loader, model, device)
    tenth = -(-len(losses) // 10)
    print(f"loss: {np.mean(losses[:tenth]):.3f} at first, {np.mean(losses[-tenth:]):.3f} at last")
    is_right = np.array_equal(batch.x.cpu().numpy(), features[batch.n_id.cpu().numpy()], equal_nan=True)
    return common.verdict(f"gpufs, {options.way}", is_right)


def as_graph_store(indptr: NDArray[Any], indices: NDArray[Any]) -> Data:
    """Give each node of a CSR graph an edge from each of its neighbours."""
    nodes = len(indptr) - 1
    edges = torch.tensor(indices, dtype=torch.int64), torch.from_numpy(np.arange(nodes).repeat(np.diff(indptr)))
    graph = Data(num_nodes=nodes)
    graph.put_edge_index(edges, layout="coo", is_sorted=True, size=(nodes, nodes))
    return graph


def make_graph(nodes: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Make a power-law graph: about half of the edges lead to a scattered twentieth of the nodes."""
    generator = np.random.default_rng(2)
    indptr = np.append(0, generator.integers(0, 2 * MEAN_DEGREE + 1, nodes).cumsum())
    ranks = (nodes * generator.random(indptr[-1]) ** 4).astype(np.int64)
    return indptr, generator.permutation(nodes)[ranks]


def make_labels(features: NDArray[Any], graph: Data) -> Tensor:
    columns, (sources, targets) = torch.tensor(features[:, :CLASSES], dtype=torch.float32), graph.edge_index
    return scatter(columns[sources], targets, dim_size=len(features)).argmax(1)


def load_labels(path: str, nodes: int) -> Tensor:
    labels = common.map_npy(path, 1, "int32", "int64")
    if len(labels) != nodes:
        raise ValueError(f"{path} must hold a class for each of the {nodes} nodes, and holds {len(labels)}")
    common.check_ids(path, labels, 0, nodes)
    return torch.tensor(labels, dtype=torch.int64)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("gnn", description=__doc__)
    parser.add_argument("features", nargs="?", help="a 2-D float16 or float32 .npy (default: a temporary, random one)")
    parser.add_argument("--graph", nargs=2, metavar=("INDPTR", "INDICES"), help="CSR .npy files (default: random)")
    parser.add_argument("--labels", help="a .npy of each node's class (default: made from the features)")
    return common.main(
        run,
        parser,
        argv,
        way="pin",
        nodes=(200, 4_000_000, "rows of the random table"),
        width=(8, 128, "columns of the random table"),
        batches=(30, 200, "batches to train on"),
        batch=(32, 1024, "nodes in a batch"),
        fanout=(4, 10, "neighbours sampled for each node at each hop"),
    )


if __name__ == "__main__":
    sys.exit(main())
