"""The fused n-gram look-up links, agrees with PyTorch, and says so where it cannot run."""

import pytest

pytest.importorskip("triton")
pytest.importorskip("torch")
pytest.importorskip("safetensors")

import absent_gpu
import ngram
import torch

SMALL = ["--rows", "50000", "--tokens", "3001", "--cache-size", "1MiB"]


def test_the_reference_hashes_two_or_three_tokens_for_each_head():
    table = {"weight": torch.ones(20, 1).to(torch.float8_e4m3fn), "scale": torch.arange(20.0)}
    found = ngram.reference(table, torch.tensor([1, 2, 4]), torch.tensor([[1, 1, 1], [1, 3, 8]]))
    assert found[..., 0].tolist() == [[1, 11], [2 ^ 1, 10 + (2 ^ 3)], [4 ^ 2, 10 + (4 ^ 6 ^ 8) % 10]]


def test_the_kernel_compiles_and_links(mount, tmp_path):
    ngram.random_table(str(tmp_path / "table.safetensors"), 16, 48)
    fs = mount(seed=0)
    weight, scale = (fs.array("table.safetensors", name) for name in ("weight", "scale"))
    with absent_gpu.in_place_of_the_driver() as gpu:
        ngram.embed(fs, weight, scale, torch.arange(5), torch.ones(2, 3, dtype=torch.int64))
    assert len(gpu.launches) == 1


def test_the_simulator_is_refused(capsys):
    assert ngram.main(["--device", "sim"]) == 2
    assert "need a GPU" in capsys.readouterr().err


def test_a_file_without_a_table_is_refused(tmp_path):
    ngram.save_file({"weight": torch.ones(4, 4)}, path := str(tmp_path / "other.safetensors"))
    with pytest.raises(ValueError, match="float8_e4m3fn"):
        ngram.load_table(path, 2)


@pytest.mark.gpu
@pytest.mark.parametrize("flags", [[], ["--way", "uncached", "--width", "40", "--heads", "3"]])
def test_it_agrees_with_the_reference(torch_for_device, capsys, flags):
    assert ngram.main([*SMALL, *flags]) == 0
    assert capsys.readouterr().out.endswith(": ok\n")
