"""Search files and folders for fixed strings on a GPU, and print what `LC_ALL=C grep -rF` prints.

The search itself is in `grep_kernels.py`, whose kernel opens the files and locates the matching lines.
The host prints those lines, or with --output another kernel appends them to a file, each whole but in any order.

A file is searched up to the size that it had when it was listed. A kernel reads at offsets, so the host first copies
what has no true size, such as a pipe or a file of /proc. At a terminal, control characters in names are escaped.
"""

import argparse
import contextlib
import errno
import itertools
import os
import signal
import stat
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO, TextIO

import common
import numpy as np
from grep_kernels import (
    CHUNK_BYTES,
    JOB,
    LINE,
    NEVER,
    NOTHING,
    NUMBER_BYTES,
    PATTERN,
    SPAN,
    Summary,
    append_lines,
    append_text,
    join,
    search,
)
from numpy.typing import NDArray

import gpufs

MIN_SPAN_CHUNKS = 8
SPANS_WANTED = 8192  # Enough to fill a large GPU, yet few enough that opening files costs little.
MAX_PATTERN_BYTES = 32 * 1024  # A chunk and the longest pattern must fit in shared memory together.
BATCH_LINES = 1 << 22  # A launch takes no more spans once it may locate this many lines.
MAX_COPY_BYTES = 1 << 30  # Of what may never end, such as /dev/zero. A pipe has no limit.
SHOWN_BYTES = 64 * 1024  # The most that /sys gives as the size of a file of text, whatever it holds.
STDIN = b"/dev/stdin"
GREP_BUFFER_BYTES = 96 * 1024  # GNU grep prints lines until it reads a buffer that holds a NUL.


@dataclass
class Target:
    """A file to search, and what is known of it so far."""

    name: bytes  # As it is printed.
    path: bytes  # Absolute, with no "..".
    size: int = 0
    error: int = 0
    total: Summary = NOTHING
    matches: int = 0
    printed: int = 0
    prefix: bytes = b""


Batch = list[tuple[Target, NDArray[Any]]]  # Lines to print, a span's in each item.
Opener = Callable[[Target], BinaryIO]  # How the host reads a file that a kernel has searched.


def open_path(target: Target) -> BinaryIO:
    return open(target.path, "rb")


def walk(name: bytes, path: bytes | None = None) -> Iterator[Target]:
    """The files at or under a name. Inside a folder, where `path` is given, links and special files are skipped."""
    try:
        status = os.lstat(path) if path else os.stat(name)
        real = path or os.path.realpath(name)
        if stat.S_ISDIR(status.st_mode):
            for child in sorted(os.listdir(real)):
                yield from walk(name.rstrip(b"/") + b"/" + child, os.path.join(real, child))
        elif stat.S_ISREG(status.st_mode) or not path:
            yield Target(name, real, status.st_size)
    except OSError as error:
        yield Target(name, b"", error=error.errno or errno.EIO)


def has_true_size(name: bytes) -> bool:
    """Whether a kernel can open this file, and will find as many bytes in it as its size says."""
    status = os.stat(name)
    if not (stat.S_ISREG(status.st_mode) and status.st_nlink):
        return False
    if status.st_blocks or status.st_size > SHOWN_BYTES:
        return True
    return status.st_size > 0 and os.statvfs(name).f_blocks > 0


def copy_if_needed(target: Target, folder: str) -> None:
    """Point a target that has no true size at a copy in the folder, or note why it cannot be read."""
    is_stdin = target.path == STDIN
    try:
        if target.error or (not is_stdin and has_true_size(target.name)):
            return
        with open(os.dup(0) if is_stdin else target.name, "rb", 0) as source:
            mode = os.fstat(source.fileno()).st_mode
            if stat.S_ISREG(mode) and not is_stdin:
                os.set_blocking(source.fileno(), False)  # Or /proc/kmsg would wait for ever.
            target.path, target.size = os.fsencode(os.devnull), 0
            if not (data := os.read(source.fileno(), 1 << 20)):
                return
            with tempfile.NamedTemporaryFile(dir=folder, delete=False) as copy:
                while data:
                    target.size += copy.write(data)
                    if target.size > MAX_COPY_BYTES and not stat.S_ISFIFO(mode):
                        raise OSError(errno.EFBIG, "")
                    data = os.read(source.fileno(), 1 << 20)
            target.path = os.fsencode(os.path.realpath(copy.name))
    except OSError as error:
        target.error = error.errno or errno.EIO


