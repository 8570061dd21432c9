"""A study's items: those that can be learnt from, what is to be learnt of them, and which belong together."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fvcli.errors import FvError
from fvcli.io.item_table import ItemTable
from fvcli.learn.losses import Cox, Logistic, Loss, Squared


def usable_items(table: ItemTable) -> tuple[np.ndarray, dict[str, int]]:
    """The places of the items that have a label and descriptors; and how many others there are, by reason."""
    labelled = np.array(table.labelled(), int)
    if not len(labelled):
        raise FvError("the items have no labels", "Add --labels FILE or --folder-labels.")
    places = labelled[~table.is_empty[labelled]]
    if not len(places):
        raise FvError("the items that have labels have no descriptors", "Check the input with `fvcli info`.")
    return places, {"unlabelled": len(table) - len(labelled), "empty": len(labelled) - len(places)}


REASONS = {
    "unlabelled": "with no label",
    "empty": "with no descriptors",
    "seen": "that training saw",
    "copies": "copied from the training side",
}


def left_out_words(left_out: dict[str, int]) -> str:
    """The end of a sentence, or nothing."""
    counts = [f"{count} {REASONS[reason]}" for reason, count in left_out.items() if count]
    return f", leaving out {' and '.join(counts)}" if counts else ""


def events_of(table: ItemTable) -> np.ndarray | None:
    events = table.get("events")
    return events and np.array(events) == "1"


@dataclass(frozen=True)
class Targets:
    loss: Loss
    groups: np.ndarray  # (items,) numbers; an item with no group and no copy is a group by itself

    @classmethod
    def of(cls, table: ItemTable, regression: bool, copies: Sequence[int | None]) -> Targets:
        """For usable items. Those with one mark in `copies` join one group, and so do their groups."""
        events = events_of(table)
        kind = Logistic if not regression else Squared if events is None else Cox
        loss = kind.of(table.labels or [], events)
        loss.check()
        return cls(loss, joined_groups(table.groups or [""] * len(table), copies))

    @cached_property
    def members(self) -> list[np.ndarray]:
        """The items of each group."""
        order = np.argsort(self.groups, kind="stable")
        return np.split(order, np.flatnonzero(np.diff(self.groups[order])) + 1)

    @property
    def group_count(self) -> int:
        return len(np.unique(self.groups))

    @property
    def grouped(self) -> bool:
        return self.group_count < len(self.groups)

    @property
    def groups_have_one_class(self) -> bool:
        classified = self.grouped and bool(self.loss.class_names)
        return classified and not any(np.ptp(self.loss.strata[items]) for items in self.members)

    def describe(self) -> str:
        return self.loss.describe() + (f" and {self.group_count} groups" if self.grouped else "")

    def take(self, items: np.ndarray) -> Targets:
        return Targets(self.loss.take(items), self.groups[items])

    def rarest(self) -> tuple[int, str]:
        """How many groups the rarest stratum has, which is the most folds that can all hold it; and words."""
        names = self.loss.needed_strata
        pairs = np.unique(np.column_stack([self.loss.strata, self.groups]), axis=0)
        counts = np.bincount(pairs[:, 0], minlength=max(names) + 1)
        stratum = min(names, key=lambda stratum: counts[stratum])
        count = int(counts[stratum])
        return (
            count,
            f"{names[stratum]} has {count} {'group' if self.grouped else 'item'}{'s' * (count != 1)}",
        )


def joined_groups(groups: list[str], copies: Sequence[int | None]) -> np.ndarray:
    """A number for each set of items that are linked by a group or by a copy, directly or through others."""
    leaders = list(range(len(groups)))

    def leader(item: int) -> int:
        while leaders[item] != item:
            leaders[item] = leaders[leaders[item]]  # a shorter way for the next search
            item = leaders[item]
        return item

    for keys in (groups, copies):
        first: dict[Hashable, int] = {}
        for item, key in enumerate(keys):
            if key and (other := first.setdefault(key, item)) != item:
                earlier, later = sorted((leader(item), leader(other)))
                leaders[later] = earlier
    return np.array([leader(item) for item in range(len(groups))])
