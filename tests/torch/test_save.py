"""`gpufs.torch.save`, judged by the libraries that read its files."""

import errno
import fcntl
import functools
import io
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time

import pytest
import support
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from support import python
from weights import DEVICES, every_kind, layers, random_tensor, summary, views

from gpufs import progress, threads
from gpufs.api.drafts import replacing
from gpufs.torch import save
from gpufs.torch.weights import saving, shards

INDEX = "model.safetensors.index.json"


def read_folder(folder):
    """As Transformers does."""
    if (folder / "model.safetensors").exists():
        return load_file(folder / "model.safetensors")
    places = json.loads((folder / INDEX).read_text())["weight_map"]
    files = {name: load_file(folder / name) for name in set(places.values())}
    return {key: files[name][key] for key, name in places.items()}


def shard_names(count):
    return {INDEX, *(f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1))}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("piece_bytes", [16 << 20, 104])
def test_the_library_reads_every_kind_of_tensor_back(tmp_path, monkeypatch, device, piece_bytes):
    monkeypatch.setattr(saving, "_PIECE_BYTES", piece_bytes)
    tensors = {name: tensor.to(device) for name, tensor in every_kind().items()} | views(device)
    waves = torch.tensor([1 + 2j, 3 - 4j], device=device)
    tensors |= {"conjugate": waves.conj(), "negative": waves.conj().imag, "on the host": torch.ones(3)}
    tensors['päram "1"\n'] = torch.nn.Parameter(torch.ones(2, device=device))
    save(tensors, tmp_path / "a.safetensors", metadata={"step": "7"})
    assert summary(load_file(tmp_path / "a.safetensors")) == summary(tensors)
    with safe_open(tmp_path / "a.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt", "step": "7"}
    assert os.listdir(tmp_path) == ["a.safetensors"]


def test_packed_fp4_keeps_its_shape_and_missing_folders_are_made(tmp_path):
    packed = random_tensor((3, 4), torch.uint8)
    save({"w": packed.view(torch.float4_e2m1fn_x2)}, path := tmp_path / "new/folders/a.safetensors")
    found = load_file(path)["w"]
    assert found.dtype == torch.float4_e2m1fn_x2 and torch.equal(found.view(torch.uint8), packed)


def test_shards_keep_to_their_size_and_a_larger_tensor_has_its_own(tmp_path):
    tensors = {**layers(3), "large": random_tensor((1000,)), "last": torch.ones(1)}
    save(tensors, folder := tmp_path / "new/model", max_shard_size="2kB")
    assert set(os.listdir(folder)) == shard_names(4)
    index = json.loads((folder / INDEX).read_text())
    assert [int(index["weight_map"][name][6:11]) for name in tensors] == [1, 1, 2, 3, 4]
    assert index["metadata"] == {"total_size": 7004}
    assert summary(read_folder(folder)) == summary(tensors)


@pytest.mark.parametrize("has_links", [True, False])
def test_a_new_save_leaves_other_files_and_nothing_of_the_old(tmp_path, monkeypatch, has_links):
    def refuse(*paths):
        raise PermissionError(errno.EPERM, "no links here")

    if not has_links:
        monkeypatch.setattr(os, "link", refuse)
    others = {"config.json", "adapter_model.safetensors"}
    for name in others:
        (tmp_path / name).write_text("mine")
    save(layers(2), tmp_path / "model.safetensors")
    (tmp_path / "model.safetensors").chmod(0o600)
    for seed, count in enumerate([3, 3, 1]):
        save(layers(count, seed), tmp_path, max_shard_size=1000)
        assert set(os.listdir(tmp_path)) == others | shard_names(count)
        assert summary(read_folder(tmp_path)) == summary(layers(count, seed))
        assert {path.stat().st_mode & 0o777 for path in tmp_path.glob("model-*")} == {0o600}


