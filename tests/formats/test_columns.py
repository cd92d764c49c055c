"""Arrow IPC and Parquet files that pyarrow writes give the columns that it reads."""

import struct
from functools import partial

import damage
import numpy as np
import pytest
from damage import assert_same, numbers
from sources import BytesSource, LocalSource, arrays_of, find, rows_of, source_of
from support import effort

from rpc_server.formats import libraries, parquet, parquet_parts
from rpc_server.formats.contents import Chunked, Scattered
from rpc_server.formats.layout import Layout

pa = pytest.importorskip("pyarrow")
feather = pytest.importorskip("pyarrow.feather")
pq = pytest.importorskip("pyarrow.parquet")

X = numbers((23, 3, 4))


def fixed(array):
    values = pa.array(array.ravel())
    for length in array.shape[:0:-1]:
        values = pa.FixedSizeListArray.from_arrays(values, length)
    return values


def lists(array, kind=pa.list_):
    item = pa.from_numpy_dtype(array.dtype)
    for _ in array.shape[1:]:
        item = kind(item)
    return pa.array(array.tolist(), item)


COLUMNS = {
    **{dtype: (numbers(23, dtype), pa.array) for dtype in ("i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f8")},
    "bool": (X[:, 0, 0] > 50, pa.array),
    "masks": (X[:, :, 0] > 50, fixed),
    "fixed": (X[:, 0], fixed),
    "nested": (X, fixed),
    "tensor": (X, pa.FixedShapeTensorArray.from_numpy_ndarray),
    "lists": (X[:, 1], lists),
    "lists.large": (X[:, 2], partial(lists, kind=pa.large_list)),
    "lists of lists": (X, lists),
    "lists of fixed": (X, lambda array: pa.array(array.tolist(), pa.list_(pa.list_(pa.float32(), 4)))),
    "empty lists": (X[:, 0, :0], lists),
}
OTHERS = {
    "text": pa.array(map(str, range(23))),
    "nothing": pa.nulls(23),
    "labels": pa.array("ab" * 11 + "c").dictionary_encode(),
    "struct": pa.array([{"a": 1, "b": ["x"]}] * 23),
    "map": pa.array([[("a", 1)]] * 23, pa.map_(pa.string(), pa.int8())),
    "time": pa.array(range(23), pa.timestamp("ms")),
}
TABLE = pa.table(OTHERS | {name: convert(array) for name, (array, convert) in COLUMNS.items()})


def save_ipc(new, path, table, rows=None, **options):
    with new(path, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, rows)


def save_parquet(path, table, rows=None, **options):
    pq.write_table(table, path, row_group_size=rows, **options)


save_file, save_stream = partial(save_ipc, pa.ipc.new_file), partial(save_ipc, pa.ipc.new_stream)
SAVERS = {
    "file.arrow": save_file,
    "stream.arrow": save_stream,
    "zstd.arrow": partial(save_stream, compression="zstd"),
    "lz4.feather": lambda path, table, rows=None: feather.write_feather(table, path, chunksize=rows),
    "x.parquet": save_parquet,
}


@pytest.fixture(params=SAVERS)
def save(request, tmp_path):
    """Save a table, or one column named x, in each kind of file."""

    def save(table, rows=None):
        SAVERS[request.param](
            tmp_path / request.param, table if isinstance(table, pa.Table) else pa.table({"x": table}), rows
        )
        return tmp_path / request.param

    save.format = "Parquet" if "parquet" in request.param else "Arrow"
    return save


def assert_all_columns(path, rows=slice(None)):
    assert arrays_of(path) == {name: (array.dtype, array[rows].shape) for name, (array, _) in COLUMNS.items()}
    for name, (array, _) in COLUMNS.items():
        assert_same(rows_of(path, name=name), array[rows])


@pytest.mark.parametrize("rows", [None, 5])
def test_every_kind_of_column(save, rows):
    assert_all_columns(save(TABLE, rows))


def test_a_slice_of_a_table(save):
    assert_all_columns(save(TABLE.slice(3, 17), 9), slice(3, 20))


@pytest.mark.parametrize("saver", [save_file, save_stream])
@pytest.mark.parametrize("options", [{"metadata_version": pa.ipc.MetadataVersion.V4}, {"use_legacy_format": True}])
def test_older_versions_of_arrow(tmp_path, saver, options):
    saver(tmp_path / "x.arrow", TABLE, 9, **options)
    assert_all_columns(tmp_path / "x.arrow")


