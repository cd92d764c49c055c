"""Warps that crowd one file and a tiny row cache, under a seeded schedule.

Version `v` of a byte is its first value plus `v`, so whoever reads a byte can tell which write it came from.
"""

import contextlib
import itertools
import random

import numpy as np
import pytest
from exerciser import Do, Script, check_host_file, run
from file_model import row_sizes
from stores import SettledStore
from support import UNTOUCHED, assert_at_rest, make_file

from gpufs import O_NOCACHE
from gpufs.device.layout import WAYS
from gpufs.device.sources import miss
from gpufs.device.sources.miss import finish
from gpufs.device.tables import cells
from gpufs.device.tables.cells import find
from gpufs.device.values import NONE
from gpufs.device.warp.lanes import warp_id
from gpufs.device.warp.linkage import device
from gpufs.device.warp.primitives import sleep_ns

PAGE = 512
CACHE_PAGES = 64
FILE_BYTES = 3 * CACHE_PAGES * PAGE
HOT_BYTES = 4 * PAGE
VERSIONS = 16
CACHED, UNCACHED = 0, 1
ROLES = "write", "read", "scan", "read", "write", "read"  # Of the warps.


@contextlib.contextmanager
def tiny_mount(mount, seed):
    chance = random.Random(-seed)
    options = {"slots": chance.choice([1, 2, 4]), "stage_bytes": chance.choice([2048, 16384]), "resident_blocks": 6}
    fs = mount(seed=seed, store=SettledStore, page_bytes=PAGE, cache_bytes=CACHE_PAGES * PAGE, max_open=8, **options)
    try:
        yield fs
        assert_at_rest(fs)
    finally:
        fs.close(discard=True)


def open_rows(fs, row_bytes, offset=0, **options):
    return fs.array("f", dtype=np.uint8, shape=(-1, row_bytes), offset=offset, **options)


def open_some_rows(fs, chance, sizes, **options):
    row_bytes, offset = chance.choice(sizes), chance.randrange(PAGE)
    shape = (FILE_BYTES - offset) // row_bytes, row_bytes
    return fs.array("f", dtype=np.uint8, shape=shape, offset=offset, **options), offset


class Crowd:
    """One file, whose writers each own every second stretch of a few hot pages. Anyone reads any bytes."""

    def __init__(self, fs, path, seed):
        self.fs, self.path, self.chance = fs, path, random.Random(seed)
        self.first = make_file(path, FILE_BYTES, seed)
        self.pool = np.concatenate([self.first + np.uint8(version) for version in range(VERSIONS)])
        self.versions = np.zeros(FILE_BYTES, np.uint8)
        self.hot = self.chance.randrange(4 * PAGE, FILE_BYTES - HOT_BYTES - 4 * PAGE)
        edges = sorted(self.chance.sample(range(self.hot, self.hot + HOT_BYTES), 13))
        self.stretches = list(itertools.pairwise(edges))
        reserve = 5 * CACHE_PAGES * PAGE // WAYS if seed % 5 == 4 else 0
        kinds = self.chance.sample(row_sizes(PAGE), 3)
        self.arrays = [open_some_rows(fs, self.chance, sizes, reserve=reserve * (sizes is kinds[0])) for sizes in kinds]
        self.files = fs.open("f", "r+"), fs.open("f", "r+", flags=O_NOCACHE)

    def read_rows(self, script, offsets):
        """Read the row of each array that has each of these bytes."""
        rows = []
        for offset in offsets:
            for array, first in self.arrays:
                number = min(max(offset - first, 0) // array.shape[1], len(array) - 1)
                start = first + number * array.shape[1]
                rows.append((array, number, start))
        script.add_rows(Do.READ_ROWS, self.chance, [(array, n, bytes(array.shape[1])) for array, n, _ in rows])
        for (_, _, start), row in zip(rows, script.rows[-len(rows) :], strict=True):
            script.reads.append((row.place, start, script.least[start : start + row.length].copy()))

    def write(self, script, warp):
        start, end = self.chance.choice(self.stretches[warp // 4 :: 2])
        version = int(self.versions[start]) + 1
        self.versions[start:end] = script.least[start:end] = version
        script.add(Do.WRITE, CACHED, start, end - start, version * FILE_BYTES + start, end - start)
        if self.chance.random() < 0.4:
            self.read_rows(script, [start, end - 1])
        if self.chance.random() < 0.8:
            script.add(Do.SYNC)
            self.read_rows(script, [start, end - 1])

    def read(self, script, warp):
        hot = [self.chance.choice(self.stretches)[0] for _ in range(self.chance.choice([1, 3]))]
        self.read_rows(script, hot + [self.chance.randrange(FILE_BYTES) for _ in range(self.chance.choice([0, 1, 3]))])

    def scan(self, script, warp):
        length = self.chance.choice([8, 32]) * PAGE
        self.read_bytes(script, self.chance.randrange(FILE_BYTES - length), length)

    def read_bytes(self, script, start, length):
        script.reads.append((len(script.expected), start, script.least[start : start + length].copy()))
        script.add_input(Do.READ, CACHED, start, length, bytes(length))

    def new_script(self):
        script = Script("f")
        script.reads, script.least = [], self.versions.copy()
        return script

    def run(self, scripts, where):
        """A byte is no older than the last write ordered before its read, and is one that somebody wrote."""
        run(self.fs, scripts, np.array([[file.fd for file in self.files]] * len(scripts)), self.pool, where)
        for warp, script in enumerate(scripts):
            wrong = script.output != UNTOUCHED
            for at, start, least in script.reads:
                end = start + len(least)
                seen = script.output[at : at + len(least)] - self.first[start:end]
                wrong[at : at + len(least)] = (seen < least) | (seen > self.versions[start:end])
            script.check_output(wrong, f"{where}, warp {warp}")

    def work(self, where):
        scripts = [self.new_script() for _ in ROLES]
        for warp, (script, role) in enumerate(zip(scripts, ROLES, strict=True)):
            for _ in range(5 if role == "read" else 3):
                getattr(self, role)(script, warp)
        self.run(scripts, where)
        last = self.new_script()
        last.add(Do.SYNC)
        self.read_rows(last, [start for start, _ in self.stretches[:10]])
        self.run([last], f"{where}, afterwards")
        check_host_file(self.path, (self.first + self.versions).tobytes(), where)


@device
def doze():
    for _ in range(3 * (warp_id() & 1)):
        sleep_ns(1_000_000)


@device
def find_and_doze(fs, column, epoch):
    way, word = find(fs, column, epoch)
    if way != NONE:
        doze()
    return way, word


@device
def arrive_and_doze(fs, started, file, extent):
    arrival = finish(fs, started, file, extent)
    doze()
    return arrival


# Legal schedules that few seeds draw: much happens between a lookup and its copy, or before fetched bytes are stored.
DOZES = [], [(cells, "find", find_and_doze)], [(miss, "finish", arrive_and_doze)]


def crowd(mount, folder, seed, kind=Crowd):
    with pytest.MonkeyPatch.context() as patch:
        for change in DOZES[seed % len(DOZES)]:
            patch.setattr(*change)
        with tiny_mount(mount, seed) as fs:
            kind(fs, folder / "f", seed).work(f"seed {seed}")
            return fs.stats()
