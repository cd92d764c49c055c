"""The PyTorch extension: its kernel links everywhere, and where there is a GPU it is built and matches PyTorch."""

import ctypes
import shutil
import sys

import pytest
from building import build_shared, find_nvcc, run
from manual import ROOT
from support import environment

FOLDER = ROOT / "examples/extension"


def test_its_kernel_compiles_and_links_with_no_gpu(tmp_path):
    ctypes.CDLL(build_shared([FOLDER / "pool.cu"], tmp_path))


@pytest.mark.gpu
def test_it_builds_and_matches_pytorch(torch_for_device, tmp_path):
    find_nvcc()
    copy = shutil.copytree(FOLDER, tmp_path / "extension", ignore=shutil.ignore_patterns("build", "*.so"))
    run(sys.executable, "setup.py", "build_ext", "--inplace", cwd=copy, env=environment())
    assert run(sys.executable, "pooled.py", cwd=copy, env=environment()).count(": ok") == 5
