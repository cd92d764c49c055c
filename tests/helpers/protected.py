"""What the tests of `gpufs.integrity` share: tuples made with ISA-L, and arrays on this machine's device."""

import isal
import numpy as np
import pytest
from support import ON_GPU, UNTOUCHED, to_numpy

GUARDS = "crc16", "crc32c", "crc64"
WIDTHS = {"crc16": (2, 0, 4), "crc32c": (4, 2, 8), "crc64": (8, 0, 6)}  # The guard, a gap, and the reference tag.
any_guard = pytest.mark.parametrize("guard", GUARDS)


def pack(guard, crc, app_tag, ref_tag):
    guard_bytes, gap_bytes, ref_bytes = WIDTHS[guard]
    fields = (
        crc.to_bytes(guard_bytes),
        app_tag.to_bytes(2),
        bytes(gap_bytes),
        (ref_tag % 256**ref_bytes).to_bytes(ref_bytes),
    )
    return np.frombuffer(b"".join(fields), np.uint8)


def tuples_of(blocks, format):
    """Return the tuple of each row of `blocks`, as rows."""
    crc, step = getattr(isal, format.guard), 0 if format.type == 3 else 1
    return np.array(
        [pack(format.guard, crc(block), format.app_tag, format.ref_tag + n * step) for n, block in enumerate(blocks)]
    )


def interleaved(blocks, format):
    return np.hstack([blocks, tuples_of(blocks, format)])


def on_device(array):
    return pytest.importorskip("cupy").asarray(array) if ON_GPU else np.array(array)


class Scattered:
    """Some bytes on the device, in segments that end at `cuts`. Those lie in reverse order, apart, at odd addresses."""

    def __init__(self, contents, cuts=(), skew=1):
        pieces = np.split(np.ravel(contents), sorted(cuts))
        memory = np.full(sum(map(len, pieces)) + len(pieces) * skew + 16, UNTOUCHED, np.uint8)
        self._spans, end = [], len(memory) - 16
        self._between = np.ones(len(memory), bool)
        for piece in pieces:
            span = slice(end - len(piece), end)
            memory[span], self._between[span], end = piece, False, span.start - skew
            self._spans.append(span)
        self._memory = on_device(memory)
        self.segments = [self._memory[span] for span in self._spans]

    @classmethod
    def like(cls, contents, cuts=(), skew=1):
        return cls(np.full(np.size(contents), UNTOUCHED, np.uint8), cuts, skew)

    def assert_holds(self, contents):
        """Assert that the segments hold `contents`, and that no byte between them has changed."""
        memory = to_numpy(self._memory)
        assert np.array_equal(np.concatenate([memory[span] for span in self._spans]), np.ravel(contents))
        assert (memory[self._between] == UNTOUCHED).all()
