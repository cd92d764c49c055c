"""Damage within the parity's reach is made good, and any other gives EIO. None gives a wrong byte."""

import errno
import os
import random
import sys

import pytest
from support import scaled
from volumes import BLOCK, LEVELS, Volume, assert_outlasts_any_loss, fails_with, flip, noise, poke, written

from rpc_server.stores.local import LocalStore
from rpc_server.stores.volume.members import Member
from rpc_server.stores.volume.upkeep import Findings, scrub_volume, volume_status


@LEVELS
def test_seeded_flips_and_misplaced_blocks_are_all_caught_counted_and_repaired(tmp_path, here, level, count):
    volume, other = (Volume(tmp_path, level, count, 60 * BLOCK, name=name, seed=ord(name)) for name in "vw")
    chance = random.Random(level)
    with here.open() as file, here.open(path=b"w") as foreign:
        tags_differ = here.store.tag(file.fd) != here.store.tag(foreign.fd)
        for done in range(1, scaled(600, 5000) + 1):
            block = chance.randrange(60)
            member, row = volume.locate(block)
            sound = volume.get(member, row)
            kind = chance.randrange(6)
            if kind < 3:
                area = kind // 2
                offset = volume.offsets(row)[area] + chance.randrange((BLOCK, 16)[area])
                flip(volume.members[member], offset, chance.randrange(8))
            elif kind == 3 and tags_differ:
                volume.put(member, row, chance.choice([other.get(member, row), (bytes(BLOCK), bytes(16))]))
            else:
                places = [(m, r) for m in range(count) for r in range(20) if (m, r) != (member, row)]
                volume.put(member, row, volume.get(*chance.choice(places))[: kind % 2 + 1] + sound[kind % 2 + 1 :])
            start = max(0, block * BLOCK + chance.randrange(-20_000, BLOCK))
            length = max(0, block * BLOCK - start) + chance.randrange(1, 20_000)
            assert file.read(length, start) == volume.data[start:][:length]
            assert here.counts == (done, done)
            assert volume.get(member, row) == sound


