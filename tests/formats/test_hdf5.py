"""HDF5 files that h5py writes give the rows that it reads."""

import subprocess
import sys
import zlib

import damage
import numpy as np
import pytest
from damage import assert_same, numbers
from manual import ROOT
from sources import LocalSource, arrays_of, find, rows_of
from support import effort

from rpc_server.formats.contents import Chunked, Scattered
from rpc_server.formats.layout import Layout

h5py = pytest.importorskip("h5py")

X = numbers((23, 6, 5))
RECORD = np.dtype([("id", "<i8"), ("flag", "u1"), ("xy", "<f4", (2,))], align=True)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "data.h5"


def save(path, data=X, **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=data, **options)
    return path


def assert_reads_as_h5py(path, name="x", kind=object):
    assert isinstance(find(path, name=name), kind)
    with h5py.File(path) as file:
        assert_same(rows_of(path, name=name), file[name][...])


OPTIONS = [
    ({}, Layout),
    ({"chunks": (4, 6, 5)}, Scattered),
    ({"chunks": (4, 6, 5), "maxshape": (None, 6, 5)}, Scattered),
    ({"chunks": (23, 6, 5)}, Scattered),
    ({"chunks": (4, 4, 2)}, Chunked),
    ({"chunks": (4, 4, 2), "maxshape": (40, 20, 9)}, Chunked),
    ({"chunks": (4, 4, 2), "maxshape": (None, 20, 9), "compression": "gzip"}, Chunked),
    ({"chunks": (4, 6, 5), "maxshape": (None, 20, 9)}, Scattered),
    ({"chunks": (4, 4, 2), "maxshape": (23, None, 5)}, Chunked),
    ({"chunks": (4, 2, 2), "maxshape": (30, 6, None), "compression": "gzip"}, Chunked),
    ({"chunks": (40, 8, 5), "maxshape": (None, None, 5)}, Chunked),
    ({"chunks": (4, 6, 5), "compression": "gzip"}, Chunked),
    ({"chunks": (5, 4, 5), "compression": "gzip", "shuffle": True}, Chunked),
    ({"chunks": (5, 4, 5), "compression": "gzip", "shuffle": True, "fletcher32": True}, Chunked),
    ({"chunks": (5, 4, 5), "compression": "gzip", "scaleoffset": 2}, Chunked),
    ({"chunks": (5, 6, 5), "compression": "szip"}, Chunked),
    ({"compression": "lzf"}, Chunked),
    ({"compression": "lzf", "shuffle": True, "fletcher32": True}, Chunked),
    ({"scaleoffset": 0}, Chunked),
    ({"shuffle": True}, Chunked),
]


@pytest.mark.parametrize("libver", ["earliest", "v110", "latest"])
@pytest.mark.parametrize("user_block", [0, 512, 1 << 14])
def test_every_way_to_store_a_dataset(path, libver, user_block):
    with h5py.File(path, "w", libver=libver, userblock_size=user_block) as file:
        for index, (options, _) in enumerate(OPTIONS):
            file.create_dataset(str(index), data=X, **options)
        file.create_dataset("unwritten", (3, 2), "f4", fillvalue=7)
    for index, (_, kind) in enumerate(OPTIONS):
        assert isinstance(find(path, name=str(index)), kind)
        assert_same(rows_of(path, name=str(index)), X)
    with pytest.raises(ValueError, match="name must say"):  # And not its bytes as raw rows.
        find(path, dtype="int8")
    assert_reads_as_h5py(path, "unwritten", Chunked)


@pytest.mark.parametrize("options", [{}, {"chunks": (4, 2)}, {"compression": "gzip", "shuffle": True}])
def test_dtypes(path, options):
    dtypes = [bool, "i1", "u2", "i8", "f2", "f8", "c8", "S3", ">f4", ">i2", RECORD, RECORD.newbyteorder(">")]
    dtypes += [h5py.enum_dtype({"a": 0, "b": 1}, "i2"), [("name", "S2"), ("big", ">u4")]]
    with h5py.File(path, "w") as file:
        for index, dtype in enumerate(dtypes):
            file.create_dataset(str(index), data=numbers((9, 2), dtype, index), **options)
        file.create_dataset("subarrays", (9, 2), ("f4", (3,)), **options)[...] = numbers((9, 2, 3))
    for name in [*map(str, range(len(dtypes))), "subarrays"]:
        assert_reads_as_h5py(path, name)


def test_plain_records_lie_in_place_and_big_endian_numbers_are_decoded(path):
    assert_reads_as_h5py(save(path, numbers(5, RECORD)), kind=Layout)
    assert_reads_as_h5py(save(path, numbers((70_000, 2), ">i4")), kind=Chunked)
    assert len(find(path).bounds) > 2


@pytest.mark.parametrize("data", [np.float32(3), np.array(3, ">i4"), np.zeros((0, 3)), np.zeros((3, 0))])
def test_scalars_and_empty_datasets(path, data):
    assert_reads_as_h5py(save(path, data))


