"""Running the doctor's checks in a child process, which is replaced when a check kills it or passes its deadline.

A broken driver can crash its caller, and only a kill ends a wait inside it or on a dead file system. So this process
never calls CUDA, and never waits on the folder without a deadline.
"""

import contextlib
import os
import secrets
import shutil
import signal
import subprocess
import sys
import threading
import traceback
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from gpufs.cli.checks import Check, Machine, Result, Status, Unmet, describe
from rpc_server.wire.client import child_environment

_COMMAND = (sys.executable, "-P", "-c", "from gpufs.cli.checkup import serve; serve()")
_EXIT_S = 10
_STDERR = 2


def attempt(check: Check, machine: Machine) -> Result:
    """In this process. Whatever the check raises is its failure."""
    try:
        return Result(Status.OK, check.run(machine))
    except Unmet as unmet:
        return unmet.result
    except Exception as error:
        traceback.print_exc()
        return Result(Status.FAILED, describe(error), check.fix)


def serve() -> None:
    """The child. Its standard input is the connection, and it ends when the parent hangs up."""
    with contextlib.suppress(EOFError, ConnectionError), Connection(os.dup(0)) as parent:
        while True:
            check, machine = parent.recv()
            parent.send((attempt(check, machine), machine))


class _Child:
    def __init__(self) -> None:
        self.connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                _COMMAND,
                stdin=theirs.fileno(),
                stdout=_STDERR,  # Whatever a library prints must stay out of the JSON.
                env=child_environment(),
                start_new_session=True,  # Ctrl-C is for the parent, which ends the child.
            )

    def end(self, patience_s: float) -> int | None:
        """Let it exit, or else kill it. Returns its status, or None if even a kill leaves it stuck."""
        self.connection.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._process.wait(patience_s)
        self._process.kill()  # Its server ends when it hangs up.
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._process.wait(_EXIT_S)
        return None


class Checkup:
    """One run of checks. `machine` carries what each has found to the next, whichever process runs it."""

    def __init__(self, folder: Path, device: int | str | None) -> None:
        self.machine = Machine(folder.absolute() / f"gpufs-doctor-{secrets.token_hex(8)}", device)
        self._child: _Child | None = None

    def run(self, check: Check, timeout_s: float) -> Result:
        try:
            self._child = self._child or _Child()
        except OSError as error:
            fix = "Free some memory, or raise `ulimit -u` and `ulimit -n`. A mount starts a process too."
            return Result(Status.FAILED, f"cannot start a process for this check ({error})", fix)
        try:
            self._child.connection.send((check, self.machine))
            if self._child.connection.poll(timeout_s):
                result, self.machine = self._child.connection.recv()
                return result
        except (EOFError, ConnectionError):
            return Result(Status.FAILED, f"the check's process ended with {_cause(self._end(_EXIT_S))}", check.fix)
        except KeyboardInterrupt:
            self._end(0)
            raise
        self._end(0)
        fix = f"If this machine is only slow, raise --timeout. {check.fix}"
        return Result(Status.FAILED, f"no answer in {timeout_s:g} s", fix)

    def close(self) -> None:
        self._end(_EXIT_S)
        remover = threading.Thread(target=shutil.rmtree, args=(self.machine.scratch, True), daemon=True)
        remover.start()
        remover.join(_EXIT_S)

    def _end(self, patience_s: float) -> int | None:
        child, self._child = self._child, None
        return child.end(patience_s) if child else None


def _cause(status: int | None) -> str:
    if status is not None and status < 0:
        return f"signal {-status} ({signal.strsignal(-status)})"
    return f"status {status}"
