"""Appends and opens of a file that other programs extend or replace."""

import errno
import os

import numpy as np
import pytest
from growing import NPY, rows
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
