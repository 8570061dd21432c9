"""encode: write a catalog's vectors, whole, as a shard, or with checkpoints."""

from __future__ import annotations

import logging
from collections.abc import Sequence

import numpy as np

from fvcli.core.options import VectorOptions
from fvcli.engine import plan
from fvcli.engine.job import Job
from fvcli.errors import FvError
from fvcli.inputs.catalog import Catalog
from fvcli.inputs.items import Item
from fvcli.inputs.opening import InputOptions
from fvcli.kinds.vectors import skipped_datasets
from fvcli.output.existing import Shape
from fvcli.output.matrices import Sheet, check_fits, check_records_skipped, export
from fvcli.output.records import Datasets, attributes
from fvcli.output.scratch import Journal, unnamed_file
from fvcli.passes.vectorize import Encoder, open_encoder

log = logging.getLogger("fvcli")
ITEM_COST = 100  # rows: finishing and writing a vector takes about as long as scoring this many


def encode(
    job: Job,
    inputs: Sequence[str],
    model: str,
    options: VectorOptions,
    reading: InputOptions,
    reference: Sequence[str] = (),
) -> None:
    if reading.on_error == "skip":
        check_records_skipped(job.format)
    encoder = open_encoder(job, model, options, reference, reading)
    catalog = job.catalog(inputs, reading)
    encoder.check(catalog)
    length = encoder.recipe.length
    fingerprint = encoder.recipe.model.fingerprint
    output = job.start(catalog, fingerprint, encoder.options, reading, shape=_shape(catalog, encoder))

    items = catalog.items
    attrs = attributes("vectors", fingerprint, encoder.options, sorted_by_name=int(catalog.sorted_by_name))
    if job.shard:
        items = items[plan.share(job.shard, [item.rows + ITEM_COST for item in items])]
        attrs |= job.shard.attributes(catalog.fingerprint(), precision=encoder.dtype.name)
        if job.shard.number:
            catalog.skipped = []  # every shard has found these, and the first records them

    def sheet(kept: list[Item]) -> Sheet:
        return Sheet(attrs, length, encoder.dtype, _datasets(catalog, kept))

    check_fits(output, sheet(items), job.machine.admit)
    blocks = encoder.blocks(catalog, items)
    # The vectors wait on the disk if their number is known only at the end, if they must outlive the
    # process, or if the writer needs the memory that the tasks are using.
    if catalog.skipping or job.checkpoint or output.format == "mat":
        with unnamed_file(output) as file:
            if job.checkpoint:
                journal = job.checkpoint.journal(length, encoder.dtype)
            else:
                journal = Journal(file, length, encoder.dtype)
            failed = _fill(journal, job, catalog, encoder, blocks)
            items = [item for item in items if item.name not in failed]
            if not items and not job.shard:
                raise FvError("every item was skipped", "Nothing was written.")
            export(output, sheet(items), journal.pieces(len(items)))
    else:
        export(
            output, sheet(items), (vectors for _, vectors in encoder.vectors(catalog, blocks, job.machine))
        )

    skipped = f"; {len(catalog.skipped)} skipped" if catalog.skipping else ""
    rows = sum(item.rows for item in items)
    log.info("%d vectors of length %d from %d rows%s", len(items), length, rows, skipped)


def _shape(catalog: Catalog, encoder: Encoder) -> Shape:
    """Earlier vectors may be more or fewer. But if they are as wide as descriptors, so is an input file."""
    length = encoder.recipe.length
    return (len(catalog.items) if length == encoder.recipe.model.input_dims else None), length


def _fill(
    journal: Journal, job: Job, catalog: Catalog, encoder: Encoder, blocks: list[plan.Block]
) -> set[str]:
    """Encode into `journal`, from the checkpoint on. Returns the names of the items that failed."""
    checkpoint = job.checkpoint
    known = len(catalog.skipped)  # those were skipped on opening, which every run does again
    done = 0
    if checkpoint and (saved := checkpoint.load()):
        log.info("resuming after %d vectors", journal.rows)
        done = saved.state["blocks"]
        for name, cause in saved.state["failed"]:
            catalog.reject(name, FvError(cause))
    for number, vectors in encoder.vectors(catalog, blocks[done:], job.machine):
        journal.append(vectors)
        if checkpoint and checkpoint.due():
            failed = [(skipped.name, skipped.error.cause) for skipped in catalog.skipped[known:]]
            checkpoint.save({"blocks": number + 1, "failed": failed})
    return {skipped.name for skipped in catalog.skipped[known:]}


def _datasets(catalog: Catalog, items: list[Item]) -> Datasets:
    datasets: Datasets = {
        "names": [item.name for item in items],
        "counts": np.array([item.rows for item in items], np.int64),
    }
    if catalog.labels:
        datasets["labels"] = [item.label for item in items]
    if catalog.groups:
        datasets["groups"] = [item.group for item in items]
    return datasets | skipped_datasets([catalog])
