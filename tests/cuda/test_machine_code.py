"""What neither the simulator nor the PTX can show: that the assembler kept each wait for a team's other lanes.

A YIELD, as in any loop with a volatile load, lets lanes run on past the point where their branches would meet. After
one, the assembler tests for that with BRA.DIV before it relies on the team. After a call it does not.
"""

import re
import subprocess

import numpy as np
import pytest
from cuda.pathfinder import find_nvidia_binary_utility
from numba import cuda
from support import scaled

from gpufs.cuda import arguments, binding, compiler, library
from gpufs.device.warp import copy
from gpufs.device.warp.lanes import sync
from gpufs.device.warp.linkage import OUTLINED, symbol
from gpufs.device.warp.team import with_team

REJOINS = "BRA.DIV", "BRA.CONV", "WARPSYNC"
LINE = re.compile(r"^(\.L\w+):|\*/ +(@\S+)? *([^\s;]+) *(.*?) ?;", re.MULTILINE)  # A label, or an instruction.


def run_apart(listing):
    """The opcodes of a function that can run after a YIELD, before the lanes rejoin."""
    code, labels = [], {}
    for label, *instruction in LINE.findall(listing):
        if label:
            labels[label] = len(code)
        else:
            code.append(instruction)
    seen, stack = set(), [index for index, (_, opcode, _) in enumerate(code) if opcode == "YIELD"]
    while stack:
        predicate, opcode, operands = code[index := stack.pop()]
        if index in seen or opcode.startswith(REJOINS):
            continue
        seen.add(index)
        if opcode == "BRA":
            stack.append(labels[re.search(r"\.L\w+", operands)[0]])
        if predicate or not (opcode.startswith(("RET", "EXIT")) or (opcode == "BRA" and operands.startswith("`"))):
            stack.append(index + 1)
    return {code[index][1].partition(".")[0] for index in seen}


def test_lanes_that_make_a_call_together_return_together(sm_90):
    disassembler = find_nvidia_binary_utility("nvdisasm") or pytest.skip("needs nvdisasm")
    command = disassembler, "--print-code", "--no-dataflow", library.file(compiler.RUNTIME)
    _, *pieces = re.split(r"^\.text\.(\w+):$", subprocess.check_output(command, text=True), flags=re.MULTILINE)
    listings = dict(zip(pieces[::2], pieces[1::2], strict=True))
    apart = {name: run_apart(listings[name]) for name in map(symbol, OUTLINED)}
    assert {"LD", "ST"} <= apart["gpufs_copy_out_apart"]  # Or the listing has not been understood.
    assert [name for name, opcodes in apart.items() if opcodes & {"RET", "SHFL"}] == []


copy_out_apart = binding.linked(copy.copy_out_apart)


@cuda.jit
def copy_and_look(fs, teams, rows, copies, seen):
    thread = cuda.grid(1)
    source, target = arguments.source(rows[thread])[0], arguments.destination(copies[thread])[0]
    team = with_team(fs, teams[cuda.laneid])
    sync(team)
    copy_out_apart(team, target, source, rows.shape[1])
    sync(team)
    seen[thread] = copies[thread, 0]


def test_a_lane_with_no_share_of_its_rows_copy_waits_for_those_that_have(fs):
    """A team's first lanes copy its last row last. A cached row is confirmed just where this kernel looks."""
    threads, teams = scaled(32, 32 << 10), np.array([0xFF] * 8 + [0xFFFFFF00] * 24)
    rows, seen = np.ones((threads, 112), np.uint8), np.zeros(threads, np.uint8)
    fs.launch(copy_and_look, threads // 32, 32, fs, teams, rows, np.zeros_like(rows), seen)
    assert seen.all()
