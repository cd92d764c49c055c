"""One array over many files, whose rows lie in them as they are."""

import errno
import os
import resource
import signal
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import servers
from numba import cuda
from support import any_way, effort, scaled, to_numpy, wait_until

from gpufs import gread_row
from rpc_server.stores.composite.files import MOST_DESCRIPTORS
from rpc_server.wire.protocol import Op, Verify


def save_shards(folder, counts, width=24, dtype=np.float32):
    """Return the shards' names, and all their rows."""
    rows = np.arange(sum(counts) * width).astype(dtype).reshape(-1, width)
    names = [f"part-{number}.npy" for number in range(len(counts))]
    for name, part in zip(names, np.split(rows, np.cumsum(counts)[:-1]), strict=True):
        np.save(folder / name, part)
    return names, rows


def load_shards(folder, names):
    return np.concatenate([np.load(folder / name) for name in names])


def totals(fs):
    return fs._parts.link.call("totals")


@any_way
@pytest.mark.parametrize("width", [1, 24, 1500], ids=["short", "usual", "long"])
def test_rows_come_from_their_shards(fs, tmp_path, way, width):
    names, rows = save_shards(tmp_path, [0, 9, 1, 0, 14, 0], width)
    ids = np.random.default_rng(0).permutation(len(rows))
    with fs.array(names, **way) as array:
        assert (array.shape, array.dtype) == (rows.shape, rows.dtype)
        assert (to_numpy(array[ids]) == rows[ids]).all()
        with pytest.raises(IndexError, match=r"no row 24: 'part-0.npy\+5-more-"):
            array[[24]]


@cuda.jit
def read_rows(fs, array, ids, out):
    index = cuda.grid(1)
    gread_row(fs, array, ids[index], out[index])


def test_a_kernel_reads_mapped_shards(fs, tmp_path):
    names, rows = save_shards(tmp_path, [200, 300, 100])
    ids, out = np.random.default_rng(0).permutation(600)[:64], np.zeros((64, 24), np.float32)
    with fs.array(names, cache=False) as array:
        for _ in range(2):
            fs.launch(read_rows, 1, 64, fs, array, ids, out)
    assert (out == rows[ids]).all()
    with fs.array(names, cache=False) as array:
        array[[0, 200, 500]]
        before = totals(fs)
        assert (to_numpy(array[[501, 3, 205]]) == rows[[501, 3, 205]]).all()
        assert totals(fs)["mapped_reads"] - before["mapped_reads"] == 3
        assert totals(fs)["pread_reads"] == before["pread_reads"]


def test_shards_may_be_members_raw_files_and_absolute_paths(fs, tmp_path):
    rows = np.arange(40).astype(ml_dtypes.bfloat16).reshape(10, 4)
    safetensors.numpy.save_file({"a": rows[:2], "b": rows[2:5], "c": rows[:1]}, tmp_path / "x.safetensors")
    safetensors.numpy.save_file({"b": rows[5:]}, tmp_path / "y.safetensors")
    out = np.zeros_like(rows)
    fs.array([("x.safetensors", "a"), tmp_path / "x.safetensors", b"y.safetensors"], "b").gather(slice(None), out)
    assert out.tobytes() == rows.tobytes()
    for name, part in ("p", rows[:3]), ("q", rows[3:]):
        (tmp_path / name).write_bytes(b"head" + part.tobytes())
    fs.array(iter("qp"), dtype="bfloat16", shape=(-1, 4), offset=4).gather(slice(None), out)
    assert out.tobytes() == np.roll(rows, -3, axis=0).tobytes()


