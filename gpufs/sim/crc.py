"""The arithmetic of the CRC primitives, by tables, since a loop over bits would take Python ten times as long.

A *register* is a CRC's state as the bytes that it is XORed with next, read as a little-endian number.
"""

import functools
from collections.abc import Iterable
from operator import getitem, xor

from gpufs.device.warp.polynomials import CRC16, POLYNOMIALS
from gpufs.device.warp.primitives import ROW_BYTES, VECTOR_BYTES

Tables = list[list[int]]  # For each byte of an input, what each of its values adds to a register.

_MIRRORED = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


class Crc:
    def __init__(self, bits: int) -> None:
        self._bits, self._bytes, self._polynomial = bits, bits // 8, POLYNOMIALS[bits]
        self._one, self._ones = 1 << (bits - 1), (1 << bits) - 1
        self.inversion = 0 if bits == CRC16 else self._ones
        self._row = self._tables(ROW_BYTES, VECTOR_BYTES)
        self._moves: dict[int, Tables] = {}

    def _product(self, a: int, b: int) -> int:
        """Multiply two reflected polynomials, modulo the CRC's."""
        product = 0
        for bit in reversed(range(self._bits)):
            product ^= b * ((a >> bit) & 1)
            b = (b >> 1) ^ (self._polynomial * (b & 1))
        return product

    def _power(self, exponent: int) -> int:
        """Return x to a power, which may be negative, modulo the CRC's polynomial."""
        power, square = self._one, self._one >> 1 if exponent > 0 else ((self._polynomial << 1) | 1) & self._ones
        for bit in range(abs(exponent).bit_length()):
            power = self._product(power, square) if (abs(exponent) >> bit) & 1 else power
            square = self._product(square, square)
        return power

    def _tables(self, distance_bytes: int, input_bytes: int) -> Tables:
        """Build the tables that map an input to the register that it leaves `distance_bytes` from its start."""
        column, tables = self._power(8 * (distance_bytes - input_bytes) + self._bits), []
        for _ in range(input_bytes):
            columns = []
            for _ in range(8):
                mirrored = column.to_bytes(self._bytes, "little").translate(_MIRRORED)
                columns.append(int.from_bytes(mirrored, "little") if self._bits == CRC16 else column)
                column = (column >> 1) ^ (self._polynomial * (column & 1))
            table = [0]
            for added in columns if self._bits == CRC16 else reversed(columns):
                table += [entry ^ added for entry in table]
            tables.append(table)
        return tables[::-1]

    def to_register(self, crc: int) -> int:
        return int.from_bytes((crc & self._ones).to_bytes(self._bytes), "little" if self._bits == CRC16 else "big")

    def from_register(self, register: int) -> int:
        """Convert a register to its CRC, as a signed 64-bit number."""
        crc = self.to_register(register)
        return crc - (crc >> 63 << 64)

    def fold(self, register: int, vectors: Iterable[int]) -> int:
        """Feed a register one lane's vectors. Each starts a row, whose other bytes count as zeros."""
        for vector in vectors:
            data = (register ^ vector).to_bytes(VECTOR_BYTES, "little")
            register = functools.reduce(xor, map(getitem, self._row, data))
        return register

    def move(self, register: int, distance_bytes: int) -> int:
        """Advance a register over so many zero bytes, or take it back if that is negative."""
        left = abs(distance_bytes)
        while left and register:
            step = (left & -left) * (1 if distance_bytes > 0 else -1)
            if step not in self._moves:
                self._moves[step] = self._tables(step, self._bytes)
            register = functools.reduce(xor, map(getitem, self._moves[step], register.to_bytes(self._bytes, "little")))
            left &= left - 1
        return register


crc_for = functools.cache(Crc)
