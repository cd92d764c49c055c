"""The buffers in which a mount's GPU encodes the bands of volumes, for its server to write.

They come in pairs, and a pair serves one write at a time. They lie in the shared memfd, which is sparse, so each takes
memory only from its first use. It then stays pinned until the mount closes, since unpinning waits for running kernels.
"""

import itertools
import logging

from gpufs.backend import Backend
from gpufs.device.entry.parity import Buffers
from gpufs.host.completions import Completions, Record
from gpufs.host.memory import HostMemory, SharedMemory
from rpc_server.wire.placement import Cpus
from rpc_server.wire.protocol import BAND_PAIRS, Geometry, band_buffer_bytes

_PLACES = [0, *itertools.accumulate(2 * band_buffer_bytes(members) for members in BAND_PAIRS)]

_log = logging.getLogger("gpufs")


class BandBuffers:
    """A mount's buffers, for any thread or signal handler. Close the backend first."""

    def __init__(self, backend: Backend, shared: SharedMemory, geometry: Geometry, near: Cpus) -> None:
        self._backend, self._fd, self._start, self._near = backend, shared.fd, geometry.pinned_bytes, near
        self._memories: list[HostMemory] = []
        self._addresses: dict[int, int] = {}  # By pair. 0 if it could not be pinned.

    def take(self, members: int, completions: Completions, record: Record) -> Buffers | None:
        """Lend a pair to the call that has this record, unless all that are large enough are in use. It never waits."""
        for pair, most in enumerate(BAND_PAIRS):
            if members <= most and completions.claim(pair, record):
                if pair not in self._addresses:
                    self._addresses[pair] = self._pin(pair)
                if address := self._addresses[pair]:
                    return Buffers(address, _PLACES[pair], band_buffer_bytes(most))
        return None

    def _pin(self, pair: int) -> int:
        try:
            memory = HostMemory(_PLACES[pair + 1] - _PLACES[pair], self._fd, self._near, self._start + _PLACES[pair])
            self._memories.append(memory)
            return memory.pin(self._backend)
        except OSError as error:
            _log.info("the server will compute more of the volumes' parity: %s", error)
            return 0

    def close(self) -> None:
        while self._memories:
            self._memories.pop().close()
