"""Which column of a search is a row's own item, and which are its copies.

Names alone do not tell: two folders that were extracted apart may both hold 001.jpg. So an item is itself if
it is the same row of the same file, or has the same content and the same name, less any folders in front.
A short code says too little of its content, so reduce stores a mark beside it: a sketch of the full vector.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np
from xxhash import xxh3_128_digest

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
GLANCE = (
    16  # stored values: only vectors that agree in so many are read whole, to see whether they are copies
)
WHOLE_ROW = 1024  # stored values: rows up to this long are quicker to read whole than to pick from


def is_short(reduction: Reduction | None) -> bool:
    if not reduction:
        return False
    return reduction.length <= (SHORT_SIGNS if reduction.type == "sign" else SHORT_VALUES)


def marks_of(vectors: Vectors, machine: Machine) -> np.ndarray:
    """(items,) int64: a few fixed random projections of each vector at unit length.

    They keep distances, on average. A digest would not do, as the last digits differ between machines.
    """
    directions = np.random.RandomState(0).choice([-1.0, 1.0], (vectors.length, PROJECTIONS))
    rows = vectors.piece_items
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
    # An image given alone is 01.jpg, and in its collection brick/01.jpg.
    unfound = {left.names[row]: int(row) for row in np.flatnonzero(selves < 0)}
    if unfound and (pairs := list(_ending_alike(unfound, right.names))):
        rows, columns = np.array(pairs).T
        same = _are_same(left.part(rows), right.part(columns))
        found, first = np.unique(rows[same], return_index=True)
        selves[found] = columns[same][first]
    return selves


def _ending_alike(rows: dict[str, int], names: list[str]) -> Iterator[tuple[int, int]]:
    """The pairs of a row and a column of which one's name is the other's with folders in front."""
    rows_by_ending: dict[str, list[int]] = {}
    for name, row in rows.items():
        for ending in _endings(name):
            rows_by_ending.setdefault(ending, []).append(row)
    file_names = {name.rpartition("/")[2] for name in rows}
    for column, name in enumerate(names):
        if name in rows_by_ending:
            yield from ((row, column) for row in rows_by_ending[name])
        if name.rpartition("/")[2] in file_names:
            yield from ((rows[ending], column) for ending in _endings(name) if ending in rows)


def _endings(name: str) -> list[str]:
    """Of a/b/c: b/c and c."""
    parts = name.split("/")
    return ["/".join(parts[start:]) for start in range(1, len(parts))]


def copy_numbers(left: Vectors, right: Vectors, selves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For the rows and for the columns, a number that an item shares with its copies, or else 0.

    Only those count where a row has a copy among the columns, besides its own item in `selves`.
    """
    numbers = np.zeros(len(left.rows), np.int64), np.zeros(len(right.rows), np.int64)
    marked = all(side.table.get("marks") is not None for side in (left, right))
    if not marked and (is_short(left.reduction) or left.length <= SHORT_VALUES):
        return numbers
    ours = _glances(left, marked)
    theirs = ours if right is left else _glances(right, marked)
    ordered = np.sort(theirs)
    alike = ordered.searchsorted(ours, side="right") - ordered.searchsorted(ours)
    alike -= (selves >= 0) & (theirs[selves] == ours)
    if not len(suspects := ours[alike > 0]):
        return numbers
    known: dict[bytes, int] = {}
    for side, glances, own in zip((left, right), (ours, theirs), numbers, strict=True):
        suspected = np.isin(glances, suspects)
        if side.counts is not None:
            suspected &= side.counts > 1  # single rows of a table tie by chance, and empty items always
        places = np.flatnonzero(suspected)
        stored = (row for part in side.part(places).parts(side.piece_items) for row in part.read_stored())
        own[places] = [
            known.setdefault(xxh3_128_digest(glance.tobytes() + row.tobytes()), len(known) + 1)
            for glance, row in zip(glances[places], stored, strict=True)
        ]
    rows, columns = numbers
    others = np.bincount(columns, minlength=len(known) + 1)[rows] - (
        (selves >= 0) & (columns[selves] == rows)
    )
    copied = rows[others > 0]
    return rows * np.isin(rows, copied), columns * np.isin(columns, copied)


def _glances(vectors: Vectors, marked: bool) -> np.ndarray:
    """(items,) int64, equal for copies: the marks, or else a hash of some early stored values."""
    if marked:
        return vectors.table.get("marks")
    hashes = []
    width = min(vectors.matrix.shape[1], WHOLE_ROW)
    stride = max(width // GLANCE, 1)  # neighbouring values are of one component, and are often all zero
    for part in vectors.parts(PIECE_VALUES // width):
        octets = np.ascontiguousarray(part.read_stored(slice(0, width))[:, ::stride]).view(np.uint8)
        factors = np.random.RandomState(0).randint(1 << 62, size=octets.shape[1], dtype=np.int64)
        hashes.append(np.einsum("ib,b->i", octets, factors))  # it wraps around, as a hash may
    return np.concatenate(hashes)


def _are_same(first: Vectors, second: Vectors) -> np.ndarray:
    """For namesakes, side by side, whether each is one item."""
    marks = [side.table.get("marks") for side in (first, second)]
    if marks[0] is not None and marks[1] is not None:
        ours, theirs = (
            side.astype("<i8").view("<f2").reshape(-1, PROJECTIONS).astype("f4") for side in marks
        )
        return np.sqrt(np.mean((ours - theirs) ** 2, axis=1)) <= MAX_DISTANCE
    step = first.piece_items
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
