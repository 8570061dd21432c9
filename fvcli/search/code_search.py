"""Faster ways to the highest scores of short int8 and sign codes. They give just what the products would."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from fvcli.encode.vectors import Vectors
from fvcli.search.operands import MAX_SIDE, Operands, has_values, numbers
from fvcli.search.top import Candidates, Highest, candidates

MAX_TOP = MAX_SIDE // 4  # under a larger --top, ranking takes the time and the plain products do as well
MAX_INT8_LENGTH = 1024  # up to this, no sum of products passes 2^24, so float32 holds each exactly
MIN_INT8_CODES = 100_000  # among fewer, the floors stay too low for a bound to rule much out
MAX_TILE_CODES = 1 << 16
MAX_TILE_BYTES = 1 << 22
TAIL_SHARE = 0.12  # of the queries' squared length. With more, the bound rules out too few pairs
PAIR_COST = 80  # one score computed alone takes as long as this many in a product of matrices


def task_for(left: Vectors, right: Vectors, top: int) -> CodeSearch | None:
    """The task that finds a tile's candidates, if these vectors have a faster way than their products."""
    types = {side.reduction and side.reduction.type for side in (left, right)}
    if top > MAX_TOP:
        return None
    if types == {"sign"} and left.matrix.shape[1] * MAX_SIDE <= 2 * MAX_TILE_BYTES:
        return SignSearch(top, left.matrix.shape[1])
    if types == {"int8"} and left.length <= MAX_INT8_LENGTH and len(right.rows) >= MIN_INT8_CODES:
        return Int8Search(top, left.length)
    return None


@dataclass(frozen=True)
class CodeSearch:
    top: int
    code_bytes: int

    def width(self, columns: int, tasks: float) -> int:
        """The columns of a tile: many, but few enough to make several tiles for each of the `tasks`."""
        most = min(MAX_TILE_CODES, MAX_TILE_BYTES // self.code_bytes)
        return max(min(most, math.ceil(columns / (4 * tasks))), MAX_SIDE)

    def task_bytes(self, rows: int, width: int) -> int:
        return (rows + width) * (3 * self.code_bytes + 24) + rows * self.top * 100

    def __call__(self, work: tuple[Operands, np.ndarray]) -> Candidates:
        raise NotImplementedError


class SignSearch(CodeSearch):
    """faiss counts the bits in which two codes differ, three times as fast as floats are multiplied."""

    def __call__(self, work: tuple[Operands, np.ndarray]) -> Candidates:
        import faiss

        (left, right, _), floors = work
        assert right
        columns = np.flatnonzero(~right.table.is_empty)
        if not len(columns):
            return Candidates(columns, columns, floors[:0])
        codes = right.read_stored()
        codes = np.ascontiguousarray(codes if len(columns) == len(codes) else codes[columns])
        faiss.omp_set_num_threads(1)  # for the calling thread alone, which is one of the job's
        # Among equal distances it keeps the earlier codes.
        queries = np.ascontiguousarray(left.read_stored())
        distances, places = faiss.knn_hamming(queries, codes, min(self.top, len(codes)))
        order = np.argsort(places, axis=1)
        scores = left.length - 2 * np.take_along_axis(distances, order, 1)
        passing = (scores > floors[:, None]) & ~left.table.is_empty[:, None]
        places = np.take_along_axis(places, order, 1)[passing]
        return Candidates(np.nonzero(passing)[0], columns[places], scores[passing])


class Int8Search(CodeSearch):
    """Most pairs are ruled out from their leading values alone, where a PCA puts most of a code's length.

    Cut each code into a head and a tail. Then q . c <= head(q) . head(c) + |tail(q)| |tail(c)|, which is a
    shorter product. Only a pair whose bound passes its row's floor needs its score. Where many do,
    as for codes whose values are all alike in size, the whole product is cheaper, and is used.
    """

    def task_bytes(self, rows: int, width: int) -> int:
        products = rows * MAX_SIDE * 40 + (rows + MAX_SIDE) * self.code_bytes * 8
        pairs = rows * MAX_SIDE // PAIR_COST * self.code_bytes * 8
        kept = Highest.bytes_for(rows, self.top, MAX_SIDE, np.dtype("f4"))
        return super().task_bytes(rows, width) + products + pairs + kept

    def __call__(self, work: tuple[Operands, np.ndarray]) -> Candidates:
        (left, right, _), floors = work
        assert right
        queries, codes = numbers(left).astype("f4"), numbers(right)
        floors = np.where(has_values(queries), floors, np.inf).astype("f4")
        head = _head_length(queries)
        heads = _shortened(queries, head)
        best = Highest(len(floors), self.top, MAX_SIDE, np.dtype("f4"))
        bounding = head <= left.length / 2 and bool((floors > -np.inf).all())
        for start in range(0, len(codes), MAX_SIDE):
            some = codes[start : start + MAX_SIDE].astype("f4")
            floors = np.maximum(floors, best.floors)
            found = self._by_bound(heads, queries, some, floors) if bounding else None
            if found is None:
                bounding = False  # the next tile tries again, under higher floors
                scores = queries @ some.T
                scores[:, ~has_values(some)] = -np.inf
                found = candidates(scores, floors, self.top)
            best.add(found, start)
        return best.candidates()

    def _by_bound(
        self, heads: np.ndarray, queries: np.ndarray, codes: np.ndarray, floors: np.ndarray
    ) -> Candidates | None:
        """What `candidates` would give, or None if too many pairs pass for this to be of use."""
        bounds = heads @ _shortened(codes, heads.shape[1] - 1).T
        places = np.flatnonzero(bounds > floors[:, None])
        if len(places) * PAIR_COST > bounds.size:
            return None
        rows, columns = np.divmod(places, bounds.shape[1])
        scores = np.einsum("pf,pf->p", queries[rows], codes[columns])
        passing = (scores > floors[rows]) & has_values(codes)[columns]
        if np.bincount(rows[passing], minlength=1).max() > self.top:
            return None
        return Candidates(rows[passing], columns[passing], scores[passing])


def _head_length(queries: np.ndarray) -> int:
    squares = np.einsum("if,if->f", queries, queries).cumsum()
    return int(squares.searchsorted((1 - TAIL_SHARE) * squares[-1]))


def _shortened(values: np.ndarray, head: int) -> np.ndarray:
    """Each code's head, and then the length of its tail: rounded up, so that the bound is exact too."""
    tails = values[:, head:]
    lengths = np.ceil(np.sqrt(np.einsum("if,if->i", tails, tails).astype("f8"))).astype("f4")
    return np.column_stack([values[:, :head], lengths])
