"""Reading a file that another process keeps cutting short and writing back."""

import random
import subprocess
import sys
import time

from by_hand import expected, scattered

TRUNCATOR = """
import os, random, sys, time
fd, cold = os.open(sys.argv[1], os.O_RDWR), sys.argv[2] == "True"
data = os.read(fd, 1 << 20)
while True:
    if cold:
        os.fdatasync(fd)
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
    time.sleep(random.random() * 0.001 if cold else 0.03)
    cut = random.randrange(len(data))
    os.ftruncate(fd, cut)
    time.sleep(random.choice([0, 0.002]))
    os.pwrite(fd, data[cut:], cut)
"""


def read_amid_truncations(client, inode, path, data, done, *, cold=False):
    """Until `done(totals)`, every row must be the start of what `data`, which has no zeros, holds there."""
    rng, deadline = random.Random(0), time.monotonic() + 120
    with subprocess.Popen([sys.executable, "-c", TRUNCATOR, path, str(cold)]) as truncator:
        try:
            while not done(client.call("totals")):
                assert time.monotonic() < deadline, client.call("totals")
                requests = [scattered(rng, inode, len(data)) for _ in range(client.geometry.slots)]
                for _ in range(10):
                    for index, extents in enumerate(requests):
                        client.send(extents, index)
                    for index, extents in enumerate(requests):
                        assert all(map(bytes.startswith, expected(data, extents), client.receive(extents, index)))
        finally:
            truncator.kill()
