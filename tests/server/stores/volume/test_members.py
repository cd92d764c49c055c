"""A member that has missed a write is never read, and a rebuild brings it back."""

import errno
import itertools
import os
import shutil

import pytest
from volumes import BLOCK, LEVELS, Volume, assert_outlasts_any_loss, fails_with, noise, written

from rpc_server.stores.volume import upkeep
from rpc_server.stores.volume.members import Member
from rpc_server.stores.volume.upkeep import Findings, rebuild_volume, scrub_volume, volume_status

NEW = noise(100_000, 1)


def states(volume):
    return [member["state"] for member in volume_status(volume.folder)["members"]]


def overwrite(mount, data=NEW, path=b"v"):
    with mount.open(os.O_RDWR, path) as file:
        file.write(data, 0)


@LEVELS
def test_a_member_that_was_away_is_stale_only_if_it_missed_a_write(tmp_path, here, attach, level, count):
    volume = Volume(tmp_path, level, count)
    with volume.without(0):
        with here.open(os.O_RDWR) as file:
            assert file.contents() == volume.data
        scrub_volume(volume.folder)
    assert states(volume) == ["ok"] * count
    with attach().open() as early:
        with volume.without(0):
            overwrite(here)
        assert early.read(len(NEW), 0) == here.contents() == NEW
        assert states(volume) == ["stale"] + ["ok"] * (count - 1)
        with volume.without(*range(1, volume.parities + 1)), fails_with(errno.EIO):
            here.open()
        assert rebuild_volume(volume.folder) == Findings(rebuilt_members=[0])
        before = early.mount.counts
        assert (early.contents(), early.mount.counts) == (NEW, before)
    assert_outlasts_any_loss(volume, here, NEW)


@pytest.mark.parametrize("taken", ["at rest", "while written"])
def test_an_old_copy_of_a_member_is_stale_though_no_member_was_ever_away(tmp_path, here, taken):
    volume = Volume(tmp_path, journal=64)
    old = volume.members[1].read_bytes()
    with here.open() as reader:
        with here.open(os.O_RDWR) as file:
            file.write(NEW, 0)
            file.sync()
            old = old if taken == "at rest" else volume.members[1].read_bytes()
        volume.members[1].write_bytes(old)
        assert here.contents() == reader.contents() == NEW
    assert states(volume) == ["ok", "stale", "ok", "ok"]


def test_an_old_copy_put_back_under_the_writer_is_not_made_current(tmp_path, here):
    volume = Volume(tmp_path)
    old = volume.members[3].read_bytes()
    with here.open(os.O_RDWR) as file:
        file.write(NEW, 0)
        volume.members[3].write_bytes(old)
        file.write(NEW[:1], 0)
    assert (states(volume)[3], here.contents()) == ("stale", NEW)


def test_members_are_known_by_their_superblocks_and_not_their_links(tmp_path, here):
    volume, other = Volume(tmp_path), Volume(tmp_path, name="w", seed=2)
    first, second = volume.members[:2]
    first.rename(tmp_path / "aside")
    second.rename(first)
    (tmp_path / "aside").rename(second)
    overwrite(here)
    assert states(volume) == ["ok"] * 4
    shutil.copy(other.members[1], first)
    assert (states(volume)[0], here.contents()) == ("foreign", NEW)
    with fails_with(errno.EEXIST):
        rebuild_volume(volume.folder)
    assert first.read_bytes() == other.members[1].read_bytes()
    first.unlink()
    first.symlink_to(second)
    with fails_with(errno.EEXIST):
        rebuild_volume(volume.folder)
    first.unlink()
    rebuild_volume(volume.folder)
    assert_outlasts_any_loss(volume, here, NEW)


