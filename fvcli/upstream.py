"""Opening a command's INPUT, whether it is images, descriptors or vectors, as the stored stages ask."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import TYPE_CHECKING, Any

from numpy.lib.format import MAGIC_PREFIX

from fvcli.engine.job import Job
from fvcli.errors import FvError, UsageError
from fvcli.extract.finding import are_images
from fvcli.extract.options import ExtractOptions
from fvcli.io.containers import kind_of
from fvcli.io.read.catalog import Catalog
from fvcli.io.read.files import Files
from fvcli.io.read.in_memory import catalog_in_memory
from fvcli.io.read.options import ALL_COLUMNS, NONE, WEIGHTS_FILE, InputOptions, LabelOptions, split_path
from fvcli.io.shards import Shard
from fvcli.io.stages import ITEM_SETTINGS, Stages
from fvcli.io.write.marks import NPY_HEADER_BYTES, npy_kind

if TYPE_CHECKING:
    from fvcli.extract.extraction import Extraction

log = logging.getLogger("fvcli")
PLAIN_READING = InputOptions().stage
# The stored options that can fail on another input, and the value that turns each off.
UNDOING = {"columns": ("--columns", ALL_COLUMNS), "weights": ("--weights", NONE)}


@dataclass(frozen=True)
class Inputs:
    """What the user gave. An option that is left out comes from the `stored` stages of any model."""

    arguments: Sequence[str]
    reading: InputOptions = field(default_factory=InputOptions)
    describing: dict[str, Any] = field(default_factory=dict)  # the options of extract that were given

    def descriptors(self, job: Job, stored: Stages | None = None, row_labels: bool = False) -> Catalog:
        """For a command of several passes. Images are extracted first, to a temporary file."""
        reading = self.read_as(stored)
        if are_images(job.files, self.arguments):
            return self._extraction(job, stored, reading).catalog(job)
        self._require_no_describing()
        try:
            return job.catalog(self.arguments, reading, row_labels)
        except FvError as error:
            for plainer in self.already_cut(reading):
                with suppress(FvError):
                    catalog = job.catalog(self.arguments, plainer, row_labels)
                    catalog.stages = catalog.stages.plus(
                        "reading", catalog.stages.settings("reading") | reading.stage
                    )
                    return catalog
            raise self._with_stored_options(error, reading) from error

    def items(self, job: Job, stored: Stages | None, shard: Shard | None = None) -> Catalog | Extraction:
        """For a command of one pass. Images are extracted as it goes, unless rows are to be cut."""
        reading = self.read_as(stored)
        if reading.stage == PLAIN_READING and are_images(job.files, self.arguments):
            return self._extraction(job, stored, reading, shard)
        return self.descriptors(job, stored)

    def are_vectors(self, files: Files, widths: Sequence[int] | None = None) -> bool:
        """Whether the first argument is vectors or codes.

        fvcli's files say so. Any other matrix counts if it has one of the `widths`, or with None any width.
        """
        path, inside = split_path(self.arguments[0])
        if path.startswith("@") or os.path.isdir(path) or are_images(files, [path]):
            return False
        try:
            container = files.open_whole(path)
            with container.source.open() as file:
                head = file.read(max(NPY_HEADER_BYTES.values()))
            kind = kind_of(container) or (head.startswith(MAGIC_PREFIX) and npy_kind(head))
            if kind or widths is None:
                return kind not in ("descriptors", "samples")
            arrays = [] if not widths else [container.array("vectors"), *container.arrays(inside)[:1]]
        except FvError:
            return widths is None  # whoever reads it reports the fault; a table may need the options
        return any(array and len(array.shape) in (1, 2) and array.shape[-1] in widths for array in arrays)

    def only_labels(self) -> Inputs:
        labelling = {name: value for name, value in vars(self.reading).items() if hasattr(LabelOptions, name)}
        return Inputs(self.arguments, InputOptions(**labelling))

    def for_reference(self, arguments: Sequence[str]) -> Inputs | None:
        """Other descriptors in the same form as these. The information counts each of their rows once."""
        reading = replace(self.reading.for_other_items(), weights=NONE)
        return Inputs(arguments, reading) if arguments else None

    def require_only_labels(self) -> None:
        """Vectors have no rows, so an option for those would be ignored."""
        self._require_no_describing()
        for name, value in vars(self.reading).items():
            if not hasattr(LabelOptions, name) and value != getattr(InputOptions, name):
                cause = (
                    f"--{name.replace('_', '-')} is for descriptors, and {self.arguments[0]} holds vectors"
                )
                raise UsageError(cause, "Leave it out.")

    def read_as(self, stored: Stages | None) -> InputOptions:
        """The reading options, with the stored one for each that was not given."""
        settings = stored.settings("reading") if stored else {}
        untyped = [name for name in PLAIN_READING if getattr(self.reading, name) is None]
        if not (self.reading.layout or self.reading.item_column):
            untyped += ITEM_SETTINGS
        taken = {name: settings[name] for name in untyped if settings.get(name)}
        if taken.get("weights") == WEIGHTS_FILE:
            remedy = f"Give the weights of these rows with --weights FILE, or else --weights {NONE}."
            raise UsageError("the model's rows had a file of weights", remedy)
        if "grid" in taken:
            taken["grid"] = tuple(taken["grid"])
        return replace(self.reading, **taken)

    @property
    def typed(self) -> list[str]:
        """The settings that the user chose, by their names in `Stages.making`."""
        reading = [name for name in PLAIN_READING if getattr(self.reading, name) is not None]
        return [*reading, *self.describing]

    def _extraction(
        self, job: Job, stored: Stages | None, reading: InputOptions, shard: Shard | None = None
    ) -> Extraction:
        from fvcli.extract.extraction import Extraction

        settings = stored.settings("extractor") if stored else {}
        if stored is not None and not settings and "network" not in self.describing:
            cause = "these are images, and the model does not record how its descriptors were made"
            raise FvError(cause, "Run fvcli extract on them, and give its output.")
        options = ExtractOptions.of(settings, **self.describing)
        extraction = Extraction(job.files, self.arguments, options, reading, job.machine, shard)
        if settings and not settings["options"] and "size" not in self.describing:
            size = extraction.stages.making["size"]
            log.warning("the model does not record its images' size, so it is %s; --size gives another", size)
        extraction.stages = extraction.stages.plus("reading", reading.stage)
        if shard:
            job.depend_on(extraction.paths)
        return extraction

    def _require_no_describing(self) -> None:
        if name := next(iter(self.describing), None):
            raise UsageError(f"--{name} is for images, and {self.arguments[0]} holds none", "Leave it out.")

    def already_cut(self, reading: InputOptions) -> Iterator[InputOptions]:
        """`reading` without some of the stored options, for an input on which they fail.

        It may hold just the stored columns, or just one item. The model then checks its columns.
        """
        stored = [
            name
            for name in ("columns", *ITEM_SETTINGS)
            if getattr(reading, name) != getattr(self.reading, name)
        ]
        for count in range(1, len(stored) + 1):
            for names in combinations(stored, count):
                unset: dict[str, Any] = dict.fromkeys(names)
                yield replace(reading, **unset)

    def _with_stored_options(self, error: FvError, reading: InputOptions) -> FvError:
        """The user did not type those, so the message must name them."""
        notes = [
            f"The model records {option} {getattr(reading, name)}, which {option} {nothing} undoes."
            for name, (option, nothing) in UNDOING.items()
            if getattr(reading, name) != getattr(self.reading, name)
        ]
        return type(error)(error.cause, "\n".join(filter(None, [error.remedy, *notes])))


def stored_arrays(arrays: Sequence[Any], stored: Stages, weights: Sequence[Any] | None = None) -> Catalog:
    """Arrays or data frames in memory, read as the `stored` stages ask."""
    if stored.settings("reading").get("weights") and weights is None:
        remedy = "Use fvcli.load, and give weights=, with an array for each item."
        raise FvError("the model was made with --weights", remedy)
    reading = Inputs([], InputOptions(weights=NONE)).read_as(stored)
    try:
        return catalog_in_memory(arrays, reading, weights)
    except FvError:  # they may hold just the stored columns, which the model then checks
        return catalog_in_memory(arrays, replace(reading, columns=None), weights)
