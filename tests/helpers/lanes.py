"""One kernel in which each thread makes a lane call of its own, or none."""

import enum
from typing import NamedTuple

import numpy as np
from numba import cuda
from support import UNTOUCHED

from gpufs import gappend_lane, ggather, gprefetch, gread_row, gscatter, gwrite_row

_Op = enum.IntEnum("_Op", "GATHER SCATTER READ_ROW WRITE_ROW PREFETCH APPEND")
GLOBAL, SHARED, LOCAL = range(3)
SMALL_BYTES = 256  # The most that a shared or a local buffer holds, with its skew.
_THREADS = 64


@cuda.jit(device=True)
def _call(fs, op, handle, number, buf):
    if op == _Op.GATHER:
        return ggather(fs, handle, buf, number)
    if op == _Op.SCATTER:
        return gscatter(fs, handle, buf, number)
    if op == _Op.APPEND:
        return gappend_lane(fs, handle, buf)
    if op == _Op.READ_ROW:
        return gread_row(fs, handle, number, buf)
    return gwrite_row(fs, handle, number, buf)


@cuda.jit
def interpret(fs, rows, memory, results):
    thread = cuda.grid(1)
    shared = cuda.shared.array((_THREADS, SMALL_BYTES), np.uint8)
    local = cuda.local.array(SMALL_BYTES, np.uint8)
    if thread >= len(rows) or rows[thread, 0] == 0:
        return
    op, handle, number, space = rows[thread, 0], rows[thread, 1], rows[thread, 2], rows[thread, 3]
    given, skew = memory[rows[thread, 4] : rows[thread, 5]], rows[thread, 4] & 15
    if op == _Op.PREFETCH:
        results[thread] = gprefetch(fs, handle, number, rows[thread, 3])
        return
    buf = given
    if space != GLOBAL:
        buf = (local if space == LOCAL else shared[cuda.threadIdx.x])[skew : skew + len(given)]
        for at in range(len(given)):
            buf[at] = given[at]
    results[thread] = _call(fs, op, handle, number, buf)
    for at in range(0 if space == GLOBAL else len(given)):
        given[at] = buf[at]


class Call(NamedTuple):
    op: int = 0
    handle: int = 0
    number: int = 0
    space: int = GLOBAL
    buf: bytes = b""
    skew: int = 0


IDLE = Call()


def gather(fd, offset, length, space=GLOBAL, skew=0):
    return Call(_Op.GATHER, fd, offset, space, bytes([UNTOUCHED]) * length, skew)


def scatter(fd, offset, data, space=GLOBAL, skew=0):
    return Call(_Op.SCATTER, fd, offset, space, bytes(data), skew)


def append(fd, data, space=GLOBAL):
    return Call(_Op.APPEND, fd, 0, space, bytes(data))


def read_row(array, row, room, space=GLOBAL):
    return Call(_Op.READ_ROW, int(array), row, space, bytes([UNTOUCHED]) * room)


def write_row(array, row, data, space=GLOBAL):
    return Call(_Op.WRITE_ROW, int(array), row, space, bytes(data))


def prefetch(fd, offset, length):
    return Call(_Op.PREFETCH, fd, offset, length)


def run(fs, calls, *, check=True):
    """Give each call a thread. Returns their results, with bytes in place of a count of bytes read."""
    rows, layout = np.zeros((len(calls), 6), np.int64), bytearray()
    for row, call in zip(rows, calls, strict=True):
        layout += bytes(-len(layout) % 16 + call.skew) + call.buf
        row[:] = *call[:4], len(layout) - len(call.buf), len(layout)
    before = np.frombuffer(bytes(layout) + bytes(16), np.uint8)
    memory, results = before.copy(), np.zeros(len(calls), np.int64)
    fs.launch(interpret, -(-len(calls) // _THREADS), _THREADS, fs, rows, memory, results, check=check)
    answers = results.tolist()
    for index, (op, *_, start, end) in enumerate(rows):
        if op in (_Op.GATHER, _Op.READ_ROW):
            count = answers[index]
            answers[index] = count if count < 0 else memory[start : start + count].tobytes()
            memory[start : end if count < 0 else start + count] = UNTOUCHED
    assert (memory == before).all(), "a call wrote past what it returned"
    return answers
