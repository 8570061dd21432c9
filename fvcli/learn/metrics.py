"""How good predictions are. Every figure runs from 0 to 1."""

from __future__ import annotations

import numpy as np


def accuracy(truth: np.ndarray, chances: np.ndarray) -> float:
    """From each item's class (items,) and its predicted probabilities (items, classes)."""
    return float(np.mean(chances.argmax(axis=1) == truth))


def balanced_accuracy(truth: np.ndarray, chances: np.ndarray) -> float:
    """The mean of the classes' own accuracies, so that a rare class counts as much as a common one."""
    right = chances.argmax(axis=1) == truth
    return float(np.mean([right[truth == number].mean() for number in np.unique(truth)]))


def auc(truth: np.ndarray, chances: np.ndarray) -> float | None:
    """The area under the ROC curve of each class against the rest, averaged. One class alone has none.

    It is the chance that an item of the class outranks an item of another, where a tie counts half.
    """
    present = [number for number in np.unique(truth) if number < chances.shape[1]]
    if not present or np.all(truth == truth[0]):
        return None
    areas = []
    # Of two classes the second is the usual positive one. The first would give the same area.
    for number in present[-1:] if chances.shape[1] == 2 else present:
        own = chances[truth == number, number]
        others = np.sort(chances[truth != number, number])
        outranked = (others.searchsorted(own, "left") + others.searchsorted(own, "right")) / 2
        areas.append(outranked.mean() / len(others))
    return float(np.mean(areas))


def group_auc(truth: np.ndarray, chances: np.ndarray, groups: np.ndarray) -> float | None:
    """The AUC of groups of one class each, such as patients, by the mean of their items' probabilities."""
    _, first, codes, sizes = np.unique(groups, return_index=True, return_inverse=True, return_counts=True)
    sums = np.zeros((len(sizes), chances.shape[1]))
    np.add.at(sums, codes, chances)
    return auc(truth[first], sums / sizes[:, None])
