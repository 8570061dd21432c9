"""Knowing an item again by a hash of its rows: its copies in a study, and what training saw."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from hashlib import sha256
from typing import NamedTuple

import numpy as np

from fvcli.engine import plan
from fvcli.engine.executor import Machine, over_blocks
from fvcli.engine.memory import task_bytes
from fvcli.io.item_table import group_key
from fvcli.io.read.catalog import Catalog
from fvcli.io.read.items import Item

SHORT = 64  # values: items with fewer can be equal by chance, as the rows of a small table are
MAX_COPIES_SHARE = 0.05  # of the items: a short content that is commoner than this is a tie, not a copy


class Contents(NamedTuple):
    """What each item holds, whatever its name."""

    marks: list[int]
    short: np.ndarray  # (items,) whether another could hold the same by chance

    def copies(self) -> list[int | None]:
        """Each item's mark, or None where sharing it means nothing.

        To keep common ties together would leave the folds without some patterns, or without some classes.
        """
        counts = Counter(self.marks)
        most = max(MAX_COPIES_SHARE * len(self.marks), 2)
        pairs = zip(self.marks, self.short, strict=True)
        return [None if short and counts[mark] > most else mark for mark, short in pairs]

    def certain(self) -> list[int | None]:
        """Each item's mark, or None where it is short."""
        return [None if short else mark for mark, short in zip(self.marks, self.short, strict=True)]


def descriptor_contents(catalog: Catalog, dims: int, machine: Machine) -> Contents:
    """From every row of items that have rows."""
    # No item is cut, so that its mark does not depend on where the blocks end.
    longest = max(item.rows for item in catalog.items)
    blocks = plan.cut(plan.whole(catalog.items), max(plan.block_rows(catalog.rows, dims), longest))
    with machine.executor(task_bytes(dims, 0), catalog.sources) as executor:
        marks = [mark for own in over_blocks(executor, _block_marks, blocks, "find copies") for mark in own]
    return Contents(marks, np.array([item.rows * dims < SHORT for item in catalog.items]))


def _block_marks(block: plan.Block) -> list[int]:
    marks = []
    for pieces in block.read():
        hashed = sha256()
        for rows in pieces:
            for array in (rows.values, rows.weights):
                if array is not None:
                    hashed.update(np.ascontiguousarray(array).data)
        marks.append(as_mark(hashed.digest()))
    return marks


def item_marks(catalog: Catalog, items: list[Item], machine: Machine) -> tuple[list[int], Contents]:
    """For each of the `items`, which have rows, a mark of its name with its rows; and its contents."""
    if not items:
        return [], Contents([], np.zeros(0, bool))
    contents = descriptor_contents(replace(catalog, items=items), items[0].dims, machine)
    pairs = zip(items, contents.marks, strict=True)
    return [as_mark(sha256(f"{mark} {item.name!r}".encode()).digest()) for item, mark in pairs], contents


def training_marks(named: list[int], contents: Contents) -> frozenset[int]:
    """What is stored of the training items. A short one is known only together with its name."""
    return frozenset([*named, *filter(None, contents.certain())])


def group_marks(groups: Iterable[str]) -> frozenset[int]:
    return frozenset(group_mark(group) for group in set(groups) if group)


def group_mark(group: str) -> int:
    """A file holds this in place of a patient's id."""
    return as_mark(sha256(group_key(group).encode()).digest())


def as_mark(digest: bytes) -> int:
    return int.from_bytes(digest[:8], "little") >> 1  # it fits an int64