def test_a_member_of_a_copy_that_went_its_own_way_is_stale(tmp_path, here):
    (tmp_path / "a").mkdir()
    volume = Volume(tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b", symlinks=True)
    overwrite(here, NEW, b"a/v")
    overwrite(here, NEW[::-1], b"b/v")
    shutil.copy(tmp_path / "b/v.0", volume.members[0])
    assert len({member["generation"] for member in volume_status(volume.folder)["members"]}) == 1
    assert (states(volume)[0], here.contents(b"a/v")) == ("stale", NEW)


def test_halves_that_were_written_apart_are_not_joined(tmp_path, here):
    volume = Volume(tmp_path, 6, 4)
    with volume.without(0, 1):
        overwrite(here)
    with volume.without(2, 3):
        overwrite(here, b"other")
    with fails_with(errno.EIO):
        here.open()
    assert "apart" in volume_status(volume.folder)["problem"]
    with volume.without(0, 1):
        assert here.contents() == NEW


class Failing:
    """From the `start`th change to any member on, every change to these fails."""

    def __init__(self, patch, paths, start):
        self.inodes, self.left, self.has_struck = {path.stat().st_ino for path in paths}, start, False
        for name in ("write", "sync", "allocate", "trim"):
            patch.setattr(Member, name, self._wrap(getattr(Member, name)))

    def _wrap(self, real):
        def call(member, *arguments):
            if member.identity[1] in self.inodes:
                self.left -= 1
                if self.left < 0:
                    self.has_struck = True
                    raise OSError(errno.EIO, "")
            real(member, *arguments)

        return call


@pytest.mark.usefixtures("every_call_in_python")
@pytest.mark.parametrize("failing", [1, 2])
def test_a_member_that_fails_at_any_step_is_made_stale_or_the_call_fails(tmp_path, attach, no_disk_waits, failing):
    volume, mount, new = Volume(tmp_path, size=30_000, journal=6), attach(), noise(60_000, 1)
    pristine = [member.read_bytes() for member in volume.members]
    for start in itertools.count():
        for member, content in zip(volume.members, pristine, strict=True):
            member.write_bytes(content)
        file = mount.open(os.O_RDWR)
        with pytest.MonkeyPatch.context() as patch:
            fault = Failing(patch, volume.members[1 : 1 + failing], start)
            try:
                file.write(new, 0)
                file.sync()
                succeeded = True
            except OSError:
                succeeded = False
        if not fault.has_struck:
            break
        if not succeeded:
            for call in (
                file.sync,
                lambda file=file: file.write(b"x", 0),
                lambda file=file: mount.store.publish(file.fd),
            ):
                with fails_with(errno.EIO):
                    call()
        mount.abandon()
        assert succeeded or failing == 2
        data = mount.contents()
        if succeeded:
            assert (states(volume).count("stale"), data) == (1, new)
        else:
            assert all(
                data[at:][:BLOCK] in (new[at:][:BLOCK], volume.data[at:][:BLOCK]) for at in range(0, len(data), BLOCK)
            )
    assert start > 25


class Interrupted(Exception):
    pass


def interrupt_after(calls):
    def progress(done, total):
        if next(counter) == calls:
            raise Interrupted

    counter = itertools.count(1)
    return progress


@pytest.mark.parametrize("written_between", [False, True])
def test_an_interrupted_rebuild_goes_on_unless_the_volume_has_changed(tmp_path, here, monkeypatch, written_between):
    monkeypatch.setattr(upkeep, "PROGRESS_ROWS", 2)
    volume, seen = Volume(tmp_path, 6, 5), []
    for member in volume.members[1:3]:
        member.unlink()
    with pytest.raises(Interrupted):
        rebuild_volume(volume.folder, progress=interrupt_after(3))
    assert states(volume) == ["ok", "rebuilding", "rebuilding", "ok", "ok"]
    assert here.contents() == volume.data
    if written_between:
        overwrite(here)
    assert rebuild_volume(volume.folder, progress=lambda done, _: seen.append(done)).rebuilt_members == [1, 2]
    assert seen[0] == (1 if written_between else 3) * volume.stripe_bytes
    assert_outlasts_any_loss(volume, here, NEW if written_between else volume.data)


def test_a_member_that_vanishes_during_a_rebuild_is_not_given_up_for_the_unfinished_one(tmp_path, here, monkeypatch):
    monkeypatch.setattr(upkeep, "PROGRESS_ROWS", 2)
    volume, read_into = Volume(tmp_path), Member.read_into
    volume.members[0].unlink()
    with pytest.MonkeyPatch.context() as patch, fails_with(errno.EIO):

        def unplug(done, total):
            if done == volume.stripe_bytes:
                gone = Failing(patch, volume.members[1:2], 0).inodes
                patch.setattr(Member, "read_into", lambda own, *at: own.identity[1] not in gone and read_into(own, *at))

        rebuild_volume(volume.folder, progress=unplug)
    assert (states(volume), here.contents()) == (["rebuilding", "ok", "ok", "ok"], volume.data)
    assert rebuild_volume(volume.folder) == Findings(rebuilt_members=[0])
    assert_outlasts_any_loss(volume, here, volume.data)


def test_a_rebuild_that_was_interrupted_still_reports_the_blocks_that_it_could_not_make(tmp_path, monkeypatch):
    monkeypatch.setattr(upkeep, "PROGRESS_ROWS", 2)
    volume = Volume(tmp_path)
    volume.spoil(*volume.locate(0))
    volume.members[volume.locate(2)[0]].unlink()
    with pytest.raises(Interrupted):
        rebuild_volume(volume.folder, progress=interrupt_after(3))
    assert rebuild_volume(volume.folder).lost == [0, 2]


@pytest.mark.parametrize("mode", [0o600, 0o660])
def test_a_new_member_gets_the_permissions_of_the_others(tmp_path, mode):
    volume = Volume(tmp_path)
    for member in volume.members:
        member.chmod(mode)
    volume.members[0].unlink()
    rebuild_volume(volume.folder)
    assert volume.members[0].stat().st_mode & 0o777 == mode


def test_a_rebuild_onto_a_new_path_retires_the_old_file(tmp_path, here):
    volume = Volume(tmp_path)
    (tmp_path / "taken").write_text("mine")
    with volume.without(2):
        with fails_with(errno.EEXIST):
            rebuild_volume(volume.folder, to=tmp_path / "taken")
        with pytest.raises(Interrupted):
            rebuild_volume(volume.folder, to=tmp_path / "new", progress=interrupt_after(1))
        rebuild_volume(volume.folder, 2, tmp_path / "new")
    assert (tmp_path / "taken").read_text() == "mine"
    assert (states(volume), os.readlink(volume.folder / "member-2")) == (["ok"] * 4, "../new")
    with volume.without(0):
        assert here.contents() == volume.data
    volume.members[2].replace(tmp_path / "new")
    assert states(volume)[2] == "stale"


def test_a_rebuild_reports_the_blocks_that_it_cannot_make_and_they_stay_eio(tmp_path, here):
    volume = Volume(tmp_path)
    volume.spoil(*volume.locate(0))
    volume.members[volume.locate(2)[0]].unlink()
    assert rebuild_volume(volume.folder) == Findings(lost=[0, 2], rebuilt_members=[1])
    with here.open() as file:
        with fails_with(errno.EIO):
            file.read(1, 2 * BLOCK)
        assert file.read(99_999, 3 * BLOCK) == volume.data[3 * BLOCK :]
        volume.spoil(*volume.locate(0))  # It flips the bit back.
        assert file.contents() == volume.data


def test_a_member_that_was_cut_short_is_dropped_by_a_writer_and_can_be_rebuilt(tmp_path, here):
    volume = Volume(tmp_path)
    os.truncate(volume.members[0], volume.offsets(2)[0])
    assert rebuild_volume(volume.folder).rebuilt_members == [0]
    os.truncate(volume.members[1], volume.offsets(2)[0])
    with volume.without(3), fails_with(errno.EIO):
        rebuild_volume(volume.folder, 1, tmp_path / "new")
    assert states(volume)[1] == "short"


def test_growth_does_not_hide_a_member_that_was_cut_short(tmp_path, here):
    volume = Volume(tmp_path)
    os.truncate(volume.members[1], volume.offsets(2)[0])
    with here.open(os.O_RDWR) as file:
        file.write(b"x", 300_000)
    assert (states(volume)[1], here.contents()) == ("stale", written(volume.data, b"x", 300_000))
