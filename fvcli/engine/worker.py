"""What runs on a Dask worker.

Dask counts a worker's whole process against its memory limit. By default it starts to spill results at 60%,
and starts no task above 80%. Memory that Dask does not manage, such as our cache, is never spilled, so a
cache that reached 80% would pause the worker for ever. Hence two rules. The cache stays under the lowest of
those marks. And it belongs to a Lease, which is the result of a task: Dask frees that when its client goes,
however it goes, and evicts it under pressure.
"""

from __future__ import annotations

import ctypes
import os
import pickle
import threading
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any, TypeVar

from threadpoolctl import threadpool_limits

import fvcli
from fvcli.engine.cache import Shelf, Store, current_store
from fvcli.engine.memory import default_memory
from fvcli.errors import FvError
from fvcli.io.containers import close_all

Result = TypeVar("Result")
USUAL_MARK = 0.6
# An expression, because a worker with no fvcli could not unpickle our functions.
VERSION = "__import__('importlib.util').util.find_spec('fvcli') and __import__('fvcli').__version__"

_leases: weakref.WeakValueDictionary[str, Lease] = weakref.WeakValueDictionary()  # by client


class Lease:
    """One client's share of a worker: room for a cache, and turns for its tasks."""

    def __init__(self, room: int, tasks: int) -> None:
        self.store = Store(room)
        self.turns = threading.Semaphore(tasks)
        weakref.finalize(self, _give_back, self.store.shelves)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Spilled or moved, it is nothing. The job goes on, and reads its blocks each time."""
        return tuple, ()


def take_lease(client: str, task_bytes: int, memory: int | None) -> Lease:
    """`memory` is the user's own limit for each process, if there is one."""
    from distributed import get_worker

    worker = get_worker()
    # The other clients' caches are left out of this, because a Store counts them as they come and go.
    in_use = worker.monitor.get_process_memory() - Store.used()
    # A worker with no limit may have neighbours of which nobody keeps count, so it gets the usual budget.
    limit = worker.memory_manager.memory_limit
    threads = worker.state.nthreads
    usual = memory or default_memory(threads)
    free = int(limit * _lowest_mark(worker.memory_manager)) - in_use if limit else usual
    tasks = max(min(threads, min(free, memory or free) // task_bytes), 1)
    lease = _leases[client] = Lease(room=free - tasks * task_bytes, tasks=tasks)
    return lease


def _lowest_mark(manager: Any) -> float:
    """The share of its limit at which Dask begins to act on a worker. A site may turn any mark off."""
    marks = (manager.memory_target_fraction, manager.memory_spill_fraction, manager.memory_pause_fraction)
    return min([USUAL_MARK, *filter(None, marks)])


def _give_back(shelves: dict[str, Shelf]) -> None:
    shelves.clear()
    close_all()
    # glibc keeps freed memory for later, and Dask would go on counting it.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def require_version(who: str, theirs: str | None, ours: str) -> None:
    if theirs != ours:
        has = f"fvcli {theirs}" if theirs else "no fvcli"
        raise FvError(f"{who} has {has}, and this is version {ours}", "Install the same version everywhere.")


def first_unseen(files: list[tuple[str, int]]) -> str | None:
    """The first of these paths at which there is no readable file of that size."""
    for path, size in files:
        if not os.access(path, os.R_OK) or os.path.getsize(path) != size:
            return path
    return None


@cache
def _use_one_blas_thread() -> None:
    threadpool_limits(1)


def run(version: str, client: str, works: bytes, task: Callable[[Any], Result]) -> list[Result]:
    """`works` come pickled, so that Dask does not search them for tasks."""
    require_version("a worker", fvcli.__version__, version)  # it may have joined since the last check
    _use_one_blas_thread()
    lease = _leases.get(client)
    before = current_store.set(lease.store if lease else Store(room=0))
    try:
        with lease.turns if lease else nullcontext():
            return list(map(task, pickle.loads(works)))
    finally:
        current_store.reset(before)
