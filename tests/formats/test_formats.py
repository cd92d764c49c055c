"""Layouts against the files that NumPy and safetensors write, and against damaged copies of them."""

import io
import json
import struct
import warnings

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from sources import BytesSource, LocalSource, TimingOutSource, arrays_of, assert_same, find, refusal_of, rows_of

from rpc_server.formats import detect
from rpc_server.formats.contents import Chunked, Elsewhere
from rpc_server.formats.layout import Layout
from rpc_server.formats.npy import MAX_HEADER_BYTES as MAX_NPY_HEADER_BYTES
from rpc_server.formats.safetensors import MAX_VALUES as MAX_SAFETENSORS_VALUES

pytestmark = pytest.mark.filterwarnings("error")
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)

ROWS = np.arange(12, dtype=np.float32).reshape(4, 3)
ENTRY = {"dtype": "F32", "shape": [4, 3], "data_offsets": [0, 48]}
NOTHING = {"name": None, "dtype": None, "shape": None, "offset": 0}
SHAPES = hnp.array_shapes(min_dims=1, max_dims=3, min_side=0, max_side=4)
ANY_SHAPES = SHAPES | st.just(())
SCALARS = st.sampled_from(["?", "u1", "i2", "u4", "i8", "f2", "f4", "f8", "c8", "S3", "U2", "V5", "M8[ns]", "m8[5s]"])
FIELDS = st.tuples(st.text("aL3é名😀\\'\"/", min_size=1, max_size=4), SCALARS, st.sampled_from([(), (2,), (2, 1)]))
RECORDS = st.builds(np.dtype, st.lists(FIELDS, min_size=1, max_size=3, unique_by=lambda f: f[0]), align=st.booleans())
DTYPES = SCALARS.map(np.dtype) | RECORDS


def new_layout(path, **arguments):
    return detect.new_layout(path, detect.check_arguments(**arguments))


def layout_of(path, data, reads=None, **arguments):
    return find(BytesSource(path, data, reads), **arguments)


def assert_rows(path, data, expected, **arguments):
    assert_same(rows_of(BytesSource(path, data), **arguments), expected)


def refusal(path, data, **arguments):
    return refusal_of(BytesSource(path, data), **arguments)


def filled(dtype, shape):
    size_bytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, np.random.default_rng(0).bytes(size_bytes))


def saved(array, version=None):
    out = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        np.lib.format.write_array(out, array, version)
    return out.getvalue()


def npy_file(descr="'<f4'", shape="(4, 3)", fortran_order=False, length=0):
    text = f"{{'descr': {descr}, 'fortran_order': {fortran_order}, 'shape': {shape}}}".ljust(length).encode()
    return b"\x93NUMPY\2\0" + struct.pack("<I", len(text)) + text + ROWS.tobytes()


def tensors_file(text):
    return struct.pack("<Q", len(text)) + text.encode("latin-1") + ROWS.tobytes()


def tensor_file(**changes):
    return tensors_file(json.dumps({"a": ENTRY | changes}))


def bin_file(array):
    return struct.pack("<II", *array.shape) + array.tobytes()


@seeded
@given(DTYPES, ANY_SHAPES, st.sampled_from([None, (3, 0)]), st.sampled_from("CF"), st.sampled_from("<>"))
def test_what_numpy_saves_has_the_same_rows(dtype, shape, version, order, byte_order):
    array = filled(dtype.newbyteorder(byte_order), shape).copy(order)
    assert_rows("a.npy", saved(array, version), array)
    if shape:
        assert_rows("a.npy", saved(array, version), array, dtype=array.dtype, shape=(-1, *shape[1:]))


