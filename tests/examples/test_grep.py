"""The search example prints what GNU grep prints."""

import errno
import os
import random
import subprocess
import sys
from pathlib import Path

import grep as example
import numpy as np
import pytest
from stores import hooked_store
from support import ON_GPU, effort, sampled

import gpufs

SCRIPT = Path(__file__).parents[2] / "examples" / "grep.py"

pytestmark = pytest.mark.filterwarnings("ignore:gpufs found no GPU")

CHUNK = example.CHUNK_BYTES


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def check(capfdbinary):
    """Run both programs, compare their status and both outputs, and return what was printed, or written to a file."""

    def compare(*args, ordered=True, output=None):
        expected = subprocess.run(["grep", "-rF", *args], capture_output=True, env={**os.environ, "LC_ALL": "C"})
        status = example.main(["--output", output, *args] if output else list(args))
        out, err = capfdbinary.readouterr()
        if output:
            assert out == b""
            out = Path(output).read_bytes()
        arrange = list if ordered and not output else sorted
        assert sorted(err.split(b"\n")) == sorted(expected.stderr.split(b"\n"))
        assert arrange(out.split(b"\n")) == arrange(expected.stdout.split(b"\n"))
        assert status == expected.returncode
        return out

    return compare


@pytest.fixture
def tree():
    Path("tree/deep/er").mkdir(parents=True)
    files = {
        b"plain": b"a needle\nhay\n\nneedle needle\nneedl\ne\n",
        b"unended": b"hay\nlast needle",
        b"crlf": b"needle\r\nhay\r\n",
        b"empty": b"",
        b"binary": b"needle\0needle\0\0hay\n",
        b"deep/er/caf\xe9 \xff": b"\xff\xfe needle \x80\n",
    }
    for name, data in files.items():
        Path(os.fsdecode(b"tree/" + name)).write_bytes(data)
    os.symlink("plain", "tree/link")
    os.symlink("tree/deep/er", "shortcut")
    os.mkfifo("tree/fifo")


@pytest.mark.parametrize(
    "args",
    [
        ["needle"],
        ["-n", "needle"],
        ["-c", "needle"],
        ["-lc", "hay"],
        ["absent"],
        ["-n", ""],
        ["-c", ""],
        ["-l", ""],
        ["-n", "last\ny\n\udcff\udcfe"],
    ],
    ids=ascii,
)
def test_a_folder_of_awkward_files(check, tree, args):
    check(*args, "tree", ordered=False)


def test_one_file_has_no_prefix(check, tree):
    assert check("needle", "tree/unended") == b"last needle\n"


def test_paths_of_every_form_and_missing_ones(check, tree):
    names = "tree/link", "missing", "shortcut/", "shortcut/../../crlf", os.path.abspath("tree/plain"), "tree/plain/x"
    check("-c", "needle", *names, os.devnull)


def test_an_empty_folder(check):
    check("needle", ".")


@pytest.mark.skipif(os.geteuid() == 0, reason="root reads everything")
def test_an_unreadable_file_does_not_stop_the_search(check, tree):
    os.chmod("tree/crlf", 0)
    check("needle", "tree", ordered=False)


def test_a_file_that_the_kernel_cannot_open_does_not_stop_the_search(tree, capfdbinary, monkeypatch):
    monkeypatch.setattr(example, "copy_if_needed", lambda target, folder: None)
    assert example.main(["last", "tree/fifo", "tree/unended"]) == 2
    assert capfdbinary.readouterr() == (b"tree/unended:last needle\n", b"grep: tree/fifo: Invalid argument\n")


def test_files_whose_size_says_nothing(check):
    names = [name for name in ("/proc/version", "/sys/devices/system/cpu/possible") if os.path.exists(name)]
    assert check("-n", "", *names).count(b"\n") == len(names) > 0


