"""Sizes and counts, as users write them and as we print them."""

import re
from fractions import Fraction
from typing import Any

from rpc_server.wire.numbers import whole_number

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?b|i?)|b?)\s*", re.IGNORECASE)


def parse_size(name: str, size: int | str) -> int:
    """Bytes. KiB, MiB, GiB and TiB, or the bare letters, are powers of 1024; kB, MB, GB and TB of 1000."""
    if not isinstance(size, str):
        return whole_number(name, size)
    match = _SIZE.fullmatch(size)
    if match is None:
        raise ValueError(f'{name} must be a number of bytes or text such as "512MiB" or "4GiB", not {size!r}')
    number, letter, ending = match.groups()
    unit = (1000 if ending.lower() == "b" else 1024) ** ("kmgt".index(letter.lower()) + 1) if letter else 1
    return int(Fraction(number) * unit)


def format_size(size_bytes: float) -> str:
    power = min(4, max(0, int(size_bytes).bit_length() - 1) // 10)
    return f"{size_bytes / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def within(name: str, value: Any, most: int) -> int:
    if not 1 <= whole_number(name, value) <= most:
        raise ValueError(f"{name} must be from 1 to {most}, not {value}")
    return int(value)
