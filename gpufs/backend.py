"""What a mount needs from the thing that runs its kernels: a GPU, or the simulator."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, int, int]


class Prepared(Protocol):
    def __call__(self, stream: int, words: Sequence[int] = (), arrays: Sequence[Any] = ()) -> None:
        """Queue the kernel, with the words that were left open. `arrays` are those on the host that they point into."""


class Backend(Protocol):
    """One mount's share of a device. Any thread may call it."""

    name: str

    def default_cache_bytes(self) -> int:
        """A cache size that leaves the user's own arrays room."""

    def numa_node(self) -> int:
        """The host's NUMA node that the device is attached to, or `NO_NODE` if that is not known."""

    def allocate(self, size_bytes: int, zeroed_bytes: int) -> int:
        """The address of new device memory, aligned to 256 bytes, of which the first `zeroed_bytes` are zero."""

    def share(self, address: int, size_bytes: int, readonly: bool = False) -> int:
        """Let kernels reach a range of host memory, and return the address that they use for it."""

    def unshare(self, address: int) -> None:
        """Undo the `share` of this host address. No kernel may be using it."""

    def read(self, address: int, count: int) -> NDArray[np.int64]:
        """A copy of `count` words of device memory. It does not wait for running kernels."""

    def write(self, address: int, words: NDArray[np.int64]) -> None:
        """Store words in device memory. It does not wait for running kernels."""

    def launch(
        self, kernel: Any, grid: Shape, block: Shape, args: Sequence[Any], stream: Any, shared_bytes: int, wait: bool
    ) -> None:
        """Run a kernel. NumPy arguments hold its results once it has been waited for.

        KeyboardInterrupt may come out of the wait, and leaves the kernel running: `synchronize` sees it to its end.
        """

    def prepare(self, entry: Any, args: Sequence[Any], warps: int, blocks: int = 0) -> Prepared:
        """Make ready the launch of a kernel of the library, with about so many warps or as many as are resident.

        Their number is added as the last argument. They are spread over the GPU, unless they are to keep to so many
        `blocks`. Each word of the arguments that is None is given at the launch.
        """

    def idle_stream(self) -> AbstractContextManager[int]:
        """Lend a stream that has no work and follows no other. The block must wait for what it queues."""

    def mark(self, stream: int) -> Callable[[], None]:
        """A function that sleeps until what is now queued on a stream has ended. Ctrl-C does not end it."""

    def record(self, stream: int, event: Any = None) -> Any:
        """Put an event, by default a new one, after what is queued on a stream. Return it, or None in a capture."""

    def has_passed(self, event: Any) -> bool:
        """Whether the work before an event has ended."""

    def wait_for_events(self, events: Sequence[Any]) -> None:
        """Wait for the work that is now before these events. KeyboardInterrupt may come out of the wait."""

    def wait_for(self, stream: int) -> None:
        """Wait for what is queued on a stream. KeyboardInterrupt may come out of the wait."""

    def synchronize(self) -> None:
        """Wait for every kernel on the device. KeyboardInterrupt may come out of the wait.

        Of these methods, it alone breaks a CUDA graph that any thread is capturing.
        """

    def close(self) -> None:
        """Give back all that `allocate` and `share` took."""
