"""The bare CRCs, against known answers and ISA-L.

In `vectors.json`, `published` marks the answers that come from a standard or a public test, which `source` names.
"""

import json
from pathlib import Path

import isal
import numpy as np
import pytest
from protected import WIDTHS, Scattered, any_guard, on_device
from support import random_bytes, scaled

from gpufs import integrity

VECTORS = json.loads(Path(__file__).with_name("vectors.json").read_text())
CRCS = {"crc16-t10dif": integrity.crc16, "crc32c": integrity.crc32c, "crc64-nvme": integrity.crc64}


def spelled_out(given):
    if "hex" in given:
        return np.frombuffer(bytes.fromhex(given["hex"]), np.uint8)
    index = np.arange(given["length"])
    patterns = {"zeros": 0 * index, "ones": 0 * index + 0xFF, "incrementing": index}
    return (given["start"] - index if given["pattern"] == "decrementing" else patterns[given["pattern"]]).astype(
        np.uint8
    )


def test_all_40_known_answers():
    found = [
        CRCS[known["algorithm"]](on_device(spelled_out(known["input"])), int(known["seed"], 16)) for known in VECTORS
    ]
    assert found == [int(known["expected"], 16) for known in VECTORS]
    assert len(found) == 40


@any_guard
def test_any_length_alignment_and_seed_agrees_with_isal(guard):
    random, data = np.random.default_rng(1), random_bytes(2100)
    there, ones = on_device(data), 256 ** WIDTHS[guard][0] - 1
    lengths = scaled([1, 2, 7, 15, 16, 17, 496, 511, 512, 513, 1025, 2000], range(1, 1100))
    for number, length in enumerate(lengths):
        for start in scaled({0, 15, number % 16}, {0, 15, number % 16, number // 16 % 16}):
            seed = [0, ones, int.from_bytes(random.bytes(8)) & ones][random.integers(3)]
            found = getattr(integrity, guard)(there[start : start + length], seed)
            assert found == getattr(isal, guard)(data[start : start + length], seed), (start, length, seed)


@any_guard
@pytest.mark.parametrize("size_bytes", scaled([16385, 100_003], [16385, 100_003, 1 << 24, 300_000_007]))
def test_long_data_is_shared_among_warps(guard, size_bytes):
    data = random_bytes(size_bytes)
    assert getattr(integrity, guard)(on_device(data)[3:], 0xBEEF) == getattr(isal, guard)(data[3:], 0xBEEF)
    assert getattr(integrity, guard)(data) == getattr(isal, guard)(data)


@any_guard
def test_a_list_counts_as_its_bytes_end_to_end(guard):
    data, crc = random_bytes(scaled(40_000, 4_000_000)), getattr(integrity, guard)
    cuts = [0, 0, 1, 2, 2, len(data), *np.random.default_rng(2).integers(len(data), size=scaled(8, 2000))]
    segments = Scattered(data, cuts).segments
    assert crc(segments) == crc(tuple(segments[7:]), crc(segments[:7])) == getattr(isal, guard)(data)
    assert crc([], 5) == crc([b"", b""], 5) == 5


def test_an_array_of_any_dtype_or_shape_counts_as_its_bytes():
    data = random_bytes(96)
    forms = on_device(data.view(np.float32).reshape(2, 3, 4)), bytes(data), bytearray(data), memoryview(data)
    assert {integrity.crc32c(form) for form in forms} == {isal.crc32c(data)}
