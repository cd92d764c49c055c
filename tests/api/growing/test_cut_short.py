"""After a kill, a power cut or an error at any step of an append, the file has the old rows or all of them."""

import errno
import itertools
import os
import shutil
import signal
import zlib
from pathlib import Path

import numpy as np
import pytest
from growing import FBIN, NPY, RAW, any_kind, rows, watch_steps
from numpy.testing import assert_array_equal
from support import to_numpy

from rpc_server.formats import growing_files, growth
from rpc_server.formats.detect import Container, check_arguments
from rpc_server.formats.source import OneFile
from rpc_server.formats.trailers import Trailer

FIXTURE = Path(__file__).parents[2] / "fixtures/append-1"
OLD, NEW = 9, 20
SECTOR = 512


def changed(data, steps):
    data = bytearray(data)
    for step in steps:
        if step[0] == "cut":
            data = data[: step[1]].ljust(step[1], b"\0")
        elif step[0] == "write":
            data = data.ljust(step[2], b"\0")
            data[step[2] : step[2] + len(step[1])] = step[1]
    return bytes(data)


def by_sector(step):
    if step[0] != "write":
        return [step]
    _, data, at = step
    bounds = sorted({at, *range(at + -at % SECTOR, at + len(data), SECTOR), at + len(data)})
    return [("write", data[start - at : end - at], start) for start, end in itertools.pairwise(bounds)]


def after_power_cuts(data, steps):
    """Yield each file that a power cut may leave: what was synced, and any of the sectors and cuts since."""
    pending = []
    for step in [*steps, ("sync",)]:
        if step[0] != "sync":
            pending += by_sector(step)
            continue
        for kept in itertools.product([False, True], repeat=len(pending)):
            yield changed(data, itertools.compress(pending, kept))
        data, pending = changed(data, pending), []


def count_in(data, kind):
    """Check the rows that a reader finds in these bytes, and return their number."""
    source = OneFile(kind.name, lambda offset, count: data[offset : offset + count], len(data))
    layout = Container(source).rows(check_arguments(**kind.arguments))
    assert data[layout.offset : layout.end] == rows(0, layout.rows).tobytes()
    return layout.rows


@any_kind
def test_a_power_cut(fs, tmp_path, kind, monkeypatch):
    kind.save(tmp_path, rows(0, OLD))
    path, steps = tmp_path / kind.name, []
    before = path.read_bytes()
    watch_steps(monkeypatch, steps.append)
    with kind.open(fs, "r+") as array:
        array.append(rows(OLD, NEW))
    assert (changed(before, steps), steps[-1]) == (path.read_bytes(), ("sync",))
    counts = set()
    for data in set(after_power_cuts(before, steps.copy())):
        counts.add(count := count_in(data, kind))
        path.write_bytes(data)
        if kind is NPY:
            assert_array_equal(kind.load(tmp_path), rows(0, count))
        steps.clear()
        with path.open("r+b") as file:
            growing_files.tidy(file.fileno())
        assert_array_equal(kind.load(tmp_path), rows(0, count))
    assert counts == {OLD, NEW}


def append_and_die(path, kind, step, monkeypatch):
    """In a forked child, take the lock and append, and be killed before a step. Return whether it was."""
    if not (child := os.fork()):
        try:
            left = itertools.count(step, -1)
            watch_steps(monkeypatch, lambda _: next(left) or os.kill(os.getpid(), signal.SIGKILL))
            with path.open("rb") as file, growing_files.locked(file.fileno(), 0) as fd:
                container, wanted = Container(growing_files.source_of(fd, kind.name)), check_arguments(**kind.arguments)
                wanted = growth.for_later(wanted, container.format_of(wanted))
                plan = growth.plan(container.source, wanted, container.rows(wanted), NEW - OLD)
                growing_files.add(fd, plan, np.array_split(rows(OLD, NEW).view(np.uint8).reshape(-1), 2))
        finally:
            os._exit(0)
    return os.WIFSIGNALED(os.waitpid(child, 0)[1])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("kind", [NPY, FBIN, RAW], ids=lambda kind: kind.name)
