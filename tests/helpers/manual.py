"""Reading the manual's pages."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

ROOT = Path(__file__).parents[2]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```\n", re.MULTILINE | re.DOTALL)
_JITTED = re.compile(r"^ *@([\w.]*jit)\b(?!\([^)]*device=True)(?s:.*?)\bdef (\w+)", re.MULTILINE)
_WRAPPED = re.compile(r"^ *(\w+) = ([\w.]*jit)\((?!.*device=True)", re.MULTILINE)
_CPP_KERNEL = re.compile(r"__global__\s+void\s+(?:__launch_bounds__\(.*?\)\s*)?(\w+)")


class Example(NamedTuple):
    line: int
    code: str
    output: str  # The `text` block that follows with no prose between. Without one, the code must print nothing.


def examples(page):
    """Yield each Python block of a page, with the output that the page shows for it."""
    text = page.read_text("utf-8")
    for block in FENCE.finditer(text):
        if block[1] == "python":
            after = FENCE.match(text, block.end() + 1)
            output = after[2] if after and after[1] == "text" else ""
            yield Example(text.count("\n", 0, block.start(2)) + 1, block[2], output)


def kernels_in(code):
    """Return each kernel that some code defines, as its decorator, or "C++", and its name."""
    wrapped = [(decorator, name) for name, decorator in _WRAPPED.findall(code)]
    return [*_JITTED.findall(code), *wrapped, *(("C++", name) for name in _CPP_KERNEL.findall(code))]


def make_first_programs_file(folder):
    """Write the file that the README's first program reads, and return what the program should leave in `out`."""
    data = np.random.default_rng(0).integers(0, 256, (8, 4096), np.uint8)
    (folder / "some/folder").mkdir(parents=True)
    data.tofile(folder / "some/folder/data.bin")
    return data
