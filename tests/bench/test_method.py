"""The parts of the benchmarks that need no GPU: their data, sweeps, and peers on the host."""

import errno
import itertools
import os
import signal
import sys
import time
import types

import numpy as np
import pytest

from gpufs.bench import timing
from gpufs.bench.data import DataFile, TableFile, pattern
from gpufs.bench.groups import applications, contention, rows
from gpufs.bench.peers import host, pytorch, why_missing
from gpufs.bench.results import Figure
from gpufs.bench.timing import Timing, cpu_seconds
from gpufs.bench.training import wholegraph

SIZE_BYTES = 4 << 20


@pytest.fixture
def data(tmp_path):
    return DataFile(tmp_path / "f", SIZE_BYTES)


def test_no_two_words_of_the_file_are_alike(data):
    words = data.mapped()
    assert (words == pattern(0, SIZE_BYTES)).all()
    assert len(np.unique(words)) == len(words)


def test_the_file_can_be_made_cold_and_warm_again(data):
    if not data.evict():
        pytest.skip("this file system keeps files in memory")
    assert data.cached_share() < 0.01
    words = data.mapped()
    assert data.cached_share() == 1
    assert not data.evict()
    del words
    assert data.evict()


def test_a_table_is_a_real_npy_file_for_each_size_of_row(tmp_path):
    for row_bytes in (512, 160, 4096):
        table = np.load(TableFile(tmp_path / "t.npy", SIZE_BYTES, row_bytes).path)
        assert table.shape == (SIZE_BYTES // row_bytes, row_bytes // 8)
        assert (table.ravel() == pattern(0, table.nbytes)).all()


def test_busy_processes_run_until_the_block_ends():
    with contention.busy_processes(2) as processes:
        assert [process.poll() for process in processes] == [None, None]
    assert [process.returncode for process in processes] == [-signal.SIGKILL] * 2


@pytest.mark.parametrize(("failure", "words"), [(EOFError, "status -6"), (TimeoutError, "no answer")])
def test_wholegraph_keeps_the_figures_that_came_before_it_failed(failure, words):
    def run(*arguments):
        yield 1024, Figure([5], wholegraph.ADAPTING)
        raise failure

    found = wholegraph._collect(types.SimpleNamespace(run=run, close=lambda patience_s: -6), list, (1024, 16_384), ())
    frozen, adapting = found[1024]
    assert (adapting.median, frozen.median) == (5, None)
    assert all(words in figure.error for figure in (frozen, *found[16_384]))


def test_a_chain_does_not_settle_on_a_few_rows():
    ids = rows.chain(np.random.default_rng(0), 1 << 24, 4096)
    assert len(np.unique(ids)) > 0.99 * len(ids)


def test_a_sweep_reports_the_setting_that_is_best_in_full():
    def setting(start_s, unit_s):
        return lambda count: Timing(start_s + unit_s * count, 2 * (start_s + unit_s * count))

    runs = {"slow": setting(0, 9), "quick to start": setting(0, 2), "best": setting(50, 1), "slower": setting(0, 10)}
    found = timing.best(runs, 100, 2, "peer")
    assert (found.label, list(found.samples), found.cpu) == ("peer, best", [150, 150], (300, 2))


def test_the_first_run_is_not_counted():
    timings = iter([Timing(9, 0), Timing(1, 3), Timing(3, 5)])
    found = timing.measure(lambda: next(timings), 2)
    assert (list(found.rate(6).samples), found.cpu) == ([6, 2], (4, 2))


@pytest.mark.parametrize("most", [0, 50], ids=["in its trial", "as a finalist"])
def test_a_sweep_goes_on_without_a_setting_that_fails(most):
    def wrong(count):
        assert count <= most, "wrong words"
        return Timing(1, 1)

    found = timing.best({"wrong": wrong, "right": lambda count: Timing(5, 1)}, 100, 1, "peer")
    assert (found.label, found.median) == ("peer, right (1 of 2 settings failed)", 5)
    alone = timing.best({"wrong": wrong}, 100, 1, "peer")
    assert alone.median is None
    assert all(figure.error.startswith("With wrong:") and "wrong words" in figure.error for figure in (found, alone))


@pytest.mark.parametrize("pid", [0, os.getpid()], ids=["ourselves", "by its id"])
def test_a_process_has_one_cpu_clock(pid):
    assert time.process_time() <= cpu_seconds(pid) <= time.process_time()


def test_the_direct_reader_reads_the_blocks_asked_for_or_raises(data):
    if why := host.why_not_direct(data.path):
        pytest.skip(why)
    ids, out = np.array([9, 0, 1023, 4, 77]), host.aligned_words(5 * 4096).reshape(5, -1)
    with host.direct_reader(data.path, 3, ids, out) as work:
        assert not out.any()
        work()
    assert (out == data.mapped().reshape(-1, 512)[ids]).all()
    with host.direct_reader(data.path, 3, ids + 1, out) as work, pytest.raises(OSError, match="short"):
        work()


def test_a_file_system_that_refuses_o_direct_gives_the_reason(data, monkeypatch):
    def refuse(path, flags):
        raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))

    with monkeypatch.context() as patch:
        patch.setattr(os, "open", refuse)
        assert host.why_not_direct(data.path) == "O_DIRECT is refused here: Invalid argument"


def test_a_peer_that_is_not_installed_is_absent(monkeypatch):
    monkeypatch.setitem(sys.modules, "kvikio", None)
    monkeypatch.setitem(sys.modules, "torch", None)
    assert why_missing("kvikio") == pytorch.why_absent() == "not installed"


def test_pytorch_without_cuda_is_absent(monkeypatch):
    torch = types.SimpleNamespace(cuda=types.SimpleNamespace(is_available=lambda: False))
    monkeypatch.setitem(sys.modules, "torch", torch)
    monkeypatch.setattr(pytorch, "torch", torch)
    assert pytorch.why_absent() == "installed without CUDA"


def neighbours_in(table, node):
    return [((word >> 16) & 0xFFFFFFFF) % len(table) for word in table[node].tolist()]


def test_a_search_goes_on_to_the_neighbours_of_the_nearest_node(data):
    table, random = data.mapped().reshape(-1, 64), np.random.default_rng(0)
    queries = random.integers(-(1 << 15), 1 << 15, (3, 64))
    steps = applications.visits(random, len(table), queries, 4).reshape(4, 3, 32)
    for read, following in itertools.pairwise(steps):
        for query, ids, next_ids in zip(queries, read, following, strict=True):
            nearest = ids[np.linalg.norm((table[ids] >> 48) - query, axis=1).argmin()]
            assert next_ids.tolist() == neighbours_in(table, nearest)[:32]


def test_the_depths_are_those_of_the_files_graph(tmp_path):
    data = DataFile(tmp_path / "f", 3000 * 512)
    table, depths, queue = data.mapped().reshape(-1, 64), {0: 0}, [0]
    for node in queue:
        new = set(neighbours_in(table, node)) - depths.keys()
        depths |= dict.fromkeys(new, depths[node] + 1)
        queue += new
    assert applications.true_depths(len(table)).tolist() == [depths[node] for node in range(len(table))]
