"""Threads, closes, recoveries and signals, in any order, against a plain model of the files.

The model gives each byte the values that it may have: one after a write that returned, and the old or the new after a
write that a handler or Ctrl-C cut short. A write that was refused as too late changes nothing.
"""

import contextlib
import errno
import functools
import itertools
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.errors import Flaky
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test
from signals import Raised, Step, raise_error
from support import assert_at_rest, effort, scaled, to_numpy

from gpufs.api.closing import Lifetime

NAMES = "a", "b"
THREADS = 3
PLACES = [place * 1500 for place in range(2 * THREADS)]  # A thread has two. Some share a page.
SIZE = PLACES[-1] + 1

names = st.sampled_from(NAMES)
calls = st.tuples(st.sampled_from(["scatter", "scatter", "write", "pwrite", "gather", "read"]), names, st.booleans())
events = st.sampled_from(["close the mount", "close the files", "flush", "recover", "raise", "ctrl-c"])


class Files(RuleBasedStateMachine):
    def __init__(self, mount, folder):
        super().__init__()
        self.mount, self.folder, self.values = mount, folder, itertools.cycle(range(1, 256))
        self.model = {(name, place): {0} for name in NAMES for place in PLACES}
        self.fs, self.open, self.may_cancel = None, {}, False
        for name in NAMES:
            (folder / name).write_bytes(bytes(SIZE))

    @initialize(has_process=st.booleans())
    def start(self, has_process):
        self.has_process = has_process
        self.reopen()

    def reopen(self):
        if self.fs is None or self.fs.closed:
            self.fs = self.mount(root=self.folder, process=self.has_process, cache_bytes=1 << 18, max_open=64, slots=8)
        for name in NAMES:
            if name not in self.open or any(each.closed for each in self.open[name]):
                self.open[name] = self.fs.array(name, mode="r+", dtype=np.uint8), self.fs.open(name, "r+")

    def call(self, thread, kind, name, is_second):
        """Make one call on a byte of this thread's own, and hold its outcome against the model."""
        (array, file), place, value = self.open[name], PLACES[thread + THREADS * is_second], next(self.values)
        allowed, byte = self.model[name, place], np.array([value], np.uint8)
        is_write, before = kind in ("scatter", "write", "pwrite"), allowed.copy()
        allowed |= {value} if is_write else set()
        try:
            match kind:
                case "scatter":
                    array[[place]] = byte
                case "write":
                    assert file.write(byte, place) == 1
                case "pwrite":
                    assert file.pwrite(byte, place).result() == 1
                case "gather":
                    byte = to_numpy(array[[place]])
                case "read":
                    assert file.read(byte, place) == 1
        except ValueError as error:
            assert "is closed" in str(error)
            allowed &= before
        except OSError as error:
            assert self.may_cancel and error.errno == errno.ECANCELED
        else:
            assert byte[0] in allowed
            if is_write and len(before) == 1:  # An abandoned write may yet land after this one.
                allowed &= {value}

    def happen(self, event, name):
        match event:
            case "close the mount":
                self.fs.close()
                self.assert_on_disk(NAMES)
            case "close the files":
                for each in self.open[name]:
                    each.close()
                self.assert_on_disk([name])
            case "flush" | "recover":
                with contextlib.suppress(ValueError, RuntimeError):  # Closed; or a handler that interrupts a launch.
                    getattr(self.fs, event)()
            case "raise":
                raise_error()
            case "ctrl-c":
                signal.default_int_handler(signal.SIGINT, None)

    def assert_on_disk(self, names):
        for name in names:
            before = {place: self.model[name, place].copy() for place in PLACES}  # Other threads may be writing.
            data = (self.folder / name).read_bytes()
            wrong = [place for place in PLACES if data[place] not in before[place] | self.model[name, place]]
            assert not wrong, "an acknowledged write is not in the file"

    def settle(self):
        """With no call under way, make each byte's value the only one that it may have."""
        self.may_cancel = False
        self.reopen()
        with contextlib.suppress(OSError):  # The error of a future that was cancelled before its caller asked.
            self.fs.synchronize()
        for (name, place), allowed in self.model.items():
            if len(allowed) > 1:
                value = int(self.open[name][0][place])
                assert value in allowed
                allowed &= {value}

    @rule(call=calls)
    def one_call(self, call):
        self.call(0, *call)

    @rule(
        own=calls,
        others=st.lists(st.lists(calls, min_size=1, max_size=3), max_size=THREADS - 1),
        event=events,
        name=names,
        step=st.integers(0, 150),
        in_handler=st.booleans(),
    )
    def race(self, own, others, event, name, step, in_handler):
        """While other threads call, have something happen: between two calls, or in a handler during one."""
        happen, self.may_cancel = functools.partial(self.happen, event, name), event == "ctrl-c"
        with ThreadPoolExecutor(THREADS) as pool:
            threads = [
                pool.submit(lambda thread=thread, some=some: [self.call(thread, *call) for call in some])
                for thread, some in enumerate(others, 1)
            ]
            with contextlib.suppress(Raised, KeyboardInterrupt):
                with Step(step if in_handler else -1, happen) as handler:
                    self.call(0, *own)
                if not handler.has_run:
                    happen()
        for thread in threads:
            thread.result()
        self.settle()

    @rule(name=names)
    def drop(self, name):
        del self.open[name]
        self.reopen()

    @rule()
    def lose_the_server(self):
        if self.has_process:
            os.kill(self.fs.server_pid, signal.SIGKILL)
        self.fs.recover()

    def teardown(self):
        if self.fs is not None:
            with self.fs:
                if not self.fs.closed:
                    assert_at_rest(self.fs)
            self.assert_on_disk(NAMES)


def run_machine(mount, tmp_path, examples):
    folders = (tmp_path / str(number) for number in itertools.count())

    def machine():
        (folder := next(folders)).mkdir()
        return Files(mount, folder)

    options = {"derandomize": True, "deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
    # Threads do not repeat their timing, so a failure cannot be shrunk.
    chosen = settings(max_examples=examples, stateful_step_count=10, phases=[Phase.generate], **options)
    run_state_machine_as_test(machine, settings=chosen)


def test_the_files_follow_the_model(mount, tmp_path):
    run_machine(mount, tmp_path, effort(5, scaled(30, 20)))


@pytest.mark.long
def test_that_fails_if_a_handlers_close_writes_nothing_back(mount, tmp_path, monkeypatch):
    monkeypatch.setattr(Lifetime, "_run_late", lambda self, write_back: None)
    check, losses = Files.assert_on_disk, []

    def check_and_note(self, names):
        try:
            check(self, names)
        except AssertionError as error:
            losses.append(error)
            raise

    monkeypatch.setattr(Files, "assert_on_disk", check_and_note)
    with pytest.raises((AssertionError, Flaky)):  # A replay that differs hides the assertion.
        run_machine(mount, tmp_path, 200)
    assert losses
