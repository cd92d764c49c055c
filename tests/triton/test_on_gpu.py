"""Triton kernels read the right bytes on a GPU."""

import errno
import runpy

import numpy as np
import pytest

pytest.importorskip("torch")
pytest.importorskip("triton")

import torch
import triton
import triton_kernels as kernels
from manual import ROOT, examples

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs PyTorch for CUDA")]

MASKED, FILLER = -7, 171


@pytest.fixture
def a(fs, table):
    return fs.array("table.npy")


def on_gpu(array):
    return torch.as_tensor(array).cuda()


def skewed_ids(rows, count, seed=0):
    """Ids that repeat, of which a tenth are masked."""
    random = np.random.default_rng(seed)
    return np.where(random.random(count) < 0.1, MASKED, (rows ** random.random(count)).astype(np.int64) - 1)


class Gather:
    """The arguments of `read_rows`, with rows that lie `pitch` elements apart."""

    def __init__(self, ids, pitch, dtype=torch.float32):
        self.ids, self.pitch = on_gpu(ids), pitch
        self.out = on_gpu(torch.full((len(ids), pitch), FILLER, dtype=dtype))
        self.results = torch.full_like(self.ids, FILLER)

    def queue(self, fs, a, kernel=kernels.read_rows, **options):
        sizes = len(self.ids), self.pitch, self.pitch * self.out.element_size()
        kernel[lambda given: (triton.cdiv(len(self.ids), given["BLOCK"]),)](
            fs, a, self.ids, self.out, self.results, *sizes, **options
        )
        return self

    def check(self, rows):
        ids, expected = self.ids.cpu().numpy(), np.full(self.out.shape, FILLER, rows.dtype)
        expected[ids != MASKED, : rows.shape[1]] = rows[ids[ids != MASKED]]
        assert np.array_equal(self.out.cpu().numpy(), expected)
        assert np.array_equal(self.results.cpu().numpy(), (ids != MASKED) * rows[0].nbytes)


@pytest.mark.parametrize(("block", "warps"), [(1, 4), (8, 32), (128, 4), (256, 1), (2048, 8)])
def test_tensors_of_any_size_are_read_once(fs, a, table, block, warps):
    for seed in range(3):
        ids, before = skewed_ids(len(table), 30_001, seed), fs.stats()
        gather = Gather(ids, 32).queue(fs, a, BLOCK=block, num_warps=warps)
        fs.synchronize()
        gather.check(table)
        counted = fs.stats() - before
        assert counted.hits > 0 and counted.hits + counted.misses <= np.count_nonzero(ids != MASKED)


@pytest.mark.parametrize("options", [{}, {"cache": False}, {"pin": True}], ids=str)
@pytest.mark.parametrize("row_bytes", [3, 160, 20_000])
def test_rows_of_any_size_leave_the_rest_of_their_buffers(fs, tmp_path, row_bytes, options):
    rows = np.random.default_rng(0).integers(0, 256, (300, row_bytes), np.uint8)
    np.save(tmp_path / "rows.npy", rows)
    a = fs.array("rows.npy", **options)
    for seed in range(2):
        gather = Gather(skewed_ids(300, 1001, seed), row_bytes + 5, torch.uint8).queue(fs, a, BLOCK=128)
        fs.synchronize()
        gather.check(rows)


def test_errors_are_returned_and_reach_the_host(fs, a, table):
    gather = Gather([5, len(table), MASKED], 32).queue(fs, a, BLOCK=128)
    with pytest.raises(IndexError, match=str(len(table))):
        fs.synchronize()
    assert gather.results.tolist() == [128, -errno.ERANGE, 0]
    assert np.array_equal(gather.out[0].cpu().numpy(), table[5]) and (gather.out[1:] == FILLER).all()
    for wrong in Gather([5, 6, MASKED], 16), Gather([5, 6, MASKED], 64, torch.float16):
        wrong.queue(fs, a, BLOCK=128)
        with pytest.raises(OSError, match="gread_row"):
            fs.synchronize()
        assert wrong.results.tolist() == [-errno.EINVAL, -errno.EINVAL, 0]


