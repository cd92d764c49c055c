"""The power fails after any change to a member. Each one that was not synced is kept, dropped or torn."""

import contextlib
import errno
import os
import random
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import effort, scaled
from volumes import BLOCK, LEVELS, Volume, all_written, assert_outlasts_any_loss, fails_with, noise, poke, written

from rpc_server.stores.volume import journal
from rpc_server.stores.volume.members import Member
from rpc_server.stores.volume.upkeep import Findings, rebuild_volume, scrub_volume, volume_status

pytestmark = pytest.mark.usefixtures("no_disk_waits", "every_call_in_python")


class Log:
    """The changes to a volume's members, from what they hold now."""

    def __init__(self, volume):
        self.volume, self.entries = volume, []
        self.start = [member.read_bytes() for member in volume.members]

    @contextlib.contextmanager
    def recording(self):
        def logged(name, real):
            def call(member, *arguments):
                index = [path.exists() and path.stat().st_ino for path in self.volume.members].index(member.identity[1])
                self.entries.append((index, name, [a if isinstance(a, int) else bytes(a) for a in arguments]))
                real(member, *arguments)

            return call

        with pytest.MonkeyPatch.context() as patch:
            for name in ("write", "sync", "allocate", "trim"):
                patch.setattr(Member, name, logged(name, getattr(Member, name)))
            yield

    def crash(self, length, chance):
        """Make the members what they may be if the power fails after so many entries."""
        prefix, keep = self.entries[:length], chance.choice([0, 0.5, 0.9, 0.9, 1])
        for index, path in enumerate(self.volume.members):
            own, image = [entry[1:] for entry in prefix if entry[0] == index], bytearray(self.start[index])
            synced = max((at for at, (name, _) in enumerate(own) if name == "sync"), default=0)
            for at, (name, arguments) in enumerate(own):
                is_whole = at < synced or chance.random() < keep
                if name == "write" and (is_whole or chance.random() < keep):
                    _write(image, *arguments, None if is_whole else chance)
                elif name == "allocate" and is_whole:
                    image += bytes(max(0, arguments[1] - len(image)))
                elif name == "trim" and is_whole:
                    del image[arguments[0] :]
            with open(path, "r+b") as file:
                file.write(image)
                file.truncate()


def _write(image, data, offset, tearing):
    image += bytes(max(0, offset + len(data) - len(image)))
    step = len(data) if tearing is None else 512 if len(data) > 512 else 24
    for at in range(0, len(data), step):
        if tearing is None or tearing.random() < 0.5:
            image[offset + at : offset + min(at + step, len(data))] = data[at : at + step]


def assert_old_or_new(data, versions):
    """A write that grows the volume may have got part of the way."""
    sizes = [len(version) for version in versions]
    assert min(sizes) <= len(data) <= max(sizes)
    for at in range(0, len(data), BLOCK):
        block = data[at : at + BLOCK]
        assert any(version[at : at + len(block)].ljust(len(block), b"\0") == block for version in versions), at // BLOCK


def mixed_steps(stripe):
    steps = [(100, 10), (stripe - 5000, 9000), "sync", (90, 5000), (5 * stripe + 1, 3), "sync", stripe + 777]
    return [*steps, 3 * stripe, (0, stripe), "close", (stripe + 5, 1), "sync"]


def whole_stripes(stripe):
    """Steps for a volume of one stripe. Each is a write's offset and length, a size, or a call."""
    steps = [(3 * stripe, stripe), (stripe, stripe), "sync"]  # In place, out of order, around a hole.
    steps += [(stripe + 5, 1), (0, 3 * stripe), "close"]  # A row in place is changed; one record has several stripes.
    steps += [(0, stripe)]  # Rows that have a home go through the journal.
    return [*steps, stripe, (2 * stripe, 2 * stripe), (stripe, stripe), "sync"]  # In place, where other rows once were.


def scattered_stripes(stripe):
    """Steps for a volume of one stripe, with a reach of six more. A list is of writes that are made together."""
    steps = [[(5 * stripe, stripe), (stripe, stripe), (3 * stripe, 100), (3 * stripe + 100, stripe - 100)], "sync"]
    steps += [[(2 * stripe + 9, 10), (2 * stripe + 5000, 10), (7, 1), (4 * stripe, stripe)]]  # Patches, in one record.
    return [*steps, (7 * stripe, stripe), [(0, stripe), (2 * stripe, stripe), (9 * stripe, stripe)], "close"]


