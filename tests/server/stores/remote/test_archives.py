"""The members of zip and tar archives, wherever those lie."""

import contextlib
import errno
import io
import random
import stat
import tarfile
import zipfile
import zlib

import fsspec
import pytest
from by_hand import expected, scattered
from fsspec.implementations.zip import ZipFileSystem
from support import effort, random_bytes
from websites import cut_short, hang_up, ignore_range, status

from rpc_server.stores.remote.failures import Failure
from rpc_server.stores.remote.members import Checksum

BLOCK = 4096
DATA = random_bytes(50_000)
_ZIPS = {"stored.zip": zipfile.ZIP_STORED, "deflated.zip": zipfile.ZIP_DEFLATED}
KINDS = *_ZIPS, "plain.tar", "packed.tar.gz"


def pack(kind, files):
    file = io.BytesIO()
    if kind in _ZIPS:
        with zipfile.ZipFile(file, "w", _ZIPS[kind]) as archive:
            for name, data in files.items():
                with archive.open(name, "w", force_zip64=True) as member:  # Its two headers then differ in length.
                    member.write(bytes(data))
    else:
        with tarfile.open(fileobj=file, mode="w:gz" if kind.endswith("gz") else "w") as archive:
            for name, data in files.items():
                entry = tarfile.TarInfo(name)
                if isinstance(data, tuple):
                    entry.type, entry.linkname = data
                else:
                    entry.size = len(data)
                archive.addfile(entry, io.BytesIO(bytes(data)) if entry.size else None)
    return file.getvalue()


def reach_into(reach, place, kind, root="", **changes):
    url = f"{'zip' if kind in _ZIPS else 'tar'}://{root}::{place.url}/{kind}"
    return reach(url, {place.url.partition(":")[0]: place.options}, **changes)


def check_members(client):
    extents = scattered(random.Random(0), client.open(b"folder/a #?%"), len(DATA))
    assert client.read(extents) == expected(DATA, extents)
    contents = {b"empty": b"", b"last": b"last", b"missing": -errno.ENOENT, b"folder": -errno.EISDIR}
    assert {name: client.contents(name) for name in contents} == contents
    names = {b".": [b"empty", b"folder", b"last"], b"folder": [b"a #?%"], b"last": -errno.ENOTDIR}
    assert {name: client.names(name) for name in names} == names


FILES = {"empty": b"", "folder/a #?%": DATA, "last": b"last"}


def kinds_for(place):
    """Return the kinds to try. A client of S3 is slow to make."""
    return effort(KINDS[:1], KINDS) if place.url.startswith("s3:") else KINDS


def test_members_are_read_and_listed(reach, place):
    for kind in kinds_for(place):
        place.put(kind, pack(kind, FILES))
        check_members(reach_into(reach, place, kind))


@pytest.mark.parametrize("faults", [[None, None, cut_short, None, hang_up], [ignore_range]], ids=["cut", "whole"])
def test_a_server_that_stumbles_gives_the_same(reach, site, faults):
    for kind in KINDS:
        site.put(kind, pack(kind, FILES))
        site.faults = faults * 100
        check_members(reach_into(reach, site, kind))


def test_a_root_may_lie_deeper_and_in_another_archive(reach, site):
    site.put("a.tar", pack("plain.tar", {"./b.zip": pack("deflated.zip", {"c/f": b"data"})}))
    site.always = lambda exchange: exchange.asked["X-Key"] == "key" or status(403)(exchange)
    client = reach(f"zip://c::tar://b.zip::{site.url}/a.tar?signed=1", {"http": {"headers": {"X-Key": "key"}}})
    assert (client.contents(b"f"), client.names(b".")) == (b"data", [b"f"])
    assert {exchange.target for exchange in site.log} == {"/data/a.tar?signed=1"}


