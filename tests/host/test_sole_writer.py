"""`gpufs serve --sole-writer`: an open drops what other mounts have changed, and all of a file only if it must."""

import errno
import os
import threading

import numpy as np
import pytest
import script as do
from common_kernels import gread_many, read_by_name
from numba import cuda
from script import run_on
from support import make_file, scaled, to_numpy, wait_until

from gpufs import O_NOCACHE, O_RDONLY, O_RDWR, gclose, gfsync, gopen, gprefetch, paths
from gpufs.device.tables import cache
from gpufs.device.warp.linkage import device
from rpc_server.control.changes import ChangeLog
from rpc_server.data import write_log
from rpc_server.formats.trailers import Trailer
from rpc_server.stores.local import LocalStore
from rpc_server.wire.native import word_at
from rpc_server.wire.protocol import PassedFd

PAGES, PAGE = 24, 4096


@pytest.fixture
def pair(mount, share_log):
    """A reader and a writer."""
    share_log()
    return mount(readonly=True), mount()


@pytest.fixture
def data(tmp_path):
    return bytearray(make_file(tmp_path / "f", PAGES * PAGE))


def refetched(reader, data, name="f"):
    """Open and read a file, and count the pages that were fetched."""
    before = reader.stats()
    assert read_by_name(reader, [name], len(data) + 1) == [data]
    return (reader.stats() - before).misses


def by_kernel(fs, content, offset):
    run_on(fs, "f", O_RDWR, do.write(content, offset))


def uncached(fs, content, offset):
    run_on(fs, "f", O_RDWR | O_NOCACHE, do.write(content, offset))


def from_host(fs, content, offset):
    with fs.open("f", "r+") as file:
        file.write(np.frombuffer(content, np.uint8), offset)


def from_gpu(fs, content, offset):
    with fs.open("f", "r+") as file:
        file.write(fs.asarray(np.frombuffer(content, np.uint8).copy()), offset)


def edit(fs, data, content, offset, write=by_kernel):
    write(fs, content, offset)
    data[offset : offset + len(content)] = content


def edit_outside(path, data, offset):
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), b"outside", offset)
    data[offset : offset + 7] = b"outside"


def inodes_of(fs):
    return fs._parts.link.server._session.inodes


def inode_of(fs, file):
    return fs._parts.tables.inode(file.fd)[0]


def lent(fs, file, *ranges):
    """A descriptor by which the mount's host code may write these ranges, with no kernel."""
    return fs._parts.calls.passed_fd(inode_of(fs, file), PassedFd.WRITE, ranges)


def wait_for_a_new_ctime(path):
    """Return once a write would move the file's ctime, however coarse the clock."""
    while (probe := path.with_name("probe")).touch() or probe.stat().st_ctime_ns <= path.stat().st_ctime_ns:
        pass


@pytest.mark.parametrize("write", [by_kernel, uncached, from_host, from_gpu])
def test_an_open_fetches_only_the_pages_that_another_mount_wrote(pair, data, write):
    reader, writer = pair
    assert [refetched(reader, data) for _ in range(2)] == [PAGES, 0]
    for offset, pages in (5 * PAGE + 7, 1), (9 * PAGE - 1, 2), (0, 1):
        edit(writer, data, b"new", offset, write)
        assert [refetched(reader, data) for _ in range(2)] == [pages, 0]


@pytest.mark.parametrize("page", [512, 16384])
def test_the_readers_pages_may_have_any_size(mount, share_log, data, page):
    share_log()
    reader, writer = mount(page_bytes=page), mount()
    refetched(reader, data)
    edit(writer, data, bytes(3 * PAGE), 4 * PAGE + 100, uncached)
    assert refetched(reader, data) == (25 if page == 512 else 1)


@pytest.mark.parametrize("row_bytes", [8, 100, 512, 3000, 9000])
def test_a_server_keeps_its_hot_rows_beside_a_trainer(serve, mount, tmp_path, row_bytes):
    address, count = serve(sole_writer=True).address, 40
    np.save(tmp_path / "t.npy", rows := np.random.default_rng(0).integers(0, 255, (count, row_bytes), np.uint8))
    server, trainer = (mount(server=address, cache_bytes=4 << 20) for _ in range(2))
    served, trained, ids = server.array("t.npy"), trainer.array("t.npy", mode="r+"), np.arange(count)
    served[ids]
    for changed in [0, 37], [39], [37, 38]:
        rows[changed] += 1
        trained[changed] = rows[changed]
        trainer.flush()
        served.refresh()
        before = server.stats()
        assert (to_numpy(served[ids]) == rows).all()
        # Short rows share a cell, and long ones are written by the page, which their neighbours touch too.
        assert 0 < (server.stats() - before).misses <= len(changed) * {8: 16, 9000: 3}.get(row_bytes, 1)


