"""Which column of a search is a row's own item.

Names alone do not tell: two folders that were extracted apart may both hold 001.jpg. So an item is itself if
it is the same row of the same file, or has the same name and the same content. A short code says too little
of its content, so reduce stores a mark beside it, which is a sketch of the full vector.
"""

from __future__ import annotations

from functools import partial

import numpy as np

from fvcli.encode.codes import Reduction
from fvcli.encode.vectors import PIECE_VALUES, Vectors
from fvcli.engine.executor import Machine

# Two machines make vectors of one item that lie within about 0.001 of their length. Two photographs of one
# place lie tenths apart.
MAX_DISTANCE = 0.02
MAX_SIGNS_DIFFERING = 0.01
# In codes up to these lengths, different items can be that close by chance.
SHORT_SIGNS, SHORT_VALUES = 128, 16
PROJECTIONS = 4  # in a mark: as float16, they fill an int64


def is_short(reduction: Reduction | None) -> bool:
    if not reduction:
        return False
    return reduction.length <= (SHORT_SIGNS if reduction.type == "sign" else SHORT_VALUES)


def marks_of(vectors: Vectors, machine: Machine) -> np.ndarray:
    """(items,) int64: a few fixed random projections of each vector at unit length.

    They keep distances, on average. A digest would not do, as the last digits differ between machines.
    """
    directions = np.random.RandomState(0).choice([-1.0, 1.0], (vectors.length, PROJECTIONS))
    rows = max(PIECE_VALUES // vectors.length, 1)
    with machine.local.executor(16 * rows * vectors.length, held=directions.nbytes) as executor:
        return np.concatenate(list(executor.map(partial(_marks, directions), vectors.parts(rows))))


@np.errstate(all="ignore")
def _marks(directions: np.ndarray, vectors: Vectors) -> np.ndarray:
    values = vectors.read().astype("f8")
    lengths = np.sqrt(np.einsum("if,if->i", values, values))[:, None]
    return (values @ directions / np.where(lengths > 0, lengths, 1)).astype("<f2").view("<i8").ravel()


def own_columns(left: Vectors, right: Vectors) -> np.ndarray:
    """For each item of `left`, its place in `right`, or -1."""
    if left.matrix == right.matrix:
        places = np.full(left.matrix.shape[0], -1)
        places[right.rows] = np.arange(len(right.rows))
        return places[left.rows]
    wanted = set(left.names)
    named = {name: column for column, name in enumerate(right.names) if name in wanted}
    selves = np.array([named.get(name, -1) for name in left.names], np.int64)
    rows = np.flatnonzero(selves >= 0)
    if len(rows):
        selves[rows[~_are_same(left.part(rows), right.part(selves[rows]))]] = -1
    return selves


def _are_same(first: Vectors, second: Vectors) -> np.ndarray:
    """For namesakes, side by side, whether each is one item."""
    marks = [side.table.get("marks") for side in (first, second)]
    if marks[0] is not None and marks[1] is not None:
        ours, theirs = (
            side.astype("<i8").view("<f2").reshape(-1, PROJECTIONS).astype("f4") for side in marks
        )
        return np.sqrt(np.mean((ours - theirs) ** 2, axis=1)) <= MAX_DISTANCE
    step = max(PIECE_VALUES // first.length, 1)
    close = np.concatenate(
        [_are_close(*pair) for pair in zip(first.parts(step), second.parts(step), strict=True)]
    )
    # If any namesakes differ, the names do not tell, and the short codes of the others may agree by chance.
    return close & close.all() if is_short(first.reduction) else close


@np.errstate(all="ignore")
def _are_close(first: Vectors, second: Vectors) -> np.ndarray:
    ours, theirs = first.read().astype("f8"), second.read().astype("f8")
    if first.reduction and first.reduction.type == "sign":
        return np.mean(ours != theirs, axis=1) <= MAX_SIGNS_DIFFERING
    allowed = MAX_DISTANCE * np.linalg.norm(ours, axis=1)
    if first.reduction and second.reduction and first.reduction.gain != second.reduction.gain:
        allowed += max(first.reduction.scale, second.reduction.scale) * np.sqrt(first.length) / 2  # rounding
    return np.linalg.norm(ours - theirs, axis=1) <= allowed
