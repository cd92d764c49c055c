"""Whatever a format finds is checked, and so is each chunk that it decodes."""

import numpy as np
import pytest
from sources import BytesSource, assert_same, refusal_of, rows_of

from rpc_server.formats import checks, table
from rpc_server.formats.contents import Chunked, Piece, Scattered
from rpc_server.formats.layout import Layout

X = np.arange(12, dtype="f4").reshape(4, 3)
F4 = X.dtype


@pytest.fixture
def holding(monkeypatch):
    """Make a file of X's bytes, in which a format finds the given rows."""

    def source(found):
        format = table.Format("mock", (), lambda source, start: True, lambda source: {None: lambda: found})
        monkeypatch.setitem(table.FORMATS, "mock", format)
        return BytesSource("a", X.tobytes())

    return source


def chunked(decode=lambda chunk: X[2 * chunk :][:2], bounds=(0, 2, 4), shape=(4, 3)):
    return Chunked(F4, shape, bounds, decode)


def raising(error):
    def decode(chunk):
        raise error

    return chunked(decode)


@pytest.mark.parametrize("found", [chunked(), Scattered(F4, (4, 3), [Piece(0, 1), Piece(99, 0), Piece(12, 3)], 12)])
def test_arguments_are_squared_with_every_kind_of_rows(holding, found):
    for arguments in {}, {"shape": (-1, 3)}, {"dtype": "f4", "shape": (4, 3)}, {"dtype": "3f4"}:
        assert_same(rows_of(holding(found), **arguments), X)
    for arguments in {"dtype": "i4"}, {"shape": (-1, 2)}, {"shape": (3, 4)}:
        assert "mock header says shape (4, 3) of float32" in refusal_of(holding(found), **arguments)


def test_a_dtype_names_opaque_chunks(holding):
    found = Chunked(np.dtype("V2"), (4, 3), [0, 4], lambda chunk: X.astype("bfloat16").view("V2").copy("F"))
    assert_same(rows_of(holding(found), dtype="bfloat16"), X.astype("bfloat16"))


@pytest.mark.parametrize(
    ("found", "cause"),
    [
        (Layout(F4, (4, 3), -4), "before the file"),
        (Layout(np.dtype(">f4"), (4, 3), 0), "big-endian"),
        (Layout(np.dtype("3f4"), (4,), 0), "shape of its own"),
        (Scattered(F4, (4, 3), [Piece(0, 3)], 12), "do not make up"),
        (Scattered(F4, (4, 3), [Piece(0, 4)], 8), "do not make up"),
        (Scattered(F4, (4, 3), [Piece(0, 4)], 13), "lacks 3 bytes"),
        (Scattered(F4, (4, 3), [Piece(0, 5), Piece(0, -1)], 12), "lacks 12 bytes"),
        (Scattered(F4, (4, 3), [Piece(-1, 4)], 12), "negative"),
        (Scattered(F4, (4, 3), [Piece(0, 1)] * 4, 12), "4 pieces, over the limit"),
        (chunked(bounds=()), "do not make up"),
        (chunked(bounds=(0, 3)), "do not make up"),
        (chunked(bounds=(0, 3, 2, 4)), "out of order"),
        (chunked(bounds=range(5)), "4 chunks, over the limit"),
        (chunked(shape=(4, 2**27 + 1)), "at a time, over the limit"),
        (chunked(lambda chunk: X), "mock chunk 0 decodes to shape (4, 3) of float32, not (2, 3)"),
        (chunked(lambda chunk: X[:2].astype(">f4")), "of >f4"),
        (chunked(lambda chunk: None), "of object"),
        (raising(RuntimeError("bad\nblock")), "mock chunk 0 cannot be decoded: bad?block"),
        (raising(MemoryError()), "MemoryError"),
    ],
)
def test_what_cannot_be_right_is_refused(holding, monkeypatch, found, cause):
    monkeypatch.setattr(checks, "MAX_CHUNKS", 3)
    assert cause in refusal_of(holding(found))


def test_a_failed_read_of_a_chunk_stays_an_os_error(holding):
    with pytest.raises(TimeoutError):
        rows_of(holding(raising(TimeoutError())))
