"""encode: write a catalog's vectors, whole, as a shard, or with checkpoints."""

from __future__ import annotations

import logging

import numpy as np

from fvcli.errors import FvError
from fvcli.io.catalog import Catalog, printable
from fvcli.io.checkpoint import Checkpoint
from fvcli.io.export import Sheet, check_fits, export
from fvcli.io.items import Item
from fvcli.io.publish import Output
from fvcli.io.records import Datasets, attributes
from fvcli.io.scratch import Scratch, scratch_for
from fvcli.io.shards import Shard
from fvcli.run import plan
from fvcli.run.encoder import Encoder
from fvcli.run.executor import Machine

log = logging.getLogger("fvcli")
ITEM_COST = 100  # rows: finishing and writing a vector takes about as long as scoring this many


def encode(
    catalog: Catalog,
    encoder: Encoder,
    machine: Machine,
    output: Output,
    shard: Shard | None = None,
    checkpoint: Checkpoint | None = None,
) -> None:
    """`catalog` has passed the encoder's check."""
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
        with scratch_for(output, encoder.recipe.length, encoder.dtype, checkpoint) as scratch:
            failed = _stage(catalog, encoder, blocks, machine, scratch, checkpoint)
            items = [item for item in items if item.name not in failed]
            if not items and not shard:
                raise FvError("every item was skipped", "Nothing was written.")
            export(checkpoint.output if checkpoint else output, sheet(items), scratch.blocks(len(items)))
    skipped = f"; {len(catalog.skipped)} skipped" if catalog.skipping else ""
    rows = sum(item.rows for item in items)
    log.info("%d vectors of length %d from %d rows%s", len(items), encoder.recipe.length, rows, skipped)


def _stage(
    catalog: Catalog,
    encoder: Encoder,
    blocks: list[plan.Block],
    machine: Machine,
    scratch: Scratch,
    checkpoint: Checkpoint | None,
) -> set[str]:
    """Fill `scratch`, from the checkpoint on. Returns the names of the items that failed."""
    state, before = (
        (checkpoint and checkpoint.state()) or {"blocks": 0, "vectors": 0, "failed": []},
        len(catalog.skipped),
    )
    if state["blocks"]:
        log.info("resuming after %d vectors", state["vectors"])
    for name, cause in state["failed"]:
        catalog.reject(name, FvError(cause))
    written = state["vectors"]
    for number, vectors in encoder.vectors(catalog, blocks[state["blocks"] :], machine):
        scratch.write(written, 0, vectors)
        written += len(vectors)
        if checkpoint and checkpoint.due():
            failed = [(name, error.cause) for name, error in catalog.skipped[before:]]
            checkpoint.save_state(scratch.file, {"blocks": number + 1, "vectors": written, "failed": failed})
    return {skipped.name for skipped in catalog.skipped[before:]}


def _datasets(catalog: Catalog, items: list[Item]) -> Datasets:
    datasets: Datasets = {
        "names": [item.name for item in items],
        "counts": np.array([item.rows for item in items], np.int64),
    }
    if catalog.labels:
        datasets["labels"] = [item.label for item in items]
    if catalog.skipping:
        datasets["skipped_names"] = [printable(skipped.name) for skipped in catalog.skipped]
        datasets["skipped_reasons"] = [printable(skipped.error.cause) for skipped in catalog.skipped]
    return datasets