@pytest.mark.parametrize(
    ("level", "count", "chunk"), [(5, 3, 1), (5, 5, 8), (6, 4, 2), (6, 6, 8), (6, 7, 32), (5, 32, 4), (6, 11, 1)]
)
def test_every_single_and_double_loss_is_read_by_compiled_code(tmp_path, here, slow_reads, level, count, chunk):
    stripes = count if count * chunk < 50 else 2
    volume = Volume(tmp_path, level, count, stripes * (count - level + 4) * chunk * BLOCK - 999, chunk, chunk + 1)
    chance, size = random.Random(0), len(volume.data)
    for lost in volume.losses():
        before = here.counts[0]
        with volume.without(*lost), here.open() as file:
            assert file.contents() == volume.data
            missing = sum(volume.locate(block)[0] in lost for block in range(-(-size // BLOCK)))
            assert here.counts == (before + missing, 0)
            for _ in range(8):
                offset, length = chance.randrange(size), chance.randrange(1 << chance.randrange(1, 19))
                assert file.read(length, offset) == volume.data[offset : offset + length]
    assert not slow_reads
    with volume.without(*range(volume.parities + 1)), fails_with(errno.EIO):
        here.open()


@LEVELS
def test_past_the_paritys_reach_a_read_gives_what_comes_before_and_then_eio(tmp_path, here, level, count):
    volume = Volume(tmp_path, level, count)
    lost = [7, 9, 11][: volume.parities + 1]
    for block in lost:
        volume.spoil(*volume.locate(block))
    with here.open(os.O_RDWR) as file:
        assert file.read(90_000, 100) == volume.data[100 : 7 * BLOCK]
        for block in lost:
            with fails_with(errno.EIO):
                file.read(10, block * BLOCK + 5)
        assert file.read(BLOCK, 8 * BLOCK) == volume.data[8 * BLOCK : 9 * BLOCK]
        with fails_with(errno.EIO):  # Its parity would vouch for the rest of the row.
            file.write(bytes(BLOCK), 7 * BLOCK)
    assert scrub_volume(volume.folder) == Findings(lost=lost)
    with here.open(os.O_RDWR) as file:
        file.write(volume.data[7 * BLOCK : 12 * BLOCK], 7 * BLOCK)
    assert_outlasts_any_loss(volume, here, volume.data)


def test_a_bad_block_beside_a_missing_member_is_repaired_by_raid6_and_is_eio_in_raid5(tmp_path, here):
    for name, level in ("v", 6), ("w", 5):
        volume = Volume(tmp_path, level, 5, name=name)
        volume.spoil(*volume.locate(0))
        volume.members[volume.locate(2)[0]].unlink()
    assert here.contents() == volume.data
    assert here.counts[1] == 1
    with here.open(path=b"w") as file:
        for block in (0, 2):
            with fails_with(errno.EIO):
                file.read(1, block * BLOCK)


@LEVELS
def test_a_bad_block_in_a_row_that_is_being_updated_stays_out_of_the_parity(tmp_path, here, level, count):
    volume = Volume(tmp_path, level, count)
    volume.spoil(*volume.locate(2))
    with here.open(os.O_RDWR) as file:
        file.write(b"new", 10)
    assert here.counts == (1, 1)
    assert_outlasts_any_loss(volume, here, written(volume.data, b"new", 10))


def test_a_sector_that_cannot_be_read_costs_only_its_block(tmp_path, monkeypatch):
    volume = Volume(tmp_path)
    bad = {os.stat(volume.members[index]).st_ino: volume.offsets(index)[0] for index in range(4)}
    preadv = os.preadv

    def failing(fd, buffers, offset):
        if offset <= bad[os.fstat(fd).st_ino] < offset + buffers[0].nbytes:
            raise OSError(errno.EIO, "")
        return preadv(fd, buffers, offset)

    monkeypatch.setattr(os, "preadv", failing)
    assert scrub_volume(volume.folder) == Findings(repaired=4)


def test_a_scrub_replaces_a_sector_of_checksums_that_cannot_be_read(tmp_path, monkeypatch):
    """Linux must read a block to change a part of it."""
    volume, read_into, write = Volume(tmp_path, count=3, size=300 * 2 * BLOCK), Member.read_into, Member.write
    bad = {(volume.members[1].stat().st_ino, volume.offsets(0)[1] // BLOCK)}

    def write_whole(member, data, offset):
        if (member.identity[1], offset // BLOCK) in bad:
            if memoryview(data).nbytes < BLOCK:
                raise OSError(errno.EIO, "")
            bad.clear()
        write(member, data, offset)

    def read_sound(member, buffer, offset):
        return (member.identity[1], offset // BLOCK) not in bad and read_into(member, buffer, offset)

    monkeypatch.setattr(Member, "write", write_whole)
    monkeypatch.setattr(Member, "read_into", read_sound)
    assert scrub_volume(volume.folder) == Findings(repaired=256)


class ReadOnlyUser(LocalStore):
    def open(self, path, flags):
        if flags & os.O_ACCMODE:
            raise OSError(errno.EACCES, "")
        return super().open(path, flags)


def test_one_who_may_only_read_gets_every_byte_and_changes_none(tmp_path, attach):
    volume, writer, reader = Volume(tmp_path, 6, 5), attach(), attach(make_base=ReadOnlyUser)
    writer.open(os.O_RDWR).write(b"in the journal", 50_000)
    writer.abandon()
    volume.spoil(*volume.locate(0))
    before = [member.read_bytes() for member in volume.members]
    with volume.without(volume.locate(2)[0]):
        assert reader.contents() == written(volume.data, b"in the journal", 50_000)
        with fails_with(errno.EACCES):
            reader.open(os.O_RDWR)
    assert reader.counts[0] > 0 == reader.counts[1]
    assert [member.read_bytes() for member in volume.members] == before


@LEVELS
def test_a_scrub_repairs_data_parity_and_a_block_of_checksums(tmp_path, here, level, count):
    volume = Volume(tmp_path, level, count, size=600 * 3 * BLOCK)
    for row in range(300, 300 + count):
        volume.spoil(row % count, row)
    poke(volume.members[1], volume.offsets(0)[1], b"\xff" * BLOCK)
    assert scrub_volume(volume.folder) == Findings(repaired=256 + count)
    assert scrub_volume(volume.folder) == Findings()
    with volume.without(*range(volume.parities)):
        assert here.contents() == volume.data


def lose_a_write(volume, mount, member):
    old = volume.get(member, 0)
    with mount.open(os.O_RDWR) as file:
        file.write(b"new", 0)
    volume.put(member, 0, old)
    return written(volume.data, b"new", 0)


def test_a_scrub_of_raid5_reports_a_lost_write_and_leaves_it(tmp_path, here):
    volume = Volume(tmp_path)
    lose_a_write(volume, here, volume.locate(0)[0])
    for _ in range(2):
        assert scrub_volume(volume.folder) == Findings(doubtful=[0, 2, 4])


@pytest.mark.parametrize("member", [1, 4, 0], ids=["data", "p", "q"])
def test_a_scrub_of_raid6_repairs_a_lost_write_and_changes_the_stamp(tmp_path, here, member):
    volume = Volume(tmp_path, 6, 5)
    data = lose_a_write(volume, here, member)
    stamp = here.store.stamp_of_path(b"v")
    assert scrub_volume(volume.folder) == Findings(repaired=1)
    assert here.store.stamp_of_path(b"v") != stamp
    assert_outlasts_any_loss(volume, here, data)


def test_a_scrub_of_raid6_without_p_still_notices_a_lost_write(tmp_path, here):
    volume = Volume(tmp_path, 6, 5)
    lose_a_write(volume, here, volume.locate(0)[0])
    volume.members[volume.p_of(0)].unlink()
    assert scrub_volume(volume.folder) == Findings(doubtful=[0, 2, 4])


def test_raid6_does_not_rebuild_a_bad_block_from_one_that_missed_a_write(tmp_path, here):
    volume = Volume(tmp_path, 6, 5)
    lose_a_write(volume, here, volume.locate(0)[0])
    volume.spoil(*volume.locate(2))
    with here.open() as file, fails_with(errno.EIO):
        file.read(1, 2 * BLOCK)


def test_damage_to_the_journal_is_reconstructed_and_past_the_reach_is_eio_and_not_old_data(tmp_path, attach):
    volume, writer, new = Volume(tmp_path), attach(), noise(BLOCK, 1)
    file = writer.open(os.O_RDWR)
    file.write(new, 0)
    file.write(new, 20 * BLOCK)
    file.sync()
    writer.abandon()
    flip(volume.members[0], 3 * BLOCK + 20)
    assert attach().contents() == written(written(volume.data, new, 0), new, 20 * BLOCK)
    flip(volume.members[1], 4 * BLOCK)
    with attach().open() as file:
        assert file.read(BLOCK, 20 * BLOCK) == new
        with fails_with(errno.EIO):
            file.read(1, 0)
    assert scrub_volume(volume.folder) == Findings(lost=[0, 2])


def test_a_recovery_that_is_cut_short_does_not_forget_what_was_synced(tmp_path, here, monkeypatch):
    volume, new = Volume(tmp_path), noise(BLOCK, 1)
    file = here.open(os.O_RDWR)
    file.write(new, 0)
    file.write(new, 20 * BLOCK)
    file.sync()
    here.abandon()
    volume.members[0].unlink()
    flip(volume.members[1], 4 * BLOCK)
    monkeypatch.setattr(Member, "trim", lambda *_: sys.exit())
    with pytest.raises(SystemExit):
        scrub_volume(volume.folder)
    with here.open() as file:
        assert file.read(BLOCK, 20 * BLOCK) == new


def test_a_member_that_was_cut_short_is_read_around_and_scrubbed_whole(tmp_path, attach):
    volume = Volume(tmp_path)
    os.truncate(volume.members[2], volume.offsets(3)[0] + 5)
    assert volume_status(volume.folder)["members"][2]["state"] == "short"
    assert attach(make_base=ReadOnlyUser).contents() == volume.data
    assert scrub_volume(volume.folder) == Findings(repaired=7)
    assert volume_status(volume.folder)["state"] == "healthy"


def test_a_repair_does_not_hide_that_a_member_was_cut_short(tmp_path, here):
    volume = Volume(tmp_path, size=4 * 6 * BLOCK)
    member, _ = volume.locate(23)
    os.truncate(volume.members[member], volume.offsets(1)[0])
    with here.open() as file:
        assert file.read(BLOCK, 23 * BLOCK) == volume.data[-BLOCK:]
    assert volume_status(volume.folder)["members"][member]["state"] == "short"


def test_a_repair_that_cannot_be_written_is_not_counted(tmp_path, here, monkeypatch):
    volume = Volume(tmp_path)
    volume.spoil(*volume.locate(1))

    def refuse(*_):
        raise OSError(errno.EIO, "")

    monkeypatch.setattr(Member, "write", refuse)
    assert here.contents() == volume.data
    assert here.counts == (1, 0)
