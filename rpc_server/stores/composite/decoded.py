"""Composites that the server reads a chunk at a time, in a pool of threads. They are read-only.

They have compressed or reordered rows, or shards that are remote or protected. No worker waits for a chunk: its read
becomes a job, as for a remote store, and all the jobs that want one chunk share one decoding.
"""

import bisect
import contextlib
import errno
import itertools
import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from rpc_server.formats.contents import Chunked, Piece, Scattered
from rpc_server.stores.base import FetchingStore, Want, digest
from rpc_server.stores.composite import chunks
from rpc_server.stores.composite.base import CompositeStore, Open
from rpc_server.stores.composite.chunks import Chunk, ChunkCache
from rpc_server.stores.composite.files import File
from rpc_server.stores.composite.shards import Composite, Group, Shard, read_rows
from rpc_server.stores.composite.table import Table
from rpc_server.wire.file_io import os_error
from rpc_server.wire.protocol import UNDECODABLE
from rpc_server.wire.stamps import SECOND_NS

_READ_BYTES = 64 << 10  # A chunk of rows that need no decoding, unless the array would then have too many.
_MOST_READS = 1 << 21
_MOST_TIMEOUTS = 20  # By so many the mount's timeout may be extended.

_log = logging.getLogger(__name__)


def _cut(rows: Scattered, piece: Piece, chunk_rows: int) -> np.ndarray:
    """The rows of each chunk of a piece."""
    return np.diff(np.append(np.arange(0, piece.rows, chunk_rows), piece.rows))


class _Reader:
    """Reads the chunks of one shard."""

    def __init__(self, shard: Shard, group: Group, chunk_rows: int) -> None:
        self.group, self._shard, self._chunk_rows = group, shard, chunk_rows
        if isinstance(rows := shard.rows, Chunked):
            self.row_counts = np.diff(np.asarray(rows.bounds, np.int64))
        else:
            counts = [_cut(rows, piece, chunk_rows) for piece in rows.pieces]
            self._first_chunks = [0, *itertools.accumulate(map(len, counts))]
            self.row_counts = np.concatenate([np.zeros(0, np.int64), *counts])
        self.chunks = np.flatnonzero(self.row_counts * shard.layout.row_bytes)  # Those that are not empty.

    def read(self, chunk: int) -> np.ndarray:
        self.group.settle()
        if isinstance(rows := self._shard.rows, Chunked):
            try:
                data = np.ascontiguousarray(rows.decode(chunk))
            except Exception:
                with contextlib.suppress(OSError):
                    if self.group.file.is_folder:
                        self.group.file.has_its_path()  # If the mount is renaming it, this waits until it is in doubt.
                raise
            if self.group.file.is_folder and not self.group.file.has_its_path():  # That was another array's chunk.
                raise os_error(errno.ESTALE)
            return data if data.base is None or getattr(data.base, "nbytes", 0) <= data.nbytes else data.copy()
        piece, row_bytes = bisect.bisect(self._first_chunks, chunk) - 1, self._shard.layout.row_bytes
        start = (chunk - self._first_chunks[piece]) * self._chunk_rows * row_bytes
        length = int(self.row_counts[chunk]) * row_bytes
        return np.frombuffer(read_rows(self._shard.file, rows, rows.pieces[piece], start, length), np.uint8)


