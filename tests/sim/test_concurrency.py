"""Seeds explore and replay interleavings, waits end, and those that cannot are named."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from numba import cuda
from support import WARP_FS

from gpufs.device.warp.lanes import agree, ballot
from gpufs.device.warp.linkage import device
from gpufs.device.warp.memory import load, load_host, store, store_host
from gpufs.device.warp.primitives import clock_ns, sleep_ns
from gpufs.sim import SimulationError, Simulator, scheduler

ONE = (1, 1, 1)
WARP = (32, 1, 1)


def line_of(kernel, offset):
    return f"test_concurrency.py:{kernel.py_func.__code__.co_firstlineno + offset} "


@cuda.jit
def count_without_atomics(word):
    if cuda.laneid == 0:
        store(word, load(word) + 1)


@cuda.jit
def wait_for_word(word, out):
    while not ballot(WARP_FS, load(word)):
        clock_ns()
        sleep_ns(1000)
    out[cuda.grid(1)] = 1


@device
def warp_call(value):
    return agree(WARP_FS, value, 0, 0, 0)


def race(seed):
    simulator = Simulator(seed, actor=lambda: False)
    word = simulator.allocate(8, 8)
    simulator.launch(count_without_atomics, (2, 1, 1), (64, 1, 1), [word])
    return int(simulator.read(word, 1)[0]), simulator.trace


def test_seeds_find_a_race_and_replay_it():
    runs = [race(seed) for seed in range(20)]
    assert {count == 4 for count, _ in runs} == {True, False}
    assert len({trace for _, trace in runs}) == len(runs)
    assert runs == [race(seed) for seed in range(20)]


def test_lanes_are_not_in_lockstep_between_collectives(run):
    @cuda.jit
    def kernel(out, synchronised):
        shared, lane = cuda.shared.array(32, np.int64), cuda.laneid
        shared[lane] = lane
        if synchronised:
            cuda.syncwarp()
        out[lane] = shared[lane ^ 1]

    out = np.zeros(32, np.int64)
    for synchronised in (True, False):
        run(kernel, out, synchronised)
        assert (out == np.arange(32) ^ 1).all() == synchronised


@pytest.mark.parametrize("sleeps", [False, True])
def test_lanes_of_one_warp_can_contend_for_a_lock(run, sleeps):
    @cuda.jit
    def kernel(lock, count):
        while cuda.atomic.cas(lock, 0, 0, 1):
            if sleeps:
                cuda.nanosleep(100)
        seen = count[0]
        cuda.nanosleep(100)
        count[0] = seen + 1
        cuda.atomic.exch(lock, 0, 0)

    count = np.zeros(1, np.int64)
    run(kernel, np.zeros(1, np.int32), count)
    assert count[0] == 32


def test_waiting_for_a_block_that_is_not_resident_is_a_named_deadlock(run):
    @cuda.jit
    def kernel(arrived):
        cuda.atomic.add(arrived, 0, 1)
        while cuda.atomic.add(arrived, 0, 0) < cuda.gridDim.x:
            cuda.nanosleep(100)

    run(kernel, np.zeros(1, np.int32), blocks=4, threads=1)
    with pytest.raises(SimulationError, match=r"(?s)deadlock.*test_concurrency.py:\d+ in kernel.*Only 4 blocks"):
        run(kernel, np.zeros(1, np.int32), blocks=5, threads=1)


def test_a_long_counted_loop_of_idle_atomics_is_no_deadlock(run):
    @cuda.jit
    def kernel(word):
        for _ in range(3000):
            cuda.atomic.max(word, 0, 1)
            cuda.nanosleep(1)

    word = np.zeros(1, np.int32)
    run(kernel, word, threads=1)
    assert word[0] == 1


def test_lanes_that_skip_a_warp_call_are_named(run):
    @cuda.jit
    def kernel():
        if cuda.laneid < 8:
            warp_call(0)
        cuda.syncthreads()

    with pytest.raises(SimulationError, match="divergent") as caught:
        run(kernel)
    assert caught.match(f"lanes 8-31 wait at syncthreads.*{line_of(kernel, 4)}")
    assert caught.match("Make the condition the same for the whole warp")
    assert caught.match(f"lanes 0-7 wait at a warp call.*{line_of(warp_call, 2)}")


def test_lanes_that_meet_in_different_warp_calls_are_named(run):
    @cuda.jit
    def kernel():
        if cuda.laneid == 3:
            agree(WARP_FS, 0, 0, 0, 0)
        agree(WARP_FS, 0, 0, 0, 0)

    with pytest.raises(SimulationError, match=f"(?s)lanes 0-2,4-31 .*{line_of(kernel, 4)}.*lanes 3 "):
        run(kernel)


@pytest.mark.parametrize(("live", "odd_lane", "agreed"), [(32, -1, 1), (32, 31, 0), (31, -1, 0)])
def test_lanes_agree_only_if_all_are_live_and_alike(run, live, odd_lane, agreed):
    @cuda.jit
    def kernel(out):
        if cuda.laneid < live:
            out[cuda.laneid] = warp_call(cuda.laneid == odd_lane)

    out = np.full(live, -1)
    run(kernel, out)
    assert (out == agreed).all()


def test_the_actor_answers_a_waiting_kernel(simulator, run):
    words = np.zeros(2, np.int64)

    def actor():
        had_work = words[0] != words[1]
        words[1] = words[0]
        return had_work

    @cuda.jit
    def kernel(host):
        for request in range(1, 6):
            store_host(host, request)
            while load_host(host + 8) != request:
                sleep_ns(500)

    simulator.actor = actor
    run(kernel, simulator.share(words.ctypes.data, words.nbytes), threads=1)
    assert words.tolist() == [5, 5]


def test_a_long_virtual_timeout_takes_few_polls(run):
    @cuda.jit
    def kernel(polls):
        deadline_ns = clock_ns() + 30_000_000_000
        while not ballot(WARP_FS, clock_ns() > deadline_ns):
            polls[cuda.laneid] += 1
            sleep_ns(1_000_000)

    polls = np.zeros(32, np.int64)
    run(kernel, polls)
    assert 100 < polls[0] < 1000


def test_sleepers_do_not_starve_a_warp_that_has_work(simulator, run):
    @cuda.jit
    def kernel(done, polls):
        if cuda.grid(1) == 0:
            for _ in range(20_000):
                load(done)
            store(done, 1)
        elif cuda.laneid == 0:
            while not load(done):
                polls[0] += 1
                sleep_ns(1)

    polls = np.zeros(1, np.int64)
    run(kernel, simulator.allocate(8, 8), polls, threads=1024)
    assert polls[0] < 5000


def test_in_real_time_a_waiting_kernel_leaves_the_core_idle_until_a_host_write(monkeypatch):
    simulator, out = Simulator(), np.zeros(32)
    word = simulator.allocate(8, 8)
    naps, has_napped, sleep = [], threading.Event(), time.sleep

    def nap(seconds):
        naps.append(seconds)
        if sum(naps) > 0.02:
            has_napped.set()
        sleep(seconds)

    monkeypatch.setattr(scheduler, "time", SimpleNamespace(**vars(time) | {"sleep": nap}))
    threading.Thread(target=lambda: (has_napped.wait(20), simulator.write(word, np.array([1])))).start()
    simulator.launch(wait_for_word, ONE, WARP, [word, out])
    assert out.all()
    assert has_napped.is_set()


def test_an_interrupted_kernel_is_resumed_by_synchronize():
    simulator, out = Simulator(), np.zeros(64)
    word, handler = simulator.allocate(8, 8), signal.getsignal(signal.SIGINT)
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        simulator.launch(wait_for_word, (2, 1, 1), WARP, [word, out])
    assert not out.any()
    with ThreadPoolExecutor() as pool:
        other_thread = pool.submit(simulator.synchronize)
        simulator.write(word, np.array([1]))
        simulator.synchronize()
        other_thread.result()
    assert out.all()
    assert signal.getsignal(signal.SIGINT) is handler


def test_launches_from_several_threads_take_turns(simulator):
    @cuda.jit
    def kernel(count):
        seen = count[0]
        cuda.nanosleep(100_000)
        count[0] = seen + 1

    simulator.actor = None  # Real sleeps let the other threads in.
    count = np.zeros(1, np.int64)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: simulator.launch(kernel, ONE, ONE, [count]), range(40)))
    assert count[0] == 40