@pytest.mark.parametrize("by_descriptor", [False, True])
def test_ranges_of_a_file_are_read(fs, tmp_path, table, by_descriptor):
    data, f = np.fromfile(tmp_path / "table.npy", np.uint8), fs.open("table.npy")
    offsets, sizes = skewed_ids(len(data), 1001), np.random.default_rng(1).integers(0, 5000, 1001)
    offsets[0], sizes[0] = len(data) - 3, 100
    out, results = on_gpu(np.full((1001, 5000), FILLER, np.uint8)), on_gpu(np.full(1001, FILLER))
    given = on_gpu(offsets), on_gpu(sizes), out, results, 1001, 5000
    kernels.read_ranges[(16,)](fs, f.fd if by_descriptor else f, *given, BLOCK=64)
    fs.synchronize()
    counts = np.where(offsets == MASKED, 0, np.minimum(sizes, len(data) - offsets))
    assert np.array_equal(results.cpu().numpy(), counts)
    for offset, count, found in zip(offsets, counts, out.cpu().numpy(), strict=True):
        assert np.array_equal(found[:count], data[offset : offset + count]) and (found[count:] == FILLER).all()


@pytest.mark.parametrize("warps", [2, 16])
def test_loads_see_each_steps_rows(fs, a, table, warps):
    ids = np.random.default_rng(0).integers(0, len(table), (1024, 4, 7))
    scratch, out = on_gpu(torch.zeros(1024, 4, 32)), on_gpu(torch.zeros(1024, 32))
    kernels.sum_bags[(128,)](fs, a, on_gpu(ids), scratch, out, 7, BAGS=8, BAG=4, WIDTH=32, num_warps=warps)
    fs.synchronize()
    assert np.array_equal(out.cpu().numpy(), table[ids].sum((1, 2)))


def test_a_scalar_read_picks_the_next(fs, tmp_path):
    links = np.random.default_rng(0).permutation(5000)
    np.save(tmp_path / "links.npy", links)
    data, ends = (tmp_path / "links.npy").read_bytes(), np.arange(50)
    out = on_gpu(np.stack([ends, ends], 1))
    kernels.follow_links[(50,)](fs, fs.array("links.npy"), fs.open("links.npy"), out, 9)
    fs.synchronize()
    for _ in range(9):
        ends = links[ends]
    assert out.tolist() == [[end, int.from_bytes(data[end : end + 8], "little", signed=True)] for end in ends.tolist()]


def test_rows_feed_a_product(fs, tmp_path):
    random = np.random.default_rng(0)
    rows, weights = (random.integers(-4, 5, (count, 64)).astype(np.float16) for count in (1000, 64))
    np.save(tmp_path / "halves.npy", rows)
    ids, scratch, out = random.integers(0, 1000, (4, 64)), on_gpu(np.zeros_like(weights)), on_gpu(torch.zeros(64, 64))
    kernels.multiply[(1,)](fs, fs.array("halves.npy"), on_gpu(ids), scratch, on_gpu(weights), out, 64)
    fs.synchronize()
    assert np.array_equal(out.cpu().numpy(), rows[ids].sum(0, np.float32) @ weights.astype(np.float32))


def test_autotuning_tries_each_configuration_and_skips_what_does_not_fit(fs, a, table):
    configs = [triton.Config({"BLOCK": block}, num_warps=warps) for block, warps in [(128, 4), (8, 32)]]
    unfit = triton.Config({"BLOCK": 128}, maxnreg=32)
    tuned = triton.autotune([unfit, *configs], key=["count"])(kernels.read_rows)
    gather = Gather(skewed_ids(len(table), 3001), 32).queue(fs, a, tuned)
    fs.synchronize()
    gather.check(table)
    assert tuned.best_config in configs


def test_a_graph_reads_the_ids_of_each_replay(fs, a, table):
    gather, graph = Gather(skewed_ids(len(table), 3001), 32).queue(fs, a, BLOCK=128), torch.cuda.CUDAGraph()
    fs.synchronize()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        gather.queue(fs, a, BLOCK=128)
    for seed in range(1, 4):
        gather.ids.copy_(on_gpu(skewed_ids(len(table), 3001, seed)))
        gather.out.fill_(FILLER)
        graph.replay()
        fs.synchronize()
        gather.check(table)


@pytest.mark.parametrize("closes_mount", [False, True])
def test_a_close_waits_for_a_queued_kernel(fs, a, table, closes_mount):
    Gather([1, 2, 3], 32).queue(fs, a, BLOCK=128)  # So that the launch below has nothing to compile.
    gather, stream = Gather(skewed_ids(len(table), 30_001), 32), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)
        gather.queue(fs, a, BLOCK=128)
    (fs if closes_mount else a).close()
    assert stream.query()
    gather.check(table)
    with pytest.raises(ValueError, match="closed"):
        gather.queue(fs, a, BLOCK=128)


def test_the_manuals_program_prints_what_it_shows(tmp_path, monkeypatch, capsys):
    [example] = examples(ROOT / "notes/guide/triton.md")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "program.py").write_text(example.code)
    runpy.run_path(str(tmp_path / "program.py"))
    assert capsys.readouterr().out == example.output
