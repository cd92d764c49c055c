"""The device code of the Triton calls, on the simulator. A Numba kernel fills the table as a Triton call would."""

import errno

import numpy as np
import pytest
from numba import cuda
from support import effort

pytest.importorskip("triton")

from gpufs.device.tables.rows import ANY_DTYPE, dtype_code
from gpufs.triton import entries
from gpufs.triton.entries import program_gather, program_read_rows

FILLER = 0xAB


@cuda.jit
def call(fs, a, dtype, tables, out, reads_rows):
    """Each block has a table, whose buffers are given as offsets in `out`."""
    table = tables[cuda.blockIdx.x]
    count = (len(table) - entries.HEADER_WORDS) // entries.RECORD_WORDS
    for record in range(cuda.threadIdx.x, count, cuda.blockDim.x):
        at = entries.HEADER_WORDS + record * entries.RECORD_WORDS + entries.BUFFER
        if table[at] != entries.MASKED:
            table[at] += np.int64(out.ctypes.data)
    if reads_rows:
        program_read_rows(fs, table, count, a, dtype)
    else:
        program_gather(fs, table, count)


def run(fs, source, places, sizes, mask, pitch, warps=2, dtype=ANY_DTYPE):
    """Make a call with a row of elements for each program, and return the results and the buffers."""
    reads_rows = not isinstance(source, int | np.ndarray)
    records = np.zeros((*places.shape, entries.RECORD_WORDS), np.int64)
    records[..., entries.BUFFER] = np.where(mask, np.arange(places.size).reshape(places.shape) * pitch, entries.MASKED)
    records[..., entries.SIZE], records[..., entries.PLACE] = sizes * mask, places
    records[..., entries.FD] = 0 if reads_rows else source
    tables = np.hstack([np.full((len(places), entries.HEADER_WORDS), 77), records.reshape(len(places), -1)])
    out = np.full((*places.shape, pitch), FILLER, np.uint8)
    given = fs, source if reads_rows else 0, dtype, tables, out, reads_rows
    # Not by `fs.launch`, which the tests have link each kernel for a GPU. Only `gpufs.triton` can link this code.
    fs._parts.backend.launch(call, (len(places), 1, 1), (32 * warps, 1, 1), given, None, 0, True)
    return tables[:, entries.HEADER_WORDS :].reshape(records.shape)[..., entries.SIZE], out


@pytest.mark.parametrize(
    ("row_bytes", "count", "options"),
    [
        (128, 64, {}),
        (12, 8, {"cache": False}),
        *(
            pytest.param(*case, marks=pytest.mark.long)
            for case in [(4, 128, {}), (9000, 4, {}), (48, 1, {"pin": True})]
        ),
    ],
)
def test_rows_are_read_when_missing_and_when_cached_and_masked_ones_are_left(
    mount, tmp_path, row_bytes, count, options
):
    for seed in range(effort(1, 4)):
        random, fs = np.random.default_rng(seed), mount(seed=seed)
        rows = random.integers(0, 256, (100, row_bytes), np.uint8)
        np.save(tmp_path / f"{seed}.npy", rows)
        a = fs.array(f"{seed}.npy", **options)
        for _ in range(2):
            mask = random.random((2, count)) < 0.8
            ids = np.where(mask, random.integers(0, 100, mask.shape), -5)
            results, out = run(fs, a, ids, row_bytes, mask, row_bytes)
            fs.synchronize()
            assert np.array_equal(results, mask * row_bytes)
            assert np.array_equal(out, np.where(mask[..., None], rows[ids], FILLER))


def test_a_programs_few_misses_share_one_request(mount, table):
    fs = mount(seed=0)
    a, ids = fs.array("table.npy"), np.arange(128)[None] % 16
    a[:16]
    ids[0, ::16] = np.arange(8) * 100 + 100
    before = fs.stats()
    _, out = run(fs, a, ids, 128, ids >= 0, 128, warps=4)
    assert np.array_equal(out.view(np.float32), table[ids])
    assert (fs.stats() - before).requests == 1


def test_a_wrong_element_fails_alone_and_a_wrong_dtype_fails_all(mount, table):
    fs = mount(seed=0)
    a, ids, mask = fs.array("table.npy"), np.array([[3, len(table), 4, 5]]), np.array([[1, 1, 1, 0]], bool)
    results, out = run(fs, a, ids, np.array([128, 128, 127, 128]), mask, 128)
    assert results.tolist() == [[128, -errno.ERANGE, -errno.EINVAL, 0]]
    assert np.array_equal(out[0, 0].view(np.float32), table[3]) and (out[0, 1:] == FILLER).all()
    with pytest.raises(IndexError, match=f"gread_row.*{len(table)}"):
        fs.synchronize()
    results, _ = run(fs, a, ids, 128, mask, 128, dtype=dtype_code("float16"))
    assert results.tolist() == [[-errno.EINVAL] * 3 + [0]]
    with pytest.raises(OSError, match="dtype"):
        fs.synchronize()


def test_ranges_are_read_and_a_masked_descriptor_is_not_looked_at(mount, tmp_path, table):
    fs, data = mount(seed=0), np.fromfile(tmp_path / "table.npy", np.uint8)
    mask, offsets = np.array([[0, 1, 1, 1, 0, 0, 0, 0]], bool), np.array([[-1, 5, 4090, len(data) - 3, -1, 0, 0, 0]])
    results, out = run(fs, np.where(mask, fs.open("table.npy").fd, 12345), offsets, 20, mask, 20)
    fs.synchronize()
    assert results.tolist() == [[0, 20, 20, 3, 0, 0, 0, 0]]
    for offset, count, found in zip(offsets[0], results[0], out[0], strict=True):
        assert found.tolist() == data[offset : offset + count].tolist() + [FILLER] * (20 - count)
