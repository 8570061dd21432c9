"""Who maps over the blocks. Results always come back in the plan's order."""

from __future__ import annotations

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, as_completed
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import islice
from typing import Protocol, TypeVar, cast

from threadpoolctl import ThreadpoolController

from fvcli.backends import Backend, choose_backend
from fvcli.engine import limits
from fvcli.engine.memory import Budget, BudgetShare, NoRoom
from fvcli.engine.plan import Block
from fvcli.errors import UsageError
from fvcli.io.source import Source
from fvcli.mixture.moments import total
from fvcli.progress import progress

Work = TypeVar("Work")
Result = TypeVar("Result")
RUN_BLOCKS = 8
MIN_RUNS_PER_TASK = 6


class Executor(Protocol):
    """Threads here, or a Dask cluster."""

    spare_memory: int  # what is left of the budget for a cache

    @property
    def tasks(self) -> int:
        """How many run at once."""

    def map(self, task: Callable[[Work], Result], works: Iterable[Work]) -> Iterator[Result]: ...

    def everywhere(self, action: Callable[[], None]) -> None:
        """Run `action` once in each process that does tasks."""


def one_blas_thread() -> AbstractContextManager[object]:
    """BLAS's own threads would split sums differently on each machine."""
    return _thread_pools(len(sys.modules)).limit(limits=1)


@lru_cache(1)
def _thread_pools(module_count: int) -> ThreadpoolController:
    """Finding the libraries takes 10 ms, so it is done again only after an import, which may add one."""
    return ThreadpoolController()


class Turns:
    """Keeps jobs that run side by side to one count of threads: only a thread that holds a turn computes."""

    def __init__(self, threads: int) -> None:
        self.stopped = False
        self._free = threading.Semaphore(threads)

    def run(self, task: Callable[..., Result], *arguments: object) -> Result:
        with self._free:
            if self.stopped:
                raise CancelledError
            return task(*arguments)

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Let another thread have this one's turn while it waits."""
        self._free.release()
        try:
            yield
        finally:
            self._free.acquire()


class Threads:
    def __init__(self, tasks: int, spare_memory: int, turns: Turns | None = None) -> None:
        self.tasks = tasks
        self.spare_memory = spare_memory
        self._pool = ThreadPoolExecutor(tasks)
        self._turns = turns
        self._waiting: Callable[[], AbstractContextManager[None]] = turns.lent if turns else nullcontext

    def map(self, task: Callable[[Work], Result], works: Iterable[Work]) -> Iterator[Result]:
        if self._turns:
            task = partial(self._turns.run, task)
        running: deque[Future[Result]] = deque()
        for work in works:
            running.append(self._pool.submit(task, work))
            if len(running) > 2 * self.tasks:  # each thread has its next task waiting
                yield self._result(running.popleft())
        while running:
            yield self._result(running.popleft())

    def everywhere(self, action: Callable[[], None]) -> None:
        action()

    def close(self) -> None:
        with self._waiting():
            self._pool.shutdown(cancel_futures=True)

    def _result(self, future: Future[Result]) -> Result:
        with self._waiting():
            return future.result()