@pytest.mark.parametrize("shape", [(40_000, 8), (600, 1024), (3, 400_000), (5000, 7, 11), (2, 3, 200_000)])
def test_fortran_order_is_decoded_in_small_chunks_and_few_reads(shape):
    array, reads = np.asfortranarray(filled("f4", shape)), []
    source = BytesSource("a.npy", saved(array), reads)
    assert_same(rows_of(source), array)
    assert len(reads) < 500 and sum(count for _, count in reads) < 8 * array.nbytes
    found = find(source)
    assert isinstance(found, Chunked) and (shape[0] < 128 or found.decode(0).nbytes <= 1 << 20 < array.nbytes)


def test_big_endian_rows_come_out_native():
    array = filled(">i4", (100_000, 3))
    for dtype in None, ">i4", "<i4":
        assert_rows("a.npy", saved(array), array, dtype=dtype)
    assert_rows("a", b"x" + array.tobytes(), array, dtype=">i4", shape=(-1, 3), offset=1)
    assert "cut short" in refusal("a.npy", saved(array)[:-1])
    assert "big-endian" in refusal("a.npy", saved(ROWS), dtype=">f4")


def test_a_scalar_is_one_row_among_shards():
    for scalar in np.array(7, "<i4"), np.array(7, ">i4"):
        assert_rows("a.npy", saved(scalar), scalar, dtype="i4", shape=())
        assert_rows("a.npy", saved(scalar), scalar[None], shape=-1)


def test_float8_e5m2_is_read_as_numpy_saves_it():
    array = ROWS.astype(ml_dtypes.float8_e5m2)
    for dtype in None, "float8_e5m2":
        assert_rows("a.npy", saved(array), array, dtype=dtype)
    assert "of float8_e5m2, not" in refusal("a.npy", saved(array), dtype="float8_e4m3fn")


@seeded
@given(DTYPES, SHAPES)
def test_numpy_loads_a_new_npy_file(dtype, shape):
    layout, header = new_layout("a.npy", **NOTHING | {"dtype": dtype, "shape": shape})
    data = header + filled(dtype, shape).tobytes()
    assert layout == layout_of("a.npy", data) == Layout(dtype, shape, len(header))
    assert_rows("a.npy", data, np.load(io.BytesIO(data)))


def test_a_header_is_read_once_at_any_length_up_to_the_bound():
    for length, count in (0, 1), (8180, 1), (8181, 2), (MAX_NPY_HEADER_BYTES, 2):
        reads = []
        layout = layout_of("a.npy", npy_file(length=length) + bytes(1 << 20), reads)
        assert (layout.shape, len(reads)) == ((4, 3), count)
        assert sum(size for _, size in reads) == max(8192, layout.offset)


def test_a_new_header_may_outgrow_version_1():
    dtype = np.dtype([(f"{index:0100}", "u1") for index in range(700)])
    assert new_layout("a.npy", **NOTHING | {"dtype": dtype, "shape": 0})[1] == saved(np.empty(0, dtype), (2, 0))


def test_harmless_oddities_of_npy_are_read():
    assert_rows("a.npy", npy_file(shape="(4L, 3L)"), ROWS)
    assert_rows("a.npy", npy_file(shape="(1, 12)", fortran_order=True), ROWS.reshape(1, 12))
    assert_rows("a.npy", npy_file(shape="(2, 0, 2)", fortran_order=True), np.empty((2, 0, 2), "f4"))
    assert_rows("a.npy", npy_file("('<f4', (3,))", "(4,)"), ROWS)
    assert_rows("a.npy", npy_file("'>u1'", "(4, 12)"), ROWS.view("u1"))
    assert_rows("a.npy", npy_file("[('speed[m/s]', '<f4')]"), ROWS.view([("speed[m/s]", "f4")]))


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, ml_dtypes.float8_e5m2])
def test_dtype_names_the_opaque_items_of_a_npy_file(dtype):
    array = ROWS.astype(dtype)
    data = new_layout("a.npy", **NOTHING | {"dtype": dtype, "shape": (4, 3)})[1] + array.tobytes()
    assert_rows("a.npy", data, array, dtype=dtype)
    assert_rows("a.npy", data, array)
    assert_rows("a.npy", data, np.load(io.BytesIO(data)), dtype=f"V{array.itemsize}")
    assert layout_of("a.npy", data).offset % 64 == 0
    for other in {"float8_e4m3fn", "float8_e5m2", "int4", "float16"} - {array.dtype.name}:
        assert f"of {array.dtype}, not (4, 3) of {other}" in refusal("a.npy", data, dtype=other)
    assert_rows("a.npy", saved(ROWS.astype("bfloat16")), ROWS.astype("bfloat16"), dtype="bfloat16")


