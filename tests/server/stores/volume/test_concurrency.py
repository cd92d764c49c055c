"""Readers beside a writer get each block as it was at some time during the read, and no error."""

import errno
import itertools
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import scaled
from volumes import BLOCK, Volume, assert_outlasts_any_loss, fails_with, noise, written

from rpc_server.stores.volume import view
from rpc_server.stores.volume.members import Lock, Member
from rpc_server.stores.volume.upkeep import Findings, scrub_volume

pytestmark = pytest.mark.usefixtures("no_disk_waits", "every_call_in_python")


class Interleaver:
    """Runs `action` before the `turn`th call of some methods of members, but not within itself."""

    def __init__(self, patch, names):
        self.calls, self.turn, self.action = 0, -1, None
        for name in names:
            patch.setattr(Member, name, self._wrap(getattr(Member, name)))

    def _wrap(self, real):
        def call(*arguments):
            self.calls += 1
            if self.calls == self.turn:
                self.action()
            return real(*arguments)

        return call

    def run(self, turn, action, work):
        """Says whether the turn came."""
        self.calls, self.turn, self.action = 0, turn, action
        work()
        self.turn = -1
        return self.calls >= turn


def open_without(volume, mount, lost):
    """Only this open lacks the member: it no longer finds the folder's links once the folder has been renamed."""
    with volume.without(lost):
        volume.folder.rename(volume.folder.with_name("elsewhere"))
        file = mount.open(path=b"elsewhere")
        volume.folder.with_name("elsewhere").rename(volume.folder)
    return file


@pytest.mark.parametrize("degraded", [False, True], ids=["healthy", "degraded"])
def test_a_read_at_any_step_of_a_writer_is_right_and_repairs_nothing(tmp_path, attach, monkeypatch, degraded):
    volume, writing, reading = Volume(tmp_path, size=24_000), attach(), attach()
    reader = open_without(volume, reading, volume.locate(2)[0]) if degraded else reading.open()
    steps, versions = Interleaver(monkeypatch, ["write"]), [volume.data]

    def write():
        versions.append(written(versions[-1], new := noise(BLOCK, len(versions)), 0))
        with writing.open(os.O_RDWR) as file:
            file.write(new, 0)

    def read():
        assert reader.read(24_000, 0) in versions[-2:]
        reads.append(len(versions))

    reads = []
    for turn in itertools.count(1):
        assert reader.read(24_000, 0) == versions[-1]
        if not steps.run(turn, read, write):
            break
    assert len(reads) == turn - 1 > 40
    assert reading.counts[1] == 0


@pytest.mark.parametrize("trouble", ["bad block", "missing member", "open"])
def test_a_whole_write_at_any_step_of_a_read_or_its_repair_does_no_harm(tmp_path, attach, monkeypatch, trouble):
    monkeypatch.setattr(view, "PATIENCE_S", 0)
    volume, writing, reading = Volume(tmp_path, 6, 5, size=24_000), attach(), attach()
    reader = open_without(volume, reading, volume.locate(4)[0]) if trouble == "missing member" else reading.open()
    steps, versions = Interleaver(monkeypatch, ["read", "read_into", "write", "try_lock"]), [volume.data]

    def write():
        versions.append(written(versions[-1], new := noise(3 * BLOCK, len(versions)), 0))
        try:
            with writing.open(os.O_RDWR) as file:
                file.write(new, 0)
        except TimeoutError:  # The reader has the lock, and cannot go on until this returns.
            versions.pop()

    def read():
        assert (attach().contents() if trouble == "open" else reader.read(24_000, 0)) in versions[-2:]

    for turn in itertools.count(1):
        assert reader.read(24_000, 0) == versions[-1]
        volume.spoil(*volume.locate(2))
        if not steps.run(turn, write, read):
            break
        assert writing.contents() == versions[-1]
    assert turn > 20
    assert scrub_volume(volume.folder) == Findings()


def test_a_repair_that_never_ends_fails_a_writers_call_and_no_more(tmp_path, here, monkeypatch):
    monkeypatch.setattr(view, "PATIENCE_S", 0)
    volume = Volume(tmp_path)
    with here.open(os.O_RDWR) as file, open(volume.members[2], "r+b") as stuck:
        file.truncate(90_000)
        assert Member(stuck.fileno()).try_lock(Lock.HOME)
        with fails_with(errno.ETIMEDOUT):
            file.truncate(10)
        stuck.close()
        file.write(b"x", 80_000)
    assert_outlasts_any_loss(volume, here, written(volume.data[:10], b"x", 80_000))


@pytest.mark.parametrize("where", ["same store", "another store"])
def test_threads_that_read_a_degraded_volume_beside_writers_see_whole_and_recent_blocks(tmp_path, attach, where):
    """Every word of a block has its number and version."""
    blocks, volume, mount = 256, Volume(tmp_path, 5, 3, size=0, chunk=2, journal=3), attach()
    volume.members[0].unlink()
    writer = mount.open(os.O_RDWR)
    writer.write(np.repeat(np.arange(blocks), BLOCK // 8).tobytes(), 0)
    reader = (mount if where == "same store" else attach()).open()
    begun, done = np.zeros(blocks, np.int64), np.zeros(blocks, np.int64)
    deadline = time.monotonic() + scaled(0.7, 5)

    def write(own):
        chance = random.Random(own)
        while time.monotonic() < deadline:
            block = chance.randrange(own, blocks, 2)
            begun[block] += 1
            with mount.open(os.O_WRONLY) as file:
                file.write(np.full(BLOCK // 8, begun[block] << 32 | block).tobytes(), block * BLOCK)
            done[block] += 1

    def read(seed):
        chance, count = random.Random(seed), 0
        while time.monotonic() < deadline or not count:
            first = chance.randrange(blocks)
            end, least = min(blocks, first + chance.choice([1, 8, 64])), done.copy()
            words = np.frombuffer(reader.read((end - first) * BLOCK, first * BLOCK), np.int64).reshape(end - first, -1)
            assert (words == words[:, :1]).all()
            assert (words[:, 0] & 0xFFFFFFFF == np.arange(first, end)).all()
            assert ((least[first:end] <= words[:, 0] >> 32) & (words[:, 0] >> 32 <= begun[first:end])).all()
            count += 1

    with ThreadPoolExecutor(5) as pool:
        for future in [*(pool.submit(write, own) for own in range(2)), *(pool.submit(read, seed) for seed in range(3))]:
            future.result()
    assert done.any()
    assert reader.mount.counts[0] > 0 == reader.mount.counts[1]


def test_a_compiled_read_that_a_checkpoint_of_its_own_store_overtakes_is_made_again(tmp_path, here, slow_reads):
    """A stripe of 5 MiB takes long enough to read that its last row can change meanwhile."""
    volume = Volume(tmp_path, 5, 11, size=5 << 20, chunk=128, journal=129)
    volume.members[volume.locate(0)[0]].unlink()
    data, buffer, offset = volume.data, np.zeros(5 << 20, np.uint8), (5 << 20) - 1
    with here.open() as reader, ThreadPoolExecutor(1) as pool:
        for attempt in range(500):
            with here.open(os.O_RDWR) as writer:
                writer.truncate(len(data))  # So that its first checkpoint is behind it.
                buffer[:8] = 0
                reading = pool.submit(here.pread, reader.fd, buffer.ctypes.data, len(data), 0, 0)
                while not buffer[:8].any() and not reading.done():
                    time.sleep(0)
                writer.write(bytes([attempt % 256]), offset)
            assert reading.result() == len(data)
            assert buffer[:offset].tobytes() == data[:offset]
            if slow_reads:
                break
    assert slow_reads
