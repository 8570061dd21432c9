"""assign: each row's component, and what it contributed to a prediction."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterator
from copy import copy
from dataclasses import replace

import numpy as np

from fvcli.assign import file as assignments
from fvcli.assign.contributions import Explainer, Projection
from fvcli.assign.file import Contents, Piece
from fvcli.assign.rows import Assigner, item_groups
from fvcli.digest import digest
from fvcli.encode.encoder import Encoder
from fvcli.encode.run import encoded
from fvcli.engine import plan
from fvcli.engine.job import Job
from fvcli.engine.unreadable import drop_unreadable
from fvcli.errors import FvError, UsageError, listing
from fvcli.io.read.catalog import Catalog
from fvcli.io.read.items import Item
from fvcli.io.read.skipping import skipped_datasets
from fvcli.io.write.records import attributes
from fvcli.learn.head import Head
from fvcli.pipeline import Pipeline
from fvcli.upstream import Inputs

log = logging.getLogger("fvcli")


def assign(job: Job, inputs: Inputs, pipeline: Pipeline, label: str | None, reference: Inputs | None) -> None:
    """With a head, the score of the class `label`, or else of the predicted one, is shared out."""
    model = pipeline.required_model()
    encoder = explainer = None
    if pipeline.head:
        output_number = _class_number(pipeline.file, pipeline.head, label)
        encoder = pipeline.encoder(job, reference)
        explainer = _explainer(job, pipeline, encoder, output_number)
    catalog = inputs.descriptors(job, pipeline.rows, row_labels=True)
    model.check(catalog, positions=bool(encoder and encoder.recipe.options.cells > 1))
    catalog.require_unique_names()
    catalog.require_rows()
    if catalog.skipping:  # a bad image_size must come to light before the table is laid out
        catalog.keep(_frame)
    output = job.start()
    drop_unreadable(catalog, model.input_dims, job.machine, counts=model.mixture.discrete)

    # A shard takes whole blocks, since the last digits of a product depend on the rows beside it.
    groups = item_groups(catalog, model, item_values=encoder.recipe.length if encoder else 1)
    own = slice(0, len(groups))
    if job.shard:
        own = plan.share(job.shard, [sum(block.rows for block in group) for group in groups])
    first = sum(len(group[0].spans) for group in groups[: own.start])
    items = [span.item for group in groups[own] for span in group[0].spans]

    vectors = codes = None
    if encoder and items:
        sound = replace(catalog, skipping=False)
        vectors = job.enter(encoded(sound, encoder, job.machine, output, slice(first, first + len(items))))
        codes = pipeline.finished(job, vectors, inputs)
    contents = _contents(job, catalog, items, model.fingerprint, explainer)
    backend = job.machine.backend
    assigner = Assigner(model, backend.scorer(model.mixture), backend.double, contents.columns, explainer)
    # Codes wait in a file that only this process can open.
    machine = job.machine.local if pipeline.reductions and encoder else job.machine
    pieces = assigner.pieces(catalog, groups[own], machine, vectors, codes if pipeline.reductions else None)
    summary = Summary(contents, model.mixture.components)
    assignments.write(output, contents, summary.watch(pieces))
    summary.log()


def _explainer(job: Job, pipeline: Pipeline, encoder: Encoder, output_number: int | None) -> Explainer:
    assert pipeline.head
    pipeline.require_reductions("Give its file with --pca.")
    job.machine.admit(held=sum(8 * step.projection.size for step in pipeline.reductions if step.projection))
    projections = [projection for step in pipeline.reductions if (projection := Projection.of(step))]
    return Explainer(encoder.recipe, encoder.exact_scorer, pipeline.head, projections, output_number)


def _class_number(file: str, head: Head, label: str | None) -> int | None:
    if label is None:
        return None
    if not head.classes:
        raise UsageError(f"{file} is a regressor, which has no classes", "Leave --class out.")
    if label not in head.classes:
        remedy = f"Its classes are {listing(map(repr, head.classes), most=20)}."
        raise FvError(f"{file} has no class {label!r}", remedy)
    return head.classes.index(label)


def _frame(item: Item) -> np.ndarray:
    """(2, 2): the corner and the size of its image or grid, or NaN."""
    if not (item.rows and item.has_positions and item.is_framed):
        return np.full((2, 2), np.nan)
    measured = copy(item)  # or its rows would be read with positions, which their neighbours may lack
    measured.measure()
    assert measured.extent is not None
    return measured.extent


def _contents(
    job: Job, catalog: Catalog, items: list[Item], model: str, explainer: Explainer | None
) -> Contents:
    """The `items` are the catalog's, or a shard's share of them. `model` is a fingerprint."""
    options = {}
    classes: list[str] = []
    item_columns = []
    if explainer:
        head = explainer.head
        classes = list(head.classes)
        item_columns = ["class", "probability"] if classes else ["prediction"]
        options = {
            "classifier": digest(classes, head.coefficients, head.intercepts),
            "class": None if explainer.output is None else classes[explainer.output],
        }
    precision = "float64" if job.machine.backend.double else "float32"
    attrs = attributes("assignments", model, options, precision=precision, **catalog.stages.attributes)
    if job.shard:
        attrs |= job.shard.attributes(catalog.fingerprint(), precision=precision, unit="blocks")
    columns = _columns(catalog, explained=bool(explainer))
    return Contents(
        attrs,
        names=[item.name for item in items],
        counts=[item.rows for item in items],
        columns=columns,
        frames=np.reshape([_frame(item) for item in items], (-1, 2, 2)) if "x" in columns else None,
        classes=classes,
        skipped=skipped_datasets([catalog]),
        item_columns=item_columns,
    )


def _columns(catalog: Catalog, explained: bool) -> list[str]:
    columns = ["component", "posterior", "log_likelihood"]
    filled = [item for item in catalog.items if item.rows]
    if empty := [repr(item.name) for item in catalog.items if not item.rows]:
        log.warning("%d items have no descriptors, and get no lines: %s", len(empty), listing(empty))
    unplaced = [repr(item.name) for item in filled if not item.has_positions]
    if len(unplaced) < len(filled):
        columns += ["x", "y"]
        if unplaced:
            log.warning("%d items have no positions, and get NaN: %s", len(unplaced), listing(unplaced))
    return [*columns, "contribution"] if explained else columns


class Summary:
    """What it says is gathered as the table goes by."""

    def __init__(self, contents: Contents, components: int) -> None:
        self._contents = contents
        self._sizes = np.zeros(components, int)
        self._classes: Counter[str] = Counter()
        self._probability = 0.0  # of the last item

    def watch(self, pieces: Iterator[Piece]) -> Iterator[Piece]:
        for piece in pieces:
            self._sizes += np.bincount(piece["component"], minlength=len(self._sizes))
            if "class" in piece:
                self._classes.update(self._contents.classes[i] for i in piece["class"].tolist() if i >= 0)
                self._probability = piece["probability"][-1]
            yield piece

    def log(self) -> None:
        items = len(self._contents.names)
        whose = repr(self._contents.names[0]) if items == 1 else f"{items} items"
        used = np.count_nonzero(self._sizes)
        log.info("%d rows of %s, in %d of %d components", self._sizes.sum(), whose, used, len(self._sizes))
        if self._classes and items == 1:
            log.info("contributions to %s, which has probability %.3f", *self._classes, self._probability)
        elif self._classes:
            counts = (f"{label} ({count} items)" for label, count in self._classes.most_common())
            log.info("contributions to %s", listing(counts))
