"""`gpufs build`. The device library's own compile is the one that every test of a kernel relies on."""

import re
import subprocess
import sys
import types
from pathlib import Path

import pytest
from support import environment
from typer.testing import CliRunner

import rpc_server
from gpufs.cli import app, build
from gpufs.cuda import compiler, library, toolchain
from rpc_server.control.prebuild import OCCASIONAL

# What a server does before it uses each kind of store. It prints how many functions that compiled.
USE_EVERY_STORE = """
from numba.core import event
with event.install_recorder("numba:compile") as compiles:
    from rpc_server.data.precompile import compile_all
    from rpc_server.stores.composite import registry
    from rpc_server.stores.remote.blocks import BlockCache
    from rpc_server.stores.volume import store
    from rpc_server.wire.checksums import count_sound
    compile_all()
    store._precompile()
    BlockCache(1 << 20, 4096)
    count_sound(0, 0, 0, 0, 0)
print(len(compiles.buffer))
"""


def gpufs_build(*arguments):
    result = CliRunner().invoke(app, ["build", *arguments])
    return result.exit_code, " ".join(re.sub(r"\x1b\[[\d;]*m|│", "", result.output).split())


@pytest.fixture
def targets(monkeypatch):
    """Record what is asked of the device library, and compile nothing."""
    asked = []
    monkeypatch.setattr(library, "file", lambda name, target: asked.append(target))
    monkeypatch.setattr(library, "integrity_file", lambda target: None)
    monkeypatch.setattr(build, "_compile_for_triton", lambda targets: None)
    return asked


@pytest.fixture
def no_server(monkeypatch):
    monkeypatch.setattr(build, "server_command", lambda module: ["true"])


def test_a_server_compiles_nothing_after_it(targets):
    assert gpufs_build("--arch", "sm_90")[0] == 0
    assert int(subprocess.check_output([sys.executable, "-c", USE_EVERY_STORE], env=environment())) == 0


def test_it_knows_every_module_of_the_server_that_has_compiled_code():
    root, decorator = Path(rpc_server.__file__).parent, r"(?m)^@(native\.)?(compiled|brief|transfer_function)$"
    paths = [path.relative_to(root) for path in root.rglob("*.py") if re.search(decorator, path.read_text())]
    names = {".".join(["rpc_server", *path.with_suffix("").parts]) for path in paths if path.parts[0] != "data"}
    assert names == {*OCCASIONAL, "rpc_server.wire.native"}


def test_it_builds_each_named_architecture_once(targets, no_server):
    status, output = gpufs_build("--arch", "sm_90a", "--arch", "8.0", "sm_90", "sm_86")
    assert (status, targets) == (0, [(9, 0), (8, 0), (8, 6)])
    assert output.endswith("for sm_90, sm_80, sm_86")


def test_by_default_it_builds_for_the_gpus_here(targets, no_server, monkeypatch):
    gpus = [types.SimpleNamespace(compute_capability=capability) for capability in [(9, 0), (7, 5), (9, 0)]]
    monkeypatch.setattr(build, "cuda", types.SimpleNamespace(is_available=lambda: True, gpus=gpus))
    assert (gpufs_build()[0], targets) == (0, [(9, 0), (7, 5)])


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([], 2, "there is no GPU here, so name one"),
        (["--arch", "hopper"], 2, "not 'hopper'"),
        (["--arch", "sm_61"], 2, "needs sm_70 or later, not sm_61"),
        (["--arch", "sm_90", "sm_99"], 1, "cannot compile for sm_99"),
    ],
)
def test_bad_input_is_refused_before_any_work(targets, monkeypatch, arguments, status, message):
    monkeypatch.setattr(build.cuda, "is_available", lambda: False)
    result = gpufs_build(*arguments)
    assert (result[0], targets) == (status, [])
    assert message in result[1]


def test_it_builds_tritons_objects_with_no_gpu(no_server, monkeypatch, tmp_path):
    objects = pytest.importorskip("gpufs.triton.objects")
    files = {compiler.PRIMITIVES: compiler._compile_primitives((9, 0)), compiler.RUNTIME: b"", compiler.KERNELS: b""}
    for name, contents in files.items():
        (tmp_path / name).write_bytes(contents)
    monkeypatch.setattr(library, "file", lambda name, target: tmp_path / name)
    monkeypatch.setattr(library, "integrity_file", lambda target: None)
    monkeypatch.setattr(objects, "folder", objects.folder.__wrapped__)
    monkeypatch.setenv("GPUFS_CACHE_DIR", str(tmp_path / "cache"))
    assert gpufs_build("--arch", "sm_90")[0] == 0
    [cubin] = tmp_path.glob(f"cache/triton-sm_90-*/{objects.CUBIN}")
    assert b"gpufs_triton_gather" in cubin.read_bytes()


@pytest.mark.parametrize(("missing", "is_noted"), [("triton", False), ("gpufs.triton", True)])
def test_it_goes_on_without_a_triton_that_it_can_use(no_server, monkeypatch, missing, is_noted):
    pytest.importorskip("triton")
    monkeypatch.setattr(library, "file", lambda name, target: None)
    monkeypatch.setattr(library, "integrity_file", lambda target: None)
    monkeypatch.setitem(sys.modules, missing, None)
    status, output = gpufs_build("--arch", "sm_90")
    assert (status, "leaving out gpufs.triton" in output) == (0, is_noted)


def test_with_no_compilers_it_says_what_to_install_and_claims_no_gpu(targets, monkeypatch):
    def absent():
        raise RuntimeError("libnvvm.so was not found")

    monkeypatch.setattr(toolchain.nvvm, "version", absent)
    status, output = gpufs_build("--arch", "sm_90")
    assert (status, targets) == (1, [])
    assert "cannot find CUDA's compiler libraries" in output
    assert "gpufs[cu13]" in output
    assert "GPU" not in output


def test_it_fails_if_the_cache_cannot_be_written(targets, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("GPUFS_CACHE_DIR", str(tmp_path / "file" / "cache"))
    status, output = gpufs_build("--arch", "sm_90")
    assert (status, targets) == (1, [])
    assert "set GPUFS_CACHE_DIR" in output


def test_it_fails_if_the_servers_compile_does(targets, monkeypatch):
    monkeypatch.setattr(build, "server_command", lambda module: ["false"])
    assert gpufs_build("--arch", "sm_90") == (1, "gpufs build: the server's compile ended with status 1")
