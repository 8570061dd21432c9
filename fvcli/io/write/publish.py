"""Outputs appear whole or not at all, and never in place of something that matters.

What becomes of a file that already has the output's name:

    an input                                            the job is refused
    another kind of file, by what it records            the job is refused
    an output that is just as fvcli wrote it            it is replaced
    anything else                                       it is set aside, as NAME.~1~
"""

from __future__ import annotations

import filecmp
import logging
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from typing import IO

from fvcli.errors import FvError, UsageError
from fvcli.io.write.draft import Draft
from fvcli.io.write.locks import has_writer, take_lock
from fvcli.io.write.marks import MARKED_FORMATS, recorded_kind
from fvcli.io.write.proof import Receipt, is_untouched, seal

log = logging.getLogger("fvcli")
COPY_BYTES = 1 << 20
TEXT_FORMATS = ("csv", "tsv", "libsvm", "json", "pairs", "txt")
HDF5_FORMATS = ("h5", "hloc")


@dataclass(frozen=True)
class Output:
    """Where a result goes. `publish` gives the file to write."""

    target: str
    format: str = "h5"
    force: bool = False
    kind: str = ""  # empty for a working file, which has no receipt and replaces whatever is there
    threads: int = 1
    workspace: str | None = None  # a folder beside it for the temporary files
    last_check: Callable[[], None] | None = None  # may still refuse, once all is written
    inputs: str = ""  # these two go into its receipt
    versions: str = ""
    same_inputs_only: bool = False  # whether it may replace only a result of its own `inputs`
    option: str = "-o"  # that names it
    # For an update in place: given the new file's path, it refuses if that lacks some of the old one.
    require_superset: Callable[[str], None] | None = None
    # The temporary files that have names. Copies of an Output share the set.
    _unfinished: set[str] = field(default_factory=set, compare=False, repr=False)

    @property
    def is_stream(self) -> bool:
        if self.target in ("-", "/dev/stdout", "/dev/stderr") or self.target.startswith("/dev/fd/"):
            return True
        return os.path.exists(self.target) and not os.path.isfile(self.target)

    @property
    def rename_or_force(self) -> str:
        """The remedy for a name that is taken."""
        return f"Choose another name with {self.option}, or replace it with --force."

    @property
    def place(self) -> str:
        """The same for any two names of one file."""
        return os.path.realpath("/dev/stdout" if self.target == "-" else self.target)

    @property
    def is_taken(self) -> bool:
        """Whether a file has its name. An empty one, as mktemp leaves, does not count."""
        return not self.is_stream and os.path.exists(self.target) and os.path.getsize(self.target) > 0

    @property
    def is_taken_by_other_inputs(self) -> bool:
        receipt = Receipt.of(self.target)
        return bool(receipt and receipt.inputs != self.inputs)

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
                cause = f"{self.option} - would write {self.format} to the terminal"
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
            remedy = f"Choose another name with {self.option}."
            raise FvError(f"{self.target}: the output is one of the inputs", remedy)

    def check_replaceable(self) -> None:
        """Refuse a name that is taken by a file which cannot be an earlier version of this result."""
        if self.force or not self.kind or not self.is_taken:
            return
        with self.writing():
            receipt = Receipt.of(self.target)
            kind = recorded_kind(self.target) or (receipt and receipt.kind)
        if kind != self.kind and (kind or self.format in MARKED_FORMATS):
            what = f"it is a {kind} file" if kind else "this file exists"
            cause = f"{self.target}: {what}, and is not an earlier {self.kind} output"
            raise FvError(cause, self.rename_or_force)
        if self.same_inputs_only and self.is_taken_by_other_inputs:
            raise FvError(f"{self.target}: it holds the result of other inputs", self.rename_or_force)

    @contextmanager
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

    @contextmanager
    def publish(self) -> Iterator[Draft]:
        """A seekable file that becomes the output if the block ends well."""
        with self.writing(), self._to_stream() if self.is_stream else self._to_file() as draft:
            yield draft

    @contextmanager
    def temporary(self) -> Iterator[IO[bytes]]:
        """A hidden file in its folder, which goes when the block ends."""
        with self._temporary_path() as path, open(path, "x+b") as file:
            yield file

    def abandon(self) -> None:
        """Remove its temporary files at once: a signal is ending the process."""
        for path in list(self._unfinished):
            with suppress(OSError):
                os.unlink(path)

    def _temporary_path(self) -> AbstractContextManager[str]:
        return self._removed_afterwards(self._hidden(self.folder, f"{os.urandom(4).hex()}.part"))

    @contextmanager
    def _removed_afterwards(self, path: str) -> Iterator[str]:
        self._unfinished.add(path)
        try:
            yield path
        finally:
            with suppress(FileNotFoundError):
                os.unlink(path)
            self._unfinished.discard(path)

    def _hidden(self, folder: str, ending: str) -> str:
        stem = os.path.basename(os.path.realpath(self.target))[:50]  # a name has a greatest length
        return os.path.join(folder, f".{stem}.{ending}")

    @contextmanager
    def _to_stream(self) -> Iterator[Draft]:
        with tempfile.TemporaryFile() as spool:
            with Draft(spool.fileno(), self.threads) as draft:
                yield draft
                self._finish(draft)
            if self.last_check:
                self.last_check()
            spool.seek(0)
            with open(1 if self.target == "-" else self.target, "ab", closefd=self.target != "-") as stream:
                shutil.copyfileobj(spool, stream, COPY_BYTES)

    @contextmanager
    def _to_file(self) -> Iterator[Draft]:
        target = os.path.realpath(self.target)  # through a link, not over it
        with self._temporary_path() as path:
            with Draft(path, self.threads) as draft:
                with suppress(OSError):  # there may be no earlier file, or no modes here
                    os.fchmod(draft.fileno(), stat.S_IMODE(os.stat(target).st_mode))
                yield draft
                checksum = self._finish(draft)
                os.fsync(draft.fileno())
            if self.kind:
                self._replace(target, path, checksum)
                return
            if self.last_check:
                self.last_check()
            os.replace(path, target)

    def _finish(self, draft: Draft) -> str:
        checksum = draft.finish()
        if self.format in HDF5_FORMATS:
            draft.write(seal(checksum))
            draft.flush()
        return checksum

    def _replace(self, target: str, new: str, checksum: str) -> None:
        status = os.stat(new)
        receipt = Receipt(self.kind, checksum, status.st_size, status.st_mtime_ns, self.inputs, self.versions)
        # Without the lock, two jobs could both find the old file in place, and one's result would be lost.
        with self._lock(os.path.dirname(target)):
            keep = self.is_taken and self._must_keep(new)
            # These come after that, which may read a long file.
            if self.last_check:
                self.last_check()
            self.check_replaceable()
            if keep:
                self._set_aside(target)
            os.replace(new, target)
            receipt.attach(target)

    @contextmanager
    def _lock(self, folder: str) -> Iterator[None]:
        path = self._hidden(folder, "lock")
        with take_lock(path, wait=True), self._removed_afterwards(path):
            yield

    def _must_keep(self, new: str) -> bool:
        """Whether the file that has the name may hold something that would be lost."""
        is_open = has_writer(self.target)
        if self.require_superset:
            if is_open:
                raise FvError(f"{self.target}: another program has it open for writing", "Close it there.")
            if not is_untouched(self.target, self.threads):
                self.require_superset(new)
            return False
        if self.force:
            return False
        if is_open:
            return True
        of_unknown_inputs = self.same_inputs_only and not Receipt.of(self.target)
        if not of_unknown_inputs and is_untouched(self.target, self.threads):
            return False
        return not filecmp.cmp(self.target, new, shallow=False)

    def _set_aside(self, target: str) -> None:
        """Under the name that `cp --backup` would give it, which no pattern such as *.h5 matches."""
        kept = next(path for number in count(1) if not os.path.lexists(path := f"{target}.~{number}~"))
        os.rename(target, kept)
        remark = "%s: nothing proves that the file of this name was an unchanged output, so it is kept as %s"
        log.warning(remark, self.target, os.path.relpath(kept))
