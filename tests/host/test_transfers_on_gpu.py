"""`File.read` and `write` with the arrays and streams of CuPy, PyTorch and Numba."""

import gc
import threading

import numpy as np
import pytest
from cuda.bindings import driver
from numba import cuda
from support import OnlyDlpack, make_file, random_bytes

pytestmark = pytest.mark.gpu

SIZE = 3 << 20
SLOW_CYCLES = 200_000_000


def test_every_librarys_arrays_keep_their_bytes(fs, tmp_path, cupy, torch):
    def from_async_pool(data):
        with cupy.cuda.using_allocator(cupy.cuda.MemoryAsyncPool().malloc):
            return cupy.asarray(data)

    def managed(data):
        with cupy.cuda.using_allocator(cupy.cuda.malloc_managed):
            return cupy.asarray(data)

    def tensor(data):
        return torch.from_numpy(data).cuda()

    makers = [
        cupy.asarray,
        cuda.to_device,
        from_async_pool,
        managed,
        lambda data: OnlyDlpack(cupy.asarray(data).view("f4").reshape(8, -1)),
        lambda data: OnlyDlpack(tensor(data).view(torch.bfloat16)),
        lambda data: tensor(data).view(torch.bfloat16),
        lambda data: tensor(data).view(torch.float8_e4m3fn),
        lambda data: tensor(data).view(torch.bool),
        lambda data: tensor(data).view(torch.float32).requires_grad_(),
        lambda data: tensor(np.concatenate([data[:3], data]))[3:],
        lambda data: torch.from_numpy(data).view(torch.bfloat16).pin_memory(),
    ]
    for seed, make in enumerate(makers):
        data, out = make_file(tmp_path / "in", SIZE, seed), make(np.zeros(SIZE, np.uint8))
        with fs.open("in") as source, fs.open("out", "w") as target:
            assert source.read(out) == target.write(out) == SIZE
        assert (tmp_path / "out").read_bytes() == data.tobytes(), seed


def test_strided_arrays_and_captures_are_refused(fs, cupy, torch):
    square, stream = cupy.ones((4, 4)), cupy.cuda.Stream(non_blocking=True)
    with fs.open("f", "w+") as file:
        for strided in (square.T, square[::-1], torch.ones(4, 4, device="cuda").T, cuda.as_cuda_array(square)[:, ::2]):
            with pytest.raises(ValueError, match="contiguous"):
                file.write(strided)
        with pytest.raises(ValueError, match="resolve_conj"):
            file.write(torch.ones(2, dtype=torch.cfloat, device="cuda").conj())
        with stream:
            stream.begin_capture()
            with pytest.raises(ValueError, match="cannot be captured"):
                file.pread(square)
            stream.end_capture()
        assert file.size == 0


@pytest.mark.parametrize("call", ["write", "pwrite"])
@pytest.mark.parametrize("way", ["given", "current", "cupy", "numba", "dlpack", "pinned", "pinned, current"])
def test_a_write_follows_a_slow_kernel_on_a_side_stream(fs, tmp_path, cupy, torch, call, way):
    final = torch.from_numpy(random_bytes(SIZE)).cuda()
    array = torch.zeros(SIZE, dtype=torch.uint8, pin_memory=True) if "pinned" in way else torch.zeros_like(final)
    side = torch.cuda.Stream()
    by_numba = cuda.external_stream(side.cuda_stream)
    torch.cuda.synchronize()
    with fs.open("f", "w") as file:
        write = getattr(file, call)
        with torch.cuda.stream(side):
            torch.cuda._sleep(SLOW_CYCLES)
            array.copy_(final, non_blocking=True)
            if way in ("current", "dlpack", "pinned, current"):
                write(OnlyDlpack(array) if way == "dlpack" else array)
        if way in ("given", "pinned"):
            write(array, stream=side)
        elif way == "cupy":
            with cupy.cuda.Stream.from_external(side):
                write(cupy.asarray(array))
        elif way == "numba":
            write(cuda.as_cuda_array(array, sync=False).bind(by_numba))
    assert (tmp_path / "f").read_bytes() == random_bytes(SIZE).tobytes()


def test_a_pread_returns_at_once_and_later_work_on_its_stream_sees_the_bytes(fs, tmp_path, torch):
    data = make_file(tmp_path / "f", SIZE)
    out = torch.zeros(SIZE, dtype=torch.uint8, device="cuda")
    flag = cuda.mapped_array(1, np.int64)
    flag[0] = 0
    with fs.open("f") as file, torch.cuda.stream(side := torch.cuda.Stream()):
        copy = out.clone()
        side.synchronize()
        driver.cuStreamWaitValue64(side.cuda_stream, flag.ctypes.data, 1, 0)
        releaser = threading.Timer(20, flag.fill, [1])  # In case the call waits after all.
        releaser.start()
        try:
            future = file.pread(out)
            copy.copy_(out)
            assert not future.done()
        finally:
            releaser.cancel()
            flag[0] = 1
        assert (copy.cpu().numpy() == data).all()
        assert future.get() == SIZE


def test_a_future_keeps_its_array_alive(fs, tmp_path, cupy, torch):
    data, side = random_bytes(SIZE), torch.cuda.Stream()
    array = cupy.asarray(data)
    with fs.open("f", "w") as file:
        with torch.cuda.stream(side):
            torch.cuda._sleep(SLOW_CYCLES)
        file.pwrite(array, stream=side)
        del array
        gc.collect()
        cupy.zeros(SIZE, np.uint8)
    assert (tmp_path / "f").read_bytes() == data.tobytes()
