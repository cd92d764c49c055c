"""A remote file is verified by the sidecar beside it."""

import errno

import pytest
import script
from common_kernels import gread_many, gread_one, read_by_name
from spoiling import BLOCK, flip, make_protected, sidecar

from gpufs import O_NOCACHE, ChecksumError
from rpc_server.stores.remote.blocks import ABSENT, BlockCache, Object, forget
from rpc_server.wire.protocol import Verify

# The checksums of these two blocks lie in different blocks of the host's cache, and neither in that of the header.
ACROSS = (507 * BLOCK + 5, 2 * BLOCK - 9)


@pytest.fixture
def original(tmp_path):
    (tmp_path / "local").mkdir()
    make_protected(tmp_path / "local/f", 510 * BLOCK + 77)
    return tmp_path / "local/f"


def upload(place, path):
    for each in (path, sidecar(path)):
        place.put(each.name, each.read_bytes())


def test_sound_blocks_are_read_and_a_bad_one_is_eio(place, mount_url, original):
    data = original.read_bytes()
    flip(original, 300 * BLOCK)
    upload(place, original)
    fs = mount_url(place.url, place.options, verify=Verify.ALL, page_bytes=4 * BLOCK)
    for flags in (O_NOCACHE, 0):
        with fs.open("f", flags=flags) as file:
            assert gread_many(fs, file.fd, [ACROSS, (len(data) - 9, 99)]) == [data[ACROSS[0] :][: ACROSS[1]], data[-9:]]
            with pytest.raises(ChecksumError, match=f"offset {300 * BLOCK} "):
                gread_one(fs, file.fd, 300 * BLOCK, 1)


@pytest.mark.parametrize("name", ["f", "f.gpufs-pi"])
def test_what_was_spoilt_on_the_way_is_fetched_again(site, mount_url, original, name):
    def spoil(exchange):
        if exchange.path.endswith(name):
            exchange.body = bytes(len(exchange.body))

    upload(site, original)
    data, fs = original.read_bytes(), mount_url(site.url, verify=Verify.ALL)
    with fs.open("f") as file:
        site.always = spoil
        with pytest.raises(ChecksumError):
            gread_one(fs, file.fd, ACROSS[0], 9)
        site.always = None
        assert gread_one(fs, file.fd, ACROSS[0], 9) == data[ACROSS[0] :][:9]


def test_the_frame_of_a_dropped_block_is_reused_without_harm_to_its_new_copy():
    cache, item = BlockCache(2 * BLOCK, BLOCK), Object(b"f", (0, 0), BLOCK, BLOCK)
    head, old = cache.head_of(item), cache.take_frame()
    cache.publish(old, item, 0)
    forget.ctypes(head.ctypes.data, 0, BLOCK, 0, 0)
    assert item.table[0] == ABSENT
    cache.publish(cache.take_frame(), item, 0)
    assert (cache.take_frame(), item.table[0] > 0) == (old, True)


def test_a_pinned_copy_is_checked_as_it_is_fetched_and_as_it_is_read(site, mount_url, tmp_path):
    data = make_protected(tmp_path / "f", BLOCK + 9)
    upload(site, tmp_path / "f")
    fs = mount_url(site.url, verify=Verify.ALL)
    with fs.open("f", pin=True) as file:
        assert gread_one(fs, file.fd, 0, 2 * BLOCK) == data
        fs._parts.pins._by_fd[file.fd].memories[0][BLOCK] ^= 1
        with pytest.raises(ChecksumError):
            gread_one(fs, file.fd, BLOCK, 1)
    flip(tmp_path / "f", 0)
    upload(site, tmp_path / "f")
    with pytest.raises(ChecksumError):
        fs.open("f", pin=True)


def test_a_sidecar_that_is_missing_outdated_or_replaced_is_not_taken_for_corruption(site, mount_url, original):
    upload(site, original)
    site.put("bare", b"abc")
    fs = mount_url(site.url, verify=Verify.ALL)
    with fs.open("f") as file:
        make_protected(original, 10)
        site.put(sidecar(original).name, sidecar(original).read_bytes())
        assert gread_one(fs, file.fd, *ACROSS, check=False) == -errno.ESTALE
        assert script.take_error(fs).errno == errno.ESTALE
    assert read_by_name(fs, ["bare", "f", "absent"], 1) == [-errno.ENODATA, -errno.EKEYEXPIRED, -errno.ENOENT]
