"""Knowing an item again by a hash: its copies in a study, and what a head was trained on."""

from __future__ import annotations

from collections import Counter
from hashlib import blake2b, sha256
from typing import NamedTuple

import numpy as np

from fvcli.encode.vectors import PIECE_VALUES, Vectors
from fvcli.engine import plan
from fvcli.engine.executor import Machine, over_blocks
from fvcli.engine.memory import task_bytes
from fvcli.io.item_table import group_key
from fvcli.io.read.catalog import Catalog

SAMPLED_VALUES = 256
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
        marks.append(_as_mark(hashed.digest()))
    return marks


def vector_marks(vectors: Vectors, machine: Machine) -> tuple[list[int], Contents]:
    """For each item, a mark of its name with some of its values; and its contents."""
    named: list[int] = []
    unnamed: list[int] = []
    with machine.local.executor(piece_bytes(vectors)) as executor:
        for own_named, own_unnamed in executor.map(_part_marks, vectors.parts(piece_items(vectors))):
            named += own_named
            unnamed += own_unnamed
    short = np.full(len(named), vectors.length < SHORT)
    if vectors.counts is not None:
        short |= vectors.counts == 1  # a table's row has a long vector, and ties all the same
    return named, Contents(unnamed, short)


def _part_marks(part: Vectors) -> tuple[list[int], list[int]]:
    (values,) = part.pieces()
    samples = values[:, :: max(part.length // SAMPLED_VALUES, 1)].astype("<f8")
    named = [
        _as_mark(blake2b(name.encode() + sample.tobytes(), digest_size=8).digest())
        for name, sample in zip(part.names, samples, strict=True)
    ]
    return named, [_as_mark(sha256(row.data).digest()) for row in np.ascontiguousarray(values)]


def piece_items(vectors: Vectors) -> int:
    """So many vectors are read at once."""
    return max(PIECE_VALUES // vectors.length, 1)


def piece_bytes(vectors: Vectors) -> int:
    """The memory of a task on such a piece, which may have a few copies in float64."""
    return 32 * piece_items(vectors) * vectors.length


def group_mark(group: str) -> int:
    """A head holds this in place of a patient's id."""
    return _as_mark(sha256(group_key(group).encode()).digest())


def _as_mark(digest: bytes) -> int:
    return int.from_bytes(digest[:8], "little") >> 1  # it fits an int64
