"""--item-column: the bags into which a column cuts an array's rows."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fvcli.errors import FvError
from fvcli.io.arrays import Stored
from fvcli.io.cells import cleaned
from fvcli.io.containers import HELD, read_coded


class Bags(NamedTuple):
    names: list[str]  # in the order of their first rows
    edges: np.ndarray  # where each starts once its rows are together, and then the number of rows
    order: np.ndarray | None  # the array's rows, bag by bag; None if that is how they lie


@lru_cache(maxsize=8)
def bags_of(column: Stored) -> Bags:
    cells = read_coded(column)
    cells = cells.renamed(cleaned("items", cells.values))
    used, first_rows = np.unique(cells.codes, return_index=True)
    in_order = used[np.argsort(first_rows)]
    names = [cells.values[code] for code in in_order]
    if "" in names:
        row = np.sort(first_rows)[names.index("")]
        raise FvError(f"row {row} names no item in {column.key}", "Fill it in, or remove the row.")
    number_of = np.zeros(len(cells.values), np.int32)
    number_of[in_order] = np.arange(len(names))
    numbers = number_of[cells.codes]
    together = (numbers[1:] >= numbers[:-1]).all()
    edges = np.concatenate([[0], np.bincount(numbers).cumsum()])
    return Bags(names, edges, None if together else np.argsort(numbers, kind="stable"))


HELD.append(bags_of)
