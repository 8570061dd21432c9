"""Who maps over the blocks. Results always come back in the plan's order."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Protocol, TypeVar, cast

from threadpoolctl import threadpool_limits

from fvcli.backends import Backend, choose_backend
from fvcli.engine import limits
from fvcli.engine.memory import Budget
from fvcli.engine.plan import Block
from fvcli.errors import UsageError
from fvcli.io.source import Source
from fvcli.progress import progress

Work = TypeVar("Work")
Result = TypeVar("Result")


class Executor(Protocol):
    """Threads here, or a Dask cluster."""

    spare_memory: int  # what is left of the budget for a cache

    def map(self, task: Callable[[Work], Result], works: Iterable[Work]) -> Iterator[Result]: ...

    def everywhere(self, action: Callable[[], None]) -> None:
        """Run `action` once in each process that does tasks."""


class Threads:
    def __init__(self, pool: ThreadPoolExecutor, tasks: int, spare_memory: int) -> None:
        self.tasks = tasks  # that run at once
        self.spare_memory = spare_memory
        self._pool = pool
        self._ahead = 2 * tasks  # each thread has its next task waiting

    def map(self, task: Callable[[Work], Result], works: Iterable[Work]) -> Iterator[Result]:
        running: deque[Future[Result]] = deque()
        for work in works:
            running.append(self._pool.submit(task, work))
            if len(running) > self._ahead:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()

    def everywhere(self, action: Callable[[], None]) -> None:
        action()


@dataclass(frozen=True)
class Machine:
    """What a job runs on. Of all this, only the backend can change a result."""

    threads: int = field(default_factory=limits.default_threads)
    memory: int = 0  # bytes; 0 asks for the default, which grows with the threads and the job
    backend: Backend = field(default_factory=choose_backend)
    scheduler: str | None = None
    # Made from `memory`. The copies that `replace` makes share it.
    budget: Budget = field(default=cast(Budget, None), compare=False, repr=False)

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
    def most_memory(self) -> int:
        """The most that `admit` can grant: for choosing between a fast way and a frugal one."""
        return self.budget.most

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
        # One BLAS thread for each task: its own threads would split sums differently on each machine.
        with threadpool_limits(1):
            if self.scheduler:
                from fvcli.engine.cluster import connect

                with connect(self.scheduler, sources, self.budget, task_bytes) as cluster:
                    yield cluster
                return
            self.budget.report_idle_threads(grant.tasks, self.threads, held + self.threads * task_bytes)
            pool = ThreadPoolExecutor(grant.tasks)
            try:
                yield Threads(pool, grant.tasks, grant.spare)
            finally:
                pool.shutdown(cancel_futures=True)


def over_blocks(
    executor: Executor, task: Callable[[Block], Result], blocks: list[Block], step: str
) -> Iterator[Result]:
    """Map over `blocks`, and show the progress of that `step`."""
    with progress(step, sum(block.rows for block in blocks)) as advance:
        for block, result in zip(blocks, executor.map(task, blocks), strict=True):
            advance(block.rows)
            yield result
