"""The benchmarks themselves, on the simulator and a tiny file."""

from types import SimpleNamespace

import numpy as np
import pytest
from support import ON_GPU, effort

import gpufs
from gpufs.bench.groups import (
    applications,
    cold,
    contention,
    datasets,
    reads,
    remote,
    rows,
    scaling,
    staleness,
    variants,
    writes,
    zipf,
)
from gpufs.bench.peers import host, pytorch
from gpufs.bench.runner import GROUPS
from gpufs.bench.training import steps

pytestmark = pytest.mark.skipif(ON_GPU, reason="the whole command runs there")


def measured(found):
    """The works of these rows, each of which must have our figure, no error, and something to compare."""
    assert [figure.error for row in found for figure in row.figures if figure.error] == []
    assert all(row.ours.cpu and any(map(row.ratio, row.figures[1:])) for row in found)
    return [row.work for row in found]


@pytest.mark.parametrize(
    ("benchmark", "works"),
    [
        (reads.sequential, ["Sequential read, cold cache"]),
        (
            rows.uncached,
            [
                "Random 512 B rows, uncached",
                "Random 512 B rows, uncached, user's kernel",
                "Random 160 B rows, uncached",
                "Random 4 KiB rows, uncached",
            ],
        ),
        (reads.to_gpu, ["f.read to the GPU"]),
        (reads.to_host, ["f.read to a NumPy array"]),
        (rows.pinned, ["Random 512 B rows, pin=True, uncached"]),
        (rows.steps, ["One dependent step of 32 rows, uncached", "One dependent step of 32 rows, pin=True, uncached"]),
    ],
    ids=["sequential", "rows", "to the GPU", "to the host", "pinned-rows", "steps"],
)
def test_a_benchmark_reads_the_right_words_for_each_of_its_rows(run, benchmark, works):
    assert measured(run(benchmark)) == works


def test_prefetches_and_appends_are_timed_beside_their_plain_ways(run, monkeypatch):
    monkeypatch.setattr(reads, "_TRIAL_TURNS", 2)
    found = [*run(reads.prefetches, 16), *run(writes.appends, 16)]
    assert len(measured(found)) == 3
    assert [row.peers[0].name for row in found] == ["no prefetch", "no prefetch", "gappend in turns"]


def test_a_shared_server_is_timed_beside_a_private_one(run):
    found = run(variants.shared, effort(16, 128))
    assert len(measured(found)) == 4
    assert {peer.name for row in found for peer in row.peers} == {"a private server"}


@pytest.mark.parametrize(
    ("benchmark", "size_kib"),
    [pytest.param(scaling.file_size, 1280, marks=pytest.mark.long), (scaling.files, 40), (scaling.warps, 40)],
)
def test_ten_times_the_work_is_measured_beside_a_tenth(run, benchmark, size_kib):
    seconds, _, server_mib = run(benchmark, size_kib)
    measured([seconds])
    assert server_mib.ours.median > 1 and server_mib.peers[0].median > 1


def test_a_web_server_is_read_beside_fsspec(run):
    found = run(remote.over_http)
    assert len(measured(found)) == 3
    assert {peer.name for row in found for peer in row.peers} == {"fsspec with no GPU"}


def test_protected_data_is_timed_beside_plain_data(run):
    assert measured(run(variants.verified)) == ["Sequential read, verify=True"]
    volumes = GROUPS["volumes"][effort(1, 0) :]
    assert len(measured([row for benchmark in volumes for row in run(benchmark)])) == 3 * len(volumes)


def test_a_volumes_writes_and_rebuild_are_timed_beside_plain_ones(run):
    found = run(GROUPS["volume-writes"][0])
    writes = [work + way for way in ("", " by File.write") for work in ("new file", "overwrite")]
    assert measured(found) == [f"RAID5 of 5: {work}" for work in (*writes, "rebuild of a member")]


