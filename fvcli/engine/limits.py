"""The processors and the memory that this job may use."""

from __future__ import annotations

import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path

USUAL_MEMORY, LEAST_MEMORY = 512 << 20, 16 << 20
OVERHEAD = 250 << 20  # the interpreter, the libraries and a fit's starting sample
CGROUPS, MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def default_threads() -> int:
    """The least of the affinity mask, the cgroup's quota and Slurm's allowance."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limits = [allowed, *_numbers(os.environ.get("SLURM_CPUS_PER_TASK", ""))]
    for folder in _cgroups("cpu"):
        quota = _numbers(
            *(_text(folder / name) for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"))
        )
        if len(quota) == 2:
            limits.append(math.ceil(quota[0] / quota[1]))
    return min(limits)


def default_memory() -> int:
    """512 MB, or less where the job's own limit would not hold that and the overhead."""
    cpus = max(_numbers(os.environ.get("SLURM_CPUS_PER_TASK", "")), default=1)
    limits = [size << 20 for size in _numbers(os.environ.get("SLURM_MEM_PER_NODE", ""))]
    limits += [size * cpus << 20 for size in _numbers(os.environ.get("SLURM_MEM_PER_CPU", ""))]
    limits += _numbers(str(resource.getrlimit(resource.RLIMIT_AS)[0]))
    for folder in _cgroups("memory"):
        limits += _numbers(_text(folder / "memory.max"), _text(folder / "memory.limit_in_bytes"))
    return max(min([USUAL_MEMORY, *((limit - OVERHEAD) * 3 // 4 for limit in limits)]), LEAST_MEMORY)


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of those above it, in versions 1 and 2."""
    for line in _text(MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (CGROUPS / controllers / part for part in (own, *own.parents))


def _text(path: Path) -> str:
    return path.read_text() if os.access(path, os.R_OK) else ""


def _numbers(*texts: str) -> list[int]:
    """The positive numbers in `texts`. The words for no limit are `max`, -1 and 0."""
    return [int(word) for text in texts for word in text.split() if word.isdecimal() and int(word)]
