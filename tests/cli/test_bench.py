import functools
import json
import os
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
from support import ON_GPU
from typer.testing import CliRunner

from gpufs.bench import runner
from gpufs.bench.data import DataFile
from gpufs.bench.groups import reads
from gpufs.bench.peers.host import why_not_direct
from gpufs.bench.results import Cpu, Figure, Row
from gpufs.bench.runner import GROUPS, TABLE_GROUPS, TRAINING_GROUPS, plan
from gpufs.cli import app
from gpufs.cli import bench as command

READS = Row(
    "Reads",
    "GB/s",
    Figure([30, 50, 40], cpu=Cpu(2.5, 13.5)),
    Figure([80, 79, 82], "the link"),
    [Figure([20, 10, 21], "Fast", "8 x 4 MiB", Cpu(3, 7.5)), Figure(name="Gone", detail="not installed")],
    hit_rate=0.9,
)
SKIPPED = Row("Cold", "us", Figure(detail="no disk"), Figure(name="reader", detail="no disk"))


# Benchmarks that need no GPU. The child process imports them from this module.


def no_harness(*arguments):
    return None


def good(harness):
    yield from (READS, SKIPPED)


def process_id(harness):
    yield Row("Process", "id", Figure([os.getpid()]))


def with_a_bad_peer(harness):
    yield Row("Peered", "id", Figure([os.getpid()]), peers=[Figure(name="Bad", error="wrong words")])
    yield SKIPPED


def raises(harness):
    yield SKIPPED
    raise OSError("no mount")


def dies(harness):
    os.kill(os.getpid(), signal.SIGKILL)


def hangs(harness):
    time.sleep(200)


def bench(*arguments):
    return CliRunner().invoke(app, ["bench", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture
def canned(monkeypatch, tmp_path):
    """Those benchmarks as groups, run from an empty folder."""
    monkeypatch.setattr(command, "Harness", no_harness)
    monkeypatch.setattr(command.cuda, "get_current_device", lambda: SimpleNamespace(name="A card"))
    monkeypatch.setattr(command, "_checked_size", lambda size, folder, groups: 1 << 30)
    for benchmark in (good, process_id, with_a_bad_peer, raises, dies):
        monkeypatch.setitem(GROUPS, benchmark.__name__, (benchmark,))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def with_no_child(canned, monkeypatch):
    """It saves the start of a process, where the results are what is tested."""

    def run(make_harness, benchmarks, timeout_s):
        for benchmark in benchmarks:
            yield from benchmark(None)
            yield ""

    monkeypatch.setattr(runner, "run", run)


def measure_groups(folder, groups):
    """Run these groups, which must measure every row and leave only their results. All at once would time out."""
    only = [word for group in GROUPS if group in groups for word in ("--only", group)]
    result = bench(folder, *only, "--size", "64MiB", "--repeats", 1, "--json", "--output", folder)
    assert result.exit_code == 0, result.stderr
    rows = {row["work"]: row for row in json.loads(result.stdout)["rows"]}
    skipped = [
        work
        for work, row in rows.items()
        if not row["samples"] and not row["detail"].startswith(("PyTorch: ", "zarr: ", "Triton: "))
    ]
    assert {path.name for path in folder.iterdir()} == {"gpufs-bench.json", "gpufs-bench.png"}
    probe = DataFile(folder / "probe", 4 << 20)
    is_on_a_disk = probe.evict() and not why_not_direct(probe.path)
    assert [work for work in skipped if is_on_a_disk or not work.startswith("Cold disk")] == []
    return rows


@pytest.mark.gpu
def test_it_measures_files(tmp_path):
    rows = measure_groups(tmp_path, GROUPS.keys() - TABLE_GROUPS - TRAINING_GROUPS - {"first-mount"})
    assert rows["Second pass, file fits the cache"]["median"] == 0
    assert rows["Sequential read, cold cache"]["ratio"] > 0


@pytest.mark.gpu
def test_it_measures_the_first_mount(tmp_path):
    (row,) = measure_groups(tmp_path, {"first-mount"}).values()
    assert row["work"].startswith("The first mount")


@pytest.mark.gpu
def test_it_measures_reads_of_a_table(tmp_path):
    rows = measure_groups(tmp_path, TABLE_GROUPS)
    assert rows["Random 512 B rows, all cached"]["hit_rate"] > 0.99
    gathers = [row for work, row in rows.items() if work.startswith("A step") and work.endswith("Zipf ids")]
    assert all(0.5 < row["hit_rate"] < 1 for row in gathers if row["samples"])


@pytest.mark.gpu
def test_it_measures_training(tmp_path, torch):
    rows = measure_groups(tmp_path, TRAINING_GROUPS)
    steps = [row for work, row in rows.items() if work.startswith("An SGD step")]
    assert steps and all(0.5 < row["hit_rate"] < 1 for row in steps)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--only", "nothing"], "no group 'nothing'"),
        (["--size", "huge"], "--size must be a number"),
        (["--size", "1MiB"], "at least 64 MiB"),
        (["--size", "900TiB"], "lower --size" if ON_GPU else "no GPU"),
    ],
)
def test_it_says_why_it_cannot_run(arguments, words):
    result = bench(*arguments)
    assert result.exit_code == 1
    assert words in result.stderr


