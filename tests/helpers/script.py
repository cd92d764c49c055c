"""One kernel that makes any list of calls, since each distinct kernel costs a compile on a GPU.

The functions named after calls only describe them; `run` and `run_warps` make them. A warp has a current descriptor,
`OPENED`, which is what its latest open returned, and a current view, which is what its latest map returned.
"""

import enum
import os
from typing import NamedTuple

import numpy as np
from numba import cuda
from support import UNTOUCHED

from gpufs import (
    O_RDONLY,
    PROT_READ,
    gappend,
    gclose,
    gfsize,
    gfsync,
    gftruncate,
    glistdir,
    gmkdir,
    gmmap,
    gmsync,
    gmunmap,
    gopen,
    gread,
    grename,
    gunlink,
    gwrite,
)

OPENED = 1 << 40
PAGE = 4096
SMALLEST_CACHE = 64 * PAGE

_Op = enum.IntEnum(
    "_Op",
    "OPEN CLOSE READ WRITE APPEND SIZE FSYNC TRUNCATE UNLINK RENAME MKDIR LISTDIR MAP LOAD STORE MSYNC UNMAP SWAP",
)


@cuda.jit(device=True)
def _copy(target, source):
    count = min(len(target), len(source))
    for index in range(cuda.laneid, count, 32):
        target[index] = source[index]
    cuda.syncwarp()
    return count


@cuda.jit
def interpret(fs, rows, memory, results):
    warp = cuda.grid(1) // 32
    if warp >= len(rows):
        return
    opened = -1
    view = spare = memory[:1]
    for step in range(rows.shape[1]):
        row = rows[warp, step]
        op, fd, number = row[0], opened if row[1] == OPENED else row[1], row[2]
        path, buf = memory[row[5] : row[6]], memory[row[7] : row[8]]
        result = 0
        if op == _Op.OPEN:
            result = opened = gopen(fs, path, number)
        elif op == _Op.CLOSE:
            result = gclose(fs, fd)
        elif op == _Op.READ:
            result = gread(fs, fd, buf, number)
        elif op == _Op.WRITE:
            result = gwrite(fs, fd, buf, number)
        elif op == _Op.APPEND:
            result = gappend(fs, fd, buf)
        elif op == _Op.SIZE:
            result = gfsize(fs, fd)
        elif op == _Op.FSYNC:
            result = gfsync(fs, fd)
        elif op == _Op.TRUNCATE:
            result = gftruncate(fs, fd, number)
        elif op == _Op.UNLINK:
            result = gunlink(fs, path)
        elif op == _Op.RENAME:
            result = grename(fs, path, buf)
        elif op == _Op.MKDIR:
            result = gmkdir(fs, path)
        elif op == _Op.LISTDIR:
            result = glistdir(fs, path, number, buf)
        elif op == _Op.MAP:
            view, result = gmmap(fs, fd, number, row[3], row[4])
        elif op == _Op.LOAD:
            result = _copy(buf, view)
        elif op == _Op.STORE:
            result = _copy(view[number:], buf)
        elif op == _Op.MSYNC:
            result = gmsync(fs, view)
        elif op == _Op.UNMAP:
            result = gmunmap(fs, view)
        elif op == _Op.SWAP:
            view, spare = spare, view
        results[warp, step] = result


class Call(NamedTuple):
    op: int
    fd: int = 0
    number: int = 0
    nbytes: int = 0
    prot: int = 0
    path: str = ""
    buf: bytes = b""
    skew: int = 0


def _room(length):
    return bytes([UNTOUCHED]) * length


def open(path, flags=O_RDONLY):
    return Call(_Op.OPEN, number=flags, path=path)


def close(fd=OPENED):
    return Call(_Op.CLOSE, fd)


def read(length, offset=0, fd=OPENED):
    return Call(_Op.READ, fd, offset, buf=_room(length))


def write(data, offset=0, fd=OPENED, skew=0):
    return Call(_Op.WRITE, fd, offset, buf=bytes(data), skew=skew)


def append(data, fd=OPENED):
    return Call(_Op.APPEND, fd, buf=bytes(data))


def size(fd=OPENED):
    return Call(_Op.SIZE, fd)


def fsync(fd=OPENED):
    return Call(_Op.FSYNC, fd)


def truncate(new_size, fd=OPENED):
    return Call(_Op.TRUNCATE, fd, new_size)


def unlink(path):
    return Call(_Op.UNLINK, path=path)


def rename(old, new):
    return Call(_Op.RENAME, path=old, buf=os.fsencode(new))


def mkdir(path):
    return Call(_Op.MKDIR, path=path)


def listdir(path, index=0, room=256):
    return Call(_Op.LISTDIR, number=index, path=path, buf=_room(room))


def mmap(nbytes, offset=0, prot=PROT_READ, fd=OPENED):
    return Call(_Op.MAP, fd, offset, nbytes, prot)


def load():
    return Call(_Op.LOAD, buf=_room(PAGE))


def store(data, index=0):
    return Call(_Op.STORE, number=index, buf=bytes(data))


def msync():
    return Call(_Op.MSYNC)


def munmap():
    return Call(_Op.UNMAP)


def swap_views():
    """Exchange the current view with a spare one. Both begin as an array that is no view."""
    return Call(_Op.SWAP)


def _place(memory, data, skew=0):
    memory += bytes(16 - len(memory) % 16 + skew) + data
    return len(memory) - len(data), len(memory)


def _answer(call, buf, result):
    if result < 0 or call.op not in (_Op.READ, _Op.LOAD, _Op.LISTDIR):
        return result
    rest = buf[result:]
    if call.op == _Op.LISTDIR:
        assert rest[0] == 0, "a name has no NUL"
        rest = rest[1:]
    assert rest == _room(len(rest)), "a call wrote past what it returned"
    return buf[:result]


def run_warps(fs, scripts, *, check=True):
    """Give each list of calls a warp. Returns their results, with bytes in place of a count of bytes delivered."""
    rows = np.zeros((len(scripts), max(map(len, scripts)), 9), np.int64)
    layout = bytearray()
    for warp, calls in enumerate(scripts):
        for step, call in enumerate(calls):
            rows[warp, step] = *call[:5], *_place(layout, os.fsencode(call.path)), *_place(layout, call.buf, call.skew)
    memory, results = np.frombuffer(layout, np.uint8), np.zeros(rows.shape[:2], np.int64)
    fs.launch(interpret, -(-len(scripts) // 8), 32 * min(len(scripts), 8), fs, rows, memory, results, check=check)
    return [
        [
            _answer(call, memory[row[7] : row[8]].tobytes(), int(result))
            for call, row, result in zip(calls, rows[warp], results[warp], strict=False)
        ]
        for warp, calls in enumerate(scripts)
    ]


def run(fs, *calls, check=True):
    return run_warps(fs, [calls], check=check)[0]


def run_on(fs, path, flags, *calls):
    """Make the calls between an open and a close, which must both succeed."""
    fd, *results, closed = run(fs, open(path, flags), *calls, close())
    assert (min(fd, 0), closed) == (0, 0)
    return results


def contents(fs, path, flags=O_RDONLY, most=1 << 16):
    return run_on(fs, path, flags, read(most))[0]


def take_error(fs):
    """The error that kernels left for the host, if any."""
    try:
        fs.synchronize()
    except OSError as error:
        return error
    return None
