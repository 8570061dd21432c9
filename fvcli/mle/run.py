"""mle: one component for each class, from one pass over the rows."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from fvcli.batch import Rows
from fvcli.engine import plan
from fvcli.engine.contents import group_marks, item_marks, training_marks
from fvcli.engine.executor import over_blocks
from fvcli.engine.job import Job
from fvcli.engine.memory import task_bytes
from fvcli.engine.unreadable import drop_unreadable
from fvcli.errors import FvError
from fvcli.io.read.catalog import Catalog
from fvcli.io.read.items import Item
from fvcli.mle.estimates import FAMILIES, Estimates
from fvcli.mle.file import Provenance, estimate_bytes, require_savable, write_estimate
from fvcli.mle.options import MleOptions
from fvcli.mle.shard_file import write_tallies
from fvcli.mle.tallies import Scatter, Tallies

log = logging.getLogger("fvcli")
ONE_CLASS = "all"
MISSING = ""  # a label that is blank or NA. Those rows are left out, and the reader has counted them
MAX_VALUES = 1 << 28  # in the tallies: as many as a model file may hold
TALLY_COPIES = 5  # in a task: its sum, one piece's, the temporary of adding them, and two waiting results


def mle(
    job: Job,
    catalog: Catalog,
    options: MleOptions,
    per_item: bool = False,
    readable: bool = False,
) -> None:
    """With `readable`, the report is a table in place of JSON."""
    output = job.start()
    if not job.shard:
        require_savable(options, output)
    family = FAMILIES[options.family]
    dims = catalog.require(None)
    drop_unreadable(catalog, dims, job.machine, counts=family.discrete)
    catalog.require_rows()
    _check_labels(catalog, per_item)

    classes = _classes(catalog.items, per_item)
    if not classes:
        raise FvError(
            "every label is missing", "Check --label-column, or add --exact-labels if NA is a class."
        )
    scatter = family.scatter(options, len(classes), dims)
    if scatter.values(len(classes), dims) > MAX_VALUES:
        cause = f"{len(classes)} classes in {dims} dimensions need more than the limit of {MAX_VALUES} values"
        raise FvError(cause, "Check the labels and --layout, or use --covariance diag.")
    blocks = plan.pooled_blocks(plan.whole(catalog.items), dims, job.shard)
    in_a_block = max(
        (min(len(_classes([s.item for s in b.spans], per_item)), b.rows) for b in blocks), default=0
    )
    needed = task_bytes(dims, 0) + 8 * TALLY_COPIES * scatter.values(in_a_block, dims)
    provenance = Provenance(catalog.columns, catalog.stages, catalog.skip_report)

    job.machine.admit(estimate_bytes(scatter, len(classes), dims, output))
    if len(classes) > 1 and not per_item and output.format != "json":  # a model that predict can score
        provenance = _with_marks(provenance, catalog, job)
    with job.machine.executor(
        needed, catalog.sources, held=8 * scatter.values(len(classes), dims)
    ) as executor:
        tallies = Tallies.total(over_blocks(executor, Count(family, scatter, per_item), blocks, "mle"))
        if job.shard:
            # Shards that took the same table's columns in different orders must not merge.
            marks = job.shard.attributes(catalog.fingerprint(), per_item=per_item, columns=catalog.columns)
            write_tallies(output, marks, options, provenance, tallies)
            return
        for label in sorted(classes - set(tallies.classes)):
            log.warning("class %r has no rows, and is left out", label)
        write_estimate(tallies, options, provenance, output, readable)


def _with_marks(provenance: Provenance, catalog: Catalog, job: Job) -> Provenance:
    """With the hashes of the labelled items and their groups. Those take a pass of their own."""
    table = catalog.table
    places = [place for place in table.labelled() if catalog.items[place].rows]
    if job.shard:
        places = places[job.shard.number :: job.shard.of]
    marks = item_marks(catalog, [catalog.items[place] for place in places], job.machine)
    # A table with a label for each row is one item, which may hold many groups or belong to one.
    by_row = [place for place, item in enumerate(catalog.items) if item.fields.classes]
    of_rows = (name for item in catalog.items for name in item.fields.group_names)
    groups = group_marks(chain(table.take(places + by_row).groups or (), of_rows))
    return replace(provenance, training_marks=training_marks(*marks), training_groups=groups)


def _check_labels(catalog: Catalog, per_item: bool) -> None:
    if per_item:
        catalog.require_unique_names()
        return
    labelled = [item.label is not None or bool(item.fields.classes) for item in catalog.items if item.rows]
    if any(labelled) and not all(labelled):
        remedy = "Give labels for all of them: --labels FILE."
        raise FvError("some inputs have labels and others have none", remedy)


def _label(item: Item, per_item: bool) -> str:
    """The class of an item whose rows have no labels of their own."""
    if per_item:
        return item.name
    return ONE_CLASS if item.label is None else item.label


def _classes(items: Sequence[Item], per_item: bool) -> set[str]:
    return {
        label
        for item in items
        for label in item.fields.class_names or [_label(item, per_item)]
        if label != MISSING
    }


@dataclass(frozen=True)
class Count:
    """The task: the tallies of the classes in a block."""

    family: type[Estimates]
    scatter: Scatter
    per_item: bool

    def __call__(self, block: plan.Block) -> Tallies:
        return Tallies.total(map(self._tallies, self._groups(block)))

    def _tallies(self, groups: dict[str, Rows]) -> Tallies:
        tallies = Tallies({label: self.family.tally(rows, self.scatter) for label, rows in groups.items()})
        if self.scatter is Scatter.POOLED:
            tallies.pool(groups)
        return tallies

    def _groups(self, block: plan.Block) -> Iterator[dict[str, Rows]]:
        """Rows by class, about a piece's worth at a time, however short the items are."""
        pieces = [piece for span in block.spans for piece in span.pieces()]
        read = chain.from_iterable(block.read(counts=self.family.discrete))
        waiting: dict[str, list[Rows]] = {}
        count = 0
        for piece, rows in zip(pieces, read, strict=True):
            for label, own in self._by_class(piece, rows):
                if label != MISSING:
                    waiting.setdefault(label, []).append(own)
            count += piece.rows
            if 2 * count >= plan.piece_rows(piece.item.dims) or piece is pieces[-1]:
                yield {label: Rows.join(parts) for label, parts in waiting.items()}
                waiting = {}
                count = 0

    def _by_class(self, piece: plan.Span, rows: Rows) -> Iterator[tuple[str, Rows]]:
        item = piece.item
        if not item.fields.classes:
            yield _label(item, self.per_item), rows
            return
        codes = item.row_classes(piece.start, piece.stop)
        order = np.argsort(codes, kind="stable")
        for members in np.split(order, np.flatnonzero(np.diff(codes[order])) + 1):
            yield item.fields.class_names[codes[members[0]]], rows.take(members)
