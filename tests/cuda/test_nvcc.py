"""Code that nvcc builds: compiled, linked and loaded everywhere, and run where there is a GPU."""

import ctypes
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from building import architecture, build_shared, find_nvcc, run
from manual import FENCE, ROOT
from support import ON_GPU, environment, make_file

import gpufs
from gpufs.cuda import toolchain

SOURCES = [Path(__file__).with_name(name) for name in ("launch_every_call.cu", "launch_copy.cu")]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    library = ctypes.CDLL(build_shared(SOURCES, tmp_path_factory.mktemp("nvcc")))
    library.describe.restype = ctypes.c_char_p
    return library


def call(function, *args):
    """Call C with integers, CuPy arrays as pointers, and each tuple of words as a pointer and a count."""
    converted = []
    for value in args:
        if isinstance(value, tuple):
            converted += [(ctypes.c_int64 * len(value))(*value), ctypes.c_long(len(value))]
        else:
            converted.append(ctypes.c_long(value if isinstance(value, int) else value.data.ptr))
    return function(*converted)


def test_two_files_link_and_the_host_takes_only_the_right_words(built, mount, tmp_path, monkeypatch):
    if not ON_GPU:
        for module in ("gpufs.api.mount", "gpufs.api.array"):
            monkeypatch.setattr(sys.modules[module], "fields_for_gpu", lambda parts, *_, **__: parts.tables.fs)
    np.save(tmp_path / "t.npy", np.zeros((5, 3), np.float32))
    fs = mount(timeout_s=7)
    with fs.array("t.npy") as array:
        of_mount, of_array = gpufs.to_cpp(fs), gpufs.to_cpp(array)
    for words, element_bytes, expected in [
        (of_mount, 0, "7000000000 ns"),
        (of_array, 4, "5 rows, 15 elements, 7000000000 ns"),
        (of_array, 1, "5 rows, 60 elements, 7000000000 ns"),
        (of_array, 2, "dtype is not the T"),
        (of_array, 0, "a gpufs::Fs takes a mount"),
        (of_mount, 4, "a gpufs::Fs takes a mount"),
        ((of_mount[0] + 1, *of_mount[1:]), 0, "build it again"),
        ((), 0, "build it again"),
    ]:
        assert expected in call(built.describe, words, element_bytes).decode()


def test_only_what_is_open_on_the_current_gpu_has_words(mount, tmp_path):
    fs = mount(seed=0)
    array = fs.array("t.npy", mode="w+", dtype=np.int32, shape=(2, 2))
    for value in (array, fs):
        with pytest.raises(ValueError, match="not on the current GPU"):
            gpufs.to_cpp(value)
        value.close()
        with pytest.raises(ValueError, match="closed"):
            gpufs.to_cpp(value)
    with pytest.raises(TypeError, match="not int"):
        gpufs.to_cpp(3)


def test_an_architecture_is_named_where_there_is_no_gpu():
    find_nvcc()
    assert gpufs.get_libraries(architecture()) == gpufs.get_libraries(None if ON_GPU else "9.0")
    with pytest.raises(ValueError, match="sm_90"):
        gpufs.get_libraries("hopper" if ON_GPU else None)


