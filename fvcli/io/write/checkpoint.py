"""The folder OUTPUT.resume, in which a job keeps what it would not want to do again.

It holds a lock, a state (JSON and named arrays), and perhaps the rows of the result so far. Nothing in it is
believed: the state ends in a hash of itself and of its job, and it records the rows' length and checksum.
"""

from __future__ import annotations

import hashlib
import json
import logging
import os
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy_format

from fvcli.errors import FvError, UsageError
from fvcli.io.write.locks import open_or_create, take_lock
from fvcli.io.write.publish import COPY_BYTES, Output
from fvcli.io.write.scratch import Journal

log = logging.getLogger("fvcli")
# The only files that are ever removed from the folder, besides the lock.
OURS = re.compile(r"[0-9a-f]{16}\.(state|rows|h5|json)|\..*\.part")
HASH_BYTES = hashlib.sha256().digest_size
MIN_INTERVAL = 0.1  # seconds between saves
WORK_PER_SAVE = 30  # times as long as the last save took, so that saving costs about 3%


class Saved(NamedTuple):
    state: dict[str, Any]
    arrays: dict[str, np.ndarray]


class Checkpoint:
    """One live job's hold on the folder. `key` is a fingerprint of all that shapes the job's result."""

    def __init__(self, output: Output, key: str) -> None:
        if output.is_stream:
            raise UsageError("--resume needs an output file, beside which to keep its checkpoint")
        self._folder = f"{os.path.realpath(output.target)}.resume"
        self._key = key
        self._journal: Journal | None = None
        self._next_save = time.monotonic() + MIN_INTERVAL
        # What a killed job leaves half written then lies in the folder, where the next job clears it away.
        self.output = replace(output, workspace=self._folder)
        with output.writing():
            self._lock = self._take_lock()
            stale = [name for name in self._files() if not name.startswith(key)]
            if any(not name.endswith(".part") for name in stale):
                log.warning("the inputs or options have changed, so the checkpoint is dropped")
            self._remove(stale)

    def due(self) -> bool:
        """Whether enough work has been done since the last save to be worth another."""
        return time.monotonic() >= self._next_save

    def save(self, state: Mapping[str, Any], arrays: Mapping[str, np.ndarray] | None = None) -> None:
        """`state` is anything that JSON holds, infinities included. Numbers come back bit for bit."""
        started = time.monotonic()
        arrays = arrays or {}
        with self.output.writing():
            # The state must never speak of rows that are not yet on the disk.
            rows = self._journal.sync() if self._journal else None
        head = {"state": state, "arrays": list(arrays), "rows": rows}
        with replace(self.output, target=self._path("state"), format="state", kind="").publish() as file:
            file.write(json.dumps(head, default=lambda value: value.tolist()).encode() + b"\n")
            for array in arrays.values():
                npy_format.write_array(file, np.asarray(array), allow_pickle=False)
            file.write(self._hash(file, length=file.tell()))
        now = time.monotonic()
        self._next_save = now + max(MIN_INTERVAL, WORK_PER_SAVE * (now - started))

    def load(self) -> Saved | None:
        """What this job last saved. None if it saved nothing, or if that is no longer whole."""
        if not os.path.exists(self._path("state")):
            return None
        saved = self._read()
        if not saved:
            log.warning("the checkpoint in %s is damaged, so the job starts again", self._folder)
            os.unlink(self._path("state"))
        return saved

    def journal(self, width: int, dtype: np.dtype) -> Journal:
        """The result's rows, which are saved with the state. Ask for it first: `load` brings them back."""
        with self.output.writing():
            self._journal = Journal(open_or_create(self._path("rows")), width, dtype)
        return self._journal

    def close(self, finished: bool) -> None:
        """Let go of the folder. It stays only if it holds the state of an unfinished job."""
        if self._journal:
            self._journal.file.close()
        if finished or not os.path.exists(self._path("state")):
            with suppress(OSError):  # the user may have put files there, or removed it
                self._remove([*self._files(), "lock"])
                self._lock.close()  # NFS keeps a name for a file that is open
                os.rmdir(self._folder)
        self._lock.close()

    def _take_lock(self) -> IO[bytes]:
        """On a file system that has no locks, the checksums catch a second job."""
        try:
            return take_lock(os.path.join(self._folder, "lock"), wait=False)
        except BlockingIOError:
            cause = f"{self.output.target}: another job is running with its checkpoint"
            raise FvError(cause, "Wait for that job or end it, or choose another output.") from None

    def _read(self) -> Saved | None:
        with open(self._path("state"), "rb") as file:
            length = os.fstat(file.fileno()).st_size - HASH_BYTES
            if length <= 0 or self._hash(file, length) != file.read():
                return None
            file.seek(0)
            head = json.loads(file.readline())
            arrays = {name: npy_format.read_array(file, allow_pickle=False) for name in head["arrays"]}
        if self._journal and not self._journal.restore(*head["rows"]):
            return None
        return Saved(head["state"], arrays)

    def _hash(self, file: IO[bytes], length: int) -> bytes:
        """Of the job's key and the file's first `length` bytes, after which it leaves the file."""
        hashed = hashlib.sha256(self._key.encode())
        file.seek(0)
        for start in range(0, length, COPY_BYTES):
            hashed.update(file.read(min(COPY_BYTES, length - start)))
        return hashed.digest()

    def _path(self, suffix: str) -> str:
        return os.path.join(self._folder, f"{self._key}.{suffix}")

    def _files(self) -> list[str]:
        return sorted(filter(OURS.fullmatch, os.listdir(self._folder)))

    def _remove(self, names: list[str]) -> None:
        for name in names:
            os.unlink(os.path.join(self._folder, name))
