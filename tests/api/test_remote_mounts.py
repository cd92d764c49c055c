"""What kernels and the host's calls see of a URL."""

import errno
import io
import os
import re
import signal
import sys
import time

import numpy as np
import pytest
import script as do
from buckets import Bucket
from script import run, run_on, run_warps, take_error
from support import any_way, assert_at_rest, random_bytes, scaled, to_numpy
from websites import cut_short, give_page, status

import gpufs
from gpufs import O_CREAT, O_NOCACHE, O_NOSYNC, O_RDONLY, O_RDWR, O_WRONLY
from rpc_server.wire.protocol import Verify

DATA = random_bytes(300_001)
ROWS = DATA[: 500 * 512].reshape(500, 512)


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def code_of(call, *arguments, **options):
    with pytest.raises(OSError) as caught:
        call(*arguments, **options)
    return caught.value.errno


def test_a_kernel_opens_reads_and_lists(mount_url, place):
    place.put("folder/a #?%", DATA)
    place.put("folder/empty", b"")
    fs = mount_url(place.url, place.options)
    calls = do.size(), do.read(10_000, 5), do.read(100, 300_000)
    assert run_on(fs, "folder/a #?%", O_RDONLY, *calls) == [len(DATA), DATA[5:10_005].tobytes(), DATA[-1:].tobytes()]
    assert run_on(fs, "folder/empty", O_RDONLY, do.size(), do.read(10)) == [0, b""]
    assert run(fs, *(do.listdir("folder", index) for index in range(3))) == [b"a #?%", b"empty", b""]
    assert run(fs, do.open("missing")) == [-errno.ENOENT]


def test_every_change_is_erofs(mount_url, site):
    site.put("f", DATA)
    fs = mount_url(site.url)
    opens = [do.open("f", flags) for flags in (O_WRONLY, O_RDWR, O_RDWR | O_CREAT, O_RDWR | O_CREAT | O_NOSYNC)]
    assert run(fs, *opens, do.unlink("f"), do.rename("f", "g"), do.mkdir("g"), check=False) == [-errno.EROFS] * 7
    take_error(fs)
    assert {code_of(fs.open, "f", mode) for mode in ("r+", "w", "x")} == {errno.EROFS}
    assert not site.log


@any_way
def test_an_array_gives_its_rows(mount_url, site, way):
    site.put("rows.npy", npy(ROWS))
    ids = np.random.default_rng(0).integers(0, len(ROWS), 40)
    with mount_url(site.url).array("rows.npy", **way) as rows:
        assert (to_numpy(rows[ids]) == ROWS[ids]).all()


def test_a_pinned_file_needs_the_remote_no_more(mount_url, site):
    site.put("f", DATA)
    fs = mount_url(site.url, cache_bytes=64 * 4096)
    with fs.open("f", pin=True) as file:
        site.always = status(403)
        rows = run(fs, do.read(100, 0, file.fd), do.read(100, 299_950, file.fd))
    assert rows == [DATA[:100].tobytes(), DATA[299_950:].tobytes()]


def test_a_pin_that_cannot_be_fetched_leaves_nothing_open(mount_url, site):
    site.put("f", DATA)
    fs = mount_url(site.url)
    site.faults, site.always = [None], status(403)
    assert code_of(fs.open, "f", pin=True) == errno.EACCES
    assert not fs._parts.pins._by_fd


@pytest.mark.parametrize("verify", list(Verify))
def test_an_error_names_the_remotes_cause(mount_url, site, verify):
    def message_of(call, *arguments):
        with pytest.raises(OSError) as caught:
            call(*arguments)
        assert not re.search("sidecar|volume|secret", str(caught.value))
        return str(caught.value)

    site.always = status(403)
    fs = mount_url(f"{site.url}/f?X-Amz-Signature=secret", verify=verify)
    assert re.search("HTTP status 403.*signed for one object", message_of(fs.open, "f"))
    site.always = status(418)
    assert "HTTP status 418" in message_of(fs.open, "f")


def test_a_kernels_error_names_the_remotes_cause(mount_url, site):
    site.put("f", DATA)
    fs = mount_url(site.url)
    with fs.open("f") as file:
        site.always = status(429, Retry_After="3600")
        assert run(fs, do.read(100, 0, file.fd), check=False) == [-errno.EIO]
        assert "HTTP status 429, which asks for a pause of 3600 s" in str(take_error(fs))


def test_the_gpus_cache_keeps_two_versions_apart(mount_url, site):
    site.put("f", DATA)
    fs = mount_url(site.url)
    with fs.open("f") as old:
        assert run(fs, do.read(100, 0, old.fd)) == [DATA[:100].tobytes()]
        site.put("f", ~DATA)
        calls = do.read(100), do.read(100, 290_000)
        assert run_on(fs, "f", O_RDONLY, *calls) == [(~DATA)[:100].tobytes(), (~DATA)[290_000:290_100].tobytes()]
        rows = run(fs, do.read(100, 0, old.fd), do.read(100, 290_000, old.fd), check=False)
        assert rows == [DATA[:100].tobytes(), -errno.ESTALE]
        assert take_error(fs).errno == errno.ESTALE
        assert code_of(old.read, np.zeros_like(DATA)) == errno.ESTALE


