"""`snapshot` and `restore`: a resumed run is the same run, whatever step a crash cuts."""

import contextlib
import errno
import fcntl
import functools
import hashlib
import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from resumable import TABLE, Run, be_a_rank, in_processes, make_table, train_and_die
from support import ON_GPU, sampled, to_numpy

from gpufs.api import copies
from gpufs.torch import Embedding, gather_rows
from gpufs.torch.checkpoints import restore, snapshot
from rpc_server.stores.volume.create import import_volume

FIXTURE = Path(__file__).parents[1] / "fixtures/checkpoint-1"
MANIFEST = "gpufs-checkpoint.json"

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded")


@pytest.fixture
def run(fs, tmp_path):
    make_table(tmp_path / "run")
    return Run(fs, "run").scribble(1).save().scribble(2)


@pytest.mark.parametrize("in_a_restore", [False] if ON_GPU else sampled([False, True], [False]))
def test_a_killed_run_resumes_bit_for_bit(mount, tmp_path, in_a_restore):
    for folder in "killed", "whole":
        make_table(tmp_path / folder)
    assert in_processes(train_and_die, (tmp_path, "killed", in_a_restore)) == [-signal.SIGKILL]
    fs = mount()
    run = Run(fs, "killed")
    with pytest.raises(OSError, match="has not finished") if in_a_restore else contextlib.nullcontext():
        run.array[0]
    assert run.resume().progress == {"step": 1}
    assert run.train_to(3).everything() == Run(fs, "whole").train_to(3).everything()


def test_ranks_save_and_restore_together_and_a_lone_process_takes_over(mount, tmp_path):
    make_table(tmp_path)
    assert in_processes(be_a_rank, (tmp_path, 0), (tmp_path, 1)) == [0, 0]
    saved = np.load(tmp_path / "t.npy")
    make_table(tmp_path)
    run = Run(mount())
    with pytest.raises(ValueError, match="2 ranks had different states, and there are now 1"):
        run.resume()
    restore(tmp_path / "table", run.model[0], run.sparse)
    assert np.array_equal(to_numpy(run.array[:]), saved) and not np.array_equal(saved, TABLE)


def crashes_of(call, folder, monkeypatch):
    """Make a call, and copy a folder as a kill would leave it at each step that changes it. Return their names."""
    images, seen, is_copying = [], set(), False

    def take_image():
        nonlocal is_copying
        paths = sorted(folder.rglob("*"))
        if not is_copying and (found := tuple((p, p.is_file() and p.read_bytes()) for p in paths)) not in seen:
            is_copying = True
            seen.add(found)
            images.append(f"image-{len(images)}")
            shutil.copytree(folder, folder.with_name(images[-1]))
            is_copying = False

    def after_an_image(step, *arguments, **options):
        take_image()
        return step(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(copies, "STEP_BYTES", 256)
        patch.setattr(copies, "copy_file_range", functools.partial(after_an_image, copies.copy_file_range))
        for name in "mkdir", "pwrite", "fsync", "replace", "unlink", "rmdir":
            patch.setattr(os, name, functools.partial(after_an_image, getattr(os, name)))
        call()
    take_image()
    return images


def test_a_crash_in_a_snapshot_leaves_the_old_checkpoint_or_the_new(fs, tmp_path, monkeypatch):
    arrays = [fs.array(name, mode="w+", dtype="float32", shape=TABLE.shape) for name in "ab"]
    progress = {"step": 0}
    objects = torch.nn.ModuleList(map(Embedding, arrays)), progress
    snapshot(tmp_path / "saved", *objects)
    arrays[0][:] = arrays[1][:] = progress["step"] = 1
    images = crashes_of(lambda: snapshot(tmp_path / "saved", *objects), tmp_path / "saved", monkeypatch)
    found = []
    for image in images:
        restore(tmp_path / image, *objects)
        found.append(progress["step"])
        assert all((np.fromfile(tmp_path / name, np.float32) == found[-1]).all() for name in "ab")
    assert found == sorted(found) and found.count(0) > 10 and found.count(1) > 3
    for image in images[found.index(1) - 1 :][:2]:
        assert len(os.listdir(tmp_path / image)) > 3
        snapshot(tmp_path / image, *objects)
        assert len(os.listdir(tmp_path / image)) == 3


def test_a_crash_in_a_restore_leaves_whole_rows_or_a_refusal(run, fs, tmp_path, monkeypatch):
    before = run.everything()
    images = crashes_of(run.resume, run.folder, monkeypatch)
    after, mixed = run.everything(), []
    for image in images:
        files = {name: (tmp_path / image / name).read_bytes() for name in after[0]}
        if files not in (before[0], after[0]):
            mixed.append(image)
            with fs.array(f"{image}/t.npy") as table, pytest.raises(OSError, match="has not finished"):
                table[0]
    assert len(mixed) >= 2
    for image in images[2], mixed[0], images[-2]:
        assert Run(fs, image).resume().everything() == after


def test_a_failed_restore_bars_every_use_until_it_is_repeated(run, fs, mount, tmp_path, monkeypatch):
    def fail(*arguments):
        raise OSError(errno.ENOSPC, "full")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="full"):
        patch.setattr(copies, "copy", fail)
        run.resume()
    os.symlink("run/t.npy", tmp_path / "link.npy")
    served, ids = mount().array("link.npy"), torch.tensor([3])
    uses = run.save, lambda: run.model(ids), lambda: gather_rows(served, ids), served.__index__
    for use in (*uses, lambda: served.snapshot("copy.npy")):
        with pytest.raises(OSError, match=r"has not finished.*gpufs-restoring-128") as caught:
            use()
        assert caught.value.errno == errno.EUCLEAN
    run.resume()
    assert np.array_equal(to_numpy(served[:]), np.load(tmp_path / "run/t.npy"))


