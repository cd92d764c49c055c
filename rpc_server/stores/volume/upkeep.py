"""A volume's status, scrub and rebuild. The last two are its writer while they run."""

import contextlib
import errno
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rpc_server.stores.local import LocalStore
from rpc_server.stores.volume import link_name
from rpc_server.stores.volume.create import Name, Progress, link_text, member_path, no_progress
from rpc_server.stores.volume.formats import SUPERBLOCK_BYTES, WHOLE, Superblock
from rpc_server.stores.volume.layout import GROUP_ROWS, blocks_of, groups, mask_of, number_of
from rpc_server.stores.volume.members import FORBIDDEN, Lock, Member, check_room, unsettled
from rpc_server.stores.volume.threads import for_each_group
from rpc_server.stores.volume.view import View, tries
from rpc_server.stores.volume.writer import Writer, home_locked
from rpc_server.wire.file_io import closing_fd, sync_folder
from rpc_server.wire.protocol import BLOCK_BYTES, Area

PROGRESS_ROWS = 256 * GROUP_ROWS  # A rebuild saves its progress after so many.
MAX_LISTED = 1 << 18  # A terabyte has a thousand times as many blocks, and all may be lost.


@dataclass
class Findings:
    """What a scrub or a rebuild found. Blocks are listed by number, in order; past MAX_LISTED they are only counted."""

    repaired: int = 0
    unrepaired: int = 0  # They can be rebuilt, but could not be written.
    lost: list[int] = field(default_factory=list)
    doubtful: list[int] = field(default_factory=list)  # They pass their checks, and disagree with their parity.
    rebuilt_members: list[int] = field(default_factory=list)  # By link.
    more_lost: int = 0
    more_doubtful: int = 0


