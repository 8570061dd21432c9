"""A Job: one run's inputs, output, machine and checkpoint."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from types import TracebackType

from fvcli import __version__
from fvcli.digest import digest
from fvcli.engine.executor import Machine
from fvcli.errors import UsageError
from fvcli.io.containers import close_all
from fvcli.io.kinds import KINDS
from fvcli.io.read.catalog import Catalog
from fvcli.io.read.files import Files
from fvcli.io.read.opening import InputOptions, open_catalog
from fvcli.io.shards import Shard
from fvcli.io.source import Source
from fvcli.io.write.checkpoint import Checkpoint
from fvcli.io.write.existing import Shape
from fvcli.io.write.publish import Output


class Job:
    """The context in which a command runs. The command opens its inputs, calls `start`, and works.

    The job sees to it that the output replaces nothing that matters, that all of the result comes from one
    version of the inputs, and that the checkpoint goes once the result is whole.
    """

    def __init__(
        self,
        output: Output,
        machine: Machine | None = None,
        shard: Shard | None = None,
        resume: bool = False,
        files: Files | None = None,
    ) -> None:
        self.files = files or Files()
        self.machine = machine or Machine()
        self.shard = shard
        self.format = output.format
        self.checkpoint: Checkpoint | None = None
        self._output = output
        self._resume = resume
        self._shape: Shape | None = None
        self._may_replace_input = False
        self._sources: list[Source] = []  # of the descriptors

    def catalog(self, arguments: Sequence[str], options: InputOptions, row_labels: bool = False) -> Catalog:
        catalog = open_catalog(self.files, arguments, options, row_labels)
        self._sources += catalog.sources
        return catalog

    def start(
        self,
        catalog: Catalog | None = None,
        *settings: object,
        shape: Shape | None = None,
        may_replace_input: bool = False,
    ) -> Output:
        """Check the output against the inputs, and hand it over. There is no other way to get it.

        A command that can resume gives its `catalog`, and all the `settings` that shape its result. One
        that writes a matrix gives its `shape`, by which an earlier one is known where no kind is recorded.
        `may_replace_input` is for a result that holds all of the input which it would replace.
        """
        self._shape = shape
        self._may_replace_input = may_replace_input
        self._check_output()
        output = replace(self._output, last_check=self._last_check)
        if not self._resume:
            return output
        if not catalog:
            raise UsageError("--resume does not apply here: this job has no steps to save", "Leave it out.")
        self.checkpoint = Checkpoint(output, self._key(catalog, settings))
        return self.checkpoint.output

    def abandon(self) -> None:
        """For a signal handler: leave no unfinished file behind. The checkpoint stays."""
        self._output.abandon()

    def _check_output(self) -> None:
        self._output.check(lambda path: self.files.includes(path) and not self._may_replace_input)
        kind = KINDS.get(self._output.kind)
        self._output.check_replaceable(getattr(kind and kind.owner, "is_earlier", None), self._shape)

    def _last_check(self) -> None:
        """Much can happen while a job runs, so this comes just before each file appears."""
        self.files.require_unchanged()
        self._check_output()

    def _key(self, catalog: Catalog, settings: tuple[object, ...]) -> str:
        """A fingerprint of all that shapes the result.

        Descriptors count by their files' versions. Models, labels and lists count by what they hold, since
        a batch script may write them afresh each time that it starts.
        """
        sources = [*self._sources, *self.files.linked]
        for source in sources:
            if source.spooled:
                raise UsageError(f"--resume needs files, and {source.name} is a pipe")
        versions = [self.files.version(source) for source in sources]
        return digest(
            __version__, versions, catalog.fingerprint(), self.shard, self.machine.backend, *settings
        )

    def __enter__(self) -> Job:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        close_all()  # or a Python program could not open those HDF5 files in its own way
        if self.checkpoint:
            self.checkpoint.close(finished=not error)
        if isinstance(error, Exception):
            # A file that changes under its reader can fail in any way. The change is the cause to report.
            self.files.require_unchanged()
