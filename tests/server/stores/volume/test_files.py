"""A volume behaves as a file does."""

import errno
import os
import random
import shutil
import subprocess

import pytest
from support import effort, python, scaled
from volumes import BLOCK, File, Volume, assert_outlasts_any_loss, fails_with, noise, written

from rpc_server.stores.beneath import BeneathStore, Root
from rpc_server.stores.volume import is_volume
from rpc_server.stores.volume.create import create_volume
from rpc_server.stores.volume.members import Member
from rpc_server.stores.volume.upkeep import Findings, rebuild_volume, scrub_volume, volume_status


@pytest.mark.parametrize("seed", range(scaled(4, 24)))
def test_any_calls_give_what_a_bytearray_would(tmp_path, attach, no_disk_waits, seed):
    chance = random.Random(seed)
    level, count, chunk = [(5, 3, 1), (6, 6, 2), (5, 5, 8), (6, 4, 4)][seed % 4]
    volume, mount = Volume(tmp_path, level, count, chance.randrange(50_000), chunk, 4 * chunk + 3), attach()
    data, file, other, reach = volume.data, mount.open(os.O_RDWR), attach().open(), 6 * volume.stripe_bytes

    def number():
        unit = chance.choice([1, 1, BLOCK, volume.stripe_bytes])
        return chance.randrange(chance.choice([100, 10_000, reach, reach])) // unit * unit

    for step in range(effort(80, 200)):
        kind, offset, length, stamp = chance.randrange(20), number(), number() + 1, other.stamp()
        if kind < 10:
            data = written(data, new := noise(length, step), offset)
            file.write(new, offset)
        elif kind < 13:
            data = data[:offset].ljust(offset, b"\0")
            file.truncate(offset)
        elif kind == 13:
            file.sync()
        elif kind < 17:
            mount.abandon() if kind == 14 else mount.store.close(file.fd)
            if kind == 16:
                rebuild_volume(volume.folder)
                for member in chance.sample(volume.members, chance.randint(0, volume.parities)):
                    member.unlink()
            file = mount.open(os.O_RDWR)
        assert (other.stamp() != stamp) == (kind < 13)
        assert other.stamp() == file.stamp()
        offset, length = number(), number()
        for reader in (file, other):
            assert reader.stamp().size == len(data)
            assert reader.read(length, offset) == data[offset : offset + length]
    mount.store.close(file.fd)
    rebuild_volume(volume.folder)
    assert scrub_volume(volume.folder) == Findings()
    assert_outlasts_any_loss(volume, mount, data)


def test_a_new_volume_is_zeros_and_grows_over_many_groups(tmp_path, here, slow_reads):
    create_volume(tmp_path / "v", [tmp_path] * 3, 3_000_000, journal_bytes=1 << 20)
    with here.open(os.O_RDWR) as file:
        file.write(b"end", 9_000_000)
    assert here.contents() == bytes(9_000_000) + b"end"
    assert not slow_reads
    assert scrub_volume(tmp_path / "v") == Findings()
    with here.open(os.O_RDWR) as file:
        file.truncate(0)
    assert (tmp_path / "v.0").stat().st_size == 3 * BLOCK + (1 << 20)


def test_absurd_growth_is_refused_and_costs_nothing(tmp_path, here):
    volume = Volume(tmp_path)
    with here.open(os.O_RDWR) as file:
        for size, code in (1 << 55, errno.ENOSPC), ((1 << 63) - 2, errno.EFBIG):
            with fails_with(code):
                file.truncate(size)
            with fails_with(code):
                file.write(b"x", size)
        file.write(b"x", 0)
    assert_outlasts_any_loss(volume, here, b"x" + volume.data[1:])


def test_a_full_disk_fails_the_write_and_costs_no_member(tmp_path, here, monkeypatch):
    volume, allocate, calls = Volume(tmp_path), Member.allocate, []

    def third_is_full(member, start, end):
        calls.append(member)
        if len(calls) == 3:
            raise OSError(errno.ENOSPC, "")
        allocate(member, start, end)

    monkeypatch.setattr(Member, "allocate", third_is_full)
    with here.open(os.O_RDWR) as file:
        with fails_with(errno.ENOSPC):
            file.write(b"x", 500_000)
        assert file.contents() == volume.data
        file.write(b"y", 400_000)
    assert_outlasts_any_loss(volume, here, written(volume.data, b"y", 400_000))


def test_writes_are_synced_in_batches(tmp_path, here, monkeypatch):
    Volume(tmp_path, journal=256)
    with here.open(os.O_RDWR) as file:
        file.write(b"x", 0)
        synced = []
        monkeypatch.setattr(Member, "sync", lambda member: synced.append(member))
        for offset in range(100):
            file.write(b"x", offset * 2000)
        assert not synced
        file.sync()
        assert len(set(synced)) == len(synced) == 4


