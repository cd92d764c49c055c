"""Readers of a file that grows see whole rows only, keep working, and take up the rest by `Array.refresh`."""

import errno
import os
import threading

import numpy as np
import pytest
from growing import FBIN, NPY, RAW, WIDTH, any_kind, rows, watch_steps
from numpy.testing import assert_array_equal
from support import any_way, to_numpy

import gpufs
from gpufs.api import snapshots
from gpufs.cuda.header import ArrayArgument
from gpufs.host.files import containers
from rpc_server.stores.composite import shards


def assert_holds(array, *counts):
    """Check the rows by the row cache, and by pages."""
    assert len(array) in counts
    assert_array_equal(to_numpy(array[:]), rows(0, len(array)))
    assert_array_equal(to_numpy(array.windows([0], len(array)))[0], rows(0, len(array)))


def assert_stale(call):
    with pytest.raises(OSError, match="open it again") as raised:
        call()
    assert raised.value.errno == errno.ESTALE


@pytest.mark.parametrize(
    ("kind", "way"), [(NPY, {}), (FBIN, {}), (RAW, {}), (RAW, {"cache": False}), (NPY, {"pin": True})]
)
def test_a_reader_keeps_its_rows_until_it_refreshes(mount, tmp_path, kind, way):
    kind.save(tmp_path, rows(0, 0))
    fs = mount()
    with kind.open(mount(), "r+") as writer, kind.open(fs, **way) as reader:
        for old, new in ((0, 3), (3, 50)):
            writer.append(rows(old, new))
            fs.open(kind.name).close()
            assert_holds(reader, old)
            reader.refresh()
            assert_holds(reader, new)
        writer[1] = 5
        writer.fsync()
        reader.refresh()
        requests = fs.stats().requests
        assert to_numpy(reader[1]).tolist() == [5] * WIDTH
        assert (fs.stats().requests == requests) == ("pin" in way)


def test_a_reader_in_the_appenders_mount(fs, tmp_path):
    NPY.save(tmp_path, rows(0, 3))
    with NPY.open(fs, "r+") as writer, NPY.open(fs, shape=(3, WIDTH)) as reader:
        assert_holds(reader, 3)
        writer.append(rows(3, 12))
        fs.invalidate()
        assert_holds(reader, 3)
        fs.rename("a.npy", "b.npy")
        reader.refresh()
        assert_holds(reader, 12)
        assert_holds(writer, 12)


def test_cpp_is_given_the_rows_of_the_last_append_or_refresh(mount, tmp_path, monkeypatch):
    def as_in_cpp(array):
        given = ArrayArgument(*gpufs.to_cpp(array)[2:])
        return given.rows, given.size_bytes

    monkeypatch.setattr("gpufs.api.array.fields_for_gpu", lambda *_, **__: ())  # The simulator has none to give.
    NPY.save(tmp_path, rows(0, 3))
    with NPY.open(mount(), "r+") as writer, NPY.open(mount()) as reader:
        writer.append(rows(3, 12))
        assert (as_in_cpp(writer), as_in_cpp(reader)) == ((12, rows(0, 12).nbytes), (3, rows(0, 3).nbytes))
        reader.refresh()
        assert as_in_cpp(reader) == as_in_cpp(writer)


@any_kind
def test_readers_at_each_step_of_an_append(mount, tmp_path, kind, monkeypatch):
    kind.save(tmp_path, rows(0, 5))
    (tmp_path / "link").mkdir()
    os.link(tmp_path / kind.name, tmp_path / "link" / kind.name)
    fs, other, lengths = mount(), mount(), []

    def read(step):
        reader.refresh()
        lengths.append(len(reader))
        assert_holds(reader, 5, 10)
        with kind.open(other, "r+") as opened, other.array([kind.name, f"link/{kind.name}"], **kind.arguments) as both:
            assert_holds(opened, len(reader))
            assert len(both) == 2 * len(reader)

    with kind.open(mount(), "r+") as writer, kind.open(fs) as reader:
        watch_steps(monkeypatch, read)
        writer.append(rows(5, 10))
    assert (lengths[0], lengths[-1], lengths) == (5, 10, sorted(lengths))


@any_kind
@pytest.mark.parametrize("as_shard", [False, True])
def test_an_append_between_a_readers_size_and_its_header(mount, tmp_path, kind, as_shard, monkeypatch):
    kind.save(tmp_path, rows(0, 5))
    module, fs = shards if as_shard else containers, mount()
    container = module.Container

    def append_first(source):
        monkeypatch.undo()
        writer.append(rows(5, 10))
        return container(source)

    with kind.open(mount(), "r+") as writer:
        monkeypatch.setattr(module, "Container", append_first)
        with fs.array([kind.name] * (1 + as_shard), **kind.arguments) as reader:
            count = 5 if as_shard and kind is RAW else 10  # With no header, the earlier size is the whole truth.
            assert_array_equal(to_numpy(reader[:]), np.vstack([rows(0, count)] * (1 + as_shard)))


