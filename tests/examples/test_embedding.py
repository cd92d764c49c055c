"""The embedding example looks up what `nn.Embedding` does, in a graph where there is a GPU, and refuses bad files."""

import os

import numpy as np
import pytest
from support import ON_GPU, scaled

torch = pytest.importorskip("torch")
save_file = pytest.importorskip("safetensors.torch").save_file

import embedding  # noqa: E402

pytestmark = pytest.mark.skipif(ON_GPU and not torch.cuda.is_available(), reason="PyTorch is built without CUDA")

DEVICE = scaled("cpu", "cuda")
WEIGHT = torch.randn(100, 24, generator=torch.Generator().manual_seed(0))
FILES = ["table.safetensors", "--ids", "ids.npy"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_file({"weight": WEIGHT}, "table.safetensors")
    np.save("ids.npy", np.array([[0, 99, 5], [7, 7, 1]], np.int32))


@pytest.mark.parametrize("dtype", embedding.DTYPES.values(), ids=str)
def test_replays_read_new_ids_from_cold_pages(fs, dtype):
    weight, ids = WEIGHT.to(dtype), torch.zeros(2, 5, dtype=torch.int64, device=DEVICE)
    save_file({"weight": weight}, "table.safetensors")
    with fs.array("table.safetensors") as table:
        look_up = embedding.captured(embedding.FileEmbedding(table), ids)
        for new_ids in torch.randint(100, (3, 2, 5)):
            fs.invalidate()
            misses = fs.stats().misses
            ids.copy_(new_ids)
            assert torch.equal(look_up().cpu(), weight[new_ids])
            assert fs.stats().misses > misses
        ids[1, 1] = 100
        assert not look_up()[1, 1].any()
        with pytest.raises(IndexError):
            fs.synchronize()


def test_it_makes_its_own_table(capsys):
    assert embedding.main(["--rows", scaled("200", "50000"), "--steps", "3", "--dtype", "bfloat16"]) == 0
    out = capsys.readouterr().out
    assert "gpufs, cache: ok\n" in out


def test_a_named_tensor_behind_a_link(capsys, tmp_path):
    save_file({"bias": WEIGHT[0].clone(), "weight": WEIGHT}, "blob")
    os.symlink("blob", "model.safetensors")
    arguments = [str(tmp_path / "model.safetensors"), "--ids", "ids.npy", "--way", "pin"]
    assert embedding.main(arguments) == 2
    assert "--name must pick one of the 2 tensors" in capsys.readouterr().err
    assert embedding.main([*arguments, "--name", "weight"]) == 0


def test_a_wrong_row_fails_the_check(capsys, monkeypatch):
    forward = embedding.FileEmbedding.forward
    monkeypatch.setattr(embedding.FileEmbedding, "forward", lambda module, ids: forward(module, ids.clamp(max=98)))
    assert embedding.main(FILES) == 1
    assert capsys.readouterr().out.endswith("FAILED\n")


@pytest.mark.parametrize("weight", [WEIGHT.double(), WEIGHT[0], WEIGHT[:0]], ids=["float64", "1-D", "empty"])
def test_other_tensors_are_refused(capsys, weight):
    save_file({"weight": weight.clone()}, "table.safetensors")
    assert embedding.main(FILES) == 2
    assert "table.safetensors must hold a 2-D" in capsys.readouterr().err


@pytest.mark.parametrize("ids", [[[100]], [[-1]], [[1.0]], [1]], ids=str)
def test_bad_ids_are_refused(capsys, ids):
    np.save("ids.npy", ids)
    assert embedding.main(FILES) == 2
    assert "ids.npy must hold" in capsys.readouterr().err


@pytest.mark.parametrize("size", [0, 20, 1000])
def test_a_truncated_file_is_refused(capsys, size):
    os.truncate("table.safetensors", size)
    assert embedding.main(FILES) == 2
    assert "table.safetensors is not a whole .safetensors file" in capsys.readouterr().err
