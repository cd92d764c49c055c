"""Seeded fuzzing of the array headers, with NumPy, safetensors and PyTorch as oracles.

A file is opened only if its library loads it, and then has the same rows. If the library loads it and we do not, the
error names one of a few known limits. `python tests/formats/test_fuzz.py SECONDS` runs on with further seeds.
"""

import contextlib
import io
import itertools
import json
import math
import random
import struct
import sys
import tempfile
import time
import tracemalloc
import warnings
import zipfile
from collections import Counter

import ml_dtypes
import numpy as np
import pytest
import safetensors
from sources import BytesSource, arrays_of, assert_same, rows_of
from support import effort

from rpc_server.formats import fbin, strided, vecs
from rpc_server.formats.contents import Chunked

LIMITS = "no size", "divisor", "too large"
LIMITS += ("unexpected indent",)  # NumPy forgives a header whose length takes in a space after its end.
TOKENS = [
    *(bytes([char]) for char in b"0123456789-+.,:#/\\'\"()[]{}<>|=LSUVOMbfe \t\n\0\xff"),
    *b"True None null true 1e1 -1 0x2 1_0 '' \\u0061 \\x2f \xc3\xa9 4294967296 18446744073709551616".split(),
]
ODD_NUMBERS = [0, 1, -1, 2**31, 2**32 - 1, 2**63 - 1, 2**63, 2**64, 1.0, True, None, "1", [1]]
SCALARS = "|b1 |u1 <i2 >i2 =u4 <i8 <f2 <f4 f8 <f16 <c8 |S3 |S0 <U2 |V2 <M8[ns] <m8[5s] <M8[s/2] |O T 2f4 i2,f4".split()  # noqa: SIM905
TENSOR_TYPES = {"BOOL": "?", "U8": "u1", "I16": "i2", "F32": "f4", "U64": "u8", "C64": "c8", "BF16": ml_dtypes.bfloat16}
TENSOR_TYPES |= {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}


def rarely(chance, usual, odd):
    return chance.choice(odd) if chance.random() < 0.04 else usual


def some_shape(chance):
    return [chance.choice([0, 1, 1, 2, 3, 4]) for _ in range(rarely(chance, chance.randint(1, 3), [0, 64, 65]))]


def spoiled(chance, data):
    """The bytes, half of the time with a few replaced, added, dropped or repeated."""
    data = bytearray(data)
    for _ in range(chance.choice([0, 0, 0, 1, 1, 3])):
        at, other = chance.randint(0, len(data)), chance.randint(0, len(data))
        piece = chance.choice([chance.choice(TOKENS), chance.randbytes(1), b"", data[other : other + 20]])
        data[at : at + chance.choice([0, 1, len(piece)])] = piece
    return bytes(data)


def finished(chance, data):
    """A whole file, now and then damaged anywhere, cut short or run on."""
    cut, longer = data[: chance.randint(0, len(data))], data + chance.randbytes(chance.randint(1, 9))
    return chance.choice([data] * 7 + [spoiled(chance, data), cut, longer])


def some_descr(chance, depth=0):
    if depth > 2 or chance.random() < 0.7:
        return rarely(chance, chance.choice(SCALARS), [*ODD_NUMBERS, ("<f4", (2,)), ("<i4", [("a", "<f4")]), []])
    names = chance.sample(["a", "b", "", "é", "名", "3L", "m8[/", ("title", "c")], chance.randint(1, 3))
    return [(name, some_descr(chance, depth + 1), *[(2, 1)] * (chance.random() < 0.2)) for name in names]


def npy_file(chance):
    shape = tuple(rarely(chance, axis, ODD_NUMBERS) for axis in some_shape(chance))
    fields = {"descr": some_descr(chance), "fortran_order": rarely(chance, chance.random() < 0.1, [0, None])}
    version = chance.randint(1, 3)
    text = (repr if version == 3 else ascii)(fields | {"shape": rarely(chance, shape, [list(shape), 3])})
    text = spoiled(chance, text.encode() + chance.choice([b"\n", b"   \n", b"", b" # bfloat16\n", b" # finfo\n"]))
    length = struct.pack("<H" if version == 1 else "<I", len(text))
    return "a.npy", finished(chance, b"\x93NUMPY" + bytes([version, 0]) + length + text + chance.randbytes(600)), None


