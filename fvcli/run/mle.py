"""mle: one component for each class, in one pass."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from itertools import chain

import numpy as np

from fvcli.core.classes import Tally, estimate
from fvcli.core.model import Model
from fvcli.core.moments import Rows
from fvcli.core.options import MleOptions
from fvcli.errors import FvError
from fvcli.io.catalog import Catalog
from fvcli.io.items import Item
from fvcli.io.labels import sort_labels
from fvcli.io.models import save_model
from fvcli.io.publish import Output
from fvcli.io.records import write_json
from fvcli.io.shards import Shard, write_tallies
from fvcli.run import plan
from fvcli.run.executor import Machine, over_blocks, task_bytes
from fvcli.run.screen import drop_unreadable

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


def combine(parts: Iterable[dict[str, Tally]]) -> dict[str, Tally]:
    tallies: dict[str, Tally] = {}
    for part in parts:
        for label, tally in part.items():
            tallies[label] = tallies[label] + tally if label in tallies else tally
    return tallies


def mle(
    catalog: Catalog,
    options: MleOptions,
    per_item: bool,
    machine: Machine,
    output: Output,
    shard: Shard | None = None,
) -> None:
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


def write_estimate(tallies: dict[str, Tally], options: MleOptions, output: Output, **notes: object) -> None:
    for label in [label for label, tally in tallies.items() if not tally.count]:
        log.warning("class %r has no weight, and is left out", label)
        del tallies[label]
    if not tallies:
        raise FvError("every row has weight 0", "Check --weights.")
    tallies = {label: tallies[label] for label in sort_labels(tallies)}
    report, mixture = estimate(tallies, options)
    report |= notes
    for entry in report["classes"]:
        if entry.get("singular"):
            log.warning("the covariance of class %r is singular: %s", entry["label"], entry["singular"])
    # The file holds the estimates as arrays, so its report keeps only the summary.
    summary = {name: value for name, value in report.items() if name != "classes"}
    if options.bayes:
        from fvcli.core.bayes import posteriors

        entries, mixture = posteriors(list(tallies.values()), options)
        report["credible"] = options.credible
        for entry, posterior in zip(report["classes"], entries, strict=True):
            entry |= posterior
    if output.format == "json":
        write_json(output, report)
    else:
        save_model(output, Model(mixture, classes=tuple(tallies), report=summary, options=asdict(options)))
