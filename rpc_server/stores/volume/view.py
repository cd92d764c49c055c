"""What one store knows of a volume: its state, its live members and its journal. It reads any range, and repairs.

One thread at a time uses a view. A writer in another process is never waited for. It only adds to a journal, writes at
home only the rows that are in it or past the state's size, and changes the pulses before it disturbs anything. So a
read looks again afterwards, and is valid unless the state has changed or a row that it read at home is now in the
journal. The next try reads that row there, so only one checkpoint after another can keep a read trying, for PATIENCE_S
at most.

A repair holds the member's HOME lock from that second look to its write, and is left out if the lock is taken.
"""

import contextlib
import ctypes
import errno
import itertools
import os
import time
from collections.abc import Iterator

import numpy as np

from rpc_server.stores.base import Store
from rpc_server.stores.volume import MARKER, inside, link_name
from rpc_server.stores.volume.band import Band, hole_checksums
from rpc_server.stores.volume.formats import PULSE_BYTES, Marker, Pulse, Record, State, Superblock
from rpc_server.stores.volume.journal import Journal
from rpc_server.stores.volume.layout import Piece, Shape, blocks_of, first_piece, mask_of, runs
from rpc_server.stores.volume.members import FORBIDDEN, Lock, Member, elect, follow_link, is_split, patiently
from rpc_server.stores.volume.reader import Window, add_to_counter
from rpc_server.wire.file_io import os_error
from rpc_server.wire.native import Address
from rpc_server.wire.protocol import BLOCK_BYTES, CHECKSUM_BYTES, Header

PATIENCE_S = 10.0


def tries(what: str, pause_s: float = 0) -> Iterator[None]:
    """Pace a loop that another process can hold up, and raise ETIMEDOUT after PATIENCE_S.

    A few tries are always allowed, since this process may have been stopped meanwhile.
    """
    deadline = time.monotonic() + PATIENCE_S
    for count in itertools.count():
        if count > 3 and time.monotonic() > deadline:
            raise OSError(errno.ETIMEDOUT, f"another process kept the volume from being {what}")
        if count and pause_s:
            time.sleep(pause_s)
        yield


def _open_marker(base: Store, path: bytes) -> tuple[int, Marker]:
    try:
        fd = base.open(inside(path, MARKER), os.O_RDONLY)
    except FileNotFoundError:
        raise OSError(errno.EISDIR, f"it is not a volume, since it has no file {MARKER}") from None
    try:
        return fd, Marker.unpack(patiently(os.pread, fd, BLOCK_BYTES, 0))
    except BaseException:
        base.close(fd)
        raise


