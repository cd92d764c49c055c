"""The host's checksums are those that ISA-L's CRC32C gives."""

import struct

import isal
import numpy as np
import pytest
from support import random_bytes

from rpc_server.wire.checksums import count_sound, make_checksums, step_by_table
from rpc_server.wire.native import compiled


@pytest.mark.parametrize("blocks", [1, 2, 3, 7])
def test_checksums_hold_the_guard_the_tag_and_the_number(blocks):
    data, checksums = random_bytes((blocks, 4096)), np.zeros((blocks + 1, 16), np.uint8)
    make_checksums(data.ctypes.data, blocks, checksums.ctypes.data, 0xBEEF, 1 << 40)
    expected = [struct.pack(">IH2xQ", isal.crc32c(row), 0xBEEF, (1 << 40) + n) for n, row in enumerate(data)]
    assert list(map(bytes, checksums)) == [*expected, bytes(16)]
    assert count_sound(data.ctypes.data, blocks, checksums.ctypes.data, 0xBEEF, 1 << 40) == blocks
    for byte in range(16):
        spoilt = checksums.copy()
        spoilt[blocks - 1, byte] ^= 1
        assert count_sound(data.ctypes.data, blocks, spoilt.ctypes.data, 0xBEEF, 1 << 40) == blocks - 1


def test_a_processor_without_the_instruction_gets_the_same_crc():
    step, state = compiled(lambda state, word: step_by_table(state, word)), 0xFFFFFFFF
    for word in random_bytes(256).view(np.int64).tolist():
        state = step(state, word)
    assert state ^ 0xFFFFFFFF == isal.crc32c(random_bytes(256))
