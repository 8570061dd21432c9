"""Outputs appear whole or not at all, and never in place of something that matters."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO

import h5py

from fvcli.errors import FvError, UsageError

COPY_BYTES = 1 << 20
TEXT_FORMATS = ("csv", "tsv", "libsvm", "json")

# Temporary files with names, which a signal handler removes before the process ends.
unfinished: set[str] = set()


@dataclass(frozen=True)
class Output:
    target: str
    format: str = "h5"
    force: bool = False
    kind: str = ""
    workspace: str | None = None  # a folder beside it for the temporary files

    @property
    def is_stream(self) -> bool:
        if self.target in ("-", "/dev/stdout", "/dev/stderr") or self.target.startswith("/dev/fd/"):
            return True
        return os.path.exists(self.target) and not os.path.isfile(self.target)

    @property
    def folder(self) -> str:
        """Where its temporary files go: beside it, so that a rename publishes it."""
        if self.is_stream:
            return tempfile.gettempdir()
        return self.workspace or os.path.dirname(os.path.realpath(self.target))

    def check(self, is_input: Callable[[str], bool]) -> None:
        """Refuse now what would fail, or destroy something, after the work."""
        if self.target == "-":
            if self.format not in TEXT_FORMATS and sys.stdout.isatty():
                raise UsageError(
                    f"-o - would write {self.format} to the terminal", "Pipe it, or name a file."
                )
            return
        if os.path.isdir(self.target) or self.target.endswith(os.sep):
            raise FvError(f"{self.target}: the output is a folder", "Name a file.")
        if self.is_stream:
            return
        if not os.access(self.folder, os.W_OK | os.X_OK) or not os.path.isdir(self.folder):
            raise FvError(
                f"{self.target}: its folder is missing or read-only", "Make the folder, or use another."
            )
        if not os.path.exists(self.target):
            return
        if is_input(self.target):
            raise FvError(f"{self.target}: the output is one of the inputs", "Choose another name with -o.")
        self.check_replaceable()

    def check_replaceable(self) -> None:
        if not self.force and h5py.is_hdf5(self.target) and _kind(self.target) != self.kind:
            cause = f"{self.target}: this HDF5 file is not an earlier {self.kind} output"
            raise FvError(cause, "Choose another name, or replace it with --force.")

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            raise
        except OSError as error:
            spooled = f" (it is spooled in {self.folder})" if self.is_stream else ""
            cause = f"{self.target}: cannot write it{spooled}: {error.strerror or error}"
            raise FvError(cause, "Nothing was replaced. Make room, or write elsewhere.") from error

    @contextlib.contextmanager
    def publish(self) -> Iterator[IO[bytes]]:
        """A seekable file that becomes the output if the block ends well."""
        with self.writing(), self._to_stream() if self.is_stream else self._to_file() as file:
            yield file

    @contextlib.contextmanager
    def _to_stream(self) -> Iterator[IO[bytes]]:
        with tempfile.TemporaryFile() as spool:
            yield spool
            spool.seek(0)
            with open(1 if self.target == "-" else self.target, "ab", closefd=self.target != "-") as stream:
                shutil.copyfileobj(spool, stream, COPY_BYTES)

    @contextlib.contextmanager
    def _to_file(self) -> Iterator[IO[bytes]]:
        target = os.path.realpath(self.target)  # through a link, not over it
        partial = os.path.join(self.folder, f".{os.path.basename(target)[:50]}.{os.urandom(4).hex()}.part")
        unfinished.add(partial)
        try:
            with open(partial, "x+b") as file:
                with contextlib.suppress(OSError):  # there may be no earlier file, or no modes here
                    os.fchmod(file.fileno(), stat.S_IMODE(os.stat(target).st_mode))
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, target)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(partial)
            unfinished.discard(partial)


def _kind(path: str) -> str | None:
    try:
        with h5py.File(path, "r", locking=False) as file:
            return file.attrs.get("fvcli_kind")
    except OSError:
        return None


def append(file: IO[bytes], data: memoryview) -> None:
    """Write, and start the bytes on their way to the disk, so that the final sync has little to wait for."""
    start = file.tell()
    file.write(data)
    if hasattr(os, "posix_fadvise") and data.nbytes >= COPY_BYTES:
        os.posix_fadvise(file.fileno(), start, data.nbytes, os.POSIX_FADV_DONTNEED)
