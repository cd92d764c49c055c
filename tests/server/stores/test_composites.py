"""Composites by hand: the two protocols that have no lock, and the work that many shards cost."""

import errno
import gc
import os
import random
import shutil
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
import safetensors.numpy
import servers
from by_hand import expected, scattered
from support import effort
from truncating import TRUNCATOR

from rpc_server.control import budget
from rpc_server.formats.detect import Container, Wanted
from rpc_server.formats.recipes import MAX_SHARDS, Recipe, path_for
from rpc_server.stores.composite import chunks, decoded, in_place, registry, shards
from rpc_server.stores.composite.table import Table
from rpc_server.stores.local import LocalStore
from rpc_server.wire.protocol import METADATA_SLOTS, UNDECODABLE, Op

BYTES, AS_SAVED = Wanted(dtype=np.dtype("u1")), Wanted()


def define(client, members, wanted, ticket=b"t", is_writable=False):
    """Return the outcome of a survey."""
    client.call("forget", ticket)
    members = [each if isinstance(each, tuple) else (each, None) for each in members]
    packed = Recipe(members, wanted, is_writable, 1 << 62, 20).pack()
    while (outcome := client.call("define", ticket, packed)) is None:
        packed = b""
    return outcome


def open_composite(client, members, wanted=AS_SAVED, is_writable=False):
    assert define(client, members, wanted, is_writable=is_writable)[0] == ""
    return client.open(path_for(b"t", b"x"), os.O_RDWR if is_writable else os.O_RDONLY)


def save_bytes(folder, count):
    """Save raw shards of one byte, which is each one's number, and return their paths."""
    for number in range(count):
        (folder / str(number)).write_bytes(bytes([number]))
    return [b"%d" % number for number in range(count)]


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


@pytest.mark.parametrize("is_trusted", [False, True], ids=["its first use", "its descriptor is gone"])
def test_a_write_waits_for_the_mounts_rename_of_its_shard(connect, tmp_path, monkeypatch, is_trusted):
    client = connect()
    inode = open_composite(client, save_bytes(tmp_path, 2), BYTES, is_writable=True)
    composites, namespace = composites_of(client), client.server._session.namespace
    assert not is_trusted or client.read([(inode, 0, 1)]) == [b"\0"]
    composites._files.close()
    rename, open_file, has_missed, writes = LocalStore.rename, LocalStore.open, threading.Event(), []

    def open_and_tell(store, path, flags):
        try:
            return open_file(store, path, flags)
        finally:
            has_missed.set()

    def rename_and_write(store, old, new):
        rename(store, old, new)
        writes.append(pool.submit(client.write, inode, 0, b"x"))
        assert has_missed.wait(20)

    monkeypatch.setattr(LocalStore, "open", open_and_tell)
    monkeypatch.setattr(LocalStore, "rename", rename_and_write)
    with ThreadPoolExecutor(1) as pool:
        namespace.rename(b"0", b"moved")
    assert (tmp_path / "moved").read_bytes() == b"x", writes[0].result()


def test_a_shard_that_was_away_at_one_sync_is_synced_by_the_next(connect, tmp_path):
    client = connect()
    inode = open_composite(client, save_bytes(tmp_path, 2), BYTES, is_writable=True)
    composites_of(client)._files.close()
    for old, new, result in ("0", "away", -errno.ESTALE), ("away", "0", 0):
        (tmp_path / old).rename(tmp_path / new)
        assert client.ask(0, Op.SYNC, 0, inode, 0) == result


def test_a_close_waits_for_the_times_that_a_sync_is_moving(connect, tmp_path, monkeypatch):
    client = connect()
    client.write(open_composite(client, save_bytes(tmp_path, 1), BYTES, is_writable=True), 0, b"x")
    store, closes = composites_of(client)._in_place, []
    [fd] = [opened.table.fd for opened in store.opens()]
    monkeypatch.setattr(in_place, "_publish", lambda _: closes.append(wait([pool.submit(store.publish, fd)], 0.1)))
    with ThreadPoolExecutor(1) as pool:
        store.sync(fd)
    assert not closes[0].done


def test_shards_give_up_descriptors_to_each_other_when_the_server_has_no_more(connect, tmp_path):
    client = connect(process=True)
    inode = open_composite(client, save_bytes(tmp_path, 140), BYTES, is_writable=True)
    with servers.with_free_descriptors(client.server.pid, 0):
        client.write(inode, 0, b"x")
    assert (tmp_path / "0").read_bytes() == b"x"