@pytest.mark.parametrize("name, mode", [("a.tar", "w"), ("a.tgz", "w:gz"), ("a.tar", "w:xz"), ("a.tar.gz", "w")])
def test_a_tar_of_the_current_folder_is_read_however_it_is_packed_and_named(reach, tmp_path, name, mode):
    (tmp_path / "top/d").mkdir(parents=True)
    (tmp_path / "top/d/f").write_bytes(b"data")
    (tmp_path / "top/latest").symlink_to("d")
    (tmp_path / "top/out").symlink_to("../d/f")
    with tarfile.open(path := tmp_path / name, mode) as archive:
        archive.add(tmp_path / "top", ".")
    for client in (reach(f"tar://::{path}"), reach("tar://", {"fo": path})):
        assert [client.contents(name) for name in (b"d/f", b"latest/f", b"out")] == [b"data", b"data", -errno.ENOENT]
        assert (client.names(b"."), client.names(b"latest")) == ([b"d", b"latest"], [b"f"])


def test_an_archive_may_be_named_as_fsspec_names_it(reach, site):
    site.put("a.tar", pack("plain.tar", {"./d/f": b"data"}))
    options = {"fo": "data/a.tar", "target_protocol": "s3", "target_options": site.as_s3}
    assert reach("tar://d", options).contents(b"f") == b"data"
    with pytest.raises(OSError, match='comes after "::"'):
        reach("tar:///data/a.tar")


def test_a_zips_names_are_those_that_unzip_gives(reach, tmp_path):
    link = zipfile.ZipInfo("link")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
        archive.writestr(link, "d/dot")
        for name in ("./", "./d/dot", "/d/absolute", "d\\", "d\\windows", "d/caf__"):
            entry = zipfile.ZipInfo(name)
            entry.create_system = 0
            archive.writestr(entry, "" if name[-1] in "/\\" else "data")
    path.write_bytes(path.read_bytes().replace(b"caf__", "café".encode()))  # With no flag to say that it is UTF-8.
    client, names = reach("zip://", {"fo": str(path)}), [b"absolute", "café".encode(), b"dot", b"windows"]
    assert (client.names(b"."), client.names(b"d")) == ([b"d", b"link"], names)
    assert {client.contents(name) for name in (b"link", *(b"d/" + name for name in names))} == {b"data"}


def test_links_in_a_tar_are_followed(reach, site):
    links = {
        "hard": (tarfile.LNKTYPE, "d/f"),
        "d/soft": (tarfile.SYMTYPE, "../hard"),
        "loop": (tarfile.SYMTYPE, "loop"),
    }
    site.put("plain.tar", pack("plain.tar", {"d/f": b"data", **links}))
    client = reach_into(reach, site, "plain.tar")
    assert [client.contents(name.encode()) for name in links] == [b"data", b"data", -errno.ENOENT]


@pytest.mark.parametrize("kind, is_s3", [("stored.zip", True), ("plain.tar", False)])
def test_a_stored_member_is_read_in_place(reach, site, kind, is_s3):
    data = random_bytes(4 << 20)
    site.put(kind, pack(kind, {"first": b"first", "f": data}))
    client = reach(f"{kind[-3:]}://::{'s3://data' if is_s3 else site.url}/{kind}", {"s3": site.as_s3})
    inode = client.open(b"f")
    site.log.clear()
    for offset in (len(data) - 50, len(data) - 100_000, len(data) - 200_000):
        assert client.read([(inode, offset, 100)]) == expected(data, [(inode, offset, 100)])
    assert site.sent_bytes < 4 * BLOCK


def test_a_packed_member_that_fits_the_cache_is_fetched_once(reach, site):
    data = random_bytes(100 * BLOCK)
    site.put("deflated.zip", pack("deflated.zip", {"f": data, "other": ~data}))
    client = reach_into(reach, site, "deflated.zip")
    inode = client.open(b"f")
    for block in (99, 50, 70, 0):
        assert client.read([(inode, block * BLOCK, 100)]) == [data[block * BLOCK :][:100].tobytes()]
    assert site.sent_bytes < 1.1 * len(data)


def test_a_tar_of_many_small_members_is_indexed_in_few_requests(reach, site):
    site.put("plain.tar", pack("plain.tar", dict.fromkeys(map(str, range(100)), DATA)))
    assert reach_into(reach, site, "plain.tar").contents(b"99") == DATA[:4096].tobytes()
    assert len(site.reads) < 12