@contextlib.contextmanager
def _viewed(folder: Name) -> Iterator[View]:
    header = np.zeros((Area.CLIENT - Area.HEADER) // 8, np.int64)
    with closing_fd(os.open(folder, os.O_PATH | os.O_DIRECTORY)) as fd:
        view = View(LocalStore(fd), b".", header.ctypes.data)
        with contextlib.closing(view):
            yield view


def _condition(view: View, member: Member) -> str:
    sb = view.found.get(member)
    if member.fd < 0:
        return "missing" if member.error == errno.ENOENT else "unreadable"
    if sb is None:
        return "unrecognised"
    if sb.volume_id != view.marker.volume_id:
        return "foreign"
    if view.top and member in view.live.values():
        return "short" if member.length() < sb.shape.member_bytes(sb.shape.rows_for(view.top.state.size)) else "ok"
    return "stale" if sb.rebuilt_rows == WHOLE else "rebuilding"


def _describe(view: View, folder: Name) -> list[dict[str, Any]]:
    shaky = unsettled(view.own_superblocks, view.live)
    return [
        {
            "link": link_name(link),
            "path": os.path.realpath(Path(folder, link_name(link))),
            "state": "unsettled" if member in shaky else _condition(view, member),
            "error": os.strerror(member.error) if member.fd < 0 else None,
            "index": sb.index if (sb := view.found.get(member)) else None,
            "generation": sb.state.generation if sb else None,
        }
        for link, member in enumerate(view.links)
    ]


def volume_status(folder: Name) -> dict[str, Any]:
    """Describe a volume, fit for JSON, as healthy, degraded or failed. It writes nothing, and reads no home."""
    with _viewed(folder) as view:
        for _ in tries("read"):
            problem = None
            try:
                view.review()
            except OSError as error:
                if error.errno not in (errno.EIO, *FORBIDDEN):
                    raise
                problem = error.strerror
            members, top = _describe(view, folder), view.top
            short = [member for member, row in zip(view.links, members, strict=True) if row["state"] == "short"]
            if all(member.superblock() == view.found[member] for member in short):  # Else a writer has cut it.
                break
        is_whole = all(row["state"] == "ok" for row in members)
        return {
            "id": view.marker.volume_id.hex(),
            "state": "failed" if problem else "healthy" if is_whole else "degraded",
            "problem": problem,
            "level": top and 4 + top.shape.parities,
            "chunk_bytes": top and top.shape.chunk_bytes,
            "size": top and (top.state.size if problem else view.journal.size),
            "generation": top and top.state.generation,
            "journal_records": None if problem else len(view.journal.records),
            "being_written": any(member.is_locked_elsewhere(Lock.WRITER) for member in view.live.values()),
            "members": members,
        }


def _add_to_list(view: View, numbers: Iterable[int], listed: list[int]) -> int:
    """List those of these blocks that are within the volume. Return how many did not fit."""
    within, room = sorted(n for n in numbers if n * BLOCK_BYTES < view.journal.size), MAX_LISTED - len(listed)
    listed += within[:room]
    return len(within[room:])


def _report(view: View, rows: int, progress: Progress) -> None:
    progress(min(view.journal.size, rows * view.shape.row_bytes), view.journal.size)


def scrub_volume(folder: Name, progress: Progress = no_progress) -> Findings:
    """Check every block of the live members, and every row against its parity, and repair what can be."""
    findings = Findings()
    with _viewed(folder) as view, contextlib.closing(Writer(view)) as writer:
        if view.journal.records:
            writer.checkpoint()
        for member in view.live.values():
            member.evict()
        longest = max(member.length() for member in view.live.values())
        for start in range(0, view.home_rows, GROUP_ROWS):
            if view.shape.member_bytes(start) >= longest:  # Every member ends here, however much should follow.
                rest = range(start * view.shape.data_members, blocks_of(0, view.journal.size).stop)
                findings.more_lost += _add_to_list(view, rest[:MAX_LISTED], findings.lost) + len(rest[MAX_LISTED:])
                break
            band = view.gather(range(start, min(start + GROUP_ROWS, view.home_rows)))
            repaired = len(view.repair(band, list(band.rows)))
            findings.repaired += repaired
            findings.unrepaired += sum(len(band.reconstructed_rows(index)) for index in view.live) - repaired
            lost, doubtful = band.unknown_data(), set[int]()
            for row in band.rows_at_odds():
                if corrected := band.corrected(row):
                    writer.begin()
                    writer.commit(corrected, view.journal.size)
                    findings.repaired += 1
                else:
                    doubtful.update(number_of(view.shape, row, role) for role in range(view.shape.data_members))
            findings.more_lost += _add_to_list(view, lost, findings.lost)
            findings.more_doubtful += _add_to_list(view, doubtful.difference(lost), findings.doubtful)
            _report(view, band.rows.stop, progress)
        if view.roster == view.state.roster:
            writer.checkpoint()  # It syncs the repairs, and writes both superblocks anew.
        else:  # That would make a member stale that may only be away.
            for member in view.live.values():
                member.sync()
    return findings


def rebuild_volume(
    folder: Name, link: int | None = None, to: Name | None = None, progress: Progress = no_progress
) -> Findings:
    """Rebuild the member behind one link, or all that are not live: where their links lead, or one at a new path.

    Run again, it goes on from where it was, unless the volume has been written meanwhile.
    """
    folder, findings = Path(folder), Findings()
    with _viewed(folder) as view, contextlib.closing(Writer(view)) as writer, contextlib.ExitStack() as opened:
        links = _to_rebuild(view, link, to is not None)
        if not links:
            if view.roster == mask_of(range(view.shape.members)) and unsettled(view.own_superblocks, view.live):
                writer.checkpoint()  # It gives all members one state.
            return findings
        if any(view.links[link] in view.live.values() for link in links):
            writer.begin()  # It drops those that are short, if it can.
            if any(view.links[link] in view.live.values() for link in links):
                raise OSError(errno.EIO, "too few members are left to do without one that was cut short; scrub instead")
        if to is not None:
            _repoint(folder, links[0], member_path(folder, links[0], to))
        files = {link: _open_target(view, folder, link, opened) for link in links}
        writer.checkpoint()
        spare = [link for link, member in enumerate(view.links) if member not in view.live.values()]
        vacant = [index for index in range(view.shape.members) if index not in view.live]
        targets = {index: files[link] for link, index in zip(spare, vacant, strict=True) if link in files}
        for member in targets.values():
            writer.lock(member)
        with home_locked(targets.values()):
            _fill(view, writer, targets, findings, progress)
        writer.add_members(targets)
        if not targets.keys() <= view.live.keys():
            raise OSError(errno.EIO, "a rebuilt member failed as it was being added")
        findings.rebuilt_members = links
    return findings


def _to_rebuild(view: View, link: int | None, only_one: bool) -> list[int]:
    needy = [number for number, member in enumerate(view.links) if _condition(view, member) != "ok"]
    if link is None:
        if only_one and len(needy) > 1:
            raise ValueError(f"members {' and '.join(map(str, needy))} need a rebuild; say which goes to the new path")
        return needy
    if not 0 <= link < len(view.links):
        raise ValueError(f"the members are numbered from 0 to {len(view.links) - 1}, not {link}")
    return [link] if link in needy else []


def _repoint(folder: Path, link: int, path: Path) -> None:
    name = folder / link_name(link)
    if os.path.realpath(name) == os.path.realpath(path):
        return  # By an earlier run.
    for taken in (path, None if name.is_symlink() else name):
        if taken and os.path.lexists(taken):
            raise OSError(errno.EEXIST, os.strerror(errno.EEXIST), str(taken))
    path.parent.resolve(strict=True)
    name.unlink(missing_ok=True)
    name.symlink_to(link_text(folder, path))
    sync_folder(folder)


def _open_target(view: View, folder: Path, link: int, opened: contextlib.ExitStack) -> Member:
    """Open the file to rebuild into: a new one, a blank one as a crash may leave, or a member that is not live."""
    path = Path(os.path.realpath(folder / link_name(link)))
    member = Member(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOCTTY, 0o666))  # No FIFO blocks O_RDWR.
    opened.callback(os.close, member.fd)
    sb = member.superblock()
    is_blank = path.is_file() and member.read(SUPERBLOCK_BYTES + 1, 0) == bytes(min(member.length(), SUPERBLOCK_BYTES))
    is_ours = sb.volume_id == view.marker.volume_id if sb else is_blank
    others = (other for other in view.live.values() if other is not view.links[link])
    if not is_ours or any(other.identity == member.identity for other in others):
        advice = "move it away, or rebuild onto a new path"
        raise OSError(errno.EEXIST, f"{link_name(link)} leads to a file that is not that member; {advice}", str(path))
    if is_blank:
        with contextlib.suppress(OSError):  # It is another user's, or its file system has no modes.
            os.fchmod(member.fd, os.fstat(next(iter(view.live.values())).fd).st_mode & 0o777)
    sync_folder(path.parent)
    return view.links[link] if view.links[link].identity == member.identity and not view.links[link].error else member


