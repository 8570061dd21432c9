"""The vectors on the two sides of a tile of dot products, as every way of multiplying takes them."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from fvcli.encode.codes import Reduction
from fvcli.encode.vectors import Vectors
from fvcli.errors import FvError

MAX_SIDE = 1280  # vectors on each side of a tile


class Operands(NamedTuple):
    left: Vectors
    right: Vectors | None  # None for the left's own square
    transpose: bool = False


def sides(count: int, most: int = MAX_SIDE) -> list[range]:
    """The fewest runs of at most `most` that cover `count` things, all of nearly one length."""
    step = math.ceil(count / math.ceil(count / most))
    return [range(start, min(start + step, count)) for start in range(0, count, step)]


def numbers(vectors: Vectors, run: slice | None = None) -> np.ndarray:
    """A run of the values that starts on a multiple of 8, not yet multiplied by `scale_of`.

    So int8 and signs stay whole numbers. Their products are exact, and equal scores are truly equal.
    """
    run = run or slice(0, vectors.length)
    reduction = _of_codes(vectors)
    if not reduction:
        return vectors.read(run)
    if reduction.type == "sign":
        stored = vectors.read_stored(slice(run.start // 8, math.ceil(run.stop / 8)))
        values = reduction.numbers(stored)[:, : run.stop - run.start]
    else:
        values = vectors.read_stored(run)
    values[vectors.table.is_empty] = 0  # signs cannot hold zeros, and older codes of empty items do not
    return values


def scale_of(vectors: Vectors) -> float:
    reduction = _of_codes(vectors)
    return reduction.scale if reduction else 1.0


def _of_codes(vectors: Vectors) -> Reduction | None:
    """A subclass, such as the standardised vectors of a classifier, reads other values than are stored."""
    return vectors.reduction if type(vectors) is Vectors else None


def has_values(values: np.ndarray) -> np.ndarray:
    """A mask of the rows that are not all zeros."""
    few = values[:, :: max(values.shape[1] // 8, 1)]  # they settle nearly all of them
    found = np.asarray(few.any(axis=1))
    found[~found] = values[~found].any(axis=1)
    return found


def overflow(left: Vectors, right: Vectors, dtype: np.dtype) -> FvError:
    """The error for products that are not finite. If a vector is not either, this raises its own."""
    left.require_finite()
    right.require_finite()
    return FvError(f"{left.file}: the dot products overflow {dtype}", "Add --precision double.")
