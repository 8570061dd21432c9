"""The processors and the memory that the machine, its cgroups and Slurm allow this process."""

from __future__ import annotations

import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
# Past memory.high a process is not killed, but it is slowed almost to a halt.
MEMORY_FILES = ("memory.max", "memory.high", "memory.limit_in_bytes")
# Version 2 has the quota and its period in one file, and version 1 in two.
QUOTA_FILES = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")


def default_threads() -> int:
    """The least of the affinity mask, the cgroup's quota and Slurm's allowance."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limits = [cores, *_variable("SLURM_CPUS_PER_TASK"), *_variable("SLURM_CPUS_ON_NODE")]
    for folder in _cgroups("cpu"):
        match _contents(folder, QUOTA_FILES):
            case [quota, period]:
                limits.append(math.ceil(quota / period))
    return min(limits)


def memory_limit() -> int:
    """In bytes: the least of the machine's memory, ulimit -v, the cgroup's limits and Slurm's."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
    if address_space != resource.RLIM_INFINITY:
        limits.append(address_space)
    for folder in _cgroups("memory"):
        limits += _contents(folder, MEMORY_FILES)
    limits += [megabytes << 20 for megabytes in _variable("SLURM_MEM_PER_NODE")]
    limits += [megabytes * _slurm_cpus() << 20 for megabytes in _variable("SLURM_MEM_PER_CPU")]
    return min(limits)


def _slurm_cpus() -> int:
    """How many times --mem-per-cpu this process may take."""
    per_task = _count("SLURM_CPUS_PER_TASK")
    if _count("SLURM_STEP_NUM_TASKS") > 1:  # srun has started the other tasks too, and each has its share
        return per_task
    # A batch script is one process, which has all that its job was given on this node.
    tasks_here = max(_count("SLURM_NTASKS") // _count("SLURM_JOB_NUM_NODES"), 1)
    return _count("SLURM_CPUS_ON_NODE", default=per_task * tasks_here)


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of those above it, in versions 1 and 2."""
    for line in _text(MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:  # version 2 has one tree for all
            mounts = [CGROUPS]
        elif controller in controllers.split(","):
            # A mount may list its controllers in another order than the membership does.
            mounts = [mount for mount in CGROUPS.glob("*") if controller in mount.name.split(",")]
        else:
            continue
        own = Path(path.lstrip("/"))
        yield from (mount / part for mount in mounts for part in (own, *own.parents))


def _text(path: Path) -> str:
    return path.read_text() if os.access(path, os.R_OK) else ""


def _contents(folder: Path, names: tuple[str, ...]) -> list[int]:
    return [number for name in names for number in _numbers(_text(folder / name))]


def _variable(name: str) -> list[int]:
    return _numbers(os.environ.get(name, ""))


def _count(name: str, default: int = 1) -> int:
    return max(_variable(name), default=default)


def _numbers(text: str) -> list[int]:
    """The positive numbers in `text`. The words for no limit are `max`, -1 and 0."""
    return [int(word) for word in text.split() if word.isdecimal() and int(word)]
