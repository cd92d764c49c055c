"""The log in which a sole writer's workers note what they have written, for `control/changes.py` to read.

A server has one *log*, a circle of entries that each name a range of a file. Each file has a *record*. Every write to
the file lies between a `begin_write` and an `end_write`, so while none is under way the record knows its ctime, and any
other ctime is another program's doing.

Nothing here waits. Both words of an entry carry the number of their lap, by which a reader tells a whole entry from one
that is unfinished or overwritten.
"""

from rpc_server.wire import libc
from rpc_server.wire.native import LINE_BYTES, Address, add_atomically, compiled, get, inner, load, replace, store
from rpc_server.wire.protocol import Layout, field

LAP_BITS, OFFSET_BITS, LENGTH_BITS, NUMBER_BITS = 12, 51, 31, 20
LAP_MASK = (1 << LAP_BITS) - 1


class Log(Layout):
    SHIFT = field()  # The logarithm of the number of entries.
    TAIL = field(align=LINE_BYTES)  # How many have been begun.
    # Each is `offset << LAP_BITS | lap`, and `(the file's number << LENGTH_BITS | length) << LAP_BITS | lap`.
    ENTRIES = field(0, align=LINE_BYTES)


class Record(Layout):
    LOG = field()
    NUMBER = field()  # Files may share one, which only adds to each other's ranges.
    BEGUN = field()  # A count of writes, like the next.
    ENDED = field()
    CTIME_NS = field()
    IS_OURS = field()  # Whether that is the time of a write in the log.
    UNLOGGED = field()  # A count of the changes that the log lacks.
    LOANS = field()  # How many writers have yet to say what they wrote.
    BYTES = field(0)


@compiled
def add_to(record: Address, name: int, amount: int) -> None:
    add_atomically(record + name, amount)


@compiled
def look_for_others(record: Address, fd: int, scratch: Address) -> None:
    """Count a change from outside if the file's ctime shows one, which it can only while no write is under way."""
    ended = load(record + Record.ENDED)
    if load(record + Record.BEGUN) == ended:
        known, ctime_ns = load(record + Record.CTIME_NS), libc.file_status(fd, scratch)[1]
        if ctime_ns != known and load(record + Record.BEGUN) == ended:
            store(record + Record.IS_OURS, 0)
            add_atomically(record + Record.UNLOGGED, 1)  # First: whoever sees the new ctime must see this.
            replace(record + Record.CTIME_NS, known, ctime_ns)


@compiled
def begin_write(record: Address, fd: int, scratch: Address) -> None:
    look_for_others(record, fd, scratch)  # The write is about to hide their change.
    add_atomically(record + Record.BEGUN, 1)


@inner
def _take_ticket(log: Address) -> int:
    ticket = load(log + Log.TAIL)
    while not replace(log + Log.TAIL, ticket, ticket + 1):
        ticket = load(log + Log.TAIL)
    return ticket


@compiled
def note_range(record: Address, offset: int, length: int) -> None:
    """Log a range, once its bytes are in the file. A reader that fetched it again any sooner could get the old ones."""
    if offset >> OFFSET_BITS or length >> LENGTH_BITS:
        add_atomically(record + Record.UNLOGGED, 1)
    elif length:
        log = get(record + Record.LOG)
        ticket, shift = _take_ticket(log), get(log + Log.SHIFT)
        entry, lap = log + Log.ENTRIES + 16 * (ticket & ((1 << shift) - 1)), ((ticket >> shift) + 1) & LAP_MASK
        store(entry, offset << LAP_BITS | lap)
        store(entry + 8, (get(record + Record.NUMBER) << LENGTH_BITS | length) << LAP_BITS | lap)


@compiled
def end_write(record: Address, fd: int, scratch: Address) -> None:
    ctime_ns, known = libc.file_status(fd, scratch)[1], load(record + Record.CTIME_NS)
    while known < ctime_ns and not replace(record + Record.CTIME_NS, known, ctime_ns):
        known = load(record + Record.CTIME_NS)
    store(record + Record.IS_OURS, 1)
    add_atomically(record + Record.ENDED, 1)
