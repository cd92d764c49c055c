"""Atomics on words of GPU memory, with `.gpu` scope. Each returns the old word, and is relaxed unless it acquires."""

from gpufs.device.values import Address
from gpufs.device.warp.primitives import primitive

# mypy: disable-error-code="empty-body"


@primitive
def atomic_add(word: Address, value: int) -> int: ...


@primitive
def atomic_add_acquire(word: Address, value: int) -> int: ...


@primitive
def atomic_and(word: Address, value: int) -> int: ...


@primitive
def atomic_or(word: Address, value: int) -> int: ...


@primitive
def atomic_or_acquire(word: Address, value: int) -> int: ...


@primitive
def atomic_xor(word: Address, value: int) -> int: ...


@primitive
def atomic_max(word: Address, value: int) -> int: ...


@primitive
def atomic_cas(word: Address, expected: int, value: int) -> int: ...


@primitive
def atomic_cas_acquire(word: Address, expected: int, value: int) -> int: ...