@seeded
@given(st.sampled_from(["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8", "c8"]), ANY_SHAPES)
def test_what_safetensors_saves_has_the_same_rows(dtype, shape):
    tensors = {"first": ROWS, "名": filled(dtype, shape)}
    for name, array in tensors.items():
        assert_rows("a.safetensors", safetensors.numpy.save(tensors, {"format": "np"}), array, name=name)


@pytest.mark.parametrize(
    "dtype", ["bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"]
)
def test_a_lone_tensor_of_small_floats_needs_no_name(dtype):
    array = filled(dtype, (4, 3))
    spec = safetensors.TensorSpec(dtype=dtype, shape=array.shape, data_ptr=array.ctypes.data, data_len=array.nbytes)
    assert_rows("a.safetensors", safetensors.serialize({"a": spec}, {"format": "pt"}), array)


@pytest.mark.parametrize(
    ("kind", "shape", "packed"),
    [("F4", [8, 12], (8, 6)), ("F4", [16, 2, 3], (16, 3)), ("F4", [32, 3], (48,)), ("F6_E2M3", [4, 16], (4, 12))],
)
def test_packed_floats_are_their_bytes(kind, shape, packed):
    data = tensor_file(dtype=kind, shape=shape)
    assert_rows("a.safetensors", data, np.frombuffer(safetensors.deserialize(data)[0][1]["data"], "u1").reshape(packed))


def test_a_shape_reshapes_a_tensor_and_never_reaches_the_next():
    data = safetensors.numpy.save({"a": ROWS, "b": -ROWS})
    for shape in (-1, 2), (2, 2, 3), (12,), (-1,):
        assert_rows("a.safetensors", data, ROWS.reshape(shape), name="a", shape=shape)
    for shape in (-1, 5), (8, 3), (2, 3), (-1, 0):
        assert "offset" not in refusal("a.safetensors", data, name="a", shape=shape)


@pytest.mark.parametrize("metadata", [{"tags": "," * 2_100_000}, {"a": '\\"[{' * 1_100_000, "b": "}"}], ids=len)
def test_metadata_of_any_text_is_passed_over(metadata):
    assert_rows("a.safetensors", safetensors.numpy.save({"a": ROWS, "b": -ROWS}, metadata), -ROWS, name="b")


@pytest.mark.long
def test_as_many_tensors_open_as_in_the_library():
    data = safetensors.numpy.save({f"t{index}": ROWS[index % 4] for index in range(300_000)}, {"format": "np"})
    assert_rows("a.safetensors", data, ROWS[3], name="t299999")


def test_a_container_reads_its_header_once_and_only_when_asked():
    reads, names = [], [f"layer.{index}" for index in range(500)]
    container = detect.Container(BytesSource("a", safetensors.numpy.save(dict.fromkeys(names, ROWS)), reads))
    assert not reads
    assert len({container.rows(detect.check_arguments(name=name)).offset for name in names}) == 500
    assert container.arrays() == dict.fromkeys(names, (ROWS.dtype, ROWS.shape))
    assert len(reads) == 2