def test_pipes_are_searched_and_an_endless_device_is_refused(capfdbinary, monkeypatch):
    monkeypatch.setattr(example, "MAX_COPY_BYTES", 5)
    readers = []
    for text in (b"hay\na needle\n", b"needle too"):
        reader, writer = os.pipe()
        os.write(writer, text)
        os.close(writer)
        readers.append(reader)
    stdin = os.dup(0)
    try:
        os.dup2(readers[0], 0)
        assert example.main(["-n", "needle", "-", "/dev/zero", f"/dev/fd/{readers[1]}"]) == 2
    finally:
        os.dup2(stdin, 0)
        for fd in (stdin, *readers):
            os.close(fd)
    lines = b"(standard input):2:a needle\n/dev/fd/%d:1:needle too\n" % readers[1]
    assert capfdbinary.readouterr() == (lines, b"grep: /dev/zero: File too large\n")


def test_matches_across_every_edge_of_chunks_and_spans(check, monkeypatch):
    monkeypatch.setattr(example, "MIN_SPAN_CHUNKS", 2)
    data = bytearray((b"." * 99 + b"\n") * (16 * CHUNK // 100))
    for edge in range(1, 15):
        start = edge * CHUNK - (edge - 1) // 2
        data[start : start + 6] = b"needle"
    Path("edges").write_bytes(data)
    assert check("-n", "needle", "edges").count(b"\n") == 14


@pytest.mark.parametrize("flag", sampled(["-n", "-c"], ["-n"]))
def test_lines_longer_than_a_span(check, monkeypatch, flag):
    monkeypatch.setattr(example, "MIN_SPAN_CHUNKS", 1)
    hay = b"." * (2 * CHUNK + 5)
    data = b"\n".join([b"needle" + hay, hay, hay + b"needle", b"needle" + hay + b"needle"])
    Path("long").write_bytes(data + b"." * (-len(data) % CHUNK))
    check(flag, "needle", "long")


def test_a_pattern_longer_than_a_chunk(check):
    pattern = "<" + "x" * CHUNK + ">"
    Path("long").write_text(f"{pattern[:-1]}\nab{pattern}\n{pattern[:-1]}")
    check("-n", pattern, "long")


def test_dense_matches_come_in_order_over_many_launches(check, monkeypatch):
    monkeypatch.setattr(example, "MIN_SPAN_CHUNKS", 1)
    monkeypatch.setattr(example, "BATCH_LINES", 1000)
    chunks = effort(2, 5)
    Path("dense").write_bytes(bytes(random.Random(0).choices(b"aab\n", k=chunks * CHUNK)))
    assert check("-n", "ab\naaa", "dense").count(b"\n") > 600 * chunks


def test_lines_well_before_the_first_nul_are_printed(check):
    Path("late").write_bytes(b"needle\n" + b"hay stack\n" * 11_000 + b"\0needle\n")
    assert check("needle", "late") == b"needle\n"


def test_many_small_files(check):
    for index in range(10_000 if ON_GPU else effort(35, 100)):
        Path(f"{index}.txt").write_text("hay\n" * (index % 7) + f"item {index}\n")
    check("-n", "7", ".", ordered=False)


def test_one_huge_file(check):
    size = (1 << 32) + (1 << 20) if ON_GPU else effort(70_000, 200_000)
    with open("huge", "wb") as file:
        for offset in (0, size // 2, size - (1 << 16), size):
            file.seek(offset)
            file.write(b"a needle\n")
    assert check("-c", "needle", "huge") == b"4\n"


@pytest.mark.parametrize(
    "args",
    [["-n", ""], ["-c", "needle"], ["-l", "hay"], ["absent"], *sampled([["needle"], ["-l", "absent"]], [])],
    ids=ascii,
)
def test_the_output_file_is_replaced_with_what_would_be_printed(check, tree, args):
    Path("found").write_bytes(b"stale\n" * 1000)
    check(*args, "tree", "missing", output="found")


def test_lines_of_any_length_are_appended_whole_over_many_launches(check, monkeypatch):
    monkeypatch.setattr(example, "MIN_SPAN_CHUNKS", 1)
    monkeypatch.setattr(example, "BATCH_LINES", 20_000 if ON_GPU else 30)
    generator = random.Random(0)
    lengths = [5 * CHUNK, *generator.choices(range(500), k=50_000 if ON_GPU else effort(35, 60)), 2 * CHUNK]
    lines = [b"needle" + generator.randbytes(length // 2).hex().encode() + b"\n" * 20 for length in lengths]
    Path("long").write_bytes(b"".join(lines).rstrip())
    assert check("-n", "needle", "long", output="found").count(b"\n") == len(lengths)


@pytest.mark.parametrize("output", ["tree/plain", "tree/link", "hard", "missing"])
def test_an_output_that_is_named_as_an_input_is_refused(tree, capfd, output):
    os.link("tree/plain", "hard")
    before = Path("hard").read_bytes()
    assert example.main(["--output", output, "needle", "tree/plain", "./missing"]) == 2
    assert capfd.readouterr() == ("", f"grep: {output}: input file is also the output\n")
    assert Path("hard").read_bytes() == before
    assert not os.path.exists("missing")


def test_an_output_inside_a_searched_folder_is_skipped(capfd):
    Path("plain").write_text("needle\n")
    for _ in ("new", "existing"):
        assert example.main(["--output", "found", "needle", "."]) == 2
        assert capfd.readouterr() == ("", "grep: ./found: input file is also the output\n")
        assert Path("found").read_text() == "./plain:needle\n"


def test_an_output_that_cannot_be_opened(tree, capfd):
    assert example.main(["--output", "missing/found", "needle", "tree/plain"]) == 2
    assert "missing/found" in capfd.readouterr().err


@pytest.mark.parametrize("flag", ["-n", "-l"])
def test_a_failed_write_is_reported(tree, capfd, mount, monkeypatch, flag):
    def full(offset, length):
        raise OSError(errno.ENOSPC, "")

    fs = mount(root="/", store=hooked_store(on_write=full))
    monkeypatch.setattr(gpufs, "mount", lambda *args, **options: fs)
    assert example.main(["--output", "found", flag, "needle", "tree/plain"]) == 2
    (message,) = capfd.readouterr().err.splitlines()
    assert "No space left on device" in message
    assert "found" in message
    assert fs.closed


def test_without_an_output_the_mount_is_read_only(tree, monkeypatch):
    mounts = []
    monkeypatch.setattr(example, "grep", lambda fs, *args: mounts.append(fs))
    example.main(["needle", "tree"])
    assert mounts[0].readonly


def test_statistics_go_to_stderr(tree, capfd):
    assert example.main(["--stats", "-c", "needle", "tree/plain"]) == 0
    out, err = capfd.readouterr()
    assert out == "2\n"
    assert "misses" in err
    assert ("GPU" if ON_GPU else "simulator") in err


def test_a_closed_pipe_ends_it_quietly(tree):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, SCRIPT, "--device", "sim", "needle", "tree/plain"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(SCRIPT.parents[1]), *sys.path])}
    with open(writer, "wb") as pipe:
        result = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, env=environment)
    assert (result.returncode, result.stderr) == (141, b"")


@pytest.mark.long  # Each search compiles it too.
def test_the_kernel_compiles_for_a_gpu(compile_kernel):
    inputs = gpufs.paths(["a"]), *example.pack_patterns([b"needle"]), np.zeros(1, example.SPAN)
    outputs = np.zeros((1, 5), np.int64), np.zeros(1, np.int64), np.zeros(1, example.LINE)
    assert "ld.shared" in compile_kernel(example.search, "fs", *inputs, *outputs)


@pytest.mark.parametrize("flag", ["-n", "-l"])
def test_a_name_is_gnu_greps_in_a_pipe_and_text_at_a_terminal(check, capfdbinary, monkeypatch, flag):
    name = os.fsdecode(b"caf\xc3\xa9\x1b[2J\xff\nforged")
    Path(name).write_bytes(b"needle\n")
    arguments = [flag, "needle", name, f"{name}.gone"]
    check(*arguments)
    for stream in (sys.stdout, sys.stderr):
        monkeypatch.setattr(stream, "isatty", lambda: True)
    assert example.main(arguments) == 2
    out, err = capfdbinary.readouterr()
    shown = r"café\x1b[2J\xff\nforged"
    assert out.decode() == (f"{shown}:1:needle\n" if flag == "-n" else f"{shown}\n")
    assert err.decode() == f"grep: {shown}.gone: No such file or directory\n"
