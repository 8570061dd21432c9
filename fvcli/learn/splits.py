"""Dividing labelled items into training and test items. A group never stands on both sides."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fvcli.errors import FvError, listing
from fvcli.io.item_table import ItemTable
from fvcli.io.read.labels import sort_labels
from fvcli.learn.targets import Targets

FOLDS = 5


class Split(NamedTuple):
    train: np.ndarray  # the items' places, rising
    test: np.ndarray


def stratified_folds(targets: Targets, count: int, random: np.random.Generator) -> list[Split]:
    """Splits whose test sides cover every item once, each with about its share of each stratum."""
    strata = targets.loss.strata
    stratum_sizes = np.bincount(strata)
    shuffled = [targets.members[group] for group in random.permutation(len(targets.members))]
    shares = np.zeros((count, len(stratum_sizes)))  # of each stratum's items, in each fold so far
    sizes = np.zeros(count)
    fold_of = np.empty(len(strata), int)
    # Large groups go first, so that the small ones can even the folds out.
    for items in sorted(shuffled, key=len, reverse=True):
        own = strata[items]
        crowding = shares[:, own].sum(axis=1)
        fold = np.lexsort((sizes, crowding))[0]
        np.add.at(shares[fold], own, 1 / stratum_sizes[own])
        sizes[fold] += len(items)
        fold_of[items] = fold
    return [_holding_out(fold_of == fold) for fold in np.unique(fold_of)]


def few_shots(targets: Targets, count: int, random: np.random.Generator) -> Split:
    """`count` items of each class to train on. The test side is the groups that gave none of them."""
    classes = targets.loss.strata
    wanted = np.full(targets.loss.outputs, count)
    train = []
    for group in random.permutation(len(targets.members)):
        for item in random.permutation(targets.members[group]):
            if wanted[classes[item]]:
                wanted[classes[item]] -= 1
                train.append(item)
    test = np.flatnonzero(~np.isin(targets.groups, targets.groups[train]))
    untested = np.setdiff1d(classes, classes[test])
    if len(untested):
        cause = f"--shots {count} leaves no item of {targets.loss.needed_strata[untested[0]]} to test"
        raise FvError(cause, "Lower --shots, or use --folds.")
    return Split(np.sort(train), test)


def given_folds(table: ItemTable) -> list[Split]:
    """A split for each value in the column of folds."""
    folds = table.get("folds")
    if missing := [repr(name) for name, fold in zip(table.names, folds, strict=True) if not fold]:
        raise FvError(
            f"no fold is given for {listing(missing)}", "Fill it in, or leave them out with --select."
        )
    values = sort_labels(folds)
    if len(values) < 2:
        raise FvError(f"every item is in fold {values[0]!r}", "Name another --fold-column.")
    return [_holding_out(np.array(folds) == value) for value in values]


def require_apart(split: Split, table: ItemTable) -> None:
    """Refuse a given split that tests what it trains on."""
    if both := [repr(table.names[item]) for item in np.intersect1d(split.train, split.test)]:
        raise FvError(f"--train and --test both take {listing(both)}", "Put each item on one side.")
    groups = table.groups or [""] * len(table)
    trained = {groups[item] for item in split.train} - {""}
    if both := [
        repr(group) for group in sort_labels(groups[item] for item in split.test) if group in trained
    ]:
        cause = f"the given split has {len(both)} of the groups on both sides: {listing(both)}"
        raise FvError(cause, "Put each group on one side, or give --groups none if that is meant.")


def without_copies(split: Split, marks: list[int | None]) -> Split:
    """A given split cannot be rearranged, so a copy of a training item is not tested."""
    trained = {marks[item] for item in split.train} - {None}
    return Split(split.train, np.array([item for item in split.test if marks[item] not in trained], int))


def _holding_out(tested: np.ndarray) -> Split:
    return Split(np.flatnonzero(~tested), np.flatnonzero(tested))