@dataclass(frozen=True)
class Machine:
    """What a job runs on. Of all this, only the backend can change a result."""

    threads: int = field(default_factory=limits.default_threads)
    memory: int = 0  # bytes; 0 asks for the default, which grows with the threads and the job
    backend: Backend = field(default_factory=choose_backend)
    scheduler: str | None = None
    # Made from `memory`. The copies that `replace` makes share it.
    budget: Budget = field(default=cast(Budget, None), compare=False, repr=False)
    turns: Turns | None = field(default=None, compare=False, repr=False)  # under `side_by_side`

    def __post_init__(self) -> None:
        if not self.budget or self.memory != self.budget.usual:
            object.__setattr__(self, "budget", Budget(self.memory or None, self.threads))
            object.__setattr__(self, "memory", self.budget.usual)
        if self.scheduler and not self.backend.runs_on_workers:
            cause = f"--backend {self.backend.name} does not run under --scheduler"
            raise UsageError(cause, "Give each GPU a --shard instead.")

    @property
    def local(self) -> Machine:
        return replace(self, scheduler=None)

    @property
    def max_memory(self) -> int:
        """The most that `admit` can grant: for choosing between a fast way and a frugal one."""
        return self.budget.max_memory

    def admit(self, held: int, task_bytes: int = 1) -> int:
        """How many tasks of `task_bytes` may run at once, beside the `held` bytes that the job keeps.

        A job that does not fit is refused here, so call this before the work.
        """
        return self.budget.grant(held, task_bytes, self.threads).tasks

    def sees(self, sources: Sequence[Source]) -> bool:
        """Whether all who would run its tasks can read `sources`."""
        if not self.scheduler:
            return True
        from fvcli.engine.cluster import Unseen, connect

        try:
            with connect(self.scheduler, sources, self.budget, task_bytes=1) as cluster:
                cluster.find_workers()
        except Unseen:
            return False
        return True

    @contextmanager
    def executor(self, task_bytes: int, sources: Sequence[Source] = (), held: int = 0) -> Iterator[Executor]:
        """For tasks that each need `task_bytes` and read `sources`. It admits them as `admit` does."""
        grant = self.budget.grant(held, task_bytes, self.threads)
        # That setting is the whole process's, so `side_by_side` makes it once for all its jobs.
        with nullcontext() if self.turns else one_blas_thread():
            if self.scheduler:
                from fvcli.engine.cluster import connect

                with connect(self.scheduler, sources, self.budget, task_bytes) as cluster:
                    yield cluster
                return
            self.budget.report_idle_threads(grant.tasks, self.threads, held + self.threads * task_bytes)
            with closing(Threads(grant.tasks, grant.spare, self.turns)) as threads:
                yield threads

    def side_by_side(self, job: Callable[[Machine, Work], Result], works: Sequence[Work]) -> list[Result]:
        """Run several jobs at once within these threads and this memory, and return their results in order.

        Each gets a Machine for its own passes, so one job's serial stretch is filled by the others' tasks.
        A job that does not fit in its share of the memory is run again afterwards, alone.
        """
        at_once = min(len(works), self.threads)
        results: dict[int, Result] = {}
        with one_blas_thread():
            if at_once > 1 and not (self.scheduler or self.turns) and self.backend.device == "cpu":
                results = self._share(job, works, at_once)
            return [results[i] if i in results else job(self, work) for i, work in enumerate(works)]

    def _share(
        self, job: Callable[[Machine, Work], Result], works: Sequence[Work], at_once: int
    ) -> dict[int, Result]:
        """The results of the jobs that fit, by their places."""
        budget = BudgetShare(self.budget, at_once)
        turns = Turns(self.threads)
        machine = replace(self, memory=budget.usual, budget=budget, turns=turns)
        results = {}
        with ThreadPoolExecutor(at_once) as pool:
            try:
                places = {pool.submit(turns.run, job, machine, work): i for i, work in enumerate(works)}
                for future in as_completed(places):
                    with suppress(NoRoom):
                        results[places[future]] = future.result()
            finally:
                turns.stopped = True  # after an error or Ctrl-C, the others end at their next task
        return results


def over_blocks(
    executor: Executor, task: Callable[[Block], Result], blocks: list[Block], step: str
) -> Iterator[Result]:
    """Map over `blocks`, and show the progress of that `step`."""
    with progress(step, sum(block.rows for block in blocks)) as advance:
        for block, result in zip(blocks, executor.map(task, blocks), strict=True):
            advance(block.rows)
            yield result


def total_over_blocks(
    executor: Executor, task: Callable[[Block], Result], blocks: list[Block], step: str
) -> Result:
    """The sum of the blocks' results: first within each run of blocks, and then of the runs.

    Where there are runs enough to share out evenly, each is added up where it is computed, so that one
    result in eight is sent back. The order of the additions, and so the bytes, are the same either way.
    """
    runs = [blocks[start : start + RUN_BLOCKS] for start in range(0, len(blocks), RUN_BLOCKS)]
    if len(runs) >= MIN_RUNS_PER_TASK * executor.tasks:
        sums = executor.map(partial(_run_total, task), runs)
    else:
        results = executor.map(task, blocks)
        sums = (total(islice(results, len(run))) for run in runs)

    def counted(advance: Callable[[int], object]) -> Iterator[Result]:
        for run, result in zip(runs, sums, strict=True):
            advance(sum(block.rows for block in run))
            yield result

    with progress(step, sum(block.rows for block in blocks)) as advance:
        return total(counted(advance))


def _run_total(task: Callable[[Block], Result], run: list[Block]) -> Result:
    return total(map(task, run))