@pytest.mark.parametrize("kind", [FBIN, RAW], ids=lambda kind: kind.name)
def test_a_reader_beside_an_appender_that_never_pauses(mount, tmp_path, kind):
    kind.save(tmp_path, rows(0, 3))
    fs, done = mount(), threading.Event()

    def append():
        while not done.is_set():
            writer.append(rows(len(writer), len(writer) + 3))

    with kind.open(mount(), "r+") as writer, kind.open(fs) as reader:
        (thread := threading.Thread(target=append)).start()
        try:
            while len(reader) < 30 and thread.is_alive():
                reader.refresh()
                with kind.open(fs) as opened:
                    for array in (reader, opened):
                        assert len(array) % 3 == 0
                        assert_array_equal(to_numpy(array.windows([-3], 3))[0], rows(len(array) - 3, len(array)))
        finally:
            done.set()
            thread.join()
        assert len(reader) >= 30


def test_short_rows_come_to_share_cells_as_after_a_new_open(mount, tmp_path):
    np.save(tmp_path / "a.npy", np.zeros(0, np.int32))
    fs = mount()
    with NPY.open(mount(), "r+") as writer, NPY.open(fs) as reader, NPY.open(fs) as given_out:
        int(given_out)
        for count in (1, 3, 45, 70):
            writer.append(np.arange(len(writer), count))
            for array in (reader, given_out):
                array.refresh()
                assert to_numpy(array[:]).tolist() == list(range(count))
        with NPY.open(fs) as new:
            assert reader._growth.cache_shape == new._growth.cache_shape != given_out._growth.cache_shape
        np.save(tmp_path / "a.npy", np.zeros(5, np.int32))
        assert_stale(reader.refresh)


@any_way
def test_fewer_rows_are_taken_up_and_other_rows_are_stale(fs, tmp_path, way):
    NPY.save(tmp_path, rows(0, 9))
    with NPY.open(fs, dtype=np.float32, **way) as array:
        for other in (rows(0, 20).astype(np.int32), rows(0, 20).reshape(-1, 12)):
            NPY.save(tmp_path, other)
            assert_stale(array.refresh)
            assert_stale(lambda: array[0])
        NPY.save(tmp_path, rows(0, 4))
        array.refresh()
        assert_holds(array, 4)


def test_a_file_that_was_replaced_is_stale_and_still_read(fs, tmp_path):
    NPY.save(tmp_path, rows(0, 2))
    with NPY.open(fs) as array:
        np.save(tmp_path / "b.npy", rows(5, 9))
        os.replace(tmp_path / "b.npy", tmp_path / "a.npy")
        assert_stale(array.refresh)
        assert_holds(array, 2)


def test_shards_take_up_changes_and_keep_their_length(mount, tmp_path):
    NPY.save(tmp_path, rows(0, 2))
    FBIN.save(tmp_path, rows(0, 2))
    fs = mount()
    with fs.array(["a.npy", "a.fbin"]) as array:
        array[:]
        FBIN.save(tmp_path, rows(2, 4))
        array.refresh()
        assert_holds(array, 4)
        for kind in (NPY, FBIN):
            with kind.open(mount(), "r+") as writer:
                writer.append(rows(7, 8))
        fs.invalidate()
        assert_holds(array, 4)
        assert_stale(array.refresh)


def test_a_snapshot_has_the_rows_of_its_start(fs, tmp_path, monkeypatch):
    NPY.save(tmp_path, rows(0, 2))
    inspect = snapshots._inspect
    with NPY.open(fs, "r+") as array:
        monkeypatch.setattr(snapshots, "_inspect", lambda *given: array.append(rows(2, 4)) and inspect(*given))
        array.snapshot("b.fbin")
    with fs.array("b.fbin") as copy:
        assert_holds(copy, 2)


def test_a_frozen_table_follows_and_a_trained_one_keeps_its_length(mount, tmp_path, torch):
    from gpufs.torch import Embedding

    NPY.save(tmp_path, rows(0, 2))
    with NPY.open(mount(), "r+") as array, NPY.open(mount(), "r+") as other:
        frozen = Embedding(array)
        array.append(rows(2, 4))
        assert frozen.num_embeddings == 4
        assert_array_equal(frozen(torch.tensor([3])).cpu().numpy(), rows(3, 4))
        trained = Embedding(array, trainable=True)
        other.append(rows(4, 5))
        for call in (lambda: array.append(rows(0, 1)), array.refresh):
            with pytest.raises(ValueError, match="keeps its length"):
                call()
        assert trained.num_embeddings == 4
