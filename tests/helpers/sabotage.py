"""Ways to break a server's threads. Servers import this, so it loads no CUDA."""

import os
import threading

from rpc_server.control import channel
from rpc_server.control.namespace import Namespace
from rpc_server.data import job_threads, pacing, workers

# What each thread calls.
WORK_OF = {
    "worker": (workers, "serve"),
    "waker": (pacing, "run_waker"),
    "metadata": (pacing, "take_when_ready"),
    "metadata pool": (Namespace, "sync"),
    "job": (job_threads, "serve"),
    "control": (channel, "_answer"),
}


def failing(function, should_fail, error):
    def call(*arguments, **options):
        if should_fail(*arguments):
            raise error
        return function(*arguments, **options)

    return call


def with_dying_thread(role, flag, base):
    """As a store of `servers`: while the file `flag` exists, a thread with this role dies as it begins its work."""
    owner, name = WORK_OF[role]
    os.environ["GPUFS_IO_URING"] = "0"
    setattr(owner, name, failing(getattr(owner, name), lambda *_: flag.exists(), SystemExit("no\nluck")))
    return base


def with_no_thread(name, flag, base):
    """As a store of `servers`: while the file `flag` exists, no thread starts whose name begins so."""

    def is_refused(thread):
        return thread.name.startswith(name) and flag.exists()

    threading.Thread.start = failing(threading.Thread.start, is_refused, RuntimeError("can't start new thread"))
    return base


def with_thread_of_its_own(base):
    """A store whose `mkdir` has a thread die that the server knows nothing of."""

    class Store(base):
        def mkdir(self, path):
            threading.Thread(target=divmod, args=(1, 0), name="loop").start()

    return Store
