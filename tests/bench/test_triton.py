"""The Triton group, with `Array.gather` standing in for its kernel."""

import pytest
from support import ON_GPU

from gpufs.bench.groups import triton

pytestmark = pytest.mark.skipif(ON_GPU, reason="the whole command runs there")


def test_the_best_shape_is_timed_beside_a_gather_and_the_other_shapes(run, steps_on_the_cpu, monkeypatch):
    kernels = pytest.importorskip("gpufs.bench.triton_kernels")
    monkeypatch.setattr(kernels, "gather", lambda fs, table, block, warps, ids, out: table.gather(ids, out))
    monkeypatch.setattr(triton, "_SHAPES", [(32, 1), (64, 2)])
    monkeypatch.setattr(triton, "_SWEEP_REPEATS", 1)
    found = run(triton.row_gather, 16)
    assert [row.work for row in found] == [f"A step of 8 {law} ids, by Triton" for law in ("Zipf", "uniform")]
    for row in found:
        gather, other = row.peers
        assert gather.name == "a.gather" and row.ratio(gather)
        assert {row.ours.detail, other.name} == {"32 ids, 1 warps", "64 ids, 2 warps"}


def test_without_triton_it_is_skipped(run, steps_on_the_cpu, monkeypatch):
    monkeypatch.setattr(triton, "why_missing", lambda module: "not installed")
    assert [row.ours.label for row in run(triton.row_gather)] == ["gpufs, Triton: not installed"]
