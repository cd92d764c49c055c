"""The entries behind C++'s cursors, called from a Numba kernel so that the simulator can schedule them."""

import errno

import numpy as np
import pytest
from numba import cuda
from stores import SettledStore
from support import assert_at_rest, scaled

import gpufs
from gpufs import gmmap, gmunmap, gwrite
from gpufs.cuda.arguments import array_at, destination
from gpufs.cuda.binding import inlined_kernel_call, linked
from gpufs.device.entry import cursors
from gpufs.device.entry.cursors import Items
from gpufs.device.layout import VIEW_SIZE_BITS, WAYS
from gpufs.device.values import NONE
from gpufs.device.warp.linkage import device
from gpufs.device.warp.team import with_arrived_team

move_cursor, end_cursor = linked(cursors.move_cursor), linked(cursors.end_cursor)
PAGE_WORDS = 64


@inlined_kernel_call
def page_of(fs, frame):
    return array_at(fs.pages + (frame << fs.page_shift), PAGE_WORDS, np.int64, False)


@cuda.jit
def walk(fs, fd, words, indices, out, meddles, blank):
    """Each lane holds a word's page while its warp maps a page and writes another, and only then reads the word."""
    thread, own = cuda.grid(1), cuda.local.array(1, np.int64)
    frame = NONE
    for step in range(indices.shape[1]):
        index = indices[thread, step]
        result = move_cursor(with_arrived_team(fs), fd, frame, 1, destination(own)[0], Items(0, 8, words), index)
        frame = result >> VIEW_SIZE_BITS if result > 0 else NONE
        cuda.syncwarp()
        if meddles:
            page = indices[thread // 32 * 32, -1 - step] // PAGE_WORDS
            view, _ = gmmap(fs, fd, page * 8 * PAGE_WORDS, 8, gpufs.PROT_READ, np.int64)
            gmunmap(fs, view)
            gwrite(fs, fd, blank, 8 * (words + page * PAGE_WORDS))
        out[thread, step, 0] = (
            page_of(fs, frame)[index % PAGE_WORDS] if result > 0 else own[0] if result == 0 else result
        )
        out[thread, step, 1] = result > 0
    end_cursor(with_arrived_team(fs), frame)


def run(fs, tmp_path, words, indices, meddles=False, flags=0):
    """Returns what each lane read, as an index, and whether it held its page."""
    (np.arange(words) * 3 + 1000).tofile(tmp_path / "f")
    out = np.zeros((*indices.shape, 2), np.int64)
    with fs.open("f", "r+", flags=flags) as file:
        fs.launch(walk, len(indices) // 32, 32, fs, file.fd, words, indices, out, meddles, np.zeros(1), check=False)
    return np.where(out[..., 0] < 0, out[..., 0], (out[..., 0] - 1000) // 3), out[..., 1]


def crowd(mount, tmp_path, seed, warps=3):
    fs = mount(seed=seed, store=SettledStore, page_bytes=512, cache_bytes=64 * 512)
    words = 400 * PAGE_WORDS
    indices = np.random.default_rng(seed or 0).integers(0, words, (32 * warps, 3))
    indices[1::4] = indices[::4]
    indices[-8:] = indices[:8]
    with fs:
        got, held = run(fs, tmp_path, words, indices, meddles=True)
        assert (got == indices).all()
        assert 0 < held.sum() < held.size
        assert_at_rest(fs)


@pytest.mark.parametrize("seed", [None, *range(4)])
def test_held_pages_stay_and_keep_no_other_call_waiting(mount, tmp_path, seed):
    crowd(mount, tmp_path, seed, warps=scaled(3, 4000) if seed is None else 3)


@device
def never_first(fs, frame, lanes):
    return 100


def test_that_fails_if_a_holder_takes_no_view(mount, tmp_path, monkeypatch):
    monkeypatch.setattr(cursors, "_add_holders", never_first)
    with pytest.raises(AssertionError, match=r"all\b"):
        crowd(mount, tmp_path, 0)


def test_cursors_hold_only_their_share_of_a_set(mount, tmp_path):
    fs, sets = mount(page_bytes=512, cache_bytes=64 * 512), 64 // WAYS
    indices = np.full((32, 1), 0)
    indices[:, 0] = np.arange(32) * PAGE_WORDS
    got, held = run(fs, tmp_path, 32 * PAGE_WORDS, indices)
    assert (got == indices).all()
    assert held.sum() <= sets * cursors.MOST_HELD < 32


def test_cursors_leave_a_view_the_one_way_that_a_reserve_does(mount, tmp_path):
    fs = mount(store=SettledStore, page_bytes=512, cache_bytes=64 * 512, timeout_s=5)
    np.zeros((56, 512), np.uint8).tofile(tmp_path / "rows")
    indices = np.random.default_rng(0).integers(0, 400 * PAGE_WORDS, (32, 3))
    with fs.array("rows", dtype=np.uint8, shape=(-1, 512), reserve=56 * 512) as array:
        array[:]
        assert (run(fs, tmp_path, 400 * PAGE_WORDS, indices, meddles=True)[0] == indices).all()
        fs.synchronize()


def test_any_number_of_lanes_may_hold_one_page(mount, tmp_path):
    indices = np.arange(scaled(96, 1 << 19) * 2).reshape(-1, 2) % PAGE_WORDS
    got, held = run(mount(page_bytes=512), tmp_path, PAGE_WORDS, indices)
    assert (got == indices).all()
    assert held.all()


def test_an_uncached_file_is_not_held_and_a_bad_index_is_raised(mount, tmp_path):
    fs, indices = mount(page_bytes=512), np.arange(32)[:, None]
    got, held = run(fs, tmp_path, 31, indices, flags=gpufs.O_NOCACHE)
    assert got.ravel().tolist() == [*range(31), -errno.ERANGE]
    assert not held.any()
    with pytest.raises(IndexError, match="no element 31"):
        fs.synchronize()
