"""`fs.array` with the arrays, streams and graphs of CuPy, PyTorch and Numba."""

import numpy as np
import pytest
from numba import cuda
from support import any_way, make_file

from gpufs import gread_row

pytestmark = pytest.mark.gpu

ROWS, WIDTH = 50_000, 40


@pytest.fixture
def table(tmp_path):
    table = np.random.default_rng(0).random((ROWS, WIDTH), np.float32)
    np.save(tmp_path / "t.npy", table)
    return table


def some_ids(seed, count=3000):
    return np.random.default_rng(seed).integers(-ROWS, ROWS, count)


def test_ids_and_out_may_be_any_librarys(fs, table, cupy, torch):
    makers = [cupy.asarray, cuda.to_device, lambda array: torch.from_numpy(array).cuda(), torch.from_numpy]
    with fs.array("t.npy") as array:
        for seed, make in enumerate(makers):
            for ids in (some_ids(seed), some_ids(seed).astype(np.int32), some_ids(seed).astype(np.int16)):
                assert (array[make(ids)].get() == table[ids]).all()
                out = array.gather(make(ids), make(np.zeros((len(ids), WIDTH), np.float32)))
                fs.synchronize()
                assert (cupy.asarray(out.numpy() if make is makers[-1] else out).get() == table[ids]).all()
        assert (array[cupy.asarray(ids)[::-2]].get() == table[ids[::-2]]).all()
        assert (array[cupy.asarray(table[:, 0] < 0.01)].get() == table[table[:, 0] < 0.01]).all()


def test_rows_on_the_gpu_are_written_in_logical_order(fs, tmp_path, table, cupy, torch):
    rows = np.random.default_rng(1).random((WIDTH, 6), np.float32)
    with fs.array("t.npy", mode="r+") as array:
        array[:6], table[:6] = cupy.asarray(rows).T, rows.T
        array[6:12], table[6:12] = cupy.asarray(rows).T[::-1], rows.T[::-1]
        array[12:17], table[12:17] = torch.from_numpy(rows).cuda().requires_grad_().T[1:], rows.T[1:]
        with pytest.raises(TypeError, match="float64"):
            array[0] = cupy.zeros(WIDTH)
    assert (np.load(tmp_path / "t.npy") == table).all()


def test_a_conjugate_view_is_written_with_its_sign(fs, tmp_path, torch):
    numbers = torch.tensor([1 + 2j, 3 - 4j], device="cuda")
    with fs.array("z.npy", mode="w+", dtype=np.complex64, shape=(2,)) as array:
        array[:] = numbers.conj()
        with pytest.raises(ValueError, match="writable"):
            array.gather([0, 1], numbers.conj())
    assert np.load(tmp_path / "z.npy").tolist() == [1 - 2j, 3 + 4j]


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn"])
def test_tensors_of_small_floats_keep_their_bytes(fs, tmp_path, torch, name):
    import safetensors.torch

    tensor = torch.from_numpy(make_file(tmp_path / "raw", 6400)).view(getattr(torch, name)).reshape(100, -1)
    safetensors.torch.save_file({"weight": tensor}, tmp_path / "m.safetensors")
    out = torch.empty_like(tensor[:2], device="cuda")
    with fs.array("m.safetensors") as array:
        array.gather(torch.tensor([99, 3], device="cuda"), out)
    assert torch.equal(out.cpu().view(torch.uint8), tensor.view(torch.uint8)[[99, 3]])


def test_calls_follow_the_current_stream_with_no_sync(fs, tmp_path, table, torch):
    wanted = torch.arange(1000, device="cuda")
    ids, out = torch.zeros_like(wanted), torch.zeros(1000, WIDTH, device="cuda")
    torch.cuda.synchronize()
    with fs.array("t.npy", mode="r+") as array, torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        array.gather(ids.copy_(wanted), out)
        torch.cuda._sleep(100_000_000)
        array.scatter(ids, out.mul_(2))
    assert (np.load(tmp_path / "t.npy")[:1000] == 2 * table[:1000]).all()


@pytest.mark.parametrize("count", [3, 8192])
@pytest.mark.parametrize("is_pinned", [False, True])
def test_ids_on_the_host_may_change_once_their_gather_is_queued(fs, table, torch, count, is_pinned):
    ids = torch.empty(count, dtype=torch.int64, pin_memory=is_pinned)
    out = torch.zeros(4, count, WIDTH, device="cuda")
    with fs.array("t.npy") as array:
        torch.cuda._sleep(100_000_000)
        for seed, rows in enumerate(out):
            array.gather(ids.copy_(torch.from_numpy(some_ids(seed, count))), rows)
        assert (out.cpu().numpy() == table[[some_ids(seed, count) for seed in range(4)]]).all()


@any_way
def test_a_captured_gather_replays_with_new_ids_and_cold_pages(fs, table, torch, way):
    ids, out = torch.zeros(3000, dtype=torch.int64, device="cuda"), torch.zeros(3000, WIDTH, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with fs.array("t.npy", **way) as array:
        with torch.cuda.graph(graph):
            array.gather(ids, out)
        for seed in range(4):
            fs.invalidate()
            ids.copy_(torch.from_numpy(some_ids(seed)))
            graph.replay()
            assert (out.cpu().numpy() == table[some_ids(seed)]).all()
        ids[5] = ROWS
        graph.replay()
        with pytest.raises(IndexError, match=f"no row {ROWS}"):
            fs.synchronize()
        assert not out[5].any()
    graph.replay()
    with pytest.raises(OSError, match="not an open array"):
        fs.synchronize()


@cuda.jit
def look_up(fs, array, ids, out):
    thread = cuda.grid(1)
    if thread < len(ids):
        gread_row(fs, array, ids[thread], out[thread])


def test_a_launch_and_a_scatter_are_captured_by_cupy(fs, tmp_path, table, cupy):
    ids, out, stream = cupy.arange(100), cupy.zeros((100, WIDTH), np.float32), cupy.cuda.Stream(non_blocking=True)
    with fs.array("t.npy") as source, fs.array("o.npy", mode="w+", dtype=np.float32, shape=table.shape) as target:
        look_up[1, 128](fs, source, ids, out)
        fs.launch(look_up, 1, 128, fs, source, ids, out)
        with stream:
            stream.begin_capture()
            fs.launch(look_up, 1, 128, fs, source, ids, out, stream=stream, wait=False)
            target.scatter(ids, out)
            with pytest.raises(ValueError, match="cannot be captured"):
                source[ids]
            graph = stream.end_capture()
            ids += 500
            graph.launch()
    table[:500] = table[600:] = 0
    assert (np.load(tmp_path / "o.npy") == table).all()
