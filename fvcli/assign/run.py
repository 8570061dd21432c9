"""assign: each row's component, and what it contributed to a classifier's verdict."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from fvcli.assign import file as assignments
from fvcli.assign.contributions import Judge
from fvcli.assign.file import Contents, Piece
from fvcli.assign.question import Question, open_explainer
from fvcli.assign.rows import Assigner
from fvcli.digest import digest
from fvcli.encode.vectors import skipped_datasets
from fvcli.engine import plan
from fvcli.engine.job import Job
from fvcli.engine.unreadable import drop_unreadable
from fvcli.errors import listing
from fvcli.io.read.catalog import Catalog
from fvcli.io.read.items import Item
from fvcli.io.read.opening import InputOptions
from fvcli.io.write.matrices import check_records_skipped
from fvcli.io.write.records import attributes
from fvcli.mixture.file import load_model
from fvcli.mixture.model import Model

__all__ = ["Question", "assign"]
log = logging.getLogger("fvcli")


def assign(
    job: Job, inputs: Sequence[str], model: str, reading: InputOptions, question: Question | None = None
) -> None:
    if reading.on_error == "skip":
        check_records_skipped(job.format)
    fitted = load_model(job.files, model)
    explainer = open_explainer(job, question, model, fitted, reading) if question else None
    catalog = job.catalog(inputs, reading, row_labels=True)
    fitted.check(catalog, positions=bool(explainer and explainer.recipe.options.cells > 1))
    catalog.require_unique_names()
    catalog.require_rows()
    catalog.keep(_find_frame)
    output = job.start()
    drop_unreadable(catalog, fitted.input_dims, job.machine, counts=fitted.mixture.discrete)

    items = catalog.items
    if job.shard:
        items = items[plan.share(job.shard, [item.rows for item in items])]
    contents = _contents(job, catalog, items, fitted, explainer.judge if explainer else None)
    backend = job.machine.backend
    assigner = Assigner(fitted, backend.scorer(fitted.mixture), backend.double, contents.columns, explainer)
    summary = Summary(contents, fitted.mixture.components)
    assignments.write(output, contents, summary.watch(assigner.pieces(catalog, items, job.machine)))
    summary.log()


def _find_frame(item: Item) -> None:
    if item.has_positions and item.is_framed:
        item.measure()


def _contents(job: Job, catalog: Catalog, items: list[Item], model: Model, judge: Judge | None) -> Contents:
    """The `items` are the catalog's, or a shard's share of them."""
    options = {}
    classes: list[str] = []
    if judge:
        classifier = judge.classifier
        classes = list(classifier.classes)
        options = {
            "classifier": digest(classes, classifier.coefficients, classifier.intercepts),
            "class": None if judge.number is None else classes[judge.number],
        }
    precision = "float64" if job.machine.backend.double else "float32"
    attrs = attributes("assignments", model.fingerprint, options, precision=precision)
    if job.shard:
        attrs |= job.shard.attributes(catalog.fingerprint(), precision=precision)
    columns = _columns(catalog, explained=bool(judge))
    return Contents(
        attrs,
        names=[item.name for item in items],
        counts=[item.rows for item in items],
        columns=columns,
        frames=_frames(items) if "x" in columns else None,
        classes=classes,
        skipped=skipped_datasets([catalog]),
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


def _frames(items: list[Item]) -> np.ndarray:
    frames = np.full((len(items), 2, 2), np.nan)
    for place, item in enumerate(items):
        if item.extent is not None and item.is_framed:
            frames[place] = item.extent
    return frames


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
            for number, probability in zip(piece.get("class", ()), piece.get("probability", ()), strict=True):
                self._classes[self._contents.classes[number]] += 1
                self._probability = probability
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