def test_flags_and_fds(tmp_path, here):
    volume, store = Volume(tmp_path), here.store
    (tmp_path / "folder").mkdir()
    names = b"v", b"v/", b"folder", b"v.0", b"absent"
    assert [is_volume(here.base, name) for name in names] == [True, True, False, False, False]
    assert (store.is_plain, store.fd_ceiling) == (False, 0)
    descriptors = os.listdir("/proc/self/fd")
    with fails_with(errno.EISDIR):
        here.open(path=b"folder")
    with fails_with(errno.EEXIST):
        here.open(os.O_RDWR | os.O_CREAT | os.O_EXCL)
    with here.open() as reading, here.open(os.O_WRONLY | os.O_CREAT) as writing:
        for call in (lambda: reading.write(b"x", 0)), (lambda: reading.truncate(0)):
            with fails_with(errno.EBADF):
                call()
        with fails_with(errno.EINVAL):
            reading.read(1, -1)
        copy = File(here, store.duplicate(writing.fd))
        assert reading.read(5, len(volume.data)) == b""
        for call in (store.sync, store.sync_name, store.publish):
            call(reading.fd)
    with copy:
        copy.write(b"x", 0)
    with fails_with(errno.EBADF):
        copy.stamp()
    assert here.contents() == b"x" + volume.data[1:]
    assert os.listdir("/proc/self/fd") == descriptors


def test_the_stamp_outlasts_repairs_and_rebuilds_and_tells_a_copy_apart(tmp_path, attach):
    (tmp_path / "a").mkdir()
    volume, mount = Volume(tmp_path / "a"), attach()
    stamp = mount.store.stamp_of_path(b"a/v")
    volume.spoil(*volume.locate(0))
    assert mount.contents(b"a/v") == volume.data
    volume.members[0].unlink()
    assert mount.store.stamp_of_path(b"a/v") == stamp
    rebuild_volume(volume.folder)
    assert mount.store.stamp_of_path(b"a/v") == stamp
    shutil.copytree(tmp_path / "a", tmp_path / "b", symlinks=True)
    with mount.open(path=b"a/v") as original, mount.open(os.O_RDWR, b"b/v") as copy:
        copy.write(b"only here", 0)
        assert copy.stamp()[:2] != stamp[:2]
        assert original.contents() == volume.data


def test_a_volume_stays_usable_when_its_folder_is_renamed(tmp_path, attach):
    volume = Volume(tmp_path)
    with attach().open() as reader:
        volume.folder.rename(tmp_path / "w")
        with attach().open(os.O_RDWR, b"w") as writer:
            writer.write(b"x", 0)
        assert reader.contents() == b"x" + volume.data[1:]


def test_a_shared_servers_root_confines_the_members(tmp_path, attach):
    (tmp_path / "root").mkdir()
    volume = Volume(tmp_path / "root")
    mount = attach(tmp_path / "root", make_base=lambda fd: BeneathStore(Root(fd, 1 << 20), fd))
    with mount.open(os.O_RDWR) as file:
        file.write(b"x", 0)
        mount.store.sync_name(file.fd)
    assert mount.contents() == b"x" + volume.data[1:]
    volume.members[1].rename(tmp_path / "outside")
    (volume.folder / "member-1").unlink()
    (volume.folder / "member-1").symlink_to("../../outside")
    with fails_with(errno.EXDEV):
        mount.open()
    assert volume_status(volume.folder)["state"] == "healthy"


_WRITER = """
import os, sys
from volumes import Mount
file = Mount(sys.argv[1]).open(os.O_RDWR)
for number in range(1 << 30):
    file.write(b"%8d" % number, number % 1000 * 100)
    print(number, flush=True)
"""


def test_one_process_writes_at_a_time_and_what_it_wrote_outlasts_a_sigkill(tmp_path, here):
    volume = Volume(tmp_path)
    with here.open() as file:
        identity, token = file.stamp()[:2], here.store.token(file.fd)
    with subprocess.Popen(**python(_WRITER, tmp_path), stdout=subprocess.PIPE) as child:
        try:
            for _ in range(30):
                last = int(child.stdout.readline())
            with fails_with(errno.EBUSY):
                here.open(os.O_WRONLY)
            assert volume_status(volume.folder)["being_written"]
        finally:
            child.kill()
        with File(here, here.store.reopen(b"v", os.O_RDWR, identity, token)) as file:
            last = int([last, *child.stdout.read().split()][-1])
            for number in range(max(0, last - 900), last + 1):
                assert file.read(8, number % 1000 * 100) == b"%8d" % number
    with fails_with(errno.ESTALE):
        here.store.reopen(b"v", os.O_RDWR, identity, token + 1)
    assert scrub_volume(volume.folder) == Findings()


def test_the_lock_is_on_the_members_and_lasts_until_the_last_fd_that_writes(tmp_path, here, attach):
    volume, other = Volume(tmp_path), attach()
    shutil.copytree(volume.folder, tmp_path / "alias", symlinks=True)
    with here.open():
        with here.open(os.O_WRONLY):
            with here.open(os.O_RDWR):
                pass
            for refused in (
                lambda: other.open(os.O_RDWR),
                lambda: here.open(os.O_RDWR, b"alias"),
                lambda: scrub_volume(volume.folder),
                lambda: rebuild_volume(volume.folder),
            ):
                with fails_with(errno.EBUSY):
                    refused()
        with other.open(os.O_RDWR) as file:
            file.write(b"x", 0)
