"""Zarr arrays that zarr writes give the rows that it reads."""

import json
import shutil

import damage
import numpy as np
import pytest
from damage import assert_same, numbers
from sources import LocalSource, arrays_of, find, rows_of, source_of
from support import effort

zarr = pytest.importorskip("zarr")
numcodecs = pytest.importorskip("numcodecs")

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(Zarr version 3 spec|Zarr V3 spec|Zarr format 3 spec|sharding_indexed)"
)

X = numbers((11, 6, 5))
COMPRESSORS = ["zstd", "blosc", "lz4", "gzip", "zlib", "bz2", "lzma"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.zarr"


def save(path, data=X, chunks=(4, 6, 5), **options):
    array = zarr.create_array(path, shape=data.shape, dtype=data.dtype, chunks=chunks, overwrite=True, **options)
    array[...] = data
    return path


def assert_reads_as_zarr(path):
    assert_same(rows_of(path), zarr.open_array(path, mode="r")[...])


def codec(name, **configuration):
    return {"name": name, "configuration": configuration}


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compressors": None},
        {"chunks": (4, 4, 3)},
        {"chunks": (20, 8, 5), "order": "F"},
        {"chunks": (4, 4, 3), "order": "F", "chunk_key_encoding": {"name": "v2", "separator": "/"}},
        *({"compressors": {"id": name}} for name in COMPRESSORS),
        {"compressors": {"id": "blosc", "cname": "zstd", "shuffle": 2}},
        {"compressors": {"id": "zstd", "checksum": True}},
        {"compressors": {"id": "lzma", "format": 3, "filters": [{"id": 33, "preset": 1}]}},
        {"filters": [{"id": "delta", "dtype": "<f4"}, {"id": "shuffle", "elementsize": 4}], "order": "F"},
        {"filters": [{"id": "fixedscaleoffset", "offset": 3, "scale": 7, "dtype": "<f4", "astype": "<i2"}]},
        {"filters": [{"id": "quantize", "digits": 1, "dtype": "<f4", "astype": "<f2"}]},
        {"filters": [{"id": "astype", "encode_dtype": ">i2", "decode_dtype": "<f4"}]},
        {"filters": [{"id": "bitround", "keepbits": 3}]},
        {"filters": [{"id": "crc32"}, {"id": "zlib"}], "compressors": {"id": "fletcher32"}},
        {"filters": [{"id": "adler32"}], "compressors": {"id": "jenkins_lookup3"}},
    ],
    ids=str,
)
def test_options_of_zarr_2(path, options):
    options = options | {"filters": [*map(numcodecs.get_codec, options.get("filters", []))] or None}
    assert_reads_as_zarr(save(path, zarr_format=2, **options))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"compressors": None},
        {"chunks": (4, 4, 3), "chunk_key_encoding": {"name": "default", "separator": "."}},
        {"chunk_key_encoding": {"name": "v2", "separator": "."}},
        {"compressors": [codec("gzip", level=1), {"name": "crc32c"}]},
        {"compressors": [{"name": "crc32c"}, codec("blosc", cname="lz4", clevel=1)]},
        {"compressors": [codec("numcodecs.shuffle", elementsize=4), codec("numcodecs.lz4")]},
        {"serializer": codec("bytes", endian="big")},
        {"chunks": (4, 4, 3), "filters": [codec("transpose", order=(1, 2, 0))]},
        {"filters": [codec("transpose", order=(1, 2, 0)), codec("transpose", order=(0, 2, 1))]},
        {"filters": [codec("numcodecs.delta", dtype="<f4")]},
        {"filters": [codec("numcodecs.fixedscaleoffset", offset=3, scale=7, dtype="<f4", astype="<i2")]},
        {"filters": [codec("numcodecs.bitround", keepbits=3)]},
        {"chunks": (2, 6, 5), "shards": (8, 6, 5)},
        {"chunks": (2, 2, 3), "shards": (4, 4, 6), "filters": [codec("transpose", order=(2, 0, 1))]},
        {"chunks": (2, 2, 5), "shards": {"shape": (4, 6, 5), "index_location": "start"}, "compressors": None},
    ],
    ids=str,
)
def test_options_of_zarr_3(path, options):
    assert_reads_as_zarr(save(path, **options))


