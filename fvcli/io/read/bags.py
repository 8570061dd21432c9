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
    codes = cells.codes
    names = cells.values
    if "" in names:
        row = (codes == names.index("")).argmax()
        raise FvError(f"row {row} names no item in {column.key}", "Fill it in, or remove the row.")
    edges = np.concatenate([[0], np.bincount(codes).cumsum()])
    if (codes[1:] >= codes[:-1]).all():
        return Bags(names, edges, None)
    return Bags(names, edges, np.argsort(codes, kind="stable").astype(np.min_scalar_type(-len(codes))))


HELD.append(bags_of)
