"""With `verify`, no byte of a bad block reaches a kernel or an array, by any path."""

import contextlib
import errno
import pickle
import threading

import lanes
import numpy as np
import pytest
import script
from common_kernels import gread_many, gread_one
from spoiling import BLOCK, flip, make_protected, overwrite, sidecar, spoiling_store, spoilt
from support import UNTOUCHED, any_way, make_file, scaled, to_numpy

import gpufs
from gpufs import O_NOCACHE, ChecksumError
from rpc_server.stores.protection import bad_blocks, protect
from rpc_server.wire.protocol import Area, Verify

WAYS = {"cached": {}, "uncached": {"flags": O_NOCACHE}, "pinned": {"pin": True}}
each_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


def assert_names(error, offset, path="f"):
    assert (type(error), error.errno, error.filename, error.offset) == (ChecksumError, errno.EIO, path, offset)
    assert f"offset {offset} " in str(error)


@each_way
@pytest.mark.parametrize("page_bytes", [512, 4096, 16384])
def test_any_range_of_a_sound_file_reads_as_without_checks(verifying, protected_bytes, way, page_bytes):
    fs = verifying(page_bytes=page_bytes)
    size = len(protected_bytes)
    reads = [(0, 1), (4095, 2), (5000, 9000, 3), (size - 5, 100), (size, 9), (0, 2 * size)]
    expected = [protected_bytes[offset : offset + length] for offset, length, *_ in reads]
    with fs.open("f", **way) as file:
        assert gread_many(fs, file.fd, reads) == expected
        fs.invalidate()
        calls = [lanes.gather(file.fd, offset, length) for offset, length, *_ in reads]
        small = [lanes.gather(file.fd, 4000, 200, space, 5) for space in (lanes.SHARED, lanes.LOCAL)]
        assert lanes.run(fs, calls + small) == expected + [protected_bytes[4000:4200]] * 2
    assert fs.stats().blocks_verified >= 12
    assert fs.stats().bad_blocks == 0


def test_a_mount_checks_a_protected_file_unasked(tmp_path, protected_bytes):
    flip(tmp_path / "f", BLOCK + 900)
    with gpufs.mount(tmp_path, cache_size="1MiB", workers=1) as fs, fs.array("f", dtype=np.uint8) as array:
        assert int(array[7]) == protected_bytes[7]
        with pytest.raises(ChecksumError) as caught:
            array[BLOCK + 900]
    assert_names(caught.value, BLOCK)


@each_way
def test_reads_that_outgrow_a_slot_take_turns(verifying, protected_bytes, way):
    fs = verifying(stage_bytes=2 * BLOCK, slots=2)
    with fs.open("f", **way) as file:
        assert lanes.run(fs, [lanes.gather(file.fd, at, 13000) for at in (1, 9000, 1)]) == [
            protected_bytes[at : at + 13000] for at in (1, 9000, 1)
        ]


@each_way
@pytest.mark.parametrize("block", [2, 5])
def test_a_bad_block_is_eio_with_its_path_and_offset_and_spares_the_others(
    verifying, tmp_path, protected_bytes, way, block
):
    flip(tmp_path / "f", block * BLOCK + 900)
    fs = verifying()
    with fs.open("f", **way) as file:
        for _ in range(2):  # It was not cached.
            with pytest.raises(OSError, match="gread") as caught:
                gread_one(fs, file.fd, block * BLOCK + 7, 1)
            assert_names(caught.value, block * BLOCK)
        assert gread_one(fs, file.fd, 0, 2 * BLOCK) == protected_bytes[: 2 * BLOCK]
        assert fs.stats().bad_blocks == 2
        assert_names(pickle.loads(pickle.dumps(caught.value)), block * BLOCK)
        flip(tmp_path / "f", block * BLOCK + 900)
        if way.get("pin"):
            fs.invalidate()
        assert gread_one(fs, file.fd, 0, len(protected_bytes)) == protected_bytes


def test_the_offset_outlasts_other_warps_opens(verifying, tmp_path):
    make_protected(tmp_path / "f", 80 * BLOCK)
    flip(tmp_path / "f", 5 * BLOCK)
    fs, opens = verifying(seed=0, page_bytes=4 * BLOCK), [script.open("f"), script.close()]
    script.run_warps(fs, [[opens[0], script.read(72 * BLOCK, 4 * BLOCK), opens[1]], opens * 40], check=False)
    assert_names(script.take_error(fs), 5 * BLOCK)


