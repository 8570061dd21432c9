"""Cutting items into blocks and shards. The cuts depend on the data alone, never on who does the work."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from fvcli.batch import PIECE_ROWS, Rows, piece_rows
from fvcli.errors import FvError
from fvcli.io.read.items import Item
from fvcli.io.shards import Shard

# Eight or more for each of 64 threads, so that few stand idle while the last blocks end.
AIMED_BLOCKS = 512
# A task holds the GIL for half a millisecond, which is 2% of four pieces' work. A smaller job makes do with
# three blocks for each of those threads to have tasks so long.
TASK_PIECES = 4
MIN_BLOCKS = 192
SHARD_BLOCKS = 128  # where shards may be cut. Stored shards depend on it, so it must never change.
MAX_BLOCK_PIECES = 64
MAX_BLOCK_ITEMS = 4096
FAR_APART = 256  # rows: a sample thinner than this is read row by row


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

    def parts(self, max_rows: int) -> Iterator[Span]:
        starts = range(0, self.rows, max_rows)
        return (self.part(start, min(start + max_rows, self.rows)) for start in starts)

    def pieces(self) -> Iterator[Span]:
        return self.parts(piece_rows(self.item.dims))

    def read(self, counts: bool = False) -> Rows:
        """With `counts`, a value that is not a whole number from 0 is an error."""
        if self.picks is None:
            return self.item.read(self.start, self.stop, counts)
        # The picks within one window of rows take one read, unless most of that read would be wasted.
        thin = self.picks[-1] - self.picks[0] > FAR_APART * len(self.picks)
        windows = self.picks // (1 if thin else piece_rows(self.item.dims))
        picked = []
        for picks in np.split(self.picks, np.flatnonzero(np.diff(windows)) + 1):
            first = int(picks[0])
            picked.append(self.item.read(first, int(picks[-1]) + 1, counts).take(picks - first))
        return Rows.join(picked)


class Block(NamedTuple):
    """One task's work."""

    number: int
    spans: list[Span]

    @property
    def rows(self) -> int:
        return sum(span.rows for span in self.spans)

    def read(self, counts: bool = False) -> Iterator[Iterable[Rows]]:
        """The pieces of each span. Short items that lie end to end in one array take one read."""
        widest = max((span.item.dims for span in self.spans if span.rows), default=1)
        for spans in neighbours(self.spans, piece_rows(widest)):
            edges = list(accumulate((span.rows for span in spans), initial=0))
            rows = None
            if len(spans) > 1 and edges[-1]:
                with suppress(FvError):  # reading them one by one will name the item at fault
                    rows = spans[0].item.read(0, edges[-1], counts)
            for span, (start, stop) in zip(spans, pairwise(edges), strict=True):
                if rows and span.rows:
                    yield [rows.take(slice(start, stop))]
                else:
                    yield (piece.read(counts) for piece in span.pieces())

    def pieces(self, counts: bool = False) -> Iterator[Rows]:
        """Its rows in pieces, with short items joined."""
        for short in self._piece_spans():
            yield _read_sample(short, counts) or Rows.join(
                [rows for spans in neighbours(short, PIECE_ROWS) for rows in _read(spans, counts)]
            )

    def _piece_spans(self) -> list[list[Span]]:
        """The spans of each piece."""
        max_rows = piece_rows(max((span.item.dims for span in self.spans if span.rows), default=1))
        runs: list[list[Span]] = []
        room = 0
        for span in self.spans:
            for part in [span] if 0 < span.rows <= max_rows else span.pieces():
                if part.rows > room:
                    runs.append([])
                    room = max_rows
                runs[-1].append(part)
                room -= part.rows
        return runs


def _read(spans: list[Span], counts: bool) -> list[Rows]:
    """Neighbours in one read. If that fails, reading them one by one will name the item at fault."""
    if len(spans) > 1:
        with suppress(FvError):
            return [spans[0].item.read(0, sum(span.rows for span in spans), counts)]
    return [span.read(counts) for span in spans]


def _read_sample(spans: list[Span], counts: bool) -> Rows | None:
    """Picks from many short items of one array, read as if from one long item. None for any other spans."""
    first = spans[0].item
    parts = []
    for item, _, _, picks in spans:
        same_array = item.fields is first.fields and item.member == first.member
        if picks is None or not same_array or item.extent is not None:
            return None
        parts.append(picks + (item.first - first.first))
    picks = np.concatenate(parts)
    if (np.diff(picks) > 0).all():
        with suppress(FvError):  # reading them one by one will name the item at fault, if it is among them
            return Span(first, 0, len(picks), picks).read(counts)
    return None


