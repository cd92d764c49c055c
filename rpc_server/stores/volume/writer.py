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
import itertools
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from rpc_server.stores.volume import PASSING, layout, link_name
from rpc_server.stores.volume.band import Band
from rpc_server.stores.volume.batch import Batch
from rpc_server.stores.volume.encoder import Encoder
from rpc_server.stores.volume.formats import WHOLE, Pulse, Record, State, Superblock, random_word
from rpc_server.stores.volume.homes import JournalCopy, new_checksums
from rpc_server.stores.volume.journal import offset_of, record_writer
from rpc_server.stores.volume.members import Lock, Member, check_room, patiently
from rpc_server.stores.volume.threads import MemberThread, outcome
from rpc_server.stores.volume.updates import Patch, Stripe, Update, by_stripe, first_patch
from rpc_server.stores.volume.view import View, tries
from rpc_server.wire.file_io import os_error

_NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG
_BEHIND_BLOCKS = 256  # The disks are started on each MiB of a member's journal.
_THREAD_ROWS = 32  # To write fewer to each member takes less time than to wake their threads.
_MANY_ROWS, _MANY_READS = 4096, 64  # See `note_slow_read`.


@contextlib.contextmanager
def home_locked(members: Iterable[Member]) -> Iterator[None]:
    with contextlib.ExitStack() as locks:
        for member in members:
            for _ in tries("written", pause_s=0.001):
                if member.try_lock(Lock.HOME):
                    locks.callback(member.unlock, Lock.HOME)
                    break
        yield


def _write_own(by_member: np.ndarray, offset: int, index: int, member: Member) -> None:
    member.write(by_member[index], offset)