def test_a_compact_dataset_and_integers_of_an_odd_precision(path):
    with h5py.File(path, "w") as file:
        compact = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        compact.set_layout(h5py.h5d.COMPACT)
        file.create_dataset("compact", data=X, dcpl=compact)
        odd = h5py.h5t.STD_I16LE.copy()
        odd.set_precision(9)
        odd.set_offset(3)
        h5py.h5d.create(file.id, b"odd", odd, h5py.h5s.create_simple((4,)))
        file["odd"][...] = [-5, 0, 7, 200]
    assert_reads_as_h5py(path, "compact", Chunked)
    assert rows_of(path, name="odd").tolist() == [-5, 0, 7, 200]


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}, {"compression": "lzf"}, {"dtype": ">f4"}])
@pytest.mark.parametrize("fill", [{}, {"fillvalue": -2}, {"fillvalue": -2, "fill_time": "never"}])
def test_unwritten_chunks_hold_the_fill_value(path, options, fill):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", (20, 3), chunks=(4, 3), **{"dtype": "f4"} | options, **fill)[4:8] = 1
    assert_reads_as_h5py(path, kind=Chunked)


def test_a_dataset_that_grew_and_shrank_and_a_chunk_that_skipped_a_filter(path):
    with h5py.File(path, "w") as file:
        x = file.create_dataset("x", data=X, chunks=(4, 6, 5), maxshape=(None, 6, 5), compression="gzip", shuffle=True)
        x.resize(10, 0)
        x.resize(30, 0)
        x.id.write_direct_chunk((16, 0, 0), zlib.compress(X[:4].tobytes()), filter_mask=1)
        x.id.write_direct_chunk((20, 0, 0), X[:4].tobytes(), filter_mask=3)
    assert_reads_as_h5py(path)


def test_a_file_of_ann_benchmarks_opens_with_few_reads(tmp_path):
    arrays = {"train": numbers((9000, 25)), "test": numbers((10, 25)), "neighbors": numbers((10, 100), "i4")}
    with h5py.File(tmp_path / "glove-25-angular.hdf5", "w") as file:
        file.attrs.update(type="dense", distance="angular", dimension=25)
        for name, array in arrays.items():
            file.create_dataset(name, array.shape, array.dtype)[:] = array
    source = LocalSource(tmp_path, "glove-25-angular.hdf5")
    assert arrays_of(source) == {name: (array.dtype, array.shape) for name, array in arrays.items()}
    assert len(source.reads) <= 4
    for name in arrays:
        assert_reads_as_h5py(tmp_path / source.path, name, Layout)


def test_nested_names_and_soft_links(path):
    with h5py.File(path, "w") as file:
        file["a/b/é"] = X
        file["a/b/up"] = file["a"]
        file["a/near"], file["far"], file["a/group"] = map(h5py.SoftLink, ["b/é", "/a/near", "/a/b"])
        file["dangling"], file["loop"] = h5py.SoftLink("/none"), h5py.SoftLink("/loop")
        file["type"] = np.dtype("f4")
    assert sorted(arrays_of(path)) == ["a/b/é", "a/near", "far"]
    for name in "a/b/é", "/a/b/é", "far", "a/group/é", "a/b/up/near":
        assert_same(rows_of(path, name=name), X)
    for name in "a", "dangling", "far/x", "type", "", "far\0":
        with pytest.raises(ValueError, match=r"is named .*'a/b/é'"):
            find(path, name=name)
    with pytest.raises(ValueError, match=r"HDF5 .* soft links"):
        find(path, name="loop")


def test_what_lies_in_other_files_or_has_no_rows_is_refused_by_name(path, tmp_path):
    other = save(tmp_path / "other.h5")
    virtual = h5py.VirtualLayout(X.shape, X.dtype)
    virtual[...] = h5py.VirtualSource(other, "x", X.shape)
    with h5py.File(path, "w") as file:
        file["link"], file["group"] = h5py.ExternalLink(other, "x"), h5py.ExternalLink(other, "/")
        file["soft"] = h5py.SoftLink("/group/x")
        file.create_dataset("external", data=X, external=tmp_path / "rows.bin")
        file.create_virtual_dataset("virtual", virtual)
        file["text"], file["null"], file["good"] = ["a", "bc"], h5py.Empty("f4"), X
        file.create_dataset("plugin", (4,), "f4", compression=32015, allow_unknown_filter=True)
        file.create_dataset("wide", (1 << 10, 1 << 20), "f4", chunks=(1 << 10, 1 << 10))
        file.create_dataset("many", (1 << 40,), "u1", chunks=(1,))
    causes = dict.fromkeys(["link", "group/x", "soft"], "external link") | {
        "external": "external storage",
        "virtual": "virtual dataset",
        "text": "strings",
        "null": "null dataspace",
        "plugin": "does not run: 32015",
        "wide": "over the limit",
        "many": "larger chunks",
    }
    for name, cause in causes.items():
        with pytest.raises(ValueError, match=f"HDF5 dataset '{name}'.* {cause}"):
            find(path, name=name)
    assert list(arrays_of(path)) == ["good"]


