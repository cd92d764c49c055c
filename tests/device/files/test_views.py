"""gmmap, gmsync and gmunmap."""

import errno

import numpy as np
import pytest
import script as do
from numba import cuda
from script import PAGE, SMALLEST_CACHE, contents, run, run_on, run_warps, take_error
from support import make_file, random_bytes, scaled

from gpufs import O_GWRONCE, O_NOCACHE, O_RDONLY, O_RDWR, PROT_READ, PROT_WRITE, gmmap, gmunmap
from rpc_server.stores.local import LocalStore


@pytest.fixture
def snapshots():
    return []


@pytest.fixture
def fs(mount, tmp_path, snapshots):
    """A view ends with its kernel, so here a gmkdir is how a kernel asks what the host has of a file meanwhile."""

    class Store(LocalStore):
        def mkdir(self, path):
            snapshots.append((tmp_path / path.decode()).read_bytes())

    return mount(store=Store, cache_bytes=SMALLEST_CACHE)


def snapshot(path):
    return do.mkdir(path)


@pytest.mark.parametrize("flags", [O_RDONLY, O_NOCACHE])
def test_a_view_ends_with_the_request_the_page_or_the_file(fs, tmp_path, flags):
    data = make_file(tmp_path / "f", 2 * PAGE + 100).tobytes()
    cases = [(3, 10, 10), (0, 1 << 50, PAGE), (PAGE - 1, 9, 1), (PAGE, PAGE, PAGE), (2 * PAGE + 1, PAGE, 99)]
    for offset, nbytes, length in cases:
        results = run_on(fs, "f", flags, do.mmap(nbytes, offset), do.load(), do.msync(), do.munmap())
        assert results == [length, data[offset : offset + length], 0, 0]
    assert fs.stats().bytes_written == 0


@pytest.mark.parametrize("prot", [PROT_READ, PROT_WRITE])
def test_an_empty_view_needs_no_release_and_allows_any(fs, tmp_path, prot):
    (tmp_path / "f").write_bytes(b"abc")
    calls = do.mmap(9, 3, prot), do.mmap(9, 1 << 50, prot), do.mmap(0, 1, prot), do.load()
    assert run_on(fs, "f", O_RDWR, *calls, do.msync(), do.munmap(), do.munmap(), do.size()) == [
        0,
        0,
        0,
        b"",
        0,
        0,
        0,
        3,
    ]


@cuda.jit
def negate_numbers(fs, fd, requests, results):
    for row in range(len(requests)):
        view, status = gmmap(fs, fd, requests[row, 0], requests[row, 1], PROT_READ | PROT_WRITE, np.float64)
        for index in range(cuda.laneid, len(view), 32):
            view[index] = -view[index]
        gmunmap(fs, view)
        halves, _ = gmmap(fs, fd, requests[row, 0], requests[row, 1], dtype=np.uint16)
        results[row, 0], results[row, 1], results[row, 2] = status, len(view), len(halves)
        gmunmap(fs, halves)


def test_a_view_holds_whole_elements_of_its_dtype(fs, tmp_path):
    numbers = np.arange(1.0, 516.0)
    (tmp_path / "f").write_bytes(numbers.tobytes() + b"odd")
    requests = np.array([(8, 23), (PAGE - 16, 99), (PAGE, 99), (PAGE + 24, 99), (4, 16), (0, 7)], np.int64)
    results = np.zeros((len(requests), 3), np.int64)
    with fs.open("f", "r+") as file, pytest.raises(OSError, match=r"gmmap: .*aligned"):
        fs.launch(negate_numbers, 1, 32, fs, file.fd, requests, results)
    refused = -errno.EINVAL
    assert results.tolist() == [[16, 2, 11], [16, 2, 8], [24, 3, 13], [0, 0, 1], [refused, 0, 8], [refused, 0, 3]]
    numbers[1:3] *= -1
    numbers[510:] *= -1
    assert (tmp_path / "f").read_bytes() == numbers.tobytes() + b"odd"


