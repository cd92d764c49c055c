"""Composites by hand: the two protocols that have no lock, and the work that many shards cost."""

import errno
import gc
import os
import random
import subprocess
import sys
import threading
import time
import weakref

import numpy as np
import pytest
import safetensors.numpy
from by_hand import expected, scattered
from support import effort
from truncating import TRUNCATOR

from rpc_server.formats.detect import Container, Wanted
from rpc_server.formats.recipes import Recipe, path_for
from rpc_server.stores.composite import chunks, decoded, shards
from rpc_server.stores.composite.table import Table
from rpc_server.wire.protocol import METADATA_SLOTS, UNDECODABLE

BYTES, AS_SAVED = Wanted(dtype=np.dtype("u1")), Wanted()


def define(client, members, wanted, timeout_s=20):
    """Return the outcome of a survey, whose ticket is b"t"."""
    client.call("forget", b"t")
    recipe = Recipe(
        [each if isinstance(each, tuple) else (each, None) for each in members], wanted, False, 1 << 30, timeout_s
    )
    packed = recipe.pack()
    while (outcome := client.call("define", b"t", packed)) is None:
        packed = b""
    return outcome


def open_composite(client, members, wanted=AS_SAVED, **options):
    assert define(client, members, wanted, **options)[0] == ""
    return client.open(path_for(b"t", b"x"))


def composites_of(client):
    return client.server._session.composites()


def save_swapped(path, size_bytes):
    """Save an array that must be decoded, and return its bytes as they are served. None is 0."""
    data = np.random.default_rng(0).integers(1, 256, size_bytes, np.uint8)
    np.save(path, data.view("<u2").astype(">u2"))
    return data.tobytes()


@pytest.fixture
def parses(monkeypatch):
    """The path of each header that a server in this process has parsed."""
    paths = []
    monkeypatch.setattr(shards, "Container", lambda file: paths.append(file.path) or Container(file))
    return paths


