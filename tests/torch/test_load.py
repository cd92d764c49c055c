"""`gpufs.torch.load`, beside the safetensors library and `torch.load`."""

import contextlib
import errno
import json
import os
import random
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from disk import cached_pages, evict
from safetensors.torch import load_file, save_file
from support import ON_GPU, effort, is_running, open_descriptors, python, random_bytes, wait_until
from typer.testing import CliRunner
from weights import DEVICES, every_kind, layers, random_tensor, summary, views

import gpufs
from gpufs.cli import app
from gpufs.torch import load, save
from gpufs.torch.weights import finding, kept, loading, moving, runs

INDEX = "model.safetensors.index.json"
UNET = "diffusion_pytorch_model"
WAYS = ["usual", "from the disk", *["through the mount"] * (not ON_GPU)]


@pytest.fixture(scope="module", autouse=True)
def _no_mount_is_left():
    yield
    kept.drop()


@pytest.fixture(params=WAYS)
def way(request, monkeypatch):
    """Each way of moving bytes, in runs so short that tensors span several."""
    monkeypatch.setattr(moving, "_RUN_BYTES", 16 << 10)
    monkeypatch.setattr(moving, "_STEP_BYTES", 8 << 10)
    monkeypatch.setattr(moving, "_is_cold", lambda run: request.param == "from the disk")
    if request.param == "through the mount":
        monkeypatch.setattr(moving, "_from_page_cache", moving._through_mount)


@pytest.mark.parametrize("device", DEVICES)
def test_safetensors_load_as_their_library_loads_them(tmp_path, way, device):
    save_file(every_kind() | layers(3, shape=(12345,)), path := tmp_path / "a.safetensors")
    found = load(path, device=device)
    assert summary(found) == summary(load_file(path))
    for tensor in found.values():
        assert tensor.device.type == device and tensor.is_contiguous() and tensor.data_ptr() % 64 == 0
        assert tensor.untyped_storage().nbytes() == tensor.nbytes
    assert open_descriptors(kept.current()) == 0


@pytest.mark.parametrize("device", DEVICES)
def test_a_file_of_torch_save_loads_as_torch_loads_it(tmp_path, way, device):
    others = {"wide": random_tensor((3,), torch.complex128), "weight": torch.nn.Parameter(torch.ones(3))}
    torch.save(every_kind() | views() | others, path := tmp_path / "pytorch_model.bin")
    found, expected = load(path, device=device), torch.load(path, weights_only=True)
    assert summary(found) == summary(expected) and list(found) == list(expected)
    del found["wide"]
    save_file(found, tmp_path / "again.safetensors")  # It refuses tensors that overlap or are not contiguous.


def test_nested_tensors_are_named_by_their_keys(tmp_path):
    torch.save({"model": layers(1), "epoch": 3, "moments": [torch.ones(2)]}, tmp_path / "last.ckpt")
    expected = {"model.layer.0": layers(1)["layer.0"], "moments.0": torch.ones(2)}
    assert summary(load(tmp_path)) == summary(expected)


@pytest.mark.parametrize("size", [None, 100])
@pytest.mark.parametrize("count", [0, 3])
def test_what_is_saved_loads_on_the_default_device(tmp_path, size, count):
    tensors = layers(count) | {f"fp4.{n}": random_tensor((2, 3), torch.float4_e2m1fn_x2) for n in range(count)}
    save(tensors, tmp_path if size else tmp_path / "model.safetensors", max_shard_size=size)
    found = load(os.fsencode(tmp_path))
    assert summary(found) == summary(tensors)
    assert all(tensor.device.type == DEVICES[-1] for tensor in found.values())


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode, lambda: torch.device("meta")])
def test_a_model_takes_the_tensors_as_its_own(tmp_path, way, mode):
    old, new = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2, device="meta")
    with mode():
        save(old.state_dict(), tmp_path, max_shard_size=10)
        new.load_state_dict(load(tmp_path), assign=True)
    assert summary(new.state_dict()) == summary(old.state_dict())


def test_runs_cover_every_tensor_once_within_their_size():
    for seed in range(effort(20, 200)):
        draw, places, end = random.Random(seed), [], 0
        for name in range(draw.randint(1, 12)):
            start = max(0, end + draw.choice([0, 0, 0, 70, 20_000, -300, -9000]))
            places.append((start, end := start + draw.choice([1, 8, 4096, 5000, 40_000]), str(name), None, ()))
        data = torch.from_numpy(random_bytes(max(place[1] for place in places)))
        places = [(*place[:3], torch.uint8, (place[1] - place[0],)) for place in sorted(places)]
        targets = runs.Targets(torch.device("cpu"))
        for run in runs.cut(runs.Run(None, 0, len(data), places), 16384):
            for step in runs.cut(run, 8192):
                assert 0 < step.size_bytes <= 8192 - step.start % 4096
                sizes, pieces = targets.pieces(step)
                assert sizes == [*map(len, pieces)]
                torch.split_with_sizes_copy(data[step.start : step.end], sizes, out=pieces)
        assert all(torch.equal(targets.tensors[name], data[start:end]) for start, end, name, *_ in places), seed


