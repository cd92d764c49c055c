"""`File.write` to a volume has the GPU encode the whole stripes. The host's encoder is what it must match."""

import errno
import itertools
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import script
from common_kernels import gread_one
from cuda.bindings import driver
from numba import cuda
from support import ON_GPU, random_bytes, sampled, scaled, wait_until
from volumes import BLOCK, Volume, assert_outlasts_any_loss, fails_with, written

from gpufs import PROT_WRITE
from gpufs.device.entry import parity
from gpufs.device.warp.linkage import device
from gpufs.host.memory import HostMemory
from rpc_server.stores.volume import shared_bands
from rpc_server.stores.volume.members import Member
from rpc_server.stores.volume.upkeep import Findings, scrub_volume
from rpc_server.wire.protocol import BAND_PAIRS, Verify

# The level, the members, and the blocks of a chunk and of the journal; then the stripes to write, here and on a GPU.
QUICK_SHAPES = [(5, 3, 1, 4, 7, 300), (6, 5, 2, 6, 5, 100), (6, 32, 1, 300, 2, 700)]
LARGE_SHAPES = [(5, 5, 8, 4096, 18, 1500), (6, 4, 128, 129, 1, 9), (6, 9, 16, 100, 1, 70), (5, 17, 64, 999, 1, 12)]
LARGEST_SHAPE = pytest.param((6, 32, 128, 999, 0, 4), marks=pytest.mark.gpu)
SHAPES = [*sampled([*QUICK_SHAPES, *LARGE_SHAPES], QUICK_SHAPES), LARGEST_SHAPE]


def place(data, skew=0):
    """Return an array where kernels run, which starts so many bytes past an aligned address."""
    padded = np.concatenate([np.zeros(skew, np.uint8), np.frombuffer(data, np.uint8)])
    return (pytest.importorskip("cupy").asarray(padded) if ON_GPU else padded)[skew:]


def launch_only(file, array, offset):
    """Write as for an array on the GPU. The simulator's are on the host, so it would first write the range back."""
    transfer = file._transfer(True, array, offset, None)
    return transfer.run() if ON_GPU else transfer._staged(array)


class Bands:
    """Watches the bands that a server in this process is given. `before` is called with each one's rows."""

    def __init__(self, monkeypatch):
        self.rows, self.before, commit = [], lambda rows: None, shared_bands.commit_band

        def watched(writer, view, rows, *memory):
            self.rows.append(rows)
            self.before(rows)
            return commit(writer, view, rows, *memory)

        monkeypatch.setattr(shared_bands, "commit_band", watched)


@pytest.fixture
def bands(monkeypatch):
    monkeypatch.setattr(Member, "sync", lambda member: None)  # The small journals here are full at every band.
    return Bands(monkeypatch)


@pytest.fixture
def volume(tmp_path):
    """Its bands are single stripes of 8 KiB."""
    return Volume(tmp_path, count=3, size=40_000, chunk=1, journal=2)


def stripes_for(volume, count, seed=1):
    return random_bytes(count * volume.stripe_bytes, seed).tobytes()


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_members_get_the_bytes_that_the_host_would_give_them(mount, tmp_path, attach, bands, shape):
    level, count, chunk, journal, *stripes = shape
    stripe_bytes, stripes = (count - level + 4) * chunk * BLOCK, scaled(*stripes)
    (ours := tmp_path / "ours").mkdir()
    volume = Volume(ours, level, count, 2 * stripe_bytes + 5, chunk, journal)
    host = attach(shutil.copytree(ours, tmp_path / "hosts", symlinks=True))
    fs, offset, new = mount(root=ours), stripe_bytes - 99, random_bytes(stripes * stripe_bytes + 300).tobytes()
    with fs.open("v", "r+") as file, host.open(os.O_RDWR) as twin:
        twin.write(new, offset)
        assert file.write(place(new, skew=13 + count % 4), offset) == fs.stats().bytes_written == len(new)
        assert file.size == twin.stamp().size
    assert sorted(itertools.chain(*bands.rows)) == list(range(chunk, (1 + stripes) * chunk))
    homes = slice(volume.offsets(0)[1], None)
    for member in volume.members:
        assert member.read_bytes()[homes] == (tmp_path / "hosts" / member.name).read_bytes()[homes], member.name
    assert scrub_volume(volume.folder) == Findings()
    with volume.without(*range(1, level - 3)):
        assert attach(ours).contents() == written(volume.data, new, offset)