def work(volume, mount, log, steps):
    """Returns each version of the bytes, with the log's length when it was begun and when it was known to be synced."""
    history, never = [[volume.data, 0, 0]], 1 << 60
    with log.recording():
        file = mount.open(os.O_RDWR)
        for step in steps:
            data, begun = history[-1][0], len(log.entries)
            if isinstance(step, tuple):
                file.write(new := noise(step[1], begun), step[0])
                history.append([written(data, new, step[0]), begun, never])
            elif isinstance(step, list):
                file.write_together(ranges := [(noise(length, begun + at), at) for at, length in step])
                history.append([all_written(data, ranges), begun, never])
            elif isinstance(step, int):
                file.truncate(step)
                history.append([data[:step].ljust(step, b"\0"), begun, never])
            else:
                file.sync() if step == "sync" else mount.store.close(file.fd)
                history[-1][2] = len(log.entries)
                file = file if step == "sync" else mount.open(os.O_RDWR)
    mount.abandon()
    return history


def possible(history, length):
    synced = max(at for at, (_, _, when) in enumerate(history) if when <= length)
    return [data for data, begun, _ in history[synced:] if begun <= length]


def recover(mount):
    with mount.open(os.O_RDWR) as file:
        file.truncate(file.stamp().size)


@pytest.mark.parametrize("seed", range(scaled(1, 6)))
@pytest.mark.parametrize(("level", "count", "away"), [(5, 3, ()), (6, 5, (2,))], ids=["raid5", "degraded-raid6"])
@pytest.mark.parametrize(
    ("steps", "size"),
    [(mixed_steps, 40_000), (whole_stripes, 8000), (scattered_stripes, 8000)],
    ids=["mixed", "whole", "scattered"],
)
def test_after_any_prefix_and_a_lost_member_every_block_is_old_or_new(
    tmp_path, here, monkeypatch, steps, size, level, count, away, seed
):
    chunk, chance = 1 + seed % 2, random.Random(seed)
    monkeypatch.setattr(journal, "REACH_ROWS", 6 * chunk)
    volume = Volume(tmp_path, level, count, size, chunk, journal=7 if steps is mixed_steps else 7 * chunk)
    log, others = Log(volume), [index for index in range(count) if index not in away]
    with volume.without(*away):
        history = work(volume, here, log, steps(volume.stripe_bytes))
    for length in range(len(log.entries) + 1):
        log.crash(length, chance)
        versions = possible(history, length)
        for lost in chance.sample(others, effort(1, 2)):
            with volume.without(lost):
                assert_old_or_new(here.contents(), versions)
        if length % effort(15, 5) == seed % 5:
            data = here.contents()
            assert_old_or_new(data, versions)
            with here.open(os.O_RDWR) as file:
                file.truncate(len(data) + 50_000)
            assert scrub_volume(volume.folder) == Findings()
            assert here.contents() == data + bytes(50_000)
    assert len(log.entries) > 150


@pytest.mark.parametrize("seed", range(scaled(1, 6)))
@pytest.mark.parametrize("away", [(), (0,)], ids=["all", "one-away"])
def test_the_power_may_fail_again_during_the_recovery(tmp_path, here, away, seed):
    """The record is on just enough members, and the one that is away for the recovery comes back."""
    volume, chance = Volume(tmp_path, 5 + len(away), 4 + len(away), size=20_000, chunk=1), random.Random(seed)
    first, new = Log(volume), noise(BLOCK, 1)
    with first.recording():
        here.open(os.O_RDWR).write(new, BLOCK)
    here.abandon()
    del first.entries[
        max(at for at, (_, _, call) in enumerate(first.entries) if call[1:] == [3 * BLOCK]) :
    ]  # A header.
    first.entries += [(index, "sync", []) for index in range(volume.count)]
    first.crash(len(first.entries), chance)
    second, versions = Log(volume), [volume.data, written(volume.data, new, BLOCK)]
    with volume.without(*away), second.recording():
        assert here.contents() == versions[1]
        recover(here)
    for length in range(len(second.entries) + 1):
        second.crash(length, chance)
        for lost in range(len(away), volume.count):
            with volume.without(lost):
                assert_old_or_new(here.contents(), versions)