def test_no_chunk_is_freed_under_a_copy(connect, tmp_path):
    data, client = save_swapped(tmp_path / "x.npy", 128 << 10), connect()
    request = [(open_composite(client, [b"x.npy"]), 0, len(data))]
    store, slots = composites_of(client).decoded, range(client.geometry.slots)
    [table], whole = [opened.table for opened in store.opens()], np.frombuffer(data, np.uint8)
    assert table.range_of(0) == (0, len(data))
    words, overlaps, deadline = table.parts[0].data, 0, time.monotonic() + effort(1, 5)
    while overlaps < effort(200, 20_000) and time.monotonic() < deadline:
        with store._changed:
            store._cache.drop(table, range(1))
            store._cache.add(table, 0, chunk := whole.copy())
            for index in slots:
                client.send(request, index)
            while not words[chunks.Chunk.USERS // 8] and not client.is_done(METADATA_SLOTS + slots[-1]):
                pass
            overlaps += words[chunks.Chunk.USERS // 8]
            store._cache._evict(table, 0)
            chunk[-1] = 0  # As the next owner of its memory might.
            store._cache.add(table, 0, whole)
        assert all(client.receive(request, index) == [data] for index in slots), "a row has a wrong byte"


def test_rows_are_right_or_stale_while_another_process_truncates_and_regrows_a_shard(connect, tmp_path):
    data, rng = np.random.default_rng(0).integers(1, 256, 64 << 10, np.uint8).tobytes(), random.Random(0)
    (tmp_path / "a").write_bytes(data[: 32 << 10])
    (tmp_path / "b").write_bytes(data[32 << 10 :])
    client = connect(process=True)
    inode, stale, deadline = open_composite(client, [b"a", b"b"], BYTES), 0, time.monotonic() + 120
    command = [sys.executable, "-I", "-S", "-c", TRUNCATOR.replace("0.03", "0.003"), tmp_path / "a", "False"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as truncator:
        try:
            while not stale or min(map(client.total, ["mapped_faults", "mapped_requests"])) < effort(100, 5000):
                assert time.monotonic() < deadline, client.call("totals")
                for _ in range(20):
                    extents = scattered(rng, inode, len(data))[:4]
                    for extent, row, whole in zip(extents, client.read(extents), expected(data, extents), strict=True):
                        assert row == whole or (row == -errno.ESTALE and extent[1] < 32 << 10), "a row is wrong"
                        stale += row != whole
        finally:
            truncator.kill()


@pytest.mark.parametrize("kind", ["safetensors", "compressed"])
def test_the_shards_in_one_file_share_each_look_at_its_header(connect, tmp_path, parses, kind):
    parts = {f"t{number}": np.full(4096, number, np.uint8) for number in range(20)}
    for name in "ab":
        with open(tmp_path / name, "wb") as file:
            file.write(safetensors.numpy.save(parts)) if kind == "safetensors" else np.savez_compressed(file, **parts)
    client = connect()
    inode = open_composite(client, [(path, name) for name in parts for path in (b"a", b"b")])
    for count in 2, 4:
        for shard in range(40):
            assert client.read([(inode, shard * 4096, 1)]) == [bytes([shard // 2])]
        assert len(parses) == count
        client.call("doubt")


def test_a_stale_shard_is_not_parsed_for_each_row_and_may_come_back(connect, tmp_path, parses, monkeypatch):
    monkeypatch.setattr(shards, "_STALE_S", 60)
    np.save(tmp_path / "a.npy", np.ones(64, np.uint8))
    client = connect()
    inode = open_composite(client, [b"a.npy"])
    for dtype, row, count in (np.int8, -errno.ESTALE, 2), (np.uint8, b"\1", 3):
        np.save(tmp_path / "a.npy", np.ones(64, dtype))
        client.call("doubt")
        assert client.read([(inode, 2 * index, 1) for index in range(32)]) == [row] * 32
        assert len(parses) == count


def test_a_closed_composite_needs_no_collection(connect, tmp_path):
    np.save(tmp_path / "a.npy", np.ones(64, np.uint8))
    client = connect()
    inode = open_composite(client, [b"a.npy"])
    [table] = [weakref.ref(opened.table) for opened in composites_of(client)._opens()]
    gc.disable()
    try:
        client.release(inode)
        assert table() is None
    finally:
        gc.enable()


def test_a_codec_that_panics_fails_its_read(connect, tmp_path, monkeypatch):
    def panic(*arguments):
        raise BaseException("a panic")

    monkeypatch.setattr(decoded._Reader, "read", panic)
    save_swapped(tmp_path / "x.npy", 64)
    client = connect()
    assert client.read([(open_composite(client, [b"x.npy"]), 0, 2)]) == [-UNDECODABLE]


def test_a_long_queue_does_not_start_a_thread_for_each_chunk(monkeypatch):
    timers, store = [], decoded.DecodedStore(1)
    monkeypatch.setattr(threading.Timer, "start", lambda timer: timers.append(timer))
    store._timeout_s, store._granted_s, store._busy_since_s = 1000, *[time.monotonic() - 500] * 2
    for _ in range(10):
        store._note_progress()
    assert len(timers) == 1


def test_passes_over_a_little_more_than_the_cache_holds_mostly_hit(monkeypatch):
    monkeypatch.setattr(chunks, "_LEAST_STAY_S", 0)
    cache, table, misses = chunks.ChunkCache(), Table([1] * 100, 1, chunks.Chunk.BYTES), 0
    cache.size_bytes = 90 * (1 + chunks._OVERHEAD_BYTES)
    for part in list(range(100)) * 11:
        if not cache.has(table, part):
            cache.add(table, part, np.zeros(1, np.uint8))
            misses += 1
        assert cache.used_bytes <= cache.size_bytes
    assert misses < 100 + 300
    assert np.count_nonzero(table.parts[:, chunks.Chunk.DATA // 8]) == 90


@pytest.mark.long
def test_a_description_that_no_message_could_hold_is_refused(connect, tmp_path):
    name = "x" * 200
    os.makedirs(folder := tmp_path / name)
    safetensors.numpy.save_file({"t": np.zeros(1)}, folder / "a")
    index = '{"weight_map": {"t": "%s/a"}}' % name  # noqa: UP031
    (tmp_path / "x.safetensors.index.json").write_text(index)
    kind, text, *_ = define(connect(process=True), [(b"x.safetensors.index.json", "t")] * 42_000, AS_SAVED)
    assert (kind, b"over 8 MiB" in text) == ("ValueError", True)
