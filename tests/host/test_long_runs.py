"""The soak, and compute-sanitizer. Give `--long`, on a GPU that nothing else uses; without it the soak is brief."""

import contextlib
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
import servers
import soak
from cuda.bindings import driver
from manual import ROOT
from numba import cuda
from support import ON_GPU, environment

from gpufs.cuda.gpu import checked

SOAK_S = 180
MIB = 1 << 20


def gpu_bytes_used():
    if not ON_GPU:
        return 0
    cuda.current_context()
    status, free, total = driver.cuMemGetInfo()
    checked((status,))
    return total - free


@pytest.mark.timeout(SOAK_S + 300)
def test_two_processes_stay_exact_and_their_memory_flat(serve, tmp_path, request):
    server, samples = serve(), []
    with contextlib.ExitStack() as stack:
        commands = ([sys.executable, "-W", "ignore", soak.__file__, server.address, number] for number in "01")
        options = {"env": environment(), "stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        clients = [stack.enter_context(subprocess.Popen(command, **options)) for command in commands]
        firsts = [client.stdout.readline() for client in clients]
        for _ in range(SOAK_S if request.config.option.long else 0):
            time.sleep(1)
            resident = [servers.resident_bytes(process.pid) for process in (server, *clients)]
            samples.append([*resident, gpu_bytes_used(), *servers.holdings(server.pid)])
        lines = [first + client.communicate(timeout=100)[0] for first, client in zip(firsts, clients, strict=True)]
    assert [client.returncode for client in clients] == [0, 0]
    rounds, operations = zip(*(map(int, text.splitlines()[-1].split()) for text in lines), strict=True)
    stripes = [soak.stripe(index, rounds[index % 2]) for index in range(soak.STRIPES)]
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"striped": b"".join(stripes)}
    if samples:
        _, middle, last = (np.median(third, axis=0) for third in np.array_split(samples, 3))
        print(f"{sum(operations):,} calls, {server.stat()['requests']:,} requests; from {middle} to {last}")
        assert (last - middle <= [MIB, MIB, MIB, 0, 16, 4, 0]).all()


@pytest.mark.gpu
@pytest.mark.timeout(600)
@pytest.mark.parametrize("work", ["a round of the soak", "tests"])
def test_memcheck_finds_nothing(serve, request, work):
    if not request.config.option.long:
        pytest.skip("give --long")
    tests = [f"tests/{name}.py" for name in ("device/files/test_views", "host/test_pins", "host/test_killed_server")]
    program = ["-m", "pytest", "-q", *tests] if work == "tests" else [soak.__file__, serve().address, "0"]
    tool = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
    checks = "--tool=memcheck", "--error-exitcode=9", "--report-api-errors=no", "--target-processes=application-only"
    options = {"cwd": ROOT, "env": environment(), "stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "text": True}
    result = subprocess.run([tool, *checks, sys.executable, *program], **options, timeout=550)
    print(result.stdout[-3000:])
    assert (result.returncode, "ERROR SUMMARY: 0 errors" in result.stdout) == (0, True)