def test_links_into_a_cache_are_replaced_and_their_targets_kept(tmp_path):
    save(layers(2), tmp_path / "blobs", max_shard_size=1000)
    (folder := tmp_path / "snapshot").mkdir()
    for name in shard_names(2):
        (folder / name).symlink_to(f"../blobs/{name}")
    save(layers(2, seed=1), folder, max_shard_size=1000)
    assert summary(read_folder(tmp_path / "blobs")) == summary(layers(2))
    assert summary(read_folder(folder)) == summary(layers(2, seed=1))


def at_each_step(monkeypatch, act):
    """Call `act` before each system call that changes or syncs a file."""
    turn = threading.Lock()

    def step(name, call, *arguments, **options):
        with turn:
            act(name, *arguments)
            return call(*arguments, **options)

    for name in ("pwrite", "fsync", "replace", "link", "unlink"):
        monkeypatch.setattr(os, name, functools.partial(step, name, getattr(os, name)))


OLD_SAVES = {
    "the same names": lambda folder: save(layers(2), folder, max_shard_size=1000),
    "other names": lambda folder: save(layers(2), folder, max_shard_size=2000),
    "one file": lambda folder: save(layers(2), folder / "model.safetensors"),
}


@pytest.mark.parametrize("old", OLD_SAVES)
def test_a_kill_at_any_step_leaves_a_whole_checkpoint_and_the_next_save_tidies(tmp_path, monkeypatch, old):
    (folder := tmp_path / "model").mkdir()
    OLD_SAVES[old](folder)
    left = []
    with monkeypatch.context() as patch:
        at_each_step(patch, lambda *call: left.append(shutil.copytree(folder, tmp_path / str(len(left)))))
        save(layers(2, seed=1), folder, max_shard_size=1000)
    versions = [summary(layers(2)), summary(layers(2, seed=1))]
    found = [versions.index(summary(read_folder(copy))) for copy in left]
    assert found == sorted(found) and set(found) == {0, 1}
    for copy in left:
        save(layers(1), copy, max_shard_size=1000)
        assert set(os.listdir(copy)) == shard_names(1)


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "full")], ids=["Ctrl-C", "a full disk"])
@pytest.mark.parametrize("size", [None, 1000])
def test_a_failure_at_any_step_is_raised_and_leaves_a_whole_checkpoint(tmp_path, monkeypatch, error, size):
    path = tmp_path if size else tmp_path / "model.safetensors"
    for failing in itertools.count():
        save(layers(2), path, max_shard_size=size)
        before, steps = set(os.listdir(tmp_path)), []

        def fail(name, *arguments, failing=failing, steps=steps):
            if name != "link" or not isinstance(error, OSError):  # A copy would stand in for it.
                steps.append(name)
                if len(steps) == failing + 1:
                    raise error

        with monkeypatch.context() as patch:
            at_each_step(patch, fail)
            try:
                save(layers(2, seed=1), path, max_shard_size=size)
                break
            except type(error):
                pass
        is_committed = "replace" in steps[:failing]
        assert summary(read_folder(tmp_path)) == summary(layers(2, seed=int(is_committed)))
        assert is_committed or set(os.listdir(tmp_path)) == before
    assert failing == len(steps) > 4


@pytest.mark.parametrize("size", [None, 1000])
def test_only_a_save_that_replaces_a_checkpoint_waits_for_the_disk(tmp_path, monkeypatch, size):
    calls = []
    at_each_step(monkeypatch, lambda name, *arguments: calls.append(name))
    for replaces in False, True:
        save(layers(2), tmp_path if size else tmp_path / "a.safetensors", max_shard_size=size)
        assert ("fsync" in calls) == replaces


def test_one_file_that_hides_a_folders_shards_waits_for_the_disk(tmp_path, monkeypatch):
    save(layers(2), tmp_path, max_shard_size=1000)
    calls = []
    at_each_step(monkeypatch, lambda name, *arguments: calls.append(name))
    save(layers(2), tmp_path / "model.safetensors")
    assert "fsync" in calls[: calls.index("replace")]


