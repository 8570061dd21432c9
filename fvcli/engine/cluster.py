"""Dask as an executor. fvcli is only a client: it connects to a scheduler, and listens for nothing."""

from __future__ import annotations

import asyncio
import json
import logging
import math
import os
import pickle
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import fvcli
from fvcli.engine import worker
from fvcli.engine.memory import Budget, as_size
from fvcli.errors import FvError, UsageError
from fvcli.io.source import Source

Work = TypeVar("Work")
Result = TypeVar("Result")
TASKS_PER_THREAD = 4  # in flight, so that no worker waits on the network
MAX_WORKS = 16  # in one of Dask's tasks, on each of which it spends some ten milliseconds
POLL = 1.0  # seconds
PATIENCE = 4  # deadlines for an answer: a worker that checks many files on a slow disk takes a while
TIMEOUTS = (TimeoutError, asyncio.TimeoutError)  # two classes before Python 3.11
WAIT_LONGER = "export DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT=600s"


class Unseen(FvError):
    """A worker cannot read one of the files."""


@contextmanager
def connect(scheduler: str, sources: Sequence[Source], budget: Budget, task_bytes: int) -> Iterator[Cluster]:
    """The deadline for a scheduler and for workers is Dask's own distributed.comm.timeouts.connect."""
    try:
        import dask
        import distributed
    except ImportError as error:
        raise FvError("--scheduler needs Dask", "Install fvcli with its `cluster` extra.") from error
    for source in sources:
        if source.spooled:
            cause = f"workers cannot see {source.name}, which is a pipe"
            raise UsageError(cause, "Give a file on a shared disk.")
    if not logging.getLogger("fvcli").isEnabledFor(logging.DEBUG):
        logging.getLogger("distributed").setLevel(logging.CRITICAL)
    deadline = dask.utils.parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))
    try:
        client = distributed.Client(_address(scheduler, deadline), timeout=deadline, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError, KeyError) as error:
        remedy = "Check the address, that the scheduler runs, and Dask's TLS settings."
        raise FvError(f"cannot reach the scheduler {scheduler}: {error}", remedy) from error
    try:
        yield Cluster(client, sources, budget, task_bytes, deadline)
    except ImportError as error:
        remedy = "Install fvcli alike everywhere; if a worker has no C kernel, add --backend numpy."
        raise FvError(f"a worker's installation differs: {error}", remedy) from error
    except distributed.KilledWorker as error:
        cause = f"the cluster at {scheduler} failed: one task has killed several workers"
        remedy = f"See their logs. If they ran out of memory: a task needs up to {as_size(task_bytes)}."
        raise FvError(cause, remedy) from error
    except (distributed.CancelledError, distributed.comm.CommClosedError) as error:
        raise FvError(
            f"the cluster at {scheduler} failed: {error}", "See its logs, and run again."
        ) from error
    finally:
        with suppress(*TIMEOUTS):
            client.close(timeout=deadline)


def _address(scheduler: str, deadline: float) -> str:
    """An address as it is, or the one in a scheduler file, which may be yet to appear."""
    if ":" in scheduler and not os.path.exists(scheduler):
        return scheduler
    end = time.monotonic() + deadline
    while True:
        try:
            with open(scheduler, "rb") as file:
                return json.load(file)["address"]
        except (FileNotFoundError, json.JSONDecodeError):
            if time.monotonic() > end:
                raise
            time.sleep(POLL / 10)


def _is_busy(state: dict[str, Any]) -> bool:
    return bool(state["metrics"].get("task_counts", {}).get("executing"))


@dataclass
class _Sent:
    """One of Dask's tasks, with what it takes to send it again."""

    place: int  # in the order of the tasks
    call: Callable[..., Any]
    needs: _Sent | None = None  # the task whose result is its argument
    future: Any = None


