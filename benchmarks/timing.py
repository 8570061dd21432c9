"""Timing whole processes."""

import os
import shlex
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

OUTPUT = "out.h5"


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
    started = time.perf_counter()
    with subprocess.Popen(line, shell=True, stdout=subprocess.PIPE, text=True) as process:
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    run = Run(time.perf_counter() - started, usage.ru_maxrss / 1024, printed)
    if status:
        sys.exit(f"failed: {line}")
    print(f"{run}: {line}", file=sys.stderr)
    return run


def median(runs: list[Run]) -> Run:
    return Run(
        statistics.median(run.seconds for run in runs), max(run.megabytes for run in runs), runs[0].printed
    )


def script(name: str) -> str:
    return shlex.join([sys.executable, str(Path(__file__).with_name(name))])