def test_an_index_takes_effect_only_after_all_that_it_names_is_synced(tmp_path, monkeypatch):
    save(layers(1), tmp_path, max_shard_size=1000)
    unsynced, commits = set(), []

    def follow(name, first, *others):
        if name == "pwrite":
            unsynced.add(os.fstat(first).st_ino)
        elif name == "fsync":
            unsynced.discard(os.fstat(first).st_ino)
        else:
            if name == "replace":
                commits.append(set(unsynced))
            unsynced.add(tmp_path.stat().st_ino)

    at_each_step(monkeypatch, follow)
    save(layers(3), tmp_path, max_shard_size=1000)
    assert commits == [set(), set()] and not unsynced


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_stops_the_writers_before_it_is_raised(tmp_path, monkeypatch, presses):
    writes, first, poll, is_polling = [], itertools.count(), threads.poll, threading.Event()

    def poll_and_press(is_ready):
        if presses == 2 and not is_polling.is_set():
            is_polling.set()
            raise KeyboardInterrupt
        poll(is_ready)

    def write_slowly(fd, data, offset):
        if next(first) == 0:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.05)
        writes.append(offset)

    monkeypatch.setattr(saving, "write_fully", write_slowly)
    monkeypatch.setattr(threads, "poll", poll_and_press)
    with pytest.raises(KeyboardInterrupt):
        save(layers(100), tmp_path / "a.safetensors")
    count = len(writes)
    time.sleep(0.15)
    assert 0 < count == len(writes) < 100 and os.listdir(tmp_path) == []


def test_a_second_save_into_a_folder_is_refused_while_the_first_runs(tmp_path, monkeypatch):
    write_shard, flock, refusals = saving._write_shard, fcntl.flock, []
    # As for two machines on NFS, which shares no lock of a folder.
    monkeypatch.setattr(fcntl, "flock", lambda fd, kind: os.path.isdir(fd) or flock(fd, kind))

    def meddle(*arguments):
        with pytest.raises(OSError, match="another save") as caught:
            save({}, tmp_path, max_shard_size=1)
        refusals.append(caught.value.errno)
        return write_shard(*arguments)

    monkeypatch.setattr(saving, "_write_shard", meddle)
    save(layers(1), tmp_path, max_shard_size=1000)
    assert refusals == [errno.EBUSY] and summary(read_folder(tmp_path)) == summary(layers(1))


def test_a_lock_that_its_last_holder_removed_is_not_relied_on(tmp_path, monkeypatch):
    flock = fcntl.flock

    def flock_late(fd, kind):
        monkeypatch.undo()
        save(layers(1), tmp_path, max_shard_size=1000)
        flock(fd, kind)

    monkeypatch.setattr(fcntl, "flock", flock_late)
    with shards._locked(tmp_path), pytest.raises(OSError, match="another save"):
        save({}, tmp_path, max_shard_size=1)


def test_a_save_removes_a_read_only_draft_that_was_left_but_none_in_use(tmp_path):
    (tmp_path / f".gpufs-draft-{0:016}").touch(0o444)
    with replacing(tmp_path / "b"):
        save(layers(1), tmp_path / "a")
    assert sorted(os.listdir(tmp_path)) == ["a", "b"]


ONE = {"w": torch.ones(2)}


@pytest.mark.parametrize(
    ("tensors", "options", "kind", "message"),
    [
        (torch.nn.Linear(1, 1), {}, TypeError, "state_dict"),
        ({"step": 3}, {}, TypeError, "'step' is a int"),
        ({1: torch.ones(1)}, {}, TypeError, "must be a string"),
        ({"__metadata__": torch.ones(1)}, {}, ValueError, "keeps the name"),
        ({"w": torch.ones(1, device="meta")}, {}, TypeError, "'w' cannot be saved"),
        ({"w": torch.ones(2).to_sparse()}, {}, TypeError, "'w' cannot be saved"),
        ({"w": torch.ones(1, dtype=torch.complex128)}, {}, TypeError, "complex128"),
        (ONE, {"metadata": {"step": 3}}, TypeError, "strings to strings"),
        (ONE, {"max_shard_size": "big"}, ValueError, "max_shard_size"),
        (ONE, {"max_shard_size": 0}, ValueError, "positive"),
    ],
)
def test_bad_input_is_refused_before_anything_is_made(tmp_path, tensors, options, kind, message):
    with pytest.raises(kind, match=message):
        save(tensors, tmp_path / "new", **options)
    assert os.listdir(tmp_path) == []