def test_a_view_of_a_bad_block_is_refused(verifying, tmp_path, protected_bytes):
    flip(tmp_path / "f", BLOCK)
    fs = verifying()
    calls = script.mmap(BLOCK, BLOCK), script.mmap(BLOCK), script.load(), script.munmap()
    assert script.run(fs, script.open("f"), *calls, check=False)[1:] == [-errno.EIO, BLOCK, protected_bytes[:BLOCK], 0]
    assert_names(script.take_error(fs), BLOCK)


def test_a_bad_block_that_is_only_read_ahead_fails_no_call(verifying, tmp_path):
    data = make_protected(tmp_path / "f", 12 * BLOCK)
    flip(tmp_path / "f", 4 * BLOCK)
    fs = verifying()
    with fs.open("f") as file:
        assert b"".join(gread_many(fs, file.fd, [(n * BLOCK, BLOCK) for n in range(4)], warps=1)) == data[: 4 * BLOCK]
        assert fs.stats().bad_blocks == 1
        assert gread_one(fs, file.fd, 4 * BLOCK, 1, check=False) == -errno.EIO
    assert_names(script.take_error(fs), 4 * BLOCK)


@pytest.mark.parametrize("pin", [False, True])
@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_whole_arrays_are_checked_too(verifying, tmp_path, protected_bytes, request, pin, on_gpu):
    flip(tmp_path / "f", 3 * BLOCK)
    array = (request.getfixturevalue("cupy") if on_gpu else np).full(len(protected_bytes), UNTOUCHED, np.uint8)
    with verifying().open("f", pin=pin) as file:
        for read in (file.read, lambda array: file.pread(array).result()):
            with pytest.raises(OSError, match="read") as caught:
                read(array)
            assert_names(caught.value, 3 * BLOCK)
        assert (array[3 * BLOCK : 4 * BLOCK] == UNTOUCHED).all()
        assert file.read(array, 4 * BLOCK + 1) == len(protected_bytes) - 4 * BLOCK - 1
        assert protected_bytes.endswith(to_numpy(array).tobytes()[: len(protected_bytes) - 4 * BLOCK - 1])


@any_way
def test_rows_and_headers_are_checked(verifying, tmp_path, way):
    table = np.arange(6000, dtype=np.float32).reshape(-1, 20)
    np.save(tmp_path / "t.npy", table)
    protect(str(tmp_path / "t.npy"))
    flip(tmp_path / "t.npy", 2 * BLOCK)
    fs = verifying()
    with fs.array("t.npy", **way) as array:
        assert (to_numpy(array[[0, 1, 49, 50, 299]]) == table[[0, 1, 49, 50, 299]]).all()
        with pytest.raises(OSError, match="gather") as caught:
            array[[3, 120]]
        assert_names(caught.value, 2 * BLOCK, "t.npy")
    flip(tmp_path / "t.npy", 20)
    with pytest.raises(ChecksumError) as caught:
        fs.array("t.npy", **way)
    assert_names(caught.value, 0, "t.npy")


def test_a_pinned_part_of_a_file_is_checked_in_whole_blocks(verifying, protected_bytes):
    with verifying().array("f", dtype=np.uint8, shape=(10, 500), offset=BLOCK + 100, pin=True) as array:
        assert to_numpy(array[np.arange(10)]).tobytes() == protected_bytes[BLOCK + 100 :][:5000]


def test_a_pin_is_checked_at_each_read(verifying, tmp_path, protected_bytes):
    fs = verifying()
    with fs.open("f", pin=True) as file:
        assert gread_one(fs, file.fd, BLOCK, 9) == protected_bytes[BLOCK:][:9]
        if memoryview(fs._parts.pins._by_fd[file.fd].memories[0]).readonly:
            flip(tmp_path / "f", BLOCK)
        else:
            fs._parts.pins._by_fd[file.fd].memories[0][BLOCK] ^= 1
        assert gread_one(fs, file.fd, BLOCK, 9, check=False) == -errno.EIO
        assert fs.stats().requests == 1  # The open.
    assert_names(script.take_error(fs), BLOCK)


