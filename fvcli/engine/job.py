"""A Job: one run's inputs, output, machine and checkpoint."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from types import TracebackType
from typing import TypeVar

from fvcli import __version__
from fvcli.digest import digest
from fvcli.engine.executor import Machine
from fvcli.errors import UsageError
from fvcli.io.containers import close_all
from fvcli.io.read.catalog import Catalog
from fvcli.io.read.files import Files
from fvcli.io.read.opening import InputOptions, open_catalog
from fvcli.io.shards import Shard, survey_inputs
from fvcli.io.source import Source
from fvcli.io.write.checkpoint import Checkpoint
from fvcli.io.write.publish import Output

Entered = TypeVar("Entered")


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
        self.machine = machine or Machine()
        self.files = files or Files(self.machine.threads)
        self.shard = shard
        self.format = output.format
        self.checkpoint: Checkpoint | None = None
        self._outputs = [replace(output, threads=self.machine.threads)]  # the main one is first
        self._resume = resume
        self._may_replace_input = False
        self._sources: list[Source] = []  # of the descriptors
        self._other_data: list[str] = []
        self._stack = ExitStack()

    def catalog(self, arguments: Sequence[str], options: InputOptions, row_labels: bool = False) -> Catalog:
        catalog = open_catalog(self.files, arguments, options, row_labels)
        self._sources += catalog.sources
        return catalog

    @property
    def scratch(self) -> Output:
        """For temporary files, which lie beside the output. It is not for publishing."""
        self._outputs[0].check(is_input=lambda path: False)
        return self._outputs[0]

    def enter(self, context: AbstractContextManager[Entered]) -> Entered:
        """For something that lasts as long as the job, such as a temporary file."""
        return self._stack.enter_context(context)

    def depend_on(self, paths: Iterable[str]) -> None:
        """Before `start`, name the images or vectors that all the shards share. A catalog needs no naming."""
        self._other_data += paths

    def start(
        self,
        catalog: Catalog | None = None,
        *settings: object,
        may_replace_input: bool = False,
    ) -> Output:
        """Check the output against the inputs, and hand it over. There is no other way to get it.

        A command that can resume gives its `catalog`, and all the `settings` that shape its result.
        `may_replace_input` is for a result that holds all of the input which it would replace.
        """
        self._may_replace_input = may_replace_input
        for output in self._outputs:
            self._check(output)
        output = self._guarded(self._outputs[0])
        if self.shard:
            paths = [source.path for source in (*self._sources, *self.files.linked)] + self._other_data
            contents, versions = survey_inputs(list(dict.fromkeys(paths)))
            self.shard = self.shard._replace(contents=contents)
            output = replace(output, versions=versions)
        if not self._resume:
            return output
        if not catalog:
            raise UsageError("--resume does not apply here: this job has no steps to save", "Leave it out.")
        self.checkpoint = Checkpoint(output, self._key(catalog, settings))
        return self.checkpoint.output

    def add_output(self, target: str, kind: str, format: str, option: str = "-o") -> Output:
        """A further output, under the same rules. Add it before `start`, which checks it again."""
        output = replace(
            self._outputs[0], target=target, kind=kind, format=format, same_inputs_only=False, option=option
        )
        places = {other.place for other in self._outputs}
        if output.place in places and output.place != os.devnull:
            raise UsageError(f"two outputs would go to {target}", "Give each its own name.")
        self._check(output)
        self._outputs.append(output)
        return self._guarded(output)

    def abandon(self) -> None:
        """For a signal handler: leave no unfinished file behind. The checkpoint stays."""
        self._outputs[0].abandon()  # the others are copies of it

    def _check(self, output: Output) -> None:
        output.check(lambda path: self.files.includes(path) and not self._may_replace_input)
        output.check_replaceable()

    def _guarded(self, output: Output) -> Output:
        def last_check() -> None:
            """Much can happen while a job runs, so this comes just before each file appears."""
            self.files.require_unchanged()
            self._check(output)

        return replace(output, last_check=last_check)

    def _key(self, catalog: Catalog, settings: tuple[object, ...]) -> str:
        """A fingerprint of all that shapes the result.

        Descriptors count by their files' versions. Models, labels and lists count by what they hold, since
        a batch script may write them afresh each time that it starts.
        """
        sources = [*self._sources, *self.files.linked]
        for source in sources:
            if source.spooled:
                raise UsageError(f"--resume needs files, and {source.name} is a pipe")
        sources += [self.files.find(path) for path in self._other_data if os.path.isfile(path)]
        versions = [self.files.version(source) for source in sources]
        return digest(
            __version__, versions, catalog.fingerprint(), self.shard, self.machine.backend, *settings
        )

    def __enter__(self) -> Job:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self._stack.__exit__(kind, error, trace)
        close_all()  # or a Python program could not open those HDF5 files in its own way
        if self.checkpoint:
            self.checkpoint.close(finished=not error)
        if isinstance(error, Exception):
            # A file that changes under its reader can fail in any way. The change is the cause to report.
            self.files.require_unchanged()
