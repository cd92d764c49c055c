"""The tensors of torch.save's files, against PyTorch's own."""

import argparse
import collections
import io
import json
import os
import pickle
import sys
import zipfile

import numpy as np
import pytest
from sources import BytesSource, arrays_of, assert_same, find, refusal_of, rows_of

from rpc_server.formats import pickles, torch_save
from rpc_server.formats.contents import Chunked
from rpc_server.formats.layout import Layout, to_dtype

torch = pytest.importorskip("torch")

X = torch.arange(24.0).reshape(4, 6)
DTYPES = [
    *("bool", "uint8", "int8", "int16", "int32", "int64", "uint16", "uint32", "uint64", "float16", "bfloat16"),
    *("float32", "float64", "complex64", "complex128", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2"),
    *("float8_e5m2fnuz", "float8_e8m0fnu"),
]


class Subclass(torch.Tensor):
    pass


class Settings(dict):
    pass


def saved(value, **options):
    out = io.BytesIO()
    torch.save(value, out, **options)
    return BytesSource("a.pt", out.getvalue())


def rezipped(source, changes, method=zipfile.ZIP_STORED):
    """A copy with other bytes for some members, or with None, without them."""
    out = io.BytesIO()
    with zipfile.ZipFile(source.stream()) as old, zipfile.ZipFile(out, "w", method) as new:
        for name in old.namelist():
            if (data := changes.get(name.partition("/")[2], old.read(name))) is not None:
                new.writestr(name, data)
    return BytesSource("a.pt", out.getvalue())


def assert_holds(source, expected):
    assert list(arrays_of(source)) == list(expected)
    for name, tensor in expected.items():
        assert_same(rows_of(source, name=name), tensor.detach().numpy())


@pytest.mark.parametrize("name", DTYPES)
def test_every_dtype_keeps_its_bytes(name):
    data = np.random.default_rng(0).integers(0, 2 if name == "bool" else 256, (4, 32), "u1")
    tensor, expected = torch.from_numpy(data).view(getattr(torch, name)), data.view(to_dtype(name))
    source = saved({"tail": tensor[1:], "turned": tensor.T})
    assert_same(rows_of(source, name="tail"), expected[1:])
    assert_same(rows_of(source, name="turned"), expected.T)


@pytest.mark.parametrize("protocol", [2, 4])
def test_the_format_before_the_zip_archive(monkeypatch, protocol):
    monkeypatch.setattr(torch_save, "_FIRST_TRY_BYTES", 64)
    tensors = {"w": X, "view": X[1:, 2:], "half": X.half(), "none": X[:0], "one": X[1, 1], "new": X.to(torch.uint16)}
    unread = argparse.Namespace(tensor=X.double())  # Its storage still takes room.
    source = saved({"unread": unread} | tensors, _use_new_zipfile_serialization=False, pickle_protocol=protocol)
    assert_holds(source, tensors)


def test_a_damaged_file_of_that_format_gives_rows_within_it_or_a_cause():
    data = saved({"w": X, "b": X[0].int()}, _use_new_zipfile_serialization=False).stream().read()
    chance, refusals = np.random.default_rng(0), 0
    for place in range(32, len(data)):
        try:
            arrays_of(BytesSource("a.pt", data[:place] + chance.bytes(1) + data[place + 1 :]))
        except ValueError:
            refusals += 1
    assert 0 < refusals < len(data) - 32


def test_packed_fp4_is_its_bytes():
    assert_holds(saved(X.byte().view(torch.float4_e2m1fn_x2)), {None: X.byte()})


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_names_are_the_keys_joined_by_dots(protocol):
    noted = X + 1
    noted.note = "kept"
    nested = {"a": collections.OrderedDict(b=X), 3: [X[1], (None, X[2, 2])], "名": Settings(c=X), "step": 2**70}
    kinds = {"p": torch.nn.Parameter(X), "sub": X.as_subclass(Subclass), "noted": noted}
    others = {"set": {1}, "args": argparse.Namespace(lr=0.1), "array": np.ones(3), (1, 2): X, "bytes": b"\xff"}
    expected = {"a.b": X, "3.0": X[1], "3.1.1": X[2, 2], "名.c": X, "p": X, "sub": X, "noted": noted}
    assert_holds(saved(nested | kinds | others, pickle_protocol=protocol), expected)


def test_a_training_checkpoint_gives_the_model_and_the_optimizer(tmp_path):
    model = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 2), torch.nn.BatchNorm2d(3)).to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2, 2, 3, 3)).sum().backward()
    optimizer.step()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, path := tmp_path / "modèle.ckpt")
    loaded = torch.load(path)
    expected = {f"model.{name}": tensor for name, tensor in loaded["model"].items()}
    for index, state in loaded["optimizer"]["state"].items():
        expected |= {f"optimizer.state.{index}.{name}": tensor for name, tensor in state.items()}
    assert_holds(path, expected)
    assert "state_dict()" in refusal_of(saved({"model": model}))