class View:
    """An open volume. `shape`, `state` and `journal` exist once `refresh` has returned."""

    shape: Shape
    state: State
    journal: Journal

    def __init__(self, base: Store, path: bytes, header: Address) -> None:
        self.path = path  # The folder's latest known one.
        self.identity = base.stamp_of_folder(path)[:2]
        self._base = base
        self._header = header
        self.window = Window(header)
        self.marker_fd, self.marker = _open_marker(base, path)  # It keeps the folder's inode number taken.
        self._retired_fds: list[int] = []
        self.links = [Member()] * self.marker.members
        self.claimed: list[Member] | None = None  # The members that this view's writer holds, if it has one.
        self.found: dict[Member, Superblock] = {}  # Of any volume.
        self.top: Superblock | None = None
        self.live: dict[int, Member] = {}
        self.pulses: dict[Member, bytes] | None = None  # None while the view is invalid.
        self._marked = 0  # How many of the journal's records the window knows of.

    def close(self) -> None:
        for fd in (self.marker_fd, *self._retired_fds, *(member.fd for member in self.links if member.fd >= 0)):
            with contextlib.suppress(OSError):
                self._base.close(fd)

    @property
    def home_rows(self) -> int:
        return self.shape.rows_for(self.state.size)

    @property
    def roster(self) -> int:
        """The mask of the live members, which the next state will record."""
        return mask_of(self.live)

    def count(self, rebuilt: int, repaired: int) -> None:
        add_to_counter(self._header + Header.BLOCKS_REBUILT, rebuilt)
        add_to_counter(self._header + Header.BLOCKS_REPAIRED, repaired)

    # Keeping up.

    def refresh(self) -> None:
        """Catch up with other processes' writes. Raise if the volume cannot be used."""
        if self.pulses is not None and all(member.pulse() == pulse for member, pulse in self.pulses.items()):
            return
        self.invalidate()
        for _ in tries("read"):
            pulses = {member: member.pulse() for member in self._candidates()}
            self.found = self._superblocks()
            try:
                self._adopt(pulses)
                failure = None
            except OSError as error:
                failure = error
            # The superblocks are not read at one instant, and the journal may have been begun anew meanwhile.
            if self._follow_links() or self._superblocks() != self.found:
                continue
            if failure:
                raise failure
            self.pulses = pulses
            self.publish()
            return

    def review(self, to_write: bool = False) -> None:
        """Refresh, and also notice what a user has done to the links and the members."""
        if self._follow_links(to_write) or self._superblocks() != self.found:
            self.invalidate()
        self.refresh()

    def invalidate(self) -> None:
        self.window.invalidate()
        self.pulses = None

    def _candidates(self) -> list[Member]:
        return [member for member in self.links if member.fd >= 0] if self.claimed is None else self.claimed

    def _superblocks(self) -> dict[Member, Superblock]:
        return {member: sb for member in self._candidates() if (sb := member.superblock())}

    def _follow_links(self, to_write: bool = False) -> bool:
        """Open the members anew where links have changed, and return whether any has. A moved folder keeps its own."""
        try:
            if self.claimed is not None or self._base.stamp_of_folder(self.path)[:2] != self.identity:
                return False
        except (FileNotFoundError, NotADirectoryError):
            return False
        before = list(self.links)
        for link, known in enumerate(before):
            self.links[link] = follow_link(self._base, inside(self.path, link_name(link)), known, to_write)
            if self.links[link] is not known:
                self.invalidate()
                if known.fd >= 0:  # A compiled read may still use the number, which must not go to another file.
                    self._retired_fds.append(os.dup2(self.marker_fd, known.fd, inheritable=False))
        return self.links != before

    @property
    def own_superblocks(self) -> dict[Member, Superblock]:
        """Those that were found and are of this volume."""
        return {
            member: sb
            for member, sb in self.found.items()
            if (sb.volume_id, sb.shape.members) == self.marker and sb.shape == getattr(self, "shape", sb.shape)
        }

    def _adopt(self, pulses: dict[Member, bytes]) -> None:
        ours = self.own_superblocks
        self.top, self.live = elect(ours) if ours else (None, {})
        if is_split(ours, self.live):
            raise OSError(errno.EIO, "two halves of the volume were written apart; take one half's members away")
        if self.top is None or len(self.live) < self.top.shape.data_members:
            self.check_permission()
            lost = f"{len(self.links) - len(self.live)} of the volume's {len(self.links)} members are lost"
            raise OSError(errno.EIO, f"{lost}, which is more than its parity makes up for")
        self.shape = self.top.shape
        self.enter(self.top.state)
        unpacked = filter(None, map(Pulse.unpack, pulses.values()))
        synced = (pulse.synced_blocks for pulse in unpacked if pulse.journal_id == self.journal.id)
        is_being_written = any(member.is_locked_elsewhere(Lock.JOURNAL) for member in self.live.values())
        self.journal.scan(self.live, max(synced, default=0), is_being_written)

    def check_permission(self) -> None:
        for link, member in enumerate(self.links):
            if member.fd < 0 and member.error in FORBIDDEN:
                raise OSError(member.error, f"{link_name(link)}: {os.strerror(member.error)}")

    def enter(self, state: State) -> None:
        """Take up a state. Unless our own writer made it, scan the journal anew: its last records may be dropped."""
        is_writing = self.claimed is not None and self.pulses is not None
        if state != getattr(self, "state", None) and not (is_writing and state.journal_id == self.journal.id):
            self.window.unmark_all()
            self.journal, self._marked = Journal(self.shape, state), 0
        self.state = state

    def mark(self) -> None:
        """Tell compiled reads of the journal's new records."""
        new, self._marked = self.journal.records[self._marked :], len(self.journal.records)
        chunk = self.shape.chunk_blocks
        stripes = (row // chunk for record in new for run in record.runs for row in (*run[::chunk], run[-1]))
        self.window.mark(stripes, self.journal.size)

    def publish(self) -> None:
        """Let compiled reads use the view. A writer can lack only as many members as parities, so watch one more."""
        pulses = self.pulses or {}
        readable = [index for index, member in self.live.items() if len(pulses[member]) == PULSE_BYTES]
        watched = readable[: self.shape.parities + 1] if self.claimed is None else []
        self.mark()
        if self.claimed is not None or len(watched) == min(self.shape.parities + 1, len(self.live)):
            fds = {index: member.fd for index, member in self.live.items()}
            self.window.publish(self.shape, self.home_rows, fds, {index: pulses[self.live[index]] for index in watched})

    # Reading.

    def _source(self, row: int) -> Record | bool:
        """Return a row's journal record; or else True if the row has a home, and False if it is a hole."""
        return self.journal.by_row.get(row) or row < self.home_rows

    def sources(self, rows: range) -> Iterator[tuple[Record | bool, range]]:
        """Split rows into runs that have one source, and yield each after that source."""
        for source, same in itertools.groupby(rows, self._source):
            numbers = list(same)
            yield source, range(numbers[0], numbers[-1] + 1)

    def gather(self, rows: range) -> Band:
        """Read and reconstruct rows of one group. Only a writer can be sure that they did not change meanwhile."""
        band = Band(self.shape, rows)
        for source, run in self.sources(rows):
            if isinstance(source, Record):
                self.journal.read_rows(source, run, band, self.live)
            elif source:
                for index, member in self.live.items():
                    band.read_home(index, member, run)
            else:
                band.checksums[:, band.part(run)] = hole_checksums(self.shape, run)
        band.reconstruct()
        return band

    def read(self, target: Address, length: int, offset: int, checksums: Address) -> int:
        """Read as `Store.pread_address` says, but raise OSError in place of returning -1."""
        done = 0
        try:
            while done < length:
                piece, band, size = self._read_piece(offset + done, length - done)
                known = band.known_bytes(piece)
                sums = checksums and checksums + done // BLOCK_BYTES * CHECKSUM_BYTES
                _copy_out(band, piece, known, target + done, sums)
                done += known
                if known < piece.length:
                    raise os_error(errno.EIO)
                if offset + done >= size:
                    break
        except OSError:
            if not done:
                raise
        return done

    def _read_piece(self, offset: int, length: int) -> tuple[Piece, Band, int]:
        self.refresh()
        for _ in tries("read"):
            state, size = self.state, self.journal.size
            if offset >= size:
                return Piece(0, range(0), []), Band(self.shape, range(0)), size
            piece = first_piece(self.shape, offset, min(length, size - offset))
            at_home = [row for row in piece.rows if self._source(row) is True]
            band = self.gather(piece.rows)
            if self._is_still_valid(state, at_home):
                break
        if band.lost.any():
            wanted = {
                (index, piece.rows[at])
                for index, start, end in piece.spans
                for at in blocks_of(start, end)
                if ((band.lost[at] & ~band.unknown[at]) >> index) & 1
            }
            repaired = self.repair(band, self._safe_to_repair(at_home))
            self.count(len(wanted | repaired), len(repaired))
        return piece, band, size

    def _safe_to_repair(self, rows: list[int]) -> list[int]:
        """Leave out the last row if a member was cut short, since writing it would hide that from a scrub."""
        with contextlib.suppress(OSError):
            if all(member.length() >= self.shape.member_bytes(self.home_rows) for member in self.live.values()):
                return rows
        return [row for row in rows if row != self.home_rows - 1]

    def _is_still_valid(self, state: State, at_home: list[int]) -> bool:
        self.refresh()
        return self.state == state and not any(row in self.journal.by_row for row in at_home)

    def repair(self, band: Band, at_home: list[int]) -> set[tuple[int, int]]:
        """Write back the reconstructed blocks of these rows, where that is allowed now. Return each (member, row)."""
        state, repaired = self.state, set[tuple[int, int]]()
        for index, member in list(self.live.items()):
            rows = sorted(set(band.reconstructed_rows(index)).intersection(at_home))
            with contextlib.suppress(OSError):
                if rows and not member.error and member.try_lock(Lock.HOME):
                    try:
                        may_write = self._is_still_valid(state, rows) and member in self.live.values()
                        for run in runs(rows) if may_write else ():
                            band.write_home(index, member, run)  # Unreadable checksums must be replaced all at once.
                            repaired.update((index, row) for row in run)
                    finally:
                        member.unlock(Lock.HOME)
        return repaired


def _copy_out(band: Band, piece: Piece, length: int, target: Address, checksums: Address) -> None:
    if not length:
        return
    data = np.concatenate([band.bytes_of(index)[start:end] for index, start, end in piece.spans])
    ctypes.memmove(target, data.ctypes.data, length)
    if checksums:
        sums = np.concatenate([band.checksums[index, blocks_of(start, end)] for index, start, end in piece.spans])
        ctypes.memmove(checksums, sums.ctypes.data, -(-length // BLOCK_BYTES) * CHECKSUM_BYTES)
