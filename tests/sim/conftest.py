import pytest

from gpufs.sim import Simulator


@pytest.fixture
def simulator():
    """On virtual time, so that every test is the same on each run."""
    simulator = Simulator(actor=lambda: False)
    yield simulator
    simulator.close()


@pytest.fixture
def run(simulator):
    def run(kernel, *args, blocks=1, threads=32, shared_bytes=0):
        simulator.launch(kernel, (blocks, 1, 1), (threads, 1, 1), args, None, shared_bytes, True)

    return run
