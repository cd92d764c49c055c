"""Rows are cached, and right, wherever their bytes come from: a protected file, a volume, a URL or a pin."""

import errno
import io

import lanes
import numpy as np
import pytest
from spoiling import BLOCK, flip
from stores import SettledStore
from support import random_bytes, sampled, to_numpy

from gpufs import ChecksumError
from gpufs.device.tables.row_frames import SHORT_ROW_BYTES
from rpc_server.stores.protection import protect
from rpc_server.stores.volume.create import import_volume
from rpc_server.wire.protocol import Verify

HEADER_BYTES = 128
ROW_SIZES = 12, 200, 1000, 9000
any_row = pytest.mark.parametrize("row_bytes", sampled(ROW_SIZES, [200]))
pinned_or_not = pytest.mark.parametrize("pin", [False, True], ids=["unpinned", "pinned"])


def rows_in(size_bytes, row_bytes, seed=0):
    return random_bytes(size_bytes - size_bytes % row_bytes, seed).reshape(-1, row_bytes)


def npy(rows):
    file = io.BytesIO()
    np.save(file, rows)
    return file.getvalue()


def some_ids(rows):
    return np.unique(np.linspace(0, len(rows) - 1, 5).astype(np.int64))


def assert_cached(fs, array, data, cost):
    """Some rows are fetched once, and then hit for the host and for a kernel. Returns the counts of the fetch."""
    ids = some_ids(data)
    start = fs.stats()
    for row in ids:  # Alone, since a read that finds its set locked may pass the cache by.
        cost(fs, array, data, [row])
    first, before = fs.stats() - start, fs.stats()
    cost(fs, array, data, ids)
    assert lanes.run(fs, [lanes.read_row(array, row, data.shape[1]) for row in ids]) == list(map(bytes, data[ids]))
    later = fs.stats() - before
    assert first.bytes_fetched > 0
    assert (later.hits, later.requests, later.bytes_fetched, later.blocks_verified) == (2 * len(ids), 0, 0, 0)
    return first


@any_row
@pinned_or_not
def test_verified_rows_are_checked_once_and_then_hit(verifying, tmp_path, cost, row_bytes, pin):
    np.save(tmp_path / "t.npy", data := rows_in(50_000, row_bytes))
    protect(str(tmp_path / "t.npy"))
    fs = verifying()
    with fs.array("t.npy", pin=pin) as array:
        assert assert_cached(fs, array, data, cost).blocks_verified >= 5


