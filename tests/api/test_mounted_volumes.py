"""Kernels and the host use a volume as they use a file. `tests/server/stores/volume` has the store's own tests."""

import errno
import os
import signal

import lanes
import numpy as np
import pytest
import script
from common_kernels import gread_one, read_by_name
from spoiling import BLOCK, flip
from support import any_way, effort, make_file, random_bytes, scaled, to_numpy

from gpufs import O_NOCACHE, O_RDONLY, O_RDWR, ChecksumError
from rpc_server.stores.volume.create import import_volume
from rpc_server.stores.volume.upkeep import rebuild_volume, scrub_volume, volume_status
from rpc_server.wire.protocol import Verify

SIZE = 9 * BLOCK + 100
checked_or_not = pytest.mark.parametrize("verify", [Verify.NOTHING, Verify.PROTECTED], ids=["unchecked", "checked"])


def make_volume(source, name="v", level=5):
    members = [source.with_name(f"{name}.{index}") for index in range(4)]
    import_volume(source, source.with_name(name), members, level=level, chunk_bytes=2 * BLOCK, journal_bytes=64 * BLOCK)
    return members


@pytest.fixture
def stored(tmp_path):
    """The bytes of the volume "v"."""
    data = make_file(tmp_path / "source", SIZE).tobytes()
    make_volume(tmp_path / "source")
    return data


def spoil_block(tmp_path, data, block):
    """Returns the member that has it."""
    for member in tmp_path.glob("v.?"):
        if (offset := member.read_bytes().find(data[block * BLOCK :][:BLOCK])) >= 0:
            flip(member, offset + 5)
            return member
    raise AssertionError("no member has the block")


def test_a_write_that_fills_a_request_passes_the_cache_by_and_covers_dirty_bytes(mount, stored):
    writer, reader = (mount(verify=Verify.PROTECTED, stage_bytes=6 * BLOCK) for _ in range(2))
    new = random_bytes(6 * BLOCK, 1).tobytes()
    with writer.open("v", "r+") as file:
        short = script.write(b"short", BLOCK, file.fd), script.write(b"stays", 8 * BLOCK, file.fd)
        *_, seen = script.run(writer, *short, script.write(new, 0, file.fd), script.read(6 * BLOCK, 0, file.fd))
        assert seen == new
        assert script.contents(reader, "v") == new + stored[len(new) :]
    assert script.contents(reader, "v") == new + stored[len(new) : 8 * BLOCK] + b"stays" + stored[8 * BLOCK + 5 :]


@checked_or_not
@pytest.mark.parametrize("degraded", [False, True], ids=["healthy", "degraded"])
def test_any_reads_writes_and_truncations_act_as_on_a_bytearray(mount, tmp_path, stored, verify, degraded):
    if degraded:
        (tmp_path / "v.1").unlink()
    fs, model, random = mount(verify=verify), bytearray(stored), np.random.default_rng(degraded + verify)
    with fs.open("v", "r+") as cached, fs.open("v", "r+", flags=O_NOCACHE) as uncached:
        calls, expected = [], []
        for step in range(scaled(effort(20, 40), 1500)):
            fd, kind = (cached, uncached)[random.integers(2)].fd, random.integers(9)
            offset, length = int(random.integers(len(model) + 9000)) % 200_000, int(random.integers(1, 9000))
            if kind == 0:
                model = model[:offset].ljust(offset, b"\0")
                calls.append(script.truncate(offset, fd))
                expected.append(0)
            elif kind < 5:
                model = model.ljust(offset, b"\0")
                model[offset : offset + length] = random_bytes(length, step).tobytes()
                calls.append(script.write(model[offset : offset + length], offset, fd))
                expected.append(length)
            else:
                calls.append(script.read(length, offset, fd))
                expected.append(model[offset : offset + length])
        assert script.run(fs, *calls, script.fsync(cached.fd)) == [*expected, 0]
    assert script.contents(mount(verify=verify), "v", most=1 << 18) == model
    assert (fs.stats().blocks_verified > 0, fs.stats().blocks_rebuilt > 0) == (bool(verify), degraded)
    assert volume_status(tmp_path / "v")["state"] == ("degraded" if degraded else "healthy")


@checked_or_not
def test_a_bad_block_is_rebuilt_counted_and_repaired_and_one_too_many_is_eio(mount, tmp_path, stored, verify):
    sound = {member: member.read_bytes() for member in tmp_path.glob("v.?")}
    member, fs = spoil_block(tmp_path, stored, 2), mount(verify=verify)
    assert read_by_name(fs, ["v"], 2 * SIZE) == [stored]
    assert (fs.stats().blocks_rebuilt, fs.stats().blocks_repaired, member.read_bytes()) == (1, 1, sound[member])
    for block in (0, 2):
        spoil_block(tmp_path, stored, block)
    with fs.open("v", flags=O_NOCACHE) as file:
        results = lanes.run(fs, [lanes.gather(file.fd, block * BLOCK, 9) for block in range(4)], check=False)
        assert results == [-errno.EIO, stored[BLOCK:][:9], -errno.EIO, stored[3 * BLOCK :][:9]]
        error = script.take_error(fs)
        assert (error.errno, error.filename) == (errno.EIO, "v")
    for index in (0, 1):
        (tmp_path / f"v.{index}").unlink()
    with pytest.raises(OSError, match="gpufs volume status"):
        fs.open("v")


