"""`fs.empty` and `fs.asarray`, and the names of devices."""

import pickle

import ml_dtypes
import numpy as np
import pytest
from numba import cuda
from support import ON_GPU, OnlyDlpack, random_bytes, to_numpy

import gpufs
from gpufs.api.devices import choose_device

SLOW_CYCLES = 200_000_000
NARROW = ["bfloat16", "float8_e4m3fn", "float8_e5m2"]


def form_of(array):
    return type(array), array.shape, array.dtype


@cuda.jit
def read_rows(fs, table, out):
    if cuda.laneid < len(out):
        gpufs.gread_row(fs, table, cuda.laneid, out[cuda.laneid])


@pytest.mark.parametrize("dtype", ["float32", *NARROW])
def test_both_give_what_a_gather_does_and_move_rows_unchanged(fs, dtype):
    kind = np.dtype(getattr(ml_dtypes, dtype, dtype))
    rows = random_bytes(3 * 16).view(kind).reshape(3, -1)
    with fs.array("t", mode="w+", dtype=dtype, shape=rows.shape) as table:
        table[:] = given = fs.asarray(rows)
        by_kernel, by_gather = fs.empty(rows.shape, dtype), fs.empty(rows.shape, kind)
        fs.launch(read_rows, 1, 32, fs, table, by_kernel)
        table.gather(fs.asarray([0, 1, 2]), by_gather)
        fs.synchronize()
        for array in (given, by_kernel, by_gather):
            assert (form_of(array), to_numpy(array).tobytes()) == (form_of(table[:]), rows.tobytes())


@cuda.jit
def count_up(out):
    out[cuda.laneid] = cuda.laneid


def test_a_kernel_sees_8_bit_floats_as_their_bytes(fs, torch):
    out, on_host = fs.empty(32, torch.float8_e4m3fn), np.zeros(32, ml_dtypes.float8_e5m2)
    tensors = [torch.empty(32, dtype=torch.float8_e4m3fn, device=device) for device in ["cpu", "cuda"][: 1 + ON_GPU]]
    for array in (out, on_host, *tensors):
        fs.launch(count_up, 1, 32, array)
        assert to_numpy(fs.asarray(array)).tobytes() == bytes(range(32))


@pytest.mark.parametrize("dtype", ["int64", *NARROW])
def test_a_tensor_on_the_mounts_device_shares_its_memory(fs, torch, dtype):
    tensor = torch.zeros((2, 4), device="cuda" if ON_GPU else "cpu").to(getattr(torch, dtype))
    array = fs.asarray(tensor)
    tensor.view(torch.uint8)[1] = 7
    assert form_of(array) == form_of(fs.empty(tensor.shape, tensor.dtype))
    assert to_numpy(array).tobytes() == tensor.view(torch.uint8).cpu().numpy().tobytes()


def test_other_tensors_give_their_values(fs, torch):
    for device in ["cpu", "cuda"][: 1 + ON_GPU]:
        whole = torch.arange(12.0, device=device).reshape(3, 4)
        needs_grad, conjugate = whole.clone().requires_grad_(), (whole * 1j).conj()
        for tensor in (whole.T, whole[:, ::2], whole[1, 1], whole[:0], needs_grad, conjugate):
            array = fs.asarray(tensor)
            assert (array.shape, array.tolist()) == (tensor.shape, tensor.tolist())
        assert fs.asarray(OnlyDlpack(whole)).tolist() == whole.tolist()


def test_a_host_array_comes_out_as_a_kernel_can_fill_it(fs):
    whole = np.arange(6, dtype=np.int32).reshape(2, 3)
    frozen = np.frombuffer(whole.tobytes(), np.int32)
    for given in (whole.T, whole.astype(">i4"), frozen, whole[1, 1], whole[:0], whole.tolist()):
        array, expected = fs.asarray(given), np.asarray(given)
        assert (array.shape, array.tolist()) == (expected.shape, expected.tolist())
        assert array.flags.c_contiguous and array.dtype.isnative
        array[...] = 9
    assert frozen.tolist() == [*range(6)]


@pytest.mark.parametrize(("shape", "expected"), [(3, (3,)), ((), ()), ([0, np.int64(2)], (0, 2))])
def test_an_empty_array_has_any_shape_and_is_taken_as_it_is(fs, shape, expected):
    array = fs.empty(shape, np.int16)
    assert (array.shape, array.dtype, fs.asarray(array) is array) == (expected, np.int16, True)


def test_what_makes_no_array_is_refused(fs):
    with pytest.raises(ValueError, match="negative axis"):
        fs.empty((-1, 2), np.uint8)
    with pytest.raises(TypeError, match="each axis of shape"):
        fs.empty(2.5, np.uint8)
    with pytest.raises(TypeError, match="Python objects"):
        fs.empty(2, object)
    with pytest.raises(TypeError, match="Python objects"):
        fs.asarray([None])
    with pytest.raises(TypeError, match=r"a\[:\]"):
        fs.asarray(fs.array("t", mode="w+", dtype=np.uint8, shape=2))
    fs.close()
    with pytest.raises(ValueError, match="is closed"):
        fs.empty(2, np.uint8)


@pytest.mark.gpu
def test_the_array_follows_the_stream_that_is_making_a_tensor(fs, torch):
    tensor = torch.zeros(32, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        for value in (1, 2):  # The first launch of a kernel may wait for the GPU.
            torch.cuda._sleep(SLOW_CYCLES)
            assert fs.asarray(tensor.fill_(value)).tolist() == [value] * 32


@pytest.mark.gpu
def test_the_simulator_refuses_an_array_on_a_gpu(mount, cupy):
    with pytest.raises(TypeError, match="on the simulator"):
        mount(seed=0).asarray(cupy.zeros(1))


def test_a_gpu_has_many_names_and_none_falls_back_to_the_simulator(torch):
    for name in ("cuda", "cuda:0", np.int64(0), torch.device("cuda"), torch.device("cuda", 0)):
        if ON_GPU:
            assert choose_device(name)[0].number == 0
            continue
        with pytest.raises(ValueError, match="there is no GPU 0"):
            gpufs.mount(device=name)
    for name in ("cuda:99", torch.device("cuda:99")):
        with pytest.raises(ValueError, match="there is no GPU 99"):
            gpufs.mount(device=name)
    for name in ("cuda:", "cuda:-1", "cuda:0 ", "gpu", True, torch.device("cpu")):
        with pytest.raises(ValueError, match=r'device must be .*"sim" to run on the CPU'):
            gpufs.mount(device=name)


def test_settings_compare_and_pickle_a_device_by_what_it_names(torch):
    def settings(device):
        return gpufs.MountSettings(device=device)

    assert len({settings(name) for name in (1, "cuda:1", torch.device("cuda", 1))}) == 1
    assert settings(torch.device("cuda")) == settings("cuda")
    assert len({settings(name) for name in (0, 1, "cuda", None, "sim")}) == 5
    for device in map(torch.device, ("cuda", "cuda:1", "cpu")):
        pickled = pickle.dumps(settings(device))
        assert pickle.loads(pickled) == settings(device) and b"torch" not in pickled