def load_npy(path, data, name):
    if b"/" in data[: data.find(b"}")] and b"/2]" not in data:  # A divisor of 0 would kill the process.
        return None
    if data.startswith(b"\x93NUMPY\3") and data[12 : 12 + int.from_bytes(data[8:12], "little")].isascii():
        data = b"\x93NUMPY\2" + data[7:]  # We take Python 2's 3L in any version, and NumPy only before 3.0.
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(data)
        return np.load(file.name, mmap_mode="r")  # Unless it maps, NumPy fails on a dtype that has a shape.


def tensors_file(chance):
    tensors, end = {}, 0
    for name in chance.sample(["a", "b", "名"], chance.randint(1, 3)):
        kind, shape = chance.choice(list(TENSOR_TYPES)), some_shape(chance)[:4]
        start, end = end, end + int(np.prod(shape)) * np.dtype(TENSOR_TYPES[kind]).itemsize
        shift = rarely(chance, 0, [-start, 1, -1, 8])
        tensors[name] = {
            "dtype": rarely(chance, kind, ["F4", "F64", "f32", 3]),
            "shape": [rarely(chance, axis, ODD_NUMBERS) for axis in shape],
            "data_offsets": [rarely(chance, start + shift, ODD_NUMBERS), end + shift],
        }
    entries = [*tensors.items(), *[("__metadata__", {"format": "pt"})] * chance.randint(0, 1)]
    text = spoiled(chance, json.dumps(dict(chance.sample(entries, len(entries))), ensure_ascii=False).encode())
    data = finished(chance, struct.pack("<Q", len(text)) + text + chance.randbytes(end))
    return "a.safetensors", data, chance.choice(list(tensors))