def test_a_writable_view_starts_with_the_files_bytes_and_never_grows_it(fs, tmp_path):
    (tmp_path / "f").write_bytes(b"012345")
    calls = do.write(b"w", 2), do.mmap(PAGE, 1, PROT_WRITE), do.load(), do.store(b"vwxyz", 3), do.munmap(), do.size()
    assert run_on(fs, "f", O_RDWR, *calls) == [1, 5, b"1w345", 2, 0, 6]
    assert (tmp_path / "f").read_bytes() == b"01w3vw"


def test_a_view_of_a_hole_is_zeros_whatever_its_frame_held(fs, tmp_path):
    make_file(tmp_path / "junk", SMALLEST_CACHE)
    contents(fs, "junk", most=SMALLEST_CACHE)
    with fs.open("f", "w+") as file:
        calls = do.write(b"z", 2 * PAGE, file.fd), do.mmap(PAGE, PAGE, PROT_WRITE, file.fd), do.load(), do.munmap()
        assert run(fs, *calls) == [1, PAGE, bytes(PAGE), 0]
    assert (tmp_path / "f").read_bytes() == bytes(2 * PAGE) + b"z"


def test_a_writable_view_counts_as_written_whole_and_no_further(fs, tmp_path):
    (tmp_path / "f").write_bytes(b"......")
    with fs.open("f", "r+") as file:
        run(fs, do.mmap(3, 1, PROT_WRITE, file.fd), do.munmap())
        (tmp_path / "f").write_bytes(b"hhhhhh")
    assert (tmp_path / "f").read_bytes() == b"h...hh"


@pytest.mark.parametrize("sync", [do.msync(), do.fsync()], ids=["gmsync", "gfsync"])
def test_a_sync_writes_a_view_back_and_later_stores_still_arrive(fs, tmp_path, snapshots, sync):
    (tmp_path / "f").write_bytes(b"...")
    calls = do.store(b"a"), sync, snapshot("f"), do.store(b"b", 1), sync, snapshot("f"), do.store(b"c", 2)
    run_on(fs, "f", O_RDWR, do.mmap(3, 0, PROT_WRITE), *calls, do.munmap(), snapshot("f"))
    assert snapshots[:2] == [b"a..", b"ab."]
    assert (tmp_path / "f").read_bytes() == b"abc"


@pytest.mark.parametrize("flag", [0, O_NOCACHE])
def test_reads_and_writes_agree_with_a_writable_view(fs, tmp_path, flag):
    (tmp_path / "f").write_bytes(b"...")
    calls = do.mmap(3, 0, PROT_WRITE), do.store(b"v"), do.read(9), do.write(b"w", 1), do.load(), do.munmap()
    assert run_on(fs, "f", O_RDWR | flag, *calls) == [3, 1, b"v..", 1, b"vw.", 0]
    assert (tmp_path / "f").read_bytes() == b"vw."


def test_a_view_outlives_its_descriptor_and_any_pressure_on_the_cache(fs, tmp_path):
    (tmp_path / "f").write_bytes(b"abc")
    pressure = do.open("other", O_GWRONCE), do.write(bytes(3 * SMALLEST_CACHE)), do.close()
    calls = do.open("f", O_RDWR), do.mmap(3, 0, PROT_WRITE), do.close(), *pressure, do.store(b"B", 1), do.load()
    assert run(fs, *calls, do.munmap())[-2:] == [b"aBc", 0]
    assert (tmp_path / "f").read_bytes() == b"aBc"
    calls = do.open("f"), do.mmap(3), do.close(), do.unlink("f"), *pressure, do.load()
    assert run(fs, *calls, do.munmap())[-2:] == [b"aBc", 0]


