"""The one writer of a volume. It holds the WRITER lock of every live member, and one thread at a time uses it.

    claimed -> begun (at its first change) -> closed
                     \\-> failed: too few members are left. It unlocks them, and every later call gives that errno.

A write adds records to the journal, and syncs nothing. A checkpoint syncs the journal, writes its rows at home, syncs
them, and only then names a new journal. Whole stripes need no read, and new ones are written only once, in place.

A member that fails a write or a sync is left off the roster, durably, before the call returns. A passing error costs no
member: if it outlasts a few tries, the writer fails, as if it had crashed.

Each change of state takes two generations, both synced. A crash can leave a member one behind, so one that is further
behind has missed a change, and is stale. Only the second names the new journal, so a member that is one behind either
has all rows at home, or is read beneath the old journal. The only wait for another process is for a repair to end.
"""

import contextlib
import errno
import functools
import os
import time
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from rpc_server.stores.volume import PASSING, layout, link_name
from rpc_server.stores.volume.band import Band, hole_checksums
from rpc_server.stores.volume.formats import WHOLE, Pulse, Record, State, Superblock, random_word
from rpc_server.stores.volume.journal import write_record
from rpc_server.stores.volume.layout import Piece
from rpc_server.stores.volume.members import Lock, Member, check_room, patiently
from rpc_server.stores.volume.threads import outcome, outcomes_at_once
from rpc_server.stores.volume.view import View, tries
from rpc_server.wire.file_io import os_error
from rpc_server.wire.protocol import BLOCK_BYTES

_NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
_BEHIND_ROWS = 512  # The disks are started on each 2 MiB of a member.
_THREAD_ROWS = 128  # To write fewer to a member takes less time than to start a thread.


@contextlib.contextmanager
def home_locked(members: Iterable[Member]) -> Iterator[None]:
    with contextlib.ExitStack() as locks:
        for member in members:
            for _ in tries("written", pause_s=0.001):
                if member.try_lock(Lock.HOME):
                    locks.callback(member.unlock, Lock.HOME)
                    break
        yield