def test_a_file_that_grows_keeps_its_pages_but_the_last(pair, tmp_path):
    (reader, writer), data = pair, bytearray(make_file(tmp_path / "f", 5 * PAGE + 10))
    refetched(reader, data)
    data += bytes(2 * PAGE)
    edit(writer, data, b"end", len(data), uncached)
    assert refetched(reader, data) == 3


def test_appended_rows_leave_the_old_ones_cached(pair, tmp_path):
    reader, writer = pair
    np.save(tmp_path / "t.npy", rows := np.arange(64 * 64).reshape(64, 64))
    served = reader.array("t.npy")
    served[np.arange(64)]
    with writer.array("t.npy", mode="r+") as table:
        table.append(-rows[:3])
    served.refresh()
    before = reader.stats()
    assert (to_numpy(served[np.arange(67)]) == np.concatenate([rows, -rows[:3]])).all()
    assert (reader.stats() - before).misses == 3


def test_a_header_that_was_rewritten_in_place_is_noticed(pair, tmp_path):
    reader, writer = pair
    with (tmp_path / "f").open("wb") as file:
        np.save(file, np.arange(100, dtype="<i4"))
    table = reader.array("f")
    uncached(writer, b"<f4", (tmp_path / "f").read_bytes().index(b"<i4"))
    reader.open("f").close()
    with pytest.raises(OSError) as caught:
        table[[0]]
    assert caught.value.errno == errno.ESTALE


def test_a_pin_is_outdated_by_a_change(pair, data):
    reader, writer = pair
    table = reader.array("f", dtype=np.uint8, shape=(-1, 512), pin=True)
    table[[3, 4]]
    edit(writer, data, b"new", 3 * 512, uncached)
    reader.open("f").close()
    assert to_numpy(table[[3, 4]]).tobytes() == data[3 * 512 : 5 * 512]


@cuda.jit
def prefetch_a_page(fs, fd):
    gprefetch(fs, fd, PAGE, PAGE)


def test_a_page_that_was_prefetched_before_the_change_is_not_used(pair, data):
    reader, writer = pair
    with reader.open("f") as file:
        reader.launch(prefetch_a_page, 1, 32, reader, file.fd)
        wait_until(lambda: reader._parts.link.server.call("totals", timeout_s=20)["pread_reads"])
        edit(writer, data, b"new", PAGE)
        reader.open("f").close()
        assert gread_many(reader, file.fd, [(PAGE, 8)]) == [data[PAGE : PAGE + 8]]


@cuda.jit
def open_beside_a_prefetch(fs, names, fd):
    if cuda.threadIdx.x < 32:
        gclose(fs, gopen(fs, names[0], O_RDONLY))
    else:
        gfsync(fs, fd)  # It returns once the other warp has asked for its pieces.
        gprefetch(fs, fd, PAGE, PAGE)


def test_nor_is_one_whose_change_came_while_an_earlier_open_was_forgetting(pair, data, tmp_path, monkeypatch):
    """That open is given the later one's pieces too."""
    reader, writer = pair
    inodes, has_asked = inodes_of(reader), threading.Event()
    take_pieces = inodes.take_pieces

    def change_and_take_pieces(index, *arguments):
        if not has_asked.is_set():
            has_asked.set()
            wait_until(lambda: reader._parts.link.server.call("totals", timeout_s=20)["pread_reads"])
            with lent(writer, written, (PAGE, PAGE + 3)) as fd:
                os.pwrite(fd, b"new", PAGE)
            inodes.check(index)  # As for an open whose reply is slow.
        return take_pieces(index, *arguments)

    monkeypatch.setattr(inodes, "take_pieces", change_and_take_pieces)
    monkeypatch.setattr(inodes, "sync", lambda *_: has_asked.wait(20))
    with reader.open("f") as file, writer.open("f", "r+") as written:
        written.write(np.zeros(1, np.uint8), 9 * PAGE)
        reader.launch(open_beside_a_prefetch, 1, 64, reader, paths(["f"]), file.fd)
        gread_many(reader, file.fd, [(PAGE, 3)])
        reader.open("f").close()
        assert gread_many(reader, file.fd, [(PAGE, 3)]) == [b"new"]


def test_two_writers_keep_their_own_dirty_rows_and_see_each_others(mount, share_log, data):
    share_log()
    mounts = mount(), mount()
    first, second = (fs.array("f", dtype=np.uint8, shape=(-1, 512), mode="r+") for fs in mounts)
    for table in first, second:
        table.refresh()
        table[[0, 1, 2]]
    first[[0]], second[[1]] = np.full((1, 512), 7, np.uint8), np.full((1, 512), 9, np.uint8)
    mounts[1].flush()
    first.refresh()
    assert to_numpy(first[[0, 1, 2]]).tobytes() == b"\7" * 512 + b"\t" * 512 + data[1024:1536]


