"""The server kills itself at seeded points of a write workload, and of the recoveries from that.

No call that succeeded is made again, so all that was acknowledged has to come through.
"""

import contextlib
import errno
import functools
import random

import pytest
import script as do
import servers
from script import run_warps, take_error
from support import effort, sampled

from gpufs import O_CREAT, O_NOCACHE
from gpufs.device.layout import Inode
from rpc_server.wire.names import NameTable

PAGE = 512
FILE_BYTES = 50 * PAGE  # Two of these overflow the cache.
LONGEST_LIFE = 70
LOST = -errno.ECONNRESET


class Life:
    """Starts one doomed server after another."""

    def __init__(self, chance):
        self.chance, self.kills, self.started = chance, 0, 0

    def next_store(self):
        self.started += 1
        return functools.partial(servers.doomed, self.chance.randrange(LONGEST_LIFE) + 6 * (self.started == 1))

    def recover(self, fs):
        while True:
            self.kills += 1
            self.restart()
            with contextlib.suppress(ConnectionError):
                return fs.recover()

    def insist(self, fs, action):
        while True:
            try:
                return action()
            except ConnectionResetError:
                self.recover(fs)


class Private(Life):
    def options(self):
        return {"process": lambda *arguments: servers.ForkedServer(self.next_store(), *arguments)}

    def restart(self):
        """The mount does that."""


class Shared(Life):
    def __init__(self, chance, serve):
        super().__init__(chance)
        self.serve = serve

    def options(self):
        self.server = self.serve(store=self.next_store())
        return {"server": self.server.address}

    def restart(self):
        self.server.process.join(20)
        self.server = self.serve(address=self.server.address, store=self.next_store())


class Model:
    """A file, which one warp writes by a cached and an uncached descriptor."""

    def __init__(self, fs, life, name):
        self.name, self.data, self.chance = name, bytearray(), life.chance
        opens = (functools.partial(fs.open, name, "r+", flags=flags) for flags in (O_CREAT, O_NOCACHE))
        self.fds = [life.insist(fs, action).fd for action in opens]

    def some_call(self):
        """With its result."""
        draw, offset = self.chance.random(), self.chance.randrange(FILE_BYTES)
        fd = self.fds[self.chance.random() < 0.15]
        length = min(self.chance.choice([9, 700, 700, 30 * PAGE]), FILE_BYTES - offset)
        if draw < 0.6:
            self.data[:] = self.data.ljust(offset, b"\0")
            self.data[offset : offset + length] = content = self.chance.randbytes(length)
            return do.write(content, offset, fd), length
        if draw < 0.72:
            return do.read(900, offset, fd), bytes(self.data[offset : offset + 900])
        if draw < 0.82:
            self.data[:] = self.data[:offset].ljust(offset, b"\0")
            return do.truncate(offset, fd), 0
        if draw < 0.92:
            old, self.name = self.name, f"{self.name[0]}{self.chance.getrandbits(32)}"
            return do.rename(old, self.name), 0
        return do.fsync(fd), 0


def finish(fs, life, folder, scripts):
    """Each warp goes on from its first call that failed."""
    while any(scripts):
        outcomes = run_warps(fs, [[call for call, _ in script] for script in scripts], check=False)
        for script, results in zip(scripts, outcomes, strict=True):
            done = results.index(LOST) if LOST in results else len(results)
            assert results == [result for _, result in script[:done]] + [LOST] * (len(script) - done), "wrong results"
            del script[:done]
        if any(scripts):
            take_error(fs)
            life.recover(fs)
        for script in scripts:
            if script and script[0][0].path and not (folder / script[0][0].path).exists():
                del script[0]  # The rename was made, and only its reply was lost.


def survive(mount, folder, life, kills):
    """Returns how many of the recoveries had dirty bytes to keep."""
    fs = mount(**life.options(), page_bytes=PAGE, cache_bytes=64 * PAGE, max_open=8, slots=4, stage_bytes=8 * PAGE)
    recover, dirty = fs.recover, []

    def note_and_recover():
        dirty.append(fs._parts.tables.inodes()[Inode.DIRTY].any())
        recover()

    fs.recover = note_and_recover
    try:
        models = [Model(fs, life, name) for name in "ab"]
        while life.kills < kills:
            finish(fs, life, folder, [[model.some_call() for _ in range(5)] for model in models])
            life.insist(fs, fs.flush)
            found = {path.name: path.read_bytes() for path in folder.iterdir()}
            assert found == {model.name: model.data for model in models}, "wrong files"
    finally:
        with contextlib.suppress(OSError):
            fs.close(discard=True)
    return sum(dirty)


@pytest.mark.parametrize("seed", sampled(range(2), [0]))
@pytest.mark.parametrize("kind", ["private", "shared"])
def test_the_files_match_the_model_after_every_kill(mount, serve, tmp_path, kind, seed):
    chance, kills = random.Random(f"{kind} {seed}"), effort(8, 25)
    life = Private(chance) if kind == "private" else Shared(chance, serve)
    assert survive(mount, tmp_path, life, kills) >= kills // 2


def test_a_recovery_that_forgets_a_rename_under_way_is_noticed(mount, tmp_path):
    def start(memory_fd, root_fd, geometry):
        NameTable(memory_fd, geometry).put_rename(b"", b"")
        return servers.ForkedServer(life.next_store(), memory_fd, root_fd, geometry)

    life = Private(random.Random(0))
    life.options = lambda: {"process": start}
    with pytest.raises((AssertionError, OSError), match=r"wrong results|replaced or removed"):
        survive(mount, tmp_path, life, 300)
