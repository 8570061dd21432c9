"""How hard a fit works where its options leave that open.

Care is nearly free on a small problem, and takes minutes on a large one. Each figure here slides with the
size, so that one more row never changes the kind of answer.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

MOST_ITERATIONS = 1000

# The tolerance, in nats a row, is that of a large fit, less by the cube of how far the fit is from large.
LARGE_TOLERANCE = 0.008  # times sqrt(D), as the spread of the rows' own log-likelihoods is
WIDE = 100  # and times D over this, beyond it: rows that wide change components one by one, for little gain
FULL_TOLERANCE_SHARE = 0.7  # full components creep on for longer
LARGE_WORK = 2e7  # rows x parameters
FEW_PARAMETERS = 2000  # people read a small model's parameters, so it is fitted closely on any number of rows
LEAST_TOLERANCE = 1e-9
FLOAT32_TOLERANCE = 3e-5  # smaller gains are lost in float32's rounding

# The start works on batches of rows drawn at random.
BATCH_ROWS_PER_COMPONENT = 100
BATCH_ROWS_PER_COLUMN = 25  # of a full covariance: with fewer, components collapse onto a few rows
LEAST_BATCH_ROWS = 8192
USUAL_BATCH_ROWS = 25_000  # where the data fills all the batches
MOST_BATCH_VALUES = 1 << 23
MOST_SAMPLE_VALUES = 1 << 24
MOST_BATCHES = 8
# k-means++ chooses its centres among the first rows of the first batch.
SEEDING_ROWS_PER_COMPONENT = 16
USUAL_SEEDING_ROWS = 2048
USUAL_SEEDING_VALUES = 1 << 20

# The starts share a budget of work, counted in rows x parameters. That buys EM steps on one batch.
START_WORK = 5e8
STEP_OVERHEAD = 6e5  # what a step costs in the interpreter, however few its rows
SOFTMAX_PARAMETERS = 12  # a component's posterior costs as much as this many of its parameters
MOST_RESTARTS = 8
STEPS_PER_RESTART = 100
POLISHES_PER_START = 6  # of the most steps each. Those that converge sooner leave room for more.
LEAST_POLISH_STEPS = 3
MOST_POLISH_STEPS = 25
LEAST_FULL_STEPS = 48  # k-means' round cells are a poor guess at full covariances, which need more moves


@dataclass(frozen=True)
class Effort:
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
        large = LARGE_TOLERANCE * self.dims**0.5 * max(self.dims / WIDE, 1)
        if self.covariance == "full":
            large *= FULL_TOLERANCE_SHARE
        for_work = large * min(self.rows * self.parameters / LARGE_WORK, 1) ** 3
        return max(min(for_work, (self.parameters / FEW_PARAMETERS) ** 3), LEAST_TOLERANCE)

    @property
    def needs_float64(self) -> bool:
        return self.tolerance < FLOAT32_TOLERANCE

    @property
    def batch_rows(self) -> int:
        each = max(BATCH_ROWS_PER_COMPONENT, BATCH_ROWS_PER_COLUMN * self.dims * (self.covariance == "full"))
        wanted = max(
            each * self.components, min(self.rows // MOST_BATCHES, USUAL_BATCH_ROWS), LEAST_BATCH_ROWS
        )
        return min(max(min(wanted, MOST_BATCH_VALUES // self.dims), 2 * self.components), self.rows)

    @property
    def batches(self) -> int:
        room = MOST_SAMPLE_VALUES // (self.batch_rows * self.dims)
        return max(min(round(self.rows / self.batch_rows), room, MOST_BATCHES), 1)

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
        return int(np.clip(self._afforded_steps // STEPS_PER_RESTART, 1, MOST_RESTARTS))

    @property
    def start_steps(self) -> int:
        """A start tries no further move once it has taken this many steps."""
        least = LEAST_FULL_STEPS if self.covariance == "full" else 0
        return int(np.clip(self._afforded_steps, least, POLISHES_PER_START * MOST_POLISH_STEPS))

    @property
    def polish_steps(self) -> int:
        """The most that are taken before k-means' result, or a move, is judged."""
        return max(self.start_steps // POLISHES_PER_START, LEAST_POLISH_STEPS)

    @property
    def _afforded_steps(self) -> int:
        row_work = self.parameters + SOFTMAX_PARAMETERS * self.components
        return int(START_WORK // (self.batch_rows * row_work + STEP_OVERHEAD))
