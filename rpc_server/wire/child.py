"""A process that compiles for `children.Children`. Its standard input is a socket, which brings functions to call.

It answers each with the bytes that it returns, or with a traceback as text. Meanwhile `sharing` may use the socket.
It is started as a script, so that it is set up before anything of gpufs is imported.
"""

import contextlib
import ctypes
import gc
import os
import pickle
import signal
import sys
import traceback
from multiprocessing.connection import Connection

_PR_SET_PDEATHSIG = 1


def main(parent_pid: int, libraries: list[str]) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent_pid:  # It ended before that call.
        return
    gc.set_threshold(1_000_000)  # Nearly all that Numba makes stays alive, and collections would take a tenth longer.
    sys.modules.setdefault("scipy", None)  # type: ignore[arg-type]  # Numba would import it, and never use it.
    for path in libraries:  # CUDA's bindings take a library that is loaded before any that they would find.
        ctypes.CDLL(path)
    with contextlib.suppress(EOFError, ConnectionError), Connection(0) as parent:
        while True:
            job = parent.recv_bytes()
            try:
                answer = pickle.loads(job)()
            except Exception:
                answer = traceback.format_exc()
            parent.send(answer)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
