"""Files that hold many arrays: listing them, following an index, and parsing each header once."""

import json

import numpy as np
import pytest
import safetensors.numpy
from support import to_numpy

from gpufs.host.files import containers
from rpc_server.formats.detect import Container

TENSORS = {f"layer.{number}.weight": np.full((2, 3), number, np.float32) for number in range(600)}


@pytest.fixture
def parses(monkeypatch):
    made = []
    monkeypatch.setattr(containers, "Container", lambda source: made.append(source.path) or Container(source))
    return made


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_header_is_parsed_once(fs, tmp_path, parses, mode):
    safetensors.numpy.save_file(TENSORS, tmp_path / "model.safetensors")
    found = fs.arrays("model.safetensors")
    assert {name: (each.dtype, each.shape) for name, each in found.items()} == dict.fromkeys(TENSORS, ("f4", (2, 3)))
    for name in list(TENSORS)[::200]:
        with fs.array("model.safetensors", name, mode=mode) as array:
            assert (to_numpy(array[:]) == TENSORS[name]).all()
    assert parses == ["model.safetensors"]


def test_a_folder_is_refused_with_what_to_give_instead(fs, tmp_path):
    (tmp_path / "model").mkdir()
    for call in fs.array, fs.arrays:
        with pytest.raises(IsADirectoryError, match="a model's index, or a list of its shards"):
            call("model")


def test_a_header_that_changes_is_parsed_again(fs, tmp_path):
    """The size stays, and the second change is by this mount's own write."""
    path = tmp_path / "x.npy"
    np.save(path, np.zeros((2, 6), np.int32))
    as_at_first = path.read_bytes()
    assert fs.array("x.npy").shape == (2, 6)
    np.save(path, np.zeros((3, 4), np.int32))
    with fs.open("x.npy", "r+") as file:
        assert fs.array("x.npy").shape == (3, 4)
        fs._parts.calls.write_bytes(file._held.opened, 0, as_at_first)
        assert fs.array("x.npy").shape == (2, 6)


def test_an_index_leads_to_each_tensors_file(fs, tmp_path):
    (folder := tmp_path / "model").mkdir()
    places = {"layer.1.weight": "one.safetensors", "layer.2.weight": "two.safetensors"}
    for name, file in places.items():
        safetensors.numpy.save_file({name: TENSORS[name]}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    index = "model/model.safetensors.index.json"
    assert fs.arrays(index) == dict.fromkeys(places, ("f4", (2, 3)))
    assert (to_numpy(fs.array(index, "layer.2.weight")[:]) == 2).all()
    assert to_numpy(fs.array([(index, name) for name in places])[:])[:, 0].tolist() == [1, 1, 2, 2]


def test_a_scalar_opens(fs, tmp_path):
    safetensors.numpy.save_file({"scale": np.array(2.5, np.float32)}, tmp_path / "x.safetensors")
    np.savez_compressed(tmp_path / "x.npz", scale=2.5)
    for path in "x.safetensors", "x.npz":
        assert fs.arrays(path)["scale"].shape == fs.array(path, "scale").shape == ()
        assert to_numpy(fs.array(path, "scale")[...]) == 2.5


def test_format_overrides_the_first_bytes(fs, tmp_path):
    np.save(tmp_path / "x.npy", np.arange(4, dtype=np.int32))
    assert fs.array("x.npy", dtype="int32", format="raw").shape == (36,)
    with pytest.raises(ValueError, match="format must be one of"):
        fs.array("x.npy", format="csv")