class Writer:
    def __init__(self, view: View) -> None:
        self._view = view
        self._locked: list[Member] = []
        self._journal_id: int | None = None  # The one that this writer began.
        self._synced_blocks = 0
        self._reserved_rows = 0
        self._dirty_rows = 0
        self._rewrites_new_rows = False  # If so, none is put in place until the journal has been full.
        self._failure = 0
        try:
            self._claim()
        except BaseException:
            self._unlock_all()
            raise

    def _claim(self) -> None:
        view = self._view
        for _ in tries("opened"):
            view.review(to_write=True)
            view.check_permission()
            unlocked = [member for member in view.live.values() if member not in self._locked]
            if not unlocked:
                break
            for member in unlocked:
                self.lock(member)
        view.claimed = list(view.live.values())
        view.invalidate()
        view.refresh()

    def lock(self, member: Member) -> None:
        if member.error:
            name = link_name(self._view.links.index(member))
            raise OSError(member.error, f"{name} cannot be written: {os.strerror(member.error)}")
        if not member.try_lock(Lock.WRITER):
            raise OSError(errno.EBUSY, "another process or mount is writing the volume")
        self._locked.append(member)

    def _unlock_all(self) -> None:
        if self._locked:
            self._view.claimed = None
            self._view.invalidate()
        while self._locked:
            self._locked.pop().unlock(Lock.WRITER)

    def close(self) -> None:
        try:
            if not self._failure and self._view.journal.records:
                self.checkpoint()
        finally:
            self._unlock_all()

    def check(self) -> None:
        if self._failure:
            raise os_error(self._failure)

    # Changes.

    def write(self, data: np.ndarray, offset: int) -> int:
        """Write bytes, and return the count. Raise only if none was written, or on a failure.

        Parity and checksums are made from a copy, so it does no harm if a client changes `data` meanwhile.
        """
        layout.check_size(offset + len(data))
        done = 0
        self.begin()
        try:
            while done < len(data):
                done += self._write_some(data[done:], offset + done)
        except OSError:
            if not done or self._failure:
                raise
        return done

    def _write_some(self, data: np.ndarray, offset: int) -> int:
        """Write as many of these bytes as go in one record, and return the count."""
        view, shape = self._view, self._view.shape
        if stripes := layout.first_stripes(shape, offset, len(data)):
            band, length = Band(shape, stripes), len(stripes) * shape.row_bytes
            band.take_stripes(data[:length])
        else:
            piece = layout.first_piece(shape, offset, len(data))
            band, length = self._updated(piece, data), piece.length
        self.commit(band, max(view.journal.size, offset + length), is_whole=bool(stripes))
        return length

    def truncate(self, size: int) -> None:
        layout.check_size(size)
        self.begin()
        view, shape = self._view, self._view.shape
        band = Band(shape, range(0))
        if size >= view.journal.size:
            self.commit(band, size)
            return
        # What is left of the last stripe becomes zeros in the same record, which no other joins in the journal.
        self.checkpoint()
        if tail := -size % shape.stripe_bytes:
            band = self._updated(layout.first_piece(shape, size, tail), np.zeros(tail, np.uint8))
        self.commit(band, size)
        self.checkpoint()

    def sync(self) -> None:
        """Make the journal durable, with any records that an earlier writer left in it."""
        self.check()
        self._view.refresh()
        if self._view.journal.records:
            self.begin()
            with self._fail_on_error():
                self._sync_journal()
                self._commit_roster()

    def _updated(self, piece: Piece, source: np.ndarray) -> Band:
        """Return a piece's rows with `source` written over it. Raise EIO if they would keep an unknown data block."""
        view, shape = self._view, self._view.shape
        band = view.gather(piece.rows)
        if any(row < view.home_rows and row not in view.journal.by_row for row in piece.rows):
            band.check_parity()  # Or the new parity would vouch for a block that has missed a write at home.
        for index, start, end in piece.spans:
            band.bytes_of(index)[start:end], source = source[: end - start], source[end - start :]
            band.unknown[-(-start // BLOCK_BYTES) : end // BLOCK_BYTES] &= ~(1 << index)
        if band.lost.any():
            stripe = piece.rows.start // shape.chunk_blocks
            data_members = layout.mask_of(layout.member_of(shape, stripe, role) for role in range(shape.data_members))
            if (band.unknown & data_members).any():
                raise os_error(errno.EIO)
            repaired = sum(len(band.reconstructed_rows(index)) for index in view.live)
            view.count(repaired, repaired)
        band.encode()
        return band

    def commit(self, band: Band, size: int, is_whole: bool = False) -> None:
        """Append one record, with a band's rows and the volume's new size. Whole stripes go in place if they may."""
        view = self._view
        is_past_reach = view.journal.rows_in_place and band.rows.stop > view.journal.reach
        if is_past_reach or view.journal.end + 1 + len(band.rows) > view.shape.journal_blocks:
            self.checkpoint()
            self._rewrites_new_rows = False
        elif not view.journal.rows_in_place.isdisjoint(band.rows):  # Copying this record home would spoil that one.
            self.checkpoint()
            self._rewrites_new_rows = True
        self._reserve(view.shape.rows_for(size))
        journal = view.journal
        changed_ns = max(time.time_ns(), journal.changed_ns + 1)
        in_place = is_whole and not self._rewrites_new_rows and journal.may_be_in_place(band.rows)
        record = Record(journal.id, journal.end, band.rows.start, len(band.rows), size, changed_ns, in_place)
        with self._fail_on_error():
            self._write_record(record, band)
            journal.add(record)
            view.mark()
            self._write_pulse()
            self._commit_roster()

    def _write_record(self, record: Record, band: Band) -> None:
        self._on_all(functools.partial(write_record, record, band), at_once=len(band.rows) >= _THREAD_ROWS)
        self._view.journal.written[record] = band.checksums
        self._write_behind(len(band.rows))

    def _write_behind(self, rows: int) -> None:
        """Count rows as written, and now and then start the disks on them, so that the next sync has less to do."""
        self._dirty_rows += rows
        if self._dirty_rows >= _BEHIND_ROWS:
            self._dirty_rows = 0
            self._on_all(lambda _, member: member.start_sync())

    def _reserve(self, rows: int) -> None:
        """Allocate homes now, so that a full disk fails this call and costs no member. They read as zeros."""
        view = self._view
        start = max(self._reserved_rows, view.home_rows)
        if rows <= start:
            return
        rows += -rows % layout.GROUP_ROWS
        old, new = view.shape.member_bytes(start), view.shape.member_bytes(rows)
        check_room(view.live.values(), new)
        for index, member in list(view.live.items()):
            try:
                patiently(member.allocate, old, new)
            except OSError as error:
                with self._fail_on_error():
                    if error.errno not in (*_NO_ROOM, *PASSING):
                        self._drop(index, error)
                        continue
                    self._on_all(lambda _, member: member.trim(old))
                raise
        self._reserved_rows = rows

    # Checkpoints.

    def begin(self) -> None:
        """Prepare for a change. The first time, finish what an earlier writer left, and start a new journal."""
        self.check()
        view = self._view
        view.refresh()
        if self._journal_id == view.journal.id:
            with self._fail_on_error():
                self._commit_roster()
            if view.journal.size < view.state.size:  # Growth would bring back what was cut off.
                self._checkpoint()
            return
        home_bytes = view.shape.member_bytes(view.home_rows)
        with self._fail_on_error():
            self.confirm()  # Some may be a generation behind.
            for index, member in list(view.live.items()):
                if member.length() < home_bytes and len(view.live) > view.shape.data_members:
                    self._drop(index, os_error(errno.EIO))  # Growth would hide that it was cut short.
            self._commit_roster()
            self._clear_new_homes()
            for record in view.journal.records:  # One that only just counts would not outlast another loss.
                self._write_record(record, view.journal.band_of(record, view.live))
        self._synced_blocks = 0
        self._checkpoint()

    def _clear_new_homes(self) -> None:
        """Remove what a crash left past the state's size, but for the records in place. Holes must hold zeros."""
        view = self._view
        self._reserved_rows = end = max(view.journal.rows_in_place, default=view.home_rows - 1) + 1
        self._on_all(lambda _, member: member.trim(view.shape.member_bytes(end)))
        for rows in layout.runs([row for row in range(view.home_rows, end) if row not in view.journal.rows_in_place]):
            self._on_all(Band(view.shape, rows).write_home)

    def checkpoint(self) -> None:
        self.begin()
        if self._view.journal.records:
            self._checkpoint()

    def _checkpoint(self) -> None:
        view = self._view
        shape, journal = view.shape, view.journal
        rows = shape.rows_for(journal.size)
        self._reserve(rows)
        with home_locked(list(view.live.values())), self._fail_on_error():
            if journal.records:
                self._sync_journal()
                view.publish()
                for group in layout.groups(view.home_rows, rows):
                    self._write_new_checksums(group)
                for run in layout.runs(sorted(journal.by_row.keys() - journal.rows_in_place)):
                    self._on_all(view.gather(run).write_home, at_once=len(run) >= _THREAD_ROWS)
                    self._write_behind(len(run))
                self._sync_all()
            self._synced_blocks = self._reserved_rows = 0
            self._advance(journal_id=random_word(), size=journal.size, changed_ns=journal.changed_ns)
            self._journal_id = view.journal.id
            self._on_all(lambda _, member: member.trim(shape.member_bytes(rows)))
            self._commit_roster()

    def _write_new_checksums(self, rows: range) -> None:
        """Write the checksums of one group's rows past the state's size: those of its rows in place, and of holes."""
        view, journal = self._view, self._view.journal
        checksums, (_, offset) = hole_checksums(view.shape, rows), layout.home_of(view.shape, rows.start)
        for record in {journal.by_row[row] for row in journal.rows_in_place.intersection(rows)}:
            start = record.first_row - rows.start
            checksums[:, start : start + record.row_count] = journal.checksums_of(record, view.live)
        self._on_all(lambda index, member: member.write(checksums[index], offset))

    def _sync_journal(self) -> None:
        if self._synced_blocks < self._view.journal.end:
            self._sync_all()
            self._synced_blocks = self._view.journal.end
            self._write_pulse()

    # The state.

    def confirm(self) -> None:
        """Give each live member the state's superblock, durably. Raise if too few take it."""
        with self._fail_on_error():
            self._on_all(functools.partial(self._write_superblock, self._view.state))
            self._sync_all()

    def add_members(self, rebuilt: dict[int, Member]) -> None:
        """Make rebuilt members live. They must be locked and have all rows on their disks, and the journal be empty."""
        view = self._view
        with self._fail_on_error():
            view.live = dict(sorted((view.live | rebuilt).items()))
            view.claimed = list(view.live.values())
            self.confirm()
            self._advance()

    def _commit_roster(self) -> None:
        if self._view.state.roster != self._view.roster:
            self._advance()

    def _advance(self, **changes: int) -> None:
        """Change the state, in two synced generations with the same roster. A member that fails restarts the count."""
        view, steps = self._view, 0
        state = view.state
        while steps < 2 or state.roster != view.roster:
            steps = steps + 1 if state.roster == view.roster else 1
            state = state.successor(view.roster)._replace(**changes if steps == 2 else {})
            self._on_all(functools.partial(self._write_superblock, state))
            self._sync_all()
            if steps == 2:
                view.enter(state)
                self._write_pulse()
        view.publish()

    def _write_superblock(self, state: State, index: int, member: Member) -> None:
        view = self._view
        view.found[member] = Superblock(view.marker.volume_id, index, view.shape, WHOLE, state)
        member.write_superblock(view.found[member])

    def _write_pulse(self) -> None:
        view = self._view
        pulse = Pulse(random_word(), view.journal.id, max(self._synced_blocks, view.journal.synced_blocks)).pack()
        self._on_all(lambda _, member: member.write(pulse, layout.PULSE_OFFSET))
        view.pulses = dict.fromkeys(view.live.values(), pulse)

    # Failures.

    def _sync_all(self) -> None:
        self._dirty_rows = 0
        # Linux reports a lost write only once, so a sync is not repeated.
        self._on_all(lambda _, member: member.sync(), may_repeat=False, at_once=True)

    def _on_all(self, action: Callable[[int, Member], None], may_repeat: bool = True, at_once: bool = False) -> None:
        """Call `action` for each live member, in turn or in a thread each, and drop those for which it fails."""
        live = list(self._view.live.items())
        attempt = functools.partial(patiently, action) if may_repeat else action
        calls = [functools.partial(attempt, *item) for item in live]
        for (index, _), error in zip(live, outcomes_at_once(calls) if at_once else map(outcome, calls), strict=True):
            if isinstance(error, OSError):
                self._drop(index, error)
            elif error:
                raise error

    def _drop(self, index: int, error: OSError) -> None:
        if error.errno in PASSING:
            raise error
        view = self._view
        view.found.pop(view.live.pop(index), None)
        view.claimed = list(view.live.values())
        if len(view.live) < view.shape.data_members:
            raise error

    @contextlib.contextmanager
    def _fail_on_error(self) -> Iterator[None]:
        """Guard steps that cannot be left half done. An error fails the writer, and leaves members as a crash would."""
        try:
            yield
        except BaseException as error:
            self._failure = getattr(error, "errno", None) or errno.EIO
            self._unlock_all()
            raise