def test_one_call_may_mix_files_that_are_protected_and_not(mount, tmp_path, protected_bytes):
    plain = make_file(tmp_path / "plain", 9000, seed=1).tobytes()
    fs = mount(verify=Verify.PROTECTED, page_bytes=1024)
    files = [
        (fs.open(name, **way), its) for name, its in (("f", protected_bytes), ("plain", plain)) for way in WAYS.values()
    ]
    calls = [lanes.gather(file.fd, at, 700) for file, _ in files for at in (3800, 8500)]
    assert lanes.run(fs, calls) == [its[at : at + 700] for _, its in files for at in (3800, 8500)]


def test_a_block_and_its_checksum_from_another_file_are_caught(verifying, tmp_path, protected_bytes):
    while True:
        other = make_protected(tmp_path / "g", len(protected_bytes), seed=1)
        if (checksums := sidecar(tmp_path / "g").read_bytes())[10:12] != sidecar(tmp_path / "f").read_bytes()[10:12]:
            break
    overwrite(tmp_path / "f", other[:BLOCK])
    overwrite(sidecar(tmp_path / "f"), checksums[64:80], 64)
    with verifying().open("f") as file, pytest.raises(ChecksumError):
        file.read(np.empty(1, np.uint8))


@pytest.mark.parametrize("place", ["file", "staging"])
def test_a_thousand_flipped_bits_and_misplaced_blocks_are_all_caught(verifying, tmp_path, place):
    """The simulator takes each block by one of the ways, and a GPU by all."""
    path, blocks = tmp_path / "f", 1100
    data = make_protected(path, blocks * BLOCK)
    bad = set(np.random.default_rng(1).permutation(blocks)[:1000].tolist())
    versions = spoilt(path, sorted(bad), seed=len(place))
    if place == "file":
        for target, version in zip((path, sidecar(path)), versions, strict=True):
            overwrite(target, version)
    assert {found.offset // BLOCK for found in bad_blocks(str(path))} == (bad if place == "file" else set())
    fs = verifying() if place == "file" else verifying(store=spoiling_store(*versions))
    ways = list(WAYS.values())[: 3 if place == "file" else 2]
    for number, way in enumerate(ways):
        own = range(blocks)[scaled(slice(number, None, len(ways)), slice(None))]
        with fs.open("f", **way) as file:
            results = lanes.run(fs, [lanes.gather(file.fd, block * BLOCK + 8, 16) for block in own], check=False)
            assert results == [-errno.EIO if block in bad else data[block * BLOCK + 8 :][:16] for block in own]
            assert script.take_error(fs).offset // BLOCK in bad
    assert fs.stats().bad_blocks == 1000 * scaled(1, len(ways))


@contextlib.contextmanager
def flickering(memory):
    """A thread keeps flipping bits of some host memory, and flipping them back."""
    stop = threading.Event()

    def flicker():
        while not stop.is_set():
            for _ in range(2):
                np.bitwise_xor(memory, 1, out=memory)

    thread = threading.Thread(target=flicker)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


@pytest.mark.gpu
@each_way
def test_a_crowd_gets_only_sound_bytes_while_the_host_keeps_changing_them(verifying, tmp_path, way):
    """Bytes that were checked in one place and then copied from another would differ."""
    data = make_protected(tmp_path / "f", 256 * BLOCK)
    fs = verifying(process=True, workers=4, cache_bytes=script.SMALLEST_CACHE)
    offsets = np.random.default_rng(0).integers(0, len(data) - 5000, 20_000).tolist()
    with fs.open("f", **way) as file:
        if not way.get("pin"):
            memory = np.frombuffer(fs._parts.link.shared.bytes, np.uint8, offset=Area.STAGING)
        elif memoryview(pinned := fs._parts.pins._by_fd[file.fd].memories[0]).readonly:
            memory = np.memmap(tmp_path / "f", mode="r+")
        else:
            memory = np.frombuffer(pinned, np.uint8)
        with flickering(memory[100 :: 3 * BLOCK]):
            for _ in range(20):  # On a busy machine, a launch may be over before that thread has a CPU.
                results = gread_many(fs, file.fd, [(offset, 5000) for offset in offsets], check=False)
                assert all(got in (-errno.EIO, data[at : at + 5000]) for at, got in zip(offsets, results, strict=True))
                if -errno.EIO in results:
                    break
        del memory
    script.take_error(fs)
    assert 0 < results.count(-errno.EIO) < len(results)
