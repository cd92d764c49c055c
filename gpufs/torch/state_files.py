"""The files that hold an optimizer's state for each row of one table.

They belong to one *run* at a time, whose number is in a small file beside them and in the optimizer's `state_dict`. An
optimizer that has loaded no state empties them at its first step, and begins the next run. One that has goes on with
them, if they are still its run's. Until that step nothing in them changes.
"""

import contextlib
import os
import weakref
from typing import Any
from urllib.parse import quote

import numpy as np
from numba import cuda

from gpufs.api.array import Array
from gpufs.api.paths import PathName, paths
from gpufs.cuda.calls import gmkdir
from gpufs.device.warp.primitives import LANES
from gpufs.torch.launching import is_capturing
from gpufs.torch.tables import Table
from gpufs.torch.together import on_each_rank, rank_in

VERSION = 1
NO_RUN = 0
_RUN = "run"  # One row: the version, the run, and the table's rows and columns.

_in_use: "weakref.WeakValueDictionary[tuple[int, str], StateFiles]" = weakref.WeakValueDictionary()


@cuda.jit
def make_folders(fs: Any, names: Any) -> None:
    for index in range(len(names)):
        gmkdir(fs, names[index])


class StateFiles:
    """Raw files of float32, with these widths. With a process group, making them and `begin` are collective calls."""

    def __init__(self, table: Table, rule: str, widths: dict[str, int], folder: PathName | None) -> None:
        self._table = table
        self._mount: Any = table.array._file._mount
        self._stem = f"{_name_for(table.array, None if folder is None else self._inside_root(folder))}.{rule}"
        self._layouts = {name: ("float32", (len(table.array), width)) for name, width in widths.items()}
        self._layouts[_RUN] = "int64", (1, 4)
        self._run = NO_RUN  # The one that the files are known to hold.
        self.arrays: dict[str, Array] = {}
        self._open_together(self._open_or_make)

    @property
    def of_rows(self) -> list[Array]:
        return [array for name, array in self.arrays.items() if name != _RUN]

    def begin(self, run: int) -> int:
        """Get ready for a step of this run, or of a new one. Return the run."""
        key = id(self._mount), self._stem
        if run != NO_RUN and run == self._run and _in_use.get(key) is self:
            return run
        if is_capturing(self._table.array):
            raise ValueError("an optimizer's first step prepares its files; take one before capturing a CUDA graph")
        if run == NO_RUN:
            run = max(on_each_rank(self._table.group, self._last_run)) + 1
            self._open_together(lambda: self._start(run))
        else:
            on_each_rank(self._table.group, lambda: self._check_run(run))
        self._run, _in_use[key] = run, self
        return run

    def forget_run(self) -> None:
        """Have the next step look at the files again."""
        self._run = NO_RUN

    def _inside_root(self, folder: PathName) -> str:
        path = os.fsdecode(folder)
        if os.path.isabs(path):
            path = os.path.relpath(os.path.realpath(path), os.path.realpath(self._mount.root))
        if (path := os.path.normpath(path)).split(os.sep)[0] == os.pardir:
            raise ValueError(
                f"state must be a folder under the mount's root, {self._mount.root}, and {folder!r} is not"
            )
        return path

    def _open_together(self, prepare: Any) -> None:
        """Have the first rank `prepare` and open the files while no other has them open. Then the others open them."""
        group = self._table.group
        on_each_rank(group, self._close)
        on_each_rank(group, lambda: prepare() if rank_in(group) == 0 else None)
        on_each_rank(group, lambda: self._open("r+") if rank_in(group) else None)

    def _open(self, mode: str) -> None:
        self.arrays = {name: self._open_one(name, mode) for name in self._layouts}
        self._table.state.update(self.of_rows)

    def _open_one(self, name: str, mode: str) -> Array:
        (dtype, shape), is_cached = self._layouts[name], self._table.array._is_cached and name != _RUN
        return self._mount.array(f"{self._stem}.{name}", mode=mode, dtype=dtype, shape=shape, cache=is_cached)

    def _close(self) -> None:
        for array in self.arrays.values():
            self._table.state.discard(array)
            array.close()

    def _open_or_make(self) -> None:
        """Open the files. If one is missing, or they are of another shape, no run can go on with them."""
        with contextlib.suppress(FileNotFoundError, ValueError):
            self._open("r+")
        if not (self.arrays and self._read_record()[2:] == list(self._table.array.shape)):
            self._close()
            try:
                self._start(NO_RUN)
            except FileNotFoundError:
                parts = os.path.dirname(self._stem).split(os.sep)
                names = paths([os.path.join(*parts[: count + 1]) for count in range(len(parts))])
                with contextlib.suppress(FileExistsError):
                    self._mount.launch(make_folders, 1, LANES, self._mount, names)
                self._start(NO_RUN)

    def _start(self, run: int) -> None:
        """Empty the files. The record is emptied first and filled last, so after a crash it vouches for no others."""
        with self._open_one(_RUN, "w+") as record:
            record.fsync()
        self._open("w+")
        for array in self.of_rows:
            array.fsync()
        self.arrays[_RUN]._file.write(np.array([VERSION, run, *self._table.array.shape], np.int64))
        self.arrays[_RUN].fsync()

    def _read_record(self) -> list[int]:
        record = np.zeros(4, np.int64)
        self.arrays[_RUN]._file.read(record)
        if record[0] > VERSION:
            raise ValueError(f"{self._stem}.{_RUN} is of a later version of gpufs; upgrade this one, or remove it")
        return record.tolist()

    def _last_run(self) -> int:
        return self._read_record()[1]

    def _check_run(self, run: int) -> None:
        if self._last_run() != run:
            raise ValueError(
                f"the files {self._stem}.* no longer hold this optimizer's state: they were removed, or a new "
                "optimizer has stepped; restore a gpufs.torch.snapshot, or make a new optimizer and load no state"
            )


def _name_for(array: Array, folder: str | None) -> str:
    """Name a table by its path, and by where it starts if its file may hold several."""
    path, offset = os.path.normpath(array._file.name), array._layout.offset
    name = path if offset == 0 or path.endswith(".npy") else f"{path}.{offset}"
    return name if folder is None else os.path.normpath(os.path.join(folder, quote(os.fsencode(name), safe="")))
