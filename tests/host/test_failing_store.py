"""Each operation of the store fails in turn, once or for good: right data or a reported error, and nothing leaks."""

import errno
import os

import pytest
import script as do
from script import run, run_warps, take_error
from stores import OPERATIONS, SettledStore, watched_store
from support import assert_at_rest, open_descriptors, random_bytes, sampled

from gpufs import O_CREAT, O_EXCL, O_NOCACHE, O_NOSYNC, O_RDWR, PROT_WRITE
from rpc_server.control.namespace import Namespace
from rpc_server.wire.file_io import os_error

PAGE = 512
OLD, NEW = (random_bytes(10 * PAGE, seed).tobytes() for seed in (1, 2))
NEW_FILE = O_RDWR | O_CREAT

# A warp's calls, and the file that it leaves. Each has files of its own.
WORKLOAD = {
    "edited": [
        do.open("edited", O_RDWR),
        do.write(NEW[:700], 100),
        do.read(1500, 1),
        do.mmap(40, 3 * PAGE, PROT_WRITE),
        do.store(NEW[:40]),
        do.munmap(),
        do.truncate(1900),
        do.append(b"tail"),
        do.fsync(),
        do.read(3000),
        do.close(),
    ],
    "made/new": [
        do.mkdir("made"),
        do.open("made/part", NEW_FILE | O_EXCL | O_NOCACHE),
        do.write(NEW[:900], 3),
        do.rename("made/part", "made/new"),
        do.fsync(),
        do.read(1000),
        do.close(),
        do.listdir("made"),
    ],
    "large": [do.open("large", NEW_FILE), do.write(NEW), do.read(600), do.close()],  # The cache cannot hold it.
    "moved": [
        do.open("scratch", NEW_FILE | O_NOSYNC | O_NOCACHE),
        do.write(b"mine"),
        do.close(),
        do.open("scratch", NEW_FILE),
        do.read(9),
        do.close(),
        do.rename("moving", "moved"),
        do.unlink("scratch"),
        do.unlink("unwanted"),
    ],
}
FILES = {
    "edited": OLD[:100] + NEW[:700] + OLD[800:1536] + NEW[:40] + OLD[1576:1900] + b"tail",
    "made/new": bytes(3) + NEW[:900],
    "large": NEW,
    "moved": OLD[:2500],
}
MIXES = {"data": ("edited", "large"), "names": ("made/new", "moved")}  # A sweep's time grows as its length squared.
CHANGE_NOTHING = {call.op for call in (do.read(0), do.fsync(), do.close(), do.listdir(""))}


class Faults:
    def __init__(self, first=None, for_good=False):
        self.first, self.for_good, self.names, self.is_over = first, for_good, [], False

    def __call__(self, name):
        if not self.is_over:
            self.names.append(name)
            if len(self.names) == self.first or (self.for_good and len(self.names) > self.first):
                raise os_error(errno.EIO)


def attempt(mount, folder, names, faults):
    """The results of each warp, and the files once the store works again."""
    folder.mkdir()
    for name in ("edited", "moving", "unwanted"):
        (folder / name).write_bytes(OLD[:2500])
    fds = len(os.listdir("/proc/self/fd"))
    store = watched_store(faults, base=SettledStore)
    with mount(root=folder, seed=0, store=store, page_bytes=PAGE, cache_bytes=8 * PAGE, max_open=8) as fs:
        results = dict(zip(names, run_warps(fs, [WORKLOAD[name] for name in names], check=False), strict=True))
        remembered = take_error(fs)
        faults.is_over = True
        for name in names:
            on_descriptors = [result for call, result in zip(WORKLOAD[name], results[name], strict=True) if call.fd]
            assert remembered or -errno.EIO not in on_descriptors
        fs.flush()
        files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        if "moved" in names:
            run(fs, do.unlink("scratch"))
        assert_at_rest(fs)
        assert open_descriptors(fs) == fs._parts.link.server._session.inodes.held_count == 0
    assert len(os.listdir("/proc/self/fd")) <= fds
    return results, files


def compare(name, results, files, sound_results):
    """Until a call that changes something has failed, each must fail or be right, and so must the file be."""
    for call, result, expected in zip(WORKLOAD[name], results[name], sound_results[name], strict=True):
        if result == -errno.ENOMEM and call.op == do.mmap(0).op:  # Its set is full of bytes that cannot be written.
            return
        if result == -errno.EIO and call.op not in CHANGE_NOTHING:
            return
        is_descriptor = call.op == do.open("").op and result >= 0
        assert is_descriptor or result in (expected, -errno.EIO), f"{name}: {call[:6]}"
    assert files[name] == FILES[name], name
    assert name != "moved" or not {"scratch", "unwanted"} & set(files)


def sweep(mount, folder, names, for_good, part=slice(None)):
    sound, files = attempt(mount, folder / "sound", names, watcher := Faults())
    assert all(files[name] == FILES[name] for name in names)
    for first, operation in list(enumerate(watcher.names, 1))[part]:
        try:
            outcome = attempt(mount, folder / str(first), names, faults := Faults(first, for_good))
            assert faults.names[first - 1] == operation
            for name in names:
                compare(name, *outcome, sound)
        except Exception as error:
            error.add_note(f"Operation {first} failed, a {operation}")
            raise


@pytest.mark.parametrize("sixth", sampled(range(6), [0]))
@pytest.mark.parametrize("for_good", [False, True], ids=["once", "for good"])
@pytest.mark.parametrize("mix", MIXES)
def test_every_failure_is_harmless_or_reported(mount, tmp_path, mix, for_good, sixth):
    sweep(mount, tmp_path, MIXES[mix], for_good, slice((sixth + 3 * for_good) % 6, None, 6))


@pytest.mark.whole_files
def test_the_workload_reaches_every_operation(mount, tmp_path):
    watcher = Faults()
    for mix, names in MIXES.items():
        attempt(mount, tmp_path / mix, names, watcher)
        watcher.is_over = False
    assert set(watcher.names) == OPERATIONS | {"pread", "pwrite"}


def test_the_sweep_notices_a_failure_that_is_taken_for_an_answer(mount, tmp_path, monkeypatch):
    def careless(self, path):
        try:
            return find_scratch(self, path)
        except OSError:
            return None

    find_scratch = Namespace._find_scratch
    monkeypatch.setattr(Namespace, "_find_scratch", careless)
    with pytest.raises(AssertionError, match="moved: "):
        sweep(mount, tmp_path, ["moved"], for_good=False)