class Cluster:
    def __init__(
        self, client: Any, sources: Sequence[Source], budget: Budget, task_bytes: int, deadline: float
    ) -> None:
        # Unless the user has set a limit, each worker's own decides how much it caches.
        self.spare_memory = max(budget.usual - task_bytes, 0) if budget.given else sys.maxsize
        self._client = client
        self._files = sorted({(source.path, source.size) for source in sources})
        self._deadline = deadline
        self._max_works = min(max(budget.usual // (TASKS_PER_THREAD * task_bytes), 1), MAX_WORKS)
        self._take_lease = partial(
            worker.take_lease, client.id, task_bytes, budget.usual if budget.given else None
        )
        self._leases: dict[str, Any] = {}  # by worker; holding the future is what keeps the lease
        self._slots: list[str] = []  # a worker's address for each thread that can take tasks

    @property
    def tasks(self) -> int:
        if not self._slots:
            self.find_workers()
        return len(self._slots)

    def map(self, task: Callable[[Work], Result], works: Iterable[Work]) -> Iterator[Result]:
        self.find_workers()
        # The model goes out once, as a result that the scheduler can make again if its worker dies.
        shared = self._send(_Sent(0, partial(pickle.loads, pickle.dumps(task))))
        running: deque[_Sent] = deque()
        for place, bundle in enumerate(self._bundles(works)):
            run = partial(worker.run, fvcli.__version__, self._client.id, pickle.dumps(bundle))
            running.append(self._send(_Sent(place, run, needs=shared)))
            if len(running) > TASKS_PER_THREAD * len(self._slots):
                yield from self._next_result(running, shared)
        while running:
            yield from self._next_result(running, shared)

    def everywhere(self, action: Callable[[], None]) -> None:
        with suppress(OSError, *TIMEOUTS):  # a scheduler that has gone leaves nothing to tidy
            self._client.run(action, on_error="ignore", callback_timeout=self._deadline)

    def find_workers(self) -> list[str]:
        """Wait for one that takes tasks, and check the new ones. Returns those that are paused and idle."""
        end = time.monotonic() + self._deadline
        while True:
            workers = self._ask(self._client.sync, self._client.scheduler.identity)["workers"]
            threads = {
                name: state["nthreads"] for name, state in workers.items() if state["status"] == "running"
            }
            if threads:
                break
            if any(map(_is_busy, workers.values())):
                end = time.monotonic() + self._deadline  # its memory may fall when that task ends
            if time.monotonic() > end:
                raise self._paused(workers) if workers else self._no_workers()
            time.sleep(POLL / 10)
        if new := sorted(threads.keys() - self._leases.keys()):
            self._welcome(new)
        # In turns, so that a few tasks spread over all the workers.
        turns = range(max(threads.values()))
        self._slots = [name for turn in turns for name in sorted(threads) if turn < threads[name]]
        return [name for name, state in workers.items() if name not in threads and not _is_busy(state)]

    def _welcome(self, workers: list[str]) -> None:
        run = partial(self._ask, self._client.run, workers=workers, on_error="ignore")
        for name, version in run(eval, worker.VERSION, {}).items():
            worker.require_version(f"worker {name}", version, fvcli.__version__)
        for name, path in run(worker.first_unseen, self._files).items():
            if path:
                raise Unseen(
                    f"worker {name} cannot see {path}", "Put it on a disk that all workers mount there."
                )
        for name in workers:
            self._leases[name] = self._client.submit(self._take_lease, pure=False, workers=[name], priority=1)

    def _ask(self, question: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Left alone, Dask waits for ever for a process that is alive and silent."""
        try:
            return question(*arguments, callback_timeout=PATIENCE * self._deadline, **options)
        except TIMEOUTS as error:
            cause = f"the cluster has not answered for {PATIENCE * self._deadline:g} s"
            raise FvError(cause, f"See its logs, or wait longer: {WAIT_LONGER}") from error

    def _bundles(self, works: Iterable[Work]) -> Iterable[Sequence[Work]]:
        """Runs of nearly one length, as many for each thread."""
        if not isinstance(works, Sequence):
            return ([work] for work in works)
        count = len(self._slots) * math.ceil(len(works) / len(self._slots) / self._max_works)
        bundles = (works[i * len(works) // count : (i + 1) * len(works) // count] for i in range(count))
        return filter(None, bundles)

    def _send(self, sent: _Sent) -> _Sent:
        # The same block goes to the same worker in every iteration, and finds its rows in that cache.
        name = self._slots[sent.place % len(self._slots)]
        arguments = [sent.needs.future] if sent.needs else []
        sent.future = self._client.submit(
            sent.call, *arguments, pure=False, workers=[name], allow_other_workers=True
        )
        return sent

    def _next_result(self, running: deque[_Sent], shared: _Sent) -> Any:
        """Wait for the oldest task, for as long as the cluster can make progress."""
        oldest = running[0]
        while True:
            try:
                result = oldest.future.result(timeout=POLL)
            except TIMEOUTS:
                if not oldest.future.done():
                    self._rescue(running, shared)
                    continue
                result = oldest.future.result()  # it has just ended, or the timeout was its own
            running.popleft()
            return result

    def _rescue(self, running: deque[_Sent], shared: _Sent) -> None:
        """Dask leaves a task with its paused worker, which may never wake. Send those to others."""
        stuck = self.find_workers()
        if not stuck:
            return
        waiting = self._ask(self._client.sync, self._client.scheduler.processing)
        keys = {key for name in stuck for key in waiting.get(name, ())}
        everything = shared.future.key in keys
        for sent in [shared, *running]:
            if everything or sent.future.key in keys:
                self._send(sent)

    def _no_workers(self) -> FvError:
        cause = f"the scheduler has had no workers for {self._deadline:g} s"
        return FvError(cause, f"Start some, or wait longer: {WAIT_LONGER}")

    def _paused(self, workers: dict[str, Any]) -> FvError:
        name, state = min(workers.items())
        use = f"it uses {as_size(state['metrics']['memory'])} of its {as_size(state['memory_limit'] or 0)}"
        why = f"worker {name} is {state['status']}, and {use}"
        cause = f"the cluster has made no progress for {self._deadline:g} s: {why}"
        return FvError(
            cause, "Dask pauses a worker that is near its memory limit. Restart it, or raise that."
        )