def test_new_stripes_outlast_any_loss_before_the_close_and_a_degraded_volume_takes_more(mount, tmp_path, here, bands):
    volume, fs = Volume(tmp_path, 6, 5, size=0, chunk=1, journal=scaled(8, 1000)), mount(verify=Verify.ALL)
    first, second = (stripes_for(volume, scaled(5, 600), seed) for seed in (1, 2))
    with fs.open("v", "w") as file:
        assert file.pwrite(place(first)).result() == len(first)
        assert_outlasts_any_loss(volume, here, first)
    with volume.without(0, 3), fs.open("v", "r+") as file:
        file.write(place(second), volume.stripe_bytes)
        assert gread_one(fs, file.fd, 0, 2 * len(first)) == written(first, second, volume.stripe_bytes)
    assert sum(map(len, bands.rows)) * volume.stripe_bytes == len(first + second)


def test_kernels_see_the_new_bytes_and_their_older_writes_do_not_come_back(fs, volume, here, bands):
    new = stripes_for(volume, 6)
    with fs.open("v", "r+") as file:
        calls = script.read(1 << 16, 0, file.fd), script.write(b"old", 9000, file.fd)
        assert script.run(fs, *calls) == [volume.data, 3]
        launch_only(file, place(new), 0)
        assert here.contents() == gread_one(fs, file.fd, 0, 1 << 16) == new
    assert (here.contents(), len(bands.rows)) == (new, 6)


def test_a_page_that_a_kernel_has_mapped_for_writing_gets_its_bytes_in_the_cache(fs, volume, here, bands):
    new = stripes_for(volume, 5)
    with fs.open("v", "r+") as file:
        script.run(fs, script.mmap(3, volume.stripe_bytes, PROT_WRITE, file.fd), script.store(b"old"))
        file.write(place(new))
        assert gread_one(fs, file.fd, 0, 1 << 16) == new
        fs.recover()  # It ends the view.
    assert (here.contents(), len(bands.rows)) == (new, 4)


def write_to_a_slow_server(fs, volume, bands):
    """The server takes no band until the one after it has been sent, so the GPU runs as far ahead as it may."""

    def wait_for_the_next(rows):
        if len(bands.rows) == rows.stop < 5:  # Unless it is the last, or has overtaken another.
            wait_until(lambda: fs.stats().requests > sent + rows.stop)

    new, bands.before = stripes_for(volume, 5), wait_for_the_next
    with fs.open("v", "r+") as file:
        sent = fs.stats().requests
        file.write(place(new))
    return new


def test_a_band_is_encoded_while_the_server_has_the_one_before(fs, volume, here, bands):
    assert write_to_a_slow_server(fs, volume, bands) == here.contents()
    assert scrub_volume(volume.folder) == Findings()


@pytest.mark.skipif(ON_GPU, reason="only the simulator's library can be changed")
def test_a_warp_that_does_not_wait_for_its_buffer_is_caught(fs, volume, bands, monkeypatch):
    monkeypatch.setattr(parity, "_wait_for_written", device(lambda fs, progress, bands: 0))
    write_to_a_slow_server(fs, volume, bands)
    assert scrub_volume(volume.folder).lost


def test_an_error_names_the_file_ends_the_write_and_leaves_the_mount_usable(fs, volume, here, bands):
    def fill_up(rows):
        if rows.start >= 6:
            raise OSError(errno.ENOSPC, "")

    new, bands.before = stripes_for(volume, 12), fill_up
    with fs.open("v", "r+") as file:
        with pytest.raises(OSError, match=r"write: No space.*'v'"):
            file.write(place(new))
        assert gread_one(fs, file.fd, 0, len(new)) == here.contents() == new[: 6 * volume.stripe_bytes]
        assert len(bands.rows) <= 8
        bands.before = lambda rows: None
        file.write(place(new[: volume.stripe_bytes]), file.size)
        assert file.size == 7 * volume.stripe_bytes


def test_a_band_that_a_stalled_server_has_yet_to_read_is_left_alone(mount, volume, here, bands):
    fs, go = mount(timeout_s=1), threading.Event()
    first, second = (stripes_for(volume, 1, seed) for seed in (1, 2))
    bands.before = lambda rows: go.wait(60)
    with fs.open("v", "r+") as file:
        with pytest.raises(TimeoutError, match="recover"):
            file.write(place(first))
        with pytest.raises(TimeoutError, match="recover"):
            launch_only(file, place(second), volume.stripe_bytes)
        go.set()
        wait_until(lambda: not fs._parts.link.server._session._metadata.is_working)
        fs.recover()
        assert here.contents() == written(volume.data, first, 0)
        file.write(place(second))
    assert here.contents() == written(volume.data, second, 0)


def test_ctrl_c_ends_a_write_and_the_next_one_works(mount, volume, here, bands):
    def interrupt(rows):
        if len(bands.rows) == 3:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            wait_until(lambda: fs._parts.recovery.interrupts)

    fs, new, bands.before = mount(), stripes_for(volume, 5), interrupt
    array = place(new)
    with fs.open("v", "r+") as file:
        with pytest.raises(KeyboardInterrupt):
            file.write(array)
        file.write(array)
    assert (here.contents(), scrub_volume(volume.folder)) == (new, Findings())


