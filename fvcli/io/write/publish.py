"""Outputs appear whole or not at all, and never in place of something that matters."""

from __future__ import annotations

import contextlib
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import IO

from fvcli.errors import FvError, UsageError
from fvcli.io.write.existing import Existing, Shape

COPY_BYTES = 1 << 20
TEXT_FORMATS = ("csv", "tsv", "libsvm", "json", "pairs", "txt")


@dataclass(frozen=True)
class Output:
    """Where a result goes. `publish` gives the file to write."""

    target: str
    format: str = "h5"
    force: bool = False
    kind: str = ""
    workspace: str | None = None  # a folder beside it for the temporary files
    last_check: Callable[[], None] | None = None  # may still refuse, once all is written
    # The temporary files that have names. Copies of an Output share the set.
    _unfinished: set[str] = field(default_factory=set, compare=False, repr=False)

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
        """Refuse now a place that would fail after the work, or that holds an input."""
        if self.target == "-":
            if self.format not in TEXT_FORMATS and sys.stdout.isatty():
                cause = f"-o - would write {self.format} to the terminal"
                raise UsageError(cause, "Pipe it, or name a file.")
            return
        if os.path.isdir(self.target) or self.target.endswith(os.sep):
            raise FvError(f"{self.target}: the output is a folder", "Name a file.")
        if self.is_stream:
            return
        if not os.access(self.folder, os.W_OK | os.X_OK) or not os.path.isdir(self.folder):
            cause = f"{self.target}: its folder is missing or read-only"
            raise FvError(cause, "Make the folder, or use another.")
        if os.path.exists(self.target) and is_input(self.target):
            raise FvError(f"{self.target}: the output is one of the inputs", "Choose another name with -o.")

    def check_replaceable(
        self, is_earlier: Callable[[Existing], bool] | None = None, shape: Shape | None = None
    ) -> None:
        """An output replaces only what could be an earlier output of the same kind.

        Most files record their kind. For those that do not, `is_earlier` judges by what they hold.
        """
        if self.force or self.is_stream or not os.path.exists(self.target):
            return
        if not os.path.getsize(self.target):  # as mktemp leaves it
            return
        found = Existing(self.target, shape)
        if found.kind == self.kind or (not found.kind and is_earlier and is_earlier(found)):
            return
        what = f"it is a {found.kind} file" if found.kind else "this file exists"
        cause = f"{self.target}: {what}, and is not an earlier {self.kind} output"
        raise FvError(cause, "Choose another name with -o, or replace it with --force.")

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Explain a failure of the disk inside."""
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
            if self.last_check:
                self.last_check()

    @contextlib.contextmanager
    def temporary(self) -> Iterator[IO[bytes]]:
        """A hidden file in its folder, which goes when the block ends."""
        stem = os.path.basename(os.path.realpath(self.target))[:50]
        path = os.path.join(self.folder, f".{stem}.{os.urandom(4).hex()}.part")
        self._unfinished.add(path)
        try:
            with open(path, "x+b") as file:
                yield file
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)
            self._unfinished.discard(path)

    def abandon(self) -> None:
        """Remove its temporary files at once: a signal is ending the process."""
        for path in list(self._unfinished):
            with contextlib.suppress(OSError):
                os.unlink(path)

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
        with self.temporary() as file:
            with contextlib.suppress(OSError):  # there may be no earlier file, or no modes here
                os.fchmod(file.fileno(), stat.S_IMODE(os.stat(target).st_mode))
            yield file
            file.flush()
            os.fsync(file.fileno())
            file.close()
            os.replace(file.name, target)


def append(file: IO[bytes], data: memoryview) -> None:
    """Write, and start the bytes on their way to the disk, so that the final sync has little to wait for."""
    start = file.tell() // COPY_BYTES * COPY_BYTES
    file.write(data)
    stop = file.tell() // COPY_BYTES * COPY_BYTES
    # Only whole megabytes: a page that is sent before it is full would be written twice.
    if hasattr(os, "posix_fadvise") and stop > start:
        os.posix_fadvise(file.fileno(), start, stop - start, os.POSIX_FADV_DONTNEED)