@pytest.mark.parametrize("version", [2, 3])
def test_dtypes(path, version):
    for dtype in bool, "i1", "u8", "f2", ">f8", ">i2", "c8", "M8[s]", "S3", "U2", [("a", "<i2"), ("b", "<f4")]:
        assert_reads_as_zarr(save(path, numbers((5, 2), dtype), (3, 2), zarr_format=version))


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(("shape", "chunks"), [((), ()), ((0, 3), (2, 3)), ((3, 0), (2, 1)), ((700,), (300,))])
def test_scalars_vectors_and_empty_arrays(path, version, shape, chunks):
    data = np.asarray(numbers(shape) + 1)
    assert_same(rows_of(save(path, data, chunks, zarr_format=version)), data)


@pytest.mark.parametrize("options", [{"zarr_format": 2}, {}, {"shards": (4, 4)}])
@pytest.mark.parametrize(("dtype", "fill"), [("f4", np.nan), (">i2", -7), ("c8", 1 - 2j), ("u1", None)])
def test_unwritten_chunks_hold_the_fill_value(path, options, dtype, fill):
    zarr.create_array(path, shape=(9, 4), dtype=dtype, chunks=(2, 2), fill_value=fill, **options)[2:4, :2] = 1
    assert_reads_as_zarr(path)


def test_an_empty_array_with_chunks_of_no_size(path):
    edit(save(path, X[:0], zarr_format=2) / ".zarray", chunks=[0, 6, 5])
    assert_same(rows_of(path), X[:0])


def test_an_array_that_is_removed_does_not_read_as_unwritten(path):
    found = find(save(path))
    shutil.rmtree(path)
    with pytest.raises(ValueError, match=r"Zarr.* removed"):
        found.decode(0)


@pytest.mark.parametrize("version", [2, 3])
def test_the_members_of_a_group(path, version):
    group = zarr.create_group(path, zarr_format=version, attributes={"title": "test"})
    group.create_array("a/b/x", data=X)
    group.create_array("y", data=X[0])
    group.create_array("text", shape=(2,), dtype=str)
    (path / "notes.txt").write_text("no array")
    (path / "stray").mkdir()
    assert arrays_of(path) == {"a/b/x": (X.dtype, X.shape), "y": (X.dtype, X[0].shape)}
    assert_same(rows_of(path, name="/a/b/x"), X)
    assert_same(rows_of(path / "a"), X)
    assert_same(rows_of(LocalSource(path, "."), name="y"), X[0])
    for name in "a", "", "../data.zarr/y", "notes.txt", "y\0":
        with pytest.raises(ValueError, match=r"is named .*'a/b/x'"):
            find(path, name=name)
    with pytest.raises(ValueError, match="Zarr array 'text' uses the codec 'vlen-utf8'"):
        find(path, name="text")


def test_a_member_opens_where_folders_cannot_be_listed(path, monkeypatch):
    zarr.create_group(path).create_array("a/x", data=X)
    monkeypatch.setattr(LocalSource, "names", None)
    assert_same(rows_of(path, name="a/x"), X)


def test_a_group_that_holds_itself_is_refused(path):
    zarr.create_group(path)
    (path / "a").symlink_to(".")
    (path / "b").symlink_to(".")
    with pytest.raises(ValueError, match=r"Zarr.* nest"):
        arrays_of(path)


def test_a_row_of_a_shard_reads_only_its_chunk_and_the_index_once(path):
    source = source_of(save(path, chunks=(1, 6, 5), shards=(11, 6, 5), compressors=None))
    found = find(source)
    source.reads.clear()
    assert_same(np.concatenate([found.decode(7), found.decode(2)]), X[[7, 2]])
    assert [count for *_, count in source.reads] == [11 * 16 + 4, X[0].nbytes, X[0].nbytes]