@pytest.mark.parametrize(
    "options",
    [
        {"version": "1.0", "compression": "none"},
        {"data_page_version": "2.0", "compression": "zstd", "data_page_size": 64, "write_batch_size": 4},
        {"compression": "gzip", "use_dictionary": False, "write_statistics": False},
        {"compression": "lz4", "use_compliant_nested_type": False, "write_page_index": True},
        {"compression": "brotli", "store_schema": False, "write_page_checksum": True},
    ],
)
def test_options_of_parquet(tmp_path, options):
    save_parquet(tmp_path / "x.parquet", TABLE, 9, **options)
    table = pq.read_table(tmp_path / "x.parquet")
    for name, (array, _) in COLUMNS.items():
        assert rows_of(tmp_path / "x.parquet", name=name).ravel().tolist() == array.ravel().tolist()
        assert np.ravel(table[name].to_pylist()).tolist() == array.ravel().tolist()


@pytest.mark.parametrize("version", [pa.ipc.MetadataVersion.V4, pa.ipc.MetadataVersion.V5])
def test_a_column_after_those_with_unusual_buffers(tmp_path, version):
    kinds, places = pa.array([0, 1, 0], pa.int8()), pa.array([0, 0, 1], pa.int32())
    table = {
        "views": pa.array(["long enough to need a buffer"] * 3, pa.string_view()),
        "list views": pa.array([[1]] * 3, pa.list_view(pa.int8())),
        "sparse": pa.UnionArray.from_sparse(kinds, [pa.array([1, 2, 3]), pa.array("abc")]),
        "dense": pa.UnionArray.from_dense(kinds, places, [pa.array([1, 2]), pa.array("a")]),
        "runs": pa.RunEndEncodedArray.from_arrays([3], ["a"]),
        "x": fixed(X[:3]),
    }
    if version == pa.ipc.MetadataVersion.V4:
        del table["runs"]  # They came with V5.
    save_stream(tmp_path / "x.arrow", pa.table(table), metadata_version=version)
    assert_same(rows_of(tmp_path / "x.arrow", name="x"), X[:3])


@pytest.mark.parametrize("saver", [save_file, save_stream])
@pytest.mark.parametrize("convert", [fixed, lists])
@pytest.mark.parametrize(("rows", "kind"), [(None, Layout), (100, Scattered)])
def test_uncompressed_arrow_lies_in_place_and_its_values_are_not_read(tmp_path, saver, convert, rows, kind):
    saver(tmp_path / "x.arrow", pa.table({"x": convert(numbers((400, 512)))}), rows)
    source = LocalSource(tmp_path, "x.arrow")
    assert isinstance(find(source), kind)
    assert sum(count for *_, count in source.reads) < source.size_bytes / 10


@pytest.mark.parametrize("name", ["zstd.arrow", "lz4.feather", "x.parquet"])
def test_a_chunk_is_one_column_of_one_batch(tmp_path, name):
    noise = np.random.default_rng(0).random((400, 200))
    SAVERS[name](tmp_path / name, pa.table({"x": np.arange(400), "noise": fixed(noise)}), 100)
    source = LocalSource(tmp_path, name)
    found = find(source, name="x")
    assert isinstance(found, Chunked) and list(found.bounds) == [0, 100, 200, 300, 400]
    source.reads.clear()
    assert_same(found.decode(2), np.arange(200, 300))
    assert sum(count for *_, count in source.reads) < 20_000
    damage.assert_threads_agree(find(source, name="noise"), noise)


def test_empty_tables_and_batches(save):
    assert_same(rows_of(save(fixed(X)[:0])), X[:0])
    assert_same(rows_of(save(pa.chunked_array([lists(X)[:0], lists(X), lists(X)[:0]]))), X)


@pytest.mark.parametrize(
    ("column", "cause"),
    [
        (pa.array([1.0, 2.0, None]), "nulls"),
        (pa.array([True, False, None]), "nulls"),
        (pa.array([[1, 2], [3, 4], [5, None]], pa.list_(pa.int8(), 2)), "nulls"),
        (pa.array([[1, 2], [3, 4], [5, None]]), "nulls"),
        (pa.array([[1], [2], None]), "nulls"),
        (pa.array([None, [1], [2]]), "nulls"),
        (pa.array([[], [], None], pa.list_(pa.int8())), "nulls"),
        (pa.array([[1, 2], [3, 4], [5]]), "several lengths"),
        (pa.array([[1, 2], [3], [4, 5, 6]]), "several lengths"),
        (pa.array([[], [], [1]]), "several lengths"),
        (pa.array([[[1, 2]], [[3, 4]], [[5], [6]]]), "several lengths"),
        (pa.array("abc"), "type string"),
        (pa.array([1, 2, 3], pa.date32()), "type date32"),
    ],
)
@pytest.mark.parametrize("rows", [None, 2])
def test_nulls_ragged_lists_and_other_types_are_refused_by_name(save, column, cause, rows):
    with pytest.raises(ValueError, match=f"{save.format} column 'x' .*{cause}"):
        rows_of(save(column, rows))