def test_what_goes_wrong_after_the_server_is_caught_on_the_gpu(mount, stored):
    fs = mount(verify=Verify.ALL)
    with fs.open("v", pin=True) as file:
        assert gread_one(fs, file.fd, 0, 2 * SIZE) == stored
        fs._parts.pins._by_fd[file.fd].memories[0][BLOCK] ^= 1
        with pytest.raises(ChecksumError, match="offset 4096 "):
            gread_one(fs, file.fd, BLOCK, 1)


@any_way
def test_an_array_and_a_whole_read_work_with_a_member_missing(mount, tmp_path, way):
    table = np.arange(9000, dtype=np.float32).reshape(-1, 30)
    np.save(tmp_path / "source.npy", table)
    for member in make_volume(tmp_path / "source.npy", "t.npy", level=6)[:2]:
        member.unlink()
    fs = mount(direct_io=True)
    with fs.array("t.npy", **way) as array:
        assert (to_numpy(array[[299, 0, 150]]) == table[[299, 0, 150]]).all()
    with fs.open("t.npy") as file:
        assert lanes.run(fs, [lanes.prefetch(file.fd, 0, 20_000)]) == [0]
        assert file.read(out := np.empty_like(table), file.size - table.nbytes) == table.nbytes
    assert (out == table).all()


def test_one_mount_writes_at_a_time_and_others_see_it_at_their_next_open(mount, stored):
    first, second = mount(), mount()
    assert read_by_name(second, ["v"], 9) == [stored[:9]]
    with first.open("v", "w") as file:
        with pytest.raises(OSError, match="one writer at a time") as caught:
            second.open("v", "r+")
        assert caught.value.errno == errno.EBUSY
        file.write(np.frombuffer(b"new", np.uint8))
    assert script.run_on(second, "v", O_RDWR, script.read(9), script.append(b"er")) == [b"new", 3]
    assert read_by_name(first, ["v"], 9) == [b"newer"]
    first.invalidate("v")


def test_a_killed_server_loses_no_write_even_of_a_renamed_volume(mount, tmp_path, stored):
    fs = mount(process=True)
    with fs.open("v", "r+", flags=O_NOCACHE) as file:
        assert script.run(fs, script.write(b"abc", 5000, file.fd), script.rename("v", "w")) == [3, 0]
        os.kill(fs.server_pid, signal.SIGKILL)
        fs.recover()
        assert script.run(fs, script.write(b"d", 5003, file.fd), script.read(4, 5000, file.fd)) == [1, b"abcd"]
    (tmp_path / "v.2").unlink()
    assert not rebuild_volume(tmp_path / "w").lost
    (tmp_path / "v.0").unlink()
    assert script.contents(fs, "w") == stored[:5000] + b"abcd" + stored[5004:]
    assert not scrub_volume(tmp_path / "w").repaired


def test_a_shared_server_reaches_only_members_inside_its_root(mount, serve, tmp_path, stored):
    (tmp_path / "root").mkdir()
    import_volume(tmp_path / "source", tmp_path / "root/inside", [tmp_path / "root"] * 3, journal_bytes=64 * BLOCK)
    import_volume(tmp_path / "source", tmp_path / "root/outside", [tmp_path] * 3, journal_bytes=64 * BLOCK)
    (tmp_path / "root/folder").mkdir()
    fs = mount(server=serve(tmp_path / "root").address, root=".")
    assert read_by_name(fs, ["inside", "outside", "folder"], 9) == [stored[:9], -errno.EXDEV, -errno.EISDIR]


@pytest.mark.gpu
@checked_or_not
def test_many_warps_write_and_read_their_own_parts_of_every_stripe(mount, tmp_path, stored, verify):
    fs = mount(process=True, workers=4, verify=verify, cache_bytes=script.SMALLEST_CACHE)
    parts = random_bytes((8, 256, 700))
    scripts = []
    for warp in range(parts.shape[1]):
        calls = [script.open("v", O_RDWR | (O_NOCACHE if warp % 3 == 0 else O_RDONLY))]
        for turn, offset in enumerate(range(warp * 700, parts.size, parts[0].size)):
            calls += [script.write(parts[turn, warp], offset), script.read(700, offset)]
        scripts.append([*calls, script.close()])
    for warp, results in enumerate(script.run_warps(fs, scripts)):
        assert results[2:-1:2] == [part.tobytes() for part in parts[:, warp]]
    (tmp_path / "v.3").unlink()
    assert script.contents(mount(verify=verify), "v", most=2 * parts.size) == parts.tobytes()
