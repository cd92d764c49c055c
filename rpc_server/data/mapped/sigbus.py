"""Surviving the SIGBUS of a mapped page that a truncation has taken away, or that the disk cannot read.

A worker arms its guard with the mapping's range, calls `set_jump` on the guard's buffer, copies, and disarms it. The
handler jumps back to that buffer. It finds the guard at the foot of the thread's signal stack, so threads share nothing
and it takes no lock. Any other SIGBUS ends the process, as it would have.
"""

import contextlib
import ctypes
import functools
import signal
import struct
from collections.abc import Iterator
from typing import Any

from rpc_server.data.worker_state import Worker
from rpc_server.wire import libc
from rpc_server.wire.native import Address, address_of, load, private_memory, signal_handler, word_at
from rpc_server.wire.protocol import Layout, field

_STACK_BYTES = 128 << 10
_MAGIC = int.from_bytes(b"gpufsbus", "little")
_SIGBUS, _DEFAULT_ACTION = int(signal.SIGBUS), int(signal.SIG_DFL)
_SA_SIGINFO, _SA_ONSTACK, _SA_NODEFER = 4, 0x08000000, 0x40000000
_SS_DISABLE = 2
_ACTION = struct.Struct("P128xiP")  # struct sigaction: the handler, the flags, the restorer.
_STACK = struct.Struct("PiN")  # stack_t: the foot, the flags, the size.
_INFO_ADDRESS = 16  # In siginfo_t.
_CONTEXT_STACK, _CONTEXT_STACK_BYTES = 16, 32  # In ucontext_t.

_libc = ctypes.CDLL(None)


class Guard(Layout):
    MAGIC = field()
    START = field()
    END = field()  # 0 while it is not armed.
    JUMP = field(512, align=64)  # A jmp_buf.


def _on_bus_error(number: int, info: Address, context: Address) -> None:
    guard = load(context + _CONTEXT_STACK)
    ours = load(context + _CONTEXT_STACK_BYTES) == _STACK_BYTES and load(guard + Guard.MAGIC) == _MAGIC
    if ours and load(guard + Guard.START) <= load(info + _INFO_ADDRESS) < load(guard + Guard.END):
        libc.longjmp(guard + Guard.JUMP, 1)
    libc.signal(_SIGBUS, _DEFAULT_ACTION)
    libc.raise_signal(_SIGBUS)


@functools.cache
def handler() -> Any:
    return signal_handler(_on_bus_error)


@contextlib.contextmanager
def guarding(worker: Address) -> Iterator[None]:
    """Give the calling thread, which runs this worker, a guard. If that is refused, the worker's GUARD stays 0."""
    guard = word_at(worker + Worker.GUARD)
    # The jump restores no signal mask, so the signal must not be blocked while it is handled.
    action = _ACTION.pack(handler().address, _SA_SIGINFO | _SA_ONSTACK | _SA_NODEFER, 0)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [_SIGBUS])
    with private_memory(_STACK_BYTES) as stack:
        struct.pack_into("q", stack, Guard.MAGIC, _MAGIC)
        foot = address_of(stack)
        if not (_libc.sigaltstack(_STACK.pack(foot, 0, _STACK_BYTES), None) or _libc.sigaction(_SIGBUS, action, None)):
            guard.value = foot
        try:
            yield
        finally:
            guard.value = 0
            _libc.sigaltstack(_STACK.pack(0, _SS_DISABLE, 0), None)
