"""Dask as an executor. fvcli is only a client: it connects to a scheduler, and listens for nothing."""

from __future__ import annotations

import asyncio
import json
import logging
import math
import os
import pickle
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial
from typing import Any

from threadpoolctl import threadpool_limits

import fvcli
from fvcli.containers.formats import close_all
from fvcli.containers.source import Source
from fvcli.engine.executor import Result, Work
from fvcli.errors import FvError, UsageError

TASKS_PER_THREAD = 4  # in flight, so that no worker waits on the network
MOST_BATCH = 16  # works in one task: Dask spends some ten milliseconds on each task
POLL = 1.0  # seconds
# Run on each worker. An expression, because a worker with no fvcli could not unpickle our functions.
WORKER_VERSION = "__import__('importlib.util').util.find_spec('fvcli') and __import__('fvcli').__version__"


class Unseen(FvError):
    """A worker cannot read one of the files."""


@contextmanager
def connect(scheduler: str, sources: Sequence[Source], memory: int, task_bytes: int) -> Iterator[Cluster]:
    """The deadline for a scheduler and for workers is Dask's own distributed.comm.timeouts.connect."""
    try:
        import dask
        import distributed
    except ImportError as error:
        raise FvError("--scheduler needs Dask", "Install fvcli with its `cluster` extra.") from error
    for source in sources:
        if source.spooled:
            raise UsageError(
                f"workers cannot see {source.name}, which is a pipe", "Give a file on a shared disk."
            )
    if not logging.getLogger("fvcli").isEnabledFor(logging.DEBUG):
        logging.getLogger("distributed").setLevel(logging.CRITICAL)
    deadline = dask.utils.parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))
    try:
        client = distributed.Client(_address(scheduler, deadline), timeout=deadline, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError, KeyError) as error:
        remedy = "Check the address, that the scheduler runs, and Dask's TLS settings."
        raise FvError(f"cannot reach the scheduler {scheduler}: {error}", remedy) from error
    try:
        cluster = Cluster(client, sorted({(s.path, s.size) for s in sources}), memory, task_bytes, deadline)
        yield cluster
        cluster.everywhere(close_all)
    except ImportError as error:
        remedy = "Install fvcli alike everywhere; if a worker has no C kernel, add --backend numpy."
        raise FvError(f"a worker's installation differs: {error}", remedy) from error
    except (distributed.KilledWorker, distributed.CancelledError, distributed.comm.CommClosedError) as error:
        raise FvError(
            f"the cluster at {scheduler} failed: {error}", "See its logs, and run again."
        ) from error
    finally:
        client.close()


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


class Cluster:
    def __init__(
        self, client: Any, files: list[tuple[str, int]], memory: int, task_bytes: int, deadline: float
    ) -> None:
        self._client, self._files, self._deadline = client, files, deadline
        self.spare_memory = max(memory - task_bytes, 0)
        self._most_batch = min(max(memory // (TASKS_PER_THREAD * task_bytes), 1), MOST_BATCH)
        self._checked: set[str] = set()
        self._slots: list[str] = []

    def map(self, task: Callable[[Work], Result], works: Iterable[Work]) -> Iterator[Result]:
        self.find_workers()
        # The model goes out once, as a result that the scheduler can make again if its worker dies.
        shared = self._client.submit(pickle.loads, pickle.dumps(task), pure=False)
        running: deque[Any] = deque()
        for place, batch in enumerate(self._batches(works)):
            # The same block goes to the same worker in every iteration, and finds its rows in that cache.
            worker = self._slots[place % len(self._slots)]
            run = partial(_run, fvcli.__version__, pickle.dumps(batch))
            running.append(
                self._client.submit(run, shared, pure=False, workers=[worker], allow_other_workers=True)
            )
            if len(running) > TASKS_PER_THREAD * len(self._slots):
                yield from self._result(running.popleft())
        while running:
            yield from self._result(running.popleft())

    def _batches(self, works: Iterable[Work]) -> Iterable[Sequence[Work]]:
        """Runs of nearly one length, as many for each thread."""
        if not isinstance(works, Sequence):
            return ([work] for work in works)
        count = len(self._slots) * math.ceil(len(works) / len(self._slots) / self._most_batch)
        batches = (works[i * len(works) // count : (i + 1) * len(works) // count] for i in range(count))
        return filter(None, batches)

    def everywhere(self, action: Callable[[], None]) -> None:
        with suppress(OSError):  # a scheduler that has gone leaves nothing to tidy
            self._client.run(action, on_error="ignore")

    def _result(self, future: Any) -> Any:
        while True:
            try:
                return future.result(timeout=POLL)
            except (TimeoutError, asyncio.TimeoutError):  # two classes before Python 3.11
                if future.done():
                    return future.result()
                self.find_workers()

    def find_workers(self) -> None:
        """Wait for at least one, and check those that are new."""
        end = time.monotonic() + self._deadline
        while not (workers := self._client.nthreads()):
            if time.monotonic() > end:
                remedy = "Start some, or wait longer: export DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT=600s"
                raise FvError(f"the scheduler has had no workers for {self._deadline:g} s", remedy)
            time.sleep(POLL / 10)
        if new := sorted(set(workers) - self._checked):
            run = partial(self._client.run, workers=new, on_error="ignore")
            for worker, version in run(eval, WORKER_VERSION, {}).items():
                _require_version(f"worker {worker}", version, fvcli.__version__)
            for worker, path in run(_first_unseen, self._files).items():
                if path:
                    raise Unseen(
                        f"worker {worker} cannot see {path}", "Put it on a disk that all workers mount there."
                    )
            self._checked.update(new)
        self._slots = [
            w for turn in range(max(workers.values())) for w in sorted(workers) if turn < workers[w]
        ]


def _require_version(who: str, theirs: str | None, ours: str) -> None:
    if theirs != ours:
        has = f"fvcli {theirs}" if theirs else "no fvcli"
        raise FvError(f"{who} has {has}, and this is version {ours}", "Install the same version everywhere.")


def _first_unseen(files: list[tuple[str, int]]) -> str | None:
    return next(
        (path for path, size in files if not os.access(path, os.R_OK) or os.path.getsize(path) != size), None
    )


@cache
def _use_one_blas_thread() -> None:
    threadpool_limits(1)


def _run(version: str, batch: bytes, task: Callable[[Any], Result]) -> list[Result]:
    _require_version("a worker", fvcli.__version__, version)
    _use_one_blas_thread()
    return list(map(task, pickle.loads(batch)))