def test_an_archive_that_is_rewritten_gives_no_mix(reach, place):
    for kind in kinds_for(place):
        place.put(kind, pack(kind, {"f": DATA}))
        client = reach_into(reach, place, kind)
        inode = client.open(b"f")
        assert client.read([(inode, 0, 100)]) == [DATA[:100].tobytes()]
        place.put(kind, pack(kind, {"f": ~DATA}))
        assert client.read([(inode, 30_000, 100)]) == [-errno.ESTALE]
        assert client.contents(b"f") == (~DATA)[:4096].tobytes()
        assert client.read([(inode, 40_000, 100)]) == [-errno.ESTALE]


def test_an_archive_that_fsspec_opens_gives_no_mix_either(reach, tmp_path):
    (tmp_path / "a.zip").write_bytes(pack("stored.zip", {"f": DATA}))
    fsspec.register_implementation("other", type("Other", (ZipFileSystem,), {"protocol": "other"}), clobber=True)
    client = reach("other://", {"fo": str(tmp_path / "a.zip")})
    inode = client.open(b"f")
    (tmp_path / "a.zip").write_bytes(pack("stored.zip", {"f": ~DATA}))
    assert client.read([(inode, 30_000, 100)]) == [-errno.ESTALE]
    assert client.contents(b"f") == (~DATA)[:4096].tobytes()


def test_an_archive_with_no_sure_version_is_indexed_at_each_open(reach, site):
    site.always = lambda exchange: exchange.headers.pop("ETag")
    site.put("plain.tar", pack("plain.tar", {"a": b"a", "b": b"b"}))
    client = reach_into(reach, site, "plain.tar")
    assert client.contents(b"a") == b"a"
    site.put("plain.tar", pack("plain.tar", {"b": b"b", "a": b"a"}))
    assert client.contents(b"a") == b"a"


def test_damage_and_refusals_are_told_apart(reach, site, caplog):
    archive = pack("stored.zip", {"f": b"some data"})
    site.put("stored.zip", archive.replace(b"some data", b"same data"))
    client = reach_into(reach, site, "stored.zip")
    assert client.contents(b"f") == -errno.EIO
    assert "the archive is damaged" in caplog.text
    site.put("stored.zip", archive[:-30])
    assert client.open(b"f") == -errno.EIO
    site.put("stored.zip", archive)
    site.faults = [None, status(403)]
    assert (client.open(b"f"), client.contents(b"f")) == (-errno.EACCES, b"some data")
    site.delete("stored.zip")
    with pytest.raises(FileNotFoundError, match="cannot mount"):
        reach_into(reach, site, "stored.zip")


def test_a_damaged_stored_member_gives_eio_once_all_of_it_has_come(reach, site):
    archive = bytearray(pack("stored.zip", {"good": DATA, "bad": ~DATA}))
    archive[archive.index(bytes(~DATA[30_000:30_020]))] ^= 1
    site.put("stored.zip", bytes(archive))
    client = reach_into(reach, site, "stored.zip")
    offsets = random.Random(0).sample(range(0, len(DATA), BLOCK), len(DATA) // BLOCK + 1)
    good, bad = ([client.read([(inode, at, 1)])[0] for at in offsets] for inode in map(client.open, (b"good", b"bad")))
    assert good == [bytes(DATA[at : at + 1]) for at in offsets]
    assert -errno.EIO in bad


@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_checksum_counts_each_byte_once_in_any_order(is_damaged):
    data, chance = DATA[:3000].tobytes(), random.Random(1)
    checksum = Checksum(len(data), zlib.crc32(data) ^ is_damaged)
    with pytest.raises(Failure, match="CRC") if is_damaged else contextlib.nullcontext():
        for start in [*(chance.randrange(len(data)) for _ in range(60)), *range(0, len(data), 100)]:
            checksum.add(start, data[start : start + chance.randrange(100, 300)])
