"""An input file, a spool for one that cannot be opened twice, and whose fault it is when reading fails."""

from __future__ import annotations

import csv
import errno
import os
import re
import tempfile
import traceback
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import IO

from fvcli.errors import FvError, located

COPY_BYTES = 1 << 20
DAMAGED = "Copy it again, or make it again."
# The libraries that parse files. On a damaged one they raise errors of almost any type.
PARSERS = (
    "h5py",
    "zipfile",
    "gzip",
    "json",
    "numpy.lib",
    "scipy.sparse",
    "torch",
    "PIL",
    "pyarrow",
    "flowio",
    "anndata",
)
PATH_ERRORS = (errno.ENOENT, errno.EACCES, errno.EISDIR, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)
# The machine has run out of something, or a disk or a network file system has failed.
MACHINE_ERRORS = (
    *(errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOSPC, errno.EDQUOT),
    *(
        errno.EIO,
        errno.ESTALE,
        errno.ETIMEDOUT,
        errno.ENOTCONN,
        errno.ESHUTDOWN,
        errno.EHOSTDOWN,
        errno.EAGAIN,
    ),
)


class MachineError(FvError):
    """Reading failed through no fault of the item, so skipping the item would lose sound data."""


@dataclass(frozen=True)
class Columns:
    """What the user said of a table's columns. A column is a name, or a number from 0."""

    values: tuple[str, ...] = ()
    roles: tuple[tuple[str, str], ...] = ()  # such as ("labels", "species")
    group_hint: str | None = None  # the column of groups, which may be here or in the label table
    weight: str | None = None
    header_line: int | None = None  # from 1, or 0 for no header

    @property
    def named(self) -> list[str]:
        others = filter(None, (self.group_hint, self.weight))
        return [*self.values, *(name for _, name in self.roles), *others]


@dataclass(frozen=True, slots=True)
class Source:
    """One version of a file, which any thread or worker can open again."""

    name: str  # as the user knows it
    path: str
    size: int
    modified: int = 0  # in nanoseconds; 0 for a spool
    columns: Columns = Columns()
    threads: int = field(default=1, compare=False)  # that may parse it

    @classmethod
    def at(cls, path: str) -> Source:
        status = os.stat(path)
        return cls(path, os.path.join(os.getcwd(), path), status.st_size, status.st_mtime_ns)

    @property
    def spooled(self) -> bool:
        return self.path.startswith("/dev/fd/")

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with open(self.path, "rb") as file:
            self.require_unchanged(os.fstat(file.fileno()))
            file.seek(0)  # on some systems /dev/fd shares the spool's position
            yield file

    def require_unchanged(self, status: os.stat_result) -> None:
        if self.modified and (status.st_size, status.st_mtime_ns) != (self.size, self.modified):
            raise MachineError(
                f"{self.name} changed while the job ran", "Run it again once the file is settled."
            )


class Spool:
    """An unlinked file in TMPDIR, which goes when this object does."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.size = 0
        with _spooling():
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (closed with this object)
        weakref.finalize(self, self._file.close)

    def write(self, data: bytes | memoryview, position: int | None = None) -> None:
        """At `position`, or else at the end."""
        position = self.size if position is None else position
        with _spooling():
            while len(data):
                written = os.pwrite(self._file.fileno(), data, position)
                position += written
                data = data[written:]
        self.size = max(self.size, position)

    def fill(self, stream: IO[bytes]) -> Spool:
        while data := stream.read(COPY_BYTES):
            self.write(data)
        return self

    @property
    def source(self) -> Source:
        return Source(self.name, f"/dev/fd/{self._file.fileno()}", self.size)


@contextmanager
def _spooling() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = f"cannot spool to {tempfile.gettempdir()}: {error.strerror}"
        raise MachineError(cause, "Point TMPDIR at a disk with more room.") from error


def _machine_error(code: int) -> MachineError:
    return MachineError(os.strerror(code), "Check this machine's limits and disks.")


def corrupt(detail: object) -> FvError:
    """The error for a file that says something impossible, unless the `detail` shows that the disk failed."""
    quoted = re.search(r"(?:errno = |\[Errno )(\d+)", str(detail))  # HDF5 tells it only in its message
    if quoted and int(quoted[1]) in MACHINE_ERRORS:
        return _machine_error(int(quoted[1]))
    return FvError(f"it is truncated or corrupt ({str(detail)[:200]})", DAMAGED)


@contextmanager
def explained() -> Iterator[None]:
    """Blame the file for what the system or a parser raises. An error in fvcli's own code passes through."""
    try:
        yield
    except (FvError, MemoryError):
        raise
    except UnicodeError as error:
        raise FvError("it holds text that is not UTF-8", "Save it as UTF-8.") from error
    except (OSError, csv.Error) as error:
        code = getattr(error, "errno", 0)
        if code in PATH_ERRORS:
            raise FvError(os.strerror(code), "Check the path and its permissions.") from error
        if code in MACHINE_ERRORS:
            raise _machine_error(code) from error
        raise corrupt(error) from error
    except Exception as error:
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
        if any(module.startswith(PARSERS) for module in modules):
            raise corrupt(error) from error
        raise


@contextmanager
def reading(name: str) -> Iterator[None]:
    with located(name), explained():
        yield
