"""Checks that every format read by a library must pass: damage, a failing source, and a missing library."""

import errno
import itertools
import re
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from sources import BytesSource, LocalSource, find, rows_of


def assert_same(found, expected):
    """Compare dtypes, shapes and bytes, so that NaNs and signed zeros count. `expected` may be big-endian."""
    expected = np.asarray(expected)
    expected = expected.astype(expected.dtype.newbyteorder("="))
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    for field in expected.dtype.names or [...]:  # Padding between fields may hold anything.
        assert found[field].tobytes() == expected[field].tobytes()


def numbers(shape, dtype="f4", seed=0):
    return np.random.default_rng(seed).integers(0, 100, shape).astype(dtype)


def damaged(data, count, seed=0):
    """Yield copies of a file with a few bytes changed, mostly where it is not blank."""
    random = np.random.default_rng(seed)
    used = np.flatnonzero(np.frombuffer(data, np.uint8))
    for _ in range(count):
        copy = bytearray(data)
        for place in random.choice(used, random.integers(1, 4)):
            copy[(place + random.integers(4) * random.integers(2)) % len(data)] = random.choice(
                [0, 1, 127, 255, random.integers(256)]
            )
        yield bytes(copy)


def read_or_refuse(source, **arguments):
    """Read an array, unless it is refused or claims a great size. Return whether it was refused."""
    try:
        found = find(source, **arguments)
        if np.prod(found.shape, dtype=object) * found.dtype.itemsize < 1 << 20 and sum(found.shape[:1]) < 1 << 12:
            rows_of(source, **arguments)
    except ValueError as error:
        assert str(error).isprintable()
        return True
    return False


def assert_damage_is_refused_or_read(path, names, count):
    """Nothing but a ValueError may come of damage. These formats cannot show all of it, so some must only be seen."""
    copies = (BytesSource(path.name, data) for data in damaged(path.read_bytes(), count))
    assert sum(read_or_refuse(copy, name=name) for copy in copies for name in names)


def assert_cuts_are_refused(path, name, format, count=12):
    data = path.read_bytes()
    for size in [0, *np.linspace(1, len(data) - 1, count, dtype=int)]:
        with pytest.raises(ValueError, match=format):
            rows_of(BytesSource(path.name, data[:size]), name=name)


def assert_source_errors_pass(path, **arguments):
    """Fail each read in turn. The error must come out as it is, and never as damage or as other rows.

    No thread of a library's own may read, since a mount's reads need the caller's CUDA context.
    """
    expected, caller = rows_of(path, **arguments), threading.current_thread()

    class Failing(LocalSource):
        def read(self, offset, count):
            assert threading.current_thread() is caller
            if len(self.reads) == good_reads:
                self.reads.append(None)
                raise OSError(errno.EIO, "the disk failed")
            return super().read(offset, count)

        def open(self, path):
            return Failing(self.root, path, self.reads)

    for good_reads in itertools.count():
        source = Failing(path.parent, path.name)
        try:
            assert_same(rows_of(source, **arguments), expected)
        except OSError as error:
            assert error.errno == errno.EIO
        if len(source.reads) <= good_reads:
            break
    assert good_reads > 1


def assert_names_its_extra(monkeypatch, path, modules, extra):
    for module in modules:
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=re.escape(f'pip install "gpufs[{extra}]"')):
        find(path)


def assert_threads_agree(found, expected):
    chunks = [*range(len(found.bounds) - 1)] * 3
    with ThreadPoolExecutor(6) as pool:
        assert_same(np.concatenate([*pool.map(found.decode, chunks)]), np.concatenate([expected] * 3))


def assert_refused_in_little_memory(path, match, **arguments):
    found = find(path, **arguments)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=match):
            found.decode(0)
        assert tracemalloc.get_traced_memory()[1] < 12 << 20  # LZMA's own dictionary takes 8 MiB.
    finally:
        tracemalloc.stop()
