"""Who maps over the blocks. Results always come back in the plan's order."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Protocol, TypeVar

from threadpoolctl import threadpool_limits

from fvcli.backends import Backend, choose_backend
from fvcli.containers.source import Source
from fvcli.engine import limits
from fvcli.engine.plan import Block, piece_rows
from fvcli.errors import UsageError
from fvcli.progress import progress

Work = TypeVar("Work")
Result = TypeVar("Result")


class Executor(Protocol):
    spare_memory: int  # what is left of the budget for a cache

    def map(self, task: Callable[[Work], Result], works: Iterable[Work]) -> Iterator[Result]: ...

    def everywhere(self, action: Callable[[], None]) -> None:
        """Run `action` once in each process that does tasks."""


class Threads:
    def __init__(self, pool: ThreadPoolExecutor, count: int, spare_memory: int) -> None:
        self._pool, self._ahead, self.spare_memory = pool, 2 * count, spare_memory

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
    memory: int = field(default_factory=limits.default_memory)
    backend: Backend = field(default_factory=choose_backend)
    scheduler: str | None = None

    def __post_init__(self) -> None:
        if self.scheduler and self.backend.name == "cuda":
            raise UsageError(
                "--backend cuda does not run under --scheduler", "Give each GPU a --shard instead."
            )

    @property
    def local(self) -> Machine:
        return replace(self, scheduler=None)

    def admit(self, held: int, task_bytes: int = 1) -> int:
        """How many tasks of `task_bytes` may run at once, beside the `held` bytes that the job keeps."""
        return max(min(self.threads, (self.memory - held) // task_bytes), 1)

    @contextmanager
    def executor(self, task_bytes: int, sources: Sequence[Source] = (), held: int = 0) -> Iterator[Executor]:
        """For tasks that each need `task_bytes` and read `sources`. A small budget runs fewer at once."""
        count = self.admit(held, task_bytes)
        # One BLAS thread for each task: its own threads would split sums differently on each machine.
        with threadpool_limits(1):
            if self.scheduler:
                from fvcli.engine.cluster import connect

                with connect(self.scheduler, sources, self.memory, task_bytes) as cluster:
                    yield cluster
                return
            pool = ThreadPoolExecutor(count)
            try:
                yield Threads(pool, count, max(self.memory - held - count * task_bytes, 0))
            finally:
                pool.shutdown(cancel_futures=True)


def task_bytes(dims: int, result_values: int) -> int:
    """The memory of a task that reads pieces and builds a float64 result, with its temporaries."""
    return 24 * piece_rows(dims) * dims + 64 * result_values + (4 << 20)


def over_blocks(
    executor: Executor, task: Callable[[Block], Result], blocks: list[Block], step: str
) -> Iterator[Result]:
    with progress(step, sum(block.rows for block in blocks)) as advance:
        for block, result in zip(blocks, executor.map(task, blocks), strict=True):
            advance(block.rows)
            yield result
