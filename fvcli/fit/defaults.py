"""What a fit does where its options leave that open: the preprocessing, the model's size, and the effort.

Care is nearly free on a small problem, and takes minutes on a large one. Each figure here slides with the
size, so that one more row never changes the kind of answer.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fvcli.errors import FvError, UsageError
from fvcli.fit.options import FitOptions
from fvcli.io.stages import Stages
from fvcli.mixture.gaussian import GAUSSIANS
from fvcli.mixture.model import Model

MAX_ITERATIONS = 1000
MAX_COMPONENTS = 64
# A classifier learns each component's part of a vector apart, from the rows that the component gets.
ROWS_PER_COMPONENT = 128

# SIFT's values are a histogram, and its neighbouring bins are correlated. The root evens the bins out, and
# the PCA gives a diagonal mixture the uncorrelated columns that it assumes.
SIFT_DIMS = 128
SIFT_AXES = 80
MIN_PCA_ROWS = 8 * SIFT_DIMS

# The tolerance, in nats a row, is that of a large fit, less by the cube of how far the fit is from large.
LARGE_TOLERANCE = 0.008  # times sqrt(D), as the spread of the rows' own log-likelihoods is
WIDE = 100  # and times D over this, beyond it: rows that wide change components one by one, for little gain
FULL_TOLERANCE_SHARE = 0.7  # full components creep on for longer
LARGE_WORK = 2e7  # rows x parameters
FEW_PARAMETERS = 2000  # people read a small model's parameters, so it is fitted closely on any number of rows
MIN_TOLERANCE = 1e-9
FLOAT32_TOLERANCE = 3e-5  # smaller gains are lost in float32's rounding

# The start works on batches of rows drawn at random.
BATCH_ROWS_PER_COMPONENT = 100
BATCH_ROWS_PER_COLUMN = 25  # of a full covariance: with fewer, components collapse onto a few rows
MIN_BATCH_ROWS = 8192
USUAL_BATCH_ROWS = 25_000  # where the data fills all the batches
MAX_BATCH_VALUES = 1 << 23
MAX_SAMPLE_VALUES = 1 << 24
MAX_BATCHES = 8
# k-means++ chooses its centres among the first rows of the first batch.
SEEDING_ROWS_PER_COMPONENT = 16
USUAL_SEEDING_ROWS = 2048
USUAL_SEEDING_VALUES = 1 << 20

# The starts share a budget of work, counted in rows x parameters. That buys EM steps on one batch.
START_WORK = 5e8
STEP_OVERHEAD = 6e5  # what a step costs in the interpreter, however few its rows
SOFTMAX_PARAMETERS = 12  # a component's posterior costs as much as this many of its parameters
MAX_RESTARTS = 8
STEPS_PER_RESTART = 100
SHORT_EMS_PER_START = 6  # of the most steps each. Those that converge sooner leave room for more.
MIN_SHORT_EM_STEPS = 3
MAX_SHORT_EM_STEPS = 25
MIN_FULL_STEPS = 48  # k-means' round cells are a poor guess at full covariances, which need more moves


def with_initial_model(options: FitOptions, init: Model) -> FitOptions:
    """`options`, with what the initial model settles."""
    if init.mixture.name not in GAUSSIANS:
        raise FvError(f"--init is a {init.mixture.name} model", "Give a Gaussian one.")
    settled = init.settled_options()
    for name, value in settled.items():
        asked = getattr(options, name)
        # No axes are 0 as an option, and None in a model.
        if asked != getattr(FitOptions, name) and (asked or None) != (value or None):
            remedy = "Leave that option out: the model settles it."
            raise UsageError(f"the --init model has {name} = {value}", remedy)
    settled["pca"] = settled["pca"] or 0
    return replace(options, **settled)


def with_defaults(options: FitOptions, stages: Stages, rows: int, dims: int) -> tuple[FitOptions, Effort]:
    """`options` with none left open, for that many `rows` of `dims` values which these `stages` made."""
    is_sift = stages.origin.get("descriptor") == "dense SIFT" and dims == SIFT_DIMS
    options = _filled(
        options,
        components=default_components(rows),
        covariance="diag",
        root=is_sift,
        pca=SIFT_AXES if is_sift and rows >= MIN_PCA_ROWS else 0,
        max_iter=MAX_ITERATIONS if options.adapt is None else 1,
    )
    if options.whiten and not options.pca:
        raise UsageError("--whiten needs --pca D")
    assert options.components and options.covariance
    mixture_dims = (options.pca or dims) + 2 * options.positions
    effort = Effort(rows, options.components, mixture_dims, options.covariance)
    options = _filled(options, restarts=effort.restarts, tol=effort.tolerance)
    return replace(options, pca=options.pca or None), effort


def default_components(rows: int) -> int:
    """A power of two, so that the splits of one data set nearly always get the same."""
    afforded = max(rows // ROWS_PER_COMPONENT, 1)
    return min(2 ** (afforded.bit_length() - 1), MAX_COMPONENTS)


def _filled(options: FitOptions, **defaults: Any) -> FitOptions:
    return replace(options, **{name: one for name, one in defaults.items() if getattr(options, name) is None})


@dataclass(frozen=True)
class Effort:
    """How hard a fit of this size works."""

    rows: int
    components: int
    dims: int
    covariance: str

    @property
    def spread_parameters(self) -> int:
        """Of one component."""
        return {"spherical": 1, "diag": self.dims, "full": self.dims * (self.dims + 1) // 2}[self.covariance]

    @property
    def parameters(self) -> int:
        return self.components * (1 + self.dims + self.spread_parameters)

    @property
    def tolerance(self) -> float:
        """Iris gets 1e-9; 200,000 x 64 at K = 256, 0.064; 15,000 x 2,048 at K = 64, 7.4."""
        large = LARGE_TOLERANCE * self.dims**0.5 * max(self.dims / WIDE, 1)
        if self.covariance == "full":
            large *= FULL_TOLERANCE_SHARE
        for_work = large * min(self.rows * self.parameters / LARGE_WORK, 1) ** 3
        return max(min(for_work, (self.parameters / FEW_PARAMETERS) ** 3), MIN_TOLERANCE)

    @property
    def needs_float64(self) -> bool:
        return self.tolerance < FLOAT32_TOLERANCE

    @property
    def batch_rows(self) -> int:
        each = max(BATCH_ROWS_PER_COMPONENT, BATCH_ROWS_PER_COLUMN * self.dims * (self.covariance == "full"))
        wanted = max(each * self.components, min(self.rows // MAX_BATCHES, USUAL_BATCH_ROWS), MIN_BATCH_ROWS)
        return min(max(min(wanted, MAX_BATCH_VALUES // self.dims), 2 * self.components), self.rows)

    @property
    def batches(self) -> int:
        room = MAX_SAMPLE_VALUES // (self.batch_rows * self.dims)
        return max(min(round(self.rows / self.batch_rows), room, MAX_BATCHES), 1)

    @property
    def sample_rows(self) -> int:
        """All the rows, unless they are half a batch more than the batches hold."""
        held = self.batches * self.batch_rows
        return self.rows if self.rows <= held + self.batch_rows // 2 else held

    @property
    def seeding_rows(self) -> int:
        usual = min(USUAL_SEEDING_ROWS, USUAL_SEEDING_VALUES // self.dims)
        return min(max(SEEDING_ROWS_PER_COMPONENT * self.components, usual), self.sample_rows // self.batches)

    @property
    def restarts(self) -> int:
        return int(np.clip(self._afforded_steps // STEPS_PER_RESTART, 1, MAX_RESTARTS))

    @property
    def start_steps(self) -> int:
        """A start tries no further move once it has taken this many steps."""
        least = MIN_FULL_STEPS if self.covariance == "full" else 0
        return int(np.clip(self._afforded_steps, least, SHORT_EMS_PER_START * MAX_SHORT_EM_STEPS))

    @property
    def short_em_steps(self) -> int:
        """The most that are taken before k-means' result, or a move, is judged."""
        return max(self.start_steps // SHORT_EMS_PER_START, MIN_SHORT_EM_STEPS)

    @property
    def row_work(self) -> int:
        """Of an EM step, in parameters."""
        return self.parameters + SOFTMAX_PARAMETERS * self.components

    @property
    def _afforded_steps(self) -> int:
        return int(START_WORK // (self.batch_rows * self.row_work + STEP_OVERHEAD))
