"""Running a worker's jobs in an io_uring, by raw system calls. It needs Linux 5.6.

The submission queue has room for every job, so neither queue can overflow. Every completion posts the worker's eventfd.
"""

import contextlib
import ctypes
import mmap
import os
import struct
from collections.abc import Iterator
from enum import IntEnum

from rpc_server.data.worker_state import Job, Uring, Worker
from rpc_server.wire import libc
from rpc_server.wire.linux import syscall as _call
from rpc_server.wire.native import Address, address_of, c_memset, get, inner, load_32, put, store_32, word_at

_SETUP, _ENTER, _REGISTER = 425, 426, 427
_REGISTER_FILES, _REGISTER_EVENTFD = 2, 4
_OP_READ, _OP_FADVISE = 22, 24
_FEATURE_OF_5_6 = 1 << 3
_SUBMISSIONS_OFFSET = 0x10000000
_MASK_32 = (1 << 32) - 1
# Of struct io_uring_params: the submission queue's entries and the features; then the offsets of that queue's head,
# tail and array, and of the completion queue's head, tail and entries.
_PARAMETERS = struct.Struct("I16xI16x2I16xI12x2I12xI16x")


class _Submission(IntEnum):
    OP = 0
    FD = 4
    OFFSET = 8
    BUFFER = 16
    LENGTH = 24
    ADVICE = 28
    JOB = 32
    BYTES = 64


class _Completion(IntEnum):
    JOB = 0
    RESULT = 8
    BYTES = 16


def _register(ring_fd: int, kind: int, fd: int) -> None:
    argument = ctypes.c_int(fd)
    _call(_REGISTER, ring_fd, kind, ctypes.addressof(argument), 1)


@contextlib.contextmanager
def opened(worker: Address, job_count: int, kept_fd: int | None) -> Iterator[None]:
    """Give the worker a ring, or raise OSError. `kept_fd`'s file stays open until the ring's last job has ended."""
    with contextlib.ExitStack() as stack:
        parameters = ctypes.create_string_buffer(_PARAMETERS.size)
        fd = _call(_SETUP, job_count, ctypes.addressof(parameters))
        stack.callback(os.close, fd)
        entries, features, head, tail, array, done_head, done_tail, completions = _PARAMETERS.unpack(parameters.raw)
        if not features & _FEATURE_OF_5_6:
            raise OSError("this io_uring is too old")
        _call(_ENTER, fd, 0, 0, 0, 0, 0)  # A filter may forbid this call alone.
        _register(fd, _REGISTER_EVENTFD, word_at(worker + Worker.WAKE_FD).value)
        if kept_fd is not None:
            _register(fd, _REGISTER_FILES, kept_fd)
        ring_bytes = max(array + 4 * entries, completions + 2 * entries * _Completion.BYTES)
        rings = stack.enter_context(mmap.mmap(fd, ring_bytes))
        submissions = stack.enter_context(mmap.mmap(fd, entries * _Submission.BYTES, offset=_SUBMISSIONS_OFFSET))
        struct.pack_into(f"{entries}I", rings, array, *range(entries))
        fields = {
            Uring.FD: fd,
            Uring.ENTRIES: entries,
            Uring.SUBMISSIONS: address_of(submissions),
            Uring.SUBMISSION_HEAD: address_of(rings) + head,
            Uring.SUBMISSION_TAIL: address_of(rings) + tail,
            Uring.COMPLETIONS: address_of(rings) + completions,
            Uring.COMPLETION_HEAD: address_of(rings) + done_head,
            Uring.COMPLETION_TAIL: address_of(rings) + done_tail,
        }
        for field, value in fields.items():
            word_at(worker + Worker.URING + field).value = value
        yield


@inner
def _submission(ring: Address, index: int) -> Address:
    return get(ring + Uring.SUBMISSIONS) + (index & (get(ring + Uring.ENTRIES) - 1)) * _Submission.BYTES


@inner
def push(ring: Address, job: Address) -> None:
    """Queue a job, which starts at the next `submit`."""
    tail = load_32(get(ring + Uring.SUBMISSION_TAIL))
    entry, buffer = _submission(ring, tail), get(job + Job.BUFFER)
    c_memset(entry, 0, _Submission.BYTES + 0)
    store_32(entry + _Submission.OP, _OP_READ if buffer else _OP_FADVISE)
    store_32(entry + _Submission.FD, get(job + Job.FD))
    put(entry + _Submission.OFFSET, get(job + Job.OFFSET))
    put(entry + _Submission.BUFFER, buffer)
    store_32(entry + _Submission.LENGTH, get(job + Job.LENGTH))
    store_32(entry + _Submission.ADVICE, 0 if buffer else os.POSIX_FADV_WILLNEED)
    put(entry + _Submission.JOB, job)
    store_32(get(ring + Uring.SUBMISSION_TAIL), tail + 1)


@inner
def submit(ring: Address) -> Address:
    """Start what was pushed, and return 0. If Linux will not, take one job back and return it: then call again."""
    tail = load_32(get(ring + Uring.SUBMISSION_TAIL))
    while tail != load_32(get(ring + Uring.SUBMISSION_HEAD)):
        waiting = (tail - load_32(get(ring + Uring.SUBMISSION_HEAD))) & _MASK_32
        if libc.syscall(_ENTER, get(ring + Uring.FD), waiting, 0, 0, 0, 0) <= 0:
            store_32(get(ring + Uring.SUBMISSION_TAIL), tail - 1)
            return get(_submission(ring, tail - 1) + _Submission.JOB)
    return 0


@inner
def reap(ring: Address) -> Address:
    """A job that has ended, with its result, or 0. Pairs with Linux's release of the tail: its bytes are visible."""
    head = load_32(get(ring + Uring.COMPLETION_HEAD))
    if head == load_32(get(ring + Uring.COMPLETION_TAIL)):
        return 0
    entry = get(ring + Uring.COMPLETIONS) + (head & (2 * get(ring + Uring.ENTRIES) - 1)) * _Completion.BYTES
    job = get(entry + _Completion.JOB)
    put(job + Job.RESULT, (load_32(entry + _Completion.RESULT) << 32) >> 32)  # Extends the sign.
    store_32(get(ring + Uring.COMPLETION_HEAD), head + 1)
    return job