def test_an_open_that_refreshes_a_mapped_page_keeps_the_views_stores(fs, tmp_path):
    (tmp_path / "f").write_bytes(b"....")
    calls = do.open("f", O_RDWR), do.mmap(2, 0, PROT_WRITE), do.store(b"a"), do.close(), do.store(b"b", 1)
    assert run(fs, *calls, do.open("f"), do.read(9), do.close(), do.munmap())[-3:] == [b"ab..", 0, 0]
    assert (tmp_path / "f").read_bytes() == b"ab.."


def test_only_a_writable_view_makes_gftruncate_busy(fs, tmp_path):
    (tmp_path / "f").write_bytes(b"abcdef")
    with fs.open("f", "r+") as file:
        for prot, during, size in ((PROT_WRITE, -errno.EBUSY, 6), (PROT_READ, 0, 2)):
            calls = do.mmap(3, 0, prot, file.fd), do.truncate(2, file.fd), do.munmap(), do.size(file.fd)
            assert run(fs, *calls, check=False) == [3, during, 0, size]
            assert ("gmunmap it first" in str(take_error(fs))) == (prot == PROT_WRITE)


@pytest.mark.parametrize("pages", [1, scaled(128, 4096)])
def test_a_crowd_with_no_views_waits_for_room_in_the_smallest_cache(fs, tmp_path, pages):
    warps = scaled(48, 2048)
    data = make_file(tmp_path / "f", pages * PAGE)
    news = random_bytes((warps, 2), 1)
    offsets = [warp * 8 % pages * PAGE + 2 * warp for warp in range(warps)]
    with fs.open("f", "r+") as file:
        scripts = [
            [do.mmap(2, offset, PROT_WRITE, file.fd), do.load(), do.store(new), do.msync(), do.munmap()]
            for offset, new in zip(offsets, news, strict=True)
        ]
        assert run_warps(fs, scripts) == [[2, data[at : at + 2].tobytes(), 2, 0, 0] for at in offsets]
    data[np.add.outer(offsets, [0, 1])] = news
    assert (tmp_path / "f").read_bytes() == data.tobytes()


def test_a_warp_that_holds_views_gets_enomem_and_can_still_read(mount, tmp_path):
    data = make_file(tmp_path / "f", 100 * PAGE).tobytes()
    fs = mount(process=True, cache_bytes=SMALLEST_CACHE)
    with fs.open("f") as file:
        *statuses, read = run(
            fs, *(do.mmap(1, at * PAGE, fd=file.fd) for at in range(65)), do.read(len(data), 0, file.fd)
        )
        assert (statuses[:2], set(statuses), read) == ([1, 1], {1, -errno.ENOMEM}, data)
        fs.recover()
        assert run(fs, do.mmap(1, 99 * PAGE, fd=file.fd), do.munmap()) == [1, 0]


@pytest.mark.parametrize("order", [[], [do.swap_views()]], ids=["newest first", "oldest first"])
def test_two_views_of_one_page_are_released_in_either_order(fs, tmp_path, order):
    (tmp_path / "f").write_bytes(b"....")
    maps = do.mmap(2, 0, PROT_WRITE), do.swap_views(), do.mmap(2, 2, PROT_WRITE)
    run_on(fs, "f", O_RDWR, *maps, *order, do.munmap(), do.fsync(), do.swap_views(), do.store(b"vv"), do.munmap())
    assert (tmp_path / "f").read_bytes() == (b"..vv" if order else b"vv..")


@pytest.mark.parametrize("call", [do.munmap(), do.msync()], ids=["gmunmap", "gmsync"])
@pytest.mark.parametrize("before", [[], [do.mmap(3), do.munmap()]], ids=["never mapped", "unmapped"])
def test_an_array_that_is_no_view_is_refused(fs, tmp_path, before, call):
    (tmp_path / "f").write_bytes(b"abc")
    assert run(fs, do.open("f"), *before, call, do.close(), check=False)[-2:] == [-errno.EINVAL, 0]
    assert "not a view" in str(take_error(fs))
