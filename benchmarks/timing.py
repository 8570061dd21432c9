"""Timing whole processes, and printing the results as Markdown."""

import os
import shlex
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

OUTPUT = "out.h5"
# The peers free and allocate large temporaries all the time, and are up to twice as fast if glibc keeps the
# memory. The last setting finds the VLFeat that workloads.py built, if it did.
PEERS_BEST = "MALLOC_TRIM_THRESHOLD_=4000000000 MALLOC_MMAP_THRESHOLD_=4000000000 LD_LIBRARY_PATH=vlfeat"
# Settings that would hold back the peers' BLAS, or make every start compile Python again.
HINDRANCES = [
    "OPENBLAS_CORETYPE",
    "OPENBLAS_L2_SIZE",
    "OPENBLAS_NUM_THREADS",
    "OMP_NUM_THREADS",
    "PYTHONDONTWRITEBYTECODE",
]


class Run(NamedTuple):
    seconds: float
    megabytes: float
    printed: str

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.megabytes:.0f} MB"


def timed(line: str, warm: str | None = None) -> Run:
    """Run a shell line, after bringing the file `warm` into the page cache."""
    Path(OUTPUT).unlink(missing_ok=True)
    if warm:
        subprocess.run(["cat", warm], stdout=subprocess.DEVNULL, check=True)
    os.sync()
    environment = {name: value for name, value in os.environ.items() if name not in HINDRANCES}
    started = time.perf_counter()
    with subprocess.Popen(line, shell=True, stdout=subprocess.PIPE, text=True, env=environment) as process:
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    run = Run(time.perf_counter() - started, usage.ru_maxrss / 1024, printed)
    if status:
        sys.exit(f"failed: {line}")
    print(f"{run}: {line}", file=sys.stderr)
    return run


def median(runs: list[Run]) -> Run:
    seconds = statistics.median(run.seconds for run in runs)
    return Run(seconds, max(run.megabytes for run in runs), runs[0].printed)


def script(name: str) -> str:
    """The shell line that runs a script of this folder, at the peers' best settings."""
    return f"{PEERS_BEST} {shlex.join([sys.executable, str(Path(__file__).resolve().with_name(name))])}"


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def table(*titles: str) -> None:
    print()
    row(*titles)
    row(*["---"] * len(titles))
