"""The benchmark of windows of tokens, on the simulator and a tiny file."""

import pytest
from support import ON_GPU

import gpufs
from gpufs.bench.groups import tokens

pytestmark = pytest.mark.skipif(ON_GPU, reason="the whole command runs there")


@pytest.fixture(autouse=True)
def _few_steps(steps_on_the_cpu, monkeypatch):
    monkeypatch.setattr(tokens, "STEPS", {2: 2})


def test_windows_are_timed_beside_mappings_and_so_are_first_calls(run):
    found = run(tokens.windows)
    ways = [row.work.removeprefix("2 windows of 2,049 tokens, ") for row in found]
    assert ways == ["each waited for", "queued", "queued, starts on the GPU"]
    assert [figure.error for row in found for figure in row.figures if not figure.samples] == []
    names = ["np.memmap", "a full mapping", "gpufs, first call", "np.memmap, first call"]
    assert [[peer.name for peer in row.peers] for row in found] == [names, names[:2], names[:2]]


def test_one_wrong_bit_fails_our_figure_alone(run, monkeypatch):
    windows = gpufs.Array.windows

    def spoil(array, starts, length, out):
        result = windows(array, starts, length, out)
        (result if out is None else out.numpy())[-1, -1] ^= 0x8000
        return result

    monkeypatch.setattr(gpufs.Array, "windows", spoil)
    found = run(tokens.windows)
    assert ["wrong tokens" in row.ours.error for row in found] == [True] * 3
    assert all(peer.samples for row in found for peer in row.peers[:2])
