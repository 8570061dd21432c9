"""assign: each row's component, and what it contributed to a classifier's verdict."""

from __future__ import annotations

import logging
from collections.abc import Sequence

import numpy as np

from fvcli.commands.assign.classifier import Question, open_explainer
from fvcli.commands.assign.summary import Summary
from fvcli.core.mixture import digest
from fvcli.core.model import Model
from fvcli.core.verdicts import Judge
from fvcli.engine import plan
from fvcli.engine.job import Job
from fvcli.errors import listing
from fvcli.inputs.catalog import Catalog
from fvcli.inputs.items import Item
from fvcli.inputs.opening import InputOptions
from fvcli.kinds import assignments
from fvcli.kinds.assignments import Contents
from fvcli.kinds.model import load_model
from fvcli.kinds.vectors import skipped_datasets
from fvcli.output.matrices import check_records_skipped
from fvcli.output.records import attributes
from fvcli.passes.assign import Assigner
from fvcli.passes.unreadable import drop_unreadable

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
    catalog.require_for(fitted, positions=bool(explainer and explainer.recipe.options.cells > 1))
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