def lose_the_last_records(volume, mount):
    """Put stripes 3, 2 and 5 in place, and sync only the first. Return the bytes without the two that a crash drops."""
    stripe, file = volume.stripe_bytes, mount.open(os.O_RDWR)
    file.write(kept := noise(stripe, 1), 3 * stripe)
    file.truncate(7 * stripe)
    file.sync()
    file.write(noise(stripe, 2), 2 * stripe)
    file.write(noise(stripe, 3), 5 * stripe)
    mount.abandon()
    for member in volume.members:
        poke(member, 5 * BLOCK, bytes(BLOCK))  # The third header, which never reached the disk.
    return written(volume.data, kept, 3 * stripe).ljust(7 * stripe, b"\0")


@LEVELS
def test_blocks_in_place_whose_record_was_lost_become_zeros_however_the_recovery_ends(tmp_path, here, level, count):
    volume, chance = Volume(tmp_path, level, count, size=9000, chunk=1), random.Random(0)
    data, log = lose_the_last_records(volume, here), Log(volume)
    with log.recording():
        recover(here)
    for length in range(len(log.entries) + 1):
        log.crash(length, chance)
        with volume.without(*chance.choice(volume.losses())):
            assert here.contents() == data
        if length % effort(10, 1) == 0:
            with here.open(os.O_RDWR) as file:
                file.truncate(len(data) + 50_000)
            assert (scrub_volume(volume.folder), here.contents()) == (Findings(), data + bytes(50_000))


def test_a_full_disk_during_a_recovery_costs_no_row_in_place(tmp_path, here, monkeypatch):
    def full(member, start, end):
        raise OSError(errno.ENOSPC, "")

    volume, file = Volume(tmp_path, size=0), here.open(os.O_RDWR)
    file.write(data := noise(volume.stripe_bytes), 0)
    file.truncate(100_000)
    here.abandon()
    monkeypatch.setattr(Member, "allocate", full)
    with fails_with(errno.ENOSPC):
        recover(here)
    assert_outlasts_any_loss(volume, here, data.ljust(100_000, b"\0"))


def test_the_power_may_fail_as_a_volume_of_version_1_takes_its_first_write(tmp_path, here):
    """Its journal has a record, which only the later of each member's superblocks names."""
    shutil.copytree(Path(__file__).parents[3] / "fixtures/volume-1", tmp_path / "v")
    volume = SimpleNamespace(members=[tmp_path / f"v/member-{index}" for index in range(5)])
    data, log, chance = here.contents(), Log(volume), random.Random(0)
    with log.recording():
        recover(here)
    for index, _, (superblock, offset) in log.entries[:5]:  # So tearing these, which are written again, does no harm.
        assert superblock == log.start[index][offset : offset + 512]
    for length in range(len(log.entries) + 1):
        log.crash(length, chance)
        assert here.contents() == data


def test_a_volume_that_a_crashed_rebuild_left_healthy_outlasts_any_loss(tmp_path, here):
    """The generation that adds the member has reached only one other."""
    volume = Volume(tmp_path, size=30_000)
    with volume.without(1):
        recover(here)
    log = Log(volume)
    with log.recording():
        rebuild_volume(volume.folder)
    superblocks = [at for at, entry in enumerate(log.entries) if entry[1] == "write" and len(entry[2][0]) == 512]
    log.entries[superblocks[-8] + 1 :] = [(index, "sync", []) for index in range(4)]
    log.crash(len(log.entries), random.Random(0))
    assert volume_status(volume.folder)["state"] == "healthy"
    assert_outlasts_any_loss(volume, here, volume.data)
    with volume.without(1):
        recover(here)
    assert volume_status(volume.folder)["members"][1]["state"] == "stale"


def test_a_rebuild_takes_up_a_new_file_whose_first_superblock_was_lost(tmp_path):
    volume = Volume(tmp_path)
    volume.members[1].write_bytes(bytes(512))
    assert rebuild_volume(volume.folder) == Findings(rebuilt_members=[1])


def test_the_power_may_fail_during_a_rebuild(tmp_path, here):
    volume, chance, new = Volume(tmp_path, size=30_000), random.Random(0), noise(30_000, 1)
    with volume.without(1), here.open(os.O_RDWR) as file:
        file.write(new, 0)
    log = Log(volume)
    with log.recording():
        rebuild_volume(volume.folder)
    for length in range(len(log.entries) + 1):
        log.crash(length, chance)
        assert here.contents() == new
        rebuild_volume(volume.folder)
        assert volume_status(volume.folder)["state"] == "healthy"
        with volume.without(chance.choice([0, 2, 3])):
            assert here.contents() == new
