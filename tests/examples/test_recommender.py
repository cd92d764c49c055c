"""The recommender example learns, leaves its table in a file, and replaces no table."""

import importlib
import re
import sys

import numpy as np
import pytest
from support import scaled

SHORT = ["--items", "64", "--steps", "2", "--batch", "2"]


@pytest.fixture
def recommender(torch_for_device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return importlib.import_module("recommender")


def trained(recommender, capsys, items, width, steps, batch):
    """Run it, see that the loss falls, and return the table and what it printed."""
    sizes = [f"--items={items}", f"--width={width}", f"--steps={steps}", f"--batch={batch}"]
    assert recommender.main(["table.npy", *sizes]) == 0
    out, table = capsys.readouterr().out, np.load("table.npy")
    losses = [float(loss) for loss in re.findall(r"loss (\d\S*)", out)]
    assert len(losses) == 10 and losses[-1] < 0.8 * losses[0]
    assert table.shape == (items, width) and np.isfinite(table).all()
    return table, out


def test_a_few_items_are_learnt_with_a_progress_bar_at_a_terminal(recommender, capsys, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setattr("rich._console", None)  # It has seen that stdout is no terminal.
    table, out = trained(recommender, capsys, items=4, width=16, steps=10, batch=8)
    assert table.all()
    assert re.search("Training.*100%", out)


@pytest.mark.long
def test_a_table_of_four_times_the_cache_is_learnt(recommender, capsys):
    items, steps, batch = scaled((4096, 20, 16), (102_400, 100, 4096))
    table, out = trained(recommender, capsys, items, 64, steps, batch)
    assert f"cache: {table.nbytes // 4:,} bytes" in out
    assert batch < np.count_nonzero(table.any(axis=1)) < items


def test_a_loss_that_does_not_fall_is_a_failure(recommender, capsys, monkeypatch):
    monkeypatch.setattr(recommender, "train", lambda *arguments: [0.7, float("nan")])
    assert recommender.main(SHORT) == 1
    assert capsys.readouterr().out.endswith("FAILED\n")


def test_an_existing_file_is_left_alone(recommender, capsys):
    np.save("table.npy", np.arange(3))
    assert recommender.main(["table.npy", *SHORT]) == 2
    assert "table.npy" in capsys.readouterr().err
    assert np.load("table.npy").tolist() == [0, 1, 2]
