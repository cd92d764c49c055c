"""By default a mount checks the files that have a sidecar, and serves all others as if it checked nothing."""

import errno
import os
import threading

import numpy as np
import pytest
from by_hand import Client
from common_kernels import gread_one, read_by_name
from spoiling import BLOCK, flip, make_protected, sidecar
from stores import watched_store
from volumes import Volume
from websites import ignore_range, status

import gpufs
from rpc_server.stores.protection import protect
from rpc_server.wire.protocol import Extent, Verify
from rpc_server.wire.sidecars import Header

PAGE = b"<!doctype html><title>Not here</title>".ljust(80)  # As long as the sidecar of a small file.


def page(**headers):
    def fault(exchange):
        status(200, **headers)(exchange)
        exchange.body = PAGE

    return fault


def test_a_file_with_no_sidecar_takes_no_further_call_of_its_store(tmp_path):
    (tmp_path / "f").write_bytes(b"abc")
    calls = {Verify.NOTHING: [], Verify.PROTECTED: []}
    for verify, made in calls.items():
        client = Client(tmp_path, watched_store(made.append), verify=int(verify))
        try:
            namespace = client.server._session.namespace
            for flags in (os.O_RDONLY, os.O_RDWR | os.O_CREAT):
                inode = namespace.open(b"f", flags).inode
                assert namespace.find(b"f") == [inode]
        finally:
            client.close()
    verifying, plain = ([call for call in made if call != "watch"] for made in calls.values())  # It goes by the clock.
    assert verifying == plain != []


def test_links_to_unprotected_files_are_followed(fs, tmp_path):
    (tmp_path / "link").symlink_to("made")
    (tmp_path / "loop").symlink_to("loop")
    with fs.open("link", "w") as file:
        file.write(b"abc")
    assert read_by_name(fs, ["link", "made", "loop"], 9) == [b"abc", b"abc", -errno.ELOOP]


def test_a_store_through_a_mapping_that_was_there_at_an_earlier_open_is_noticed(fs, tmp_path):
    (path := tmp_path / "f").write_bytes(b"abc")
    mapped = np.memmap(path, mode="r+")
    mapped[0] = ord("a")  # Linux sets no time for a second store to a dirty page.
    protect(str(path))
    assert read_by_name(fs, ["f"], 9) == [b"abc"]
    mapped[0] = 0
    del mapped
    assert read_by_name(fs, ["f"], 9)[0] in (-errno.EIO, -errno.EKEYEXPIRED)


def test_a_volume_is_checked_on_the_gpu_too(fs, tmp_path):
    volume = Volume(tmp_path, size=BLOCK)
    make_protected(tmp_path / "f", 9)
    volume.spoil(*volume.locate(0))
    assert read_by_name(fs, ["f"], 9)
    assert (read_by_name(fs, ["v"], 9), fs.stats().blocks_verified) == ([volume.data[:9]], 2)


@pytest.mark.parametrize(("protected", "most"), [(0, 100), (20, 80), (51, 50)])
def test_only_a_protected_file_counts_twice_in_a_shared_server(tmp_path, serve, protected, most):
    for index in range(most + 1):
        (path := tmp_path / str(index)).touch()
        if index < protected:
            sidecar(path).write_bytes(Header(1, 0, 0).pack())
    server = serve(fds=400, max_open=1000)  # Half are for files, and a mount may take half of those.
    client = Client(tmp_path, server=server.address, verify=int(Verify.PROTECTED), inodes=128)
    try:
        client.start()
        inodes = [client.open(b"%d" % index) for index in range(most + 1)]
        assert (min(inodes[:-1]) >= 0, inodes[-1]) == (True, -errno.EMFILE)
        client.release(inodes[0] & Extent.INODE_MASK)
        assert client.open(b"%d" % most) >= 0
    finally:
        client.close()


ANSWERS = {
    **{str(code): status(code) for code in (400, 401, 403, 404, 405)},
    "page": page(),
    "fresh page": page(Date="Thu, 01 Jan 2026 00:00:00 GMT", Last_Modified="Thu, 01 Jan 2026 00:00:00 GMT"),
    "compressed page": page(Content_Encoding="gzip"),
    "redirect": status(302, Location="/data/"),
}


def test_a_url_opens_in_one_round_trip_whatever_answers_for_a_missing_sidecar(site, mount_url, caplog):
    site.put("f", b"abc")
    fs, both = mount_url(site.url, verify=Verify.PROTECTED), threading.Barrier(2)
    for name, answer in ANSWERS.items():

        def fault(exchange, answer=answer):
            if exchange.is_open or exchange.path.endswith(".gpufs-pi"):
                both.wait(20)  # Neither is answered before the other is asked.
            if exchange.path.endswith(".gpufs-pi"):
                answer(exchange)

        site.always, site.log[:] = fault, []
        assert read_by_name(fs, ["f"], 9) == [b"abc"], name
        assert sum(exchange.path.endswith(".gpufs-pi") for exchange in site.log) == 1
    assert not caplog.records


@pytest.mark.parametrize("fault", [None, ignore_range])
def test_a_protected_url_is_checked_though_the_first_request_for_its_sidecar_fails(site, mount_url, tmp_path, fault):
    make_protected(path := tmp_path / "f", 9)
    flip(path, 0)
    site.put("f", path.read_bytes())
    site.put("f.gpufs-pi", sidecar(path).read_bytes())
    site.faults, site.always = [status(503)] * 2, fault
    fs = mount_url(site.url, verify=Verify.PROTECTED)
    with fs.open("f") as file, pytest.raises(gpufs.ChecksumError):
        gread_one(fs, file.fd, 0, 1)
    site.put("f.gpufs-pi", bytes(80))
    assert read_by_name(fs, ["f"], 1) == [-errno.EBADMSG]