def test_a_tensor_of_an_unknown_dtype_is_left_out_of_the_list():
    odd = {"dtype": "F2", "shape": [0], "data_offsets": [0, 0]}
    assert list(arrays_of(BytesSource("a", tensors_file(json.dumps({"a": ENTRY, "b": odd}))))) == ["a"]
    assert arrays_of(BytesSource("a", safetensors.numpy.save({}))) == {}
    assert arrays_of(BytesSource("a", saved(ROWS))) == {None: (ROWS.dtype, ROWS.shape)}


def test_an_index_leads_to_its_shards(tmp_path):
    (folder := tmp_path / "model").mkdir()
    safetensors.numpy.save_file({"a": ROWS, "b": -ROWS, "unlisted": ROWS}, folder / "1.safetensors")
    safetensors.numpy.save_file({"c": ROWS[0]}, folder / "2.safetensors")
    files = {"a": "1.safetensors", "b": "./1.safetensors", "c": "2.safetensors", "lost": "2.safetensors"}
    files |= {"above": "../x", "absolute": "/x", "number": 1}
    for name in "model.safetensors.index.json", "9f2c":
        (folder / name).write_text(json.dumps({"metadata": {"total_size": 1}, "weight_map": files}, indent=2))
        index = LocalSource(tmp_path, f"model/{name}")
        assert arrays_of(index) == {"a": ("f4", (4, 3)), "b": ("f4", (4, 3)), "c": ("f4", (3,))}
        assert find(index, name="b", format="safetensors") == Elsewhere("model/1.safetensors", "b")
        assert_same(rows_of(index, name="b", shape=(-1, 2)), -ROWS.reshape(6, 2))
        assert all("no file of its folder" in refusal_of(index, name=bad) for bad in ("above", "absolute", "number"))
    (folder / "2.safetensors").write_text(json.dumps({"weight_map": {"c": "2.safetensors"}}))
    with pytest.raises(ValueError, match="an index too"):
        arrays_of(index)


def test_a_missing_or_wrong_name_lists_a_few_with_the_closest_first():
    data = safetensors.numpy.save({f"layer.{index}.bias": ROWS for index in range(3000)} | {"word.weight": ROWS})
    assert "which tensor to read; it holds 3001: 'layer.0.bias'" in refusal("a.safetensors", data)
    assert "'word.wieght'; it holds 3001: 'word.weight', 'layer" in refusal("a.safetensors", data, name="word.wieght")


def test_a_tensor_whose_offsets_lie_in_another_is_refused():
    half = {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]}
    data = tensors_file(json.dumps({"a": half, "b": half}))
    assert "the one before ends at 24" in refusal("a.safetensors", data, name="b")


@pytest.mark.parametrize("shape", [(4, 3), (0, 3), (4, 0)])
@pytest.mark.parametrize(
    ("path", "dtype"),
    [
        ("a.fbin", "f4"),
        ("a.ibin", "i4"),
        ("a.u8bin", "u1"),
        ("A.I8BIN", "i1"),
        ("a.f16bin", "f2"),
        ("a.fbin.crop_nb_4", "f4"),
    ],
)
def test_the_fbin_family_is_read_and_made(path, dtype, shape):
    data = bin_file(filled(dtype, shape))
    assert_rows(path, data, filled(dtype, shape))
    assert new_layout(path, **NOTHING | {"dtype": dtype, "shape": shape}) == (layout_of(path, data), data[:8])


def test_ground_truth_gives_its_ids_and_by_offset_its_distances():
    data = bin_file(ROWS.astype("i4")) + ROWS.tobytes()
    assert_rows("a.ibin", data, ROWS.astype("i4"))
    assert_rows("a.ibin", data, ROWS, dtype="f4", shape=(-1, 3), offset=8 + 48)
    for path in "gt.fbin", "gt.u8bin", "gt.bin", "gt100":
        assert_rows(path, data, ROWS.astype("i4"), dtype="i4")
        assert_rows(path, data, ROWS.astype("u4"), dtype="u4", shape=(-1, 3))
        assert "offset=56" in refusal(path, data, dtype="f4")


