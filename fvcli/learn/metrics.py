"""How good predictions are. A figure that the truth leaves undefined is None."""

from __future__ import annotations

import numpy as np


def accuracy(truth: np.ndarray, probabilities: np.ndarray) -> float:
    """From each item's class (items,) and its predicted probabilities (items, classes)."""
    return float(np.mean(probabilities.argmax(axis=1) == truth))


def balanced_accuracy(truth: np.ndarray, probabilities: np.ndarray) -> float:
    """The mean of the classes' own accuracies, so that a rare class counts as much as a common one."""
    right = probabilities.argmax(axis=1) == truth
    return float(np.mean([right[truth == number].mean() for number in np.unique(truth)]))


def auc(truth: np.ndarray, probabilities: np.ndarray) -> float | None:
    """The area under the ROC curve of each class against the rest, averaged. One class alone has none.

    It is the probability that an item of the class outranks an item of another, where a tie counts half.
    """
    present = [number for number in np.unique(truth) if number < probabilities.shape[1]]
    if not present or np.all(truth == truth[0]):
        return None
    areas = []
    # Of two classes the second is the usual positive one. The first would give the same area.
    for number in present[-1:] if probabilities.shape[1] == 2 else present:
        own = probabilities[truth == number, number]
        others = probabilities[truth != number, number]
        areas.append(_ranks(own, among=others).mean() / len(others))
    return float(np.mean(areas))


def group_auc(truth: np.ndarray, probabilities: np.ndarray, groups: np.ndarray) -> float | None:
    """The AUC of groups of one class each, such as patients, by the mean of their items' probabilities."""
    _, first, codes, sizes = np.unique(groups, return_index=True, return_inverse=True, return_counts=True)
    sums = np.zeros((len(sizes), probabilities.shape[1]))
    np.add.at(sums, codes, probabilities)
    return auc(truth[first], sums / sizes[:, None])


def r2(truth: np.ndarray, predicted: np.ndarray) -> float | None:
    """The share of the truth's variance that the predictions explain. Worse than its mean is below 0."""
    return float(1 - np.mean((predicted - truth) ** 2) / truth.var()) if np.ptp(truth) else None


def rmse(truth: np.ndarray, predicted: np.ndarray) -> float:
    return float(np.sqrt(np.mean((predicted - truth) ** 2)))


def spearman(truth: np.ndarray, predicted: np.ndarray) -> float | None:
    """The correlation of the ranks."""
    if not (np.ptp(truth) and np.ptp(predicted)):
        return None
    return float(np.corrcoef(_ranks(truth, among=truth), _ranks(predicted, among=predicted))[0, 1])


def c_index(times: np.ndarray, events: np.ndarray, risks: np.ndarray) -> float | None:
    """Harrell's concordance: of the pairs whose order is known, the share with the higher risk failing first.

    An event comes before every later time, and before a time censored at its own. Tied risks count half.
    """
    stamps = 2 * np.unique(times, return_inverse=True)[1] + ~events
    order = np.argsort(-stamps)
    # From the last to the first, the items that outlive an event are the first `outliving` of them.
    outliving = np.searchsorted(-stamps[order], -stamps[events])
    if not outliving.any():
        return None
    levels = np.unique(risks, return_inverse=True)[1]
    count = len(times)
    concordant = 0.0
    # As in a Fenwick tree, the first p items are a run of 2^bit for each bit of p. Sorting every run of one
    # length serves all the events at once, so the pairs are counted without being listed.
    for bit in range(count.bit_length()):
        keys = (np.arange(count) >> bit) * count + levels[order]
        asking = (outliving >> bit) % 2 == 1
        runs = (outliving[asking] >> bit) - 1
        concordant += (_ranks(runs * count + levels[events][asking], among=keys) - (runs << bit)).sum()
    return float(concordant / outliving.sum())


def _ranks(values: np.ndarray, among: np.ndarray) -> np.ndarray:
    """How many of `among` are below each value, where a tie counts half."""
    ordered = np.sort(among)
    return (ordered.searchsorted(values, "left") + ordered.searchsorted(values, "right")) / 2