def _save_progress(view: View, targets: dict[int, Member], rows: int) -> None:
    """Sync the targets, and record in them that so many rows are rebuilt. One superblock is always whole."""
    for offset in (0, BLOCK_BYTES):
        for index, member in targets.items():
            member.sync()
            member.write(Superblock(view.marker.volume_id, index, view.shape, rows, view.state).pack(), offset)
    for member in targets.values():
        member.sync()


def _rows_done(view: View, index: int, member: Member) -> int:
    sb = member.superblock()
    if sb is None or (sb.index, sb.state.changed_ns) != (index, view.state.changed_ns):
        return 0
    return max(sb.rebuilt_rows, 0) if member.length() >= view.shape.member_bytes(view.home_rows) else 0


def _fill_group(view: View, targets: dict[int, Member], rows: range) -> list[int]:
    """Rebuild one group of rows, from any thread. Return the numbers of the blocks that are lost."""
    band = view.gather(rows)
    for index, member in targets.items():
        band.write_home(index, member)
        member.start_sync(view.shape.member_bytes(rows.start), view.shape.member_bytes(rows.stop))
    return band.unknown_data()


def _fill(view: View, writer: Writer, targets: dict[int, Member], findings: Findings, progress: Progress) -> None:
    """Write all rows to the targets, from where an earlier run stopped. Lost blocks fail their checks there too."""
    length = view.shape.member_bytes(view.home_rows)
    first = saved = min(view.home_rows, *(_rows_done(view, index, member) for index, member in targets.items()))
    check_room(targets.values(), length)
    _save_progress(view, targets, first)
    for member in targets.values():
        member.trim(length)
        member.allocate(0, length)
    for start in range(first, view.home_rows, PROGRESS_ROWS):
        end = min(start + PROGRESS_ROWS, view.home_rows)
        with contextlib.closing(for_each_group(partial(_fill_group, view, targets), groups(start, end))) as filled:
            for group, lost in filled:
                findings.more_lost += _add_to_list(view, lost, findings.lost)
                _report(view, group.stop, progress)
        if findings.lost:
            writer.confirm()  # If a member has just failed, the new one must not take its place and make it stale.
        else:  # Another run must come upon the lost blocks too.
            saved = end
        _save_progress(view, targets, saved)
