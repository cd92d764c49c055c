"""Reading a file that another process keeps cutting short and writing back."""

import os
import random
import subprocess
import sys
import time
from array import array

from by_hand import expected, scattered

# Before each cut, and after each repair, it writes out the least size that the file will have until it next writes.
TRUNCATOR = """
import os, random, struct, sys, time
fd, cold = os.open(sys.argv[1], os.O_RDWR), sys.argv[2] == "True"
data = os.read(fd, 1 << 20)
while True:
    if cold:
        os.fdatasync(fd)
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
    time.sleep(random.random() * 0.001 if cold else 0.03)
    cut = random.randrange(len(data))
    os.write(1, struct.pack("q", cut))
    os.ftruncate(fd, cut)
    time.sleep(random.choice([0, 0.002]))
    os.pwrite(fd, data[cut:], cut)
    os.write(1, struct.pack("q", len(data)))
"""


def read_amid_truncations(client, inode, path, data, done, *, cold=False):
    """Read until a row has come short and `done(totals)`. `data`, which has no zeros, is the whole file.

    Each row must be the start of what `data` holds there, and have all that the file kept throughout its request.
    """
    rng, deadline = random.Random(0), time.monotonic() + 120
    sizes, any_short = [len(data)], False
    command = [sys.executable, "-I", "-S", "-c", TRUNCATOR, path, str(cold)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0) as truncator:
        os.set_blocking(truncator.stdout.fileno(), False)
        try:
            while not (any_short and done(client.call("totals"))):
                assert time.monotonic() < deadline, client.call("totals")
                requests = [scattered(rng, inode, len(data)) for _ in range(client.geometry.slots)]
                extents = [extent for request in requests for extent in request]
                whole = expected(data, extents)
                for _ in range(10):
                    for index, request in enumerate(requests):
                        client.send(request, index)
                    rows = [row for index, request in enumerate(requests) for row in client.receive(request, index)]
                    sizes = [sizes[-1], *array("q", truncator.stdout.read() or b"")]
                    assert all(map(bytes.startswith, whole, rows)), "a row has a wrong byte"
                    assert all(map(bytes.startswith, rows, expected(data[: min(sizes)], extents))), "a row is too short"
                    any_short |= rows != whole
        finally:
            truncator.kill()
