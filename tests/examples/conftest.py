import pytest
import servers
from support import ON_GPU, effort

from gpufs.api import devices


@pytest.fixture(autouse=True)
def _fork_servers(monkeypatch):
    """Each run of an example mounts anew, and a new Python takes a second to become a server."""
    monkeypatch.setattr(devices, "PrivateServer", effort(servers.fork_private, devices.PrivateServer))


@pytest.fixture
def torch_for_device(torch):
    if ON_GPU and not torch.cuda.is_available():
        pytest.skip("PyTorch is built without CUDA")
    return torch
