"""sample: draw rows from a model."""

from __future__ import annotations

import logging
from collections.abc import Iterator

import numpy as np

from fvcli.engine import plan
from fvcli.engine.job import Job
from fvcli.engine.memory import task_bytes
from fvcli.fit.kmeans import members_of
from fvcli.mixture.file import load_model
from fvcli.mixture.model import Model, data_columns, lossy_steps, mixture_columns, to_data_space
from fvcli.mixture.samples_file import Draws, Samples, write_samples
from fvcli.progress import progress

log = logging.getLogger("fvcli")
MODEL_COPIES = 3  # as read, and its factors


def sample(job: Job, model: str, rows: int, seed: int = 0, with_labels: bool = False) -> None:
    loaded = load_model(job.files, model)
    mixture = loaded.mixture
    lossy = lossy_steps(loaded)
    samples = Samples(
        rows=rows,
        columns=mixture_columns(loaded) if lossy else data_columns(loaded),
        dtype=np.dtype(np.int64 if mixture.discrete else np.float64),
        labels=list(loaded.classes or map(str, range(mixture.components))) if with_labels else None,
        model=loaded.fingerprint,
        options={"seed": seed, "space": "mixture" if lossy else "data"},
    )
    output = job.start()
    held = MODEL_COPIES * sum(array.nbytes for array in mixture.arrays().values())
    job.machine.admit(held, 2 * task_bytes(mixture.dims, 0))
    if lossy:
        log.info("the rows are in the space of the mixture, since %s cannot be undone", " and ".join(lossy))
    else:
        log.info("the rows are in the space of the data")
    write_samples(output, samples, _draws(loaded, rows, seed, in_data_space=not lossy))


def _draws(model: Model, rows: int, seed: int, in_data_space: bool) -> Iterator[Draws]:
    """A piece at a time. Each row's component is drawn afresh, so any run of the rows is a fair sample."""
    mixture = model.mixture
    random = np.random.default_rng(seed)
    step = plan.piece_rows(mixture.dims)
    with progress("sample", rows) as advance:
        for start in range(0, rows, step):
            count = min(step, rows - start)
            components = random.choice(mixture.components, count, p=mixture.weights)
            values = random.standard_normal((count, mixture.dims))
            for k, members in enumerate(members_of(components, mixture.components)):
                if len(members):
                    values[members] = mixture.sample(k, values[members])
            # A column that never varied has a variance only so that it has a density.
            values[:, model.constant] = mixture.means[0, model.constant]
            yield Draws(to_data_space(model, values) if in_data_space else values, components)
            advance(count)
