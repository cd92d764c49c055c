"""Saving and restoring tables together with the rest of a run's state, whole or not at all.

Each step is taken by all ranks, and fails on all if it fails on one. A table that ranks share is one file, which one of
them copies once all have written their rows back.
"""

import contextlib
import errno
import functools
import hashlib
import io
import os
import pickle
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from gpufs.api import restoring
from gpufs.api.array import Array
from gpufs.api.copies import Place
from gpufs.api.drafts import replacing
from gpufs.api.paths import PathName
from gpufs.api.snapshots import Stored, put_back, write_back
from gpufs.device.codes import Service
from gpufs.torch.checkpoints import folders
from gpufs.torch.checkpoints.folders import Manifest, Record
from gpufs.torch.checkpoints.objects import Contents
from gpufs.torch.claims import claim
from gpufs.torch.errors import explained
from gpufs.torch.together import on_each_rank, rank_in, size_of
from rpc_server.formats.detect import Container, Wanted
from rpc_server.formats.layout import Layout
from rpc_server.formats.source import OneFile
from rpc_server.wire.file_io import closing_fd, write_fully


def snapshot(folder: PathName, *objects: Any) -> None:
    """Save these objects in a folder, in place of its last checkpoint. After a crash it holds that one or this one.

    Args:
        objects: Modules, optimizers, schedulers or anything else with `state_dict` and `load_state_dict`; a
            `torch.Generator`; or a dict of plain values, such as the step. Tables that are open for reading are not
            copied. If a table has a process group, all its ranks make this call.
    """
    _Snapshot(folder, objects).run()


def restore(folder: PathName, *objects: Any) -> None:
    """Bring back what `snapshot` saved of the same objects, in the same order. Tables are overwritten in place.

    If the objects do not fit the checkpoint it raises ValueError, and nothing changes. If it is cut short, the tables
    refuse to be used, in this process and any later one, until it is called again.

    Raises:
        FileNotFoundError: The folder has no checkpoint.
    """
    _Restore(folder, objects).run()


class _Call:
    """One rank's part in a snapshot or a restore."""

    def __init__(self, folder: PathName, objects: tuple[Any, ...]) -> None:
        self.folder = Path(os.fsdecode(folder)).absolute()
        self.contents = contents = Contents(objects)
        self.tables, self.rank, self.world = contents.tables, rank_in(contents.group), size_of(contents.group)
        self.together = functools.partial(on_each_rank, contents.group)
        self.mounts = sorted({table.array._file._mount for table in self.tables.values()}, key=id)
        self.at_end = contextlib.ExitStack()

    def run(self) -> None:
        work: Callable[[], None] = self.take_steps
        for mount in self.mounts:
            work = functools.partial(mount._lifetime.run_alone, work)
        with self.at_end:
            work()

    def take_steps(self) -> None:
        raise NotImplementedError

    def on_first_rank(self, work: Callable[[], Any]) -> Any:
        return self.together(lambda: work() if self.rank == 0 else None)[0]

    def own_arrays(self) -> Iterator[tuple[str, Array]]:
        """Yield the arrays that this rank copies: its own, and its share of the group's."""
        for number, (key, (array, group)) in enumerate(self.tables.items()):
            if group is None or number % self.world == self.rank:
                yield key, array

    def check_alike(self) -> None:
        """Raise unless the ranks agree on the folder and on their shared tables, or some would never be copied."""
        shared = [(number, key) for number, (key, table) in enumerate(self.tables.items()) if table.group is not None]
        views = self.together(lambda: (os.path.realpath(self.folder), shared))
        if any(view != views[0] for view in views):
            raise ValueError("every rank must give the same folder, and the same tables in the same order")

    def see_other_ranks(self) -> None:
        """Forget what is cached of the shared tables, as a new open would of rows that other ranks wrote."""
        for array, group in self.tables.values():
            if group is not None:
                with contextlib.suppress(FileNotFoundError):  # A network file system looks for changes at an open.
                    array._file._mount.open(array._file.name, "r+").close()
                inode = array._header.inode
                array._lifetime.run_past_guard(array._calls.serve, "invalidate", Service.INVALIDATE, inode, inode + 1)


class _Snapshot(_Call):
    def take_steps(self) -> None:
        self.check_alike()
        self.together(self._write_back)
        digests = self.together(self._serialize)
        generation = self.on_first_rank(self._begin)
        files = {
            key: f"array-{number}{f'-rank-{self.rank}' * (table.group is None and self.world > 1)}.npy"
            for number, (key, table) in enumerate(self.tables.items())
        }
        record = Record(self.contents.outline, files, f"{digests[self.rank]}.pt")
        writes_state = digests[self.rank] not in digests[: self.rank]  # Ranks often have the same.
        records = self.together(lambda: self._write(self.folder / generation, record, writes_state))
        self.on_first_rank(lambda: folders.commit(self.folder, Manifest(generation, records)))
        self.together(self.at_end.close)

    def _serialize(self) -> str:
        """Keep the bytes of all state but the arrays, and return their digest."""
        torch.save(self.contents.states(), file := io.BytesIO())
        self._state = file.getvalue()
        _deserialize(self._state)  # Or a fault would show only when the checkpoint is needed.
        return hashlib.sha256(self._state).hexdigest()

    def _write_back(self) -> None:
        for mount in self.mounts:
            try:
                mount.synchronize()  # A step that has failed must not be saved.
            except OSError as error:
                raise explained(error) from None
        for array, group in self.tables.values():
            array._lifetime.run(write_back, Stored.of(array))
            if group is not None:
                array.fsync()  # Another machine may copy it.

    def _begin(self) -> str:
        folders.create(self.folder)
        self.at_end.enter_context(folders.locked(self.folder, to_write=True))
        generation = folders.begin(self.folder)
        self.at_end.callback(folders.tidy, self.folder)
        return generation

    def _write(self, generation: Path, record: Record, writes_state: bool) -> Record:
        if not generation.is_dir():
            raise FileNotFoundError(errno.ENOENT, "the ranks must all see one folder", str(self.folder))
        self.see_other_ranks()
        for key, array in self.own_arrays():
            array.snapshot(generation / record.arrays[key])
        if writes_state:
            with replacing(generation / record.state) as fd:
                write_fully(fd, self._state, 0)
        return record


