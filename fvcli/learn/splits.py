"""Dividing labelled items into training and test items. A group never stands on both sides."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fvcli.errors import FvError


class Split(NamedTuple):
    train: np.ndarray  # the items' places, rising
    test: np.ndarray


@dataclass(frozen=True)
class Targets:
    """What there is to learn of some items."""

    classes: tuple[str, ...]
    numbers: np.ndarray  # (items,) each one's place in `classes`
    groups: np.ndarray  # (items,) from 0; an item with no group is one by itself

    @classmethod
    def of(cls, classes: list[str], labels: list[str], groups: list[str] | None) -> Targets:
        places = {label: place for place, label in enumerate(classes)}
        numbers = np.array([places[label] for label in labels])
        codes = np.unique(groups, return_inverse=True)[1] if groups else np.arange(len(labels))
        return cls(tuple(classes), numbers, codes)

    @cached_property
    def members(self) -> list[np.ndarray]:
        """The items of each group."""
        order = np.argsort(self.groups, kind="stable")
        return np.split(order, np.flatnonzero(np.diff(self.groups[order])) + 1)

    @property
    def grouped(self) -> bool:
        return len(self.members) < len(self.numbers)

    @cached_property
    def groups_have_one_class(self) -> bool:
        return self.grouped and not any(np.ptp(self.numbers[items]) for items in self.members)

    def take(self, items: np.ndarray) -> Targets:
        return Targets(self.classes, self.numbers[items], self.groups[items])

    def rarest(self) -> tuple[str, int]:
        """The class that the fewest groups have, and how many do. No more folds than that can hold it."""
        pairs = np.unique(np.column_stack([self.numbers, self.groups]), axis=0)
        counts = np.bincount(pairs[:, 0], minlength=len(self.classes))
        return self.classes[counts.argmin()], int(counts.min())

    def folds(self, count: int, random: np.random.Generator) -> list[Split]:
        """Splits whose test sides cover every item once, each with about its share of each class."""
        class_sizes = np.bincount(self.numbers)
        shuffled = [self.members[group] for group in random.permutation(len(self.members))]
        shares = np.zeros((count, len(self.classes)))  # of each class's items, in each fold so far
        sizes = np.zeros(count)
        fold_of = np.empty(len(self.numbers), int)
        # Large groups go first, so that the small ones can even the folds out.
        for items in sorted(shuffled, key=len, reverse=True):
            own = self.numbers[items]
            crowding = shares[:, own].sum(axis=1)
            fold = np.lexsort((sizes, crowding))[0]
            np.add.at(shares[fold], own, 1 / class_sizes[own])
            sizes[fold] += len(items)
            fold_of[items] = fold
        return [Split(np.flatnonzero(fold_of != f), np.flatnonzero(fold_of == f)) for f in np.unique(fold_of)]

    def shots(self, count: int, random: np.random.Generator) -> Split:
        """`count` items of each class to train on. The test side is the groups that gave none of them."""
        wanted = np.full(len(self.classes), count)
        train = []
        for group in random.permutation(len(self.members)):
            for item in random.permutation(self.members[group]):
                if wanted[self.numbers[item]]:
                    wanted[self.numbers[item]] -= 1
                    train.append(item)
        test = np.flatnonzero(~np.isin(self.groups, self.groups[train]))
        for number in np.setdiff1d(self.numbers, self.numbers[test])[:1]:
            cause = f"--shots {count} leaves no item of class {self.classes[number]!r} to test"
            raise FvError(cause, "Lower --shots, or use --folds.")
        return Split(np.sort(train), test)
