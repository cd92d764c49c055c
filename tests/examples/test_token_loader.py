"""The token loader reads each kind of .bin, and refuses an index that does not fit."""

import importlib
import struct
from pathlib import Path

import numpy as np
import pytest
from support import sampled, scaled

import gpufs

SHORT = ["--batch=3", "--length=20", "--steps=2"]
LENGTHS = [30, 5, 0, 70, 11, 1]  # Of the sequences.
FIRSTS = [0, 2, 3, 5, 6]  # Of the documents, and their end.


@pytest.fixture
def tokens(torch_for_device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return importlib.import_module("tokens")


def write_megatron(dtype="uint16", code=8):
    """Write a pair of files as Megatron's `IndexedDatasetBuilder` does. Each token is 60,000 more than its place."""
    np.arange(60_000, 60_000 + sum(LENGTHS), dtype=dtype).tofile("text.bin")
    offsets = np.cumsum([0, *LENGTHS[:-1]]) * np.dtype(dtype).itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<Q", 1) + bytes([code]) + struct.pack("<QQ", len(LENGTHS), len(FIRSTS))
    Path("text.idx").write_bytes(header + struct.pack("<6i6q5q", *LENGTHS, *offsets, *FIRSTS))


def test_made_up_tokens_are_loaded(tokens, capsys):
    assert tokens.main(["--tokens=5000", *SHORT]) == 0
    assert capsys.readouterr().out == "5,000 tokens of uint16\nwindows: ok\n"


@pytest.mark.parametrize("kind", sampled([("uint16", 8), ("int32", 4)], [("int32", 4)]))
def test_megatrons_index_gives_the_dtype_and_the_documents(tokens, capsys, kind):
    write_megatron(*kind)
    assert tokens.main(["text.bin", *SHORT]) == 0
    assert capsys.readouterr().out == f"117 tokens of {kind[0]} in 4 documents\nwindows: ok\ndocuments: ok\n"
    assert tokens.find_corpus(Path("text.bin"), "uint32").edges.tolist() == [0, 35, 35, 116, 117]


def test_the_header_of_llm_c_is_no_token(tokens, capsys):
    header = struct.pack("<iii", 20240801, 7, 100).ljust(1024, b"\0")
    Path("fineweb.bin").write_bytes(header + np.arange(100, dtype=np.uint32).tobytes())
    assert tokens.main(["fineweb.bin", *SHORT]) == 0
    assert capsys.readouterr().out == "100 tokens of uint32\nwindows: ok\n"


def test_a_npy_file_must_be_bare_tokens(tokens, capsys):
    np.arange(100, dtype=np.uint16).tofile("bare.npy")  # As OLMo's are.
    assert tokens.main(["bare.npy", *SHORT]) == 0
    np.save("saved.npy", np.arange(100, dtype=np.uint16))
    assert tokens.main(["saved.npy", *SHORT]) == 2
    assert "npy header" in capsys.readouterr().err


def test_targets_follow_their_inputs_and_a_batch_outlasts_the_next(tokens, torch, fs):
    np.arange(1000).tofile("t.bin")
    with fs.array("t.bin", dtype=np.int64) as array:
        batches = tokens.window_batches(array, 2, 8, scaled("cpu", "cuda"), np.random.default_rng(0))
        (inputs, targets), (later, _) = next(batches), next(batches)
    assert inputs.shape == (2, 8) and (inputs.diff() == 1).all() and torch.equal(targets, inputs + 1)
    assert not torch.equal(inputs, later)


def test_wrong_tokens_are_a_failure(tokens, capsys, monkeypatch):
    write_megatron()
    windows, slices = gpufs.Array.windows, gpufs.Array.slices
    monkeypatch.setattr(gpufs.Array, "windows", lambda a, starts, *rest: windows(a, starts // 2, *rest))
    monkeypatch.setattr(gpufs.Array, "slices", lambda a, starts, stops: slices(a, starts // 2, stops))
    assert tokens.main(["text.bin", *SHORT]) == 1
    assert capsys.readouterr().out.endswith("windows: FAILED\ndocuments: FAILED\n")


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("text.idx", lambda data: b"TNTIDX\0\0" + data[8:], "mmap format"),
        ("text.idx", lambda data: data[:17] + b"\7" + data[18:], "not for tokens"),
        ("text.idx", lambda data: data[:-1], "cut short"),
        ("text.idx", lambda data: data[:-8] + struct.pack("<q", 7), "from 0 to 6"),
        ("text.bin", lambda data: data[:-2], "do not add up"),
    ],
)
def test_an_index_that_does_not_fit_is_refused(tokens, capsys, name, change, cause):
    write_megatron()
    Path(name).write_bytes(change(Path(name).read_bytes()))
    assert tokens.main(["text.bin", *SHORT]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize("size_bytes", [0, 40, 101])
def test_too_few_tokens_or_half_of_one_are_refused(tokens, capsys, size_bytes):
    Path("t.bin").write_bytes(bytes(size_bytes))
    assert tokens.main(["t.bin", *SHORT]) == 2
    assert "must hold whole uint16 tokens" in capsys.readouterr().err
