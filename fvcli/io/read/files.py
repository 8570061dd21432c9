"""The files that one job reads."""

from __future__ import annotations

import os
import stat
import sys
from typing import NamedTuple

from fvcli.errors import FvError, UsageError
from fvcli.io.arrays import Container
from fvcli.io.containers import open_container, require_whole
from fvcli.io.source import MachineError, Source, Spool, reading


class Version(NamedTuple):
    """What tells a file from what it was before a write, or from another renamed over it."""

    inode: int
    size: int
    modified: int  # nanoseconds

    @classmethod
    def of(cls, status: os.stat_result) -> Version:
        return cls(status.st_ino, status.st_size, status.st_mtime_ns)


def _status(name: str) -> os.stat_result:
    try:
        return os.fstat(0) if name == "-" else os.stat(name)
    except OSError as error:
        if not os.path.islink(name):
            raise
        remedy = "Restore its target, or remove the link."
        raise FvError(f"it is a dead link to {os.readlink(name)}", remedy) from error


class Files:
    """Finds a job's inputs, keeps its spooled pipes alive, and knows every file that it has read."""

    def __init__(self, threads: int = 1) -> None:
        self._threads = threads
        self._pipes: dict[str, Spool] = {}
        self._identities: set[tuple[int, int]] = set()  # device and inode
        self._versions: dict[str, Version] = {}  # by path, as each was first found
        self.linked: dict[Source, None] = {}  # in order: the files that inputs draw their arrays from

    def find(self, name: str, as_input: bool = True) -> Source:
        """The file at `name`. Pipes, and `-` for standard input, are spooled."""
        if name in self._pipes:
            return self._pipes[name].source
        if name == "-" and (sys.stdin is None or sys.stdin.isatty()):
            raise UsageError("- reads standard input, which is a terminal", "Pipe a file in, or name one.")
        with reading(name):
            status = _status(name)
            if as_input:
                self._identities.add((status.st_dev, status.st_ino))
            if name != "-" and stat.S_ISREG(status.st_mode):
                path = name if os.path.isabs(name) else os.path.join(os.getcwd(), name)
                if as_input:
                    self._versions.setdefault(path, Version.of(status))
                return Source(name, path, status.st_size, status.st_mtime_ns, threads=self._threads)
            with open(0 if name == "-" else name, "rb", closefd=name != "-") as stream:
                self._pipes[name] = Spool("stdin" if name == "-" else name).fill(stream)
            return self._pipes[name].source

    def open_whole(self, name: str) -> Container:
        """The file at `name`, which must not be a mere shard of a result."""
        source = self.find(name)
        with reading(source.name):
            container = open_container(source)
            require_whole(container)
        return container

    def find_linked(self, container: Container) -> list[Source]:
        """The other files in which the arrays that `container` has listed so far lie."""
        sources = [self.find(path) for path in sorted(container.linked)]
        self.linked.update(dict.fromkeys(sources))
        return sources

    def version(self, source: Source) -> tuple[str, Version | None]:
        return source.path, self._versions.get(source.path)

    def require_unchanged(self) -> None:
        """Stop if any input is no longer the file that was found."""
        for path, version in self._versions.items():
            if not os.path.exists(path) or Version.of(os.stat(path)) != version:
                cause = f"{path} changed while the job ran"
                raise MachineError(cause, "Nothing was written. Run it again once the file is settled.")

    def includes(self, path: str) -> bool:
        """Whether the existing file at `path` is an input, under that name or any other."""
        status = os.stat(path)
        return (status.st_dev, status.st_ino) in self._identities
