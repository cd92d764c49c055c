import errno
import os
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from common_kernels import gread_one, read_by_name, read_ranges
from numba import cuda
from support import ON_GPU, make_file, python, sampled

import gpufs
from gpufs import O_RDONLY, gclose, gopen, gread
from gpufs.cuda.gpu import Gpu
from gpufs.host.settings import check_settings
from gpufs.host.tables import bookkeeping
from gpufs.sim import Simulator


@cuda.jit
def load(fs, out):
    warp = cuda.grid(1) // 32
    fd = gopen(fs, "data.bin", O_RDONLY)
    gread(fs, fd, out[warp], warp * out.shape[1])
    gclose(fs, fd)


@pytest.mark.parametrize("block", sampled([128, 1024], [128]))
def test_a_first_program_runs_with_the_defaults(tmp_path, block):
    data = make_file(tmp_path / "data.bin", 32 * 4096)
    with gpufs.mount(tmp_path, cache_size="64MiB") as fs:
        out = np.zeros((32, 4096), np.uint8)
        fs.launch(load, 1024 // block, block, fs, out)
        assert fs.device == (0 if ON_GPU else "sim")
        assert str(tmp_path) in repr(fs)
    assert out.tobytes() == data.tobytes()


def test_a_seed_in_the_environment_makes_a_run_replay(tmp_path, monkeypatch):
    make_file(tmp_path / "data.bin", 8 * 4096)

    def run(seed):
        monkeypatch.setenv("GPUFS_SIM_SEED", seed)
        with gpufs.mount(tmp_path, device="sim") as fs:
            fs.launch(load, 2, 128, fs, np.zeros((8, 4096), np.uint8))
            return fs._parts.backend.trace

    assert run("5") == run("5") != run("6")


@pytest.mark.gpu
def test_a_plain_launch_works_and_its_error_waits_for_synchronize(fs, tmp_path):
    data = make_file(tmp_path / "data.bin", 8 * 4096)
    out = np.zeros((8, 4096), np.uint8)
    load[2, 128](fs, out)
    assert out.tobytes() == data.tobytes()
    (tmp_path / "data.bin").unlink()
    load[2, 128](fs, out)
    with pytest.raises(FileNotFoundError, match=r"data\.bin"):
        fs.synchronize()
    fs.close()
    with pytest.raises(ValueError, match="closed"):
        load[2, 128](fs, out)


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["numba", "cupy", "torch", "handle"])
def test_a_launch_takes_each_librarys_arrays_and_streams(fs, tmp_path, library):
    data = make_file(tmp_path / "data.bin", 8 * 4096)
    if library == "numba":
        out, stream = cuda.device_array((8, 4096), np.uint8), cuda.stream()
    elif library == "torch":
        torch = pytest.importorskip("torch")
        out, stream = torch.empty((8, 4096), dtype=torch.uint8, device="cuda"), torch.cuda.Stream()
    else:
        cupy = pytest.importorskip("cupy")
        out, stream = cupy.empty((8, 4096), np.uint8), cupy.cuda.Stream(non_blocking=True)
    fs.launch(load, 2, 128, fs, out, stream=stream.ptr if library == "handle" else stream, wait=False)
    fs.synchronize()
    assert cuda.as_cuda_array(out).copy_to_host().tobytes() == data.tobytes()


@pytest.mark.gpu
def test_a_launch_that_does_not_wait_can_be_captured_in_a_graph(fs, tmp_path):
    cupy = pytest.importorskip("cupy")
    out, stream = cupy.zeros((8, 4096), np.uint8), cupy.cuda.Stream(non_blocking=True)
    make_file(tmp_path / "data.bin", out.size)
    fs.launch(load, 2, 128, fs, out)
    stream.begin_capture()
    fs.launch(load, 2, 128, fs, out, stream=stream, wait=False)
    graph = stream.end_capture()
    for seed in (1, 2):
        data = make_file(tmp_path / "data.bin", out.size, seed)
        graph.launch(stream)
        fs.synchronize()
        assert out.get().tobytes() == data.tobytes()


@pytest.mark.gpu
def test_a_simulated_mount_is_refused_by_a_real_launch(mount):
    with pytest.raises(ValueError, match="not on the current GPU"):
        load[1, 32](mount(seed=0), np.zeros((1, 1), np.uint8))


def test_threads_share_a_mount(fs, tmp_path):
    files = {f"f{index}": make_file(tmp_path / f"f{index}", 9000, index).tobytes() for index in range(6)}
    barrier = threading.Barrier(len(files))

    def read(name):
        barrier.wait()
        with fs.open(name) as file:
            return gread_one(fs, file.fd, 0, 9000)

    with fs.open("f0") as first:
        gread_one(fs, first.fd, 0, 1)
    with ThreadPoolExecutor(len(files)) as pool:
        assert list(pool.map(read, files)) == list(files.values())


def test_an_error_that_nobody_collected_is_raised_by_close(mount):
    fs = mount()
    gread_one(fs, 0, 0, 1, check=False)
    with pytest.raises(OSError, match="not open"):
        fs.close()
    fs.close()
    with pytest.raises(ValueError, match="the mount is closed"):
        fs.stats()