def test_a_benchmark_in_two_groups_runs_once():
    assert plan(["misses"]) == {reads.sequential: "misses", reads.misses: "misses"}
    assert list(plan(["sequential", "misses"])) == [reads.sequential, reads.misses]


def test_names_stay_text_in_rows_errors_and_messages(canned, monkeypatch):
    name = os.fsdecode(b"a\x1b]0;[bold]\xff\nforged")
    events = [Row("Cold", "us", Figure(detail=name)), f"OSError: {name}"]
    monkeypatch.setattr(runner, "run", lambda *arguments: (event for event in events))
    monkeypatch.setattr(command, "why_missing", lambda module: "not installed")
    result = bench("--only", "good", "--output", name)
    assert r"Wrote a\x1b]0;[bold]\xff\nforged/" in result.stderr
    for text in (result.stdout, result.stderr):
        assert r"gpufs, a\x1b]0;[bold]\xff\nforged" in text
        assert "\x1b]" not in text
        assert "\nforged" not in text


def test_the_table_shows_each_figure_with_its_range_ratio_and_cpu_time(with_no_child):
    result = bench("--only", "good")
    table = " ".join(result.stdout.split())
    assert "Reads gpufs, 90.0% hits 40 GB/s 30 - 50 2.500 13.5 the link 80 GB/s 79 - 82 0.50" in table
    assert "Fast, 8 x 4 MiB 20 GB/s 10 - 21 2.00 3.000 7.5 Gone, not installed absent" in table
    assert "Cold gpufs, no disk skipped reader, no disk absent" in table
    assert "Measuring good (1 of 1" in result.stderr


def test_the_json_is_alone_on_stdout_and_keeps_its_first_keys(with_no_child, tmp_path):
    found = json.loads(bench("--only", "good", "--json").stdout)
    assert found == json.loads((tmp_path / "gpufs-bench.json").read_text())
    assert found.keys() == {"gpu", "cpus", "file_bytes", "rows"}
    row, skipped = found["rows"]
    first = {"work": "Reads", "unit": "GB/s", "samples": [30, 50, 40], "median": 40, "ratio": 0.5, "ceiling": 80}
    assert row.items() >= (first | {"ceiling_name": "the link", "server_cpu_seconds": 2.5}).items()
    assert [(peer["name"], peer["ratio"], peer["cores"]) for peer in row["peers"]] == [
        ("Fast", 2, 7.5),
        ("Gone", None, None),
    ]
    ours = "work unit samples median detail error server_cpu_seconds server_cores hit_rate ratio peers ceiling"
    ceiling = "ceiling_name ceiling_samples ceiling_error ceiling_cpu_seconds ceiling_cores"
    assert row.keys() == {*ours.split(), *ceiling.split()}
    assert row["peers"][0].keys() == {"name", "detail", "samples", "median", "ratio", "error", "cpu_seconds", "cores"}
    assert (skipped["median"], skipped["detail"]) == (None, "no disk")