def test_an_error_says_what_to_do_without_rdc_or_with_an_older_nvcc(tmp_path, monkeypatch):
    (tmp_path / "k.cu").write_text("#include <gpufs.cuh>\n")
    preprocess = find_nvcc(), "-arch=sm_90", "-E", tmp_path / "k.cu", "-o", tmp_path / "k.i"
    with pytest.raises(ChildProcessError, match="compile with -rdc=true"):
        run(*preprocess, f"-I{gpufs.get_include()}")
    major = toolchain.checked_versions((9, 0))[1][0]
    monkeypatch.setattr(toolchain, "checked_versions", lambda target: [(major, 99)] * 3)
    monkeypatch.setenv("GPUFS_CACHE_DIR", str(tmp_path))
    with pytest.raises(ChildProcessError, match=rf"nvcc must be {major}\.99 or a later .* pip install"):
        run(*preprocess, f"-I{gpufs.get_include()}", "-rdc=true")
    with pytest.raises(RuntimeError, match=rf"nvcc must be {major}\.99 .* it found .*{major}\.\d+ at /"):
        gpufs.get_libraries("sm_90")


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
def test_the_manuals_cmake_project_builds(tmp_path):
    blocks = FENCE.findall((ROOT / "notes/guide/kernels.md").read_text("utf-8"))
    [project] = [text for language, text in blocks if language == "cmake"]
    (tmp_path / "CMakeLists.txt").write_text(project.replace("90", architecture().removeprefix("sm_")))
    shutil.copy(SOURCES[1], tmp_path / "kernels.cu")
    choices = f"-DCMAKE_CUDA_COMPILER={find_nvcc()}", f"-DPython_EXECUTABLE={sys.executable}"
    run("cmake", "-B", "build", *choices, cwd=tmp_path, env=environment())
    run("cmake", "--build", "build", cwd=tmp_path, env=environment())
    assert ctypes.CDLL(tmp_path / "build/libkernels.so", os.RTLD_NOW).launch_copy


@pytest.mark.gpu
def test_every_call_does_what_pythons_does(built, fs, tmp_path, cupy):
    np.save(tmp_path / "t.npy", np.arange(40, dtype=np.int32).reshape(20, 2))
    (tmp_path / "old").touch()
    name, text, results = cupy.array(list(b"new\0"), np.uint8), cupy.zeros(21, np.uint8), cupy.full(19, -99)
    with fs.array("t.npy", mode="r+") as table:
        assert call(built.launch_every_call, gpufs.to_cpp(fs), gpufs.to_cpp(table), name, text, results) == 0
        fs.synchronize()
    assert results.tolist() == [0, 12, 12, 0, 13, 5, 0, 0, 2, 0, 0, 13, 13, 0, 0, 0, 2, 0, 1]
    assert text.get().tobytes().rstrip(b"\0").decode() == "Hello, World!é"
    assert np.load(tmp_path / "t.npy").tolist() == [[4 * row + 1, 2 * row + 1] for row in range(20)]


@pytest.mark.gpu
def test_cursors_read_their_elements(built, fs, tmp_path, cupy):
    random = np.random.default_rng(0)
    values, starts = random.integers(0, 1 << 30, 700_000, np.int32), random.integers(0, 699_000, 4096)
    np.save(tmp_path / "t.npy", values)
    arrays = cupy.array(starts), cupy.full(4096, 300, np.int32), cupy.zeros(4096, int)
    with fs.array("t.npy") as table:
        assert call(built.launch_of_array, gpufs.to_cpp(table), 4096, *arrays) == 0
        fs.synchronize()
    assert (arrays[-1].get() == values[starts[:, None] + np.arange(300)] @ np.arange(1, 301)).all()


@pytest.mark.gpu
@pytest.mark.parametrize("cache_bytes", [1 << 20, 64 << 20])
@pytest.mark.parametrize("part_bytes", [1024, 9001])
def test_the_largest_blocks_copy_a_file_and_a_close_waits_for_them(
    built, mount, tmp_path, cupy, cache_bytes, part_bytes
):
    fs, data = mount(cache_bytes=cache_bytes), make_file(tmp_path / "f", 16 * 32 * part_bytes)
    scratch, failures = cupy.zeros((2, data.size), np.uint8), cupy.zeros(1, np.int32)
    with fs.open("f") as source, fs.open("g", "w+") as target:
        for own in scratch:  # The second launch hits, if the cache is large.
            assert call(built.launch_copy, gpufs.to_cpp(fs), 16, source.fd, target.fd, own, failures) == 0
    assert (tmp_path / "g").read_bytes() == data.tobytes()
    fs.synchronize()
    assert failures.item() == 0
    assert (scratch.get() == data).all()