def test_a_table_that_is_made_anew_loses_its_mark(fs, tmp_path):
    (tmp_path / "t.npy.gpufs-restoring-128").touch()
    assert not fs.array("t.npy", mode="w+", dtype="float32", shape=(2, 2))[0].any()
    assert os.listdir(tmp_path) == ["t.npy"]


class Fussy:
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        if self.__dict__.pop("refuses", False):
            raise ValueError("refused")


def test_a_mismatch_is_refused_before_anything_changes(run, fs, tmp_path):
    snapshot(tmp_path / "other", *run.objects, fussy := Fussy())
    before, saved, fussy.refuses = run.scribble(3).everything(), run.folder / "saved", True

    def with_table(mode="w+", dtype="float32", rows=12, width=2):
        array = fs.array("other.npy", mode=mode, dtype=dtype, shape=(rows, 4))
        return torch.nn.Sequential(Embedding(array), torch.nn.Linear(4, width)), *run.objects[1:]

    for folder, objects, message in [
        (saved, lambda: run.objects[:-1], "object 6 was dict, and is now absent"),
        (saved, lambda: run.objects[::-1], "object 1 was a module, and is now dict"),
        (saved, lambda: with_table(rows=11), r"0.table was float32 \(12, 4\), and is now float32 \(11, 4\)"),
        (saved, lambda: with_table(dtype="float16"), "is now float16"),
        (saved, lambda: with_table(width=3), r"1.weight was float32 \(2, 4\)"),
        (saved, lambda: with_table(mode="r"), r'not with mode="r\+"'),
        (tmp_path / "other", lambda: (*run.objects, fussy), "refused"),
    ]:
        with pytest.raises(ValueError, match=message):
            restore(folder, *objects())
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        restore(tmp_path / "none", *run.objects)
    with pytest.raises(TypeError, match="object 2 is a Array"):
        snapshot(saved, run.model, run.array)
    assert run.everything() == before


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_damaged_checkpoint_is_refused_and_its_pickle_is_never_run(run, tmp_path):
    before, saved = run.everything(), run.folder / "saved"
    with pytest.raises(ValueError, match="only tensors and plain values"):
        snapshot(saved, {"trap": Trap(tmp_path / "ran")})
    text = (saved / MANIFEST).read_text()
    (state,), (rows,) = saved.glob("*/*.pt"), saved.glob("*/array-2.npy")
    torch.save([Trap(tmp_path / "ran")], tmp_path / "trap")
    trap = shutil.copy(tmp_path / "trap", state.with_stem(hashlib.sha256((tmp_path / "trap").read_bytes()).hexdigest()))
    for path, data, message in [
        (saved / MANIFEST, text[:50].encode(), "is damaged"),
        (saved / MANIFEST, text.replace("array-0", "../../t").encode(), "is damaged"),
        (saved / MANIFEST, json.dumps({"version": 2}).encode(), "version 2"),
        (saved / MANIFEST, text.replace(state.name, trap.name).encode(), "mkdir"),
        (state, state.read_bytes()[:-1], "checksum"),
        (rows, rows.read_bytes()[:-1], "cut short"),
    ]:
        whole = path.read_bytes()
        path.write_bytes(data)
        with pytest.raises(ValueError, match=message):
            run.resume()
        path.write_bytes(whole)
    rows.unlink()
    with pytest.raises(ValueError, match="is missing"):  # A FileNotFoundError would be taken for a first run.
        run.resume()
    assert run.everything() == before and not (tmp_path / "ran").exists()


def test_a_folder_or_a_table_that_another_job_is_using_is_refused(run, mount, monkeypatch):
    with open(run.folder / "saved/gpufs-checkpoint.lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for call in run.save, run.resume:
            with pytest.raises(OSError, match="another snapshot or restore"):
                call()
    monkeypatch.setattr("gpufs.torch.claims._PATIENCE_S", 0)
    snapshot(run.folder / "table", run.model[0])
    with pytest.raises(OSError, match="is training these rows"):
        restore(run.folder / "table", Embedding(mount().array("run/t.npy", mode="r+")))


def test_a_table_is_copied_once_and_a_frozen_one_never(fs, tmp_path):
    make_table(tmp_path)
    sparse = fs.array("sparse.npy", mode="w+", dtype="float32", shape=(1 << 28, 4))
    model = torch.nn.ModuleList([Embedding(fs.array("t.npy")), Embedding(sparse), Embedding(sparse)])
    sparse[5] = 1
    snapshot(tmp_path / "a/b", model)
    assert len(list(tmp_path.glob("a/b/*/*.npy"))) == 1
    sparse[[5, 1 << 27]] = 2
    restore(tmp_path / "a/b", model)
    assert to_numpy(sparse[[5, 1 << 27]])[:, 0].tolist() == [1, 0]
    assert (tmp_path / "sparse.npy").stat().st_blocks * 512 < 16 << 20


@pytest.mark.parametrize("name", ["elsewhere.npy", "volume"])
def test_the_first_version_is_read_into_any_table_of_its_shape(fs, tmp_path, name):
    np.save(tmp_path / "elsewhere.npy", np.zeros((3, 2), np.float32))
    members = [tmp_path / f"member{index}" for index in range(3)]
    import_volume(
        tmp_path / "elsewhere.npy", tmp_path / "volume", members, level=5, chunk_bytes=8192, journal_bytes=1 << 18
    )
    array, progress = fs.array(name, mode="r+"), {}
    restore(FIXTURE, Embedding(array, trainable=True), progress)
    assert to_numpy(array[:]).tolist() == [[0, 1], [2, 3], [4, 5]] and progress == {"step": 7}
