"""Whole stripes are written with no read, and new ones only once."""

import errno
import itertools
import os
import queue
import random
import threading

import numpy as np
import pytest
from volumes import BLOCK, LEVELS, Volume, all_written, assert_outlasts_any_loss, fails_with, flip, noise, written

from rpc_server.stores.volume import threads, writer
from rpc_server.stores.volume.band import Band
from rpc_server.stores.volume.journal import Journal
from rpc_server.stores.volume.members import Member
from rpc_server.stores.volume.upkeep import Findings, scrub_volume, volume_status
from rpc_server.stores.volume.view import View

pytestmark = pytest.mark.usefixtures("no_disk_waits")


def calls_of(monkeypatch, name):
    """Return a list that gets the arguments of each later call of this method of members."""
    calls, real = [], getattr(Member, name)
    monkeypatch.setattr(Member, name, lambda member, *rest: (calls.append(rest), real(member, *rest))[1])
    return calls


@LEVELS
@pytest.mark.usefixtures("every_call_in_python")
def test_new_stripes_are_written_once_and_never_read_in_any_order(tmp_path, here, monkeypatch, level, count):
    volume = Volume(tmp_path, level, count, size=0, chunk=8, journal=256)
    data = noise(80 * volume.stripe_bytes)
    writes, reads = calls_of(monkeypatch, "write"), calls_of(monkeypatch, "read_into")
    with here.open(os.O_RDWR) as file:
        halves = [(data[at:][: volume.stripe_bytes // 2], at) for at in range(0, len(data), volume.stripe_bytes // 2)]
        file.write_together(halves[-1:79:-4] + halves[-2:79:-4])
        file.write_together(halves[80::4] + halves[81::4])
        file.write(data[: len(data) // 2], 0)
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


@pytest.mark.parametrize(("level", "count", "chunk"), [(5, 4, 2), (6, 5, 1), (5, 3, 8)])
def test_any_ranges_may_be_written_together(tmp_path, here, attach, level, count, chunk):
    volume, chance = Volume(tmp_path, level, count, 900_000, chunk, journal=200), random.Random(chunk)
    data, other = volume.data, attach().open()
    with here.open(os.O_RDWR) as file:
        for turn in range(6):
            edges = sorted({chance.randrange(len(data) + 400_000) & chance.choice([-1, -BLOCK]) for _ in range(60)})
            spans = chance.sample(list(itertools.pairwise(edges)), 40)
            file.write_together(ranges := [(noise(end - start, turn + start), start) for start, end in spans])
            data = all_written(data, ranges)
            assert other.contents() == data
        with fails_with(errno.EINVAL):
            file.write_together([(b"overlap", 10), (b"ping", 16)])
    assert scrub_volume(volume.folder) == Findings()
    assert_outlasts_any_loss(volume, here, data)


def test_intact_rows_are_patched_in_compiled_code_wherever_they_are(tmp_path, here, monkeypatch):
    """The rows are at home, holes, in the journal, and within one stripe both in the journal and at home."""
    volume = Volume(tmp_path, size=30_000, journal=64)
    ranges = [(b"home", 5), (b"hole", 90_000), (b"journal", 90_002), (noise(2 * BLOCK), 9)]
    with here.open(os.O_RDWR) as file, monkeypatch.context() as patch:
        patch.delattr(View, "gather")
        for data, offset in ranges:
            file.write(data, offset)
    assert scrub_volume(volume.folder) == Findings()
    assert_outlasts_any_loss(volume, here, all_written(volume.data, ranges))


def test_a_band_may_be_reused_once_it_is_committed(tmp_path, here):
    volume = Volume(tmp_path, size=0)
    with here.open(os.O_RDWR) as file, here.store._writer(file.fd) as its_writer:
        its_writer.begin()
        band = Band(its_writer._view.shape, range(volume.chunk))
        band.take_stripes(np.frombuffer(data := noise(volume.stripe_bytes), np.uint8))
        its_writer.commit(band, len(data), is_whole=True)
        band.blocks[:] = band.checksums[:] = 0
    assert here.contents() == data


def test_a_checkpoint_reconstructs_a_damaged_block_of_the_journal(tmp_path, here):
    volume = Volume(tmp_path, size=1_000_000, journal=256)
    with here.open(os.O_RDWR) as file:
        file.write(data := noise(1_000_000, 1), 0)
        flip(volume.members[1], 30 * BLOCK)
    assert (scrub_volume(volume.folder), here.contents()) == (Findings(), data)


def test_a_reader_checks_only_the_last_record_of_a_writer_that_lives(tmp_path, here, attach, monkeypatch):
    """Or it might never catch up. After the writer's death it cannot know that the power did not fail."""
    volume, file, checked, real = Volume(tmp_path, size=0), here.open(os.O_RDWR), [], Journal.bands_of
    monkeypatch.setattr(
        Journal, "bands_of", lambda own, record, live: checked.append(record) or real(own, record, live)
    )
    for number in range(5):
        file.write(noise(volume.stripe_bytes), number * volume.stripe_bytes)
    assert (attach().contents(), len(checked)) == (5 * noise(volume.stripe_bytes), 1)
    here.abandon()
    assert (attach().contents(), len(checked)) == (5 * noise(volume.stripe_bytes), 6)


def test_many_reads_of_a_long_journal_send_its_rows_home(tmp_path, here, monkeypatch, slow_reads):
    monkeypatch.setattr(writer, "_MANY_ROWS", 4)
    volume = Volume(tmp_path, size=0)
    with here.open(os.O_RDWR) as file:
        for stripes, expected in (2, 100), (3, 64):
            file.truncate(0)
            file.write(data := noise(stripes * volume.stripe_bytes), 0)
            slow_reads.clear()
            assert ({file.read(9, 0) for _ in range(100)}, len(slow_reads)) == ({data[:9]}, expected)


def test_no_call_is_lost_as_a_members_thread_ends_for_being_idle(monkeypatch):
    """The call is queued just after the thread's wait has timed out."""

    class LateQueue(queue.SimpleQueue):
        def get(self, timeout=None):
            if timeout and self.empty() and not late:
                late.append(thread.submit(lambda: None))
                has_queued.set()
                raise queue.Empty
            return super().get(timeout=timeout)

    thread, late, has_queued = threads.MemberThread(), [], threading.Event()
    thread._calls = LateQueue()
    assert isinstance(thread.submit(lambda: 1 / 0).get(timeout=20), ZeroDivisionError)
    assert has_queued.wait(20) and late[0].get(timeout=20) is None
    thread.finish()


def test_a_members_thread_ends_when_idle_or_closed_and_comes_back(tmp_path, here, monkeypatch):
    volume, before = Volume(tmp_path, size=0), set(threading.enumerate())
    with here.open(os.O_RDWR) as file:
        monkeypatch.setattr(threads, "_IDLE_S", 0.001)
        file.write(b"x", 0)
        for thread in set(threading.enumerate()) - before:
            thread.join(20)
            assert not thread.is_alive()
        monkeypatch.setattr(threads, "_IDLE_S", 600)
        file.sync()
        assert len(set(threading.enumerate()) - before) == volume.count
    assert set(threading.enumerate()) <= before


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
