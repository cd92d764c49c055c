"""The embedding example looks up what `nn.Embedding` does, in a graph where there is a GPU, and refuses bad files."""

import importlib
import os

import numpy as np
import pytest
from support import scaled

DEVICE = scaled("cpu", "cuda")
DTYPES = ["float16", "bfloat16", "float32"]
FILES = ["table.safetensors", "--ids", "ids.npy"]


@pytest.fixture
def embedding(torch_for_device):
    """The example. It is imported late, so that only a worker that runs these tests loads PyTorch."""
    return importlib.import_module("embedding")


@pytest.fixture(autouse=True)
def weight(embedding, torch, tmp_path, monkeypatch):
    """The table that `FILES` name, in the current folder."""
    monkeypatch.chdir(tmp_path)
    weight = torch.randn(100, 24, generator=torch.Generator().manual_seed(0))
    save_file({"weight": weight}, "table.safetensors")
    np.save("ids.npy", np.array([[0, 99, 5], [7, 7, 1]], np.int32))
    return weight


def save_file(tensors, path):
    importlib.import_module("safetensors.torch").save_file(tensors, path)


@pytest.mark.parametrize("dtype", DTYPES)
def test_replays_read_new_ids_from_cold_pages(embedding, torch, weight, fs, dtype):
    assert list(embedding.DTYPES) == DTYPES
    weight, ids = weight.to(embedding.DTYPES[dtype]), torch.zeros(2, 5, dtype=torch.int64, device=DEVICE)
    save_file({"weight": weight}, "table.safetensors")
    with fs.array("table.safetensors") as table:
        look_up = embedding.from_the_file(table, torch.nn.Identity(), ids)
        for new_ids in torch.randint(100, (3, 2, 5)):
            new_ids[0, 0] = 99  # Past the header's page, which an invalidation reads again.
            fs.invalidate()
            misses = fs.stats().misses
            assert torch.equal(look_up(new_ids).cpu(), weight[new_ids].float())
            assert fs.stats().misses > misses
        ids[1, 1] = 100
        assert not look_up(ids)[1, 1].any()
        with pytest.raises(IndexError):
            fs.synchronize()


def test_it_makes_its_own_table(embedding, capsys):
    assert embedding.main(["--rows", scaled("200", "50000"), "--steps", "3", "--dtype", "bfloat16"]) == 0
    out = capsys.readouterr().out
    assert "gpufs, cache: ok\n" in out


def test_only_a_gpu_is_compared_with_the_host_gather(embedding, torch, capsys, monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", lambda threads: None)
    assert embedding.main([*FILES, "--compare"]) == scaled(2, 0)
    assert scaled("needs a GPU", "times the host gather's") in "".join(capsys.readouterr())


def test_each_timed_run_starts_with_a_cold_cache(embedding, torch, weight, fs, capsys, monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", lambda threads: None)
    all_ids, model = torch.tensor([[50, 99]], device=DEVICE), torch.nn.Identity()
    with fs.array("table.safetensors") as table:
        ours, theirs = (
            embedding.from_the_file(table, model, all_ids[0]),
            embedding.by_the_host(weight, model, all_ids[0]),
        )
        before = fs.stats()
        embedding.compare(fs, ours, theirs, all_ids)
    assert (fs.stats() - before).misses >= embedding.RUNS * all_ids.numel()
    assert "times the host gather's" in capsys.readouterr().out


def test_a_named_tensor_behind_a_link(embedding, weight, capsys, tmp_path):
    save_file({"bias": weight[0].clone(), "weight": weight}, "blob")
    os.symlink("blob", "model.safetensors")
    arguments = [str(tmp_path / "model.safetensors"), "--ids", "ids.npy", "--way", "pin"]
    assert embedding.main(arguments) == 2
    assert "--name must pick one of the 2 tensors" in capsys.readouterr().err
    assert embedding.main([*arguments, "--name", "weight"]) == 0


def test_a_wrong_row_fails_the_check(embedding, capsys, monkeypatch):
    forward = embedding.Embedding.forward
    monkeypatch.setattr(embedding.Embedding, "forward", lambda module, ids: forward(module, ids.clamp(max=98)))
    assert embedding.main(FILES) == 1
    assert capsys.readouterr().out.endswith("FAILED\n")


@pytest.mark.parametrize("kind", ["float64", "1-D", "empty"])
def test_other_tensors_are_refused(embedding, weight, capsys, kind):
    others = {"float64": weight.double(), "1-D": weight[0], "empty": weight[:0]}
    save_file({"weight": others[kind].clone()}, "table.safetensors")
    assert embedding.main(FILES) == 2
    assert "table.safetensors must hold a 2-D" in capsys.readouterr().err


@pytest.mark.parametrize("ids", [[[100]], [[-1]], [[1.0]], [1]], ids=str)
def test_bad_ids_are_refused(embedding, capsys, ids):
    np.save("ids.npy", ids)
    assert embedding.main(FILES) == 2
    assert "ids.npy must hold" in capsys.readouterr().err


@pytest.mark.parametrize("size", [0, 20, 1000])
def test_a_truncated_file_is_refused(embedding, capsys, size):
    os.truncate("table.safetensors", size)
    assert embedding.main(FILES) == 2
    assert "table.safetensors is not a whole .safetensors file" in capsys.readouterr().err
