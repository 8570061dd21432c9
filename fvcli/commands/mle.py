"""mle: one component for each class, in one pass."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from fvcli.core.fit_options import MleOptions
from fvcli.core.moments import Rows
from fvcli.core.tallies import Tally, combine
from fvcli.engine import plan
from fvcli.engine.executor import over_blocks, task_bytes
from fvcli.engine.job import Job
from fvcli.errors import FvError
from fvcli.inputs.items import Item
from fvcli.inputs.opening import InputOptions
from fvcli.kinds.estimate import write_estimate
from fvcli.kinds.tallies import write_tallies
from fvcli.passes.unreadable import drop_unreadable

log = logging.getLogger("fvcli")
ONE_CLASS = "all"
MOST_VALUES = 1 << 26  # classes x D x D


@dataclass(frozen=True)
class Count:
    """The tallies of the classes in a block."""

    options: MleOptions
    per_item: bool

    def __call__(self, block: plan.Block) -> dict[str, Tally]:
        return combine({label: Tally.of(rows, self.options)} for label, rows in self._groups(block))

    def label(self, item: Item) -> str:
        return item.name if self.per_item else ONE_CLASS if item.label is None else item.label

    def _groups(self, block: plan.Block) -> Iterator[tuple[str, Rows]]:
        """Rows by class, about a piece's worth at a time, however short the items are."""
        waiting: dict[str, list[Rows]] = {}
        pieces, count = [piece for span in block.spans for piece in span.pieces()], 0
        read = chain.from_iterable(block.read(counts=self.options.family == "poisson"))
        for piece, rows in zip(pieces, read, strict=True):
            item = piece.item
            if item.fields.classes:
                codes = item.row_classes(piece.start, piece.stop)
                order = np.argsort(codes, kind="stable")
                for members in np.split(order, np.flatnonzero(np.diff(codes[order])) + 1):
                    waiting.setdefault(item.fields.class_names[codes[members[0]]], []).append(
                        rows.take(members)
                    )
            else:
                waiting.setdefault(self.label(item), []).append(rows)
            count += piece.rows
            if 2 * count >= plan.piece_rows(item.dims) or piece is pieces[-1]:
                yield from ((label, Rows.join(parts)) for label, parts in waiting.items())
                waiting, count = {}, 0


def mle(
    job: Job, inputs: Sequence[str], options: MleOptions, reading: InputOptions, per_item: bool = False
) -> None:
    catalog = job.catalog(inputs, reading, row_labels=True)
    output = job.start()
    machine, shard = job.machine, job.shard
    dims, count = catalog.require(None), Count(options, per_item)
    drop_unreadable(catalog, dims, machine, counts=options.family == "poisson")
    catalog.require_rows()
    if per_item:
        catalog.require_unique_names()
    labelled = [item.label is not None or bool(item.fields.classes) for item in catalog.items if item.rows]
    if any(labelled) and not all(labelled) and not per_item:
        raise FvError(
            "some inputs have labels and others have none", "Give labels for all of them: --labels FILE."
        )
    classes = {label for item in catalog.items for label in item.fields.class_names or [count.label(item)]}
    if len(classes) * dims * dims > MOST_VALUES:
        cause = (
            f"{len(classes)} classes in {dims} dimensions need more than the limit of {MOST_VALUES} values"
        )
        raise FvError(cause, "Check the labels and --layout, or choose fewer columns.")
    blocks = plan.pooled_blocks(plan.whole(catalog.items), dims)
    if shard:
        blocks = blocks[plan.share(shard, [block.rows for block in blocks])]
    needed = task_bytes(dims, min(len(classes), plan.MOST_BLOCK_ITEMS) * dims * dims)
    with machine.executor(needed, catalog.sources) as executor:
        tallies = combine(over_blocks(executor, count, blocks, "mle"))
        if shard:
            write_tallies(
                output, shard.attributes(catalog.fingerprint(), per_item=per_item), options, tallies
            )
            return
        for label in sorted(classes - set(tallies)):
            log.warning("class %r has no rows, and is left out", label)
        write_estimate(tallies, options, output, **catalog.skip_report)
