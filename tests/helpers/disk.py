"""Files that the host's page cache does not hold."""

import ctypes
import mmap
import os
import random

import numpy as np
import pytest
from by_hand import expected, scattered
from support import make_file


def cached_pages(path):
    """Whether each page of the file is in the host's page cache."""
    with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
        pages = np.zeros(-(-len(mapping) // mmap.PAGESIZE), np.uint8)
        start = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(mapping)))
        assert ctypes.CDLL(None).mincore(start, ctypes.c_size_t(len(mapping)), ctypes.c_void_p(pages.ctypes.data)) == 0
    return pages & 1 == 1


def evict(path):
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def make_cold_file(path, size, seed=0):
    data = make_file(path, size, seed)
    evict(path)
    if cached_pages(path).all():
        pytest.skip("the temporary folder is not on a disk")
    return data


def check_requests(client, requests, data):
    """Send the requests all at once, a slot each, and check their replies against `data`."""
    for index, extents in enumerate(requests):
        client.send(extents, index)
    for index, extents in enumerate(requests):
        assert client.receive(extents, index) == expected(data, extents)


def check_scattered(client, inode, data, seed=0):
    rng = random.Random(seed)
    check_requests(client, [scattered(rng, inode, len(data)) for _ in range(client.geometry.slots)], data)
