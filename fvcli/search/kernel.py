"""kernel: the matrix of dot products, or each row's nearest items."""

from __future__ import annotations

import logging
from collections import Counter

import numpy as np

from fvcli.encode.options import with_defaults
from fvcli.encode.vectors import Vectors
from fvcli.engine import plan
from fvcli.engine.executor import Machine
from fvcli.engine.job import Job
from fvcli.io.read.skipping import SKIPPED
from fvcli.io.write.matrices import Sheet, check_fits, export
from fvcli.io.write.publish import Output
from fvcli.io.write.records import Datasets, attributes
from fvcli.io.write.scratch import scratch_for
from fvcli.search.identity import copy_numbers, own_columns
from fvcli.search.neighbours import write_neighbours
from fvcli.search.operands import sides
from fvcli.search.products import Product

log = logging.getLogger("fvcli")
MAX_SPARE = 64


def kernel(job: Job, operands: list[Vectors], top: int | None = None) -> None:
    """The rows are the items of the first of the one or two `operands`, and the columns those of the last."""
    left, columns = operands[0], operands[-1]
    left.require_like(columns.file, columns.length, columns.model, columns.options, columns.stages)
    paths = [side.matrix.source.path for side in operands if not side.inputs]
    job.depend_on([path for path in paths if job.files.includes(path)])  # and not the codes made just now
    output = job.start()
    product = Product(left, columns if len(operands) > 1 else None, _who_sees(operands, job.machine, output))
    kind = "neighbours" if top else "kernel"
    options = with_defaults(left.options or columns.options or {})
    stages = left.stages.merged(columns.stages)
    attrs = attributes(kind, left.model or columns.model, options, **stages.attributes)
    row_sides = sides(len(left.rows))
    if job.shard:
        inputs = left.fingerprint() + columns.fingerprint()
        attrs |= job.shard.attributes(inputs, top=top, precision=product.dtype.name)
        row_sides = row_sides[plan.share(job.shard, [len(side) for side in row_sides])]
    rows = range(row_sides[0].start, row_sides[-1].stop) if row_sides else range(0)
    selves = own_columns(left, columns)
    datasets = {
        **left.table.take(rows).without("marks").datasets("row_"),
        "row_selves": selves[rows.start : rows.stop],
        **columns.table.without("marks").datasets("column_"),
        # Every shard has found the skipped items, and the first records them.
        **_skipped(operands, recorded=not (job.shard and job.shard.number)),
    }
    if output.format == "h5":  # which evaluate may score
        row_copies, column_copies = copy_numbers(left, columns, selves)
        if row_copies.any():
            datasets |= {"row_copies": row_copies[rows.start : rows.stop], "column_copies": column_copies}

    if top:
        spare = _spare(output, columns, datasets.get("column_copies"))
        sheet = Sheet(attrs, min(top + spare, len(columns.rows)), product.dtype, datasets)
        write_neighbours(output, sheet, product.nearest(row_sides, sheet.width), top)
        log.info("the %d nearest items of each of %d rows", min(top, sheet.width), len(rows))
        return
    sheet = Sheet(attrs, len(columns.rows), product.dtype, datasets)
    check_fits(output, sheet, product.machine.admit)
    with scratch_for(output, sheet.width, sheet.dtype) as scratch:
        for tile, values in product.symmetric_tiles(row_sides):
            scratch.write(tile.rows.start - rows.start, tile.columns.start, values)
        export(output, sheet, scratch.pieces(len(rows)))
    log.info("a kernel of %d rows and %d columns", *sheet.shape)


def _skipped(operands: list[Vectors], recorded: bool) -> Datasets:
    """The items that were skipped as they were encoded just now. Both sides may have met the same one."""
    records = [side.skipped for side in operands if side.inputs and side.skipped]
    pairs = dict.fromkeys(
        pair for record in records if recorded for pair in zip(*(record[key] for key in SKIPPED), strict=True)
    )
    return {key: [pair[i] for pair in pairs] for i, key in enumerate(SKIPPED)} if records else {}


def _spare(output: Output, columns: Vectors, copies: np.ndarray | None) -> int:
    """The neighbours to find beyond --top, in place of those that pairs and evaluate leave out."""
    if output.format != "h5":
        return int(output.format == "pairs")  # for the row's own item
    # For its own item or group, its copies, and one more that shows whether the list ends within a tie.
    sizes = Counter(filter(None, columns.groups or ()))
    most_copies = 0 if copies is None else int(np.bincount(copies)[1:].max())
    return min(max(sizes.values(), default=1) + most_copies + 1, MAX_SPARE)


def _who_sees(vectors: list[Vectors], machine: Machine, output: Output) -> Machine:
    """The cluster, unless the output, and so the vectors' files, are on a disk that it does not share."""
    if machine.sees([operand.matrix.source for operand in vectors]):
        return machine
    log.warning("the workers cannot see %s, so the vectors are multiplied here", output.folder)
    return machine.local