def test_a_wrong_kind_of_path_or_a_protected_file_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(ONE, path := tmp_path / "model.safetensors")
    os.mkfifo("pipe")
    for place, size in [("pipe", None), ("", 1000)]:
        with pytest.raises(ValueError, match="is neither"):
            save(ONE, place, max_shard_size=size)
    for place in (tmp_path, "new/"):
        with pytest.raises(IsADirectoryError, match="max_shard_size"):
            save(ONE, place)
    with pytest.raises(NotADirectoryError, match="max_shard_size"):
        save(ONE, path, max_shard_size=1)
    with pytest.raises(ValueError, match="URL"):
        save(ONE, "memory://model.safetensors")
    (tmp_path / "model.safetensors.gpufs-pi").touch()
    for place, size in [(path, None), (tmp_path, 1000)]:
        with pytest.raises(PermissionError, match="protected"):
            save(layers(1), place, max_shard_size=size)
    assert summary(load_file(path)) == summary(ONE)


@pytest.mark.parametrize(("is_terminal", "long_s", "is_shown"), [(True, 0, True), (True, 60, False), (False, 0, False)])
def test_a_bar_shows_only_on_a_terminal_and_when_long(tmp_path, monkeypatch, is_terminal, long_s, is_shown):
    screen = io.StringIO()
    console = progress.Console(file=screen, force_terminal=is_terminal, _environ={"TERM": "xterm"})
    monkeypatch.setattr(progress, "Console", lambda **options: console)
    monkeypatch.setattr(progress, "_LONG_S", long_s)
    save(ONE, tmp_path / "[red].safetensors")
    assert "Saving [red].safetensors" in screen.getvalue() if is_shown else not screen.getvalue()


@pytest.mark.gpu
@pytest.mark.parametrize("is_pinned", [False, True])
def test_a_save_follows_the_current_streams_work(tmp_path, is_pinned):
    tensor = torch.zeros(1 << 20, pin_memory=True) if is_pinned else torch.zeros(1 << 20, device="cuda")
    ones = torch.ones(1 << 20, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        tensor.copy_(ones, non_blocking=True)
        save({"w": tensor}, tmp_path / "a.safetensors")
    assert load_file(tmp_path / "a.safetensors")["w"].all()


@pytest.mark.long
def test_a_save_works_while_python_exits(tmp_path):
    program = "import atexit, sys, torch, gpufs.torch\n"
    program += "atexit.register(gpufs.torch.save, {'w': torch.ones(2)}, sys.argv[1], max_shard_size=8)"
    subprocess.run(**python(program, tmp_path), check=True)
    assert summary(read_folder(tmp_path)) == summary(ONE)


_WITH_TRANSFORMERS = """
import sys, torch, transformers, gpufs.torch
folder = sys.argv[1]
config = transformers.GPT2Config(n_layer=2, n_embd=16, n_head=2, vocab_size=50, n_positions=8)
transformers.GPT2LMHeadModel(config).save_pretrained(folder)
for size in ("10kB", "5GB", None):
    model = transformers.GPT2LMHeadModel(config)
    gpufs.torch.save(model.state_dict(), folder if size else folder + "/model.safetensors", max_shard_size=size)
    found = transformers.GPT2LMHeadModel.from_pretrained(folder)
    torch.testing.assert_close(found.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert found.lm_head.weight is found.transformer.wte.weight
"""


@pytest.mark.long
def test_transformers_reads_what_is_saved(tmp_path):
    pytest.importorskip("transformers")
    helpers = os.path.dirname(support.__file__)  # Transformers would take their `kernels` for a package of that name.
    path = os.pathsep.join(folder for folder in sys.path if folder != helpers)
    subprocess.run(**python(_WITH_TRANSFORMERS, tmp_path, PYTHONPATH=path, HF_HUB_OFFLINE="1"), check=True)
