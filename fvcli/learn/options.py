"""The choices of training and of evaluate. Nothing here imports NumPy, so --help can."""

from __future__ import annotations

from dataclasses import dataclass

from fvcli.errors import UsageError


@dataclass(frozen=True)
class HeadOptions:
    c: float | None = None  # None chooses it by cross-validation
    balance: bool = False  # of a classifier
    seed: int = 0


@dataclass(frozen=True)
class SplitOptions:
    """How evaluate divides the items. None leaves a choice to it."""

    folds: int | None = None
    shots: int | None = None
    repeats: int | None = None
    train: tuple[str, ...] = ()  # written as for --select
    test: tuple[str, ...] = ()
    fold_column: str | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if bool(self.train) != bool(self.test):
            raise UsageError("--train and --test go together", "Give both.")
        ways = {"--folds": self.folds, "--shots": self.shots}
        given = {"--train": self.train, "--fold-column": self.fold_column}
        chosen = [name for name, value in (ways | given).items() if value]
        if len(chosen) > 1:
            raise UsageError(f"{chosen[0]} and {chosen[1]} are two ways to split", "Leave one out.")
        if self.repeats and any(given.values()):
            raise UsageError(f"--repeats draws new splits, and {chosen[0]} gives one", "Leave --repeats out.")