def test_parquet_with_no_statistics_refuses_nulls_as_it_decodes(tmp_path):
    save_parquet(tmp_path / "x.parquet", pa.table({"x": [1, None]}), write_statistics=False)
    with pytest.raises(ValueError, match="Parquet column 'x' has nulls"):
        find(tmp_path / "x.parquet").decode(0)


def test_permuted_tensors_and_repeated_names_are_refused(save):
    with pytest.raises(ValueError, match="permuted"):
        find(save(pa.FixedShapeTensorArray.from_numpy_ndarray(X.transpose(0, 2, 1))))
    with pytest.raises(ValueError, match="'x' is there 2 times"):
        find(save(pa.table([[1], [2]], names=["x", "x"])))


def test_a_summary_of_other_parquet_files_and_feather_1_are_refused(tmp_path):
    table, found = pa.table({"x": [1, 2]}), []
    pq.write_to_dataset(table, tmp_path, metadata_collector=found)
    pq.write_metadata(table.schema, tmp_path / "_metadata", metadata_collector=found)
    with pytest.raises(ValueError, match=r"Parquet.* other files"):
        find(tmp_path / "_metadata")
    (tmp_path / "old").write_bytes(b"FEA1" + bytes(60) + b"FEA1")
    with pytest.raises(ValueError, match="Feather 1"):
        find(tmp_path / "old", dtype="f4")


@pytest.mark.parametrize("name", ["zstd.arrow", "x.parquet"])
def test_a_chunk_past_the_limit_is_refused_at_the_open(tmp_path, monkeypatch, name):
    SAVERS[name](tmp_path / name, pa.table({"x": lists(X)}))
    monkeypatch.setattr(libraries, "MAX_CHUNK_BYTES", X.nbytes - 1)
    with pytest.raises(ValueError, match=f"column 'x' would decode {X.nbytes} bytes"):
        find(tmp_path / name)


@pytest.fixture
def save_large(tmp_path, monkeypatch):
    """Save one row group in many small pages, and have it decoded in parts of a few."""
    monkeypatch.setattr(parquet_parts, "PART_BYTES", 1)

    def save(table, **options):
        table = table if isinstance(table, pa.Table) else pa.table({"x": table})
        options = {"data_page_size": 1, "write_batch_size": 5, "data_page_version": "1.0"} | options
        save_parquet(tmp_path / "x.parquet", table, **options)
        return tmp_path / "x.parquet"

    return save


