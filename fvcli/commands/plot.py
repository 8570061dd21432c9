"""plot: gather what each kind of file shows, in a size that a picture can hold."""

from __future__ import annotations

from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from fvcli.containers.arrays import Container
from fvcli.containers.files import Files
from fvcli.containers.formats import read
from fvcli.containers.recorded import kind_of
from fvcli.containers.source import DAMAGED, reading
from fvcli.core.model import Model
from fvcli.core.moments import Rows
from fvcli.engine import plan
from fvcli.engine.executor import Machine
from fvcli.engine.job import Job
from fvcli.errors import FvError, UsageError
from fvcli.inputs.arguments import split_path
from fvcli.inputs.catalog import Catalog
from fvcli.inputs.discover import is_model
from fvcli.inputs.labels import sort_labels
from fvcli.inputs.opening import InputOptions
from fvcli.kinds.model import load_model
from fvcli.kinds.vectors import Vectors, open_vectors
from fvcli.output.publish import Output
from fvcli.passes.products import square_kernel
from fvcli.plots import figures
from fvcli.progress import progress

MOST_ROWS, MOST_VECTORS, MOST_PIXELS = 5000, 2000, 500
BLOCK_VALUES = 1 << 20


def plot(job: Job, file: str, data: Sequence[str], options: InputOptions) -> None:
    catalog = job.catalog(data, options, row_labels=True) if data else None
    figure = draw(job.files, file, catalog, options)
    save(figure, job.start())


def draw(files: Files, file: str, data: Catalog | None, options: InputOptions) -> Figure:
    container = files.open_whole(split_path(file)[0])
    kind = kind_of(container) or ("mixture" if is_model(container) else "vectors")
    if kind in ("mixture", "estimate"):
        model = load_model(files, file)
        picture = figures.estimate if model.classes else figures.mixture
        return picture(model, _sample(data, model) if data else None)
    if data:
        raise UsageError(f"--data goes with a model, and {file} holds {kind}")
    if kind == "vectors":
        return _vectors(open_vectors(files, file).choose(files, options))
    if kind == "kernel":
        with reading(container.source.name):
            return _kernel(container)
    raise FvError(f"{file}: there is no picture of a {kind} file", "plot takes a model, vectors or a kernel.")


def save(figure: Figure, output: Output) -> None:
    undated = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}.get(output.format)
    with output.publish() as file, matplotlib.rc_context({"svg.hashsalt": "fvcli"}):
        figure.savefig(file, format=output.format, dpi=110, metadata=undated)


def _sample(data: Catalog, model: Model) -> Rows:
    data.require_for(model)
    data.require_rows()
    blocks = plan.pooled_blocks(
        plan.sample(plan.whole(data.items), MOST_ROWS, np.random.default_rng(0)), model.input_dims
    )
    return Rows.join([model.prepare(rows, double=True) for block in blocks for rows in block.batches()])


def _vectors(vectors: Vectors) -> Figure:
    """The first two principal components, from the kernel of at most MOST_VECTORS of them."""
    count = len(vectors.rows)
    shown = vectors.part(sorted(np.random.default_rng(0).permutation(count)[:MOST_VECTORS].tolist()))
    kernel = square_kernel(shown, Machine())
    kernel -= kernel.mean(axis=0)
    kernel -= kernel.mean(axis=1, keepdims=True)
    values, axes = np.linalg.eigh(np.pad(kernel, (0, 1)))  # one vector alone still gets two axes
    values = np.maximum(values[::-1], 0)
    return figures.vectors(
        axes[:-1, :-3:-1] * np.sqrt(values[:2]), values[:2] / (values.sum() or 1), shown.labels, count
    )


def _kernel(container: Container) -> Figure:
    """Ordered by label, and averaged in squares when it has more rows than the picture has pixels."""
    matrix = container.array("kernel")
    if matrix is None or len(matrix.shape) != 2 or not matrix.size:
        raise FvError("it has no `kernel`", DAMAGED)
    sides = [
        _pixels(container.texts(key), n)
        for key, n in zip(("row_labels", "column_labels"), matrix.shape, strict=True)
    ]
    (row_pixels, row_ends), (column_pixels, column_ends) = sides
    order, widths = np.argsort(column_pixels, kind="stable"), np.bincount(column_pixels)
    sums, step = np.zeros((row_pixels.max() + 1, len(widths))), max(BLOCK_VALUES // matrix.shape[1], 1)
    with progress("plot", matrix.shape[0]) as advance:
        for start in range(0, matrix.shape[0], step):
            rows = slice(start, min(start + step, matrix.shape[0]))
            block = read(matrix, (rows, matrix.whole[1]))[:, order]
            np.add.at(sums, row_pixels[rows], np.add.reduceat(block, np.cumsum(widths) - widths, axis=1))
            advance(len(block))
    return figures.kernel(
        sums / np.outer(np.bincount(row_pixels), widths), matrix.shape, row_ends, column_ends
    )


def _pixels(labels: list[str] | None, count: int) -> tuple[np.ndarray, dict[str, int]]:
    """Each item's pixel, and the place at which each label's items end."""
    ranks = {label: i for i, label in enumerate(sort_labels(labels or []))}
    codes = np.array([ranks[label] for label in labels] if labels else [0] * count)
    places = np.argsort(np.argsort(codes, kind="stable"))
    return places * min(count, MOST_PIXELS) // count, dict(
        zip(ranks, np.cumsum(np.bincount(codes)).tolist(), strict=False)
    )