class _Open(Open):
    def __init__(self, composite: Composite, identity: tuple[int, int], cache: ChunkCache, lock: threading.Condition):
        super().__init__(composite, identity)
        self.is_closed, self._cache, self._lock = False, cache, lock
        row_bytes = composite.layout.row_bytes
        chunk_rows = max(1, max(_READ_BYTES, composite.layout.end // _MOST_READS) // max(row_bytes, 1))
        self._readers = [_Reader(shard, composite.groups[shard.file], chunk_rows) for shard in self.shards]
        self._first_parts = [0, *itertools.accumulate(len(reader.chunks) for reader in self._readers)]
        self._parts_in: dict[File, list[range]] = {}
        for shard, bounds in zip(self.shards, itertools.pairwise(self._first_parts), strict=True):
            self._parts_in.setdefault(shard.file, []).append(range(*bounds))
        sizes = np.concatenate([reader.row_counts[reader.chunks] for reader in self._readers]) * row_bytes
        self.table = Table(sizes, row_bytes, Chunk.BYTES)

    def find(self, part: int) -> tuple[_Reader, int]:
        """Return the reader of a part, and the part's chunk there."""
        reader = self._readers[number := bisect.bisect(self._first_parts, part) - 1]
        return reader, int(reader.chunks[part - self._first_parts[number]])

    def doubt(self, group: Group) -> None:
        with self._lock:
            group.doubts += 1
            for parts in self._parts_in[group.file]:
                self._cache.drop(self.table, parts)

    def close(self) -> None:
        with self._lock:
            self.is_closed = True
            self._cache.drop(self.table, range(self._first_parts[-1]))


class DecodedStore(CompositeStore[_Open], FetchingStore):
    pread_address = chunks.pread.address

    def __init__(self, threads: int) -> None:
        super().__init__()
        self.decodings = 0
        self._pool = ThreadPoolExecutor(threads, "gpufs-decoder")
        self._changed = threading.Condition()  # For all that follows.
        self._cache = ChunkCache()
        self._waiting: dict[tuple[_Open, int], list[Callable[[int], None]]] = {}  # Answers, by the part.
        self._decoding_bytes = 0
        self._busy_since_s = self._granted_s = self._timeout_s = 0.0
        self._grace_ends: threading.Timer | None = None
        self._grant: Callable[[int], None] = lambda grace_ns: None
        self._report: Callable[[int, str], None] = lambda code, cause: None

    def add(self, composite: Composite, ticket: bytes) -> int:
        """Open a composite as a file of its own, since nothing shows whether its chunks are what they were."""
        self._cache.size_bytes, self._timeout_s = composite.recipe.cache_bytes, composite.recipe.timeout_s
        return self._add(_Open(composite, (composite.fingerprint, digest(ticket)), self._cache, self._changed))

    def report_causes_to(self, report: Callable[[int, str], None]) -> None:
        self._report = report

    def ask_for_time_of(self, grant: Callable[[int], None]) -> None:
        self._grant = grant

    def fetch(self, wants: Sequence[Want]) -> None:
        with self._changed:
            if not self._waiting:
                self._busy_since_s = time.monotonic()
            for fd, offset, length, answer in wants:
                if answer is not None:
                    answers = self._begin(self._opens[fd], offset, length)
                    answer(0) if answers is None else answers.append(answer)

    def _begin(self, opened: _Open, offset: int, length: int) -> list[Callable[[int], None]] | None:
        """Have the parts of a range decoded. Return the answers that wait for the first, unless it is cached."""
        table = opened.table
        first = table.part_at(offset)
        if (answers := self._waiting.get((opened, first))) and offset + length <= table.range_of(first)[1]:
            return answers
        for part in range(first, table.part_at(min(offset + length, table.size_bytes) - 1) + 1):
            if (opened, part) not in self._waiting and not self._cache.has(table, part):
                self._waiting[opened, part] = answers = list[Callable[[int], None]]()
                self._pool.submit(self._decode, opened, part, answers)
        return self._waiting.get((opened, first))

    def _decode(self, opened: _Open, part: int, answers: list[Callable[[int], None]]) -> None:
        (start, end), (reader, chunk) = opened.table.range_of(part), opened.find(part)
        size_bytes = end - start
        with self._changed:  # The chunks under way take no more memory than the cache, unless there is only one.
            self._changed.wait_for(lambda: self._decoding_bytes <= max(0, self._cache.size_bytes - size_bytes))
            if self._waiting.get((opened, part)) is not answers:  # It was cancelled.
                return
            self._decoding_bytes += size_bytes
            doubts = reader.group.doubts
        data, code = self._try_to_read(reader, chunk, size_bytes)
        with self._changed:
            self._decoding_bytes -= size_bytes
            self._changed.notify_all()
            if self._waiting.get((opened, part)) is not answers:
                return
            del self._waiting[opened, part]
            self.decodings += 1
            try:
                if reader.group.doubts != doubts:
                    code = 0  # Its jobs ask again.
                elif data is not None and not opened.is_closed:
                    self._cache.add(opened.table, part, data)
                self._note_progress()
            finally:
                for answer in answers:
                    answer(code)

    def _try_to_read(self, reader: _Reader, chunk: int, size_bytes: int) -> tuple[np.ndarray | None, int]:
        """Return a chunk and 0, or None and an errno."""
        try:
            if (data := reader.read(chunk)).nbytes != size_bytes:
                raise os_error(errno.ESTALE)  # Its file has been cut.
            return data, 0
        except OSError as error:
            return None, errno.EIO if error.errno in (None, errno.EAGAIN) else error.errno or errno.EIO
        except MemoryError:
            return None, errno.ENOMEM
        except BaseException as error:  # The panic of a codec in Rust is no Exception.
            _log.debug("a chunk could not be decoded", exc_info=True)
            self._report(UNDECODABLE, str(error))
            return None, UNDECODABLE

    def note_read(self) -> None:
        """Count a read of a file as progress, since one chunk may need gigabytes of them."""
        if self._waiting and time.monotonic() - self._busy_since_s > self._timeout_s / 4:
            with self._changed:
                self._note_progress()

    def _note_progress(self) -> None:
        """Let calls outlast the timeout while a long queue moves, since a warp's chunk may be the last in it."""
        now_s = time.monotonic()
        busy_s = now_s - self._busy_since_s
        if busy_s > self._timeout_s / 4 and now_s - self._granted_s > self._timeout_s / 16:  # Each takes a thread.
            self._granted_s = now_s
            self._grant(int(min(busy_s, _MOST_TIMEOUTS * self._timeout_s) * SECOND_NS))
            self._end_grace_timer()
            self._grace_ends = threading.Timer(self._timeout_s, self._grant, [0])
            self._grace_ends.daemon = True
            self._grace_ends.start()

    def _end_grace_timer(self) -> None:
        if self._grace_ends:
            self._grace_ends.cancel()

    def cancel(self) -> None:
        with self._changed:
            while self._waiting:
                for answer in self._waiting.popitem()[1]:
                    answer(errno.ECANCELED)

    def end(self) -> None:
        """End the threads. No composite is open."""
        self.cancel()
        self._end_grace_timer()
        self._pool.shutdown(cancel_futures=True)