class _Restore(_Call):
    def take_steps(self) -> None:
        self._sources: dict[str, Place] = {}
        self._marks: dict[str, Path] = {}
        self.check_alike()
        manifest = self.on_first_rank(self._begin)
        self.together(lambda: self._open(self.folder / manifest.generation, self._record_in(manifest)))
        for array, group in self.tables.values():
            if group is not None or self.world == 1:
                self.at_end.callback(claim(array, group).close)
        with contextlib.ExitStack() as undo:
            self.together(lambda: self._load_states(undo))
            self.together(lambda: self._mark(undo))
            undo.pop_all()
        for key, (array, _) in self.tables.items():
            restoring.guard(Stored.of(array), self._marks[key])
        self.together(self._overwrite)
        self.together(self.see_other_ranks)
        self.together(self._unmark)
        for array, _ in self.tables.values():
            array._lifetime.guard = None
        self.together(self.at_end.close)

    def _begin(self) -> Manifest:
        self.at_end.enter_context(folders.locked(self.folder, to_write=False))
        return folders.read(self.folder)

    def _record_in(self, manifest: Manifest) -> Record:
        """Find what this rank is to get, and check that it fits."""
        records, fault = manifest.ranks, f"{str(self.folder)!r} does not fit these objects"
        if len(records) != self.world and any(each != records[0] for each in records):
            raise ValueError(f"{fault}: its {len(records)} ranks had different states, and there are now {self.world}")
        record, outline = records[self.rank % len(records)], self.contents.outline
        for key in outline | record.outline:
            saved, given = record.outline.get(key, "absent"), outline.get(key, "absent")
            if saved != given:
                raise ValueError(f"{fault}: {key} was {saved}, and is now {given}")
        if record.arrays.keys() != self.tables.keys():
            raise ValueError(f"{fault}: it has the arrays {sorted(record.arrays)}, and not {sorted(self.tables)}")
        return record

    def _open(self, generation: Path, record: Record) -> None:
        """Check and open all that will be read, and leave no write under way that could land after the restore."""
        for name in record.state, *record.arrays.values():
            if not (generation / name).exists():
                raise ValueError(f"{str(generation / name)!r} is missing from the checkpoint")
        state = (generation / record.state).read_bytes()
        if f"{hashlib.sha256(state).hexdigest()}.pt" != record.state:
            raise ValueError(f"{str(generation / record.state)!r} is damaged: its checksum is wrong")
        self._states = _deserialize(state)
        for key, array in self.own_arrays():
            path = generation / record.arrays[key]
            source = Place(self.at_end.enter_context(closing_fd(os.open(path, os.O_RDONLY))), 0)
            self._sources[key] = source._replace(offset=_offset_of_rows(path, source, array))
        for key, (array, _) in self.tables.items():
            array._lifetime.run_past_guard(write_back, Stored.of(array))
            self._marks[key] = array._lifetime.run_past_guard(_mark_of, array, generation)

    def _load_states(self, undo: contextlib.ExitStack) -> None:
        undo.callback(self.contents.load, self.contents.states())
        self.contents.load(self._states)

    def _mark(self, undo: contextlib.ExitStack) -> None:
        for key, _ in self.own_arrays():
            if not (mark := self._marks[key]).exists():
                undo.callback(restoring.remove, mark)
                with replacing(mark) as fd:
                    write_fully(fd, os.fsencode(f"{self.folder}\n"), 0)

    def _overwrite(self) -> None:
        for key, array in self.own_arrays():
            array._lifetime.run_past_guard(put_back, Stored.of(array), self._sources[key])

    def _unmark(self) -> None:
        for key, _ in self.own_arrays():
            restoring.remove(self._marks[key])


def _deserialize(data: bytes) -> list[Any]:
    try:
        return list(torch.load(io.BytesIO(data), map_location="cpu", weights_only=True))
    except pickle.UnpicklingError as error:
        found = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(data))
        raise ValueError(f"a checkpoint holds only tensors and plain values, and this state needs {found}") from error


def _offset_of_rows(path: Path, file: Place, array: Array) -> int:
    """Check a saved array's header and size against the array that it is to fill."""
    source = OneFile(str(path), lambda offset, count: file.read(offset, offset + count), os.fstat(file.fd).st_size)
    if not isinstance(rows := Container(source).rows(Wanted(dtype=array.dtype, shape=array.shape)), Layout):
        raise ValueError(f"{str(path)!r} is not as a snapshot wrote it: its rows are in another order")
    return rows.offset


def _mark_of(array: Array, generation: Path) -> Path:
    """Find the path of an array's mark, by the name that its file has now."""
    with Stored.of(array).passed_fd() as fd:
        file = os.path.join(array._file._mount.root, array._file.name) if fd is None else f"/proc/self/fd/{fd}"
        if not (array._header.spans or os.path.exists(os.path.realpath(file))):
            raise OSError(
                errno.ESTALE, "the table's file has been deleted or replaced; open it again", array._file.name
            )
        mark = restoring.mark_path(file, array._layout.offset)
    if mark.is_relative_to(generation.resolve()):
        raise ValueError(f"{array._file.name!r} is a file of the checkpoint itself; restore into another table")
    return mark