def test_keys_read_only_their_tensors_and_shards(tmp_path, monkeypatch):
    save(tensors := layers(6, shape=(5000,)), tmp_path, max_shard_size=60_000)
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    sizes, pieces = [], runs.Targets.pieces
    monkeypatch.setattr(runs.Targets, "pieces", lambda self, run: sizes.append(run.size_bytes) or pieces(self, run))
    assert load(tmp_path, keys=[]) == {}
    found = load(tmp_path, keys=iter(["layer.2", "layer.0", "layer.2"]))
    assert list(found) == ["layer.2", "layer.0"] and summary(found) == summary({key: tensors[key] for key in found})
    assert sizes == [20_000, 20_000]
    with pytest.raises(KeyError, match=r"no tensor is named 'layer\.9'.*'layer\.5'"):
        load(tmp_path, keys=["layer.0", "layer.9"])
    with pytest.raises(FileNotFoundError, match="00002-of"):
        load(tmp_path)


def test_many_small_tensors_take_one_read(tmp_path, monkeypatch):
    save(tensors := layers(effort(400, 4000), shape=(4,)), path := tmp_path / "a.safetensors")
    reads, pread = [], gpufs.File.pread
    monkeypatch.setattr(moving, "_from_page_cache", moving._through_mount)
    monkeypatch.setattr(gpufs.File, "pread", lambda *given, **options: reads.append(1) or pread(*given, **options))
    assert summary(load(path)) == summary(tensors) and len(reads) == 1


def test_a_model_loads_as_it_lies_in_the_hubs_cache(tmp_path, monkeypatch):
    save(layers(3), tmp_path / "blobs", max_shard_size=1000)
    (snapshot := tmp_path / "snapshots/abc").mkdir(parents=True)
    for number, blob in enumerate(list((tmp_path / "blobs").iterdir())):
        (snapshot / blob.name).symlink_to(f"../../blobs/{number}")
        blob.rename(blob.with_name(str(number)))
    torch.save(layers(3, seed=1), snapshot / "pytorch_model.bin")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(snapshot)
    for path in (snapshot, snapshot / INDEX, ".", INDEX, "../abc/", "~/snapshots/abc"):
        assert summary(load(path)) == summary(layers(3))


def test_shards_of_torch_save_load_by_their_index(tmp_path):
    places = {name: f"pytorch_model-0000{name[-1]}-of-00002.bin" for name in layers(2)}
    for name, tensor in layers(2).items():
        torch.save({name: tensor}, tmp_path / places[name])
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    assert summary(load(tmp_path)) == summary(layers(2))


@pytest.mark.parametrize(
    ("names", "outcome"),
    [
        ("pytorch_model.bin optimizer.pt training_args.bin", "pytorch_model.bin"),
        ("pytorch_model.bin pytorch_model.safetensors", "pytorch_model.safetensors"),
        ("unet.bin unet.safetensors ._unet.safetensors config.json", "unet.safetensors"),
        ("adapter_model.bin training_args.bin optimizer.pt scheduler.pt rng_state_0.pth", "adapter_model.bin"),
        (f"{UNET}.bin {UNET}.fp16.safetensors {UNET}.safetensors", f"{UNET}.safetensors"),
        (f"{UNET}.fp16.safetensors {UNET}.bin", f"{UNET}.bin"),
        ("model_best.pth.tar", "model_best.pth.tar"),
        ("a.safetensors.index.json a-1-of-2.safetensors a-2-of-2.safetensors", "a.safetensors.index.json"),
        ("model-00001-of-00001.safetensors", "model-00001-of-00001.safetensors"),
        ("model-00001-of-00002.safetensors", ValueError("not their index")),
        ("a.safetensors a.fp16.safetensors", ValueError("several checkpoints: 'a.safetensors', 'a.fp16")),
        ("pytorch_model.bin adapter_model.safetensors", ValueError("several")),
        ("1.pt 2.pt", ValueError("several")),
        ("config.json optimizer.pt", FileNotFoundError("no .safetensors or torch.save")),
    ],
)
def test_a_folder_stands_for_its_one_checkpoint(names, outcome):
    fs = SimpleNamespace(info=lambda path: SimpleNamespace(is_dir=True), listdir=lambda path: names.split())
    if isinstance(outcome, str):
        assert finding.find(fs, "/model") == f"/model/{outcome}"
    else:
        with pytest.raises(type(outcome), match=str(outcome)):
            finding.find(fs, "/model")


