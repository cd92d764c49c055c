"""Compiling the workers before they serve: in several processes where the CPUs allow, and through the compile cache."""

import contextlib
import functools
from typing import Any

from rpc_server.data import (
    deferred,
    dispatcher,
    handles,
    held_writes,
    hints,
    job_threads,
    pacing,
    replies,
    rings,
    shards,
    workers,
    write_log,
    writes,
)
from rpc_server.data.mapped import reads as mapped_reads
from rpc_server.data.mapped import sigbus
from rpc_server.data.mapped import writes as mapped_writes
from rpc_server.wire import caches, inner_code, native
from rpc_server.wire.children import Children, Job, count_children
from rpc_server.wire.linux import check_machine
from rpc_server.wire.native import compile_now, is_compiled, seldom_collecting, turn_to_compile

_SERVE = workers.serve
_CALLED_FROM_PYTHON = (
    *(rings.take, pacing.take_when_ready, pacing.run_waker, replies.reply_to_metadata),
    *(native.load_in_order, native.store_in_order, handles.publish, handles.try_to_withdraw, handles.close_reopened),
    *(job_threads.serve, job_threads.answer, dispatcher.call_of),
    *(write_log.add_to, write_log.look_for_others, write_log.begin_write, write_log.note_range, write_log.end_write),
)
# The large callees of `workers.serve`, which other children compile before it comes to them.
_BRANCHES = (
    *(shards.read, deferred.finish_jobs, mapped_writes.store_rows, mapped_reads.read, writes.write),
    *(shards.write_rows, hints.follow_hints, pacing.idle, pacing.after_work, held_writes.write_held),
)
_UNITS: tuple[Any, ...] = _SERVE, *_BRANCHES, *_CALLED_FROM_PYTHON
_CHILDREN = 4  # With fewer CPUs there are none, since the device library's compile keeps every CPU busy.


def compile_all() -> None:
    """Have every compiled function ready, so that no request waits for the compiler."""
    check_machine()
    with seldom_collecting(), contextlib.ExitStack() as stack:
        if not is_compiled(_SERVE) and caches.is_writable():
            stack.enter_context(caches.compiling_elsewhere(_SERVE))
            stack.enter_context(turn_to_compile())
            if not is_compiled(_SERVE) and count_children() >= _CHILDREN:
                _fill_cache()
        for function in (*_CALLED_FROM_PYTHON, _SERVE):
            compile_now(function)
        sigbus.handler()


def _fill_cache() -> None:
    """This only saves time. What the children fail to make is compiled here, where a real fault shows again."""
    names = (f"{unit.__module__}.{unit.__name__}" for unit in _UNITS)
    jobs = {name: Job(functools.partial(_compile_unit, index)) for index, name in enumerate(names)}
    with contextlib.suppress(OSError, RuntimeError), Children(_CHILDREN) as children:
        list(children.run(jobs))


def _compile_unit(index: int) -> bytes:
    inner_code.share_among_children()
    compile_now(_UNITS[index])
    return b""