@pytest.mark.parametrize("place", ["filters", "compressor", "codecs", "shard", "index"])
def test_a_codec_off_the_list_is_never_built(path, monkeypatch, place):
    if place in ("filters", "compressor"):
        edit(
            save(path, zarr_format=2) / ".zarray",
            **{place: [{"id": "pickle"}] if place == "filters" else {"id": "pickle"}},
        )
    else:
        codecs = json.loads((save(path, shards=(4, 6, 5)) / "zarr.json").read_text())["codecs"]
        shard = codecs[0]["configuration"]
        {"codecs": codecs, "shard": shard["codecs"], "index": shard["index_codecs"]}[place].append(
            codec("numcodecs.pickle")
        )
        edit(path / "zarr.json", codecs=codecs)
    monkeypatch.setattr(numcodecs.Pickle, "__init__", lambda *_: pytest.fail("it was built"))
    with pytest.raises(
        ValueError, match="around its shards" if place == "codecs" else "Zarr array uses the codec 'pickle'"
    ):
        find(path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"chunks": [1 << 30, 6, 5]}, "over the limit"),
        ({"shape": [1 << 10, 1 << 10, 1 << 10], "chunks": [1 << 10, 32, 32]}, "over the limit"),
        ({"shape": [1 << 60, 1, 1], "chunks": [1, 1, 1]}, "larger chunks"),
        ({"shape": [1, 1 << 10, 1 << 10], "chunks": [1, 1, 1]}, "wider chunks"),
        ({"chunks": [0, 6, 5]}, "damaged"),
        ({"chunks": [4, 6]}, "damaged"),
        ({"dtype": "|O"}, "damaged"),
        ({"filters": [{"id": "zlib"}]}, "one compressor"),
        ({"filters": [{"id": "astype", "encode_dtype": "|O", "decode_dtype": "<f4"}]}, "do not suit"),
    ],
)
def test_metadata_past_a_limit_or_unusable_is_refused_at_the_open(path, changes, cause):
    edit(save(path, zarr_format=2) / ".zarray", **changes)
    with pytest.raises(ValueError, match=f"Zarr array .*{cause}"):
        find(path)


@pytest.mark.parametrize("name", COMPRESSORS)
def test_a_chunk_of_another_size_or_cut_short_is_refused(path, name):
    whole = (save(path, numbers(1000, "u1"), (1000,), zarr_format=2, compressors={"id": name}) / "0").read_bytes()
    encode = numcodecs.get_codec({"id": name} | ({"preset": 0} if name == "lzma" else {})).encode
    for chunk in encode(bytes(999)), encode(bytes(1001)), encode(bytes(16 << 20)), whole[:-1], whole[:9], b"":
        (path / "0").write_bytes(chunk)
        damage.assert_refused_in_little_memory(path, "Zarr array is damaged")


def test_zstd_frames_that_do_not_give_their_size(path):
    def frame(data):
        """Make a frame as a streaming writer does, of one block that is left as it is."""
        return b"\x28\xb5\x2f\xfd\x00\x50" + (len(data) << 3 | 1).to_bytes(3, "little") + data

    save(path, chunks=X.shape)
    (path / "c/0/0/0").write_bytes(frame(X.tobytes()))
    assert_same(rows_of(path), X)
    for data in X.tobytes()[:-4], X.tobytes() + bytes(4):
        (path / "c/0/0/0").write_bytes(frame(data))
        with pytest.raises(ValueError, match="Zarr array is damaged"):
            rows_of(path)


@pytest.mark.parametrize("size", [255, 256, 65791, 65792, 3 << 20])
def test_each_width_of_a_zstd_frames_size(path, size):
    data = np.resize(numbers(100, "u1"), size)
    assert_same(rows_of(save(path, data, (size,))), data)


def test_any_damage_under_a_checksum_is_refused(path):
    save(path, chunks=(4, 6, 5), shards=(12, 6, 5), compressors=[codec("zstd", level=1), {"name": "crc32c"}])
    whole = (path / "c/0/0/0").read_bytes()
    for data in {*damage.damaged(whole, effort(30, 300)), whole[:-1], whole[:9]} - {whole}:
        (path / "c/0/0/0").write_bytes(data)
        with pytest.raises(ValueError, match="Zarr array is damaged"):
            rows_of(path)


@pytest.mark.parametrize(
    ("file", "options"),
    [
        ("zarr.json", {"shards": (8, 6, 5)}),
        (".zarray", {"zarr_format": 2}),
        *(("0.0.0", {"zarr_format": 2, "compressors": {"id": name}}) for name in COMPRESSORS[:3]),
    ],
)
def test_damaged_metadata_and_chunks(path, file, options):
    refusals = 0
    for data in damage.damaged((save(path, **options) / file).read_bytes(), effort(30, 300)):
        (path / file).write_bytes(data)
        refusals += damage.read_or_refuse(path)
    assert refusals


@pytest.mark.parametrize("options", [{}, {"shards": (2, 4, 5)}, {"compressors": codec("blosc", cname="lz4", clevel=1)}])
def test_threads_decode_at_once_and_errors_of_the_source_pass_through(path, options):
    damage.assert_threads_agree(find(save(path, chunks=(1, 4, 5), **options)), X)
    damage.assert_source_errors_pass(save(path, X[:3], chunks=(1, 4, 5), **options))


def test_it_is_known_by_its_metadata_and_names_its_extra(tmp_path, monkeypatch):
    assert_same(rows_of(save(tmp_path / "data")), X)
    damage.assert_names_its_extra(monkeypatch, tmp_path / "data", ["zarr"], "zarr")
