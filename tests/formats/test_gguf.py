"""GGUF files that the gguf library writes give the tensors that it reads."""

import struct

import damage
import ml_dtypes
import numpy as np
import pytest
from damage import assert_same, numbers
from sources import BytesSource, arrays_of, find, rows_of, source_of
from support import effort

from rpc_server.formats.layout import Layout

gguf = pytest.importorskip("gguf")

X = numbers((3, 2, 8))
PLAIN = {dtype: numbers((3, 2, 8), dtype) for dtype in ("f2", "f4", "f8", "i1", "i2", "i4", "i8")}


def save(folder, tensors, tokens=("a", "é", ""), alignment=None, **options):
    """Save arrays, or pairs of bytes and their type, after metadata of every type."""
    writer = gguf.GGUFWriter(folder / "model.gguf", "llama", **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    for kind in gguf.GGUFValueType:
        if kind.name not in ("STRING", "ARRAY"):
            writer.add_key_value(f"test.{kind.name}", 1, kind)
    writer.add_token_list(tokens)
    writer.add_token_scores([0.5] * 3)
    writer.add_array("test.nested", [["a", "b"], ["c"]])
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data.copy(), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return folder / "model.gguf"


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("alignment", [None, 8, 4096])
def test_tensors_of_every_type_lie_in_place(tmp_path, version, alignment):
    blocks = {kind: size for kind, (items, size) in gguf.GGML_QUANT_SIZES.items() if items > 1}
    quantised = {kind.name: (numbers((3, 2 * size), "u1"), kind) for kind, size in blocks.items()}
    path = save(tmp_path, PLAIN | quantised | {"vector": X[0, 0]}, alignment=alignment)
    path.write_bytes(b"GGUF" + struct.pack("<I", version) + path.read_bytes()[8:])
    tensors = gguf.GGUFReader(path).tensors
    assert arrays_of(path) == {tensor.name: (tensor.data.dtype, tensor.data.shape) for tensor in tensors}
    for tensor in tensors:
        assert isinstance(find(path, name=tensor.name), Layout)
        assert_same(rows_of(path, name=tensor.name), tensor.data)


def test_bfloat16_keeps_its_type_and_quantised_rows_dequantise(tmp_path):
    kinds, rows = gguf.GGMLQuantizationType, numbers((5, 64))
    path = save(tmp_path, {kind.name: (gguf.quantize(rows, kind), kind) for kind in (kinds.BF16, kinds.Q8_0)})
    assert_same(rows_of(path, name="BF16"), rows.astype(ml_dtypes.bfloat16))
    assert np.allclose(gguf.dequantize(rows_of(path, name="Q8_0")[[3, 1]], kinds.Q8_0), rows[[3, 1]], atol=0.5)


def test_a_big_endian_file_is_decoded(tmp_path):
    tensors = PLAIN | {"long": numbers((300, 500))}
    path = save(tmp_path, tensors, endianess=gguf.GGUFEndian.BIG)
    for name, array in tensors.items():
        assert_same(rows_of(path, name=name), array)


def test_a_large_vocabulary_takes_few_reads(tmp_path):
    source = source_of(save(tmp_path, {"x": X}, [f"token{index}" for index in range(effort(50_000, 150_000))]))
    assert_same(rows_of(source), X)
    assert len(source.reads) <= 6


def header(*entries, tensors=0, keys=0, version=3):
    return BytesSource("x.gguf", b"GGUF" + struct.pack("<IQQ", version, tensors, keys) + b"".join(entries) + bytes(256))


def text(value):
    return struct.pack("<Q", len(value)) + value


def tensor(name=b"x", length=8, kind=0, offset=0):
    return text(name) + struct.pack("<IQIQ", 1, length, kind, offset)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (header(version=1), "version 1"),
        (header(version=4), "version 4"),
        (header(tensors=1 << 60), "claims over"),
        (header(text(b"k"), struct.pack("<IIQ", 9, 8, 1 << 60), keys=1), "cut short"),
        (header(text(b"k"), struct.pack("<I", 9), struct.pack("<IQ", 9, 1) * 5000, keys=1), "recursion"),
        (header(text(b"k"), struct.pack("<I", 13), keys=1), "unknown type 13"),
        (header(text(b"general.alignment"), struct.pack("<II", 4, 0), keys=1), "power of two"),
        (header(tensor(), tensor(offset=32), tensors=2), "one name"),
        (header(tensor(), tensor(b"y"), tensors=2), "overlaps"),
        (header(tensor(offset=4), tensors=1), "not aligned"),
        (header(tensor(length=1 << 63), tensors=1), "cut short"),
        (header(tensor(kind=999), tensors=1), "pip install -U gguf"),
        (header(tensor(length=33, kind=8), tensors=1), "whole number of Q8_0 blocks"),
    ],
)
def test_a_bad_header_names_its_fault(source, cause):
    with pytest.raises(ValueError, match=f"GGUF.*{cause}"):
        find(source, name="x")


def test_damaged_and_cut_files(tmp_path):
    path = save(tmp_path, {"x": X[:1], "y": X[:1]})
    damage.assert_damage_is_refused_or_read(path, ["x", "y"], effort(100, 1000))
    damage.assert_cuts_are_refused(path, "x", "GGUF", 40)


def test_errors_of_the_source_pass_through(tmp_path):
    damage.assert_source_errors_pass(save(tmp_path, {"x": X}, ["a" * 300_000]))


def test_it_is_known_by_its_bytes_and_names_its_extra(tmp_path, monkeypatch):
    path = save(tmp_path, {"x": X}).rename(tmp_path / "sha256-0123")
    assert_same(rows_of(path, dtype="f4"), X)
    damage.assert_names_its_extra(monkeypatch, path, ["gguf"], "gguf")