def pack_patterns(strings: list[bytes]) -> tuple[NDArray[Any], NDArray[np.uint8]]:
    """Each pattern's first two letters, repeated across a word, and a matrix of all its letters."""
    patterns = np.zeros(len(strings), PATTERN)
    letters = np.zeros((len(strings), max(2, *map(len, strings))), np.uint8)
    for row, string in enumerate(strings):
        letters[row, : len(string)] = list(string)
        first, second = letters[row, :2].repeat(8).view(np.int64)
        # What follows a word's last byte is in the next word, so the second mask leaves that byte out.
        patterns[row] = len(string), first, -1 if string else 0, second, (1 << 56) - 1 if len(string) > 1 else 0
    return patterns, letters


def cut_spans(targets: list[Target]) -> NDArray[Any]:
    """Spans that cover each file and one byte more, where a last line without a newline ends."""
    step = CHUNK_BYTES * max(MIN_SPAN_CHUNKS, sum(target.size for target in targets) // (SPANS_WANTED * CHUNK_BYTES))
    spans = [
        (file, target.size, start, min(start + step, target.size + 1), 0, 0, 0)
        for file, target in enumerate(targets)
        if not target.error and target.path != os.fsencode(os.devnull)
        for start in range(0, target.size + 1, step)
    ]
    return np.array(spans, SPAN)


def printable(target: Target, lines: NDArray[Any], opener: Opener = open_path) -> NDArray[Any]:
    """Those of the lines that come before GNU grep would notice that the file is binary, in order."""
    if target.total.first_nul < NEVER:
        with opener(target) as file:
            has_hole = file.seek(0, os.SEEK_HOLE) < target.size  # It notices a hole at once.
        text_bytes = 0 if has_hole else target.total.first_nul // GREP_BUFFER_BYTES * GREP_BUFFER_BYTES
        lines = lines[lines["end"] < text_bytes]
    return lines[lines["number"].argsort()]


def find_lines(
    fs: gpufs.Mount, strings: list[bytes], targets: list[Target], mode: str, opener: Opener = open_path
) -> Iterator[Batch]:
    """Fill in the targets. If `mode` is "lines", also yield the lines to print in order, a launch's at a time."""
    paths = gpufs.paths([target.path.lstrip(b"/") for target in targets])
    patterns, letters = pack_patterns(strings)

    def launch(spans: NDArray[Any], sums: NDArray[np.int64], lines: NDArray[Any]) -> NDArray[np.int64]:
        found = np.zeros(len(spans), np.int64)
        arguments = fs, paths, patterns, letters, spans, sums, found, lines
        fs.launch(search, len(spans), 32, *arguments, shared_mem=CHUNK_BYTES + letters.shape[1] // 8 * 8 + 16)
        for file, error in spans[["file", "error"]][spans["error"] != 0].tolist():
            targets[file].error = error
        return found

    spans = cut_spans(targets)
    sums = np.full((len(spans), len(NOTHING)), NOTHING, np.int64)
    launch(spans, sums, np.empty(1, LINE))
    for span, row in zip(spans, sums, strict=True):
        target, summary = targets[span["file"]], Summary(*row.tolist())
        span["room"] = min(summary.ends, summary.hits + (target.total.last_hit > target.total.last_end))
        row[:] = target.total
        target.total = join.py_func(target.total, summary)
    if mode == "names":
        return

    spans, sums = spans[spans["room"] > 0], sums[spans["room"] > 0]
    batch_lines = BATCH_LINES if mode == "lines" else NEVER
    cuts = np.flatnonzero(np.diff(spans["room"].cumsum() // batch_lines)) + 1
    for batch, before in zip(np.split(spans, cuts), np.split(sums, cuts), strict=True):
        batch["slot"] = batch["room"].cumsum() - batch["room"]
        lines = np.empty(batch["room"].sum() if mode == "lines" else 1, LINE)
        located = []
        for span, count in zip(batch, launch(batch, before, lines).tolist(), strict=True):
            target = targets[span["file"]]
            target.matches += count
            if count > span["room"]:  # The file changed between the two launches.
                target.error = errno.ESTALE
            elif mode == "lines" and len(shown := printable(target, lines[span["slot"] :][:count], opener)):
                target.printed += len(shown)
                located.append((target, shown))
        if located:
            yield located


def format_lines(batch: Batch, numbered: bool, opener: Opener = open_path) -> Iterator[bytes]:
    for target, lines in batch:
        with opener(target) as file:
            for number, start, end in lines.tolist():
                file.seek(start)
                label = b"%d:" % number if numbered else b""
                yield from (target.prefix, label, file.read(end - start), b"\n")


def print_lines(batch: Batch, numbered: bool) -> None:
    sys.stdout.buffer.writelines(format_lines(batch, numbered))


def write_lines(fs: gpufs.Mount, out: gpufs.File, batch: Batch, numbered: bool) -> None:
    """Have a kernel append the lines. Each warp gets scratch space for its prefix and its longest line."""
    jobs, scratch, slot = np.zeros(len(batch), JOB), bytearray(), 0
    for index, (target, lines) in enumerate(batch):
        jobs[index] = slot, len(lines), len(scratch), len(scratch) + len(target.prefix), 0
        scratch += target.prefix + bytes(NUMBER_BYTES + int((lines["end"] - lines["start"]).max()) + 1)
        slot += len(lines)
    paths = gpufs.paths([target.path.lstrip(b"/") for target, _ in batch])
    lines = np.concatenate([lines for _, lines in batch], dtype=LINE)
    fs.launch(append_lines, len(jobs), 32, fs, out.fd, paths, jobs, lines, numbered, np.frombuffer(scratch, np.uint8))
    for (target, _), error in zip(batch, jobs["error"].tolist(), strict=True):
        target.error = target.error or error


def same_file(a: bytes, b: bytes) -> bool:
    """Whether two names lead to one file, or will once it exists."""
    try:
        return os.path.samefile(a, b)
    except OSError:
        return os.path.realpath(a) == os.path.realpath(b)


def name_for(stream: TextIO | None, name: bytes) -> bytes:
    """A file's name as text for a terminal. A pipe or a file, and --output's None, get its bytes, as from GNU grep."""
    return common.as_text(name).encode() if stream and stream.isatty() else name


def warn(name: bytes, message: str) -> None:
    sys.stdout.flush()
    sys.stderr.buffer.write(b"grep: %s: %s\n" % (name_for(sys.stderr, name), message.encode()))
    sys.stderr.flush()


def sum_up(targets: list[Target], mode: str, write: Callable[[bytes], object], stream: TextIO | None) -> None:
    """Write what is said of each file as a whole, or warn of it."""
    for target in targets:
        if target.error:
            warn(target.name, os.strerror(target.error))
        elif mode == "counts":
            write(b"%s%d\n" % (target.prefix, target.matches))
        elif mode == "names" and target.total.hits:
            write(name_for(stream, target.name) + b"\n")
        elif target.printed < target.matches:
            warn(target.name, "binary file matches")


def exit_status(targets: list[Target]) -> int:
    if any(target.error for target in targets):
        return 2
    return 0 if any(target.total.hits for target in targets) else 1


def grep(
    fs: gpufs.Mount, strings: list[bytes], names: list[bytes], mode: str, numbered: bool, out: gpufs.File | None
) -> int:
    """Search, and print or write to `out`. Returns the exit status."""
    show_names = len(names) > 1 or os.path.isdir(names[0])
    stream = None if out else sys.stdout
    targets, skipped = [], False
    walks = ([Target(b"(standard input)", STDIN)] if name == b"-" else walk(name) for name in names)
    for target in itertools.chain.from_iterable(walks):
        if out and same_file(target.path, b"/" + os.fsencode(out.name)):
            warn(target.name, "input file is also the output")
            skipped = True
        else:
            target.prefix = name_for(stream, target.name) + b":" if show_names else b""
            targets.append(target)
    with tempfile.TemporaryDirectory() as copies:
        for target in targets:
            copy_if_needed(target, copies)
        for batch in find_lines(fs, strings, targets, mode):
            if out:
                write_lines(fs, out, batch, numbered)
            else:
                print_lines(batch, numbered)

    report = bytearray()
    sum_up(targets, mode, report.extend if out else sys.stdout.buffer.write, stream)
    if out and report:
        fs.launch(append_text, 1, 32, fs, out.fd, np.frombuffer(report, np.uint8))
    sys.stdout.flush()
    return 2 if skipped else exit_status(targets)


def split_patterns(text: str) -> list[bytes]:
    strings = os.fsencode(text).split(b"\n")
    if max(map(len, strings)) > MAX_PATTERN_BYTES:
        raise argparse.ArgumentTypeError(f"a pattern may have at most {MAX_PATTERN_BYTES} bytes")
    return strings


def make_parser(description: str) -> argparse.ArgumentParser:
    """Make a parser of the arguments that are GNU grep's."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("strings", metavar="PATTERN", type=split_patterns, help="a string, or several, one a line")
    parser.add_argument("-c", "--count", action="store_true", help="print how many lines match in each file")
    parser.add_argument("-l", "--files-with-matches", action="store_true", help="print the names of matching files")
    parser.add_argument("-n", "--line-number", action="store_true", help="print each line's number")
    return parser


def mode_of(options: argparse.Namespace) -> str:
    return "names" if options.files_with_matches else "counts" if options.count else "lines"


def end_after_broken_pipe() -> int:
    """Silence the output, and return the status of a program that SIGPIPE has ended."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it exits.
    return 128 + signal.SIGPIPE


def main(argv: list[str] | None = None) -> int:
    parser = make_parser("Search files and folders for fixed strings on a GPU, like grep -rF.")
    parser.add_argument("names", metavar="PATH", type=os.fsencode, nargs="+", help="a file, a folder, or - for stdin")
    parser.add_argument("--output", metavar="FILE", type=os.fsencode, help="replace FILE with the lines, in any order")
    parser.add_argument("--stats", action="store_true", help="end with the cache's statistics, on stderr")
    common.add_device_flag(parser)
    options = parser.parse_args(argv)
    output = options.output
    if output is not None and any(same_file(STDIN if name == b"-" else name, output) for name in options.names):
        warn(output, "input file is also the output")
        return 2

    try:
        with contextlib.ExitStack() as stack:
            # Paths in kernels are relative to the mount and may not leave it, so mount everything.
            fs = gpufs.mount("/", readonly=output is None, page_size="16KiB", device=options.device)
            stack.callback(fs.close, discard=True)  # Closing `out` reports a failed write; do not keep retrying it.
            out = None if output is None else stack.enter_context(fs.open(os.path.realpath(output)[1:], "w"))
            began = time.perf_counter()
            status = grep(fs, options.strings, options.names, mode_of(options), options.line_number, out)
            if options.stats:
                seconds, stats = time.perf_counter() - began, fs.stats()
                where = "the simulator" if fs.device == "sim" else f"GPU {fs.device}, compiling included"
                print(
                    f"{seconds:.2f} s on {where}: {stats.opens:,} opens, {stats.bytes_fetched:,} bytes fetched\n"
                    f"cache: {stats.hits:,} hits, {stats.misses:,} misses, {stats.evictions:,} evictions",
                    file=sys.stderr,
                )
            return status
    except BrokenPipeError:
        return end_after_broken_pipe()
    except (OSError, ValueError) as error:
        common.complain(f"grep: {error}")
        return 2


if __name__ == "__main__":
    sys.exit(main())
