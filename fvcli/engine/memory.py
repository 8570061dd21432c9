"""Counting memory: what a task needs, and how many tasks a job's budget holds.

A job declares two figures, both from its real shapes: the bytes that it *holds* throughout, and the bytes
that each *task* needs while it runs. Its peak is then `held + tasks * task_bytes`, plus an overhead.
"""

from __future__ import annotations

import logging
import math
from typing import NamedTuple

from fvcli.engine import limits
from fvcli.engine.plan import piece_rows
from fvcli.errors import FvError

log = logging.getLogger("fvcli")

USUAL_MEMORY = 512 << 20
LEAST_MEMORY = 16 << 20
# What the process may use beyond its budget. The interpreter and the libraries take under 150 MB of it.
OVERHEAD = 250 << 20
# The rest of the overhead is lent to the first task, so that the smallest budget still runs ordinary jobs.
SLACK = 100 << 20


def task_bytes(dims: int, result_values: int) -> int:
    """The memory of a task that reads pieces of `dims` columns and builds a float64 result."""
    piece = 8 * piece_rows(dims) * dims
    result = 8 * result_values
    # A piece exists as read, as prepared and as joined. A result has its temporaries, and up to two more
    # wait for their turn to be added.
    return 3 * piece + 8 * result + (4 << 20)


def most_memory() -> int:
    """The largest budget that the machine, or the batch job, has room for."""
    return max(limits.memory_limit() - OVERHEAD, LEAST_MEMORY)


def default_memory() -> int:
    """512 MB, or less under a tight limit, where the page cache needs its quarter too."""
    return max(min(USUAL_MEMORY, most_memory() * 3 // 4), LEAST_MEMORY)


def as_size(count: int) -> str:
    """A number of bytes as --memory takes it, rounded up."""
    return f"{math.ceil(count / 2**20)}M"


class Grant(NamedTuple):
    tasks: int  # how many may run at once
    spare: int  # the bytes left for a cache


class Budget:
    """One job's memory. A figure that the user gave is kept to; the default grows for a job that needs it."""

    def __init__(self, given: int | None) -> None:
        self.given = given is not None
        self.usual = given or default_memory()
        self.most = given or most_memory()
        self._announced = 0  # the most that the user has been told of

    def grant(self, held: int, task_bytes: int, threads: int) -> Grant:
        """Refuse a job that cannot run even one task at a time. Otherwise run as many as fit."""
        needed = held + task_bytes
        if needed > self.most + SLACK:
            raise self._refusal(needed)
        grows = needed > self.usual + SLACK
        # A job that outgrows the default gets the default again for its other threads, but no cache.
        allowed = min(needed + self.usual, self.most) if grows else self.usual
        tasks = max(min(threads, (allowed - held) // task_bytes), 1)
        used = held + tasks * task_bytes
        if grows and used > self._announced:
            self._announced = used
            log.info(
                "this job needs more memory than the usual %s, so it takes %s",
                as_size(self.usual),
                as_size(used),
            )
        return Grant(tasks, spare=max(self.usual - used, 0))

    def _refusal(self, needed: int) -> FvError:
        size = as_size(needed)
        if self.given:
            cause = f"this job needs {size} of memory, and --memory is {as_size(self.most)}"
            return FvError(cause, f"Give --memory {size}, or leave --memory out.")
        cause = f"this job needs {size} of memory, and there is room for {as_size(self.most)} here"
        return FvError(cause, "Run it with more memory, or make the model or the data smaller.")
