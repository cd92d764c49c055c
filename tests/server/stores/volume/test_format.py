"""What is on the disks is what the manual says, by ISA-L's reckoning, and stays readable."""

import errno
import hashlib
import json
import os
import shutil
import struct
import subprocess
import zlib
from pathlib import Path

import isal
import numpy as np
import pytest
from support import python
from volumes import BLOCK, Volume, fails_with, flip, noise, peek, poke, written

from rpc_server.stores.volume.upkeep import Findings, scrub_volume, volume_status

FIXTURE = Path(__file__).parents[3] / "fixtures/volume-1"


def checksum_of(block, tag, number):
    return struct.pack(">IHHQ", isal.crc32c(block), tag, 0, number)


def assert_as_isal_has_it(volume, data, tag):
    data += bytes(-len(data) % volume.stripe_bytes)
    stripes = np.frombuffer(data, np.uint8).reshape(-1, volume.width, volume.chunk * BLOCK)
    for number in range(len(data) // BLOCK):
        block = data[number * BLOCK :][:BLOCK]
        assert volume.get(*volume.locate(number)) == (block, checksum_of(block, tag, number))
    for stripe, chunks in enumerate(stripes):
        for which, parity in enumerate(isal.parities(chunks, volume.parities)):
            for row, block in enumerate(map(bytes, parity.reshape(-1, BLOCK)), stripe * volume.chunk):
                member = (volume.p_of(stripe) + which) % volume.count
                assert volume.get(member, row) == (block, checksum_of(block, tag, (which + 1 << 56) + row))


@pytest.mark.parametrize(
    ("level", "count", "chunk", "size"),
    [(5, 3, 8, 2_200_000), (5, 5, 1, 99_999), (6, 4, 2, 70_000), (6, 12, 1, 500_000)],
)
def test_blocks_checksums_and_parity_are_isals_after_an_import_and_after_writes(
    tmp_path, here, level, count, chunk, size
):
    volume = Volume(tmp_path, level, count, size, chunk)
    data = volume.data
    with here.open(os.O_RDWR) as file:
        tag = here.store.tag(file.fd)
        assert_as_isal_has_it(volume, data, tag)
        for offset, length in (5000, 1), (8000, 60_000), (size + 150_000, 10), (size + 150_010, 300_000):
            file.write(noise(length, 1), offset)
            data = written(data, noise(length, 1), offset)
    assert_as_isal_has_it(volume, data, tag)


@pytest.mark.parametrize("way", ["healthy", "degraded", "journal"])
def test_a_read_gives_the_checksums_of_its_blocks(tmp_path, here, way):
    volume = Volume(tmp_path, 6, 5, size=20 * BLOCK + 7, journal=64)
    with volume.without(*[1, 2] * (way == "degraded")), here.open(os.O_RDWR) as file:
        if way == "journal":
            file.write(volume.data, 0)
        tag, padded = here.store.tag(file.fd), volume.data + bytes(BLOCK - 7)
        for first, blocks in (0, 32), (3, 9), (20, 1), (19, 4), (21, 1):
            checksums = np.zeros((33, 16), np.uint8)
            assert file.read(blocks * BLOCK, first * BLOCK, checksums) == volume.data[first * BLOCK :][: blocks * BLOCK]
            numbers = range(first, min(first + blocks, 21))
            wanted = b"".join(checksum_of(padded[number * BLOCK :][:BLOCK], tag, number) for number in numbers)
            assert checksums.tobytes() == wanted.ljust(checksums.nbytes, b"\0")


@pytest.mark.parametrize("lost", [(), (0,), (1, 4), (2, 3)])
def test_the_committed_volume_reads_with_its_journal_and_takes_writes(tmp_path, here, lost):
    """It is RAID6, and its writer died with "gpufs" at byte 5000 in the journal. Its members are in its folder."""
    shutil.copytree(FIXTURE, tmp_path / "v")
    data = written(hashlib.shake_128(b"volume-1").digest(30_000), b"gpufs", 5000)
    for index in lost:
        (tmp_path / f"v/member-{index}").unlink()
    assert volume_status(tmp_path / "v")["journal_records"] == 1
    assert here.contents() == data
    with here.open(os.O_WRONLY) as file:
        file.write(b"more", 30_000)
    assert here.contents() == data + b"more"
    assert scrub_volume(tmp_path / "v") == Findings()


@pytest.mark.parametrize("lost", [(), (0,), (3,)])
def test_the_committed_volume_of_version_2_reads_with_its_rows_in_place_and_takes_writes(tmp_path, here, lost):
    """It is RAID5. Its writer died with records of stripes 0 and 2, and 1; and in place, of 3 and 5, and 4."""
    shutil.copytree(FIXTURE.with_name("volume-2"), tmp_path / "v")
    data = hashlib.shake_128(b"volume-2").digest(18 * BLOCK)
    for index in lost:
        (tmp_path / f"v/member-{index}").unlink()
    assert (volume_status(tmp_path / "v")["journal_records"], here.contents()) == (4, data)
    with here.open(os.O_WRONLY) as file:
        file.write(b"more", len(data))
    assert (scrub_volume(tmp_path / "v"), here.contents()) == (Findings(), data + b"more")


def test_a_volume_of_version_1_gets_version_2_at_its_first_write_and_not_before(tmp_path, here):
    """An earlier release must refuse it from then on, since it would drop the new kinds of record."""

    def versions():
        return {peek(member, slot + 12, 1)[0] for member in (tmp_path / "v").glob("member-*") for slot in (0, BLOCK)}

    shutil.copytree(FIXTURE, tmp_path / "v")
    file = here.open(os.O_RDWR)
    assert (len(file.contents()), versions()) == (30_000, {1})
    file.write(b"x", 0)
    assert versions() == {2}


def rewrite_superblocks(path, offset, data):
    for slot in (0, BLOCK):
        body = written(peek(path, slot, 512), data, offset)[4:]
        poke(path, slot, struct.pack("<I", zlib.crc32(body)) + body)


def test_a_newer_format_is_refused_as_such(tmp_path, here):
    volume = Volume(tmp_path)
    marker = volume.folder / "gpufs-volume"
    text = marker.read_text()
    marker.write_text(json.dumps({"version": 3}))
    with fails_with(errno.EPROTONOSUPPORT):
        here.open()
    marker.write_text(text)
    rewrite_superblocks(volume.members[2], 12, struct.pack("<I", 3))
    with fails_with(errno.EPROTONOSUPPORT):
        here.open()


@pytest.mark.parametrize("text", ["", "[]", '{"version": 1, "id": "00", "members": 4}', '{"version": "1"}', "[" * 4000])
def test_a_damaged_marker_is_an_error(tmp_path, here, text):
    (Volume(tmp_path).folder / "gpufs-volume").write_text(text)
    with fails_with(errno.EIO):
        here.open()


@pytest.mark.parametrize(
    ("offset", "value"), [(32, 9), (36, 99), (40, 0), (44, 0), (44, 256), (48, 1), (108, 1 << 31), (116, (1 << 31) - 1)]
)
def test_superblocks_that_cannot_be_true_are_not_believed(tmp_path, here, offset, value):
    for member in Volume(tmp_path).members:
        rewrite_superblocks(member, offset, struct.pack("<I", value))
    with fails_with(errno.EIO):
        here.open()


@pytest.mark.parametrize("slot", [0, BLOCK])
def test_either_superblock_is_enough_and_a_scrub_restores_the_other(tmp_path, here, slot):
    volume = Volume(tmp_path)
    with here.open(os.O_RDWR) as file:
        file.write(b"x", 0)
    for member in volume.members[:3]:
        flip(member, slot + 70)
    assert here.contents() == b"x" + volume.data[1:]
    scrub_volume(volume.folder)
    for member in volume.members[:3]:
        flip(member, BLOCK - slot + 70)
    assert volume_status(volume.folder)["state"] == "healthy"


def test_telling_a_volume_from_a_folder_loads_no_compiler():
    program = "import sys, rpc_server.stores.volume; sys.exit('numba' in sys.modules)"
    assert subprocess.run(**python(program)).returncode == 0
