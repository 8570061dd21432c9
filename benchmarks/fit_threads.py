"""How fit-gmm uses threads, start-up apart: python benchmarks/fit_threads.py ROWS.npy

ROWS.npy is (N, D), such as the train.npy that workloads.py writes. It prints the time on each number of
threads that there are cores for, and then what bounds the gain on more. The GIL's share needs py-spy.
"""

import os

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # as the command sets it

import heapq
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from unittest.mock import patch

from timing import row, table

from fvcli.engine import executor
from fvcli.fit.options import FitOptions
from fvcli.fit.run import Fit
from fvcli.io.read.files import Files
from fvcli.io.read.opening import InputOptions, open_catalog

COMPONENTS = 256
REPEATS = 3


def fit(path: str, threads: int) -> float:
    """Its seconds."""
    started = time.perf_counter()
    catalog = open_catalog(Files(), [path], InputOptions())
    Fit.of(catalog, FitOptions(COMPONENTS), None, executor.Machine(threads)).run()
    return time.perf_counter() - started


@dataclass
class Step:
    """A parallel step, in CPU seconds."""

    tasks: list[float] = field(default_factory=list)
    main: float = 0.0  # handing the tasks out and adding their results, while others run

    def seconds_on(self, threads: int) -> float:
        """If each task goes to the first free thread."""
        ends = [0.0] * threads
        for seconds in self.tasks:
            heapq.heapreplace(ends, ends[0] + seconds)
        return max(*ends, self.main, (sum(self.tasks) + self.main) / threads)


def profile(path: str) -> tuple[float, list[Step]]:
    """The CPU seconds in which the main thread works alone, and the parallel steps."""
    steps = []
    parallel_map = executor.Threads.map

    def timed_map(self, task, works):
        step = Step()
        steps.append(step)

        def timed(work):
            started = time.thread_time()
            result = task(work)
            step.tasks.append(time.thread_time() - started)
            return result

        started = time.thread_time()
        for result in parallel_map(self, timed, works):
            step.main = time.thread_time() - started
            yield result

    with patch.object(executor.Threads, "map", timed_map):
        started = time.thread_time()
        fit(path, 16)
        return time.thread_time() - started - sum(step.main for step in steps), steps


def gil_share(path: str) -> float:
    """Of py-spy's samples of running threads, but for imports, those in which that thread holds the GIL."""
    counts = []
    for only in (["--gil"], []):
        with tempfile.NamedTemporaryFile("r") as file:
            record = ["py-spy", "record", "-f", "raw", "-r", "400", "-o", file.name, *only]
            subprocess.run([*record, "--", sys.executable, __file__, path, "--once"], capture_output=True)
            stacks = [line.rsplit(" ", 1) for line in file if "importlib" not in line]
        counts.append(sum(int(count) for _, count in stacks))
    return counts[0] / counts[1]


def main(path: str) -> None:
    cores = len(os.sched_getaffinity(0))
    fit(path, cores)
    table("Threads", "Seconds", "Gain over one thread", "Gain over two")
    seconds = {n: min(fit(path, n) for _ in range(REPEATS)) for n in (1, 2, 4, 8, 16) if n <= max(cores, 2)}
    for threads, own in seconds.items():
        row(threads, f"{own:.2f}", f"{seconds[1] / own:.2f}", f"{seconds[2] / own:.2f}")

    serial, steps = profile(path)
    worked_out = {n: serial + sum(step.seconds_on(n) for step in steps) for n in (1, 2, 16)}
    table("Of the CPU time", "")
    row("In the main thread, with no task running", f"{serial / worked_out[1]:.1%}")
    row("In the main thread, in all", f"{(serial + sum(step.main for step in steps)) / worked_out[1]:.1%}")
    if shutil.which("py-spy"):
        row("Holding the GIL, in any thread", f"{gil_share(path):.1%}")
    gain = worked_out[2] / worked_out[16]
    row("The most that 16 threads could gain over 2, from the tasks' times", f"{gain:.1f}")


if __name__ == "__main__":
    if "--once" in sys.argv:
        fit(sys.argv[1], 1)
    else:
        main(sys.argv[1])