def test_bad_input_gets_its_cause(tmp_path):
    save(layers(2), tmp_path, max_shard_size=1000)
    first, second = sorted(tmp_path.glob("model-*"))
    second.write_bytes(first.read_bytes())
    (tmp_path / "short.safetensors").write_bytes(first.read_bytes()[:-1])
    (tmp_path / "lfs.safetensors").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    (tmp_path / "own.index.json").write_text('{"weight_map": {"w": "own.index.json"}}')
    torch.save(torch.ones(1), tmp_path / "bare.pt")
    torch.save({"dense": torch.ones(1), "sparse": torch.ones(1).to_sparse()}, tmp_path / "sparse.pt")
    for name, options, kind, message in [
        (INDEX, {}, ValueError, "does not match its shard"),
        ("short.safetensors", {}, ValueError, "short.safetensors.*cut short"),
        ("lfs.safetensors", {}, ValueError, "LFS"),
        ("own.index.json", {}, ValueError, "an index too"),
        ("bare.pt", {}, ValueError, "no name"),
        ("sparse.pt", {}, ValueError, "'sparse'"),
        ("absent", {}, FileNotFoundError, "absent"),
        (first, {"keys": "layer.0"}, TypeError, "list of names"),
        (first, {"keys": [0]}, TypeError, "list of names"),
        (first, {"device": "meta"}, ValueError, "device"),
        (first, {"device": 99}, ValueError, "device"),
        (first, {"storage_options": {"anon": True}}, ValueError, "for a URL"),
    ]:
        with pytest.raises(kind, match=message):
            load(tmp_path / name, **options)
    assert list(load(tmp_path / "sparse.pt", keys=["dense"])) == ["dense"]
    assert open_descriptors(kept.current()) == 0


@pytest.mark.parametrize("damage", [{"shape": [2.0]}, {"shape": "[2]"}, {"dtype": "I16"}, {"data_offsets": [2, 5]}])
def test_a_damaged_tensor_does_not_pass_for_the_one_before(tmp_path, damage):
    first = {"dtype": "U8", "shape": [2], "data_offsets": [0, 2]}
    second = first | {"data_offsets": [2, 4]} | damage
    body = json.dumps({"first": first, "second": second}).encode()
    (tmp_path / "a.safetensors").write_bytes(len(body).to_bytes(8, "little") + body + bytes(second["data_offsets"][1]))
    with pytest.raises(ValueError, match="shape"):
        load(tmp_path)


def overwrite(shard):
    with shard.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"torn")


CHANGES = {
    "cut": lambda shard: os.truncate(shard, 500),
    "overwritten": overwrite,
    "saved anew": lambda shard: save(layers(2, seed=1), shard.parent, max_shard_size=1000),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_during_the_load_is_an_error(tmp_path, monkeypatch, way, change):
    save(layers(2), tmp_path, max_shard_size=1000)
    fill, shard = moving.fill, tmp_path / "model-00002-of-00002.safetensors"
    with monkeypatch.context() as patch:
        patch.setattr(moving, "fill", lambda *arguments: (CHANGES[change](shard), fill(*arguments)))
        with pytest.raises(OSError, match="changed or replaced") as caught:
            load(tmp_path)
    assert caught.value.errno == errno.ESTALE
    save(layers(2, seed=2), tmp_path, max_shard_size=1000)
    assert summary(load(tmp_path)) == summary(layers(2, seed=2))


def test_a_save_between_the_index_and_its_shards_is_the_same_error(tmp_path, monkeypatch):
    save(layers(2), tmp_path, max_shard_size=1000)
    shards = loading._shards
    monkeypatch.setattr(
        loading, "_shards", lambda *given: save(layers(3), tmp_path, max_shard_size=1000) or shards(*given)
    )
    with pytest.raises(OSError, match="changed or replaced"):
        load(tmp_path)


def test_a_cold_file_passes_the_page_cache_by_only_once(tmp_path):
    save(tensors := {"w": torch.arange(3 << 20, dtype=torch.int32)}, path := tmp_path / "a.safetensors")
    evict(path)
    if cached_pages(path).any():
        pytest.skip("the temporary folder is not on a disk")
    assert summary(load(path)) == summary(tensors)
    if cached_pages(path).all():
        pytest.skip("this file system cannot tell what is cached")
    wait_until(lambda: cached_pages(path)[3 << 9])
    assert summary(load(path)) == summary(tensors) and cached_pages(path).all()


@pytest.mark.parametrize("device", DEVICES)
def test_a_protected_file_is_verified(tmp_path, device):
    save(layers(8), path := tmp_path / "model.safetensors")
    assert CliRunner().invoke(app, ["protect", str(path)]).exit_code == 0
    assert summary(load(tmp_path, device=device)) == summary(layers(8))
    before = path.stat()
    overwrite(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(gpufs.ChecksumError):
        load(tmp_path, device=device)


def test_threads_share_one_mount_with_the_least_cache(tmp_path):
    for seed in range(4):
        save(layers(2, seed), tmp_path / str(seed), max_shard_size=1000)
    load(tmp_path / "0")
    fs = kept.current()
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda seed: load(tmp_path / str(seed), device=DEVICES[-seed % len(DEVICES)]), range(4)))
    assert [*map(summary, found)] == [summary(layers(2, seed)) for seed in range(4)]
    assert kept.current() is fs and fs.cache_size == 64 * fs.page_size