@pytest.mark.parametrize("shape", [(4, 3), (1, 12), (12, 1), (0, 3)])
def test_an_fbin_header_may_be_two_uint64(shape):
    array = filled("f4", shape)
    data = struct.pack("<QQ", *shape) + array.tobytes()
    assert_rows("a.fbin", data, array)
    assert not array.size or "offset=16" in refusal("a.fbin", data[:-4])


def test_an_fbin_file_may_have_over_four_billion_rows():
    source = BytesSource("a.u8bin", struct.pack("<QQ", 2**32 + 5, 96))
    source.size_bytes += (2**32 + 5) * 96
    assert find(source) == Layout(np.dtype("u1"), (2**32 + 5, 96), 16)


@pytest.mark.parametrize("shape", [(1, 1), (4, 3), (3000, 5)])
@pytest.mark.parametrize(("path", "dtype"), [("a.fvecs", "f4"), ("a.ivecs", "i4"), ("A.BVECS", "u1")])
def test_the_vecs_family_is_read_without_its_lengths(path, dtype, shape):
    array = filled(dtype, shape)
    data = b"".join(struct.pack("<i", len(row)) + row.tobytes() for row in array)
    assert_rows(path, data, array)
    assert_rows(path, data, array, dtype=dtype, shape=(-1, shape[1]))
    assert "cut short" in refusal(path, data[:-1])
    longer = struct.pack("<i", 2 * shape[1] + 4 // array.itemsize) + bytes(2 * array[0].nbytes + 4)
    assert "differ in length" in refusal(path, data + longer)


def test_raw_rows_follow_the_arguments():
    data = ROWS.tobytes()
    assert_rows("a", data, ROWS.ravel(), dtype="f4")
    assert_rows("a", data, ROWS.ravel()[:5], dtype=np.float32, shape=np.int64(5))
    assert_rows("a", b"x" + data, ROWS, dtype="f4", shape=[-1, 3], offset=1)
    assert_rows("a", data, ROWS.reshape(2, 2, 3), dtype=(("f4", (3,)), (2,)))
    assert_rows("a", b"", ROWS[:0], dtype="f4", shape=(-1, 3))
    assert_rows("a", b"", ROWS[:, :0], dtype="f4", shape=(4, 0))
    assert new_layout("a", name=None, dtype="3f4", shape=4, offset=5) == (Layout(ROWS.dtype, (4, 3), 5), b"")


@pytest.mark.parametrize("name", ["float32", "bool", "bfloat16", "float8_e4m3fn"])
def test_a_torch_dtype_is_known_by_its_name(name):
    dtype = type("dtype", (), {"__module__": "torch", "__repr__": lambda _: f"torch.{name}"})()
    assert layout_of("a", bytes(8), dtype=dtype).dtype == name


def test_a_file_named_by_its_hash_is_known_by_its_start():
    assert_rows("blobs/9f2c", saved(ROWS, (1, 0)), ROWS)
    assert_rows("blobs/9f2c", safetensors.numpy.save({"a": ROWS}), ROWS)
    assert_rows("blobs/9f2c", safetensors.numpy.save({"a": ROWS}), ROWS, name="a", dtype="f4")


@pytest.mark.parametrize(
    ("path", "data"), [("a.NPY", saved(ROWS)), ("a.SafeTensors", tensor_file()), ("a.fbin", bin_file(ROWS))], ids=len
)
def test_a_header_holds_against_other_arguments_and_any_cut(path, data):
    for arguments in {"dtype": "f4", "shape": (4, 3)}, {"shape": (-1, 3)}, {"dtype": "3f4"}:
        assert_rows(path, data, ROWS, **arguments)
    for arguments in {"dtype": "i4"}, {"dtype": "2f4"}, {"shape": (3, 3)}, {"shape": (-1, 5)}:
        assert "header says shape (4, 3) of float32" in refusal(path, data, **arguments)
    for size_bytes in range(len(data)):
        assert "cut short" in refusal(path, data[:size_bytes])


BAD_FILES = [
    ("a.npy", saved(ROWS.astype(object)), "Python objects"),
    ("a.npy", saved(np.zeros(2, [("a", "O")])), "Python objects"),
    ("a.npy", b"PK\3\4" + bytes(99), "does not start as"),
    ("a.npy", b"\x93NUMPY\4\0" + bytes(99), "version 4.0"),
    ("a.npy", npy_file(length=MAX_NPY_HEADER_BYTES + 1), "over the limit"),
    ("a.npy", npy_file("'S0'"), "no size"),
    ("a.npy", npy_file("'V2147483647,V2147483647,V4'"), "too large"),
    ("a.npy", npy_file("'M8[s/0]'"), "divisor"),
    ("a.npy", npy_file(r"'m' '8[s\x2f0]'", "(4L,)"), "divisor"),
    ("a.npy", npy_file("()"), "damaged"),
    ("a.npy", npy_file("[" * 5000), "damaged"),
    ("a.npy", npy_file(shape="-" * 50_000 + "1"), "damaged"),
    ("a.npy", npy_file(shape="(-1, 3)"), "negative"),
    ("a.npy", npy_file(shape="(True, 3)"), "whole numbers"),
    ("a.npy", npy_file(shape=(1,) * 65), "at most 64"),
    ("a.npy", npy_file(shape=(0, 2**40, 2**40)), "too large"),
    ("a.safetensors", b"not a length at all", "over the limit"),
    ("a.index.json", b'{"weight_map": {"a": "b', "cut short"),
    ("a.index.json", b'{"a": 1}', "weight_map"),
    ("a.safetensors", tensors_file("{}")[:10], "no tensors"),
    ("a.safetensors", tensors_file("[]"), "no JSON object"),
    ("a.safetensors", tensors_file('{"\xff": 1}'), "utf-8"),
    ("a.safetensors", tensors_file('{"a": 1}'), "needs a dtype"),
    ("a.safetensors", tensors_file("[" * 100_000), "recursion"),
    ("a.safetensors", tensors_file("[" + "0," * MAX_SAFETENSORS_VALUES + "0]"), "values"),
    ("a.safetensors", tensor_file(dtype="F4", shape=[97]), "no whole number of bytes"),
    ("a.safetensors", tensor_file(dtype="\x1b" * 9999), "unknown"),
    ("a.safetensors", tensor_file(shape=[4.0, 3]), "whole numbers"),
    ("a.safetensors", tensor_file(shape=[True, 12]), "whole numbers"),
    ("a.safetensors", tensor_file(data_offsets=[False, 48]), "data_offsets"),
    ("a.safetensors", tensor_file(data_offsets=[-4, 44]), "data_offsets"),
    ("a.safetensors", tensor_file(data_offsets=[0, 44])[:-4], "offsets span 44"),
    ("a.safetensors", tensor_file(data_offsets=[4, 52]), "cut short"),
    ("a.safetensors", tensor_file(shape=[3, 3], data_offsets=[12, 48]), "starts at 12"),
    ("a.safetensors", tensor_file(shape=[3, 3], data_offsets=[0, 36]), "12 bytes follow"),
    ("a.u8bin", bin_file(ROWS), "items of 4 bytes, unlike uint8"),
    ("a.fbin", bin_file(ROWS) + ROWS.tobytes(), "distances are raw rows at offset=56"),
    ("a.ibin", bin_file(ROWS) + bytes(4), "4 bytes follow"),
    ("a.fbin", b"\xff" * 8, "too large"),
    ("a.bin", ROWS.tobytes(), "give dtype"),
    ("a.bin", b"", "give dtype"),
]


@pytest.mark.parametrize(("path", "data", "cause"), BAD_FILES, ids=[f"{path}: {cause}" for path, _, cause in BAD_FILES])
def test_a_bad_file_is_refused_with_its_cause(path, data, cause):
    assert cause in refusal(path, data)


@pytest.mark.parametrize(
    ("path", "arguments", "cause"),
    [
        ("a", {"dtype": "f4", "shape": (-1, 5)}, "8 bytes are left after 2 rows"),
        ("a", {"dtype": "f4", "shape": 13}, "cut short"),
        ("a", {"dtype": "f4", "shape": (-1, 0)}, "cannot be counted"),
        ("a", {"dtype": "f4", "shape": ()}, "at least one axis"),
        ("a", {"dtype": "f4", "offset": 52}, "past the end"),
        ("a", {"dtype": "T"}, "no fixed size"),
        ("a", {"dtype": "f4", "name": "x"}, "picks a tensor"),
        ("a.npy", {"name": "x"}, "picks a tensor"),
        ("a.npy", {"offset": 4}, "needs dtype"),
    ],
)
def test_a_wrong_value_is_refused_with_its_cause(path, arguments, cause):
    assert cause in refusal(path, ROWS.tobytes(), **arguments)


@pytest.mark.parametrize(
    ("key", "value"),
    [("name", 1), ("dtype", "f33"), ("dtype", "(2,f4"), ("shape", (1.5,)), ("offset", True), ("format", 1)],
)
def test_a_wrong_type_is_a_type_error_that_names_the_argument(key, value):
    with pytest.raises(TypeError, match=key):
        layout_of("a", b"", **{key: value})


@pytest.mark.parametrize(
    ("path", "arguments", "cause"),
    [
        ("a.safetensors", {"name": "a"}, "cannot make"),
        ("a.fvecs", {}, "cannot make"),
        ("a.pt", {}, "cannot make"),
        ("a", {"format": "npz"}, "cannot make"),
        ("a", {"dtype": ">f4"}, "big-endian"),
        ("a.npy", {"shape": ()}, "at least one axis"),
        ("a.npy", {"name": "a"}, "picks a tensor"),
        ("a.npy", {"dtype": None}, "needs dtype and shape"),
        ("a", {"shape": (-1, 3)}, "number of rows"),
        ("a", {"shape": (2**61, 3)}, "too large"),
        ("a.npy", {"offset": 8}, "offset is for raw"),
        ("a.npy", {"dtype": [("a", ml_dtypes.bfloat16)]}, "cannot describe"),
        ("a.fbin", {"dtype": "f8"}, "holds float32"),
        ("a.fbin", {"shape": 4}, "two axes"),
        ("a.fbin", {"shape": (2**32, 1)}, "each under"),
    ],
)
def test_a_file_that_cannot_be_made_is_refused_with_its_cause(path, arguments, cause):
    with pytest.raises(ValueError, match=f"^{path!r}.*{cause}"):
        new_layout(path, **NOTHING | {"dtype": "f4", "shape": (4, 3)} | arguments)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"shape": (3, -1)}, "none negative"),
        ({"offset": -4}, "offset must be"),
        ({"format": "numpy"}, "one of 'raw', 'npy'"),
        ({"format": "npy", "offset": 8}, "offset is for raw"),
    ],
)
def test_arguments_that_fit_no_file_are_refused(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        detect.check_arguments(**arguments)


def test_format_overrides_the_suffix_of_a_new_file():
    for path, format, header in (
        ("a", "npy", saved(ROWS)[:128]),
        ("a.npy", "raw", b""),
        ("a.bin", "fbin", b"\4\0\0\0\3\0\0\0"),
    ):
        arguments = {"dtype": "f4", "shape": (4, 3), "format": format}
        assert new_layout(path, **arguments)[1] == header
        assert_rows(path, header + ROWS.tobytes(), ROWS, **arguments)


def test_a_failed_read_is_not_blamed_on_the_file():
    with pytest.raises(TimeoutError):
        find(TimingOutSource("a.npy", npy_file(length=9000)))
