"""Making a volume. Its marker is written last, so one that was not finished is no volume."""

import contextlib
import errno
import os
import stat
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from rpc_server.stores.volume import MARKER, link_name
from rpc_server.stores.volume.band import Band, hole_checksums
from rpc_server.stores.volume.formats import ID_BYTES, WHOLE, Marker, State, Superblock, random_word
from rpc_server.stores.volume.layout import GROUP_ROWS, Shape, check_size, groups, home_of, mask_of, member_of
from rpc_server.stores.volume.members import Member
from rpc_server.stores.volume.writer import check_room
from rpc_server.wire.file_io import read_fully, sync_folder
from rpc_server.wire.protocol import BLOCK_BYTES, MAX_TAG

CHUNK_BYTES = 32 << 10  # A read of 128 KiB is then a stripe of four, and has what a missing chunk is rebuilt from.
JOURNAL_BYTES = 16 << 20

Name = str | os.PathLike[str]
Progress = Callable[[int, int], None]  # Told the bytes done and the bytes in all. It may raise, to interrupt.
_Fill = Callable[[Shape, range, list[Member]], None]

_THREADS = 8


def no_progress(done: int, total: int) -> None:
    """The default."""


def member_path(folder: Path, link: int, given: Name) -> Path:
    """A folder stands for a file in it that is named after the volume."""
    path = Path(given)
    return path / f"{folder.resolve().name}.{link}" if path.is_dir() else path


def link_text(folder: Path, member: Path) -> str:
    """Relative, unless they have only / in common. A shared server follows no absolute link."""
    start, end = folder.resolve(), member.parent.resolve() / member.name
    return str(end) if os.path.commonpath([start, end]) == "/" else os.path.relpath(end, start)


def create_volume(
    folder: Name,
    members: Sequence[Name],
    size: int = 0,
    *,
    level: int = 5,
    chunk_bytes: int = CHUNK_BYTES,
    journal_bytes: int = JOURNAL_BYTES,
    progress: Progress = no_progress,
) -> list[Path]:
    """A volume of zeros. Returns its members' paths. If it fails, it leaves nothing."""

    def fill(shape: Shape, rows: range, files: list[Member]) -> None:
        for member, checksums in zip(files, hole_checksums(shape, rows), strict=True):
            member.write(checksums, home_of(shape, rows.start)[1])

    return _make(Path(folder), members, _shape(len(members), level, chunk_bytes, journal_bytes), size, fill, progress)


def import_volume(
    source: Name,
    folder: Name,
    members: Sequence[Name],
    *,
    level: int = 5,
    chunk_bytes: int = CHUNK_BYTES,
    journal_bytes: int = JOURNAL_BYTES,
    progress: Progress = no_progress,
) -> list[Path]:
    """As `create_volume`, with the bytes of a regular file."""
    shape = _shape(len(members), level, chunk_bytes, journal_bytes)
    own = threading.local()

    def fill(shape: Shape, rows: range, files: list[Member]) -> None:
        if len(getattr(own, "band", Band(shape, range(0))).rows) != len(rows):  # Fresh pages would cost the most.
            own.band, own.data = Band(shape, rows), np.empty(len(rows) * shape.row_bytes, np.uint8)
        band, data, offset = own.band, own.data, rows.start * shape.row_bytes
        count = min(len(data), before.st_size - offset)
        if read_fully(fd, data[:count], offset) < count or os.fstat(fd).st_mtime_ns != before.st_mtime_ns:
            raise OSError(errno.ESTALE, "it changed while it was being imported", os.fspath(source))
        data[count:] = 0
        band.rows = rows
        _deal(data, band)
        for turn in range(shape.members):  # Writes to one file take turns, so the threads start on different ones.
            index = (turn + rows.start // len(rows)) % shape.members
            band.write_home(index, files[index])

    fd = os.open(source, os.O_RDONLY | os.O_NONBLOCK)
    try:
        before = os.fstat(fd)
        if not stat.S_ISREG(before.st_mode):
            raise OSError(errno.EINVAL, "only a regular file can be imported", os.fspath(source))
        return _make(Path(folder), members, shape, before.st_size, fill, progress)
    finally:
        os.close(fd)


def _deal(data: np.ndarray, band: Band) -> None:
    """Fill a band of whole stripes."""
    shape = band.shape
    chunks = data.reshape(-1, shape.data_members, shape.chunk_bytes)
    stripes = np.arange(len(chunks))[:, None]
    members = member_of(shape, band.rows.start // shape.chunk_blocks + stripes, np.arange(shape.data_members))
    band.blocks.reshape(shape.members, -1, shape.chunk_bytes)[members, stripes] = chunks
    band.encode()


def _shape(members: int, level: int, chunk_bytes: int, journal_bytes: int) -> Shape:
    chunk_blocks = 0 if chunk_bytes % BLOCK_BYTES else chunk_bytes // BLOCK_BYTES
    shape = Shape(members, level - 4, chunk_blocks, journal_bytes // BLOCK_BYTES, 1 + random_word() % MAX_TAG)
    shape.check()
    return shape


def _make(folder: Path, given: Sequence[Name], shape: Shape, size: int, fill: _Fill, progress: Progress) -> list[Path]:
    check_size(size)
    with contextlib.ExitStack() as opened, contextlib.ExitStack() as undo:
        folder.mkdir()
        undo.callback(folder.rmdir)
        paths, files = [member_path(folder, link, name) for link, name in enumerate(given)], []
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
        draft = folder / f"{MARKER}.new"
        with draft.open("xb") as file:
            undo.callback(draft.unlink, missing_ok=True)
            file.write(marker.pack())
            file.flush()
            os.fsync(file.fileno())
        draft.rename(folder / MARKER)
        undo.pop_all()
    sync_folder(folder)
    return paths


def _write_members(
    files: list[Member], marker: Marker, shape: Shape, size: int, fill: _Fill, progress: Progress
) -> None:
    rows = shape.rows_for(size)
    check_room(files, shape.member_bytes(rows))
    for member in files:
        member.allocate(0, shape.member_bytes(rows))
    threads = min(_THREADS, len(os.sched_getaffinity(0)))
    with ThreadPoolExecutor(threads) as pool:
        batch_rows = 16 * threads * GROUP_ROWS
        for start in range(0, rows, batch_rows):
            batch = groups(start, min(rows, start + batch_rows))
            for group, _ in zip(batch, pool.map(lambda group: fill(shape, group, files), batch), strict=True):
                progress(min(size, group.stop * shape.row_bytes), size)
    first = State(0, random_word(), random_word(), mask_of(range(shape.members)), random_word(), size, time.time_ns())
    second = first.successor(first.roster)
    for index, member in enumerate(files):
        for state in (first, second):
            own = Superblock(marker.volume_id, index, shape, WHOLE, state)
            member.write(own.pack(), own.offset)
        member.start_sync()
    for member in files:
        member.sync()
