"""A catalog's vectors: written whole, as a shard or with checkpoints, or kept only for a while."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from fvcli.encode.encoder import Encoder, open_encoder
from fvcli.encode.options import VectorOptions
from fvcli.encode.recipe import Recipe
from fvcli.encode.vectors import Vectors, skipped_datasets
from fvcli.engine import plan
from fvcli.engine.executor import Machine
from fvcli.engine.job import Job
from fvcli.errors import FvError
from fvcli.io.arrays import Stored
from fvcli.io.read.catalog import Catalog
from fvcli.io.read.items import Item
from fvcli.io.read.opening import InputOptions
from fvcli.io.source import Source
from fvcli.io.stages import Stages
from fvcli.io.write.existing import Shape
from fvcli.io.write.matrices import Sheet, check_fits, check_records_skipped, export
from fvcli.io.write.publish import Output
from fvcli.io.write.records import Datasets, attributes
from fvcli.io.write.scratch import Journal, unnamed_file
from fvcli.mixture.file import model_record

log = logging.getLogger("fvcli")
ITEM_COST = 100  # rows: finishing and writing a vector takes about as long as scoring this many


@contextmanager
def encoded(catalog: Catalog, encoder: Encoder, machine: Machine, output: Output) -> Iterator[Vectors]:
    """A catalog's vectors, in a temporary file beside the output. It has a name only if workers need one."""
    with output.writing(), output.temporary() if machine.scheduler else unnamed_file(output) as file:
        known = len(catalog.skipped)
        for _, piece in encoder.vectors(catalog, encoder.blocks(catalog, catalog.items), machine):
            file.write(piece.data)
        file.flush()
        if machine.scheduler:
            os.fsync(file.fileno())  # or other nodes may not see all of it
        failed = {skipped.name for skipped in catalog.skipped[known:]}
        kept = replace(catalog, items=[item for item in catalog.items if item.name not in failed])
        if not kept.items:
            raise FvError("every item was skipped", "Nothing was written.")
        path = file.name if machine.scheduler else f"/dev/fd/{file.fileno()}"
        source = Source(catalog.sources[0].name, path, file.tell())
        yield Vectors(
            Stored(source, "", (len(kept.items), encoder.recipe.length), encoder.dtype, offset=0),
            np.arange(len(kept.items)),
            kept.names,
            labels=kept.labels,
            groups=kept.groups,
            model=encoder.recipe.model.fingerprint,
            options=encoder.options,
            inputs=kept.fingerprint(),
            stages=stages_of(catalog.stages, encoder.recipe),
        )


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
    stages = stages_of(catalog.stages, encoder.recipe)
    attrs = attributes(
        "vectors",
        fingerprint,
        encoder.options,
        sorted_by_name=int(catalog.sorted_by_name),
        **stages.attributes,
    )
    if job.shard:
        items = items[plan.share(job.shard, [item.rows + ITEM_COST for item in items])]
        attrs |= job.shard.attributes(catalog.fingerprint(), precision=encoder.dtype.name)
        if job.shard.number:
            catalog.skipped = []  # every shard has found these, and the first records them

    def sheet(kept: list[Item]) -> Sheet:
        return Sheet(attrs, length, encoder.dtype, _datasets(catalog, kept), stages)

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


def stages_of(rows: Stages, recipe: Recipe) -> Stages:
    """All that makes vectors: the stages of their `rows`, the model and the recipe."""
    whitener = {} if recipe.whitener is None else {"whitener": recipe.whitener}
    return rows.plus("model", *model_record(recipe.model)).plus("recipe", recipe.recorded, whitener)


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
