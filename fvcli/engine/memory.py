"""Counting memory: what a task needs, and how many tasks a job's budget holds.

A job declares two figures, both from its real shapes: the bytes that it *holds* throughout, and the bytes
that each *task* needs while it runs. Its peak is then `held + tasks * task_bytes`, plus an overhead.
"""

from __future__ import annotations

import logging
import math
import sys
from typing import NamedTuple

from fvcli.batch import piece_rows
from fvcli.engine import limits
from fvcli.errors import FvError

log = logging.getLogger("fvcli")

# The default budget is a ceiling, which only a fit's cache fills. An ordinary task takes 30 to 130 MB of a
# thread's share, and the rest is for that cache.
MEMORY_PER_THREAD = 256 << 20
USUAL_MEMORY = 512 << 20  # the default for one or two threads
MIN_MEMORY = 16 << 20
# What the process may use beyond its budget. The interpreter and the libraries take under 150 MB of it.
OVERHEAD = 250 << 20
# The rest of the overhead is lent to the first task, so that the smallest budget still runs ordinary jobs.
SLACK = 100 << 20
# PyTorch and transformers themselves. They are outside every budget, but a limit must have room for them.
PYTORCH_BYTES = 750 << 20


def task_bytes(dims: int, result_values: int) -> int:
    """The memory of a task that reads pieces of `dims` columns and builds a float64 result."""
    piece = 8 * piece_rows(dims) * dims
    result = 8 * result_values
    # A piece exists as read, as prepared and as joined. A result has its temporaries, and up to two more
    # wait for their turn to be added.
    return 3 * piece + 8 * result + (4 << 20)


def _max_memory(limit: int) -> int:
    """The largest budget that a process has room for under that `limit`."""
    libraries = PYTORCH_BYTES if "torch" in sys.modules else 0
    return max(limit - OVERHEAD - libraries, MIN_MEMORY)


def default_memory(threads: int = 1) -> int:
    """It grows with the threads, as far as the limit allows."""
    return min(max(USUAL_MEMORY, MEMORY_PER_THREAD * threads), _comfortable_memory(limits.memory_limit()))


def _comfortable_memory(limit: int) -> int:
    """The most to take unless a job cannot run in less. The page cache needs the other quarter."""
    return max(_max_memory(limit) * 3 // 4, MIN_MEMORY)


def as_size(count: int) -> str:
    """A number of bytes as --memory takes it, rounded up."""
    return f"{math.ceil(count / 2**20)}M"


class NoRoom(FvError):
    """A job does not fit its budget."""


class Grant(NamedTuple):
    tasks: int  # how many may run at once
    spare: int  # the bytes left for a cache


class Budget:
    """One job's memory. A figure that the user gave is kept to; the default grows for a job that needs it."""

    def __init__(self, given: int | None, threads: int = 1) -> None:
        self.given = given is not None
        self.usual = given or default_memory(threads)
        self._limit = limits.memory_limit()
        self._announced = 0  # the most that the user has been told of
        self._reported_idle_threads = False

    @property
    def max_memory(self) -> int:
        return self.usual if self.given else _max_memory(self._limit)

    def grant(self, held: int, task_bytes: int, threads: int) -> Grant:
        """Refuse a job that cannot run even one task at a time. Otherwise run as many as fit."""
        needed = held + task_bytes
        if needed > self.max_memory + SLACK:
            raise self._refusal(needed)
        allowed = self.usual if self.given else _comfortable_memory(self._limit)
        tasks = max(min(threads, (allowed - held) // task_bytes), 1)
        used = held + tasks * task_bytes
        if used > max(self.usual + SLACK, self._announced):
            self._announced = used
            usual = as_size(self.usual)
            log.info("this job needs more memory than the usual %s, so it takes %s", usual, as_size(used))
        return Grant(tasks, spare=max(min(self.usual, allowed) - used, 0))

    def report_idle_threads(self, tasks: int, threads: int, bytes_for_all: int) -> None:
        """Say, once in a job, that there is memory for fewer `tasks` than `threads`."""
        if tasks == threads or self._reported_idle_threads:
            return
        self._reported_idle_threads = True
        limit = f"--memory {as_size(self.usual)}" if self.given else "the memory that this job may use"
        enough = as_size(bytes_for_all)
        log.info("%s has room for %d of the %d threads; all would need %s", limit, tasks, threads, enough)

    def _refusal(self, needed: int) -> NoRoom:
        size = as_size(needed)
        if self.given:
            cause = f"this job needs {size} of memory, and --memory is {as_size(self.max_memory)}"
            return NoRoom(cause, f"Give --memory {size}, or leave --memory out.")
        cause = f"this job needs {size} of memory, and there is room for {as_size(self.max_memory)} here"
        return NoRoom(cause, "Run it with more memory, or make the model or the data smaller.")


class BudgetShare(Budget):
    """One of `sharers` equal parts of a budget, for jobs that run side by side."""

    def __init__(self, whole: Budget, sharers: int) -> None:
        self.given = whole.given
        self.usual = whole.usual // sharers
        self._whole = whole
        self._sharers = sharers

    @property
    def max_memory(self) -> int:
        return self._whole.max_memory // self._sharers

    def grant(self, held: int, task_bytes: int, threads: int) -> Grant:
        """It takes more than its part of the threads only where that needs no more than the usual memory."""
        sharers = self._sharers
        wanted = min(max(math.ceil(threads / sharers), (self.usual - held) // task_bytes), threads)
        tasks, spare = self._whole.grant(sharers * held, sharers * task_bytes, wanted)
        return Grant(tasks, spare // sharers)

    def report_idle_threads(self, tasks: int, threads: int, bytes_for_all: int) -> None:
        """The other jobs use them."""