def test_a_kill_at_each_step(fs, tmp_path, kind, monkeypatch):
    counts = []
    for step in itertools.count():
        kind.save(tmp_path, rows(0, OLD))
        with kind.open(fs, "r+") as survivor:
            if not append_and_die(tmp_path / kind.name, kind, step, monkeypatch):
                break
            with kind.open(fs) as reader:
                counts.append(count := len(reader))
                assert_array_equal(to_numpy(reader[:]), rows(0, count))
            assert survivor.append(rows(count, count + 1)) == count
            assert_array_equal(to_numpy(survivor.windows([0], count + 1))[0], rows(0, count + 1))
            assert_array_equal(kind.load(tmp_path), rows(0, count + 1))
    assert (set(counts), counts) == ({OLD, NEW}, sorted(counts))


@pytest.mark.parametrize("kind", [FBIN, RAW], ids=lambda kind: kind.name)
@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()], ids=["full", "Ctrl-C"])
def test_an_error_at_each_step(fs, tmp_path, kind, error, monkeypatch):
    def fail(step):
        steps.append(step)
        if len(steps) == failing:
            raise error

    watch_steps(monkeypatch, fail)
    for failing in range(1, 9 if kind is FBIN else 7):
        kind.save(tmp_path, rows(0, OLD))
        before, steps = (tmp_path / kind.name).read_bytes(), []
        with kind.open(fs, "r+") as array:
            with pytest.raises(type(error)) as raised:
                array.append(rows(OLD, NEW))
            assert getattr(raised.value, "filename", kind.name) == kind.name
            assert len(array) == OLD
            if failing <= 4:
                assert (tmp_path / kind.name).read_bytes() == before
            count = array.append(rows(0, 1))
            assert count in (OLD, NEW)
            assert_array_equal(kind.load(tmp_path), np.vstack([rows(0, count), rows(0, 1)]))
            if failing <= 6 and kind is FBIN:  # The power may fail as the append is abandoned, too.
                done = steps[: failing - 1] + steps[failing : steps.index(("cut", 8 + rows(0, count).nbytes)) + 1]
                assert {count_in(data, kind) for data in after_power_cuts(before, done)} <= {OLD, NEW}


@pytest.mark.parametrize(("kind", "count"), [(RAW, 2), (FBIN, 3)], ids=["raw", "fbin"])
def test_the_trailer_of_version_1_is_read_and_a_writable_open_removes_it(fs, tmp_path, kind, count):
    shutil.copy(FIXTURE / kind.name, tmp_path)
    with kind.open(fs) as array:
        assert_array_equal(to_numpy(array[:]), rows(0, count))
    assert (tmp_path / kind.name).read_bytes() == (FIXTURE / kind.name).read_bytes()
    with kind.open(fs, "r+") as array:
        assert (len(array), array._file.size) == (count, (tmp_path / kind.name).stat().st_size)
    assert_array_equal(kind.load(tmp_path), rows(0, count))


def test_a_later_version_is_refused_and_a_damaged_trailer_is_data(fs, tmp_path):
    data = bytearray((FIXTURE / "a.raw").read_bytes())
    data[4096 + 8] = 2
    (tmp_path / "a").write_bytes(data)
    with fs.array("a", mode="r+", dtype=np.uint8) as array:
        assert len(array) == len(data)
    data[-4:] = zlib.crc32(data[4096:-4]).to_bytes(4, "little")
    (tmp_path / "a").write_bytes(data)
    with pytest.raises(ValueError, match="version 2"):
        fs.array("a", mode="r+", dtype=np.uint8)
    assert (tmp_path / "a").read_bytes() == data


def test_rows_that_end_as_a_trailer_does_are_refused(fs, tmp_path):
    with fs.array("a", mode="w+", dtype=np.uint8, shape=(4096,)) as array, pytest.raises(ValueError, match="mark an"):
        array.append(np.frombuffer(Trailer(0, 4096, 0, 0, 0).pack(), np.uint8))
    assert (tmp_path / "a").stat().st_size == 4096


def test_bytes_that_are_written_after_an_unfinished_append_stay(fs, tmp_path):
    shutil.copy(FIXTURE / RAW.name, tmp_path)
    with fs.open(RAW.name, "r+") as file:
        file.write(rows(2, 7), rows(0, 2).nbytes)
    with RAW.open(fs, "r+") as array:
        assert_array_equal(to_numpy(array[:]), rows(0, 7))
