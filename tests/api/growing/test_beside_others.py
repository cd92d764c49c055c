"""Appends and opens of a file that other programs extend or replace."""

import errno
import os

import numpy as np
import pytest
from growing import NPY, rows, watch_steps
from servers import with_free_descriptors
from support import to_numpy

from rpc_server.formats import growing_files
from rpc_server.formats.detect import check_arguments


def test_a_log_that_never_stops_growing_opens_at_once(tmp_path, monkeypatch):
    def source_then_more(fd, name):
        source = source_of(fd, name)
        os.write(fd, bytes(8))
        return source

    source_of, wanted = growing_files.source_of, check_arguments(dtype=np.uint8, shape=(-1, 8))
    monkeypatch.setattr(growing_files, "source_of", source_then_more)
    (tmp_path / "log").write_bytes(bytes(range(80)))
    with (tmp_path / "log").open("a+b") as file:
        assert growing_files.look(file.fileno(), "log", wanted, False, 5).rows.shape == (10, 8)


def test_a_file_that_is_saved_anew_with_fewer_rows_than_were_appended_is_stale(fs, tmp_path):
    NPY.save(tmp_path, rows(0, 3))
    with NPY.open(fs, "r+") as array:
        array.append(rows(3, 9))
        NPY.save(tmp_path, rows(0, 4))
        fs.invalidate()
        with pytest.raises(OSError) as caught:
            array[1]
    assert caught.value.errno == errno.ESTALE


def test_no_row_is_appended_to_a_file_that_was_replaced(fs, tmp_path):
    NPY.save(tmp_path, rows(0, 2))
    np.save(tmp_path / "other.npy", rows(5, 7))
    with NPY.open(fs, "r+") as array:
        (tmp_path / "other.npy").replace(tmp_path / NPY.name)
        with pytest.raises(OSError, match="removed or replaced") as caught:
            array.append(rows(2, 3))
    assert caught.value.errno == errno.ESTALE
    np.testing.assert_array_equal(NPY.load(tmp_path), rows(5, 7))


def test_a_file_of_a_trailers_size_takes_only_one_descriptor(mount, tmp_path):
    (tmp_path / "a").write_bytes(bytes(range(39)))
    with mount(max_open=1).array("a", dtype=np.uint8) as array:
        assert to_numpy(array[:]).tolist() == list(range(39))


def test_an_open_needs_a_free_descriptor_only_where_the_file_may_have_a_trailer(mount, tmp_path):
    for size_bytes in (39, 40):
        (tmp_path / str(size_bytes)).write_bytes(bytes(range(size_bytes)))
    fs = mount(process=True)
    fs.array("40", dtype=np.uint8).close()  # Any import is then done.
    with with_free_descriptors(os.getpid(), 0):
        array = fs.array("40", dtype=np.uint8)
        with pytest.raises(OSError) as caught:
            fs.array("39", dtype=np.uint8)
    with array:
        assert (to_numpy(array[:]).tolist(), caught.value.errno) == (list(range(40)), errno.EMFILE)


def test_an_append_corrects_a_size_that_the_mount_took_during_anothers(mount, tmp_path, monkeypatch):
    def open_once_there_is_a_trailer(step):
        if step == ("sync",) and not opened:
            opened.extend([NPY.open(fs, "r+"), fs.open(NPY.name)])

    NPY.save(tmp_path, rows(0, 2))
    fs, opened = mount(), []
    with NPY.open(mount(), "r+") as other:
        watch_steps(monkeypatch, open_once_there_is_a_trailer)
        other.append(rows(2, 4))
    with opened[0] as array, opened[1] as file:
        assert file.size > (tmp_path / NPY.name).stat().st_size
        assert array.append(rows(4, 5)) == 4
        assert file.size == (tmp_path / NPY.name).stat().st_size
    np.testing.assert_array_equal(NPY.load(tmp_path), rows(0, 5))
