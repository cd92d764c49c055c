"""A driver for Triton that compiles for an H100, and records its launches in place of making them."""

import contextlib
from types import SimpleNamespace

import pytest
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

import gpufs
from gpufs.cuda.target import H100, compiling_for

DEVICE = 99  # Triton keeps compiled kernels by device, and these must not be taken for a real GPU's.
SHARED_BYTES = 227 << 10


class AbsentGpu:
    def __init__(self):
        self.launches = []  # The arguments of each.
        self.on_launch = lambda: None
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": SHARED_BYTES},
            load_binary=lambda *given: (None, None, 64, 0, 1024),  # With no module, no driver ever unloads it.
        )

    def get_current_device(self):
        return DEVICE

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def launcher_cls(self, source, metadata):
        """A kernel keeps its launcher from one test to the next."""

        def launch(*given):
            driver.active.launches.append(given[-len(source.signature) :])
            driver.active.on_launch()

        return launch


@contextlib.contextmanager
def in_place_of_the_driver():
    """Give Triton an `AbsentGpu`, and let simulated mounts pass for mounts on it."""
    gpu = AbsentGpu()
    with pytest.MonkeyPatch.context() as patch, compiling_for(H100):
        patch.setattr(driver, "_active", gpu)
        patch.setattr(gpufs.Mount, "device", DEVICE)
        yield gpu
