"""The folder OUTPUT.resume, in which a job keeps what it would not want to do again."""

from __future__ import annotations

import json
import logging
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import IO, Any

from fvcli import __version__
from fvcli.containers.files import Files
from fvcli.core.mixture import digest
from fvcli.core.model import Model
from fvcli.errors import UsageError
from fvcli.inputs.catalog import Catalog
from fvcli.kinds.model import load_model, save_model
from fvcli.output.publish import Output
from fvcli.output.records import write_json

log = logging.getLogger("fvcli")
OURS = re.compile(r"[0-9a-f]{16}\.(h5|json|rows)|\..*\.part")
LEAST_INTERVAL = 0.1  # seconds
WORK_PER_SAVE = 30  # times as long as the last save took


class Checkpoint:
    """Its files are named by `key`, a fingerprint of the job, so that another job's are never taken."""

    def __init__(self, output: Output, key: str) -> None:
        if output.is_stream:
            raise UsageError("--resume needs an output file, beside which to keep its checkpoint")
        self._folder, self._key = f"{os.path.realpath(output.target)}.resume", key
        self.output = replace(output, workspace=self._folder)
        self._next_save = time.monotonic() + LEAST_INTERVAL
        with output.writing():
            os.makedirs(self._folder, exist_ok=True)
            stale = [name for name in self._files() if not name.startswith(key)]
            if any(not name.endswith(".part") for name in stale):
                log.warning("the inputs or options have changed, so the checkpoint is dropped")
            self._remove(stale)

    @classmethod
    def of(cls, output: Output, catalog: Catalog, *settings: object) -> Checkpoint:
        """For the job that `catalog` and `settings` define."""
        for source in catalog.sources:
            if source.spooled:
                raise UsageError(f"--resume needs files, and {source.name} is a pipe")
        files = [(source.path, source.size, source.modified) for source in catalog.sources]
        return cls(output, digest(__version__, files, catalog.fingerprint(), *settings))

    def due(self) -> bool:
        return time.monotonic() >= self._next_save

    def model(self) -> Model | None:
        if not os.path.exists(self._path("h5")):
            return None
        model = load_model(Files(), self._path("h5"))
        log.info("resuming after iteration %d", len(model.history))
        return model

    def save_model(self, model: Model) -> None:
        with self._saving():
            save_model(Output(self._path("h5")), model)

    def state(self) -> dict[str, Any] | None:
        if not (os.path.exists(self._path("json")) and os.path.exists(self._path("rows"))):
            return None
        with open(self._path("json"), "rb") as file:
            return json.load(file)

    def rows_file(self) -> IO[bytes]:
        return open(os.open(self._path("rows"), os.O_RDWR | os.O_CREAT, 0o666), "r+b")

    def save_state(self, rows: IO[bytes], state: dict[str, Any]) -> None:
        with self._saving():
            os.fsync(rows.fileno())  # the state must never speak of rows that are not on the disk
            write_json(Output(self._path("json")), state)

    def finish(self) -> None:
        self._remove(self._files())
        if not os.listdir(self._folder):
            os.rmdir(self._folder)

    @contextmanager
    def _saving(self) -> Iterator[None]:
        started = time.monotonic()
        yield
        now = time.monotonic()
        self._next_save = now + max(LEAST_INTERVAL, WORK_PER_SAVE * (now - started))

    def _path(self, suffix: str) -> str:
        return os.path.join(self._folder, f"{self._key}.{suffix}")

    def _files(self) -> list[str]:
        return sorted(filter(OURS.fullmatch, os.listdir(self._folder)))

    def _remove(self, names: list[str]) -> None:
        for name in names:
            os.unlink(os.path.join(self._folder, name))
