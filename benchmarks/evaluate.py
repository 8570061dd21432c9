"""How evaluate gains from threads: python benchmarks/evaluate.py DESCRIPTORS [OPTIONS OF EVALUATE]

DESCRIPTORS is dense SIFT with labels, and the options default to `--folds 3`. It runs evaluate on one thread
and on all the cores, checks that the figures are the same, and prints Markdown. With three cores or more it
also runs on two threads. The share that holds the GIL needs py-spy.
"""

import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from timing import row, table, timed

CORES = sorted(os.sched_getaffinity(0))
START_UP = "importlib"


def on_one_core(words: list[str], folder: Path) -> tuple[float, str, float]:
    """The seconds, the output, and the share of the work that holds the GIL.

    Two samplers watch from the other cores, and neither stops the process.
    """
    started = time.perf_counter()
    pinned = ["taskset", "-c", str(CORES[0]), *words, "--threads", "1"]
    with subprocess.Popen(pinned, stdout=subprocess.PIPE, text=True) as process:
        time.sleep(0.3)  # until it is Python
        spy = ["taskset", "-c", ",".join(map(str, CORES[1:])), "py-spy", "record", "--nonblocking"]
        spy += ["--format", "raw", "--rate", "100", "--pid", str(process.pid)]
        samplers = [
            subprocess.Popen([*spy, *only, "-o", str(folder / name)], stdout=subprocess.DEVNULL)
            for name, only in {"gil": ["--gil"], "all": ["--idle"]}.items()
        ]
        printed = process.communicate()[0]
    seconds = time.perf_counter() - started
    if process.returncode or any(sampler.wait() for sampler in samplers):
        sys.exit(f"failed: {shlex.join(pinned)}")
    # The main thread is in every sample, busy or not, so its samples are the clock.
    return (
        seconds,
        printed,
        samples(folder / "gil", "") / samples(folder / "all", "_run (fvcli/cli/command.py"),
    )


def samples(path: Path, within: str) -> int:
    stacks = [line for line in path.read_text().splitlines() if within in line and START_UP not in line]
    return sum(int(stack.rpartition(" ")[2]) for stack in stacks)


def main(descriptors: str, *options: str) -> None:
    words = [sys.executable, "-m", "fvcli", "evaluate", descriptors, *(options or ["--folds", "3"]), "--json"]
    subprocess.run(["cat", descriptors], stdout=subprocess.DEVNULL, check=True)
    with tempfile.TemporaryDirectory() as folder:
        one, figures, held = on_one_core(words, Path(folder))
    table("Threads", "Seconds", "Gain over one", "Serial share, by Amdahl's law", "Share that holds the GIL")
    row(1, f"{one:.1f}", "", "", f"{held:.1%}")
    for threads in sorted({2, len(CORES)}):
        run = timed(f"{shlex.join(words)} --threads {threads}")
        if run.printed != figures:
            sys.exit(f"the figures of {threads} threads differ")
        serial = (threads * run.seconds / one - 1) / (threads - 1)
        row(threads, f"{run.seconds:.1f}", f"{one / run.seconds:.2f}", f"{serial:.1%}", "")


if __name__ == "__main__":
    main(*sys.argv[1:])
