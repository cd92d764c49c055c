"""The benchmarks of KV blocks and of columns, on the simulator and a tiny file."""

import os
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from numba import cuda
from support import ON_GPU

import gpufs
from gpufs.bench.groups import columns, kv, reads
from gpufs.bench.peers import kvik
from gpufs.bench.serving import paged, staged

pytestmark = pytest.mark.skipif(ON_GPU, reason="the whole command runs there")


class LazyFile:
    """Stands in for KvikIO's files. Nothing moves until a future is waited for."""

    def __init__(self, path, flags="r", map_flags=None):
        self._fd = os.open(path, {"r": os.O_RDONLY, "r+": os.O_RDWR}[flags])

    def pread(self, buffer, size, offset=0):
        return SimpleNamespace(get=partial(os.preadv, self._fd, [buffer.data.cast("B")[:size]], offset))

    def pwrite(self, buffer, size, offset):
        return SimpleNamespace(get=partial(os.pwrite, self._fd, buffer.data.cast("B")[:size], offset))

    def close(self):
        os.close(self._fd)


@pytest.fixture(autouse=True)
def _small_blocks(torch, run, steps_on_the_cpu, monkeypatch):
    monkeypatch.setattr(paged, "LAYERS", 2)
    monkeypatch.setattr(paged, "PIECE_BYTES", 1024)
    monkeypatch.setattr(staged, "_COPY_BLOCKS", 3)
    monkeypatch.setattr(cuda, "pinned_array", np.empty)
    monkeypatch.setattr(torch.cuda, "Stream", lambda: None)


@pytest.fixture
def with_kvikio(_small_blocks, monkeypatch):
    module = SimpleNamespace(CuFile=LazyFile, Mmap=LazyFile, CompatMode={"ON": 1, "AUTO": 2})
    monkeypatch.setitem(sys.modules, "kvikio", module)
    monkeypatch.setattr(kvik, "kvikio", module)
    monkeypatch.setattr(kvik, "kvikio_defaults", SimpleNamespace(get={}.get, set={}.__setitem__))


def names_measured(row):
    assert [figure.error for figure in row.figures if figure.error] == []
    return [figure.name for figure in row.figures if figure.samples]


def test_blocks_are_restored_and_saved_beside_kvikio(run, with_kvikio, tmp_path):
    restored, saved = *run(kv.restore), *run(kv.save)
    assert restored.work == "Restoring 4 scattered KV blocks of 4 KiB"
    assert names_measured(restored) == ["gpufs", "pinned cudaMemcpy", "KvikIO"]
    assert names_measured(saved) == ["gpufs", "KvikIO"]
    assert " x 4 KiB, " in saved.peers[0].detail
    assert not list(tmp_path.glob("*.npy"))


def test_kvikio_still_reads_from_the_start_of_a_file(run, with_kvikio):
    assert "KvikIO" in names_measured(*run(reads.to_gpu))


def test_without_kvikio_a_save_is_timed_alone(run):
    [row] = run(kv.save)
    assert (names_measured(row), row.peers[0].detail) == (["gpufs"], "not installed")


def test_a_peer_that_moves_nothing_fails_alone(run, with_kvikio, monkeypatch):
    for call in ("pread", "pwrite"):
        monkeypatch.setattr(LazyFile, call, lambda *arguments: SimpleNamespace(get=lambda: 0))
    for row in [*run(kv.restore), *run(kv.save)]:
        assert row.ours.samples and not row.peers[0].samples and "AssertionError" in row.peers[0].error


def test_no_block_is_restored_twice_before_the_mount_forgets_it(harness):
    cache, forgotten = paged.PagedCache(harness(128 << 10)), []
    fresh = kv._uncached_blocks(cache, SimpleNamespace(invalidate=lambda: forgotten.append(True)))
    assert sorted(np.concatenate([next(fresh).host_ids for _ in range(8)])) == list(range(32)) and not forgotten
    next(fresh)
    assert forgotten


def test_a_restore_that_touches_another_slot_fails(run, monkeypatch):
    gather = gpufs.Array.gather

    def spill(array, ids, out, out_ids):
        gather(array, ids, out, out_ids=out_ids)
        out[min(set(range(len(out))) - set(out_ids.tolist())), 0, 0, 0] = 1

    monkeypatch.setattr(gpufs.Array, "gather", spill)
    assert "outside its slots" in run(kv.restore)[0].ours.error


def test_a_save_that_is_not_yet_in_the_file_fails(run, monkeypatch):
    monkeypatch.setattr(gpufs.Mount, "flush", lambda fs: None)
    assert "wrong words" in run(kv.save)[0].ours.error


def test_a_change_to_a_block_that_was_not_saved_is_found(harness):
    cache = paged.PagedCache(harness(128 << 10))
    cache.check_pool()
    np.load(cache.pool.path, mmap_mode="r+")[31, 1, 1, -1] ^= 1
    with pytest.raises(AssertionError, match="wrong words"):
        cache.check_pool()


def test_columns_are_timed_beside_whole_rows(run):
    assert names_measured(*run(columns.quarter)) == ["gpufs", "whole rows"]
