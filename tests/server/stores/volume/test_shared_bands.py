"""What a server does with the bands that a client puts in the shared memory, whatever they are."""

import errno
import os

import numpy as np
import pytest
from volumes import BLOCK, Volume, fails_with, noise, written

from rpc_server.stores.volume.band import Band
from rpc_server.stores.volume.layout import Shape
from rpc_server.wire.protocol import Extent, Op, Striping


def write_band(client, inode, first_row, rows, place=0):
    word = inode | rows << Extent.LENGTH_SHIFT | place << Extent.STAGE_SHIFT
    return client.ask(0, Op.WRITE_BAND, 0, first_row, (word + (1 << 63)) % (1 << 64) - (1 << 63))


def stage(client, inode, volume, rows, data, place=0):
    band = Band(Shape(volume.count, 1, volume.chunk, volume.journal, client.shared.names.get(inode).striping.tag), rows)
    band.take_stripes(np.frombuffer(data, np.uint8))
    os.pwrite(client.shared.fd, band.blocks.tobytes() + band.checksums.tobytes(), client.geometry.pinned_bytes + place)


@pytest.fixture
def client(connect, serve):
    return connect(server=serve().address)


def test_a_band_must_be_whole_stripes_of_one_record_in_the_buffers_and_of_a_writable_volume(client, tmp_path, here):
    volume, _, last = Volume(tmp_path), Volume(tmp_path, name="other"), client.geometry.band_bytes // BLOCK - 9
    inode, other, plain = client.open(b"v", os.O_RDWR), client.open(b"other"), client.open(b"v.source", os.O_RDWR)
    assert client.shared.names.get(inode).striping[:4] == (4, 1, 1, 3)
    assert client.shared.names.get(plain).striping == Striping()
    for rows in (1, 2), (0, 1), (0, 0), (-2, 2), (0, 12), (254, 4), (0, Extent.LENGTH_MASK), (-(1 << 63), 2):
        assert write_band(client, inode, *rows) == -errno.EINVAL, rows
    for place in last + 1, last + 9, (1 << 22) - 1:
        assert write_band(client, inode, 0, 2, place) == -errno.EINVAL, place
    assert write_band(client, inode, (1 << 63) - 2, 2) == -errno.EFBIG
    assert [write_band(client, each, 0, 2) for each in (other, plain, 7)] == [-errno.EBADF, -errno.EINVAL, -errno.EBADF]
    assert here.contents() == here.contents(b"other") == (tmp_path / "v.source").read_bytes() == volume.data
    stage(client, inode, volume, range(2, 4), new := noise(volume.stripe_bytes, 1), last * BLOCK)
    assert write_band(client, inode, 2, 2, last) == 0
    assert here.contents() == written(volume.data, new, volume.stripe_bytes)


@pytest.mark.parametrize("first_row", [2, 4], ids=["in the journal", "in place"])
def test_nothing_is_read_from_a_buffer_after_the_reply(client, tmp_path, here, first_row):
    volume = Volume(tmp_path, size=12 * BLOCK)
    inode, new = client.open(b"v", os.O_RDWR), noise(volume.stripe_bytes, 1)
    stage(client, inode, volume, range(first_row, first_row + 2), new)
    assert write_band(client, inode, first_row, 2) == 0
    os.pwrite(client.shared.fd, noise(1 << 16), client.geometry.pinned_bytes)
    client.release(inode)
    assert here.contents() == written(volume.data, new, first_row // 2 * volume.stripe_bytes)


def test_a_band_of_noise_gives_eio_in_its_own_rows_alone(client, tmp_path, here):
    volume = Volume(tmp_path)
    inode, stripe = client.open(b"v", os.O_RDWR), volume.stripe_bytes
    os.pwrite(client.shared.fd, noise(1 << 16), client.geometry.pinned_bytes)
    assert write_band(client, inode, 0, 2) == 0
    client.release(inode)
    with here.open() as file:
        assert file.read(len(volume.data), stripe) == volume.data[stripe:]
        with fails_with(errno.EIO):
            file.read(1, 0)
