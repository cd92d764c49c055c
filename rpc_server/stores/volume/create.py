"""Make a volume. Its marker is written last, so one that was not finished is no volume."""

import contextlib
import errno
import os
import stat
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rpc_server.stores import protection
from rpc_server.stores.volume import MARKER, link_name
from rpc_server.stores.volume.band import Band, hole_checksums
from rpc_server.stores.volume.formats import ID_BYTES, WHOLE, Marker, State, Superblock, random_word
from rpc_server.stores.volume.layout import Shape, check_size, groups, home_of, mask_of
from rpc_server.stores.volume.members import Member, check_room
from rpc_server.stores.volume.threads import for_each_group
from rpc_server.wire.file_io import closing_fd, drafted, read_fully, sync_folder
from rpc_server.wire.protocol import BLOCK_BYTES, MAX_TAG

CHUNK_BYTES = 32 << 10  # A read of 128 KiB is then a stripe of four, and has what a missing chunk is rebuilt from.
JOURNAL_BYTES = 64 << 20

Name = str | os.PathLike[str]
Progress = Callable[[int, int], None]  # Told the bytes done and the bytes in all. It may raise, to interrupt.
_Fill = Callable[[Shape, range, list[Member]], None]  # Writes one group of rows to the members, from any thread.


def no_progress(done: int, total: int) -> None:
    """Report nothing."""


def member_path(folder: Path, link: int, given: Name) -> Path:
    """Return a member's path: `given`, or if that is a folder, a file in it that is named after the volume."""
    path = Path(given)
    return path / f"{folder.resolve().name}.{link}" if path.is_dir() else path


def link_text(folder: Path, member: Path) -> str:
    """Return a link's target: relative, unless the two share only /. A shared server follows no absolute link."""
    start, end = folder.resolve(), member.parent.resolve() / member.name
    return str(end) if os.path.commonpath([start, end]) == "/" else os.path.relpath(end, start)


def _fill_with_zeros(shape: Shape, rows: range, files: list[Member]) -> None:
    for member, checksums in zip(files, hole_checksums(shape, rows), strict=True):
        member.write(checksums, home_of(shape, rows.start)[1])


def create_volume(
    folder: Name,
    members: Sequence[Name],
    size: int = 0,
    *,
    level: int = 5,
    chunk_bytes: int = CHUNK_BYTES,
    journal_bytes: int = JOURNAL_BYTES,
    progress: Progress = no_progress,
    fill: _Fill = _fill_with_zeros,
) -> None:
    """Make a volume, of zeros by default. If it fails, it leaves nothing."""
    folder, chunk_blocks = Path(folder), 0 if chunk_bytes % BLOCK_BYTES else chunk_bytes // BLOCK_BYTES
    shape = Shape(len(members), level - 4, chunk_blocks, journal_bytes // BLOCK_BYTES, 1 + random_word() % MAX_TAG)
    shape.check()
    check_size(size)
    with contextlib.ExitStack() as opened, contextlib.ExitStack() as undo:
        folder.mkdir()
        undo.callback(folder.rmdir)
        paths, files = [member_path(folder, link, name) for link, name in enumerate(members)], []
        for link, path in enumerate(paths):
            files.append(Member(os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)))
            opened.callback(os.close, files[-1].fd)
            undo.callback(path.unlink)
            (folder / link_name(link)).symlink_to(link_text(folder, path))
            undo.callback((folder / link_name(link)).unlink)
        marker = Marker(os.urandom(ID_BYTES), shape.members)
        _write_members(files, marker, shape, size, fill, progress)
        for parent in {folder, folder.parent, *(path.parent for path in paths)}:
            sync_folder(parent)
        undo.callback((folder / MARKER).unlink, missing_ok=True)
        with drafted(folder / MARKER) as draft:
            draft.write_bytes(marker.pack())
        undo.pop_all()


def import_volume(source: Name, folder: Name, members: Sequence[Name], **options: Any) -> None:
    """Make a volume with the bytes of a regular file. The options are those of `create_volume`."""
    local = threading.local()

    def fill(shape: Shape, rows: range, files: list[Member]) -> None:
        if not hasattr(local, "band") or len(local.band.rows) != len(rows):  # Fresh pages would cost the most.
            local.band, local.data = Band(shape, rows), np.empty(len(rows) * shape.row_bytes, np.uint8)
        band, data, offset = local.band, local.data, rows.start * shape.row_bytes
        count = min(len(data), before.st_size - offset)
        if read_fully(fd, data[:count], offset) < count or os.fstat(fd).st_mtime_ns != before.st_mtime_ns:
            raise OSError(errno.ESTALE, "it changed while it was being imported", os.fspath(source))
        data[count:] = 0
        band.rows = rows
        band.take_stripes(data)
        for turn in range(shape.members):  # Writes to one file take turns, so the threads start on different ones.
            index = (turn + rows.start // len(rows)) % shape.members
            band.write_home(index, files[index])
            files[index].start_sync(shape.member_bytes(rows.start), shape.member_bytes(rows.stop))

    with closing_fd(os.open(source, os.O_RDONLY if os.path.isfile(source) else os.O_PATH)) as fd:  # A FIFO would block.
        before = os.fstat(fd)
        if not stat.S_ISREG(before.st_mode):
            raise OSError(errno.EINVAL, "only a regular file can be imported", os.fspath(source))
        _refuse_damage(os.fspath(source))
        create_volume(folder, members, before.st_size, fill=fill, **options)


def _write_members(
    files: list[Member], marker: Marker, shape: Shape, size: int, fill: _Fill, progress: Progress
) -> None:
    rows = shape.rows_for(size)
    check_room(files, shape.member_bytes(rows))
    for member in files:
        member.allocate(0, shape.member_bytes(rows))
    with contextlib.closing(for_each_group(lambda group: fill(shape, group, files), groups(0, rows))) as filled:
        for group, _ in filled:
            progress(min(size, group.stop * shape.row_bytes), size)
    first = State(0, random_word(), random_word(), mask_of(range(shape.members)), random_word(), size, time.time_ns())
    second = first.successor(first.roster)
    for index, member in enumerate(files):
        for state in (first, second):
            member.write_superblock(Superblock(marker.volume_id, index, shape, WHOLE, state))
        member.start_sync(0, shape.member_bytes(rows))
    for member in files:
        member.sync()


def _refuse_damage(source: str) -> None:
    """Raise if a file fails its sidecar's check, since a volume would give the damage checksums of its own."""
    if protection.sidecar_fault(source) == 0 and (bad := next(protection.bad_blocks(source), None)):
        raise OSError(errno.EIO, f"the block at offset {bad.offset} fails its sidecar's check", source)
