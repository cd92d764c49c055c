"""Whole stripes are written with no read, and new ones only once."""

import errno
import os
import threading

import pytest
from volumes import BLOCK, LEVELS, Volume, assert_outlasts_any_loss, noise, written

from rpc_server.stores.volume.members import Member
from rpc_server.stores.volume.upkeep import Findings, scrub_volume, volume_status

pytestmark = pytest.mark.usefixtures("no_disk_waits")


def calls_of(monkeypatch, name):
    """Return a list that gets the arguments of each later call of this method of members."""
    calls, real = [], getattr(Member, name)
    monkeypatch.setattr(Member, name, lambda member, *rest: (calls.append(rest), real(member, *rest))[1])
    return calls


@LEVELS
def test_new_stripes_are_written_once_and_never_read(tmp_path, here, monkeypatch, level, count):
    volume = Volume(tmp_path, level, count, size=0, chunk=8, journal=256)
    data = noise(80 * volume.stripe_bytes)
    writes, reads = calls_of(monkeypatch, "write"), calls_of(monkeypatch, "read_into")
    with here.open(os.O_RDWR) as file:
        file.write(data, 0)
    assert not reads
    assert 1 < sum(memoryview(buffer).nbytes for buffer, _ in writes) / (len(data) * count / volume.width) < 1.05
    assert scrub_volume(volume.folder) == Findings()
    assert_outlasts_any_loss(volume, here, data)


def test_every_stripe_of_a_record_is_read_from_the_journal(tmp_path, here, attach):
    volume, other = Volume(tmp_path, size=200_000), attach().open()
    stripe, data = volume.stripe_bytes, written(volume.data, new := noise(4 * volume.stripe_bytes, 1), 0)
    with here.open(os.O_RDWR) as file:
        file.write(new, 0)
        assert volume_status(volume.folder)["journal_records"] == 1
        for at in range(0, 5 * stripe, stripe):
            assert file.read(BLOCK, at) == other.read(BLOCK, at) == data[at : at + BLOCK]


def test_a_writer_that_keeps_changing_its_new_stripes_makes_one_checkpoint_for_that(tmp_path, here, monkeypatch):
    volume, data = Volume(tmp_path, size=0, journal=256), b""
    with here.open(os.O_RDWR) as file:
        file.truncate(0)
        syncs = calls_of(monkeypatch, "sync")
        for number in range(20):
            file.write(new := noise(volume.stripe_bytes, number), len(data))
            file.write(b"x", len(data))
            data += b"x" + new[1:]
        assert len(syncs) == 4 * volume.count
    assert_outlasts_any_loss(volume, here, data)


def test_a_member_that_fails_in_another_thread_is_made_stale(tmp_path, here, monkeypatch):
    volume, real = Volume(tmp_path, size=0, journal=256), Member.write
    data, failing = noise(64 * volume.stripe_bytes), volume.members[2].stat().st_ino

    def write(member, *arguments):
        if member.identity[1] == failing and threading.current_thread() is not threading.main_thread():
            raise OSError(errno.EIO, "")
        real(member, *arguments)

    monkeypatch.setattr(Member, "write", write)
    with here.open(os.O_RDWR) as file:
        file.write(data, 0)
        assert [member["state"] for member in volume_status(volume.folder)["members"]] == ["ok", "ok", "stale", "ok"]
    assert here.contents() == data


def test_a_writer_that_can_start_no_thread_still_writes(tmp_path, here, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    volume = Volume(tmp_path, size=0, journal=256)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    with here.open(os.O_RDWR) as file:
        file.write(data := noise(64 * volume.stripe_bytes), 0)
    assert_outlasts_any_loss(volume, here, data)