@pytest.mark.parametrize(
    "options", [*({"compression": name} for name in ("gzip", "lzf", "szip")), {"compression": 1, "fletcher32": True}]
)
@pytest.mark.parametrize("size", [1000, 16 << 20])
def test_a_chunk_that_inflates_to_another_size_is_refused(path, options, size):
    with h5py.File(path, "w") as file:
        other = file.create_dataset("other", data=np.ones(size, "u1"), chunks=(size,), **options)
        x = file.create_dataset("x", (1 << 17,), "u1", chunks=(1 << 17,), **options)
        x.id.write_direct_chunk((0,), other.id.read_direct_chunk((0,))[1])
    damage.assert_refused_in_little_memory(path, "HDF5.* does not decompress", name="x")


@pytest.mark.parametrize("options", [{"scaleoffset": 0}, {"shuffle": True}, {"fletcher32": True}])
@pytest.mark.parametrize("size", [2, 30])
def test_a_chunk_that_is_cut_short_never_reaches_hdf5(path, options, size):
    with h5py.File(path, "w") as file:
        x = file.create_dataset("x", data=numbers(1000, "i4"), chunks=(1000,), **options)
        x.id.write_direct_chunk((0,), x.id.read_direct_chunk((0,))[1][:size])
    damage.assert_refused_in_little_memory(path, "HDF5.* does not decompress")


def test_scale_offset_of_integers_at_each_width_and_the_filters_in_netcdfs_order(path):
    with h5py.File(path, "w") as file:
        for name, data in {"none": [5] * 9, "some": range(9)}.items():
            file.create_dataset(name, data=np.array(data, "i4"), scaleoffset=0)
        file.create_dataset("forced", data=np.arange(9, dtype="i4"), scaleoffset=32)
        options = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        options.set_chunk((5, 6, 5))
        options.set_fletcher32()
        options.set_shuffle()
        options.set_deflate(1)
        h5py.h5d.create(file.id, b"netcdf", h5py.h5t.IEEE_F32LE, h5py.h5s.create_simple(X.shape), options)
        file["netcdf"][...] = X
    for name in "none", "some", "forced", "netcdf":
        assert_reads_as_h5py(path, name)


@pytest.mark.parametrize("place", [1, 2, 3])
def test_szip_with_a_setting_of_zero_never_reaches_hdf5(path, place):
    with h5py.File(save(path, compression="szip")) as file:
        values = np.array(file["x"].id.get_create_plist().get_filter(0)[2], "<u4")
    path.write_bytes(path.read_bytes().replace(values.tobytes(), (values * (np.arange(4) != place)).tobytes()))
    with pytest.raises(ValueError, match=r"HDF5.* szip"):
        rows_of(path)


def test_a_wrong_checksum_is_refused(path):
    data = save(path, chunks=X.shape, fletcher32=True).read_bytes()
    path.write_bytes(data.replace(X.tobytes(), X[::-1].tobytes()))
    with pytest.raises(ValueError, match=r"HDF5.* damaged"):
        rows_of(path)


@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_damaged_and_cut_files(path, libver):
    with h5py.File(path, "w", libver=libver) as file:
        file["plain"] = X[:2, 0]
        file.create_dataset("g/packed", data=X[:4, 0], chunks=(2, 3), compression="gzip", shuffle=True)
    damage.assert_damage_is_refused_or_read(path, ["plain", "g/packed"], effort(60, 300))
    damage.assert_cuts_are_refused(path, "plain", "HDF5")


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}, {"compression": "lzf"}])
def test_errors_of_the_source_pass_through(path, options):
    with h5py.File(path, "w") as file:
        file["first"] = numbers(20_000)
        file.create_dataset("g/x", data=numbers((4, 20_000)), chunks=(2, 20_000), **options)
    damage.assert_source_errors_pass(path, name="g/x")


@pytest.mark.parametrize("compression", ["gzip", "lzf"])
def test_threads_decode_at_once_and_no_file_stays_open(path, compression):
    before = h5py.h5f.get_obj_count(types=h5py.h5f.OBJ_FILE)
    found = find(save(path, chunks=(2, 4, 5), compression=compression))
    damage.assert_threads_agree(found, X)
    assert h5py.h5f.get_obj_count(types=h5py.h5f.OBJ_FILE) == before


def test_a_process_that_holds_a_dataset_exits_cleanly(path):
    code = f"import sources; found = sources.find({str(save(path, compression='lzf'))!r}); found.decode(0)"
    paths = f"import sys; sys.path[:0] = {[str(ROOT), str(ROOT / 'tests/helpers')]}; "
    result = subprocess.run([sys.executable, "-c", paths + code], capture_output=True, timeout=60)
    assert (result.returncode, result.stderr) == (0, b"")


@pytest.mark.parametrize("user_block", [0, 512])
def test_it_is_known_by_its_bytes_and_names_its_extra(tmp_path, monkeypatch, user_block):
    with h5py.File(tmp_path / "data.mat", "w", userblock_size=user_block) as file:
        file["x"] = X
    assert_same(rows_of(tmp_path / "data.mat", dtype="f4"), X)
    damage.assert_names_its_extra(monkeypatch, tmp_path / "data.mat", ["h5py"], "hdf5")
