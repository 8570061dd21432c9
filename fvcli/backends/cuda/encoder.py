"""Encoding on the card, in float64: ragged batches are cut into tiles of one height for vectors.py."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from fvcli.backends.cuda.device import CardFull, is_card, using
from fvcli.backends.cuda.families import Family
from fvcli.backends.cuda.feed import Feed
from fvcli.backends.cuda.vectors import TensorRecipe, TileSums
from fvcli.backends.encoder import BatchEncoder, BatchLimits, CellSums
from fvcli.backends.scorer import Scorer
from fvcli.batch import Batch, Rows
from fvcli.encode.recipe import Recipe

# These fix the batches, and with them the last bits of the vectors. So they do not follow the free memory.
INPUT_BYTES = 32 << 20  # of a batch's rows, as they are stored
RESULT_VALUES = 4 << 20
WORK_BYTES = {"card": 2 << 30, "cpu": 32 << 20}  # of a batch's float64 temporaries
MAX_TILE_ROWS = 512


@dataclass(frozen=True)
class CardEncoder(BatchEncoder):
    tensors: TensorRecipe
    family: Family
    feed: Feed
    depends_on_batch = True  # the card chooses how to multiply and add by a batch's shape

    @classmethod
    def of(cls, recipe: Recipe, scorer: Scorer, device: str, reach: float) -> CardEncoder:
        with using(device):
            tensors = TensorRecipe(recipe, reach).to(device)
            family = tensors.family()
            if is_card(device):  # other threads may compute on another stream than this one's
                torch.cuda.current_stream(device).synchronize()
        return cls(recipe, scorer, True, tensors, family, Feed(device))

    @property
    def needs_finite_rows(self) -> bool:
        return bool(self.recipe.row_model.constant)  # anywhere else, such a value reaches the vector

    def limits(self, itemsize: int) -> BatchLimits:
        rows, items = self._fitting_the_card
        rows = min(rows, max(INPUT_BYTES // (self.recipe.model.input_dims * itemsize), 1))
        items = min(items, max(RESULT_VALUES // self.recipe.length, 1))
        return BatchLimits(rows, items, item_rows=rows, piece_rows=rows)

    @cached_property
    def _work_bytes(self) -> int:
        return WORK_BYTES["card" if is_card(self.feed.device) else "cpu"]

    @cached_property
    def _fitting_the_card(self) -> tuple[int, int]:
        """How many rows fill the work's memory, and how many items do."""
        recipe = self.recipe
        cells = recipe.options.cells
        # A tile's sums may exist as a product and as what is kept of it. Finishing makes several copies.
        tile = 2 * cells * recipe.mixture.length
        row = 2 * recipe.model.input_dims + self.family.row_values + (2 + cells) * recipe.mixture.components
        values = self._work_bytes // 8
        return max(values // (row + 2 * tile // MAX_TILE_ROWS), 16), max(values // (5 * tile), 1)

    def task_bytes(self, rows: int, itemsize: int) -> int:
        """The pinned buffers, which may be twice what they hold, and each row's weight and position."""
        result = max(RESULT_VALUES, self.recipe.options.cells * self.recipe.mixture.length)
        own = rows * (2 * self.recipe.model.input_dims * itemsize + 64) + 8 * result
        return own if is_card(self.feed.device) else own + 2 * self._work_bytes

    def buffer(self, rows: int, dtype: np.dtype, reads: int) -> np.ndarray:
        return self.feed.buffer((rows, self.recipe.model.input_dims), dtype)

    def encode(self, batch: Batch, out: np.ndarray) -> np.ndarray:
        if not len(batch.rows.values):
            out[:] = 0
            return np.zeros(batch.size)
        try:
            dtype = torch.float64 if out.dtype == np.float64 else torch.float32
            vectors, finite = self._run(batch, partial(self._vectors, dtype))
        except CardFull:
            pass  # outside this block, the error no longer keeps the failed work's tensors alive
        else:
            out[:] = vectors
            return np.where(finite, 0, np.nan)
        if batch.size == 1:
            return np.array([self.encode_item([batch.rows].copy, len(batch.rows.values), out[0])])
        half = batch.size // 2
        first = self.encode(batch.take(0, half), out[:half])
        return np.concatenate([first, self.encode(batch.take(half, batch.size), out[half:])])

    def sums(self, pieces: Iterable[Rows], item_rows: int, cells: range) -> CellSums:
        """For an item that is longer than a batch. The host adds its pieces, and finishes its vector."""
        sums = self._no_sums(len(cells))
        for rows in pieces:
            self._add_piece(sums, rows, slice(cells.start, cells.stop))
        return sums

    def _add_piece(self, sums: CellSums, rows: Rows, cells: slice) -> None:
        count = len(rows.values)
        try:
            scores, weights, row_sum, weight = self._run(Batch(rows, np.array([0, count])), self._scores)
        except CardFull:
            if count <= MAX_TILE_ROWS:
                raise
        else:
            sums.add(CellSums(scores[cells], sums.errors, weights[cells], row_sum, weight.item()))
            return
        for half in rows.pieces(math.ceil(count / 2)):
            self._add_piece(sums, half, cells)

    def _run(self, batch: Batch, finish: Callable[[TileSums], list[Tensor]]) -> list[np.ndarray]:
        """What `finish` makes of the sums of the batch's items."""
        height, bounds, tile_offsets = tiles_of(batch.offsets)

        def work(
            bounds: Tensor,
            tile_offsets: Tensor,
            weights: Tensor | None,
            positions: Tensor | None,
            values: Tensor,
        ) -> list[Tensor]:
            starts, stops = bounds[:, :, None]
            wanted = starts + torch.arange(height, device=values.device)  # (tiles, height)
            # The padding repeats an item's last row with no weight, so a NaN never reaches another item.
            rows = torch.minimum(wanted, stops - 1)
            real = wanted < stops
            sums = self.tensors.sums(
                self.family,
                values[rows],
                real if weights is None else weights[rows] * real,
                None if positions is None else positions[rows],
            )
            return finish(TileSums(*(_by_item(own, tile_offsets) for own in sums)))

        # The small arrays are not pinned, and would wait behind the rows if they came after them.
        rows = batch.rows
        return self.feed.run(work, [bounds, tile_offsets, rows.weights, rows.positions, rows.values])

    def _vectors(self, dtype: torch.dtype, sums: TileSums) -> list[Tensor]:
        vectors = self.tensors.vectors(self.family, sums).to(dtype)
        return [vectors, vectors.isfinite().all(dim=1)]

    def _scores(self, sums: TileSums) -> list[Tensor]:
        """The fields of one item's CellSums."""
        cells = sums.cells[0]
        # VLAD's offsets stand where the means part does, as they are.
        parts = self.tensors.score_parts(self.family, cells, gradient=self.recipe.options.sums_offsets)
        scores = torch.cat([part.flatten(1) for part in parts.values()], dim=1)
        scores = torch.nn.functional.pad(scores, (0, self.recipe.mixture.length - scores.shape[1]))
        return [scores, cells[..., -1].sum(dim=1), sums.rows[0], sums.weight[0]]


def tiles_of(offsets: np.ndarray) -> tuple[int, np.ndarray, np.ndarray]:
    """Cut items into tiles: the height, each one's first row and its item's end (2, tiles), and each item's
    first tile (items + 1,).

    The height suits the mean item. So the padding never adds much more than the rows themselves.
    """
    lengths = np.diff(offsets)
    mean = offsets[-1] / np.count_nonzero(lengths)
    height = math.ceil(mean / math.ceil(mean / MAX_TILE_ROWS))
    counts = -(-lengths // height)
    tile_offsets = np.concatenate([[0], np.cumsum(counts)])
    owners = np.arange(len(lengths)).repeat(counts)
    starts = offsets[owners] + height * (np.arange(len(owners)) - tile_offsets[owners])
    return height, np.stack([starts, offsets[owners + 1]]), tile_offsets


def _by_item(sums: Tensor, tile_offsets: Tensor) -> Tensor:
    """Add each item's tiles in their order, which `index_add` on a card would not."""
    # Checking the offsets, which `unsafe` leaves out, would wait for the card.
    return torch.segment_reduce(sums, "sum", offsets=tile_offsets, unsafe=True, initial=0)
