"""Input files: finding them, spooling pipes, and explaining why one cannot be read."""

from __future__ import annotations

import errno
import os
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

from fvcli.errors import FvError, located

COPY_BYTES = 1 << 20
DAMAGED = "Copy it again, or make it again."


@dataclass(frozen=True)
class Columns:
    """Which columns of a text table hold what."""

    values: tuple[str, ...] = ()
    label: str | None = None
    weight: str | None = None


@dataclass(frozen=True, slots=True)
class Source:
    """A file that can be opened again, by any thread or worker."""

    name: str  # as the user knows it
    path: str
    size: int
    modified: int = 0
    columns: Columns = Columns()

    @property
    def spooled(self) -> bool:
        return self.path.startswith("/dev/fd/")

    def open(self) -> IO[bytes]:
        file = open(self.path, "rb")  # noqa: SIM115 (the caller closes it)
        file.seek(0)  # on some systems /dev/fd shares the spool's position
        return file


class Spool:
    """An unlinked file in TMPDIR, which goes when this object does."""

    def __init__(self, name: str) -> None:
        self.name, self.size = name, 0
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def write(self, data: bytes) -> None:
        try:
            while data:
                written = os.pwrite(self._file.fileno(), data, self.size)
                self.size, data = self.size + written, data[written:]
        except OSError as error:
            cause = f"cannot spool to {tempfile.gettempdir()}: {error.strerror}"
            raise FvError(cause, "Point TMPDIR at a disk with more room.") from error

    def fill(self, stream: IO[bytes]) -> Spool:
        while data := stream.read(COPY_BYTES):
            self.write(data)
        return self

    @property
    def source(self) -> Source:
        return Source(self.name, f"/dev/fd/{self._file.fileno()}", self.size)


@contextmanager
def explained() -> Iterator[None]:
    """Turn whatever a parser raises on a bad file into a message."""
    try:
        yield
    except (FvError, MemoryError):
        raise
    except UnicodeError as error:
        raise FvError("it holds text that is not UTF-8", "Save it as UTF-8.") from error
    except Exception as error:
        code = error.errno if isinstance(error, OSError) else None
        if code in (errno.ENOENT, errno.EACCES, errno.EISDIR, errno.ENOTDIR, errno.ELOOP, errno.EMFILE):
            raise FvError(os.strerror(code), "Check the path and its permissions.") from error
        raise FvError(f"it is truncated or corrupt ({str(error)[:200]})", DAMAGED) from error


@contextmanager
def reading(name: str) -> Iterator[None]:
    with located(name), explained():
        yield
