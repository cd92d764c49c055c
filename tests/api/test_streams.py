"""Each host call that takes a stream takes any library's, and follows the work that is queued on it."""

import numpy as np
import pytest
from common_kernels import gread_one, read_ranges
from numba import cuda

pytestmark = pytest.mark.gpu

SLOW_CYCLES = 200_000_000
ROWS = np.arange(1, 65, dtype=np.int64).reshape(16, 4)


@pytest.fixture
def side(torch):
    return torch.cuda.Stream()


@pytest.fixture(params=["torch", "cupy", "numba", "handle"])
def stream(request, side, cupy):
    """`side`, as each library has it."""
    return {
        "torch": side,
        "cupy": cupy.cuda.Stream.from_external(side),
        "numba": cuda.external_stream(side.cuda_stream),
        "handle": side.cuda_stream,
    }[request.param]


@pytest.fixture
def late(torch, side):
    """Makes a tensor that holds zeros until slow work on `side` has given it these values."""

    def make(values):
        final = torch.from_numpy(values).cuda()
        tensor = torch.zeros_like(final)
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(SLOW_CYCLES)
            tensor.copy_(final, non_blocking=True)
        sources.append(final)  # Or its memory could be given out again before the copy.
        return tensor

    sources = []
    return make


def test_a_launch_follows_the_stream(fs, tmp_path, stream, late):
    (tmp_path / "f").write_bytes(b"abcdef")
    out, results = cuda.to_device(np.zeros(4, np.uint8)), cuda.to_device(np.zeros(1, np.int64))
    with fs.open("f") as file:
        gread_one(fs, file.fd, 0, 1)  # The first launch of a kernel may wait for the GPU.
        fs.launch(read_ranges, 1, 32, fs, file.fd, late(np.array([(2, 0, 4)])), out, results, stream=stream)
        assert out.copy_to_host().tobytes() == b"cdef"


def test_a_write_and_a_read_follow_the_stream(fs, tmp_path, stream, side, late):
    with fs.open("f", "w+") as file:
        assert file.write(late(ROWS), stream=stream) == ROWS.nbytes
        assert (tmp_path / "f").read_bytes() == ROWS.tobytes()
        assert file.read(out := late(-ROWS), stream=stream) == ROWS.nbytes
        side.synchronize()
        assert out.tolist() == ROWS.tolist()


def test_a_scatter_and_a_gather_follow_the_stream(fs, tmp_path, stream, late):
    ids = np.arange(16)[::-1].copy()
    with fs.array("t.npy", mode="w+", dtype=ROWS.dtype, shape=ROWS.shape) as array:
        for _ in range(2):  # The first use of each of CuPy's kernels may wait for the GPU, and so hide a wrong order.
            array[:] = 0
            array.scatter(ids, late(ROWS), stream=stream)
            assert array.gather(late(ids), stream=stream).tolist() == ROWS.tolist()
    assert np.load(tmp_path / "t.npy").tolist() == ROWS[::-1].tolist()
