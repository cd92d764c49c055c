"""The prefix cache restores the very keys and values that it saved, and never those of another prompt or model."""

import importlib
import os
import subprocess
import sys

import pytest
import support
from support import ON_GPU

import gpufs

PROMPT = list(range(1, 36))  # Two blocks and three tokens.
OTHER = PROMPT[:16] + PROMPT[:19]  # Its first block is the same, and its second has the first one's tokens.


@pytest.fixture
def example(torch_for_device, monkeypatch):
    helpers = os.path.dirname(support.__file__)  # Transformers would take their `kernels` for a package of that name.
    monkeypatch.setattr(sys, "path", [folder for folder in sys.path if folder != helpers])
    monkeypatch.delitem(sys.modules, "kernels", raising=False)
    pytest.importorskip("transformers")
    return importlib.import_module("prefix_cache")


@pytest.fixture
def make_model(example, torch):
    from transformers import LlamaConfig, LlamaForCausalLM

    def make(seed=0, layers=2, dtype=torch.float32):
        torch.manual_seed(seed)
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 4, "num_key_value_heads": 2}
        config = LlamaConfig(vocab_size=40, num_hidden_layers=layers, initializer_range=1.0, eos_token_id=None, **sizes)
        return LlamaForCausalLM(config).to("cuda" if ON_GPU else "cpu", dtype).eval()

    return make


@pytest.fixture
def ask(example, fs, tmp_path):
    """Open the cache and answer a prompt. Return the tokens restored and the blocks saved."""

    def ask(model, tokens, blocks=4):
        with example.open_cache(fs, str(tmp_path), model, blocks) as cache:
            past = cache.restore(tokens)
            restored, answer = past.get_seq_length(), example.complete(model, tokens, past, 4)
            assert answer == example.complete(model, tokens, example.DynamicCache(), 4)
            return restored, cache.save(tokens, past)

    return ask


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_another_mount_restores_the_same_bits(example, make_model, mount, tmp_path, torch, dtype):
    model, past = make_model(dtype=getattr(torch, dtype)), example.DynamicCache()
    example.complete(model, PROMPT, past, 1)
    with example.open_cache(mount(), str(tmp_path), model, 4) as cache:
        assert cache.save(PROMPT, past) == 2
    with example.open_cache(mount(), str(tmp_path), model, 4) as cache:
        assert torch.equal(example.stacked(cache.restore(PROMPT)), example.stacked(past)[:, :, :, :32])


def test_prompts_share_only_the_blocks_that_they_start_with(ask, make_model):
    model = make_model()
    prompts = PROMPT, OTHER, OTHER, PROMPT[:32], PROMPT[:15]
    assert [ask(model, tokens) for tokens in prompts] == [(0, 2), (16, 1), (32, 0), (31, 0), (0, 0)]


def test_another_model_finds_nothing_and_another_shape_is_refused(ask, make_model):
    assert [ask(make_model(seed), PROMPT) for seed in (0, 1, 0)] == [(0, 2), (0, 2), (32, 0)]
    with pytest.raises(ValueError, match="another shape"):
        ask(make_model(layers=1), PROMPT)


def test_a_full_pool_drops_the_end_of_the_oldest_prompt(ask, make_model):
    model, short = make_model(), [7] * 17
    prompts = PROMPT * 2, short, PROMPT, short
    assert [ask(model, tokens, blocks=3) for tokens in prompts] == [(0, 3), (0, 1), (32, 0), (16, 0)]


@pytest.mark.parametrize("tokens", [PROMPT, OTHER], ids=["old", "new"])
def test_a_save_that_is_not_synced_leaves_neither_block_in_its_row(ask, make_model, monkeypatch, tokens):
    def fail(array):
        raise OSError("the disk is gone")

    model = make_model()
    ask(model, PROMPT, blocks=2)
    with monkeypatch.context() as patch:
        patch.setattr(gpufs.Array, "fsync", fail)
        with pytest.raises(OSError, match="is gone"):
            ask(model, OTHER)
    assert ask(model, tokens) == (16, 1)


def test_an_index_without_its_pool_is_emptied(ask, make_model, tmp_path):
    model = make_model()
    ask(model, PROMPT)
    (tmp_path / "pool.npy").unlink()
    assert ask(model, PROMPT) == (0, 2)


@pytest.mark.long
def test_a_second_process_gives_the_same_tokens(example, make_model, tmp_path, capsys):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.WordLevel({str(token): token for token in range(40)}, unk_token="0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    for part in PreTrainedTokenizerFast(tokenizer_object=tokenizer), make_model():
        part.save_pretrained(tmp_path / "model")
    arguments = [f"{tmp_path}/cache", f"--model={tmp_path}/model", "--blocks=4", "--prompt", " ".join(map(str, PROMPT))]
    assert example.main(arguments) == 0
    first = capsys.readouterr().out.splitlines()
    assert first[:2] == ["restored 0 of 35 tokens", "blocks saved: 2"]
    environment = support.environment(HF_HUB_OFFLINE="1")
    second = subprocess.check_output([sys.executable, example.__file__, *arguments], env=environment, text=True)
    assert second.splitlines() == ["restored 32 of 35 tokens", "blocks saved: 0", *first[2:]]
    assert example.main([*arguments, "--prompt="]) == 2
