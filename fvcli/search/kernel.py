"""kernel: the matrix of dot products, or each row's nearest items."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

from fvcli.encode.encoder import open_encoder
from fvcli.encode.options import VectorOptions, with_defaults
from fvcli.encode.run import encoded
from fvcli.encode.vectors import Vectors, open_vectors, skipped_datasets
from fvcli.engine import plan
from fvcli.engine.executor import Machine
from fvcli.engine.job import Job
from fvcli.io.read.opening import InputOptions
from fvcli.io.shards import Shard
from fvcli.io.source import Source
from fvcli.io.write.existing import Existing
from fvcli.io.write.joining import join_matrices
from fvcli.io.write.matrices import Admit, Sheet, check_fits, check_records_skipped, export
from fvcli.io.write.publish import Output
from fvcli.io.write.records import Datasets, attributes
from fvcli.io.write.scratch import scratch_for
from fvcli.io.write.spreadsheet import is_number
from fvcli.search.neighbours import write_neighbours
from fvcli.search.products import Product, sides

log = logging.getLogger("fvcli")


def is_earlier(found: Existing) -> bool:
    return _is_table(found) or found.libsvm_start == 0 or found.is_expected_matrix


def _is_table(found: Existing) -> bool:
    """Any table of numbers has that layout, so it must also be a square kernel, or as wide as the new one."""
    columns = found.value_columns
    if not columns or columns[0] == "v0" or len(found.lines) < 2:
        return False
    first_row = found.lines[1]
    if not all(map(is_number, first_row[-len(columns) :])):
        return False
    return first_row[:1] == columns[:1] or bool(found.expected and found.expected[1] == len(columns))


def merge(shards: list[Source], output: Output, admit: Admit) -> None:
    join_matrices(shards, "kernel", output, admit)


def kernel(
    job: Job,
    rows: str,
    columns: str | None,
    reading: InputOptions,
    *,
    select_columns: tuple[str, ...] = (),
    top: int | None = None,
    model: str | None = None,
    options: VectorOptions | None = None,
    reference: Sequence[str] = (),
) -> None:
    """With a `model`, the files hold descriptors, which are encoded under `options` first."""
    operands = [(rows, reading)]
    if columns or select_columns:
        operands.append((columns or rows, replace(reading, select=select_columns)))
    if not model:
        opened = {path: open_vectors(job.files, path) for path in dict.fromkeys(path for path, _ in operands)}
        vectors = [opened[path].choose(job.files, how) for path, how in operands]
        output = job.start(shape=(len(vectors[0].rows), top or len(vectors[-1].rows)))
        write_kernel(_product(vectors, job.machine), output, top=top, shard=job.shard)
        return

    if reading.on_error == "skip":
        check_records_skipped(job.format)
    encoder = open_encoder(job, model, options or VectorOptions(), reference, reading)
    catalogs = [job.catalog([path], how) for path, how in operands]
    for catalog in catalogs:
        encoder.check(catalog)
    output = job.start(shape=(len(catalogs[0].items), top or len(catalogs[-1].items)))
    with ExitStack() as stack:
        vectors = [
            stack.enter_context(encoded(catalog, encoder, job.machine, output)) for catalog in catalogs
        ]
        if job.shard and job.shard.number:
            for catalog in catalogs:
                catalog.skipped = []  # every shard has found these, and the first records them
        product = _product(vectors, _who_sees(vectors, job.machine, output))
        write_kernel(product, output, top=top, shard=job.shard, skipped=skipped_datasets(catalogs))


def write_kernel(
    product: Product,
    output: Output,
    top: int | None = None,
    shard: Shard | None = None,
    skipped: Datasets | None = None,
) -> None:
    left = product.left
    columns = product.columns
    left.require_like(columns.file, columns.length, columns.model, columns.options, columns.stages)
    kind = "neighbours" if top else "kernel"
    options = with_defaults(left.options or columns.options or {})
    attrs = attributes(
        kind, left.model or columns.model, options, **left.stages.merged(columns.stages).attributes
    )
    row_sides = sides(len(left.rows))
    if shard:
        inputs = left.fingerprint() + columns.fingerprint()
        attrs |= shard.attributes(inputs, top=top, precision=product.dtype.name)
        row_sides = row_sides[plan.share(shard, [len(side) for side in row_sides])]
    rows = range(row_sides[0].start, row_sides[-1].stop) if row_sides else range(0)
    datasets = _described("row", left.part(rows)) | _described("column", columns) | (skipped or {})

    if top:
        spare = output.format == "pairs"  # for the row's own item, which pairs leave out
        sheet = Sheet(attrs, min(top + spare, len(columns.rows)), product.dtype, datasets)
        write_neighbours(output, sheet, product.nearest(row_sides, sheet.width), most_pairs=top)
        log.info("the %d nearest items of each of %d rows", min(top, sheet.width), len(rows))
        return
    sheet = Sheet(attrs, len(columns.rows), product.dtype, datasets)
    check_fits(output, sheet, product.machine.admit)
    with scratch_for(output, sheet.width, sheet.dtype) as scratch:
        for tile, values in product.symmetric_tiles(row_sides):
            scratch.write(tile.rows.start - rows.start, tile.columns.start, values)
        export(output, sheet, scratch.pieces(len(rows)))
    log.info("a kernel of %d rows and %d columns", *sheet.shape)


def _product(vectors: list[Vectors], machine: Machine) -> Product:
    return Product(vectors[0], vectors[1] if len(vectors) > 1 else None, machine)


def _described(side: str, vectors: Vectors) -> Datasets:
    known = {"names": vectors.names, "labels": vectors.labels, "groups": vectors.groups}
    return {f"{side}_{key}": texts for key, texts in known.items() if texts is not None}


def _who_sees(vectors: list[Vectors], machine: Machine, output: Output) -> Machine:
    """The cluster, unless the output, and so the vectors' files, are on a disk that it does not share."""
    if machine.sees([operand.matrix.source for operand in vectors]):
        return machine
    log.warning("the workers cannot see %s, so the vectors are multiplied here", output.folder)
    return machine.local