def test_a_folder_that_is_made_anew_under_its_old_ino_is_another(connect, tmp_path):
    zarr, client = pytest.importorskip("zarr"), connect()
    zarr.create_array(tmp_path / "x.zarr", data=np.ones(8, "u1"))
    inode, before = open_composite(client, [b"x.zarr"]), (tmp_path / "x.zarr").stat()
    shutil.rmtree(tmp_path / "x.zarr")
    zarr.create_array(tmp_path / "x.zarr", data=np.full(8, -1, "i1"))
    if (tmp_path / "x.zarr").stat().st_ino != before.st_ino:
        pytest.skip("the file system gave it another")
    assert client.read([(inode, 0, 1)]) == [-errno.ESTALE]


def test_a_shared_server_leaves_descriptors_for_others_beside_one_mounts_shards(connect, serve, tmp_path):
    server = serve(fds=512, max_open=1000)
    greedy, other = (connect(server=server.address, inodes=1000) for _ in range(2))
    paths = save_bytes(tmp_path, 140)
    inode = open_composite(greedy, paths, BYTES)
    assert [greedy.open(path) for path in paths][-1] == -errno.EMFILE
    assert min(map(other.open, paths[:32])) >= 0
    assert greedy.read([(inode, 0, 140)]) == [bytes(range(140))]


def test_a_shared_server_keeps_only_so_many_shards_for_one_mount(connect, serve, tmp_path):
    address, absent = serve().address, [b"absent"] * MAX_SHARDS
    greedy, other = connect(server=address), connect(server=address)
    with pytest.raises(OSError, match="close some") as caught:
        for number in range(5):
            define(greedy, absent, BYTES, b"%d" % number)
    assert caught.value.errno == errno.ENOMEM
    assert define(other, absent, BYTES)[2] == errno.ENOENT
    greedy.call("forget", b"0")
    assert define(greedy, absent, BYTES)[2] == errno.ENOENT


def test_a_mounts_share_covers_its_open_arrays_and_its_cache(connect, tmp_path):
    np.save(tmp_path / "x.npy", np.ones(8, ">u2"))
    client = connect()
    share = budget.Share(max_table_bytes=2 * registry._table_bytes(1, 1) + 64, max_cache_bytes=9)  # Not quite two.
    client.server._session._share = share
    inode = open_composite(client, [b"x.npy"])
    assert composites_of(client).decoded._cache.size_bytes == 9
    assert define(client, [b"x.npy"], AS_SAVED)[2] == errno.ENOMEM
    client.release(inode)
    assert define(client, [b"x.npy"], AS_SAVED)[0] == ""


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


@pytest.mark.parametrize(("held", "most_misses"), [(90, 25), (50, 72)])
def test_passes_over_more_than_the_cache_holds_hit_much_of_what_it_does(monkeypatch, held, most_misses):
    monkeypatch.setattr(chunks, "_LEAST_STAY_S", 0)
    cache, table, misses = chunks.ChunkCache(), Table([4096] * 100, 1, chunks.Chunk.BYTES), 0
    cache.size_bytes = held * (4096 + chunks._OVERHEAD_BYTES)
    for part in list(range(100)) * 11:
        if not cache.has(table, part):
            cache.add(table, part, np.zeros(4096, np.uint8))
            misses += 1
        assert cache.used_bytes <= cache.size_bytes
    assert misses < 100 + 10 * most_misses
    assert np.count_nonzero(table.parts[:, chunks.Chunk.DATA // 8]) == held


@pytest.mark.long
def test_a_description_that_no_message_could_hold_is_refused(connect, tmp_path):
    name = "x" * 200
    os.makedirs(folder := tmp_path / name)
    safetensors.numpy.save_file({"t": np.zeros(1)}, folder / "a")
    index = '{"weight_map": {"t": "%s/a"}}' % name  # noqa: UP031
    (tmp_path / "x.safetensors.index.json").write_text(index)
    kind, text, *_ = define(connect(process=True), [(b"x.safetensors.index.json", "t")] * 42_000, AS_SAVED)
    assert (kind, b"over 8 MiB" in text) == ("ValueError", True)
