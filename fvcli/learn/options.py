"""The choices of training and of evaluate. Nothing here imports NumPy, so --help can."""

from __future__ import annotations

from dataclasses import dataclass

from fvcli.errors import UsageError


@dataclass(frozen=True)
class ClassifierOptions:
    c: float | None = None  # None chooses it by cross-validation
    balance: bool = False
    seed: int = 0


@dataclass(frozen=True)
class SplitOptions:
    """How evaluate divides the items. None leaves a choice to it."""

    folds: int | None = None
    shots: int | None = None
    repeats: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if self.folds and self.shots:
            raise UsageError("--folds and --shots are two ways to split", "Leave one out.")