def test_views_of_one_storage_lie_in_place_or_are_decoded():
    large = torch.arange(600_000).reshape(300, 2000)
    in_place = {"all": X, "tail": X[2:], "row": X[1:2, 2:5], "item": X[3, 3], "none": X[4:], "new": torch.empty(0, 3)}
    decoded = {"T": X.T, "columns": X[:, 1:3], "steps": X[::2, ::3], "expanded": X[1].expand(5, 6)}
    decoded |= {
        "windows": X.flatten().unfold(0, 5, 2),
        "large": large.T,
        "column": large[:, 7],
        "part": large[:, 5:900],
    }
    source = saved(in_place | decoded)
    assert_holds(source, in_place | decoded)
    assert all(isinstance(find(source, name=name), Layout) for name in in_place)
    assert all(isinstance(find(source, name=name), Chunked) for name in decoded)
    assert_same(rows_of(source, name="tail", shape=(-1, 4)), X[2:].reshape(3, 4).numpy())
    assert_same(rows_of(source, name="T", shape=(-1, 4)), X.T.numpy())


def test_a_file_saved_without_checksums_opens():
    torch.serialization.set_crc32_options(False)
    try:
        assert_holds(saved(X), {None: X})
    finally:
        torch.serialization.set_crc32_options(True)


def test_an_index_leads_to_shards_of_torch_save(tmp_path):
    torch.save({"a.weight": X}, tmp_path / "pytorch_model-1.bin")
    index = tmp_path / "pytorch_model.bin.index.json"
    index.write_text(json.dumps({"weight_map": {"a.weight": "pytorch_model-1.bin"}}))
    assert_holds(index, {"a.weight": X})


def test_nothing_in_the_pickle_is_run(tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    assert_holds(saved({"maker": Maker(), "x": X}), {"x": X})
    assert not os.listdir(tmp_path)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (X.to_sparse, "_rebuild_sparse_tensor"),
        (lambda: torch.quantize_per_tensor(X, 0.1, 0, torch.qint8), "_rebuild_qtensor"),
        (lambda: X.to("meta"), "_rebuild_meta"),
        (lambda: (X * 1j).conj(), "resolve_conj"),
        (lambda: (X * 1j).conj().imag, "resolve_neg"),
        (lambda: X[0, 0].expand(2**40), "repeats its items"),
    ],
)
def test_a_tensor_whose_bytes_are_not_its_values_is_refused(make, cause, monkeypatch):
    # Pickle asks every module for the quantization scheme, and this one of an old CuPy raises ImportError.
    monkeypatch.delitem(sys.modules, "cupy_backends.cuda.libs", raising=False)
    source = saved({"odd": make(), "x": X})
    assert cause in refusal_of(source, name="odd")
    assert_holds(source, {"x": X})


def test_a_name_of_two_tensors_is_refused():
    assert "that of another" in refusal_of(saved({"a.b": X, "a": {"b": -X}}), name="a.b")


def test_a_damaged_archive_is_refused():
    assert_holds(rezipped(saved(X), {"byteorder": None}), {None: X})
    for changes, cause in [
        ({"data/0": bytes(95)}, "needs 96 bytes of a storage that has 95"),
        ({"data/0": None}, "is missing"),
        ({"data.pkl": None}, "no data.pkl"),
        ({"data.pkl": b"\x80\2}"}, "pickle is damaged"),
        ({"byteorder": b"big"}, "big-endian"),
    ]:
        assert cause in refusal_of(rezipped(saved(X), changes))
    assert "has been compressed" in refusal_of(rezipped(saved(X), {}, zipfile.ZIP_DEFLATED))


def test_cycles_end_and_work_is_bounded(monkeypatch):
    cycle = {"x": X}
    cycle["again"] = [cycle]
    assert_holds(saved(cycle), {"x": X})
    monkeypatch.setattr(pickles, "MAX_OPCODES", 10_000)
    doubled = []
    for _ in range(60):
        doubled = [doubled, doubled]
    for data, cause in [
        (pickle.dumps(doubled), "too many values"),
        (b"\x80\2" + b"]" * 3000 + b"a" * 2999 + b".", "over 100 deep"),
        (b"\x80\2" + b"]" * 10_000 + b".", "over 10000 opcodes"),
        (b"\x80\2}r\xff\xff\xff\xff)" + b"\x85" * 9000 + b"]s.", "state_dict"),
        (b"\x80\4\x8e" + (2**62).to_bytes(8, "little"), "damaged"),
    ]:
        assert cause in refusal_of(rezipped(saved(X), {"data.pkl": data}))