@pytest.mark.parametrize("then_a_mount_writes", [False, True])
def test_a_change_from_outside_drops_the_whole_file(pair, data, tmp_path, then_a_mount_writes):
    """Even if a mount's write has since covered its timestamps, with no open in between."""
    reader, writer = pair
    refetched(reader, data)
    with writer.open("f", "r+") as file:
        for outside in False, True:
            if outside:
                wait_for_a_new_ctime(tmp_path / "f")
                edit_outside(tmp_path / "f", data, 7 * PAGE)
            if then_a_mount_writes or not outside:
                file.write(writer.asarray(np.zeros(3, np.uint8)), 0)
                data[:3] = bytes(3)
            assert refetched(reader, data) == (PAGES if outside else 1)


def test_a_truncation_drops_the_whole_file_though_the_size_is_the_same_again(pair, data):
    reader, writer = pair
    refetched(reader, data)
    with writer.open("f", "r+") as file, lent(writer, file):  # A write that is under way hides the cut's ctime.
        do.run(writer, do.truncate(PAGE, file.fd), do.write(b"x", len(data) - 1, file.fd), do.fsync(file.fd))
    data[PAGE:] = bytes(len(data) - PAGE - 1) + b"x"
    assert refetched(reader, data) == PAGES


@pytest.mark.parametrize("by_an_open", [False, True])
def test_what_was_cut_after_a_crashed_append_is_not_kept_for_a_later_hole(pair, tmp_path, by_an_open):
    reader, writer = pair
    data = bytearray(make_file(tmp_path / "f", PAGE))
    table, file = writer.array("f", dtype=np.uint8, shape=(-1, 512), mode="r+"), writer.open("f", "r+")
    crashed = data + b"x" * (2 * PAGE) + Trailer(PAGE, 3 * PAGE, 0, 0, 0).pack()
    (tmp_path / "f").write_bytes(crashed)
    assert [refetched(reader, crashed) for _ in range(2)] == [4, 0]
    with lent(writer, file):  # A write that is under way hides the cut's ctime.
        writer.open("f", "r+").close() if by_an_open else table.append(np.zeros(512, np.uint8))
        file.write(np.ones(1, np.uint8), 5 * PAGE)
    refetched(reader, data.ljust(5 * PAGE, b"\0") + b"\1")


def test_a_new_file_with_an_old_ones_number_and_times_is_not_taken_for_it(mount, share_log, data):
    class Store(LocalStore):
        birth = 1

        def token(self, fd):
            return self.birth

    share_log()
    reader = mount(store=Store)
    assert [refetched(reader, data) for _ in range(2)] == [PAGES, 0]
    Store.birth = 2
    assert refetched(reader, data) == PAGES


def test_a_client_that_never_takes_its_pieces_keeps_no_more_than_the_log_holds(mount, share_log, tmp_path):
    share_log(3)
    reader, writer = mount(), mount()
    for name in "fg":
        make_file(tmp_path / name, 8 * PAGE)
    files, inodes = [(reader.open(name), writer.open(name, "r+")) for name in "fg"], inodes_of(reader)
    for offset, (file, written) in enumerate(files * 2):
        written.write(np.zeros(5 * PAGE, np.uint8), offset)
        inodes.check(inode_of(reader, file))
        assert sum(len(inode.trust.pieces) for inode in inodes._by_index.values()) <= 8


def test_an_overflow_drops_the_files_that_were_written_and_no_other(mount, share_log, data, tmp_path):
    share_log(3)
    reader, writer, other = mount(), mount(), bytearray(make_file(tmp_path / "g", 2 * PAGE))
    refetched(reader, data)
    refetched(reader, other, "g")
    for writes, fetched in (8, 8), (9, PAGES), (1, 1):
        for page in range(writes):
            edit(writer, data, os.urandom(4), page * PAGE, uncached)
        assert (refetched(reader, data), refetched(reader, other, "g")) == (fetched, 0)


@pytest.mark.parametrize(("pieces", "is_worth_it"), [(1100, True), (4200, False)])
def test_many_pieces_take_several_requests_unless_dropping_all_is_quicker(pair, tmp_path, pieces, is_worth_it):
    reader, writer = pair
    with (tmp_path / "f").open("wb") as file:
        file.truncate((pieces + 1) * PAGE)
    with reader.open("f") as file:
        reads = [(0, 1), (PAGE, 1), (pieces * PAGE, 1)]
        gread_many(reader, file.fd, reads)
        from_host(writer, b"x" * (pieces * PAGE), PAGE)
        reader.open("f").close()
        assert gread_many(reader, file.fd, reads) == [b"\0", b"x", b"x"]
    assert reader.stats().hits == is_worth_it