@pytest.fixture
def torch_on_the_cpu(monkeypatch, torch):
    """The host gather itself, with no pinned memory, events or graphs to be had."""
    empty, event = torch.empty, SimpleNamespace(synchronize=lambda: None, record=lambda: None)
    monkeypatch.setitem(vars(pytorch.torch), "empty", lambda *size, pin_memory, dtype: empty(*size, dtype=dtype))
    monkeypatch.setitem(vars(pytorch.torch), "set_num_threads", lambda threads: None)
    monkeypatch.setattr(torch.cuda, "Event", lambda: event)
    monkeypatch.setattr(pytorch, "on_gpu", torch.from_numpy)
    monkeypatch.setattr(applications, "_captured", lambda step: step)
    for name, value in {"_BATCH_NODES": 2, "_STEP_IDS": 8, "_STEPS": 2}.items():
        monkeypatch.setattr(applications, name, value)


@pytest.mark.parametrize("benchmark", [applications.gnn, applications.embedding])
def test_a_model_gets_the_same_rows_from_gpufs_and_from_the_host_gather(run, torch_on_the_cpu, benchmark):
    [row] = run(benchmark)
    measured([row])
    assert row.peers[0].name == "PyTorch" and row.peers[0].samples


def test_steps_are_timed_beside_foresight_and_zero_copy(run, steps_on_the_cpu):
    found = run(zipf.standard, 16)
    ways = [work.removeprefix("A step of 8 ") for work in measured(found)]
    assert list(dict.fromkeys(ways)) == [
        "Zipf ids",
        "Zipf ids, a[ids]",
        "Zipf ids, workers=4",
        "Zipf ids, pin=True",
        "uniform ids",
    ]
    assert [peer.name for peer in found[0].peers] == ["foresight", "zero-copy", "WholeGraph"]
    assert [peer.name for peer in found[-1].peers] == ["gpufs, cache=False", "zero-copy"]
    assert found[0].hit_rate > 0.5


def test_steps_read_other_sizes_of_row_from_the_same_file(run, steps_on_the_cpu, monkeypatch):
    monkeypatch.setattr(zipf, "COUNTS", [4])
    details = [work.partition(", ")[2] for work in measured(run(zipf.other_tables, 40))]
    assert details == ["160 B rows", "4 KiB rows", "exponent 0.8", "exponent 1.2"]


@pytest.mark.parametrize("exponent", [0, 1.05])
def test_ids_follow_their_law_and_the_hot_ones_are_scattered(steps_on_the_cpu, harness, exponent):
    load = steps.Steps(harness(512 * 100), exponent=exponent)
    weights = np.arange(1.0, 101) ** -exponent
    shares = np.bincount(load.draw(200_000), minlength=100)[load.by_rank] / 200_000
    assert shares == pytest.approx(weights / weights.sum(), abs=0.003)
    assert sorted(load.by_rank.tolist()) == list(range(100))
    assert load.by_rank[:10].max() > 50


def test_a_step_that_fails_leaves_its_peers_and_the_other_steps(run, steps_on_the_cpu, monkeypatch):
    gather = gpufs.Array.gather
    monkeypatch.setattr(zipf, "COUNTS", [4])
    monkeypatch.setattr(zipf, "_OTHER_TABLES", [(160, 1.05), (512, 0.8)])
    monkeypatch.setattr(gpufs.Array, "gather", lambda a, ids, out: None if a.shape[1] == 20 else gather(a, ids, out))
    wrong, right = run(zipf.other_tables, 16)
    assert "not equal" in wrong.ours.error
    assert all(peer.samples for peer in wrong.peers)
    measured([right])


def test_a_table_of_ten_times_the_rows_is_measured_beside_a_tenth(run, steps_on_the_cpu):
    step, on_gpu, _ = run(scaling.table_rows, 40)
    assert measured([step]) == ["Ten times the rows of a table: time"]
    assert on_gpu.ours.detail == "cache_size is 32 KiB"


