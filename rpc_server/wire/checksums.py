"""Making and checking the checksums of our own formats, on the host. `protocol.py` says what a checksum holds."""

from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types

from rpc_server.wire.linux import IS_ARM
from rpc_server.wire.native import Address, call_function, compiled, get, inner, operation, put
from rpc_server.wire.protocol import BLOCK_BYTES, CHECKSUM_BYTES

_POLYNOMIAL = 0x82F63B78  # CRC32C's, reflected.
_ONES = 0xFFFFFFFF
_ABREAST = 3  # The instruction takes three cycles, and one can start in each.
_WORD, _INT = ir.IntType(64), ir.IntType(32)


def _byte_table() -> np.ndarray:
    table = np.arange(256)
    for _ in range(8):
        table = (table >> 1) ^ ((table & 1) * _POLYNOMIAL)
    return table


_TABLE = _byte_table()


@inner
def step_by_table(state: int, word: int) -> int:
    for shift in range(0, 64, 8):
        state = (state >> 8) ^ _TABLE[(state ^ (word >> shift)) & 0xFF]
    return state


@operation(types.int64, types.int64, types.int64)
def _step_by_instruction(builder: Any, state: Any, word: Any) -> Any:
    kind, name = (_INT, "llvm.aarch64.crc32cx") if IS_ARM else (_WORD, "llvm.x86.sse42.crc32.64.64")
    return builder.zext(call_function(builder, name, kind, builder.trunc(state, kind), word), _WORD)


_step = _step_by_instruction if binding.get_host_cpu_features().get("crc" if IS_ARM else "sse4.2") else step_by_table


@operation(types.int64, types.int64)
def _big_endian(builder: Any, word: Any) -> Any:
    return builder.bswap(word)


@inner
def _guards(data: Address, blocks: int) -> tuple[int, int, int]:
    """The CRC32Cs of the next _ABREAST blocks. If there are fewer, the last one's is repeated."""
    second, third = min(blocks - 1, 1) * BLOCK_BYTES, min(blocks - 1, 2) * BLOCK_BYTES
    a = b = c = _ONES
    for word in range(data, data + BLOCK_BYTES, 8):
        a, b, c = _step(a, get(word)), _step(b, get(word + second)), _step(c, get(word + third))
    return a ^ _ONES, b ^ _ONES, c ^ _ONES


@inner
def _words(guard: int, tag: int, number: int) -> tuple[int, int]:
    return _big_endian((guard << 32) | (tag << 16)), _big_endian(number)


@compiled
def make_checksums(data: Address, blocks: int, checksums: Address, tag: int, first_number: int) -> None:
    """Write the checksums of consecutive whole blocks, which are numbered from `first_number`."""
    for start in range(0, blocks, _ABREAST):
        guards = _guards(data + start * BLOCK_BYTES, blocks - start)
        for block in range(start, min(start + _ABREAST, blocks)):
            first, second = _words(guards[block - start], tag, first_number + block)
            put(checksums + block * CHECKSUM_BYTES, first)
            put(checksums + block * CHECKSUM_BYTES + 8, second)


@compiled
def count_sound(data: Address, blocks: int, checksums: Address, tag: int, first_number: int) -> int:
    """How many blocks come before the first whose checksum is not what `make_checksums` would give."""
    for start in range(0, blocks, _ABREAST):
        guards = _guards(data + start * BLOCK_BYTES, blocks - start)
        for block in range(start, min(start + _ABREAST, blocks)):
            stored = get(checksums + block * CHECKSUM_BYTES), get(checksums + block * CHECKSUM_BYTES + 8)
            if stored != _words(guards[block - start], tag, first_number + block):
                return block
    return blocks
