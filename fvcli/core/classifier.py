"""Logistic regression on Fisher vectors, which is kernel logistic regression with the Fisher kernel."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fvcli.core.mixture import softmax
from fvcli.errors import FvError

FOLDS = 5
STRENGTHS = 10.0 ** np.arange(-2, 6)  # values of C to try, for vectors of variance 1


@dataclass(frozen=True)
class Classifier:
    classes: tuple[str, ...]
    coefficients: np.ndarray  # (classes, F); of two classes, the first has zeros
    intercepts: np.ndarray  # (classes,)
    model: str  # the fingerprint of the model behind the vectors, or empty if unknown
    vector_options: dict[str, Any]
    report: dict[str, Any]

    def probabilities(self, vectors: np.ndarray) -> np.ndarray:
        return softmax(vectors @ self.coefficients.T + self.intercepts)[0]


def kernel_features(kernel: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Features (n, r) with the dot products in `kernel`, and their squared lengths by column.

    The solution lies in the span of the training vectors, so these give the same one with r <= n columns.
    """
    values, vectors = np.linalg.eigh(kernel)
    kept = values > 1e-13 * values[-1]  # the rest is rounding
    return vectors[:, kept] * np.sqrt(values[kept]), values[kept]


def fit_logistic(
    features: np.ndarray, targets: np.ndarray, c: float | None, seed: int, advance: Callable[[int], object]
) -> tuple[np.ndarray, np.ndarray, dict[str, Any]]:
    """Coefficients, intercepts and a report. `features` is overwritten. `advance` is told of each fit."""
    # Neither step changes the solution, and together they make the solver's tolerance follow the units.
    centre = features.mean(axis=0)
    features -= centre
    spread = float(np.sqrt(np.einsum("nf,nf->", features, features) / len(features)))
    if not spread:
        raise FvError("all the vectors are the same, so they cannot tell classes apart")
    features /= spread
    report: dict[str, Any] = {}
    if c is None:
        strength, report["cross_validated_accuracy"] = _cross_validate(features, targets, seed, advance)
        c = strength / spread**2
    # L-BFGS is quick enough to rank values of C, but stalls short of the optimum on columns of unlike scales.
    fitted = _solve(_solver("newton-cg", tol=1e-10), features, targets, c * spread**2)
    advance(1)
    coefficients, intercepts = fitted.coef_ / spread, fitted.intercept_
    if len(coefficients) == 1:
        coefficients, intercepts = np.pad(coefficients, ((1, 0), (0, 0))), np.pad(intercepts, (1, 0))
    return coefficients, intercepts - coefficients @ centre, {"c": c, **report}


def _solver(method: str, tol: float) -> Any:
    from sklearn.linear_model import LogisticRegression

    return LogisticRegression(solver=method, tol=tol, max_iter=2000, warm_start=True)


def _solve(solver: Any, features: np.ndarray, targets: np.ndarray, c: float) -> Any:
    penalty = {"alpha": 1 / c} if "alpha" in solver.get_params() else {"C": c}  # renamed in scikit-learn 1.10
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The number of unique classes")
        warnings.filterwarnings("ignore", "lbfgs failed to converge")  # it only ranks values of C
        return solver.set_params(**penalty).fit(features, targets)


def _cross_validate(
    features: np.ndarray, targets: np.ndarray, seed: int, advance: Callable[[int], object]
) -> tuple[float, float]:
    """The C with the least held-out log loss, and its accuracy."""
    from sklearn.model_selection import StratifiedKFold

    folds = min(FOLDS, int(np.bincount(targets).min()))
    if folds < 2:
        raise FvError("a class has only one item, too few to cross-validate", "Give -C, such as -C 100.")
    losses, hits = np.zeros((2, len(STRENGTHS)))
    for train, test in StratifiedKFold(folds, shuffle=True, random_state=seed).split(features, targets):
        solver, known = _solver("lbfgs", tol=1e-6), features[train]
        for i, strength in enumerate(STRENGTHS):
            chances = _solve(solver, known, targets[train], strength).predict_proba(features[test])
            losses[i] -= np.log(chances[np.arange(len(test)), targets[test]] + 1e-300).sum()
            hits[i] += (chances.argmax(axis=1) == targets[test]).sum()
            advance(1)
    best = losses.argmin()
    return float(STRENGTHS[best]), float(hits[best] / len(targets))
