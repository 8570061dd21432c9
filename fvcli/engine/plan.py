"""Cutting items into blocks and shards. The cuts depend on the data alone, never on who does the work."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

import numpy as np

from fvcli.core.moments import Rows
from fvcli.core.seeding import sample_indices
from fvcli.errors import FvError
from fvcli.inputs.items import Item
from fvcli.kinds.shards import Shard

PIECE_ROWS, PIECE_VALUES = 8192, 1 << 20  # the most that is read and computed at once
AIMED_BLOCKS, MOST_BLOCK_PIECES, MOST_BLOCK_ITEMS = 128, 64, 4096
FAR_APART = 256  # rows: a sample thinner than this is read row by row


def piece_rows(dims: int) -> int:
    return min(PIECE_ROWS, PIECE_VALUES // max(dims, 1))


class Span(NamedTuple):
    """Rows `start` to `stop` of an item, or of the `picks` among its rows."""

    item: Item
    start: int
    stop: int
    picks: np.ndarray | None = None

    @property
    def rows(self) -> int:
        return self.stop - self.start

    @property
    def opens_item(self) -> bool:
        return self.start == 0

    @property
    def closes_item(self) -> bool:
        return self.stop == self.item.rows

    def part(self, start: int, stop: int) -> Span:
        """Its own rows `start` to `stop`."""
        if self.picks is None:
            return Span(self.item, self.start + start, self.start + stop)
        return Span(self.item, 0, stop - start, self.picks[start:stop])

    def pieces(self) -> Iterator[Span]:
        step = piece_rows(self.item.dims)
        return (self.part(start, min(start + step, self.rows)) for start in range(0, self.rows, step))

    def read(self, counts: bool = False) -> Rows:
        if self.picks is None:
            return self.item.read(self.start, self.stop, counts)
        sparse = self.picks[-1] - self.picks[0] > FAR_APART * len(self.picks)
        window = self.picks // (1 if sparse else piece_rows(self.item.dims))
        runs = np.split(self.picks, np.flatnonzero(np.diff(window)) + 1)
        return Rows.join(
            [self.item.read(int(run[0]), int(run[-1]) + 1, counts).take(run - run[0]) for run in runs]
        )


class Block(NamedTuple):
    """One task's work."""

    number: int
    spans: list[Span]

    @property
    def rows(self) -> int:
        return sum(span.rows for span in self.spans)

    def read(self, counts: bool = False) -> Iterator[Iterable[Rows]]:
        """The pieces of each span. Short items that lie end to end in one array take one read."""
        for run in _neighbours(self.spans):
            rows, edges = None, list(accumulate((span.rows for span in run), initial=0))
            if len(run) > 1 and edges[-1]:
                with suppress(FvError):  # reading them one by one will name the item at fault
                    rows = run[0].item.read(0, edges[-1], counts)
            for span, (start, stop) in zip(run, pairwise(edges), strict=True):
                if rows and span.rows:
                    yield [rows.take(slice(start, stop))]
                else:
                    yield (piece.read(counts) for piece in span.pieces())

    def batches(self) -> Iterator[Rows]:
        """Its rows, with short items joined."""
        waiting: list[Rows] = []
        count = 0
        for piece in chain.from_iterable(self.read()):
            length, dims = piece.values.shape
            if count + length > piece_rows(dims):
                yield Rows.join(waiting)
                waiting, count = [], 0
            waiting.append(piece)
            count += length
        if waiting:
            yield Rows.join(waiting)


def _neighbours(spans: list[Span]) -> list[list[Span]]:
    """`spans` in runs: a span alone, or whole items that follow each other within one piece of an array."""
    runs: list[list[Span]] = []
    following, end = None, 0  # where the next item must start to join the run, and where it must end
    for span in spans:
        item = span.item
        # Positions are scaled item by item.
        joinable = span.picks is None and span.rows == item.rows and item.extent is None
        array = id(item.fields), item.member
        if joinable and following == (array, item.first) and item.first + item.rows <= end:
            runs[-1].append(span)
        else:
            runs.append([span])
            end = item.first + piece_rows(item.dims)
        following = (array, item.first + item.rows) if joinable else None
    return runs


def whole(items: Sequence[Item]) -> list[Span]:
    return [Span(item, 0, item.rows) for item in items]


def sample(spans: list[Span], count: int, random: np.random.Generator) -> list[Span]:
    """A uniform sample of the spans' rows, or all of them if they are no more than `count`."""
    edges = np.cumsum([0, *(span.rows for span in spans)])
    if edges[-1] <= count:
        return spans
    indices = sample_indices(int(edges[-1]), count, random)
    cuts, chosen = np.searchsorted(indices, edges), []
    for i in np.flatnonzero(np.diff(cuts)):
        span, own = spans[i], indices[cuts[i] : cuts[i + 1]] - edges[i]
        chosen.append(
            Span(span.item, 0, len(own), span.start + own if span.picks is None else span.picks[own])
        )
    return chosen


def block_rows(rows: int, dims: int) -> int:
    """Enough blocks to keep many workers busy, each long enough to outweigh the cost of sending it."""
    piece = piece_rows(dims)
    return piece * min(max(rows // (AIMED_BLOCKS * piece), 1), MOST_BLOCK_PIECES)


def cut(spans: list[Span], most_rows: int, most_items: int = MOST_BLOCK_ITEMS) -> list[Block]:
    """Short spans share a block. A long one gets blocks of its own."""
    groups: list[list[Span]] = []
    room = -1
    for span in spans:
        if span.rows > most_rows:
            groups += [
                [span.part(at, min(at + most_rows, span.rows))] for at in range(0, span.rows, most_rows)
            ]
            room = -1
            continue
        if span.rows > room or len(groups[-1]) == most_items:
            groups.append([])
            room = most_rows
        groups[-1].append(span)
        room -= span.rows
    return [Block(number, group) for number, group in enumerate(groups)]


def pooled_blocks(spans: list[Span], dims: int) -> list[Block]:
    """The blocks of a job that adds over all its rows."""
    return cut([span for span in spans if span.rows], block_rows(sum(span.rows for span in spans), dims))


def share(shard: Shard, sizes: Sequence[int]) -> slice:
    """A shard's run of the things with these sizes: those whose middles fall in its part of the total."""
    lengths = np.asarray(sizes, np.float64)
    middles = np.cumsum(lengths) - lengths / 2
    owners = np.minimum(middles * shard.of // max(lengths.sum(), 1), shard.of - 1)
    return slice(*np.searchsorted(owners, [shard.number, shard.number + 1]).tolist())