@pytest.mark.parametrize("benchmark", GROUPS["overlap"])
def test_a_gather_with_products_is_timed_beside_the_longer(run, steps_on_the_cpu, monkeypatch, torch, benchmark):
    monkeypatch.setattr(contention, "_MATRIX_SIDE", 2)
    monkeypatch.setattr(torch.cuda, "Stream", lambda: None)
    found = run(benchmark, 16)
    if found[0].ours.detail:
        pytest.skip(found[0].ours.detail)
    assert [work.rpartition(", ")[2] for work in measured(found)] == ["on two streams", "by a.prefetch"]
    assert all(row.ceiling.median == max(part.median for part in row.peers) for row in found)


def test_a_step_is_timed_after_a_scan_with_and_without_a_reserve(run, steps_on_the_cpu, monkeypatch, tmp_path):
    monkeypatch.setattr(contention, "STREAM_BYTES", 4096)
    works = measured(run(contention.after_a_scan, 16))
    assert [work.rpartition(", ")[2] for work in works] == ["7/8 of the cache reserved", "no reserve"]
    assert not (tmp_path / "scanned.bin").exists()


def test_a_step_is_timed_after_another_mount_has_changed_rows(run, steps_on_the_cpu):
    *found, dropped = run(staleness.after_a_change, 16)
    assert [work.rpartition(", ")[2] for work in measured(found[::2])] == ["at random", "the hottest"]
    assert all(refresh.ratio(refresh.peers[0]) for refresh in found[1::2]) and dropped.ours.median


def test_a_step_is_timed_beside_busy_processes_and_alone(run, steps_on_the_cpu, monkeypatch):
    monkeypatch.setattr(contention, "_BUSY_A_CPU", 1)
    monkeypatch.setattr(contention, "usable_cpus", lambda: 1)
    cached, uncached = found = run(contention.beside_busy_processes, 16)
    measured(found)
    assert cached.hit_rate > 0.5 and uncached.hit_rate is None


def test_without_pytorch_the_steps_are_skipped(run, monkeypatch):
    monkeypatch.setattr(pytorch, "why_absent", lambda: "not installed")
    assert [row.ours.label for row in run(zipf.standard)] == ["gpufs, PyTorch: not installed"]


def test_rows_that_are_all_cached_never_miss(run):
    found = run(rows.all_cached, 32)
    assert len(measured(found)) == 2
    assert [row.hit_rate for row in found] == [1, 1]


def test_most_skewed_rows_hit_in_a_users_kernel(run, steps_on_the_cpu):
    [row] = run(rows.skewed, 32)
    measured([row])
    assert row.hit_rate > 0.5


def test_the_cold_disk_is_read_directly_and_buffered(run, tmp_path):
    found = run(cold.cold, 512)
    if found[0].ours.detail:
        pytest.skip(found[0].ours.detail)
    assert len(measured(found)) == 4


def test_a_disk_that_refuses_o_direct_is_still_read_buffered(run, monkeypatch):
    monkeypatch.setattr(host, "why_not_direct", lambda path: "refused")
    found = run(cold.cold, 512)
    if found[0].ours.detail != "refused":
        pytest.skip(found[0].ours.detail)
    assert [bool(row.ours.samples) for row in found] == [False, False, True, True]
    assert {row.ceiling.label for row in found} == {"O_DIRECT pread, refused"}


def test_a_gather_that_moves_nothing_fails_alone(run, monkeypatch):
    monkeypatch.setattr(rows, "_by_kernel", lambda fs, table, batch: lambda: None)
    found = run(rows.uncached, 32)
    assert [bool(row.ours.samples) for row in found] == [True, False, True, True]
    assert "not equal" in found[1].ours.error


def test_shards_are_timed_beside_one_file(run, steps_on_the_cpu, tmp_path):
    assert [work.split(" ", 4)[4] for work in measured(run(datasets.shards, 64))] == [
        f"{law} ids, from 64 shards" for law in ("Zipf", "uniform")
    ]
    assert not list(tmp_path.glob("part-*"))


def test_a_zarr_array_is_read_beside_its_library(run):
    pytest.importorskip("zarr")
    assert len(measured(run(datasets.zarr_rows))) == 2
