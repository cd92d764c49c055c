"""The mounts of a sole writer take turns at the random operations of `file_model`, each with a cache of its own."""

import collections
import random

import numpy as np
import pytest
from exerciser import Script, compile_while_whole, run
from file_model import CACHE_PAGES, CACHED, FILE_PAGES, UNCACHED, Model
from stores import SettledStore
from support import random_bytes, sampled, scaled

from gpufs import O_RDONLY
from gpufs.device.tables import cache, cells
from gpufs.device.warp.linkage import device
from rpc_server.control.changes import LoggedTrust
from rpc_server.stores.local import LocalStore


class SharedModel(Model):
    """It keeps to a few pages, so that each mount has cached what the others change."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.arrays_of = collections.defaultdict(dict)
        self.lately = collections.deque([0], 6)

    def some_offset(self):
        if self.chance.random() < 0.6:
            self.recent = self.chance.choice(self.lately)
        self.lately.append(super().some_offset())
        return self.recent

    def plan_turn(self, fs, writes, count):
        self.arrays = self.arrays_of[fs]
        if writes:
            self.plan(fs, count, may_flush=False)
        else:
            self.script, self.access = Script(self.path.name), O_RDONLY
            self.open(CACHED)
            self.open(UNCACHED)
            if not self.arrays:
                self.open_arrays(fs, is_pinned=self.chance.random() < 0.2)
            for _ in range(count):
                self.operate(may_flush=True)
                if self.arrays and (rows := self.some_rows(len(self.data))):
                    self.read_rows(rows)
            if self.view:
                self.unmap()
        self.close()
        return self.script


def take_turns(mounts, folder, seed, store, *, files, turns, steps):
    """The first mount only reads."""
    chance, page = random.Random(seed), mounts[0].page_size
    pool = random_bytes(2 * FILE_PAGES * page, seed)
    shared = chance, pool.tobytes(), page, False, 0.1 / steps, collections.Counter()
    models = [SharedModel(folder / f"{seed}-{number}", *shared) for number in range(files)]
    for turn in range(turns):
        fs, where = chance.choice(mounts[1:]) if turn % 2 else mounts[0], f"seed {seed}, turn {turn}"
        scripts = [model.plan_turn(fs, fs is not mounts[0] and chance.random() < 0.8, steps) for model in models]
        run(fs, scripts, np.zeros((files, 2), np.int64), pool, where)
        for model, script in zip(models, scripts, strict=True):
            script.check_output(script.output != np.frombuffer(script.expected, np.uint8), where)
            if model.writes_rows:
                model.close_arrays()
            model.check_host(where)
            if chance.random() < 0.03:
                model.edit_on_host(store)
    for array in (array for model in models for arrays in model.arrays_of.values() for array in arrays):
        array.close()


def simulate(mount, share_log, folder, seed):
    share_log(12)
    page = 4096 if seed % 3 == 2 else 512
    mounts = [mount(seed=seed, store=SettledStore, page_bytes=page, cache_bytes=4 * CACHE_PAGES * page) for _ in "abc"]
    try:
        take_turns(mounts, folder, seed, SettledStore, files=1, turns=11, steps=9)
    finally:
        for fs in mounts:
            fs.close(discard=True)


@pytest.mark.parametrize("first", sampled(range(0, 30, 3), [0]))
def test_each_mount_sees_what_a_bytearray_would_hold(mount, share_log, tmp_path, monkeypatch, first):
    review, by_block = LoggedTrust.review, []

    def counting(trust, *arguments):
        outcome = review(trust, *arguments)
        by_block.append(len(trust.pieces) > 0)
        return outcome

    monkeypatch.setattr(LoggedTrust, "review", counting)
    for seed in range(first, first + 3):
        simulate(mount, share_log, tmp_path, seed)
    assert sum(by_block) >= 3


BROKEN_RULES = {
    "changed pages are outdated": (cache, "try_outdate", device(lambda fs, inode, page: True)),
    "changed rows are forgotten": (cells, "forget_bytes", device(lambda fs, inode, start, end: None)),
}


@pytest.mark.parametrize("rule", BROKEN_RULES)
def test_that_fails_when_a_rule_is_broken(mount, share_log, tmp_path, monkeypatch, rule):
    compile_while_whole(mount)
    monkeypatch.setattr(*BROKEN_RULES[rule])
    with pytest.raises(AssertionError, match=r"seed \d+, turn \d+, wrong bytes"):
        for seed in range(100):
            simulate(mount, share_log, tmp_path, seed)


def test_so_do_the_mounts_of_a_real_server(serve, mount, tmp_path):
    address, files = serve(sole_writer=True, max_open=1000).address, scaled(2, 16)
    mounts = [mount(server=address, page_bytes=512, cache_bytes=2 * files * CACHE_PAGES * 512) for _ in "abc"]
    take_turns(mounts, tmp_path, 0, LocalStore, files=files, turns=scaled(7, 41), steps=scaled(9, 24))
    assert mounts[0].stats().hits
