"""What mle keeps of the rows: each class's moments, which add across blocks and shards."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum

import numpy as np

from fvcli.batch import Rows
from fvcli.mixture.moments import Moments


class Scatter(Enum):
    """How much of the scatter an estimate needs."""

    DIAGONALS = "each class's diagonal"
    MATRICES = "each class's matrix"
    POOLED = "each class's diagonal, and one matrix for them all"

    def values(self, classes: int, dims: int) -> int:
        """In the tallies of that many classes."""
        matrices = {Scatter.DIAGONALS: 0, Scatter.MATRICES: classes, Scatter.POOLED: 1}[self]
        return 2 * classes * dims + matrices * dims * dims


@dataclass(frozen=True)
class Tally:
    """One class's moments, and for counts the sum of log(x!) that their likelihood needs."""

    moments: Moments
    log_factorials: float = 0.0

    def __add__(self, other: Tally) -> Tally:
        return Tally(self.moments + other.moments, self.log_factorials + other.log_factorials)

    @property
    def count(self) -> float:
        return float(self.moments.mass[0])

    @property
    def mean(self) -> np.ndarray:
        return self.moments.mean[0]

    @property
    def scatter(self) -> np.ndarray:
        """(D, D), or (D,) where only the diagonal is kept."""
        return self.moments.scatter[0]


@dataclass
class Tallies:
    classes: dict[str, Tally] = field(default_factory=dict)
    pooled: np.ndarray | None = None  # (D, D): the scatter of all rows about their own classes' means

    @classmethod
    def total(cls, parts: Iterable[Tallies]) -> Tallies:
        """The sum, in the order given. It is made in place, so the classes' matrices are held only once."""
        whole = cls()
        for part in parts:
            whole._add(part)
        return whole

    @np.errstate(over="ignore", invalid="ignore")  # whoever estimates from it reports that
    def pool(self, groups: dict[str, Rows]) -> None:
        """Set `pooled` from the rows that these tallies were made of."""
        offsets = []
        for label, rows in groups.items():
            own = rows.values - self.classes[label].mean
            offsets.append(own if rows.weights is None else own * np.sqrt(rows.weights)[:, None])
        joined = np.concatenate(offsets)
        self.pooled = joined.T @ joined

    @np.errstate(over="ignore", invalid="ignore")
    def _add(self, other: Tallies) -> None:
        both = [
            (self.classes[label], tally) for label, tally in other.classes.items() if label in self.classes
        ]
        if self.pooled is None:
            self.pooled = other.pooled
        elif other.pooled is not None:
            self.pooled += other.pooled
            # Joining n and m rows whose means are a gap apart adds n m / (n + m) gap gap' to their scatter.
            gaps = [
                (ours.mean - theirs.mean) * np.sqrt(ours.count / (ours.count + theirs.count) * theirs.count)
                for ours, theirs in both
                if ours.count and theirs.count
            ]
            if gaps:
                joined = np.stack(gaps)
                self.pooled += joined.T @ joined
        for label, tally in other.classes.items():
            self.classes[label] = self.classes[label] + tally if label in self.classes else tally
