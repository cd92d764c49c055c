"""What the simulator cannot show: that the optimiser kept each poll in its loop, and each access's order and scope."""

import re

import numpy as np
import pytest
from common_kernels import read_ranges
from numba import cuda

from gpufs import O_RDONLY, gopen
from gpufs.cuda import compiler, library
from gpufs.device.warp.lanes import shuffle


def instructions(ptx):
    lines = (line.strip() for line in ptx.splitlines())
    return [line for line in lines if line and not line.startswith("//")]


@pytest.fixture
def functions(sm_90):
    """The instructions of each function of the precompiled runtime."""
    ptx = library.file(compiler.RUNTIME_PTX).read_text()
    found = re.findall(r"^\.visible \.func[^\n]*gpufs_(\w+)\([^;{]*\{(.*?)^}", ptx, re.MULTILINE | re.DOTALL)
    return {name: instructions(body) for name, body in found}


@pytest.fixture
def hit_path(compile_kernel):
    words = np.zeros(1, np.int64)
    return instructions(compile_kernel(read_ranges, "fs", 1, words[None], words.view(np.uint8), words))


def where(code, instruction):
    return [index for index, line in enumerate(code) if line.startswith(instruction)]


def reachable(code, start, barrier=None):
    """The instructions that can run after `start` without passing one that begins with `barrier`."""
    labels = {line[:-1]: index for index, line in enumerate(code) if line.endswith(":")}
    seen, stack = set(), [start]
    while stack:
        index = stack.pop()
        line = code[index]
        following = [] if line.startswith(("bra", "ret")) or index + 1 == len(code) else [index + 1]
        if branch := re.search(r"\bbra(?:\.uni)?\s+(\S+);", line):
            following.append(labels[branch[1]])
        for after in set(following) - seen:
            if not (barrier and code[after].startswith(barrier)):
                seen.add(after)
                stack.append(after)
    return seen


def test_every_request_is_released_to_the_system_and_its_reply_polled_in_a_loop(functions):
    senders = {name for name, code in functions.items() if where(code, "st.relaxed.sys.global.v2")} - {"gprefetch"}
    assert len(senders) >= 3
    for name in senders:
        code, waiter = functions[name], functions[name.replace("start_", "finish_")]
        polls = where(waiter, "ld.acquire.sys")
        assert polls
        for poll in polls:
            assert poll in reachable(waiter, poll, barrier="st.release.sys")
        for request in where(code, "st.relaxed.sys.global.v2"):
            assert reachable(code, request) & set(where(code, "st.release.sys"))


def test_every_sleep_is_in_a_loop_that_loads_again_and_watches_the_clock(functions):
    """A metadata request waits for a turn, a slot and a reply; and a close for a lock."""
    for code in (functions["ask"], functions["retire"]):
        assert where(code, "nanosleep")
        for sleep in where(code, "nanosleep"):
            assert sleep in reachable(code, sleep)
            assert sleep not in reachable(code, sleep, barrier=("ld.relaxed.", "ld.acquire."))
            assert sleep not in reachable(code, sleep, barrier=tuple(line for line in code if "%globaltimer" in line))


def test_no_copy_can_reach_a_release_or_a_publish_without_a_warp_sync_and_a_fence(functions, hit_path):
    for code in (hit_path, functions["fetch"]):
        loads = where(code, "ld.volatile.v2")
        assert loads
        fences = set(where(code, "fence.acq_rel.gpu"))
        assert fences & reachable(code, loads[-1])
        for load in loads:
            assert not fences & reachable(code, load, barrier="bar.warp.sync")
    assert where(hit_path, "atom.acquire.gpu.global.add")


def test_nothing_reads_through_the_stale_cache_computes_in_floats_or_sends_an_atomic_to_the_host(functions, hit_path):
    for name, code in {"the hit path": hit_path, **functions}.items():
        assert not [line for line in code if re.search(r"\.nc\b|^(atom|red)\S*\.sys", line)]
        assert name.endswith(("add_to_winners", "add_winners")) or not [
            line for line in code if ".f64" in line or ".f32" in line
        ]


@cuda.jit
def shuffle_between_two_branches(fs, out):
    first = cuda.laneid == 0
    value = shuffle(fs, cuda.atomic.add(out, 0, 1) if first else 0, 0)
    if first:
        out[1] = value


def test_a_shuffle_is_not_copied_into_the_arms_of_a_branch(compile_kernel):
    ptx = compile_kernel(shuffle_between_two_branches, "fs", np.zeros(2, np.int64))
    assert len(where(instructions(ptx), "shfl.sync")) == 2  # One for each half of the word.


@cuda.jit
def call_between_two_branches(fs, out):
    first = cuda.laneid == 0
    if first:
        out[0] = 1
    fd = gopen(fs, "f", O_RDONLY)
    if first:
        out[1] = fd


def test_a_call_is_not_copied_into_the_arms_of_a_users_branch(compile_kernel):
    ptx = compile_kernel(call_between_two_branches, "fs", np.zeros(2, np.int64))
    assert len(where(instructions(ptx), "call")) == 1
