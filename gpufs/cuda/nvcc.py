"""The user's nvcc, which wraps the library's machine code in the object files that a host's linker takes."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from gpufs.cuda import compiler
from gpufs.cuda.toolchain import Version, dotted


class Nvcc(NamedTuple):
    version: Version
    path: str

    def wrap(self, cubin: Path, capability: compiler.Capability) -> bytes:
        """Return an object file that holds a relocatable cubin, and registers it as nvcc's own objects do."""
        with tempfile.TemporaryDirectory(prefix="gpufs-") as folder:
            shutil.copy(cubin, folder)  # nvcc hands paths to a shell.
            target = f"-arch={compiler.architecture(capability)}"
            _run(self.path, target, "-Xcompiler", "-fPIC", "-dc", cubin.name, "-o", "wrapped.o", cwd=folder)
            return Path(folder, "wrapped.o").read_bytes()


def requirement(assembler: Version) -> str:
    """Say which nvcc can link what NVRTC of this version made, and how to get a pair that fits."""
    version = dotted(assembler)
    return (
        f"gpufs compiles its library with CUDA {version}, so nvcc must be {version} or a later {assembler[0]}.x. "
        "Use such an nvcc, or have gpufs use the CUDA X.Y that nvcc --version shows: "
        "pip install 'gpufs[cuX]' 'cuda-toolkit==X.Y.*'"
    )


def find(assembler: Version) -> Nvcc:
    """Return the oldest nvcc that can link what this NVRTC made, since any later one can link its objects too."""
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda"]
    homes += [os.path.join(folder, "nvidia", f"cu{assembler[0]}") for folder in sys.path]
    names = [os.environ.get("CUDACXX") or "nvcc", "nvcc", *(os.path.join(home, "bin/nvcc") for home in homes if home)]
    paths = {os.path.abspath(path) for name in names if (path := shutil.which(name))}
    found = sorted(Nvcc(version, path) for path in paths if (version := _version(path)))
    for nvcc in found:
        if nvcc.version >= assembler and nvcc.version[0] == assembler[0]:
            return nvcc
    seen = ", ".join(f"{dotted(version)} at {path}" for version, path in found) or "none"
    raise RuntimeError(f"{requirement(assembler)}. On the PATH, in CUDA_HOME and in pip's packages it found {seen}.")


def _version(path: str) -> Version | None:
    release = re.search(
        r"release (\d+)\.(\d+)", subprocess.run([path, "--version"], capture_output=True, text=True).stdout
    )
    return (int(release[1]), int(release[2])) if release else None


def _run(*command: str, cwd: str) -> None:
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise RuntimeError(f"`{' '.join(command)}` failed:\n{done.stdout}{done.stderr}")