def load_tensor(path, data, name):
    """The library checks all entries alike. We need only the others' places, so it is shown those as bytes."""
    length = int.from_bytes(data[:8], "little")
    try:
        tensor = dict(safetensors.deserialize(data))[name]
    except safetensors.SafetensorError:
        table = json.loads(struct.unpack_from(f"{length}s", data, 8)[0].decode())
        table.pop("__metadata__", None)
        for other in table.keys() - {name}:
            start, end = table[other]["data_offsets"]
            table[other] = {"dtype": "U8", "shape": [end - start], "data_offsets": [start, end]}
        text = json.dumps(table).encode()
        tensor = dict(safetensors.deserialize(struct.pack("<Q", len(text)) + text + data[8 + length :]))[name]
    if tensor["dtype"] == "F4":
        return None
    dtype = TENSOR_TYPES.get(tensor["dtype"]) or tensor["dtype"][0].lower() + str(int(tensor["dtype"][1:]) // 8)
    return np.frombuffer(tensor["data"], dtype).reshape(tensor["shape"])


def bin_file(chance):
    suffix, rows, width = chance.choice(list(fbin.DTYPES)), chance.randint(0, 4), chance.randint(0, 4)
    header = struct.pack("<II", *(rarely(chance, axis, [2**31, 2**32 - 1]) for axis in (rows, width)))
    return f"a{suffix}", finished(chance, header + chance.randbytes(rows * width * chance.choice([1, 4, 8]))), None


def load_bin(path, data, name):
    shape, values = np.frombuffer(data, "<u4", 2), np.frombuffer(data[8:], fbin.DTYPES[path[1:]])
    if len(data) >= 16 and not shape[1] and data[12:16] == bytes(4):
        shape, values = np.frombuffer(data, "<u8", 2), np.frombuffer(data[16:], values.dtype)
    is_ground_truth = path == "a.ibin" and len(values) == 2 * int(shape[0]) * int(shape[1])
    return values[: len(values) // 2 if is_ground_truth else None].reshape(shape)


def vecs_file(chance):
    suffix, width = chance.choice(list(vecs.DTYPES)), chance.randint(1, 4)
    widths = [rarely(chance, width, [0, 2 * width + 1]) for _ in range(chance.randint(1, 5))]
    rows = (struct.pack("<i", each) + chance.randbytes(each * (1 if suffix == ".bvecs" else 4)) for each in widths)
    return f"a{suffix}", finished(chance, b"".join(rows)), None


def load_vecs(path, data, name):
    width = int(np.frombuffer(data, "<i4", 1)[0])
    records = np.frombuffer(data, [("width", "<i4"), ("row", vecs.DTYPES[path[1:]], (width,))])
    assert width and (records["width"] == width).all()
    return records["row"]


FAMILIES = {"npy": (npy_file, load_npy), "safetensors": (tensors_file, load_tensor)}
FAMILIES |= {"fbin": (bin_file, load_bin), "vecs": (vecs_file, load_vecs)}


def rows_or_refusal(path, data, name):
    try:
        return rows_of(BytesSource(path, data), name=name)
    except ValueError as error:
        assert str(error).startswith(repr(path)) and str(error).isprintable() and len(str(error)) < 1500
        return str(error)


def contents(array):
    """Its bytes, field by field, since padding has no value."""
    flat = array.ravel()
    return flat.tobytes() if flat.dtype.names is None else [contents(flat[name]) for name in flat.dtype.names]


def try_seed(family, seed):
    """Check one file, and return whether it was opened."""
    make, load = FAMILIES[family]
    path, data, name = case = make(random.Random(seed))
    found = rows_or_refusal(*case)
    try:
        with warnings.catch_warnings(action="ignore"):
            expected = load(path, data, name)
    except Exception as error:
        assert isinstance(found, str), (seed, case, error)
        return False
    if isinstance(found, str):
        assert expected is None or any(limit in found for limit in LIMITS), (seed, case, found)
    elif expected is not None:
        expected = np.asarray(expected)
        if expected.dtype.newbyteorder("=") != expected.dtype:
            expected = expected.astype(expected.dtype.newbyteorder("="))
        dtype = expected.dtype if found.dtype.isbuiltin != 2 else found.dtype
        assert (found.dtype, found.shape) == (dtype, expected.shape) and dtype.itemsize == expected.itemsize, seed
        assert contents(found.view(expected.dtype)) == contents(expected), seed
    return not isinstance(found, str)


@pytest.mark.parametrize("family", FAMILIES)
def test_any_header_gives_its_librarys_rows_or_a_clear_error(family):
    opened = [try_seed(family, seed) for seed in range(effort(1200, 10_000))]
    assert 0.1 < np.mean(opened) < 0.9


def some_view(chance):
    """Any slice of an array with its axes in any order."""
    array = np.arange(math.prod(shape := some_shape(chance)[:4]), dtype=chance.choice(["u1", "i2", "f8"])).reshape(
        shape
    )
    slices = [slice(chance.randint(0, 1), None, chance.randint(1, 2)) for _ in shape]
    return array[*slices, ...].transpose(chance.sample(range(len(shape)), len(shape)))


def archive_of(members, method):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, method)
    return out.getvalue()


def npz_members(chance, arrays):
    for name, array in arrays.items():
        np.save(out := io.BytesIO(), array)
        yield f"{name}.npy", out.getvalue()


def torch_members(chance, arrays):
    torch = pytest.importorskip("torch")
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    torch.save(tensors | {"other": [{1}, (2.0, "x")]}, out := io.BytesIO(), pickle_protocol=chance.randint(2, 5))
    with zipfile.ZipFile(out) as archive:
        yield from ((name, archive.read(name)) for name in archive.namelist() if "serialization_id" not in name)


ARCHIVES = {"npz": npz_members, "torch": torch_members}


def try_archive(family, seed):
    """Check an archive, whole or damaged. No library is the oracle, since one would run the damaged pickle."""
    chance = random.Random(seed)
    arrays = {name: some_view(chance) for name in chance.sample(["a", "b.c", "名"], chance.randint(1, 3))}
    members = dict(ARCHIVES[family](chance, arrays))
    method = zipfile.ZIP_DEFLATED if family == "npz" and chance.random() < 0.5 else zipfile.ZIP_STORED
    whole, first = archive_of(members, method), next(iter(members))
    within = archive_of(members | {first: spoiled(chance, spoiled(chance, members[first]))}, method)
    data = chance.choice([within, spoiled(chance, spoiled(chance, whole))])
    found = {name: rows_or_refusal("a", data, name) for name in arrays}
    with contextlib.suppress(ValueError):
        for name in arrays_of(BytesSource("a", data)):
            rows_or_refusal("a", data, name)
    has_checksums = method == zipfile.ZIP_DEFLATED and data != within
    for name, rows in found.items():
        if data == whole or (has_checksums and not isinstance(rows, str)):
            assert_same(rows, arrays[name])
    return not any(isinstance(rows, str) for rows in found.values())


@pytest.mark.parametrize("family", ARCHIVES)
def test_any_archive_gives_its_rows_or_a_clear_error(family):
    opened = [try_archive(family, seed) for seed in range(effort(300, 1500))]
    assert 0.1 < np.mean(opened) < 0.9


def test_any_strides_give_numpys_rows_at_any_size_of_read(monkeypatch):
    data = random.Random(0).randbytes(4000)
    for seed in range(effort(1000, 20_000)):
        chance = random.Random(seed)
        for limit in "_CHUNK_BYTES", "_LEAST_RUN_BYTES", "_READ_BYTES", "_GAP_BYTES":
            monkeypatch.setattr(strided, limit, chance.choice([0, 1, 8, 50, 1000]))
        dtype, shape = np.dtype(chance.choice(["u1", "<i4", ">i2"])), tuple(some_shape(chance)[:4])
        view = strided.View(dtype, shape, tuple(chance.choice([0, 1, 2, 4, 12, 200]) for _ in shape), seed % 9)
        if isinstance(found := strided.rows_of(BytesSource("a", data), view), Chunked) and found.shape[:1] != (0,):
            chunks = [np.atleast_1d(found.decode(chunk)) for chunk in range(len(found.bounds) - 1)]
            assert_same(
                np.concatenate(chunks).reshape(shape), np.ndarray(shape, dtype, data, view.offset, view.strides)
            )


def npy_with(descr="'b'", shape="(1,)"):
    text = f"{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}}}".encode()
    return "a.npy", b"\x93NUMPY\2\0" + struct.pack("<I", len(text)) + text, None


def tensors_with(text):
    return "a.safetensors", struct.pack("<Q", len(text)) + text.encode(), "a"


@pytest.mark.long
@pytest.mark.parametrize(
    "make",
    [
        lambda: npy_with(descr=repr("M8[" * 80_000)),
        lambda: npy_with(shape="(" + "1," * 120_000 + ")"),
        lambda: npy_with(shape="(0x" + "9" * 200_000 + ",)"),
        lambda: tensors_with("[" + "{}," * 900_000 + "{}]"),
        lambda: tensors_with("[" + "{}," * 20_000_000 + "{}]"),
        lambda: tensors_with('{"a": {"dtype": "U8", "data_offsets": [0, 0], "shape": [' + "9," * 1_000_000 + "9]}}"),
        lambda: tensors_with('{"__metadata__": {' + '"":"",' * 5_000_000 + '"":""}}'),
        lambda: ("a.index.json", b'{"weight_map": [' + b"{}," * 20_000_000 + b"{}]}", "a"),
    ],
)
def test_the_costliest_headers_are_refused_in_bounded_memory(make):
    case = make()
    tracemalloc.start()
    try:
        assert isinstance(rows_or_refusal(*case), str)
        assert tracemalloc.get_traced_memory()[1] < 256 << 20
    finally:
        tracemalloc.stop()


if __name__ == "__main__":
    deadline, tried, slowest_s = time.monotonic() + float(sys.argv[1]), Counter(), 0.0
    for seed in itertools.takewhile(lambda _: time.monotonic() < deadline, itertools.count(10_000)):
        for family in FAMILIES | ARCHIVES:
            started = time.process_time()
            check = try_seed if family in FAMILIES else try_archive
            tried[family, "opened" if check(family, seed) else "refused"] += 1
            slowest_s = max(slowest_s, time.process_time() - started)
    print(dict(tried), f"the slowest took {slowest_s:.3f} s")