def test_many_warps_read_a_file_larger_than_both_caches_from_a_remote_that_stumbles(mount_url, site):
    block_bytes = scaled(4096, 64 << 10)
    data, rng = random_bytes(320 * block_bytes), np.random.default_rng(0)
    site.put("f", data)
    fs = mount_url(site.url, block_bytes=block_bytes, cache_bytes=128 * block_bytes)
    offsets = rng.integers(0, len(data), (scaled(16, 1024), scaled(3, 4))).tolist()
    with fs.open("f") as cached, fs.open("f", flags=O_NOCACHE) as uncached:
        site.faults = ([None] * 15 + [cut_short] + [None] * 15 + [status(503)]) * 100
        fds = cached.fd, uncached.fd
        rows = run_warps(fs, [[do.read(1000, offset, fds[offset % 2]) for offset in own] for own in offsets])
    assert rows == [[data[offset : offset + 1000].tobytes() for offset in own] for own in offsets]


def test_a_silent_remote_times_the_mount_out_and_it_recovers_or_closes(mount_url, site):
    site.put("f", DATA)
    fs, out = mount_url(site.url, timeout_s=1), np.zeros(100, np.uint8)
    file = fs.open("f")
    site.always = site.silence
    assert code_of(file.read, out) == errno.ETIMEDOUT
    site.always = None
    fs.recover()
    assert (file.read(out), out.tobytes()) == (100, DATA[:100].tobytes())
    site.always = site.silence
    assert code_of(fs.open, "f") == errno.ETIMEDOUT
    fs.close()
    assert fs.closed


@pytest.mark.parametrize("stalls", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_listing_may_outlast_the_timeout_while_its_pages_come(mount_url, site, stalls):
    def slowly(exchange):
        time.sleep(0.1)
        give_page(exchange, lambda page: (page + 1) % 25)

    site.always = slowly
    fs = mount_url("s3://data", site.as_s3, timeout_s=2)
    if stalls:
        site.faults, site.always = [slowly] * 3, site.silence
        assert code_of(run, fs, do.listdir(".", 0)) == errno.ETIMEDOUT
        fs.close()
    else:
        assert run(fs, do.listdir(".", 24), do.listdir(".", 25)) == [b"9", b""]


def test_a_bucket_is_mounted_and_its_open_files_outlast_a_killed_server():
    bucket, out = Bucket(), np.zeros_like(DATA)
    bucket.put("rows.npy", npy(ROWS))
    for name in ("same", "changed"):
        bucket.put(name, DATA)
    options = {"cache_size": "1MiB", "host_cache_size": "4MiB", "block_size": "64KiB", "workers": 2}
    with gpufs.mount(bucket.url, storage_options=bucket.options, **options) as fs:
        assert (fs.root, fs.readonly) == (bucket.url, True)
        rows, same, changed = fs.array("rows.npy"), fs.open("same"), fs.open("changed")
        assert (to_numpy(rows[[499, 3]]) == ROWS[[499, 3]]).all()
        os.kill(fs.server_pid, signal.SIGKILL)
        bucket.put("changed", ~DATA)
        assert code_of(same.read, out) == errno.ECONNRESET
        fs.recover()
        assert same.read(out) == len(DATA) and (out == DATA).all()
        assert code_of(changed.read, out) == errno.ESTALE
        with fs.open("changed") as again:
            assert again.read(out) == len(DATA) and (out == ~DATA).all()
        assert_at_rest(fs)


@pytest.mark.parametrize(
    "options, kind, words",
    [
        ({"server": "@gpufs-test-none"}, ValueError, "without server="),
        ({"storage_options": "anon"}, TypeError, "must be a dict"),
        ({"storage_options": {"get_client": lambda: None}}, TypeError, "picklable"),
        ({"block_size": 4096}, ValueError, "block_size"),
        ({"block_size": "large"}, ValueError, "block_size"),
        ({"host_cache_size": "1MiB"}, ValueError, "64 blocks"),
        ({"connections": 0}, ValueError, "connections"),
    ],
)
def test_a_bad_argument_is_named(site, options, kind, words):
    with pytest.raises(kind, match=words):
        gpufs.mount(site.url, **options)


@pytest.mark.parametrize("name", ["storage_options", "block_size", "connections"])
def test_a_folder_takes_no_option_of_a_urls(tmp_path, name):
    with pytest.raises(ValueError, match=f"{name} is for a root that is a URL"):
        gpufs.mount(tmp_path, **{name: 1})


def test_a_cache_of_fsspecs_is_refused(site):
    with pytest.raises(ValueError, match="simplecache"):
        gpufs.mount(f"simplecache::{site.url}")


def test_a_missing_library_is_named(site, monkeypatch):
    monkeypatch.setitem(sys.modules, "aiohttp", None)
    with pytest.raises(ImportError, match=r"aiohttp.*gpufs\[remote\]"):
        gpufs.mount(site.url)
