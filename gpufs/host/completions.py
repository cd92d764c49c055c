"""Completion records, by which every answer and every error of the GPU comes back to the host.

Each host call has a record to itself from its launch until it has read its answer. So no other thread's call, and no
signal handler's, can take that answer. Calls that the host does not wait for share the record REMEMBERED.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator

from gpufs.device.codes import ERRNO_MASK, Call, Reason, Service
from gpufs.device.entry.service import serve
from gpufs.device.layout import COMPLETION_COUNT, FOR_RECOVERY, REMEMBERED, Completion, State
from gpufs.device.values import NONE
from gpufs.host.errors import ELEMENT_CALL, to_exception
from gpufs.host.launches import Launches
from gpufs.host.memory import HostMemory
from gpufs.host.tables import Tables
from gpufs.threads import poll
from rpc_server.formats.recipes import name_in
from rpc_server.wire.names import NameTable

MEMORY_BYTES = COMPLETION_COUNT * Completion.BYTES
DATA_BYTES = Completion.BYTES - Completion.DATA

_FOR_CALLS = range(COMPLETION_COUNT - 1, FOR_RECOVERY, -1)
# A quarter are kept from futures, whose records come back through threads that may need one first.
_FOR_FUTURES = range(FOR_RECOVERY + 1, COMPLETION_COUNT - len(_FOR_CALLS) // 4)


class Record:
    """One `layout.Completion`."""

    def __init__(self, memory: HostMemory, number: int) -> None:
        self.number = number
        self._memory = memory
        self._start = number * Completion.BYTES
        self._data = self._start + Completion.DATA
        self.on_abandoned: Callable[[int], None] | None = None  # Takes the result that its caller did not wait for.

    def __getitem__(self, field: Completion) -> int:
        return self._memory[self._start + field]

    def __setitem__(self, field: Completion, word: int) -> None:
        self._memory[self._start + field] = word

    def get_data(self, length: int) -> bytes:
        return self._memory.bytes[self._data : self._data + length]

    def put_data(self, data: bytes) -> None:
        self._memory.bytes[self._data : self._data + len(data)] = data


class Completions:
    """A mount's pool of records. Any thread or signal handler may call it."""

    def __init__(self, tables: Tables, memory: HostMemory, names: NameTable, launches: Launches) -> None:
        self._launches = launches
        self._tables = tables
        self._names = names
        self._remembered = Record(memory, REMEMBERED)
        self.for_recovery = Record(memory, FOR_RECOVERY)  # No one reads its errors.
        self._taking = threading.RLock()
        self._owes_claim = False  # Ctrl-C may have kept `take_remembered` from freeing it.
        self._records = [Record(memory, number) for number in range(COMPLETION_COUNT)]
        self._leases: dict[int, object] = {}  # Who has each record that is not free.
        self._claims: dict[object, tuple[int, object]] = {}  # The record and the lease that last had each thing.
        self.abandoned: set[object] = set()  # The leases of calls that an exception ended. Their kernels may run on.
        tables[State.COMPLETIONS] = memory.pin(tables.backend)

    @contextlib.contextmanager
    def record(self, call: str, path: bytes | None, for_future: bool = False) -> Iterator[Record]:
        """Lend a record for a kernel that is launched and waited for in the block. Raise its error as `call`'s."""
        lease = object()
        try:
            record = self._records[number := self._take_free(lease, _FOR_FUTURES if for_future else _FOR_CALLS)]
            self._clear(record)
            yield record
            error, where = record[Completion.ERROR], record[Completion.WHERE]
        except BaseException:
            self.abandoned.add(lease)
            raise
        record.on_abandoned = None
        del self._leases[number]
        if error:
            raise to_exception(call, error, path, where, self._names)

    def claim(self, thing: object, record: Record) -> bool:
        """Give a call something that its kernels use, unless another has it. It is free again when the record is."""
        mine = record.number, self._leases[record.number]
        number, lease = owner = self._claims.setdefault(thing, mine)
        if self._leases.get(number) is not lease and self._claims[thing] is owner:
            self._claims[thing] = mine  # No thread switch can come between the last test and this.
        return self._claims[thing] is mine

    def _take_free(self, lease: object, numbers: range) -> int:
        while True:
            for number in numbers:
                if self._leases.setdefault(number, lease) is lease:
                    return number
            poll(lambda: self.abandoned or not all(number in self._leases for number in numbers))
            if self.abandoned:
                self.synchronize()

    def _clear(self, record: Record) -> None:
        """Make a record that no kernel is using ready. Each flag goes last, so that an interrupted try is redone."""
        for flag, words in ((Completion.ERROR, State.ERROR_CLAIMS), (Completion.IS_SHORT, State.SHORTFALLS)):
            if record[flag]:
                self._tables[words + 8 * record.number] = 0
                record[flag] = 0

    def synchronize(self) -> None:
        """Wait for the whole GPU, after which the records that were abandoned before can be used again."""
        earlier = self.abandoned.copy()
        self._tables.backend.synchronize()
        for number, lease in self._leases.copy().items():
            record = self._records[number]
            on_abandoned, result = record.on_abandoned, record[Completion.RESULT]
            with contextlib.suppress(KeyError):  # Another thread has freed it.
                if lease in earlier and self._leases[number] is lease:  # No thread switch comes before the call.
                    record.on_abandoned = None
                    del self._leases[number]
                    if on_abandoned:
                        on_abandoned(result)
        self.abandoned -= earlier

    def run_service(self, record: Record, service: Service, first: int, second: int, warps: int = 1) -> int:
        """Run the library's service kernel beside all others. Return its result; an error is left in the record."""
        backend = self._tables.backend
        launch = backend.prepare(serve, (self._tables.fs, service, first, second, record.number), warps)
        with backend.idle_stream() as stream:
            launch(stream) if record is self.for_recovery else self._launches.run(launch, stream)
            backend.wait_for(stream)
        return record[Completion.RESULT]

    def to_exception(self, call: str, code: int, path: bytes) -> OSError:
        """Explain an errno that the server gave the host directly, with a remote's cause if there is one."""
        return to_exception(call, code, path, names=self._names)

    @property
    def revision(self) -> int:
        """A number that changes when an open finds that a file which was open already has changed."""
        return self._remembered[Completion.REVISION]

    def shortfall(self, record: Record) -> int:
        """The bytes that a finished transfer did not move."""
        return self._tables[State.SHORTFALLS + 8 * record.number] if record[Completion.IS_SHORT] else 0

    def take_remembered(self) -> OSError | None:
        """Take the first error of the calls that no one waited for. It makes no CUDA call unless there is one."""
        record = self._remembered
        if not (record[Completion.ERROR] or self._owes_claim):
            return None
        with self._taking:
            error = self._describe(record) if record[Completion.ERROR] else None
            if error or self._owes_claim:
                self._owes_claim = True
                record[Completion.ERROR] = 0  # First: once the claim is free, a running kernel may report again.
                self._tables[State.ERROR_CLAIMS + 8 * REMEMBERED] = 0
                self._owes_claim = False
            return error

    def _describe(self, record: Record) -> OSError:
        """Work out which call failed, and on which file."""
        error, inode, code = record[Completion.ERROR], record[Completion.INODE], Call(record[Completion.CALL])
        call, reason, path = ELEMENT_CALL if code == Call.ELEMENT else code.name.lower(), error & ~ERRNO_MASK, None
        if reason == Reason.FAILED_OPEN:
            call = f"{call} was given the result of a failed gopen"
            path = self._names.get_failure(record[Completion.WARP], error & ERRNO_MASK)
        elif record[Completion.PATH_LENGTH] != NONE:
            path = record.get_data(record[Completion.PATH_LENGTH]) or None
        elif reason != Reason.NO_ARRAY and inode != NONE:
            name = self._names.get(inode)
            path = name_in(name.path) if name.first_version <= record[Completion.VERSION] else None
        elif reason != Reason.NO_ARRAY and code not in (Call.GMSYNC, Call.GMUNMAP):
            call = f"{call} on descriptor {record[Completion.FD]}"
        return to_exception(call, error, path, record[Completion.WHERE], self._names)