def test_a_closed_file_has_no_descriptor(fs, tmp_path):
    (tmp_path / "f").touch()
    with fs.open("f", "rb") as file:
        assert (file.name, file.closed, file.size) == ("f", False, 0)
    file.close()
    assert "closed" in repr(file)
    with pytest.raises(ValueError, match="closed"):
        _ = file.fd


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"root": "no such folder"}, FileNotFoundError, "mount a folder that exists.*no such folder"),
        ({"root": __file__}, NotADirectoryError, "open its files by their paths.*test_mount"),
        ({"cache_size": "lots"}, ValueError, 'cache_size must be .*"4GiB"'),
        ({"cache_size": 4096 * 63}, ValueError, "64 pages, which is 256 KiB"),
        ({"cache_size": 1.5}, TypeError, "whole number"),
        ({"page_size": 3000}, ValueError, "power of two"),
        ({"page_size": "4MiB"}, ValueError, "power of two"),
        ({"workers": 0}, ValueError, "workers must be from 1"),
        ({"max_open": 1 << 30}, ValueError, "max_open must be from 1"),
        ({"timeout": float("inf")}, ValueError, "finite"),
        ({"timeout": None}, TypeError, "timeout is a number of seconds"),
        ({"device": "cpu"}, ValueError, "device must be"),
        ({"device": 99}, ValueError, "no GPU 99"),
    ],
)
def test_a_bad_setting_is_named(options, error, words):
    with pytest.raises(error, match=words):
        gpufs.mount(**options)


@pytest.mark.parametrize(
    ("failing", "error", "words"), [("allocate", MemoryError, "lower cache_size"), ("share", OSError, "ulimit")]
)
def test_memory_that_cannot_be_had_is_explained_and_leaks_nothing(monkeypatch, failing, error, words):
    def refuse(*args):
        raise MemoryError("out of memory")

    gpufs.mount(cache_size="1MiB").close()
    monkeypatch.setattr(Gpu if ON_GPU else Simulator, failing, refuse)
    with pytest.raises(error, match=f"MiB .*{words}"):
        gpufs.mount(cache_size="1MiB")
    targets = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
    assert not [target for target in targets if "memfd:gpufs" in target]


@pytest.mark.gpu
def test_a_mount_works_after_a_reset_has_ended_the_kernels_that_an_earlier_one_loaded(tmp_path):
    (tmp_path / "f").write_bytes(b"abc")
    program = """if True:
        import sys, gpufs, numpy
        from cuda.bindings import driver

        for _ in range(2):
            with gpufs.mount(sys.argv[1], cache_size="1MiB") as fs, fs.open("f") as file:
                file.read(buffer := numpy.zeros(3, "uint8"), 0)
            print(buffer.tobytes().decode(), int(driver.cuDevicePrimaryCtxReset(0)[0]))
    """
    assert subprocess.check_output(**python(program, tmp_path), timeout=100).split() == ["abc", "0"] * 2


def test_bad_launches_are_refused_before_they_run(fs):
    with pytest.raises(ValueError, match="multiple of 32"):
        fs.launch(read_ranges, 1, 48)
    with pytest.raises(TypeError, match="grid must be a whole number"):
        fs.launch(read_ranges, 2.5, 32)
    with pytest.raises(TypeError, match=r"@cuda\.jit"):
        fs.launch(print, 1, 32)
    for misplaced in [(read_ranges, fs, 0), (1, 32, read_ranges)]:
        with pytest.raises(TypeError, match=r"the call is fs\.launch\(kernel, grid, block"):
            fs.launch(*misplaced)
    with pytest.raises(FileNotFoundError, match="invalidate"):
        fs.invalidate("missing")
    assert read_by_name(fs, ["missing"], 1) == [-errno.ENOENT]


def test_a_beginners_mistake_is_told_what_to_do(fs, tmp_path):
    np.save(tmp_path / "a.npy", np.zeros(4))
    with fs.open("out", "w") as written:
        for mistake, error, words in [
            (lambda: fs.open(f"{tmp_path.name}/a.npy"), FileNotFoundError, "under the mount's root"),
            (lambda: fs.open("a.npy", O_RDONLY), TypeError, 'mode is text such as "r"'),
            (lambda: fs.open("a.npy", flags="r"), TypeError, "flags is a number such as"),
            (lambda: fs.open("a.npy", flags=os.O_APPEND), OSError, "to append, call gappend"),
            (lambda: fs.array("a.npy", np.float64), TypeError, "give a dtype or a shape by keyword"),
            (lambda: fs.array("a.npy", "r+"), ValueError, "give a mode or a dtype by keyword"),
            (lambda: gread_one(fs, written.fd, 0, 1), OSError, "a read O_RDONLY or O_RDWR"),
            (lambda: fs.stats() - 1, TypeError, "unsupported operand"),
        ]:
            with pytest.raises(error, match=words):
                mistake()


@pytest.mark.parametrize(("readonly", "share"), [(True, 0.074), (False, 0.2)])
@pytest.mark.parametrize("page_size", ["2KiB", "4KiB", "128KiB", "2MiB"])
@pytest.mark.parametrize("cache_size", ["256MiB", "64GiB"])
def test_memory_beside_the_cache_stays_small(cache_size, page_size, readonly, share):
    settings = check_settings(cache_size, page_size, readonly, 16, 30, 16384, False, verify=False)
    assert settings.geometry.pinned_bytes <= 128 << 20
    assert sum(bookkeeping(settings).values()) <= share * settings.cache_bytes
