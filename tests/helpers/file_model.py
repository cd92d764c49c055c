"""Random operations in the manner of fsx. Each warp has a file of its own, and a bytearray says what it must hold.

The warp uses it by two descriptors of its own, and by the rows of a few arrays that the host has opened on it.
"""

import collections
import os
import random

import numpy as np
from exerciser import ANY, Do, Script, check_host_file, run
from stores import SettledStore
from support import assert_at_rest, random_bytes

from gpufs import O_CREAT, O_NOCACHE, O_NOSYNC, O_RDONLY, O_RDWR, PROT_READ, PROT_WRITE

CACHE_PAGES = 64
FILE_PAGES = 3 * CACHE_PAGES
CACHED, UNCACHED = 0, 1
ARRAYS = 3  # Of a file, at most.
ROW_KINDS = "rows that share a cell", "rows with tags in band", "rows of a cell", "rows of several cells"


def row_sizes(page):
    """Some for each of ROW_KINDS."""
    return (
        (1, 5, 12, 24),
        (32, 100, 160, 496),
        (500, 512, page - 7, page),
        (page + 1, page + 88, 2 * page, 3 * page + 9),
    )


class Model:
    """One file. Each operation adds its steps to `script`, with what they must give."""

    def __init__(self, path, chance, pool, page, scratch, slow_share, reached):
        self.path, self.chance, self.pool, self.page, self.scratch = path, chance, pool, page, scratch
        self.slow_share, self.reached = slow_share, reached
        self.limit = FILE_PAGES * page
        self.data = bytearray()
        self.access = None  # While it is closed.
        self.view = None  # Its offset, its length, and whether it is writable.
        self.arrays = {}  # For each open one: its offset, and its kind.
        self.writes_rows = False
        self.recent = 0
        self.settled = True  # Whether the host is promised to have all of `data`.
        if scratch:
            reached["scratch files"] += 1
        else:
            self.data += self.some_bytes(self.below(self.limit))[1]
            path.write_bytes(self.data)

    def below(self, end):
        return int(self.chance.random() * end)

    def some_bytes(self, length):
        place = self.below(len(self.pool) - length)
        return place, self.pool[place : place + length]

    def some_offset(self):
        draw = self.chance.random()
        if draw < 0.4:
            offset = self.recent + self.below(2 * self.page) - self.page
        elif draw < 0.6:
            offset = len(self.data) + self.below(3 * self.page) - 2 * self.page
        else:
            offset = self.below(self.limit if draw < 0.7 else len(self.data))
        if self.chance.random() < 0.5:
            edge = len(self.data) if 0.4 <= draw < 0.5 else offset & -self.page
            offset = edge + (0, 0, 0, -1, 1, -17, 63)[self.below(7)]
        self.recent = min(max(offset, 0), self.limit)
        return self.recent

    def some_length(self, offset):
        draw = self.chance.random()
        if draw < self.slow_share:
            return self.below(CACHE_PAGES * 3 // 2 * self.page)
        if draw < 0.4:
            return max(0, (offset | self.page - 1) + self.below(2) * self.page + self.below(3) - offset)
        return self.below(70 if draw < 0.8 else 2 * self.page)

    def change(self, offset, content):
        if content:
            if offset > len(self.data):
                self.reached["holes"] += 1
                self.resize(offset)
            self.data[offset : offset + len(content)] = content
            self.settled = False

    def resize(self, size):
        self.data[size:] = bytes(max(0, size - len(self.data)))

    def open(self, which):
        flags = self.access | (O_NOCACHE if which == UNCACHED else 0) | (O_NOSYNC | O_CREAT if self.scratch else 0)
        self.script.add(Do.OPEN, which, detail=flags, result=ANY)

    def read(self, which):
        offset = self.some_offset()
        length = self.some_length(offset)
        self.script.add_input(Do.READ, which, offset, length, self.data[offset : offset + length])

    def write(self, which):
        offset = self.some_offset()
        place, content = self.some_bytes(min(self.some_length(offset), self.limit - offset))
        self.script.add(Do.WRITE, which, offset, len(content), place, len(content))
        self.change(offset, content)

    def open_arrays(self, fs, is_pinned):
        """They stay open across launches, truncations and the host's edits."""
        self.writes_rows = self.access == O_RDWR and not is_pinned and self.chance.random() < 0.6
        for kind, sizes in self.chance.sample(list(zip(ROW_KINDS, row_sizes(self.page), strict=True)), ARRAYS):
            offset, row_bytes = self.chance.choice([0, 128, self.below(2 * self.page)]), self.chance.choice(sizes)
            if (rows := (len(self.data) - offset) // row_bytes) > 0:
                layout = {"dtype": np.uint8, "shape": (rows, row_bytes), "offset": offset}
                array = fs.array(self.path.name, mode="r+" if self.writes_rows else "r", pin=is_pinned, **layout)
                self.arrays[array] = offset, kind
                self.reached["pinned arrays"] += is_pinned

    def close_arrays(self):
        while self.arrays:
            self.arrays.popitem()[0].close()
        self.writes_rows = False

    def some_rows(self, end):
        """Rows near some offset, of any arrays, as `(array, number, offset)`. They may repeat, and end by `end`."""
        near, rows = self.some_offset(), []
        for _ in range(self.chance.choice([2, 4, 8, 32]) if self.chance.random() < 20 * self.slow_share else 3):
            array = self.chance.choice(list(self.arrays))
            first, row_bytes = self.arrays[array][0], array.shape[1]
            number = min(
                (near - first) // row_bytes + self.below(5) - 2, len(array) - 1, (end - first) // row_bytes - 1
            )
            if number >= 0:
                rows.append((array, number, first + number * row_bytes))
        return rows

    def read_rows(self, rows):
        self.reached.update(self.arrays[array][1] for array, _, _ in rows)
        contents = [(array, number, self.data[at : at + array.shape[1]]) for array, number, at in rows]
        self.script.add_rows(Do.READ_ROWS, self.chance, contents)

    def write_rows(self, rows):
        """Leave out those that overlap another, since the lanes are unordered."""
        spans, sources = [], []
        for array, number, offset in rows:
            place, content = self.some_bytes(array.shape[1])
            if all(end <= offset or offset + len(content) <= start for start, end in spans):
                spans.append((offset, offset + len(content)))
                sources.append((array, number, place))
                self.change(offset, content)
        self.script.add_rows(Do.WRITE_ROWS, self.chance, sources)

    def revisit_rows(self, may_flush):
        """Read rows, change some of their bytes, and read them again: while those are dirty, and once they are not."""
        if not (rows := self.some_rows(len(self.data))):
            return
        self.read_rows(rows)
        array, _, start = row = self.chance.choice(rows)
        offset = start + self.chance.choice([0, array.shape[1] - 1, self.below(array.shape[1])])
        if self.writes_rows and self.chance.random() < 0.5:
            self.write_rows([row])
        else:
            place, content = self.some_bytes(min(1 + self.below(40), self.limit - offset))
            which = UNCACHED if may_flush and self.chance.random() < 0.15 else CACHED
            self.script.add(Do.WRITE, which, offset, len(content), place, len(content))
            self.change(offset, content)
        if not may_flush or self.chance.random() < 0.5:
            self.read_rows(rows)
        if may_flush:  # An uncached read writes its page back.
            self.script.add_input(Do.READ, UNCACHED, offset, 1, self.data[offset : offset + 1])
            self.read_rows(rows)

    def use_rows(self, may_flush):
        draw = self.chance.random()
        if draw < 0.4 and self.access == O_RDWR:
            self.revisit_rows(may_flush)
        elif draw < 0.6 and self.writes_rows:
            self.write_rows(self.some_rows(self.limit))
        else:
            self.read_rows(self.some_rows(len(self.data)))

    def flood(self):
        """A write that the cache cannot hold."""
        place, content = self.some_bytes((CACHE_PAGES + 4) * self.page)
        offset = self.below(self.limit - len(content))
        self.script.add(Do.WRITE, CACHED, offset, len(content), place, len(content))
        self.change(offset, content)

    def append(self, which):
        size = self.recent = len(self.data)
        place, content = self.some_bytes(min(self.some_length(size), self.limit - size))
        self.script.add(Do.APPEND, which, 0, len(content), place, size)
        self.change(size, content)

    def some_lanes(self):
        return sum(1 << lane for lane in self.chance.sample(range(32), self.chance.choice([1, 1, 3, 32])))

    def append_by_lanes(self, which):
        size, lanes = len(self.data), self.some_lanes()
        count, self.recent = lanes.bit_count(), size
        place, content = self.some_bytes(min(self.below(40), (self.limit - size) // count))
        offsets = sum(size + index * len(content) for index in range(count))
        self.script.add(Do.APPEND_PARTS, which, 0, len(content), place, offsets, lanes)
        self.change(size, content * count)

    def prefetch(self, which):
        """The next operations are likely to be near it."""
        offset = self.some_offset()
        self.script.add(Do.PREFETCH, which, offset, self.below(5 * self.page), lanes=self.some_lanes())

    def truncate(self, which):
        if self.view and self.view[2]:
            self.unmap()
        size = self.some_offset()
        self.reached["cuts of unflushed files"] += size < len(self.data) and not self.settled
        self.script.add(Do.TRUNCATE, which, size)
        self.resize(size)
        self.settled = False

    def map(self):
        offset = self.some_offset()
        asked = self.some_length(offset) if self.page == 512 else self.below(300)
        length = max(0, min(asked, len(self.data) - offset, self.page - offset % self.page))
        writable = self.access == O_RDWR and self.chance.random() < 0.7
        self.script.add(Do.MAP, CACHED, offset, asked, PROT_READ | PROT_WRITE if writable else PROT_READ, length)
        if length:
            self.view = offset, length, writable
            self.script.add_input(Do.LOAD, CACHED, 0, length, self.data[offset : offset + length])

    def use_view(self, may_flush):
        """A view stays mapped while other operations go on."""
        draw = self.chance.random()
        if not self.view:
            self.map()
        elif draw < 0.3 or not self.view[2]:
            self.unmap()
        elif draw < 0.5 and may_flush:
            self.script.add(Do.SYNC_VIEW)
        else:
            offset, length, _ = self.view
            start = self.below(length)
            place, content = self.some_bytes(1 + self.below(length - start))
            self.script.add(Do.STORE, CACHED, start, len(content), place)
            self.recent = offset + start
            self.change(self.recent, content)

    def unmap(self):
        self.script.add(Do.UNMAP)
        self.view = None

    def operate(self, may_flush):
        which = UNCACHED if may_flush and self.chance.random() < 0.2 else CACHED
        draw = self.chance.random()
        if self.chance.random() < 0.15:
            self.prefetch(which)
        if self.arrays and self.chance.random() < 0.2:
            self.use_rows(may_flush)
        elif draw < 0.25:
            self.use_view(may_flush)
        elif draw < 0.28:
            self.script.add(Do.SIZE, which, result=len(self.data))
        elif draw < 0.58 or self.access == O_RDONLY:
            self.read(which)
        elif draw < 0.58 + self.slow_share:
            self.truncate(which)
        elif draw < 0.58 + 1.25 * self.slow_share:
            self.script.add(Do.CLOSE, which)
            self.open(which)
        elif draw < 0.92:
            self.write(which)
        elif draw < 0.96:
            self.append(which)
        else:
            self.append_by_lanes(which)

    def plan(self, fs, count, may_flush):
        """One launch. A sync or a last close comes only at its end, where the host's file can be looked at."""
        self.script = Script(self.path.name)
        was_closed = self.access is None
        if was_closed:
            self.access = O_RDONLY if not self.scratch and self.chance.random() < 3 * self.slow_share else O_RDWR
            self.open(CACHED)
            self.open(UNCACHED)
        if count and not self.arrays and self.chance.random() < 0.7:
            self.open_arrays(fs, is_pinned=was_closed and not self.scratch and self.chance.random() < 0.25)
        if count and not may_flush and self.access == O_RDWR and self.chance.random() < 10 * self.slow_share:
            self.flood()
        while len(self.script.steps) < count:
            self.operate(may_flush)
        draw = self.chance.random() if may_flush else 1
        if draw < 0.4 or (draw < 1 and self.access == O_RDONLY):
            self.close()
        elif draw < 0.4 + 4 * self.slow_share:
            self.script.add(Do.SYNC, self.below(2))
            self.settled = True
        if self.view:
            self.unmap()
        self.script.share_among_lanes(self.chance, 0.3)
        return self.script

    def close(self):
        for which in self.chance.sample([CACHED, UNCACHED], 2):
            self.script.add(Do.CLOSE, which)
        self.access, self.settled = None, True

    def plan_the_end(self, fs):
        self.plan(fs, 0, may_flush=False)
        if self.scratch:
            self.script.add_input(Do.READ, CACHED, 0, len(self.data) + 1, self.data)
        self.close()
        return self.script

    def check_host(self, where):
        if self.scratch:
            assert not self.path.exists(), where
        elif self.settled:
            check_host_file(self.path, self.data, where)

    def edit_on_host(self, store):
        offset = self.some_offset()
        with self.path.open("r+b") as file:
            if self.chance.random() < 0.3:
                file.truncate(offset)
                self.resize(offset)
            else:
                content = self.some_bytes(min(2 * self.page, self.limit - offset))[1]
                file.seek(offset)
                file.write(content)
                self.change(offset, content)
        if store is SettledStore:  # It trusts any stamp, even one from the same tick of the clock as the last.
            os.utime(self.path, ns=(0, self.below(10**18)))
        self.settled = True
        self.reached["host edits"] += 1


def exercise(fs, folder, seed, store, scratch, *, launches, steps, slow_share):
    """`scratch` has a truth value for each file. Returns how often each operation ran and each rare path was reached.

    `slow_share` scales what takes long: truncations, reopens, syncs and transfers as large as the cache.
    """
    chance, reached = random.Random(seed), collections.Counter()
    pool = random_bytes(2 * FILE_PAGES * fs.page_size, seed)
    shared = chance, pool.tobytes(), fs.page_size
    models = [Model(folder / f"{seed}-{n}", *shared, kind, slow_share, reached) for n, kind in enumerate(scratch)]
    fds = np.zeros((len(models), 2), np.int64)
    for launch in range(launches + 1):
        where, may_flush = f"seed {seed}, launch {launch}", launch % 4 != 1
        scripts = [
            model.plan(fs, steps, may_flush) if launch < launches else model.plan_the_end(fs) for model in models
        ]
        before = fs.stats()
        counts = np.bincount(run(fs, scripts, fds, pool, where)[:, 0], minlength=len(Do))
        change = fs.stats() - before
        reached.update({do.name: int(counts[do]) for do in Do}, hits=change.hits, evictions=change.evictions)
        reached["dirty evictions"] += launch < launches and not may_flush and change.bytes_written > 0
        for script in scripts:
            script.check_output(script.output != np.frombuffer(script.expected, np.uint8), where)
        draw = chance.random()
        if draw < 0.15:
            fs.flush()
        elif draw < 0.3:
            fs.invalidate(None if draw < 0.22 or scratch[0] else models[0].path.name)
        for model in models:
            if launch == launches or (model.access is None and model.writes_rows) or chance.random() < 0.2:
                model.close_arrays()
            model.settled |= draw < 0.15
            model.check_host(where)
            if model.access is None and not model.scratch and launch < launches and chance.random() < 0.6:
                model.edit_on_host(store)
    assert_at_rest(fs)
    return +reached