@pytest.mark.parametrize(
    ("paths", "options", "error", "words"),
    [
        ([], {}, ValueError, "empty"),
        ({"part-0.npy"}, {}, TypeError, "order of a list"),
        (["part-0.npy", 3], {}, TypeError, r"\(path, name\) pair"),
        (["part-0.npy", "absent.npy"], {}, FileNotFoundError, "'absent.npy'"),
        (["part-0.npy", "../part-1.npy"], {}, OSError, "root.*'../part-1.npy'"),
        (["part-0.npy", "wide.npy"], {}, ValueError, r"'wide.npy'.*\(5,\).*'part-0.npy'.*\(24,\)"),
        (["part-0.npy", "whole.npy"], {}, ValueError, "int64.*float32"),
        (["part-0.npy", "scalar.npy"], {}, ValueError, "'scalar.npy'.*0-d"),
        (["part-0.npy", "cut.npy"], {}, ValueError, "'cut.npy'.*cut short"),
        (["part-0.npy", "part-1.npy"], {"shape": (4, 24)}, ValueError, "starts with -1"),
        (["part-0.npy"], {"mode": "w+", "dtype": "f4", "shape": (2, 24)}, ValueError, "makes one file"),
        (["part-0.npy", "./part-0.npy"], {"mode": "r+"}, ValueError, "twice"),
    ],
)
def test_a_bad_list_is_refused_and_changes_nothing(fs, tmp_path, paths, options, error, words):
    names, rows = save_shards(tmp_path, [2, 2])
    for name, value in {"wide": np.zeros((2, 5), "f4"), "whole": np.zeros((2, 24), int), "scalar": 1.0}.items():
        np.save(tmp_path / name, value)
    (tmp_path / "cut.npy").write_bytes((tmp_path / names[0]).read_bytes()[:-1])
    with pytest.raises(error, match=words):
        fs.array(paths, **options)
    assert (load_shards(tmp_path, names) == rows).all()


def test_a_kernel_cannot_open_an_absolute_path_once_there_are_composites(fs, tmp_path):
    with fs.array(save_shards(tmp_path, [1, 1])[0]) as array:
        with pytest.raises(OSError) as caught:
            fs.open(fs._parts.link.shared.names.get(array._header.inode).path)
        assert caught.value.errno == errno.EXDEV


