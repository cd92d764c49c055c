import json

import numpy as np
import pytest
from rich.console import Console
from support import ON_GPU
from typer.testing import CliRunner

import gpufs
from gpufs.bench import kernels, peers, report, start_up
from gpufs.bench.rig import pattern
from gpufs.cli import app


def bench(*arguments):
    return CliRunner().invoke(app, ["bench", *map(str, arguments)], catch_exceptions=False)


@pytest.mark.gpu
def test_it_measures_every_row_and_leaves_nothing_behind(tmp_path):
    result = bench(tmp_path, "--size", "64MiB", "--repeats", 1, "--json")
    rows = {row["work"]: row for row in json.loads(result.stdout)["rows"]}
    assert rows["Second pass, file fits the cache"]["median"] == 0
    assert rows["Sequential read, cold cache"]["ratio"] > 0
    assert not list(tmp_path.iterdir())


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


def test_its_check_passes_the_right_words_once_and_no_others(fs, tmp_path):
    pattern(0, 8 * 512).tofile(tmp_path / "f")
    order, out, wrong = np.array([5, 0, 7]), np.zeros((3, 64), np.int64), np.zeros(1, np.int64)
    with fs.open("f") as file:
        fs.launch(kernels.read_rows, 1, 64, fs, file.fd, order, out)
    out[1, 9] ^= 1
    fs.launch(kernels.count_wrong, 1, 64, order, out, 0, wrong)
    assert wrong[0] == 1
    fs.launch(kernels.count_wrong, 1, 64, order, out, 0, wrong)
    assert wrong[0] == 1 + out.size


def test_its_writers_and_their_peers_make_the_same_file(fs, tmp_path):
    order, rows, words = np.arange(6), np.zeros((6, 64), np.int64), pattern(0, 6 * 512)
    fs.launch(kernels.fill, 1, 64, order, rows, 0)
    fs.launch(kernels.open_and_write, 2, 64, fs, gpufs.paths(["0"]), rows, len(rows))
    with fs.open("1", "w") as file:
        fs.launch(kernels.write_rows, 1, 64, fs, file.fd, order, rows)
    for name, write in peers.threaded_pwrites(words).items():
        write(tmp_path / name, words.size)
    assert {path.read_bytes() for path in tmp_path.iterdir()} == {words.tobytes()}


def test_its_other_kernels_do_their_work(fs, tmp_path):
    pattern(0, 512).tofile(tmp_path / "f")
    names, out = gpufs.paths(["f"]), np.zeros((1, 64), np.int64)
    fs.launch(kernels.open_and_read, 1, 32, fs, names, out)
    assert (out[0] == pattern(0, 512)).all()
    fs.launch(start_up.cuda.jit(start_up._plain), 1, 32, names, out)
    assert out[0, 31] == ord("f")
    fs.launch(kernels.chase_pinned, 1, 32, np.repeat([[2], [0], [1]], 512, axis=1), 2, out[0])
    assert out[0, 0] == 1


def test_the_table_shows_the_median_its_range_and_the_ratio():
    console = Console(record=True, width=120)
    console.print(report.table("A card", [report.Row("Reads", "GB/s", [30, 50, 40], 80, "the link")]))
    assert "Reads 40 GB/s 30 - 50 80 the link 0.50" in " ".join(console.export_text().split())
