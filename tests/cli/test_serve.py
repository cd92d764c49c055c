"""`gpufs serve` and `gpufs stat`."""

import contextlib
import errno
import json
import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest
import servers
from by_hand import Client
from support import environment, wait_until
from typer.testing import CliRunner

from gpufs import cli
from rpc_server.control.shared import Limits


def show(*arguments):
    return CliRunner().invoke(cli.app, ["stat", "--interval", "0.01", *arguments], catch_exceptions=False)


def refused(*arguments):
    command = [sys.executable, "-m", "rpc_server", *arguments]
    result = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=60)
    assert result.returncode
    assert "Traceback" not in result.stderr
    return result.stderr


def test_it_serves_at_a_socket_of_any_depth_until_sigterm(serve, tmp_path):
    (tmp_path / "f").write_bytes(b"abc")
    address = tmp_path / ("deep" * 40) / "socket"
    address.parent.mkdir()
    serve(address=str(address)).kill()  # It leaves the socket.
    command = [sys.executable, "-m", "gpufs", "serve", tmp_path, "--readonly", "--address", address, "--max-open", "7"]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout.readline() == f"{address}\n"
            assert stat.S_IMODE(address.stat().st_mode) == 0o600
            assert "libcuda" not in Path(f"/proc/{server.pid}/maps").read_text()
            assert "a server is at" in refused(tmp_path, "--address", address)
            report = json.loads(show(str(address), "--json").stdout)
            assert (report["pid"], report["readonly"], report["limits"]["max_open"]) == (server.pid, True, 7)
            with contextlib.closing(Client(tmp_path, server=str(address), readonly=True)) as client:
                client.start()
                assert client.contents(b"f") == b"abc"
        finally:
            server.send_signal(signal.SIGTERM)
    assert (server.returncode, address.exists()) == (0, False)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("missing --address socket", "missing: No such file"),
        ("f --address socket", "f: Not a directory"),
        (". --address f", "exists and is no socket"),
        (". --address missing/socket", "there is no folder"),
        (". --address localhost:80", "uses no network"),
        (". --address socket --max-clients 0", "from 1 to 512"),
    ],
)
def test_a_mistake_is_named(tmp_path, monkeypatch, arguments, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "f").write_text("kept")
    assert words in refused(*arguments.split())
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"f": "kept"}


@pytest.fixture
def busy(serve, tmp_path, monkeypatch):
    """A server, whose client works a little whenever `stat` sleeps. After two reports comes Ctrl-C."""
    server, naps = serve(), iter(range(2))
    with contextlib.closing(Client(tmp_path, server=server.address)) as client:
        client.start()
        inode = client.open(b"f", os.O_RDWR | os.O_CREAT)

        class Time:
            def sleep(seconds):
                if next(naps, None) is None:
                    raise KeyboardInterrupt
                assert [client.write(inode, 0, bytes(1000)), client.open(b"no")] == [1000, -errno.ENOENT]
                assert client.read([(inode, 400, 4096)]) == [bytes(600)]
                client.call("halt", 20)  # A request is counted just after its reply.
                client.start(held=[inode])

        monkeypatch.setattr(cli.stat, "time", Time)
        yield server


def test_the_json_counts_what_was_done(busy, tmp_path):
    report = json.loads(show("--address", busy.address, "--json").stdout)
    (client,) = report["clients"]
    counts = {"open_files": 1, "requests": 4, "bytes_read": 600, "bytes_written": 1000, "errors": 1}
    assert {name: report[name] for name in counts} == {name: client[name] for name in counts} == counts
    assert (client["pid"], report["root"], report["errors_by_name"]) == (os.getpid(), str(tmp_path), {"ENOENT": 1})
    assert report["bytes_written_per_s"] == pytest.approx(1000 / report["interval_s"])
    assert 0 < report["latency_us"]["p50"] <= report["latency_us"]["p99"] == report["latency_us"]["max"]


def test_the_live_view_is_drawn_anew_until_ctrl_c(busy):
    result = show(busy.address)
    assert result.exit_code == 0
    assert result.stdout.count(f"process {os.getpid()} ") == result.stdout.count("p99.9") == 2
    assert "Errors: ENOENT 2" in result.stdout


def test_it_says_when_no_server_is_there(tmp_path):
    result = show(str(tmp_path / "socket"))
    assert result.exit_code == 1
    assert "no gpufs server listens" in result.stderr


ODD_NAME = os.fsdecode(b"a\nforged \x1b[2J \xff")
ODD_NAME_SHOWN = r"a\nforged \x1b[2J \xff"


@pytest.mark.parametrize("others", [[], ["one too many"]])
def test_a_name_in_a_mistake_stays_text(others):
    assert ODD_NAME_SHOWN in refused(*others, ODD_NAME, "--address", servers.new_address())


def test_a_name_stays_text_in_refusals_the_log_and_reports(tmp_path):
    root, outside, address = tmp_path / ODD_NAME, tmp_path / f"{ODD_NAME} too", servers.new_address() + ODD_NAME
    for folder in (root, outside):
        folder.mkdir()
    log = tmp_path / "log"
    log.touch()
    server = servers.fork(servers._serve_many, root, address, servers.sound, False, Limits(8, 8), 0, None, False, log)
    try:
        wait_until(log.read_bytes)
        with pytest.raises(OSError, match="not inside the server's") as raised:
            Client(outside, server=address)
        assert (raised.value.errno, raised.value.strerror.count(ODD_NAME_SHOWN)) == (errno.EXDEV, 2)
        report = next(cli.stat._reports(address, 0.01))
        assert (report["root"], report["refused"]) == (str(root), 1)
        assert cli.stat._render(report).renderables[0].plain.count(ODD_NAME_SHOWN) == 2
        wait_until(lambda: b"refused" in log.read_bytes())
    finally:
        server.kill()
        server.join()
    assert all(line.isprintable() and not line.startswith("forged") for line in log.read_text().split("\n"))
    assert show(address).stderr.count(ODD_NAME_SHOWN) == 2