class Writer:
    def __init__(self, view: View) -> None:
        self._view = view
        self._locked: list[Member] = []
        self._journal_id: int | None = None  # The one that this writer began.
        self._synced_blocks = 0
        self._reserved_rows = 0
        self._started_blocks = 0  # The disks have been started on so much of the journal.
        self._rows_by_group = Counter[int]()  # How many are in place.
        self._slow_reads = 0
        self._threads = [MemberThread() for _ in view.links]
        self._rewrites_new_rows = False  # If so, none is put in place until the journal has been full.
        self._failure = 0
        try:
            self._claim()
            self._encoder = Encoder(view)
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
        for thread in self._threads:
            thread.finish()
        if self._locked:
            self._view.claimed = None
            self._view.invalidate()
        while self._locked:
            member = self._locked.pop()
            member.unlock(Lock.JOURNAL)
            member.unlock(Lock.WRITER)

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
        """Write bytes, and return the count. Raise only if none was written, or on a failure."""
        layout.check_size(offset + len(data))
        done = 0
        self.begin()
        try:
            while done < len(data):
                done += self._write_some(Update(offset + done, data[done:]))
        except OSError:
            if not done or self._failure:
                raise
        return done

    def _write_some(self, update: Update) -> int:
        """Write as many of these bytes as go in one record, and return the count."""
        shape = self._view.shape
        length = min(len(update.data) // shape.stripe_bytes * shape.stripe_bytes, shape.record_rows * shape.row_bytes)
        if length and not update.offset % shape.stripe_bytes:
            self._commit_stripes(by_stripe(shape, [Update(update.offset, update.data[:length])])[0])
            return length
        patch = first_patch(shape, update)
        self._commit_patches([patch])
        return len(patch.updates[0].data)

    def write_together(self, updates: Sequence[Update]) -> None:
        """Write ranges that do not overlap, in no order and in few records. After an error, any may be unwritten."""
        layout.check_size(max(update.end for update in updates))
        self.begin()
        view, most_rows = self._view, self._view.shape.record_rows
        stripes, patches = by_stripe(view.shape, updates)
        chunk, home_rows = view.shape.chunk_blocks, view.home_rows
        for _, alike in itertools.groupby(stripes, lambda stripe: stripe.number * chunk < home_rows):
            while some := list(itertools.islice(alike, most_rows // chunk)):
                self._commit_stripes(some)
        for start in range(0, len(patches), most_rows // chunk):
            self._commit_patches(patches[start : start + most_rows // chunk])

    def _commit_stripes(self, stripes: Sequence[Stripe]) -> None:
        end = (stripes[-1].number + 1) * self._view.shape.stripe_bytes
        self._append(self._encoder.of_stripes(stripes), max(self._view.journal.size, end), is_whole=True)

    def _commit_patches(self, patches: Sequence[Patch]) -> None:
        end = max(update.end for patch in patches for update in patch.updates)
        self._append(self._encoder.of_patches(patches), max(self._view.journal.size, end), is_whole=False)

    def truncate(self, size: int) -> None:
        layout.check_size(size)
        self.begin()
        view, shape = self._view, self._view.shape
        batch = Batch.of([Band(shape, range(0))])
        if size >= view.journal.size:
            self._append(batch, size, is_whole=False)
            return
        # What is left of the last stripe becomes zeros in the same record, which no other joins in the journal.
        self.checkpoint()
        if tail := -size % shape.stripe_bytes:
            batch = self._encoder.of_patches([first_patch(shape, Update(size, np.zeros(tail, np.uint8)))])
        self._append(batch, size, is_whole=False)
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

    def note_slow_read(self) -> None:
        """Count a read that was left to Python. When many meet a long journal, make a checkpoint, which ends that."""
        journal = self._view.journal
        if not self._failure and self._journal_id == journal.id and len(journal.by_row) > _MANY_ROWS:
            self._slow_reads += 1
            if self._slow_reads % _MANY_READS == 0:
                with contextlib.suppress(OSError):  # The read has its bytes. A failure shows in the next change.
                    self.checkpoint()

    def commit(self, band: Band, size: int, is_whole: bool = False) -> None:
        """Append one record after `begin`, with a band's rows and the volume's new size. The band may then be reused.

        It has at most `Shape.record_rows`, of one group. If it `is_whole` stripes, they go in place if they may.
        """
        self._append(Batch.of([band]), size, is_whole)

    def _append(self, batch: Batch, size: int, is_whole: bool) -> None:
        view = self._view
        self._make_room(batch.runs)
        self._reserve(view.shape.rows_for(size))
        journal = view.journal
        changed_ns = max(time.time_ns(), journal.changed_ns + 1)
        in_place = is_whole and not self._rewrites_new_rows and all(map(journal.may_be_in_place, batch.runs))
        record = Record(journal.id, journal.end, batch.runs, size, changed_ns, in_place)
        with self._fail_on_error():
            self._write_record(record, batch)
            journal.add(record)
            view.mark()
            self._write_pulse()
            self._commit_roster()
            self._write_behind(record)

    def _make_room(self, runs: Sequence[range]) -> None:
        """Make a checkpoint if the journal cannot take a record of these rows."""
        journal = self._view.journal
        is_past_reach = journal.rows_in_place and any(run.stop > journal.reach for run in runs)
        if is_past_reach or journal.end + 1 + sum(map(len, runs)) > self._view.shape.journal_blocks:
            self.checkpoint()
            self._rewrites_new_rows = False
        elif not all(map(journal.rows_in_place.isdisjoint, runs)):  # Copying this record home would spoil that one.
            self.checkpoint()
            self._rewrites_new_rows = True

    def _write_record(self, record: Record, batch: Batch) -> None:
        self._on_all(record_writer(self._view.shape, record, batch), at_once=record.row_count >= _THREAD_ROWS)
        self._view.journal.written[record.place] = batch.checksums.copy()

    def _write_behind(self, record: Record) -> None:
        """Start the disks on long ranges that are complete: the journal so far, and groups that are all in place."""
        shape = self._view.shape
        if record.end - self._started_blocks >= _BEHIND_BLOCKS:
            self._start_sync(offset_of(self._started_blocks), offset_of(record.end))
            self._started_blocks = record.end
        for run in record.runs if record.is_in_place else ():
            group = run.start // layout.GROUP_ROWS
            self._rows_by_group[group] += len(run)
            if self._rows_by_group[group] == layout.GROUP_ROWS:
                self._start_sync(*(shape.member_bytes(edge * layout.GROUP_ROWS) for edge in (group, group + 1)))

    def _start_sync(self, start: int, end: int) -> None:
        for index, member in self._view.live.items():
            self._threads[index].submit(functools.partial(member.start_sync, start, end))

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
                self._write_record(record, Batch.of(view.journal.bands_of(record, view.live)))
        self._synced_blocks = 0
        self._checkpoint()
        for member in view.live.values():
            with contextlib.suppress(OSError):  # It only spares readers some checks.
                member.try_lock(Lock.JOURNAL)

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
                self._write_homes(rows)
                self._sync_all()
            self._synced_blocks = self._started_blocks = self._reserved_rows = self._slow_reads = 0
            self._rows_by_group.clear()
            self._advance(journal_id=random_word(), size=journal.size, changed_ns=journal.changed_ns)
            self._journal_id = view.journal.id
            self._on_all(lambda _, member: member.trim(shape.member_bytes(rows)))
            self._commit_roster()

    def _write_homes(self, end_row: int) -> None:
        view = self._view
        for checksums, offset in new_checksums(view, end_row):
            self._on_all(functools.partial(_write_own, checksums, offset))
        journal_copy = JournalCopy(view)
        self._on_all(journal_copy.copy, at_once=journal_copy.row_count >= _THREAD_ROWS)
        for run in layout.runs(sorted(journal_copy.rows_left)):
            self._on_all(view.gather(run).write_home)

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
        # Linux reports a lost write only once, so a sync is not repeated.
        self._on_all(lambda _, member: member.sync(), may_repeat=False, at_once=True)

    def _on_all(self, action: Callable[[int, Member], None], may_repeat: bool = True, at_once: bool = False) -> None:
        """Call `action` for each live member, in turn or in a thread each, and drop those for which it fails."""
        attempt = functools.partial(patiently, action) if may_repeat else action
        calls = {index: functools.partial(attempt, index, member) for index, member in self._view.live.items()}
        errors: Iterable[BaseException | None] = map(outcome, calls.values())
        if at_once:
            answers = [self._threads[index].submit(call) for index, call in calls.items()]
            errors = [answer.get() for answer in answers]
        for index, error in zip(calls, errors, strict=True):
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