@pytest.mark.long
def test_a_load_after_ctrl_c_or_the_servers_death_works(tmp_path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    save(layers(2), tmp_path, max_shard_size=1000)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(moving, "_from_page_cache", moving._through_mount)
        patch.setattr(runs.Targets, "pieces", interrupt)
        load(tmp_path)
    assert summary(load(tmp_path)) == summary(layers(2))
    os.kill(server := kept.current().server_pid, signal.SIGKILL)
    wait_until(lambda: not is_running(server))
    assert summary(load(tmp_path)) == summary(layers(2))


@pytest.mark.parametrize(
    ("url", "root", "name"),
    [
        ("s3://bucket", "s3://bucket", "."),
        ("s3://bucket/a/model/", "s3://bucket/a", "model"),
        ("https://host/my%20model.pt?token=a/b", "https://host?token=a/b", "my model.pt"),
        ("zip://model.pt::s3://bucket/all.zip", "zip://::s3://bucket/all.zip", "model.pt"),
        ("zip://::s3://bucket/all.zip", "zip://::s3://bucket/all.zip", "."),
    ],
)
def test_a_url_is_mounted_at_its_folder(url, root, name):
    assert kept._split_url(url) == (root, name)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.long
def test_a_url_loads_and_its_mount_replaces_the_last(tmp_path, site, device):
    save(layers(2), tmp_path, max_shard_size=1000)
    for path in tmp_path.iterdir():
        site.put(f"model/{path.name}", path.read_bytes())
    load(tmp_path)
    earlier = kept.current()
    assert summary(load(f"{site.url}/model?token=secret", device=device)) == summary(layers(2))
    assert earlier.closed
    torch.save(views(), tmp_path / "views.pt")
    site.put("views.pt", (tmp_path / "views.pt").read_bytes())
    found = load(f"{site.url}/views.pt?token=secret", device=device, keys=["row", "columns"])
    assert summary(found) == summary({key: views()[key] for key in found})
    with pytest.raises(FileNotFoundError, match="absent") as caught:
        load(f"{site.url}/absent?token=secret", device=device)
    assert "secret" not in str(caught.value)


@pytest.mark.long
@pytest.mark.parametrize(("status", "kind"), [(404, FileNotFoundError), (403, PermissionError)])
def test_a_folder_loads_from_a_server_that_lists_nothing(tmp_path, site, status, kind):
    def hide_folders(exchange):
        if not exchange.path.endswith(("model/pytorch_model.bin", ".gpufs-pi")):
            exchange.status, exchange.body = status, b""

    torch.save(layers(1), tmp_path / "a.bin")
    site.put("model/pytorch_model.bin", (tmp_path / "a.bin").read_bytes())
    site.always = hide_folders
    assert summary(load(f"{site.url}/model")) == summary(layers(1))
    with pytest.raises(kind):
        load(f"{site.url}/absent")


@pytest.mark.gpu
def test_many_runs_follow_the_work_that_last_used_their_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(moving, "_RUN_BYTES", 1 << 20)
    save(tensors := layers(20, shape=(300_001,)), path := tmp_path / "a.safetensors")
    load(path)
    with torch.cuda.stream(torch.cuda.Stream()):
        earlier = [torch.empty(300_001, device="cuda") for _ in tensors]
        torch.cuda._sleep(500_000_000)
        torch._foreach_zero_(earlier)
        del earlier
        found = load(path)
    torch.cuda.synchronize()
    assert summary(found) == summary(tensors)


_IN_A_FORK = """
import os, sys, torch, gpufs.torch
def check():
    assert gpufs.torch.load(sys.argv[1], device="cpu")["w"].tolist() == [1, 1]
check()
assert not torch.cuda.is_initialized()
if not os.fork():
    check()
    sys.exit()
assert os.wait()[1] == 0
check()
"""


@pytest.mark.long
def test_a_forked_child_mounts_for_itself_and_all_exit_quietly(tmp_path):
    save({"w": torch.ones(2)}, tmp_path / "model.safetensors")
    result = subprocess.run(**python(_IN_A_FORK, tmp_path), capture_output=True)
    assert (result.returncode, result.stderr) == (0, "")
