"""A real Dask scheduler and real worker processes, on loopback only, for tests and benchmarks."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

DASK = [sys.executable, "-m", "dask"]
QUIETLY = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


class Loopback:
    def __init__(self, folder: Path, protocol: str = "tcp", env: dict[str, str] | None = None) -> None:
        self.file, self._protocol, self._env = folder / "scheduler.json", protocol, env or {}
        self._processes: list[subprocess.Popen[bytes]] = []
        self.file.unlink(missing_ok=True)

    def __enter__(self) -> "Loopback":
        self.scheduler = self._start(["scheduler", "--port", "0"], b"Scheduler at", {})
        while not self.file.exists() or not self.file.read_text().endswith("}"):
            time.sleep(0.05)
        self.address = json.loads(self.file.read_text())["address"]
        return self

    def add_worker(self, env: dict[str, str] | None = None) -> subprocess.Popen[bytes]:
        return self._start(["worker", "--nthreads", "1", "--no-nanny"], b"Registered to", env or {})

    def _start(self, arguments: list[str], ready: bytes, env: dict[str, str]) -> subprocess.Popen[bytes]:
        log = self.file.with_name(f"dask-{len(self._processes)}.log")
        arguments = [
            *DASK,
            *arguments,
            *QUIETLY,
            "--protocol",
            self._protocol,
            "--scheduler-file",
            str(self.file),
        ]
        with open(log, "wb") as messages:
            process = subprocess.Popen(
                arguments, stderr=messages, env=os.environ | self._env | env, cwd=self.file.parent
            )
        self._processes.append(process)
        while ready not in log.read_bytes():
            assert process.poll() is None, log.read_text()
            time.sleep(0.05)
        return process

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            process.kill()
            process.wait()