def test_a_killed_servers_successor_takes_bands_in_the_same_buffers(mount, volume, here):
    fs, first, second = mount(process=True), stripes_for(volume, 3), stripes_for(volume, 3, seed=2)
    with fs.open("v", "r+") as file:
        file.write(place(first))
        os.kill(fs.server_pid, signal.SIGKILL)
        with fails_with(errno.ECONNRESET):
            launch_only(file, place(second), len(first))
        fs.recover()
        before = fs.stats()
        file.write(place(second), len(first))
        assert (fs.stats() - before).requests == 3  # One for each band.
    assert here.contents() == first + second


def test_a_shared_server_counts_the_bytes(mount, serve, volume, here):
    server, new = serve(), stripes_for(volume, 5)
    fs = mount(server=server.address, root=".")
    with fs.open("v", "w") as file:
        file.write(place(new))
    assert len(fs._parts.calls.bands._memories) == 1
    assert (here.contents(), server.stat()["bytes_written"]) == (new, len(new))


def test_more_writes_at_once_than_there_are_buffers(mount, tmp_path, here):
    def write(index):
        with fs.open(f"v{index}", "w") as file:
            file.write(arrays[index], stream=streams[index])

    count, fs = len(BAND_PAIRS) + 2, mount(process=ON_GPU)
    volumes = [Volume(tmp_path, count=3, size=0, chunk=1, journal=scaled(2, 999), name=f"v{n}") for n in range(count)]
    news = [stripes_for(volume, scaled(3, 2000), seed) for seed, volume in enumerate(volumes)]
    arrays, streams = [place(new) for new in news], [cuda.stream() if ON_GPU else None for _ in news]
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(write, range(count)))
    assert [here.contents(b"v%d" % index) for index in range(count)] == news


def test_a_call_keeps_its_buffers_until_its_kernels_are_known_to_have_ended(fs):
    def take(members):
        with completions.record("write", None) as record:
            return fs._parts.calls.bands.take(members, completions, record)

    completions = fs._parts.completions
    first = take(3)
    with pytest.raises(LookupError), completions.record("write", None) as record:
        assert fs._parts.calls.bands.take(3, completions, record) == first
        assert take(3).place >= first.place + 2 * first.each_bytes
        raise LookupError
    assert take(3) != first
    fs.synchronize()
    assert take(3) == first


def test_only_a_volumes_whole_stripes_take_memory_and_the_server_encodes_if_there_is_none(
    fs, volume, here, bands, monkeypatch
):
    def refuse(memory, backend):
        pinned.append(memory)
        raise OSError(errno.ENOMEM, "")

    new, pinned = stripes_for(volume, 5), []
    monkeypatch.setattr(HostMemory, "pin", refuse)
    with fs.open("v", "r+") as file, fs.open("plain", "w") as plain:
        launch_only(plain, place(new), 0)
        file.write(place(new[: volume.stripe_bytes]), 1)
        assert not pinned
        for _ in range(2):
            file.write(place(new))
    assert (here.contents(), bands.rows, len(pinned)) == (new, [], len(BAND_PAIRS))


@pytest.mark.gpu
def test_the_first_pwrite_waits_neither_for_its_stream_nor_for_the_gpu(fs, volume, here, cupy):
    new, side = stripes_for(volume, 40), cupy.cuda.Stream(non_blocking=True)
    final, flag = place(new), cuda.mapped_array(1, np.int64)
    array, flag[0] = cupy.zeros_like(final), 0
    cupy.cuda.Device().synchronize()
    with fs.open("v", "w") as file:
        driver.cuStreamWaitValue64(side.ptr, flag.ctypes.data, 1, 0)
        releaser = threading.Timer(20, flag.fill, [1])  # In case the call waits after all.
        releaser.start()
        try:
            driver.cuMemcpyAsync(array.data.ptr, final.data.ptr, len(new), side.ptr)
            future = file.pwrite(array, stream=side)
            assert not flag[0]
        finally:
            releaser.cancel()
            flag[0] = 1
        assert future.get() == len(new)
    assert here.contents() == new


@pytest.mark.gpu
def test_an_array_that_changes_meanwhile_leaves_a_sound_volume(mount, tmp_path, cupy):
    volume, fs = Volume(tmp_path, 6, 6, size=0, chunk=8, journal=4096), mount(process=True)
    array, side = cupy.zeros(512 * volume.stripe_bytes, np.uint8), cupy.cuda.Stream(non_blocking=True)
    with fs.open("v", "w") as file:
        future, turns = file.pwrite(array), itertools.count()
        while not future.done():
            array.data.memset_async(next(turns) % 256, array.size, side)
            side.synchronize()
        assert future.get() == array.size
    assert scrub_volume(volume.folder) == Findings()
