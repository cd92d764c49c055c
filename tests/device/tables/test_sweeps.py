"""Stale pages and rows stay stale when their file's epoch comes round. The tests skip the epochs that sweep no set."""

import os

import numpy as np
import pytest
from common_kernels import gclose_many, gopen_many, gread_one
from stores import SettledStore
from support import make_file, to_numpy

from gpufs import O_RDWR
from gpufs.device.layout import WAYS, Frame, Inode
from gpufs.device.tables.sweeps import INTERVAL, ROUND, WRAP

SIZE = 64 << 10


@pytest.fixture
def fs(mount):
    return mount(cache_bytes=4 * SIZE, store=SettledStore)


def epoch_of(fs, fd):
    return fs._parts.tables.inode(fd)[1][Inode.EPOCH] >> 1


def skip_to(fs, fd, epoch):
    tables = fs._parts.tables
    address = tables.fs.inodes + tables.inode(fd)[0] * Inode.BYTES + Inode.EPOCH
    tables.backend.write(address, np.array([epoch << 1], np.int64))


def pass_a_round(fs, fd, end_epoch):
    for set_index in range(fs._parts.tables.fs.set_count):
        skip_to(fs, fd, ROUND + set_index * INTERVAL)
        end_epoch()


def by_a_write(fs, file):
    file.write(np.zeros(1, np.uint8), SIZE)


def by_a_change_that_an_open_finds(fs, file):
    path = os.path.join(fs.root, "f")
    os.truncate(path, os.path.getsize(path) + 1)
    gclose_many(fs, gopen_many(fs, ["f"], O_RDWR))


@pytest.mark.parametrize("end_epoch", [by_a_write, by_a_change_that_an_open_finds])
@pytest.mark.parametrize("row_bytes", [None, 64, 1024], ids=["pages", "short rows", "long rows"])
def test_old_bytes_do_not_come_back(fs, tmp_path, row_bytes, end_epoch):
    old = make_file(tmp_path / "f", SIZE)
    shape = (SIZE // (row_bytes or 1), row_bytes or 1)
    with fs.open("f", "r+") as file, fs.array("f", dtype=np.uint8, shape=shape) as array:

        def read():
            return to_numpy(array[:]).tobytes() if row_bytes else gread_one(fs, file.fd, 0, SIZE)

        assert read() == old.tobytes()
        cached_in = epoch_of(fs, file.fd)
        file.write(~old, 0)
        pass_a_round(fs, file.fd, lambda: end_epoch(fs, file))
        skip_to(fs, file.fd, cached_in + WRAP)
        assert read() == (~old).tobytes()


def test_a_page_that_is_busy_at_each_sweep_stays_stale_too(fs, tmp_path):
    old, tables = make_file(tmp_path / "f", SIZE), fs._parts.tables

    def flip_busy():
        words = tables.backend.read(tables.fs.frames, tables.fs.set_count * 2 * WAYS)
        words.reshape(-1, 2, WAYS)[:, 1] ^= Frame.BUSY
        tables.backend.write(tables.fs.frames, words)

    with fs.open("f", "r+") as file:
        assert gread_one(fs, file.fd, 0, SIZE) == old.tobytes()
        cached_in = epoch_of(fs, file.fd)
        file.write(~old, 0)
        flip_busy()
        pass_a_round(fs, file.fd, lambda: by_a_write(fs, file))
        flip_busy()
        skip_to(fs, file.fd, cached_in + WRAP)
        assert gread_one(fs, file.fd, 0, SIZE) == (~old).tobytes()


def test_other_files_keep_their_pages_and_rows(fs, tmp_path):
    make_file(tmp_path / "f", SIZE)
    data = make_file(tmp_path / "other", SIZE // 4)
    with fs.open("f", "r+") as file, fs.open("other") as other:
        array = fs.array("other", dtype=np.uint8, shape=(-1, 1024))

        def fetched_by_reads():
            before = fs.stats()
            assert gread_one(fs, other.fd, 0, len(data)) == to_numpy(array[:]).tobytes() == data.tobytes()
            return (fs.stats() - before).bytes_fetched

        assert any(fetched_by_reads() == 0 for _ in range(8))
        pass_a_round(fs, file.fd, lambda: by_a_write(fs, file))
        assert fetched_by_reads() == 0
        array.close()
