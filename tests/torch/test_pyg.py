"""The feature store under PyTorch Geometric's `NeighborLoader`: with its own sampler if pyg-lib is installed."""

import copy
import os
import pickle

import numpy as np
import pytest
import torch
from gnn import Sampler, as_graph_store, make_graph
from support import sampled
from torch_geometric.data import HeteroData
from torch_geometric.loader import NeighborLoader
from torch_geometric.sampler import HeteroSamplerOutput
from torch_geometric.typing import WITH_PYG_LIB

from gpufs.pyg import FeatureStore

X = torch.rand(30, 5, generator=torch.Generator().manual_seed(0))
Y = torch.arange(30) % 4
WRITES = "author", "writes", "paper"

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded")


@pytest.fixture
def table(fs, tmp_path):
    np.save(tmp_path / "x.npy", X.numpy())
    return fs.array("x.npy", mode="r+")


def loader_of(table, **options):
    graph = as_graph_store(*make_graph(len(X)))
    options["neighbor_sampler"] = None if WITH_PYG_LIB else Sampler(graph, [2, 2])
    stores = FeatureStore({"x": table, "y": Y}), graph
    return NeighborLoader(stores, [2, 2], input_nodes=torch.arange(10), batch_size=4, **options)


@pytest.mark.parametrize("workers", sampled([None, "fork", "spawn"], [None, "fork"]))
def test_a_batch_has_its_nodes_rows(table, workers):
    batches = list(loader_of(table, num_workers=int(bool(workers)), multiprocessing_context=workers))
    assert [batch.batch_size for batch in batches] == [4, 4, 2]
    for batch in batches:
        assert len(batch.n_id) > batch.batch_size and batch.validate()
        assert batch.x.cpu().equal(X[batch.n_id]) and batch.y.equal(Y[batch.n_id])


def test_a_transform_of_the_features_must_run_beside_the_mount(table):
    options = {"num_workers": 1, "multiprocessing_context": "fork", "transform": lambda batch: batch.x.sum(1).cpu()}
    with pytest.raises(RuntimeError, match="filter_per_worker=False"):
        list(loader_of(table, **options))
    assert next(iter(loader_of(table, filter_per_worker=False, **options)))[:4].allclose(X[:4].sum(1))


class AllAuthors(Sampler):
    def __init__(self, edges):
        self.edges = edges

    def sample_from_nodes(self, index):
        edge, papers = (self.edges[1, :, None] == index.node).nonzero().T
        authors, row = self.edges[0, edge].unique(return_inverse=True)
        nodes = {"paper": index.node, "author": authors}
        return HeteroSamplerOutput(nodes, {WRITES: row}, {WRITES: papers}, None, metadata=(index.input_id, None))


def test_each_node_type_has_its_own_rows(table, fs):
    authors = fs.array("authors.npy", mode="w+", dtype="bfloat16", shape=(7, 3))
    store, graph = FeatureStore({("paper", "x"): table, ("paper", "y"): Y, ("author", "x"): authors}), HeteroData()
    store["author", "x", :] = wanted = X[:7, :3].bfloat16()
    edges = torch.stack([torch.arange(30) % 7, torch.arange(30)])
    graph.put_edge_index(tuple(edges), edge_type=WRITES, layout="coo", size=(7, 30))
    sampler = None if WITH_PYG_LIB else AllAuthors(edges)
    batches = list(NeighborLoader((store, graph), [-1], "paper", batch_size=16, neighbor_sampler=sampler))
    assert len(batches) == 2
    for batch in batches:
        paper, author, (source, target) = batch["paper"], batch["author"], batch[WRITES].edge_index
        assert paper.x.cpu().equal(X[paper.n_id]) and paper.y.equal(Y[paper.n_id])
        assert author.x.cpu()[source].equal(wanted[paper.n_id[target] % 7])


def test_every_kind_of_index(table):
    store = FeatureStore({"x": table})
    for index in None, 3, -1, slice(2, 9, 3), slice(5, 2), Y == 1, torch.tensor([[4, 4]]).int(), []:
        wanted = X if index is None else X[index]
        assert store.get_tensor(None, "x", index).cpu().equal(wanted)
        assert store.get_tensor_size(None, "x", index) == wanted.shape
    for index in 30, torch.tensor([0, -31]), torch.tensor([1.0]), (Y == 1)[1:]:
        with pytest.raises(IndexError):
            store.get_tensor(None, "x", index)


def test_an_update_changes_only_its_rows_and_a_removal_none(table, tmp_path):
    store = FeatureStore({"x": table})
    assert store.update_tensor(X[:2], None, "x", torch.tensor([8, 9])) and store.put_tensor(Y, None, "y", None)
    assert store.get_tensor(None, "x", slice(7, 10)).cpu().equal(X[[7, 0, 1]])
    assert store.remove_tensor(None, "x", None) and store.get_tensor_size(None, "x") is None
    with pytest.raises(KeyError, match="no 'x'; it has 'y'"):
        store.get_tensor(None, "x", 0)
    table.close()
    assert np.array_equal(np.load(tmp_path / "x.npy")[7:10], X[[7, 0, 1]])


def test_a_row_that_cannot_be_read_fails_its_own_batch(fs, tmp_path):
    np.save(tmp_path / "x.npy", X.numpy())
    store = FeatureStore({"x": fs.array("x.npy", cache=False)})
    os.truncate(tmp_path / "x.npy", 200)
    with pytest.raises(OSError, match=r"x\.npy"):
        store.get_tensor(None, "x", 29)


def test_bad_stores_are_refused(table):
    for arrays, kind, message in [
        (table, TypeError, "takes a dict"),
        ({"x": "x.npy"}, TypeError, "must be a gpufs.Array or a tensor"),
        ({(WRITES, "x"): table}, TypeError, "a key is a name"),
        ({"x": table, ("paper", "y"): Y}, ValueError, "for every array or for none"),
        ({"x": table, "y": Y[1:]}, ValueError, "'x' has 30 and 'y' 29"),
    ]:
        with pytest.raises(kind, match=message):
            FeatureStore(arrays)
    store = FeatureStore({"x": table})
    for other in copy.deepcopy(store), pickle.loads(pickle.dumps(store)):
        with pytest.raises(RuntimeError, match="make a store in each process"):
            other.get_tensor(None, "x", 0)