@pytest.mark.parametrize("row_bytes", sampled(ROW_SIZES, [200, 9000]))
@pytest.mark.parametrize("pin", sampled([False, True], [False]))
def test_the_rows_of_a_bad_block_give_eio_and_are_never_cached(verifying, tmp_path, cost, row_bytes, pin):
    path, bad = tmp_path / "t.npy", 5 * BLOCK
    np.save(path, data := rows_in(50_000, row_bytes))
    protect(str(path))
    flip(path, bad + 2000)
    first, last = ((offset - HEADER_BYTES) // row_bytes for offset in (bad, bad + BLOCK - 1))
    fs = verifying()
    with fs.array("t.npy", pin=pin) as array:
        array.prefetch([first, last])
        fs.synchronize()
        for ids in ([first], [0, last, last, first]):
            with pytest.raises(ChecksumError) as caught:
                array[ids]
            assert (caught.value.errno, caught.value.offset) == (errno.EIO, bad)
        calls = [lanes.read_row(array, row, row_bytes) for row in (first, 0, last, first)]
        assert lanes.run(fs, calls, check=False) == [-errno.EIO, data[0].tobytes(), -errno.EIO, -errno.EIO]
        with pytest.raises(ChecksumError):
            fs.synchronize()
        assert cost(fs, array, data, [0]).hits == 1
        flip(path, bad + 2000)
        if pin:
            fs.invalidate()
        assert cost(fs, array, data, [first]).hits == 0
        cost(fs, array, data, [last])


@any_row
@pytest.mark.parametrize("verify", [Verify.NOTHING, Verify.PROTECTED], ids=["unchecked", "checked"])
def test_the_rows_of_a_degraded_volume_are_cached_and_follow_writes(mount, tmp_path, cost, row_bytes, verify):
    data, members = rows_in(50_000, row_bytes), [tmp_path / f"v.{index}" for index in range(4)]
    data.tofile(tmp_path / "source")
    import_volume(
        tmp_path / "source", tmp_path / "v", members, level=5, chunk_bytes=2 * BLOCK, journal_bytes=64 * BLOCK
    )
    members[1].unlink()
    fs = mount(verify=verify)
    with fs.array("v", mode="r+", dtype=np.uint8, shape=data.shape) as array:
        assert assert_cached(fs, array, data, cost).blocks_rebuilt > 0
        changed = some_ids(data)[1::2]
        array[changed] = data[changed] = ~data[changed]
        cost(fs, array, data, some_ids(data))
        array.fsync()
        fs.invalidate()
        assert_cached(fs, array, data, cost)


@any_row
@pinned_or_not
def test_the_rows_of_a_url_are_cached(mount_url, site, cost, row_bytes, pin):
    site.put("t.npy", npy(data := rows_in(50_000, row_bytes)))
    fs = mount_url(site.url)
    with fs.array("t.npy", pin=pin) as array:
        assert_cached(fs, array, data, cost)


def test_a_changed_url_gives_cached_rows_or_estale_until_it_is_opened_again(mount_url, site, cost):
    old, new = (rows_in(600_000, 200, seed) for seed in range(2))
    site.put("t.npy", npy(old))
    fs = mount_url(site.url)
    with fs.array("t.npy") as array:
        cost(fs, array, old, [5, 900])
        site.put("t.npy", npy(new))
        assert cost(fs, array, old, [5, 900]).hits == 2
        with pytest.raises(OSError) as caught:
            array[[5, 2500]]
        assert caught.value.errno == errno.ESTALE
    with fs.array("t.npy") as array:
        assert_cached(fs, array, new, cost)
        cost(fs, array, new, [5, 900, 2500])


@any_row
def test_a_pinned_arrays_rows_follow_this_mounts_writes(mount, tmp_path, cost, row_bytes):
    np.save(tmp_path / "t.npy", data := rows_in(50_000, row_bytes))
    fs, changed = mount(store=SettledStore), some_ids(data)[::2]
    with fs.array("t.npy", pin=True) as pinned:
        assert assert_cached(fs, pinned, data, cost).requests == 0
        with fs.array("t.npy", mode="r+") as writable:
            writable[changed] = data[changed] = ~data[changed]
            cost(fs, pinned, data, some_ids(data))
            writable.fsync()
            cost(fs, pinned, data, some_ids(data))
            fs.invalidate("t.npy")
            if row_bytes < SHORT_ROW_BYTES:  # These share cells, which could hide a row that the writer has dirty.
                assert all(cost(fs, pinned, data, some_ids(data)).requests > 0 for _ in range(2))
            else:
                assert assert_cached(fs, pinned, data, cost).requests > 0
        cost(fs, pinned, data, some_ids(data))
        fs.invalidate("t.npy")
        assert assert_cached(fs, pinned, data, cost).requests == 0


def test_no_row_of_the_old_pin_outlasts_an_invalidation(mount, tmp_path, cost, monkeypatch):
    """Another thread reads at the worst moment."""
    old, new = (rows_in(20_000, 200, seed) for seed in range(2))
    old.tofile(tmp_path / "raw")
    fs = mount(store=SettledStore)
    with fs.array("raw", dtype=np.uint8, shape=old.shape, pin=True) as array:
        renew = fs._parts.pins.renew
        monkeypatch.setattr(fs._parts.pins, "renew", lambda inode: (to_numpy(array[:10]), renew(inode)))
        with (tmp_path / "raw").open("r+b") as file:
            file.write(new)
        fs.invalidate("raw")
        cost(fs, array, new, np.arange(20))
