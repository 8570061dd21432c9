"""A Job: one run's inputs, output, machine and checkpoint."""

from __future__ import annotations

from collections.abc import Sequence
from types import TracebackType

from fvcli import __version__
from fvcli.containers.files import Files
from fvcli.core.mixture import digest
from fvcli.engine.checkpoint import Checkpoint
from fvcli.engine.executor import Machine
from fvcli.errors import UsageError
from fvcli.inputs.catalog import Catalog
from fvcli.inputs.opening import InputOptions, open_catalog
from fvcli.kinds.shards import Shard
from fvcli.output.publish import Output


class Job:
    """The context in which a command runs. The command opens its inputs, calls `start`, and works."""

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

    def catalog(self, arguments: Sequence[str], options: InputOptions, row_labels: bool = False) -> Catalog:
        return open_catalog(self.files, arguments, options, row_labels)

    def start(self, catalog: Catalog | None = None, *settings: object) -> Output:
        """Check the output against the inputs, and hand it over. There is no other way to get it.

        A command that can resume gives its `catalog`, and all the `settings` that shape its result.
        """
        self._output.check(self.files.includes)
        if self._resume and catalog:
            for source in catalog.sources:
                if source.spooled:
                    raise UsageError(f"--resume needs files, and {source.name} is a pipe")
            files = [(source.path, source.size, source.modified) for source in catalog.sources]
            key = digest(
                __version__, files, catalog.fingerprint(), self.shard, self.machine.backend, *settings
            )
            self.checkpoint = Checkpoint(self._output, key)
            return self.checkpoint.output
        return self._output

    def __enter__(self) -> Job:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if self.checkpoint:
            self.checkpoint.close(finished=not error)
