"""sample: drawing rows from a model."""

from __future__ import annotations

import logging
from collections.abc import Iterator

import numpy as np

from fvcli.io.write.publish import Output
from fvcli.mixture.model import Model, data_columns, lossy_steps, mixture_columns, to_data_space
from fvcli.mixture.samples_file import Draws, Samples, write_samples
from fvcli.progress import progress

log = logging.getLogger("fvcli")


def write_draws(
    output: Output, model: Model, rows: int, seed: int, with_labels: bool, piece_rows: int
) -> None:
    mixture = model.mixture
    lossy = lossy_steps(model)
    samples = Samples(
        rows=rows,
        columns=mixture_columns(model) if lossy else data_columns(model),
        dtype=np.dtype(np.int64 if mixture.discrete else np.float64),
        labels=list(model.classes or map(str, range(mixture.components))) if with_labels else None,
        model=model.fingerprint,
        options={"seed": seed, "space": "mixture" if lossy else "data"},
    )
    if lossy:
        log.info("the rows are in the space of the mixture, since %s cannot be undone", " and ".join(lossy))
    else:
        log.info("the rows are in the space of the data")
    write_samples(output, samples, _draws(model, rows, seed, piece_rows, in_data_space=not lossy))


def _draws(model: Model, rows: int, seed: int, piece_rows: int, in_data_space: bool) -> Iterator[Draws]:
    """A piece at a time. Each row's component is drawn afresh, so any run of the rows is a fair sample."""
    mixture = model.mixture
    random = np.random.default_rng(seed)
    with progress("sample", rows) as advance:
        for start in range(0, rows, piece_rows):
            count = min(piece_rows, rows - start)
            components = random.choice(mixture.components, count, p=mixture.weights)
            values = random.standard_normal((count, mixture.dims))
            for k in np.unique(components):
                members = components == k
                values[members] = mixture.sample(k, values[members])
            # A column that never varied has a variance only so that it has a density.
            values[:, model.constant] = mixture.means[0, model.constant]
            yield Draws(to_data_space(model, values) if in_data_space else values, components)
            advance(count)
