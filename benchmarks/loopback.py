"""A real Dask scheduler and real worker processes, on loopback only, for tests and benchmarks."""

import importlib
import json
import multiprocessing
import os
import time
from multiprocessing.process import BaseProcess
from pathlib import Path

QUIETLY = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
# Importing Dask takes most of a process's start, so they are all forked from one that has done it.
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["numpy", "distributed.cli.dask_scheduler", "distributed.cli.dask_worker"])


class Loopback:
    def __init__(self, folder: Path, protocol: str = "tcp", env: dict[str, str] | None = None) -> None:
        self.file = folder / "scheduler.json"
        self._protocol = protocol
        self._env = env or {}
        self._processes: list[BaseProcess] = []
        self.file.unlink(missing_ok=True)

    def __enter__(self) -> "Loopback":
        self.scheduler = self._start("scheduler", ["--port", "0"], b"Scheduler at", {}, "")
        while not self.file.exists() or not self.file.read_text().endswith("}"):
            time.sleep(0.02)
        self.address = json.loads(self.file.read_text())["address"]
        return self

    def add_worker(self, env: dict[str, str] | None = None, first: str = "") -> BaseProcess:
        """It runs the code `first` as it starts."""
        return self._start("worker", ["--nthreads", "1", "--no-nanny"], b"Registered to", env or {}, first)

    def _start(
        self, role: str, arguments: list[str], ready: bytes, env: dict[str, str], first: str
    ) -> BaseProcess:
        log = self.file.with_name(f"dask-{len(self._processes)}.log")
        log.write_bytes(b"")
        arguments = [*arguments, *QUIETLY, "--protocol", self._protocol, "--scheduler-file", str(self.file)]
        process = FORKS.Process(target=_serve, args=(role, arguments, log, self._env | env, first))
        process.start()
        self._processes.append(process)
        while ready not in log.read_bytes():
            assert process.is_alive(), log.read_text()
            time.sleep(0.02)
        return process

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            process.kill()
            process.join()


def _serve(role: str, arguments: list[str], log: Path, env: dict[str, str], first: str) -> None:
    """As `dask scheduler` or `dask worker` would."""
    import dask

    os.chdir(log.parent)
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), 2)
    os.environ.update(env)
    dask.config.refresh()
    exec(first, {})
    importlib.import_module(f"distributed.cli.dask_{role}").main(arguments)