def neighbours(spans: list[Span], max_rows: int) -> list[list[Span]]:
    """`spans` in lists that each take one read: a span alone, or whole items that follow each other in an
    array. Reading the first item past its own end then gives them all."""
    lists: list[list[Span]] = []
    following = None  # the array and the row at which an item must start to join the last list
    room = 0
    for span in spans:
        item = span.item
        # Positions are scaled item by item.
        joinable = span.picks is None and span.stop - span.start == item.rows and item.extent is None
        array = id(item.fields), item.member
        if joinable and following == (array, item.first) and item.rows <= room:
            lists[-1].append(span)
        else:
            lists.append([span])
            room = max_rows
        room -= item.rows
        following = (array, item.first + item.rows) if joinable else None
    return lists


def whole(items: Sequence[Item]) -> list[Span]:
    return [Span(item, 0, item.rows) for item in items]


def sample(spans: list[Span], count: int, random: np.random.Generator) -> list[Span]:
    """A uniform sample of the spans' rows, or all of them if they are no more than `count`."""
    edges = np.cumsum([0, *(span.rows for span in spans)])
    if edges[-1] <= count:
        return spans
    indices = sample_indices(int(edges[-1]), count, random)  # sorted
    cuts = np.searchsorted(indices, edges)
    chosen = []
    for i in np.flatnonzero(np.diff(cuts)):
        span = spans[i]
        own = indices[cuts[i] : cuts[i + 1]] - edges[i]
        picks = span.start + own if span.picks is None else span.picks[own]
        chosen.append(Span(span.item, 0, len(picks), picks))
    return chosen


def block_rows(rows: int, dims: int) -> int:
    """Enough blocks to keep many workers busy, each long enough to outweigh the cost of starting it."""
    pieces = rows // piece_rows(dims)
    worth_a_task = min(pieces // MIN_BLOCKS, TASK_PIECES)
    return _rows_in(max(pieces // AIMED_BLOCKS, worth_a_task), dims)


def _rows_in(pieces: int, dims: int) -> int:
    return piece_rows(dims) * min(max(pieces, 1), MAX_BLOCK_PIECES)


def cut(spans: list[Span], max_rows: int, max_items: int = MAX_BLOCK_ITEMS) -> list[Block]:
    """Short spans share a block. A long one gets blocks of its own."""
    blocks: list[list[Span]] = []
    room = -1  # in the last block; even an empty span does not fit in -1
    for span in spans:
        rows = span.rows
        if rows > max_rows:
            blocks += [[part] for part in span.parts(max_rows)]
            room = -1
            continue
        if rows > room or len(blocks[-1]) == max_items:
            blocks.append([])
            room = max_rows
        blocks[-1].append(span)
        room -= rows
    return [Block(number, own) for number, own in enumerate(blocks)]


def pooled_blocks(spans: list[Span], dims: int, shard: Shard | None = None) -> list[Block]:
    """The blocks of a job that adds over all its rows. A shard has enough of its own for all its threads."""
    spans = [span for span in spans if span.rows]
    if shard:
        pieces = sum(span.rows for span in spans) // piece_rows(dims)
        coarse = cut(spans, _rows_in(pieces // SHARD_BLOCKS, dims))
        own = coarse[share(shard, [block.rows for block in coarse])]
        spans = [span for block in own for span in block.spans]
    return cut(spans, block_rows(sum(span.rows for span in spans), dims))


def share(shard: Shard, sizes: Sequence[int]) -> slice:
    """A shard's part of the things with these sizes: those whose middles fall in its part of the total."""
    lengths = np.asarray(sizes, np.float64)
    middles = np.cumsum(lengths) - lengths / 2
    owners = np.minimum(middles * shard.of // max(lengths.sum(), 1), shard.of - 1)
    start, stop = np.searchsorted(owners, [shard.number, shard.number + 1]).tolist()
    return slice(start, stop)


def sample_indices(population: int, count: int, random: np.random.Generator) -> np.ndarray:
    """`count` different indices in rising order, in memory that follows the count."""
    if population <= 3 * count:
        return np.sort(random.permutation(population)[:count])
    chosen = np.empty(0, np.int64)
    while len(chosen) < count:
        chosen = np.sort(np.concatenate([chosen, random.integers(population, size=count - len(chosen))]))
        chosen = chosen[np.diff(chosen, prepend=-1) > 0]
    return chosen
