"""Few requests, many at once, and a bounded cache that never hands out a byte of another block."""

import ctypes
import errno
import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from by_hand import expected, scattered
from support import random_bytes, wait_until
from websites import cut_short, hang_up, ignore_range

from rpc_server.stores.remote.blocks import BlockCache, Object, pread

BLOCK = 4096
LEAST_CACHE = 64 * BLOCK
SLOTS = 8


def read_at_once(client, requests):
    for index, extents in enumerate(requests):
        client.send(extents, index)
    return [client.receive(extents, index) for index, extents in enumerate(requests)]


def test_a_scan_by_rows_makes_few_requests(reach, site):
    data = random_bytes(256 * BLOCK)
    site.put("f", data)
    client = reach(site.url, cache_bytes=1024 * BLOCK)
    inode = client.open(b"f")
    for offset in range(0, len(data), 512):
        assert client.read([(inode, offset, 512)]) == [data[offset : offset + 512].tobytes()]
    assert len(site.reads) < 256 / 4
    assert sum(map(len, site.reads)) == len(data)


def test_neighbouring_misses_share_requests(reach, site):
    data = random_bytes(256 * BLOCK)
    site.put("f", data)
    client = reach(site.url, cache_bytes=1024 * BLOCK, connections=1)
    inode = client.open(b"f")
    rows = [(inode, block * BLOCK + 7, 512) for block in random.Random(0).sample(range(256), 256)]
    requests = [rows[index::SLOTS] for index in range(SLOTS)]
    assert read_at_once(client, requests) == [expected(data, extents) for extents in requests]
    assert len(site.reads) < 256 / 4


def test_far_misses_are_in_flight_together_and_fetch_little_else(reach, site):
    data = random_bytes(1024 * BLOCK)
    site.put("f", data)
    client = reach(site.url, connections=16)
    inode = client.open(b"f")
    site.always = site.silence
    extents = [(inode, (32 * index + 16) * BLOCK, 512) for index in range(32)]
    client.send(extents)
    wait_until(lambda: len(site.reads) >= 16)
    assert len(site.reads) == 16
    site.speak.set()
    assert client.receive(extents) == expected(data, extents)
    assert sum(map(len, site.reads)) < len(data) / 4


def test_files_larger_than_the_cache_read_right_under_many_requests(reach, place):
    files, rng = [random_bytes(60 * BLOCK + 5, seed) for seed in range(2)], random.Random(0)
    client = reach(place.url, place.options, cache_bytes=LEAST_CACHE)
    for index, data in enumerate(files):
        place.put(str(index), data)
    opened = [(client.open(b"%d" % index), data) for index, data in enumerate(files)] * (SLOTS // 2)
    requests = [scattered(rng, inode, len(data)) for inode, data in opened]
    wanted = [expected(data, extents) for (_, data), extents in zip(opened, requests, strict=True)]
    assert read_at_once(client, requests) == wanted


@pytest.mark.parametrize("faults", [[None, None, cut_short, None, None, hang_up], [ignore_range]], ids=["cut", "whole"])
def test_eviction_and_faults_together_give_no_wrong_byte(reach, site, faults):
    data, rng = random_bytes(256 * BLOCK), random.Random(0)
    site.put("f", data)
    client = reach(site.url, cache_bytes=LEAST_CACHE)
    inode = client.open(b"f")
    site.faults = faults * 2000
    requests = [scattered(rng, inode, len(data)) for _ in range(SLOTS)]
    for _ in range(2):
        before = len(site.reads)
        client.hint(inode, 0, 1)
        assert read_at_once(client, requests) == [expected(data, extents) for extents in requests]
        assert len(site.reads) > before  # The second time, because blocks were evicted.


def test_a_change_amid_many_requests_gives_old_bytes_or_estale(reach, site):
    data, rng = random_bytes(256 * BLOCK), random.Random(0)
    site.put("f", data)
    client = reach(site.url, cache_bytes=LEAST_CACHE, connections=4)
    inode = client.open(b"f")
    site.faults = [None, None, lambda exchange: site.put("f", ~data)]
    extents = [(inode, block * BLOCK, 512) for block in rng.sample(range(0, 256, 4), 64)]
    rows = itertools.chain(*read_at_once(client, [extents[:32], extents[32:]]))
    outcomes = {row == old or row for row, old in zip(rows, expected(data, extents), strict=True)}
    assert outcomes == {True, -errno.ESTALE}


def test_a_copy_from_a_frame_that_is_taken_meanwhile_does_not_count():
    """Two blocks take turns in one frame, until many copies have been caught in the middle."""
    size = 1 << 20
    cache, item = BlockCache(size, size), Object(b"f", (0, 0), 2 * size, size)
    head, target, done = cache.head_of(item), np.zeros(size, np.uint8), threading.Event()
    call = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 5)(pread.address)

    def take_turns():
        for block, data in itertools.cycle(enumerate([b"\1" * size, b"\2" * size])):
            frame = cache.take_frame()
            cache.fill([frame], 0, memoryview(data))
            cache.publish(frame, item, block)
            if done.wait(0.0001):
                return

    caught, deadline = 0, time.monotonic() + 60
    with ThreadPoolExecutor(1) as pool:
        turns = pool.submit(take_turns)
        try:
            while caught < 20:
                assert time.monotonic() < deadline
                target[0] = 0
                if call(head.ctypes.data, target.ctypes.data, size, 0) == size:
                    assert target.max() == 1
                else:
                    caught += bool(target[0])
        finally:
            done.set()
        turns.result()