@pytest.mark.parametrize(
    "options",
    [{}, {"data_page_version": "2.0", "use_dictionary": False}, {"rows": 20, "dictionary_pagesize_limit": 20}],
)
def test_every_kind_of_column_in_parts_of_a_row_group(save_large, options):
    assert_all_columns(save_large(TABLE, **options))


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("convert", [fixed, lists])
def test_a_row_group_past_the_limit_is_served_in_parts(save_large, monkeypatch, convert, version):
    rows = np.random.default_rng(0).random((100, 3, 70))
    path = save_large(convert(rows), write_batch_size=500, data_page_version=version, use_dictionary=False)
    monkeypatch.setattr(libraries, "MAX_CHUNK_BYTES", rows.nbytes // 4)
    found = find(source := source_of(path))
    parts = range(len(found.bounds) - 1)
    damage.assert_threads_agree(find(path), rows)

    def read_for(part):
        source.reads.clear()
        assert_same(found.decode(part), rows[found.bounds[part] : found.bounds[part + 1]])
        return sum(count for *_, count in source.reads) / source.size_bytes

    assert read_for(parts[-1]) < (3 if (convert, version) == (lists, "1.0") else 0.5)
    assert max(map(read_for, parts[::-1])) < 0.25


def test_a_writer_that_does_not_count_pages_still_gets_parts(save_large, monkeypatch):
    path, real = save_large(lists(X)), parquet.row_groups
    monkeypatch.setattr(parquet, "row_groups", lambda footer: [[real(footer)[0][0]._replace(pages=0)]])
    assert len(find(path).bounds) > 2
    assert_same(rows_of(path), X)


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize(("first", "last"), [([[1, 2], [3, 4]], [[5] * 8]), ([[1] * 8], [[2, 3], [4, 5]])])
def test_uneven_lists_that_add_up_never_shift_the_rows_of_other_parts(save_large, version, first, last):
    rows = [*first, *np.arange(400).reshape(100, 4).tolist(), *last]
    found = find(save_large(pa.array(rows), data_page_version=version, write_statistics=False))
    with pytest.raises(ValueError, match="several lengths"):
        found.decode(len(found.bounds) // 2)


def test_nulls_damage_and_errors_of_the_source_in_parts(save_large):
    with pytest.raises(ValueError, match="'x' has nulls"):
        rows_of(save_large(pa.array([[1, 2]] * 50 + [[3, None]]), write_statistics=False))
    with pytest.raises(ValueError, match="several lengths"):
        rows_of(save_large(pa.array([[1, 2]] * 50 + [[], [3, 4, 5]]), write_statistics=False))
    damage.assert_damage_is_refused_or_read(save_large(lists(X)), ["x"], effort(40, 1000))
    noise = np.random.default_rng(0).random((12, 300))
    damage.assert_source_errors_pass(save_large(lists(noise), write_batch_size=400, use_dictionary=False))


@pytest.mark.parametrize("compression", ["lz4", "zstd"])
@pytest.mark.parametrize(("claim", "cause"), [(8000, "decompress"), (9000, "decompress"), (1 << 40, "over the limit")])
def test_an_arrow_buffer_of_another_size_than_it_claims_is_refused(tmp_path, compression, claim, cause):
    save_stream(tmp_path / "x.arrow", pa.table({"x": np.zeros(1111)}), compression=compression)
    data = (tmp_path / "x.arrow").read_bytes().replace(struct.pack("<q", 8888), struct.pack("<q", claim))
    with pytest.raises(ValueError, match=f"Arrow.* {cause}"):
        rows_of(BytesSource("x.arrow", data))


def test_a_wrong_checksum_of_a_parquet_page_is_refused(tmp_path):
    options = {"compression": "none", "use_dictionary": False, "write_page_checksum": True}
    save_parquet(tmp_path / "x.parquet", pa.table({"x": X.ravel()}), **options)
    data = (tmp_path / "x.parquet").read_bytes().replace(X.tobytes(), X[::-1].tobytes())
    with pytest.raises(ValueError, match=r"Parquet.* checksum"):
        rows_of(BytesSource("x.parquet", data))


def test_parquet_pages_that_hold_more_than_the_footer_says_are_not_decoded(tmp_path):
    for name, length in ("small", 9000), ("large", 900_000):
        table = pa.table({"x": fixed(np.zeros((1, length), "i4")).cast(pa.list_(pa.int32()))})
        save_parquet(tmp_path / name, table, compression="none")
    small, large = (tmp_path / "small").read_bytes(), (tmp_path / "large").read_bytes()
    pages = len(small) - 8 - int.from_bytes(small[-8:-4], "little")
    with pytest.raises(ValueError, match=r"Parquet.* hold 900000 values, and the footer says 9000"):
        rows_of(BytesSource("x.parquet", large[:pages] + small[pages:]))


def test_a_parquet_footer_on_which_pyarrow_would_end_the_process(tmp_path):
    save_parquet(tmp_path / "x.parquet", pa.table({"x": [1.0], "y": [2.0]}), store_schema=False)
    data, optional = (tmp_path / "x.parquet").read_bytes(), b"\x25\x02\x18\x01x"
    assert data.count(optional) == 1
    source = BytesSource("x.parquet", data.replace(optional, b"\x25\x00\x18\x01x"))  # Its statistics no longer suit it.
    damage.read_or_refuse(source, name="x")
    assert "y" in arrays_of(source)


def test_two_streams_in_one_file_are_refused_and_one_with_no_end_mark_is_read(tmp_path):
    save_stream(tmp_path / "x.arrow", pa.table({"x": fixed(X)}))
    data = (tmp_path / "x.arrow").read_bytes()
    assert_same(rows_of(BytesSource("x.arrow", data[:-8])), X)
    with pytest.raises(ValueError, match=r"Arrow.* follow the end"):
        find(BytesSource("x.arrow", data * 2))


def test_damaged_and_cut_files(save):
    names = ["bool", "nested", "lists"]
    path = save(TABLE.select(["text", *names]).slice(0, 4), 2)
    damage.assert_damage_is_refused_or_read(path, names, effort(40, 300))
    damage.assert_cuts_are_refused(save(fixed(X)), "x", save.format)


def test_errors_of_the_source_pass_through(save):
    damage.assert_source_errors_pass(save(lists(np.random.default_rng(0).random((40, 300))), 20))


def test_it_is_known_by_its_bytes_and_names_its_extra(save, tmp_path, monkeypatch):
    path = save(fixed(X)).rename(tmp_path / "data.bin")
    assert_same(rows_of(path, dtype="f4"), X)
    damage.assert_names_its_extra(monkeypatch, path, ["pyarrow", "pyarrow.parquet"], "arrow")
