"""What a worker counts for `gpufs stat`: bytes, errors by errno, and the time from taking a request to its reply."""

import errno

import numpy as np
from numpy.typing import NDArray

from rpc_server.data.worker_state import ERRNOS, LATENCY_BUCKETS, Metrics, Worker
from rpc_server.wire.native import Address, add, highest_bit, inner

Counts = NDArray[np.int64]  # The words of a Metrics, or the sum of several.

_STEP_BITS = 3  # Each doubling of the time has eight buckets.
_UNIT_SHIFT = 5  # The first sixteen are 32 ns wide.
_LATENCIES, _ERRORS = slice(Metrics.LATENCIES // 8, Metrics.ERRORS // 8), slice(Metrics.ERRORS // 8, None)


@inner
def count_reply(worker: Address, elapsed_ns: int, code: int) -> None:
    """Count a reply's time and its errno. One thread at a time may call it for each worker."""
    units = max(elapsed_ns, 0) >> _UNIT_SHIFT
    shift = max(highest_bit(units) - _STEP_BITS, 0)
    bucket = min((shift << _STEP_BITS) + (units >> shift), LATENCY_BUCKETS - 1)
    add(worker + Worker.METRICS + Metrics.LATENCIES + 8 * bucket, 1)
    if code:
        add(worker + Worker.METRICS + Metrics.ERRORS + 8 * (code if 0 < code < ERRNOS else errno.EIO), 1)


def _end_ns(bucket: int) -> int:
    shift = max((bucket >> _STEP_BITS) - 1, 0)
    return (bucket - (shift << _STEP_BITS) + 1) << (shift + _UNIT_SHIFT)


def empty() -> Counts:
    return np.zeros(Metrics.BYTES // 8, np.int64)


def requests(counts: Counts) -> int:
    return int(counts[_LATENCIES].sum())


def sums(counts: Counts) -> dict[str, int]:
    return {
        "requests": requests(counts),
        "bytes_read": int(counts[Metrics.BYTES_READ // 8]),
        "bytes_written": int(counts[Metrics.BYTES_WRITTEN // 8]),
        "errors": int(counts[_ERRORS].sum()),
    }


def details(counts: Counts) -> dict[str, object]:
    """The errors by name, and the latencies: each bucket that is not empty, as its end in nanoseconds and its count."""
    errors, latencies = enumerate(counts[_ERRORS].tolist()), enumerate(counts[_LATENCIES].tolist())
    return {
        "errors_by_name": {errno.errorcode.get(code, str(code)): n for code, n in errors if n},
        "latencies": [(_end_ns(bucket), n) for bucket, n in latencies if n],
    }
