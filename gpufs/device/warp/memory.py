"""The primitives that load, store and order memory.

A word is an aligned int64. Operations on words of GPU memory have `.gpu` scope and those named `host` have `.sys`
scope; each is relaxed unless its name gives an order.
"""

from gpufs.device.values import Address
from gpufs.device.warp.primitives import primitive

# mypy: disable-error-code="empty-body"


@primitive
def load(word: Address) -> int: ...


@primitive
def load_acquire(word: Address) -> int: ...


@primitive
def load_pair_acquire(vector: Address) -> int:
    """Load two words at one instant, folded into `second << FOLD_BITS | the low bits of the first`."""


@primitive
def match_pair(vector: Address, value: int) -> int:
    """Load two words, and set bit 0 if the first is `value` and bit 1 if the second is."""


@primitive
def load_constant(word: Address) -> int:
    """Load a word that no one changes while kernels run. The compiler may move or drop the load."""


@primitive
def load_int32(address: Address) -> int: ...


@primitive
def prefetch(word: Address) -> None:
    """Start a word on its way into the L2 cache."""


@primitive
def store(word: Address, value: int) -> None: ...


@primitive
def fence() -> None:
    """Acquire and release: the next store or atomic publishes all that came before."""


@primitive
def fence_host() -> None:
    """`fence`, for what this lane has stored in host memory."""


@primitive
def load_host(word: Address) -> int: ...


@primitive
def load_host_acquire(word: Address) -> int: ...


@primitive
def store_host(word: Address, value: int) -> None: ...


@primitive
def store_host_pair(vector: Address, first: int, second: int) -> None:
    """Store two words at once, in an aligned vector."""


@primitive
def store_host_release(word: Address, value: int) -> None: ...


@primitive
def load_byte(address: Address) -> int:
    """Load from any kind of memory, past the L1 cache unless it is local."""


@primitive
def store_byte(address: Address, value: int) -> None:
    """Store the low 8 bits of `value`, to any kind of memory."""


@primitive
def is_local(address: Address) -> int:
    """1 if the address is in a lane's private memory, else 0."""
