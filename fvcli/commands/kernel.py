"""kernel: the matrix of dot products, or each row's nearest items."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np

from fvcli.containers.arrays import Stored
from fvcli.containers.source import Source
from fvcli.core.options import VectorOptions
from fvcli.engine import plan
from fvcli.engine.executor import Machine
from fvcli.engine.job import Job
from fvcli.inputs.catalog import Catalog
from fvcli.inputs.opening import InputOptions
from fvcli.kinds.neighbours import write_neighbours
from fvcli.kinds.shards import Shard
from fvcli.kinds.vectors import Vectors, open_vectors
from fvcli.output.matrices import Sheet, check_fits, export
from fvcli.output.publish import Output
from fvcli.output.records import Datasets, attributes
from fvcli.output.scratch import scratch_for
from fvcli.passes.products import Product, highest, sides
from fvcli.passes.vectorize import Encoder, open_encoder

log = logging.getLogger("fvcli")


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
    machine = job.machine
    operands = [(rows, reading)]
    if columns or select_columns:
        operands.append((columns or rows, replace(reading, select=select_columns)))
    with ExitStack() as stack:
        if model:
            encoder = open_encoder(job, model, options or VectorOptions(), reference, reading)
            catalogs = [job.catalog([path], how) for path, how in operands]
            output = job.start()
            for catalog in catalogs:
                encoder.check(catalog)
            vectors = [
                stack.enter_context(encoded(catalog, encoder, machine, output)) for catalog in catalogs
            ]
            machine = machine.local  # no worker can see these vectors
        else:
            vectors = [open_vectors(job.files, path).choose(job.files, how) for path, how in operands]
            output = job.start()
        product = Product(vectors[0], vectors[1] if len(vectors) > 1 else None, machine)
        write_kernel(product, output, top, job.shard)


def write_kernel(
    product: Product, output: Output, top: int | None = None, shard: Shard | None = None
) -> None:
    left, columns = product.left, product.columns
    left.require_like(columns.file, columns.length, columns.model, columns.options)
    kind = "neighbours" if top else "kernel"
    attrs = attributes(kind, left.model or columns.model, left.options or columns.options or {})
    bands = sides(len(left.rows))
    if shard:
        attrs |= shard.attributes(
            left.fingerprint() + columns.fingerprint(), top=top, precision=product.dtype.name
        )
        bands = bands[plan.share(shard, [len(band) for band in bands])]
    rows = range(bands[0].start, bands[-1].stop) if bands else range(0)
    datasets: Datasets = {}
    for prefix, vectors in (("row", left.part(rows)), ("column", columns)):
        datasets[f"{prefix}_names"] = vectors.names
        if vectors.labels is not None:
            datasets[f"{prefix}_labels"] = vectors.labels
    if top:
        _write_top(product, bands, min(top, len(columns.rows)), output, attrs, datasets)
        return
    sheet = Sheet(attrs, len(columns.rows), product.dtype, datasets)
    check_fits(output, sheet, product.machine.memory)
    with scratch_for(output, sheet.width, sheet.dtype) as scratch:
        for tile, values in product.symmetric_tiles(bands):
            scratch.write(tile.rows.start - rows.start, tile.columns.start, values)
        export(output, sheet, scratch.blocks(len(rows)))
    log.info("a kernel of %d rows and %d columns", *sheet.shape)


def _write_top(
    product: Product, bands: list[range], top: int, output: Output, attrs: dict[str, Any], datasets: Datasets
) -> None:
    def nearest() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for band, results in groupby(
            product.compute(product.tiles(bands), top), key=lambda result: result[0].rows
        ):
            best = np.empty((len(band), 0), product.dtype), np.empty((len(band), 0), np.int64)
            for tile, scores, indices in results:
                assert indices is not None
                best = highest(
                    np.hstack([best[0], scores]), np.hstack([best[1], indices + tile.columns.start]), top
                )
            yield best

    write_neighbours(output, Sheet(attrs, top, product.dtype, datasets), nearest())
    log.info("the %d nearest items of each of %d rows", top, len(datasets["row_names"]))


@contextmanager
def encoded(catalog: Catalog, encoder: Encoder, machine: Machine, output: Output) -> Iterator[Vectors]:
    """A catalog's vectors in a file with no name, for kernel -m."""
    with scratch_for(output, encoder.recipe.length, encoder.dtype) as scratch:
        count = 0
        for _, vectors in encoder.vectors(catalog, encoder.blocks(catalog, catalog.items), machine):
            scratch.write(count, 0, vectors)
            count += len(vectors)
        size = count * scratch.width * scratch.dtype.itemsize
        source = Source(catalog.sources[0].name, f"/dev/fd/{scratch.file.fileno()}", size)
        matrix = Stored(source, "", (count, scratch.width), scratch.dtype, offset=0)
        model = encoder.recipe.model.fingerprint
        yield Vectors(
            matrix,
            np.arange(count),
            catalog.names,
            catalog.labels,
            model,
            encoder.options,
            inputs=catalog.fingerprint(),
        )
