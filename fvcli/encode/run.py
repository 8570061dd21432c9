"""Items' vectors: written whole, as a shard or with checkpoints, or kept only for a while."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np

from fvcli.batch import Batch
from fvcli.encode.encoder import Encoder
from fvcli.encode.recipe import Recipe
from fvcli.encode.vectors import Vectors, require_format_holds
from fvcli.engine import plan
from fvcli.engine.executor import Machine
from fvcli.engine.job import Job
from fvcli.errors import FvError
from fvcli.fit.outliers import far_items, far_names, warn_of_far_items
from fvcli.io.arrays import Stored
from fvcli.io.item_table import ItemTable
from fvcli.io.read.catalog import Catalog
from fvcli.io.read.skipping import skipped_datasets
from fvcli.io.source import Source
from fvcli.io.stages import Stages, differences
from fvcli.io.write.matrices import Sheet, check_fits, export
from fvcli.io.write.publish import Output
from fvcli.io.write.records import attributes
from fvcli.io.write.scratch import Journal, unnamed_file
from fvcli.mixture.file import model_record

if TYPE_CHECKING:
    from fvcli.extract.extraction import Extraction

log = logging.getLogger("fvcli")
ITEM_COST = 100  # rows: finishing and writing a vector takes about as long as scoring this many
ALL = slice(None)  # of a catalog's items, where a function can also take only its `own` run of them


def check(items: Catalog | Extraction, encoder: Encoder) -> None:
    """That the encoder can take these items. Call it once a job."""
    model = encoder.recipe.model
    if isinstance(items, Catalog):
        encoder.check(items)
        warn_of_far_items(far_names(model, items.items) if _uses_model(encoder) else [])
    elif model.stages.origin and (
        text := differences(items.stages.making, {"extractor": model.stages.origin})
    ):
        raise FvError(
            f"the images would not be described like the model's own: {text}", "Leave that option out."
        )
    elif items.dims != model.input_dims:
        cause = f"the descriptors would have dimension {items.dims}, and the model takes {model.input_dims}"
        raise FvError(cause, "Check --network.")


def stages_of(rows: Stages, recipe: Recipe) -> Stages:
    """All that makes vectors: the stages of their `rows`, the model and the recipe."""
    whitener = {} if recipe.whitener is None else {"whitener": recipe.whitener}
    return rows.plus("model", *model_record(recipe.model)).plus("recipe", recipe.recorded, whitener)


def vector_pieces(
    items: Catalog | Extraction, encoder: Encoder, machine: Machine, own: slice = ALL
) -> Iterator[np.ndarray]:
    """The vectors in order, a few at a time. An item that is skipped on the way has none."""
    if isinstance(items, Catalog):
        blocks = encoder.blocks(items, items.items[own])
        yield from (vectors for _, vectors in encoder.vectors(items, blocks, machine))
        return
    # Each task encodes what it has just described, so the descriptors are never written.
    block_rows = items.block_images * int(items.table.get("counts").max(initial=0))
    vector_bytes = items.block_images * encoder.recipe.length * encoder.dtype.itemsize
    block_bytes = encoder.batch_bytes(block_rows) + vector_bytes
    far: list[str] = []
    with closing(items.batches(machine, partial(_encode_images, encoder), block_bytes)) as results:
        for places, (vectors, is_far) in results:
            far += [items.table.names[place] for place in compress(places, is_far)]
            yield vectors
    warn_of_far_items(far)


def _encode_images(encoder: Encoder, batch: Batch) -> tuple[np.ndarray, Iterable[bool]]:
    """Their vectors, and which of them lie far from the model."""
    return encoder.encode_batch(batch), far_items(encoder.recipe.model, batch) if _uses_model(encoder) else ()


def _uses_model(encoder: Encoder) -> bool:
    return not encoder.recipe.options.mean


@contextmanager
def encoded(
    items: Catalog | Extraction, encoder: Encoder, machine: Machine, output: Output, own: slice = ALL
) -> Iterator[Vectors]:
    """Their vectors, in a temporary file beside the output. It has a name only if workers need one."""
    with output.writing(), output.temporary() if machine.scheduler else unnamed_file(output) as file:
        known = len(items.skipped)
        for piece in vector_pieces(items, encoder, machine, own):
            file.write(piece.data)
        file.flush()
        if machine.scheduler:
            os.fsync(file.fileno())  # or other nodes may not see all of it
        table = items.table
        table = _without(
            table.take(range(len(table))[own]), {skipped.name for skipped in items.skipped[known:]}
        )
        if not len(table):
            raise FvError("every item was skipped", "Nothing was written.")
        path = file.name if machine.scheduler else f"/dev/fd/{file.fileno()}"
        source = Source(items.sources[0].name if items.sources else "the input", path, file.tell())
        yield Vectors(
            Stored(source, "", (len(table), encoder.recipe.length), encoder.dtype, offset=0),
            np.arange(len(table)),
            table,
            model=encoder.recipe.model.fingerprint,
            options=encoder.options,
            sorted_by_name=_sorted_by_name(items),
            inputs=items.fingerprint(),
            stages=stages_of(items.stages, encoder.recipe),
            skipped=skipped_datasets([items]),
        )


def write_encoded(job: Job, items: Catalog | Extraction, encoder: Encoder) -> None:
    """Encode straight into the job's output. Images come already cut to the job's shard."""
    recipe = encoder.recipe
    catalog = items if isinstance(items, Catalog) else None
    output = job.start(
        catalog, recipe.model.fingerprint, encoder.options, items.stages.attributes, items.skipping
    )
    stages = stages_of(items.stages, recipe)
    attrs = _attributes(recipe.model.fingerprint, encoder.options, _sorted_by_name(items), stages)
    table = items.table
    own = slice(0, len(table))
    if job.shard:
        attrs |= job.shard.attributes(items.fingerprint(), precision=encoder.dtype.name)
    if job.shard and catalog:
        own = plan.share(job.shard, table.get("counts") + ITEM_COST)
        table = table.take(range(own.start, own.stop))
        if job.shard.number:
            catalog.skipped = []  # every shard has found these, and the first records them

    def sheet(kept: ItemTable) -> Sheet:
        return Sheet(attrs, recipe.length, encoder.dtype, kept.datasets() | skipped_datasets([items]), stages)

    check_fits(output, sheet(table), job.machine.admit)
    known = len(items.skipped)  # those were skipped on opening, which every run does again
    if catalog:
        pieces = _from_checkpoint(job, catalog, encoder, encoder.blocks(catalog, catalog.items[own]))
    else:
        pieces = vector_pieces(items, encoder, job.machine)
    # The vectors wait on the disk if their number is known only at the end, if they must outlive the
    # process, or if the writer needs the memory that the tasks are using.
    if items.skipping or job.checkpoint or output.format == "mat":
        if job.checkpoint:
            journal = job.checkpoint.journal(recipe.length, encoder.dtype)
        else:
            journal = Journal(job.enter(unnamed_file(output)), recipe.length, encoder.dtype)
        for piece in pieces:
            journal.append(piece)
        table = _without(table, {skipped.name for skipped in items.skipped[known:]})
        if not len(table) and not job.shard:
            raise FvError("every item was skipped", "Nothing was written.")
        pieces = journal.pieces(len(table))
    export(output, sheet(table), pieces)

    skipped = f"; {len(items.skipped)} skipped" if items.skipping else ""
    rows = table.get("counts").sum()
    log.info("%d vectors of length %d from %d rows%s", len(table), recipe.length, rows, skipped)


def write_vectors(output: Output, vectors: Vectors, machine: Machine) -> None:
    """Copy vectors or codes that wait in a temporary file to an output."""
    if vectors.reduction:
        require_format_holds(output.format, vectors.reduction.type)
    attrs = _attributes(vectors.model, vectors.options or {}, vectors.sorted_by_name, vectors.stages)
    sheet = Sheet(attrs, vectors.matrix.shape[1], vectors.matrix.dtype, vectors.datasets(), vectors.stages)
    check_fits(output, sheet, machine.admit)
    export(output, sheet, (part.read_stored() for part in vectors.parts(vectors.piece_items)))
    log.info("%d vectors of %s", len(vectors.rows), vectors.reduction or f"length {vectors.length}")


def _attributes(model: str, options: dict[str, Any], sorted_by_name: bool, stages: Stages) -> dict[str, Any]:
    return attributes("vectors", model, options, sorted_by_name=int(sorted_by_name), **stages.attributes)


def _from_checkpoint(
    job: Job, catalog: Catalog, encoder: Encoder, blocks: list[plan.Block]
) -> Iterator[np.ndarray]:
    """The vectors that the checkpoint, if there is one, does not have yet. It is saved between them."""
    checkpoint = job.checkpoint
    known = len(catalog.skipped)
    done = 0
    if checkpoint and (saved := checkpoint.load()):
        done = saved.state["blocks"]
        finished = sum(span.closes_item for block in blocks[:done] for span in block.spans)
        log.info("resuming after %d vectors", finished - len(saved.state["failed"]))
        for name, cause in saved.state["failed"]:
            catalog.reject(name, FvError(cause))
    for number, vectors in encoder.vectors(catalog, blocks[done:], job.machine):
        yield vectors
        if checkpoint and checkpoint.due():
            failed = [(skipped.name, skipped.error.cause) for skipped in catalog.skipped[known:]]
            checkpoint.save({"blocks": number + 1, "failed": failed})


def _without(table: ItemTable, names: set[str]) -> ItemTable:
    return (
        table.take([place for place, name in enumerate(table.names) if name not in names]) if names else table
    )


def _sorted_by_name(items: Catalog | Extraction) -> bool:
    """Whether fvcli chose their order, so that labels cannot be given by position."""
    return items.sorted_by_name if isinstance(items, Catalog) else True