@pytest.mark.parametrize("written", [0, 8])
def test_an_entry_that_is_begun_is_not_taken_for_an_empty_one_or_the_last_laps(written):
    log = ChangeLog(3)
    record = log.record_of((1, 2))
    for offset in range(written):
        write_log.note_range(record.address, offset, 1)
    assert log.ranges(record.number, 0, written).tolist() == [[offset, offset + 1] for offset in range(written)]
    word_at(log.address + write_log.Log.TAIL).value += 1
    assert log.ranges(record.number, written, written + 1) is None


def test_a_page_that_stays_busy_drops_the_whole_file(mount, share_log, data, monkeypatch):
    monkeypatch.setattr(cache, "try_outdate", device(lambda fs, inode, page: False))
    share_log()
    reader, writer = mount(seed=0), mount(seed=0)
    edit(writer, data, b"old", 0)
    refetched(reader, data)
    edit(writer, data, b"new", 0)
    assert refetched(reader, data) == PAGES


def test_a_recovery_drops_the_file_whose_pieces_it_may_have_lost(pair, data):
    (reader, writer), inodes = pair, inodes_of(pair[0])
    with reader.open("f") as file:
        refetched(reader, data)
        edit(writer, data, b"lost", 0)
        index = inode_of(reader, file)
        assert inodes.take_pieces(index, inodes.check(index).version - 1, 9, 9)[0]
        reader.recover()
        edit(writer, data, b"new", PAGE)
        assert refetched(reader, data) == PAGES


def test_a_new_server_drops_every_file(serve, mount, data):
    old = serve(sole_writer=True)
    reader, writer = mount(server=old.address), mount(server=old.address)
    refetched(reader, data)
    edit(writer, data, b"new", 0)
    writer.close()
    old.kill()
    serve(address=old.address, sole_writer=True)
    reader.recover()
    assert [refetched(reader, data) for _ in range(3)][::2] == [PAGES, 0]


def test_a_host_write_that_outlasts_a_recovery_does_not_fail_the_mount_again(serve, mount, data):
    old = serve(sole_writer=True)
    writer = mount(server=old.address)
    with writer.open("f", "r+") as file, lent(writer, file, (0, 1)):
        old.kill()
        serve(address=old.address, sole_writer=True)
        writer.recover()
    refetched(writer, data)


def test_writes_that_the_log_cannot_name_drop_the_whole_file(pair, data, tmp_path):
    """Those to a list of shards, and those of a client that has not said what it wrote."""
    reader, writer = pair
    refetched(reader, data)
    make_file(tmp_path / "g", PAGE)
    with writer.array(["f", "g"], dtype=np.uint8, shape=(-1, PAGE), mode="r+") as shards:
        shards[[2]] = np.zeros((1, PAGE), np.uint8)
    data[2 * PAGE : 3 * PAGE] = bytes(PAGE)
    edit(writer, data, b"new", 0)
    assert refetched(reader, data) == PAGES
    with writer.open("f", "r+") as file:
        os.close(writer._parts.link.server.borrow(inode_of(writer, file), PassedFd.WRITE, 20))
        edit_outside(tmp_path / "f", data, 7 * PAGE)
        assert refetched(reader, data) == PAGES
    assert [refetched(reader, data) for _ in range(2)] == [PAGES, 0]


@pytest.mark.parametrize("by_rows", [True, False])
def test_a_refresh_sees_every_flush_while_another_thread_keeps_missing(serve, mount, tmp_path, by_rows):
    address, count = serve(sole_writer=True).address, scaled(32, 8192)
    np.zeros((count, 64), np.int64).tofile(tmp_path / "f")
    reader, writer = mount(server=address, cache_bytes=count * 2048), mount(server=address)
    served, trained = (
        fs.array("f", dtype=np.int64, shape=(-1, 64), mode=mode) for fs, mode in ((reader, "r"), (writer, "r+"))
    )
    file, rows, stopped = reader.open("f"), np.zeros((count, 64), np.int64), threading.Event()

    def read():
        if by_rows:
            return to_numpy(served[np.arange(count)]).tobytes()
        return b"".join(gread_many(reader, file.fd, [(at, PAGE) for at in range(0, rows.nbytes, PAGE)]))

    def keep_reading():
        while not stopped.is_set():
            read()

    (thread := threading.Thread(target=keep_reading)).start()
    try:
        for step in range(1, scaled(4, 30)):
            for half in range(2):  # The second changes what the first has had the other thread fetch again.
                rows[ids := np.arange(step % 7, count, 7)] = 2 * step + half
                trained[ids] = rows[ids]
                writer.flush()
                served.refresh()
            assert read() == rows.tobytes()
    finally:
        stopped.set()
        thread.join()