@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize("width", [1, 24, 1500], ids=["short", "usual", "long"])
def test_written_rows_reach_their_shards(mount, tmp_path, cache, width):
    names, rows = save_shards(tmp_path, [scaled(4000, 90_000) // width + 2, 0, 3, 60], width)
    ids = np.r_[0, 1, len(rows) - np.array([64, 63, 61, 60, 59, 1])]
    fs, other = mount(), mount()
    with other.array(names[0]) as first:
        first[[1]]
    with fs.array(names, mode="r+", cache=cache) as array, fs.array(names) as reader:
        reader[ids]
        array[ids] = -rows[ids]
        array.scatter_add(ids[:3], np.ones((3, width), np.float32))
        rows[ids] *= -1
        rows[ids[:3]] += 1
        assert (to_numpy(reader[ids]) == rows[ids]).all()
        array.fsync()
        assert (load_shards(tmp_path, names) == rows).all()
    assert (to_numpy(other.array(names[0])[[1]]) == rows[1]).all()


def test_a_close_moves_the_times_of_just_the_shards_that_were_written(fs, tmp_path):
    names, _ = save_shards(tmp_path, [200, 200])
    with fs.array(names, mode="r+") as array:
        array[[0, 200]]
        array[[0]] = 1
        fs.flush()
        for name in names:
            os.utime(tmp_path / name, (5, 5))
        array[[1]] = 2  # Into a page that is dirty already.
    assert [(tmp_path / name).stat().st_mtime == 5 for name in names] == [False, True]


def test_a_list_sees_what_this_mount_has_yet_to_write_back(fs):
    parts = [fs.array(name, mode="w+", dtype="int32", shape=(2, 16)) for name in ("a.npy", "b.npy")]
    parts[1][[1]] = 7
    assert to_numpy(fs.array(["a.npy", "./b.npy"])[:])[:, 0].tolist() == [0, 0, 0, 7]


@pytest.mark.parametrize("change", ["replaced", "removed", "saved anew", "cut"])
def test_a_shard_that_has_changed_gives_estale_and_the_others_go_on(fs, tmp_path, change):
    names, rows = save_shards(tmp_path, [200, 200, 200])
    path = tmp_path / names[1]
    with fs.array(names, cache=False) as array:
        if change == "replaced":
            np.save(tmp_path / "new.npy", rows[:200])
            os.replace(tmp_path / "new.npy", path)
        elif change == "removed":
            path.unlink()
        elif change == "saved anew":
            array[[200]]
            np.save(path, rows[:200].view(np.int32))
            fs.open(names[1]).close()
        else:
            array[[200]]
            os.truncate(path, 128 + 96 + 48)  # The second row is now half zeros in the mapping.
        with pytest.raises(OSError, match="shard") as caught:
            array[[0, 201, 400]]
        assert caught.value.errno == errno.ESTALE
        assert (to_numpy(array[[0, 599]]) == rows[[0, 599]]).all()


def test_a_write_to_a_cut_shard_is_an_error_and_grows_nothing(fs, tmp_path):
    names, _ = save_shards(tmp_path, [200, 200])
    with fs.array(names, mode="r+", cache=False) as array:
        array[[200]]
        os.truncate(tmp_path / names[1], 128 + 96)
        with pytest.raises(OSError, match="shard"):
            array[[201]] = 1
    assert (tmp_path / names[1]).stat().st_size == 128 + 96


@pytest.mark.parametrize("notice", ["open", "invalidate", "invalidate all"])
def test_new_rows_in_a_shard_are_seen(fs, tmp_path, notice):
    names, rows = save_shards(tmp_path, [50, 50])
    with fs.array(names) as array:
        array[[50]]
        np.save(tmp_path / names[1], -rows[50:])
        fs.array(names).close() if notice == "open" else fs.invalidate(names[1] if notice == "invalidate" else None)
        assert (to_numpy(array[[50]]) == -rows[50]).all()


def test_shards_that_were_moved_open_by_their_new_paths_while_the_old_array_is_open(fs, tmp_path):
    names, rows = save_shards(tmp_path, [2, 2])
    with fs.array(names):
        (tmp_path / names[1]).rename(tmp_path / "moved.npy")
        assert (to_numpy(fs.array([names[0], "moved.npy"])[:]) == rows).all()


def test_dirty_rows_follow_the_mounts_rename_of_their_folder(fs, tmp_path):
    (tmp_path / "draft").mkdir()
    names, rows = save_shards(tmp_path / "draft", [2, 2])
    with fs.array([f"draft/{name}" for name in names], mode="r+") as array:
        array[[1]] = rows[1] = -1
        fs.rename("draft", "done")
    assert (load_shards(tmp_path / "done", names) == rows).all()


@pytest.mark.parametrize("is_unseen", [False, True], ids=["fs.rename", "the last as by a kernel"])
def test_a_new_server_finds_shards_that_the_mount_has_renamed(mount, tmp_path, is_unseen):
    (tmp_path / "draft").mkdir()
    names, rows = save_shards(tmp_path / "draft", [2, 2])
    with (fs := mount(process=True)).array([f"draft/{name}" for name in names], mode="r+") as array:
        array[[1, 2]] = rows[[1, 2]] = -1
        for old, new in (names[0], "spare"), (names[1], names[0]), ("spare", names[1]):  # They change places.
            fs.rename(f"draft/{old}", f"draft/{new}")
        fs._parts.calls.change_name(Op.RENAME, b"draft", b"done") if is_unseen else fs.rename("draft", "done")
        for _ in range(2):
            os.kill(fs.server_pid, signal.SIGKILL)
            fs.recover()
            assert (to_numpy(array[:]) == rows).all()
            fs.mkdir("other")
            fs.rename("other", "another")
    assert (load_shards(tmp_path / "done", names[::-1]) == rows).all()


def test_a_new_server_takes_no_other_file_for_a_shard(mount, tmp_path):
    names, _ = save_shards(tmp_path, [2, 2, 2])
    with (fs := mount(process=True)).array(names[:2]) as array:
        fs.rename(names[2], names[1])
        os.kill(fs.server_pid, signal.SIGKILL)
        fs.recover()
        with pytest.raises(OSError) as caught:
            array[[2]]
        assert caught.value.errno == errno.ESTALE


def test_a_list_that_opens_during_another_lists_open_outlasts_a_killed_server(mount, tmp_path, monkeypatch):
    names, rows = save_shards(tmp_path, [2, 2])
    (fs := mount(process=True)).array(names).close()
    remember, arrays = fs._parts.composites.remember, []

    def remember_late(*arguments):
        monkeypatch.undo()
        with ThreadPoolExecutor(1) as pool:
            arrays.append(pool.submit(fs.array, names).result())
        remember(*arguments)

    monkeypatch.setattr(fs._parts.composites, "remember", remember_late)
    with fs.array(names[::-1]), arrays[0] as array:
        os.kill(fs.server_pid, signal.SIGKILL)
        fs.recover()
        assert (to_numpy(array[:]) == rows).all()


@pytest.mark.parametrize("is_killed", [False, True])
def test_dirty_rows_reach_a_shard_that_is_moved_back(mount, tmp_path, is_killed):
    names, rows = save_shards(tmp_path, [50, 50])
    with (fs := mount(process=True)).array(names, mode="r+") as array:
        array[[1]] = rows[1] = -1
        (tmp_path / names[0]).rename(tmp_path / "away")
        np.save(tmp_path / names[0], rows[:50])
        if is_killed:
            os.kill(fs.server_pid, signal.SIGKILL)
        fs.recover()
        with pytest.raises(OSError, match="move it back"):
            fs.flush()
        (tmp_path / "away").rename(tmp_path / names[0])
        fs.recover()
    assert (load_shards(tmp_path, names) == rows).all()


def test_a_mount_that_verifies_all_reads_may_write_shards(mount, tmp_path):
    names, rows = save_shards(tmp_path, [2, 2])
    with (fs := mount(verify=Verify.ALL)).array(names, mode="r+") as array:
        fs.invalidate()
        array[[3]] = rows[3] = -1
    assert (load_shards(tmp_path, names) == rows).all()
    with pytest.raises(OSError, match=r"sidecar.*part-0\.npy"):
        fs.array(names)


def test_paths_that_no_message_could_hold_are_refused(fs):
    with pytest.raises(ValueError, match="over 8 MiB together"):
        fs.array(["x" * 4000] * 2100)


def test_more_shards_than_descriptors(mount, tmp_path):
    count = effort(3 * MOST_DESCRIPTORS, 10_000)
    names, rows = save_shards(tmp_path, [2] * count, width=8)
    fs = mount(process=True)
    resource.prlimit(fs.server_pid, resource.RLIMIT_NOFILE, (effort(2 * MOST_DESCRIPTORS, 1024),) * 2)
    ids = np.arange(0, len(rows), scaled(len(rows) // 100, 1))
    with fs.array(names, mode="r+") as array:
        assert (to_numpy(array[ids]) == rows[ids]).all()
        array[ids] = rows[ids] = -1
        array.fsync()
    assert (load_shards(tmp_path, names) == rows).all()
    wait_until(lambda: not any(link.endswith(".npy") for link in servers.descriptors(fs.server_pid)))
    assert str(tmp_path) not in open(f"/proc/{fs.server_pid}/maps").read()  # noqa: SIM115


@pytest.mark.parametrize("is_replaced", [False, True])
def test_dirty_rows_outlast_a_killed_server(mount, tmp_path, is_replaced):
    names, rows = save_shards(tmp_path, [50, 50])
    fs = mount(process=True)
    reader, array = fs.array(names), fs.array(names, mode="r" if is_replaced else "r+")
    if is_replaced:
        np.save(tmp_path / "new.npy", rows[:50])
        os.replace(tmp_path / "new.npy", tmp_path / names[0])
    else:
        array[[3, 70]] = rows[[3, 70]] = -1
    os.kill(fs.server_pid, signal.SIGKILL)
    fs.recover()
    if is_replaced:
        with pytest.raises(OSError, match="replaced"):
            reader[[70]]
    else:
        assert (to_numpy(reader[[3, 4, 70]]) == rows[[3, 4, 70]]).all()
        array.close()
        assert (load_shards(tmp_path, names) == rows).all()


def test_a_snapshot_joins_the_shards_and_is_as_private_as_they(fs, tmp_path):
    names, rows = save_shards(tmp_path, [5, 7])
    (tmp_path / names[1]).chmod(0o600)
    with fs.array(names, mode="r+") as array:
        array[[6]] = rows[6] = 0
        array.snapshot("all.npy")
        with pytest.raises(ValueError, match="own file"):
            array.snapshot(names[1])
    assert (np.load(tmp_path / "all.npy") == rows).all()
    assert (tmp_path / "all.npy").stat().st_mode & 0o777 == 0o600


def test_a_shared_server_follows_no_link_out_of_its_root(mount, serve, tmp_path):
    (root := tmp_path / "root").mkdir()
    names, rows = save_shards(root, [2, 2])
    np.save(tmp_path / "outside.npy", rows)
    (root / "link.npy").symlink_to("../outside.npy")
    fs = mount(root=root, server=serve(root).address)
    assert (to_numpy(fs.array(names)[:]) == rows).all()
    with pytest.raises(OSError, match=r"'link\.npy'") as caught:
        fs.array([*names, "link.npy"])
    assert caught.value.errno == errno.EXDEV


def test_a_read_only_mount_opens_no_list_for_writing(mount, tmp_path):
    with pytest.raises(OSError, match="read-only"):
        mount(readonly=True).array(save_shards(tmp_path, [1, 1])[0], mode="r+")


def test_a_seed_can_replay_a_run_on_shards(mount, tmp_path):
    names, rows = save_shards(tmp_path, [3, 4])
    assert (mount(seed=1).array(names)[::-1] == rows[::-1]).all()
