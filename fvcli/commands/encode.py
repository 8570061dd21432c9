"""encode: write a catalog's vectors, whole, as a shard, or with checkpoints."""

from __future__ import annotations

import logging
from collections.abc import Sequence

import numpy as np

from fvcli.core.options import VectorOptions
from fvcli.engine import plan
from fvcli.engine.executor import Machine
from fvcli.engine.job import Job
from fvcli.errors import FvError, UsageError
from fvcli.inputs.catalog import Catalog, printable
from fvcli.inputs.items import Item
from fvcli.inputs.opening import InputOptions
from fvcli.output.checkpoint import Checkpoint
from fvcli.output.matrices import Sheet, check_fits, export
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
    if reading.on_error == "skip" and job.format not in ("h5", "npz", "mat", "hloc"):
        cause = f"--on-error skip must record what it skips, and {job.format} has no room for that"
        raise UsageError(cause, "Write HDF5, npz or mat.")
    encoder = open_encoder(job, model, options, reference, reading)
    catalog = job.catalog(inputs, reading)
    encoder.check(catalog)
    output = job.start(catalog, encoder.recipe.model.fingerprint, encoder.options, reading)
    machine, shard, checkpoint = job.machine, job.shard, job.checkpoint
    items = catalog.items
    attrs = attributes("vectors", encoder.recipe.model.fingerprint, encoder.options)
    attrs["sorted_by_name"] = int(catalog.sorted_by_name)
    if shard:
        items = items[plan.share(shard, [item.rows + ITEM_COST for item in items])]
        attrs |= shard.attributes(catalog.fingerprint(), precision=encoder.dtype.name)
        catalog.skipped = (
            catalog.skipped if shard.number == 0 else []
        )  # all shards find these; one records them

    def sheet(kept: list[Item]) -> Sheet:
        return Sheet(attrs, encoder.recipe.length, encoder.dtype, _datasets(catalog, kept))

    check_fits(output, sheet(items), machine.memory)
    blocks = encoder.blocks(catalog, items)
    if not (catalog.skipping or checkpoint):
        export(output, sheet(items), (vectors for _, vectors in encoder.vectors(catalog, blocks, machine)))
    else:
        # Which rows there will be is known only at the end, or they must outlive the process.
        with unnamed_file(output) as file:
            shape = encoder.recipe.length, encoder.dtype
            scratch = checkpoint.journal(*shape) if checkpoint else Journal(file, *shape)
            failed = _stage(catalog, encoder, blocks, machine, scratch, checkpoint)
            items = [item for item in items if item.name not in failed]
            if not items and not shard:
                raise FvError("every item was skipped", "Nothing was written.")
            export(output, sheet(items), scratch.blocks(len(items)))
    skipped = f"; {len(catalog.skipped)} skipped" if catalog.skipping else ""
    rows = sum(item.rows for item in items)
    log.info("%d vectors of length %d from %d rows%s", len(items), encoder.recipe.length, rows, skipped)


def _stage(
    catalog: Catalog,
    encoder: Encoder,
    blocks: list[plan.Block],
    machine: Machine,
    scratch: Journal,
    checkpoint: Checkpoint | None,
) -> set[str]:
    """Fill `scratch`, from the checkpoint on. Returns the names of the items that failed."""
    saved = checkpoint.load() if checkpoint else None
    state = saved.state if saved else {"blocks": 0, "failed": []}
    before = len(catalog.skipped)
    if state["blocks"]:
        log.info("resuming after %d vectors", scratch.rows)
    for name, cause in state["failed"]:
        catalog.reject(name, FvError(cause))
    for number, vectors in encoder.vectors(catalog, blocks[state["blocks"] :], machine):
        scratch.append(vectors)
        if checkpoint and checkpoint.due():
            failed = [(name, error.cause) for name, error in catalog.skipped[before:]]
            checkpoint.save({"blocks": number + 1, "failed": failed})
    return {skipped.name for skipped in catalog.skipped[before:]}


def _datasets(catalog: Catalog, items: list[Item]) -> Datasets:
    datasets: Datasets = {
        "names": [item.name for item in items],
        "counts": np.array([item.rows for item in items], np.int64),
    }
    if catalog.labels:
        datasets["labels"] = [item.label for item in items]
    if catalog.groups:
        datasets["groups"] = [item.group for item in items]
    if catalog.skipping:
        datasets["skipped_names"] = [printable(skipped.name) for skipped in catalog.skipped]
        datasets["skipped_reasons"] = [printable(skipped.error.cause) for skipped in catalog.skipped]
    return datasets
