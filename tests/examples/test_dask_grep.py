"""The search on a real cluster of two processes prints what GNU grep prints, even if one of them is killed."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import dask
import dask_grep
import grep
import pytest
from buckets import SECRET, Bucket
from distributed import Client
from support import ON_GPU, is_running, wait_until

FILES = {f"d{n % 2}/f{n}": b"hay\n" * n + b"a needle, %d\nhay\n" % n for n in range(6)} | {
    "d0.txt": b"needle\nno newline after this needle",
    "binary": b"needle\0\n",
    "empty": b"",
    "only hay": b"hay\n",
}
NAMES = sorted(FILES, key=lambda name: name.split("/"))
PATIENCE_S = 120


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("root")
    for name, data in FILES.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)
    (folder / "link").symlink_to("d0.txt")
    return folder


@pytest.fixture(scope="module")
def client():
    """Its workers cannot import the examples until they are sent, like those of another machine."""
    examples = Path(dask_grep.__file__).parent
    with pytest.MonkeyPatch.context() as patch, dask.config.set({"distributed.worker.profile.enabled": False}):
        patch.setattr(sys, "path", [entry for entry in sys.path if Path(entry).resolve() != examples.resolve()])
        with dask_grep.local_cluster(2) as cluster, Client(cluster, set_as_default=False) as client:
            yield client


@pytest.fixture
def check(client, folder, capfdbinary):
    """Compare the status and the output with GNU grep's over the folder, as if that were at `root`."""

    def compare(root, *arguments, flags=()):
        command, locale = ["grep", "-F", *arguments, *(folder / name for name in NAMES)], {"LC_ALL": "C"}
        expected = subprocess.run(command, capture_output=True, env=os.environ | locale, timeout=PATIENCE_S)
        where = ["--scheduler", client.scheduler.address, "--task-files", "2", "--cache-size", "1MiB"]
        where += ["--server-threads", "1"]
        status = dask_grep.main([*arguments, str(root), *where, *flags])
        out, err = capfdbinary.readouterr()
        assert out == expected.stdout.replace(bytes(folder), os.fsencode(root)), err
        warnings = [line for line in err.splitlines() if line.startswith(b"grep: ")]
        assert warnings == expected.stderr.replace(bytes(folder), os.fsencode(root)).splitlines()
        assert status == expected.returncode
        assert SECRET.encode() not in err

    return compare


def test_a_worker_killed_in_a_task_costs_no_line_and_the_other_keeps_its_mount(client, check, folder, tmp_path):
    def watch(dies):
        """In a worker: note the process, the server and the device of each task."""
        module = sys.modules["grep"]
        find_lines = module.find_lines

        def find_and_note(fs, *arguments):
            batches = list(find_lines(fs, *arguments))
            with open(tmp_path / str(os.getpid()), "a") as notes:
                print(fs.server_pid, fs.device, file=notes)
            if dies:
                os.kill(os.getpid(), signal.SIGKILL)
            return batches

        module.find_lines = find_and_note
        return os.getpid()

    def tasks_of(pid):
        return [line.split() for line in (tmp_path / str(pid)).read_text().splitlines()]

    dask_grep.ship_modules(client)
    addresses = list(client.nthreads())
    victim, survivor = (client.run(watch, at == addresses[0], workers=[at])[at] for at in addresses)
    check(folder, "-n", "needle")

    [(server, _)] = tasks_of(victim)
    wait_until(lambda: not is_running(victim) and not is_running(int(server)), PATIENCE_S)
    client.wait_for_workers(2, PATIENCE_S)
    [newcomer] = set(client.nthreads()) - set(addresses)
    shipped = client.submit(lambda: sys.modules["grep"].__file__, workers=[newcomer]).result(PATIENCE_S)
    assert shipped != grep.__file__
    client.retire_workers([newcomer])  # Each further mount would cost seconds.

    check(folder, "-c", "needle")
    first, *later = tasks_of(survivor)
    assert later
    assert all(task == first for task in later)
    assert first[0] != server
    assert (first[1] != "sim") == ON_GPU


def test_names_and_the_status_of_no_match(check, folder):
    check(folder, "-l", "needle, 3\nnewline")
    check(folder, "thimble")


def test_a_bucket_gives_the_same_lines_and_no_log_has_its_secret(client, check, tmp_path, monkeypatch, capfdbinary):
    bucket = Bucket()
    for name, data in (FILES | {"d0/": b""}).items():
        bucket.put(name, data)
    (tmp_path / "options.json").write_text(json.dumps(bucket.options))
    check(bucket.url, "-n", "needle", flags=["--storage-options", str(tmp_path / "options.json")])

    monkeypatch.setenv(dask_grep.OPTIONS_VARIABLE, json.dumps(bucket.options))
    failing_tasks = [bucket.url, "--scheduler", client.scheduler.address, "--cache-size", "1"]
    for arguments, message in ((failing_tasks, b"cache_size"), ([f"s3://{bucket.name}-not"], b"cannot list")):
        assert dask_grep.main(["needle", *arguments]) == 2
        out, err = capfdbinary.readouterr()
        assert message in err.partition(b"dask_grep: ")[2]
        assert SECRET.encode() not in out + err
    logs = f"{client.get_worker_logs()} {client.get_scheduler_logs()}"
    assert "Compute Failed" in logs
    assert SECRET not in logs


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (["missing"], "", "No such file"),
        ([__file__], "", "Not a directory"),
        ([".", "--storage-options", "x"], "", "is for a URL"),
        ([f"memory://me:{SECRET}@x/"], "", "no user and no query"),
        (["memory://x"], f'{{"secret": "{SECRET}"', "must hold a JSON object"),
        (["memory://x", "--storage-options", f'{{"secret": "{SECRET}"}}'], "", "cannot read the file"),
        (["memory://missing"], "", "cannot list"),
    ],
    ids=["missing", "file", "options for a folder", "password", "bad JSON", "JSON for a path", "missing URL"],
)
def test_bad_input_is_explained_before_any_cluster_starts(arguments, options, message, monkeypatch, capsys):
    monkeypatch.setattr(dask_grep, "local_cluster", None)
    monkeypatch.setenv(dask_grep.OPTIONS_VARIABLE, options)
    assert dask_grep.main(["needle", *arguments]) == 2
    error = capsys.readouterr().err
    assert message in error
    assert SECRET not in error


def test_a_task_is_bounded_in_files_and_in_bytes():
    sizes = [dask_grep.TASK_BYTES + 1, 1, 1, 1, dask_grep.TASK_BYTES, 0]
    tasks = dask_grep.cut_tasks([grep.Target(b"", b"", size) for size in sizes], 2)
    assert [len(task) for task in tasks] == [1, 2, 1, 2]