@pytest.mark.parametrize("group", ["good", "process_id"], ids=["with bars", "with nothing to compare"])
def test_it_says_where_it_saved_the_json_and_the_chart(with_no_child, tmp_path, group):
    result = bench("--only", group, "--output", "new/folder")
    assert "Wrote new/folder/gpufs-bench.json and new/folder/gpufs-bench.png" in result.stderr
    assert (tmp_path / "new/folder/gpufs-bench.png").read_bytes().startswith(b"\x89PNG")


def test_without_matplotlib_it_says_how_to_get_the_chart(with_no_child, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    result = bench("--only", "good")
    assert result.exit_code == 0
    assert result.stderr.splitlines()[-1].startswith(
        'Wrote gpufs-bench.json. For a chart, run `pip install "gpufs[bench]"`'
    )
    assert [path.name for path in tmp_path.iterdir()] == ["gpufs-bench.json"]


def test_results_that_cannot_be_saved_are_still_printed(with_no_child, tmp_path):
    (tmp_path / "gpufs-bench.json").mkdir()
    result = bench("--only", "good")
    assert result.exit_code == 0
    assert "40 GB/s" in result.stdout
    assert "cannot save" in result.stderr


def test_a_run_that_is_cut_short_has_shown_and_saved_its_figures(with_no_child, monkeypatch, tmp_path):
    def interrupted(harness):
        yield READS
        raise KeyboardInterrupt

    monkeypatch.setitem(GROUPS, "good", (interrupted,))
    result = bench("--only", "good")
    assert result.exit_code
    assert "Fast, 8 x 4 MiB: 20 GB/s, range 10 - 21, ratio 2.00, 3.000 CPU s, 7.5 cores" in result.stderr
    [saved] = tmp_path.iterdir()
    assert [row["median"] for row in json.loads(saved.read_text())["rows"]] == [40]


def test_a_failure_is_shown_and_the_other_rows_go_on_in_a_new_process(canned):
    result = bench(*(f"--only={group}" for group in ("with_a_bad_peer", "process_id", "raises", "dies", "good")))
    assert result.exit_code == 1
    for words in (
        "Peered: Bad failed.\n    wrong words",
        "no mount",
        "status -9",
        "in: with_a_bad_peer, raises, dies\n",
    ):
        assert words in result.stderr
    assert "Bad failed" in " ".join(result.stdout.split())
    with open("gpufs-bench.json") as file:
        rows = json.load(file)["rows"]
    assert [row["work"] for row in rows] == ["Peered", "Cold", "Process", "Cold", "Reads", "Cold"]
    assert rows[0]["peers"][0]["error"] == "wrong words"
    assert rows[0]["median"] != rows[2]["median"]


def test_a_benchmark_can_have_a_new_process_and_the_next_ones_stay_in_it(monkeypatch):
    marked = functools.partial(process_id)
    monkeypatch.setattr(runner, "IN_A_NEW_PROCESS", {marked})
    events = list(runner.run(no_harness, [process_id, marked, process_id], timeout_s=60))
    assert events[1::2] == ["", "", ""]
    before, own, after = (row.ours.samples for row in events[::2])
    assert before != own == after


def test_a_benchmark_that_hangs_is_given_up_and_its_process_ended(monkeypatch):
    started, start = [], subprocess.Popen
    monkeypatch.setattr(
        subprocess, "Popen", lambda *args, **options: started.append(start(*args, **options)) or started[0]
    )
    [error] = runner.run(no_harness, [hangs], timeout_s=1)
    assert "raise --timeout" in error
    assert [process.returncode for process in started] == [-signal.SIGKILL]
