import contextlib
import ctypes
import os
import threading

import pytest
from by_hand import Client

from rpc_server.data import job_threads, uring


@pytest.fixture
def connect(tmp_path, serve):  # Shared servers are to outlast their clients.
    """A `Client` whose server has started."""
    with contextlib.ExitStack() as stack:

        def make(root=tmp_path, ticket=0, **options):
            client = stack.enter_context(contextlib.closing(Client(root, **options)))
            client.start(ticket)
            return client

        yield make


@pytest.fixture
def with_uring(monkeypatch):
    monkeypatch.delenv("GPUFS_IO_URING", raising=False)
    parameters = ctypes.create_string_buffer(uring._PARAMETERS.size)
    try:
        os.close(uring._call(uring._SETUP, 1, ctypes.addressof(parameters)))
    except OSError:
        pytest.skip("io_uring is forbidden here")


@pytest.fixture(params=["uring_reads", "thread_reads"])
def queued(request, monkeypatch):
    """Each way to run jobs, as the name of its total."""
    if request.param == "uring_reads":
        request.getfixturevalue("with_uring")
    else:
        monkeypatch.setenv("GPUFS_IO_URING", "0")
    return request.param


@pytest.fixture
def jobs_may_run(monkeypatch, connect):
    """In a server of this process, no job runs until this event is set."""
    event, serve = threading.Event(), job_threads.serve
    monkeypatch.setenv("GPUFS_IO_URING", "0")
    monkeypatch.setattr(job_threads, "serve", lambda fd: event.wait() and serve(fd))
    yield event
    event.set()
