"""What only a GPU has: its libraries' arrays, streams, and sizes past 32 bits."""

from concurrent.futures import ThreadPoolExecutor

import isal
import numpy as np
import pytest
from numba import cuda
from protected import interleaved
from support import OnlyDlpack, random_bytes

from gpufs.integrity import Format, IntegrityError, check, crc32c, crc64, insert, strip

pytestmark = pytest.mark.gpu

FORMAT = Format(4096)
BLOCKS = random_bytes(600 * 4096).reshape(600, 4096)
LATE_FILL = """extern "C" __global__ void fill(unsigned char *out, const unsigned char *source) {
    for (long long start = clock64(); clock64() - start < 200000000;) {}
    for (int i = 0; i < 4096; i++) out[i] = source[i];
}"""


def test_pytorchs_tensors_are_read_and_written(torch):
    out = torch.zeros(600 * 4112 // 2, dtype=torch.bfloat16, device="cuda")
    insert(torch.from_numpy(BLOCKS).cuda(), FORMAT, out=out)
    assert out.view(torch.uint8).cpu().numpy().tobytes() == interleaved(BLOCKS, FORMAT).tobytes()


def test_one_list_may_mix_libraries_and_the_hosts_memory(cupy):
    first, second, third, fourth = np.split(interleaved(BLOCKS, FORMAT).ravel(), [5, 10_001, 20_002])
    data = [cuda.to_device(first), second, OnlyDlpack(cupy.asarray(third)), fourth]
    out = [np.zeros(7, np.uint8), cuda.device_array(9001, np.uint8), np.zeros(BLOCKS.size - 9008, np.uint8)]
    strip(data, FORMAT, out=out)
    assert np.array_equal(np.concatenate([out[0], out[1].copy_to_host(), out[2]]), BLOCKS.ravel())


@pytest.mark.parametrize("named", [True, False])
def test_a_call_follows_the_work_on_its_stream(cupy, named):
    source, late, stream = cupy.asarray(BLOCKS[0]), cupy.zeros(4096, np.uint8), cupy.cuda.Stream(non_blocking=True)
    crc32c(late)  # Loading the kernels would wait for the GPU.
    with stream:
        cupy.RawKernel(LATE_FILL, "fill")((1,), (1,), (late, source))
        found = None if named else crc32c(late)
    assert (crc32c(late, stream=stream) if named else found) == isal.crc32c(BLOCKS[0])


def test_a_call_follows_pytorchs_current_stream(torch):
    source, late = torch.from_numpy(BLOCKS[0]).cuda(), torch.zeros(4096, dtype=torch.uint8, device="cuda")
    crc32c(late)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        late.copy_(source)
        assert crc32c(late) == isal.crc32c(BLOCKS[0])


def test_a_call_refuses_to_be_captured(cupy):
    data, stream = cupy.zeros(16, np.uint8), cupy.cuda.Stream(non_blocking=True)
    crc32c(data)
    stream.begin_capture()
    try:
        with pytest.raises(ValueError, match="cannot be captured"):
            crc32c(data, stream=stream)
    finally:
        stream.end_capture()


def test_threads_get_their_own_results(cupy):
    blocks = list(cupy.asarray(BLOCKS))
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(crc64, blocks)) == [isal.crc64(block) for block in BLOCKS]


def test_offsets_past_4_gib(cupy):
    repeats, wanted = 1800, 0
    data = cupy.tile(cupy.asarray(BLOCKS.view(np.int64).ravel()), repeats)
    for _ in range(repeats):
        wanted = isal.crc32c(BLOCKS, wanted)
    assert data.nbytes > 1 << 32
    assert crc32c(data) == wanted
    dif = cupy.empty((repeats * 600, 4112), np.uint8)
    insert(data, FORMAT, out=dif)
    check(dif, FORMAT)
    assert np.array_equal(dif[-600:].get(), interleaved(BLOCKS, Format(4096, ref_tag=len(dif) - 600)))
    dif[-2, 4095:4096] ^= 1
    with pytest.raises(IntegrityError, match=f"block {len(dif) - 2}: its guard"):
        check(dif, FORMAT)
