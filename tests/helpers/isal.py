"""ISA-L, the tests' oracle for CRCs and parity. `make isal` fetches it; GPUFS_ISAL may name another copy."""

import ctypes
import functools
import os
from pathlib import Path

import numpy as np
import pytest

_U16, _U32, _U64, _POINTER = ctypes.c_uint16, ctypes.c_uint32, ctypes.c_uint64, ctypes.c_void_p


@functools.cache
def _function(name, result, *arguments):
    for path in (os.environ.get("GPUFS_ISAL"), Path(__file__).parents[2] / ".venv/isal/lib/libisal.so", "libisal.so.2"):
        try:
            return ctypes.CFUNCTYPE(result, *arguments)((name, ctypes.CDLL(str(path))))
        except (OSError, AttributeError):
            continue
    (pytest.fail if os.environ.get("GPUFS_NEED_ISAL") else pytest.skip)(f"needs ISA-L's {name}; run `make isal`")


def crc16(data, seed=0):
    return _function("crc16_t10dif", _U16, _U16, _POINTER, _U64)(seed, bytes(data), len(bytes(data)))


def crc32c(data, seed=0):
    raw = _function("crc32_iscsi", _U32, _POINTER, ctypes.c_int, _U32)
    return raw(bytes(data), len(bytes(data)), seed ^ 0xFFFFFFFF) ^ 0xFFFFFFFF


def crc64(data, seed=0):
    return _function("crc64_rocksoft_refl", _U64, _U64, _POINTER, _U64)(seed, bytes(data), len(bytes(data)))


def parities(chunks, count):
    """Return P, or P and Q, of rows of bytes whose length is a multiple of 64."""
    rows, length = len(chunks) + count, len(chunks[0])
    memory = np.zeros(rows * length + 64, np.uint8)
    aligned = memory[-memory.ctypes.data % 64 :][: rows * length].reshape(rows, length)
    aligned[: len(chunks)] = chunks
    generate = _function("pq_gen" if count == 2 else "xor_gen", ctypes.c_int, ctypes.c_int, ctypes.c_int, _POINTER)
    assert generate(rows, length, (_POINTER * rows)(*(row.ctypes.data for row in aligned))) == 0
    return aligned[len(chunks) :]
