"""A fit on a GPU: the passes of passes.py, and the start's work on its rows.

The rows go to the card once, in their stored type, and are prepared there. Those that do not fit are read
again in each pass, while the card works on the ones before.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from fvcli.backends.cuda.device import CardFull, as_tensor, is_card, to_device, using
from fvcli.backends.cuda.fit import KernelScorer, KernelsFailed, has_kernels
from fvcli.backends.cuda.vectors import preprocessor
from fvcli.batch import Rows
from fvcli.engine import plan
from fvcli.fit.floor import Survey
from fvcli.fit.kmeans import weights_of
from fvcli.fit.moves import MAX_DEVIATIONS, DiagonalHalves, Members, Splits, TopTwo, fit_halves
from fvcli.fit.passes import Passes
from fvcli.fit.start import KMEANS_STEPS, Starter
from fvcli.mixture.gaussian import Diagonal, Gaussians
from fvcli.mixture.model import Model
from fvcli.mixture.moments import Moments, total
from fvcli.mixture.preprocess import Preprocess
from fvcli.progress import progress

log = logging.getLogger("fvcli")
Result = TypeVar("Result")

# A chunk is what one launch takes. It must keep the card busy for longer than the host takes to queue it.
CHUNK_VALUES = 1 << 24
MAX_SCORES = 1 << 26  # rows x components, at once
CPU_SHARE = 1 / 32  # of those, on PyTorch's CPU device, whose memory is the job's
KEPT_SHARE = 0.5  # of the card's free memory, for rows that stay
MIN_KERNEL_WORK = 2e9  # rows x parameters: under this, a whole fit takes less time than compiling them
NARROW_TYPES = (torch.uint8, torch.int8, torch.int16, torch.float16, torch.float32)  # float32 holds them


class CardPasses(Passes):
    """The fields of its Rows are tensors."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.device = self.machine.backend.device
        self._rows = sum(span.rows for span in self.spans)
        self._chunks = plan.cut(self.spans, _rows_within(CHUNK_VALUES, self.input_dims, self.device))
        self._kept: dict[int, Rows] = {}  # by the chunk's number
        self._prepare_chunk: Callable[[Rows], Rows] = lambda rows: rows
        self._is_frugal = False
        self._has_kernels = has_kernels(self.device) and not self.machine.backend.double
        self._last_was_exact = True
        self.callback(self._kept.clear)

    def attempt(self, work: Callable[[], Result]) -> Result:
        """If the card fills, the rows leave it, and then come a chunk at a time. No result changes."""
        if not self._is_frugal:
            try:
                with using(self.device):
                    return work()
            except CardFull:
                log.info("the GPU is short of memory, so the rows are read again in each pass")
            self._is_frugal = True
            self._kept.clear()
        with using(self.device):
            return work()

    def covariance(self, steps: Preprocess, count: int, random: np.random.Generator) -> Moments:
        picks = self._picks(count, random)

        def add_up() -> Moments:
            prepare = preprocessor(steps, self.device)
            origin = None
            products = torch.zeros((self.input_dims + 1,) * 2, dtype=torch.float64, device=self.device)
            for rows in self._picked(picks, "PCA"):
                values = prepare(rows.values)
                # Measuring from a typical row cancels little, and leaves a constant column no scatter.
                origin = values.median(dim=0).values if origin is None else origin
                terms = torch.cat([values - origin, torch.ones_like(values[:, :1])], dim=1)
                products += (terms.T if rows.weights is None else terms.T * rows.weights) @ terms
            mass, sums = products[-1, -1:], products[-1, :-1]
            scatter = products[:-1, :-1] - sums.outer(sums) / mass
            return Moments(_array(mass), _array(origin + sums / mass)[None], _array(scatter)[None])

        return self.attempt(add_up)

    def prepare_for(self, steps: Preprocess, adapted: Model | None = None) -> None:
        super().prepare_for(steps, adapted)
        prepare = self.attempt(lambda: preprocessor(steps, self.device))
        constant = list(adapted.constant) if adapted else []

        def prepare_chunk(rows: Rows) -> Rows:
            if not (steps.changes_rows or constant):
                return rows
            values = prepare(rows.values, rows.positions)
            if adapted and constant:
                values = values.clone()
                values[:, constant] = to_device(adapted.mixture.means[0, constant], self.device)
            is_narrow = rows.values.dtype in NARROW_TYPES and not self.machine.backend.double
            if is_narrow and (single := values.float()).isfinite().all():
                values = single
            return Rows(values, rows.weights)

        def prepare_kept() -> None:
            for number in list(self._kept):
                self._keep(number, prepare_chunk(self._kept.pop(number)))

        self._prepare_chunk = prepare_chunk
        self.attempt(prepare_kept)

    def _extremes(self, reserved: int) -> Survey:
        return self.attempt(lambda: total(map(_extremes, self._each("read"))))

    def moments(self, mixture: Gaussians, title: str, rough: bool = False) -> Moments:
        moments = None
        if isinstance(mixture, Diagonal) and self.has_rough_steps(mixture):
            try:
                moments = self.attempt(lambda: self._by_kernels(mixture, title, rough))
            except KernelsFailed as error:
                log.warning("Triton's kernels did not start, so the fit is slower: %s", error)
                self._has_kernels = False
        self._last_was_exact = not moments
        return moments or self._in_float64(mixture, title)

    def has_rough_steps(self, mixture: Gaussians) -> bool:
        """Whether the kernels take it."""
        is_large = self._rows * mixture.length >= MIN_KERNEL_WORK
        return self._has_kernels and isinstance(mixture, Diagonal) and is_large

    def final(self, mixture: Gaussians, moments: Moments) -> Moments:
        return moments if self._last_was_exact else self._in_float64(mixture, "likelihood")

    def sample(self, count: int, random: np.random.Generator, out: np.ndarray) -> np.ndarray:
        """The rows that the CPU would draw, but from the card."""
        picks = self._picks(count, random)
        order = np.argsort(random.permutation(count))

        def gather() -> np.ndarray:
            parts = list(self._picked(picks, "sample"))
            places = to_device(order, self.device)
            torch.from_numpy(out).copy_(_joined([rows.values for rows in parts])[places])
            if parts[0].weights is None:
                return np.ones(count)
            return _array(torch.cat([rows.weights for rows in parts])[places])

        return self.attempt(gather)

    def _by_kernels(self, mixture: Diagonal, title: str, rough: bool) -> Moments | None:
        scorer = KernelScorer(mixture, self.device, rough)
        length = _rows_within(MAX_SCORES, mixture.components, self.device)
        return scorer.moments(_split(self._each(title), length)) if scorer.accurate else None

    def _in_float64(self, mixture: Gaussians, title: str) -> Moments:
        return self.attempt(lambda: self.machine.backend.scorer(mixture).moments(self._each(title)))

    def _picks(self, count: int, random: np.random.Generator) -> np.ndarray:
        """The places of the rows that `plan.sample` chooses."""
        return (
            np.arange(self._rows) if self._rows <= count else plan.sample_indices(self._rows, count, random)
        )

    def _picked(self, picks: np.ndarray, title: str) -> Iterator[Rows]:
        edges = np.cumsum([0, *(chunk.rows for chunk in self._chunks)])
        places = to_device(picks, self.device)
        cuts = pairwise(np.searchsorted(picks, edges).tolist())
        for rows, edge, (start, stop) in zip(self._each(title), edges[:-1].tolist(), cuts, strict=True):
            if stop > start:
                yield rows.take(places[start:stop] - edge)

    def _each(self, title: str) -> Iterator[Rows]:
        """The chunks in order, prepared if that has been asked for."""
        missing = [chunk for chunk in self._chunks if chunk.number not in self._kept]
        loaded = map(self._load, missing) if self._is_frugal else self.executor.map(self._load, missing)
        with progress(title, self._rows) as advance:
            for chunk in self._chunks:
                if not (rows := self._kept.get(chunk.number)):
                    rows = self._prepare_chunk(next(loaded))
                    self._keep(chunk.number, rows)
                yield rows
                advance(chunk.rows)

    def _load(self, chunk: plan.Block) -> Rows:
        """Piece by piece, so that little memory is pinned. No copy waits, since all work is on one stream."""
        with using(self.device):
            pieces = [[self._upload(array) for array in piece] for piece in chunk.pieces()]
            values, *others = zip(*pieces, strict=True)
            return Rows(_joined(values), *(None if own[0] is None else _joined(own) for own in others))

    def _upload(self, array: np.ndarray | None) -> Tensor | None:
        if array is None:
            return None
        tensor = as_tensor(array)
        if not tensor.is_floating_point() and tensor.dtype not in NARROW_TYPES:
            tensor = tensor.double()  # the kernels would round it to float32
        return tensor.pin_memory().to(self.device, non_blocking=True) if is_card(self.device) else tensor

    def _keep(self, number: int, rows: Rows) -> None:
        if not self._is_frugal and sum(map(_bytes, [rows, *self._kept.values()])) <= self._room:
            self._kept[number] = rows

    @cached_property
    def _room(self) -> int:
        if is_card(self.device):
            return int(KEPT_SHARE * torch.cuda.mem_get_info(self.device)[0])
        return self.executor.spare_memory


class CardStarter(Starter):
    """Its methods run inside `CardPasses.attempt`, and in float64, since a start has few rows."""

    @cached_property
    def _batches(self) -> list[Rows]:
        def upload(rows: Rows) -> Rows:
            return Rows(*(to_device(array, self.backend.device) for array in (rows.values, weights_of(rows))))

        return [upload(rows) for rows in self.sample.batches]

    def cells(self, centres: np.ndarray, centre: np.ndarray, scale: np.ndarray) -> np.ndarray:
        means, middle, unit = (to_device(a, self.backend.device).double() for a in (centres, centre, scale))
        tiles = [Rows((rows.values - middle) / unit, rows.weights) for rows in self._first_tiles(len(means))]

        def nearest(tile: Rows) -> Tensor:
            return (tile.values @ means.T - means.square().sum(dim=1) / 2).argmax(dim=1)

        numbers = torch.arange(len(means), device=means.device)[:, None]
        for _ in range(KMEANS_STEPS - 1):
            sums, mass = torch.zeros_like(means), torch.zeros_like(means[:, :1])
            for tile in tiles:
                # A product, because a scattered sum would add in another order in each run.
                members = (numbers == nearest(tile)) * tile.weights
                sums += members @ tile.values
                mass += members.sum(dim=1, keepdim=True)
            means = torch.where(mass > 0, sums / mass, means)
        return _array(torch.cat([nearest(tile) for tile in tiles]))

    def moments(self, mixture: Gaussians, which: slice) -> Moments:
        return self.backend.scorer(mixture).moments(self._batches[which])

    def top_two(self, mixture: Gaussians) -> TopTwo:
        scorer: Any = self.backend.scorer(mixture)
        tiles = self._first_tiles(mixture.means.size if mixture.full else mixture.components)
        found = [scorer.log_joint(tile.values).topk(2, dim=1) for tile in tiles]
        scores, components = (_array(torch.cat(column)).T for column in zip(*found, strict=True))
        return TopTwo(components[0], components[1], scores[0] - scores[1])

    def splits(
        self, mixture: Gaussians, floor: np.ndarray, chosen: np.ndarray, members: Members
    ) -> Iterable[tuple[np.ndarray, Splits]]:
        """All at once. Those of full covariances are mostly small factorisations, and stay on the CPU."""
        if not isinstance(mixture, Diagonal):
            return super().splits(mixture, floor, chosen, members)
        least = np.minimum(floor / mixture.variances[chosen], 1)
        arrays = *members.take(chosen), mixture.means[chosen, None], mixture.deviations[chosen, None], least
        places, weights, means, deviations, floors = (
            to_device(array, self.backend.device) for array in arrays
        )
        z = (
            ((self._batches[0].values[places] - means) / deviations)
            .clip(-MAX_DEVIATIONS, MAX_DEVIATIONS)
            .float()
        )
        found = fit_halves(torch, DiagonalHalves(torch, z, floors.float()), z, weights[:, None].float())
        return [(chosen, Splits(*map(_array, found)))]

    def _first_tiles(self, row_values: int) -> Iterator[Rows]:
        return _split(self._batches[:1], _rows_within(CHUNK_VALUES, row_values, self.backend.device))


def _extremes(rows: Any) -> Survey:
    """As `Survey.of` with no probe."""
    if rows.weights is not None:
        rows = rows.take(rows.weights > 0)
    count, dims = rows.values.shape
    if not count:
        return Survey.of(Rows(np.empty((0, dims))))
    low, high = _array(torch.stack([rows.values.amin(dim=0), rows.values.amax(dim=0)]).double())
    weight, lightest = (count, 1) if rows.weights is None else (rows.weights.sum(), rows.weights.min())
    return Survey(low, high, np.full(dims, np.inf), float(weight), float(lightest))


def _rows_within(values: int, row_values: int, device: str) -> int:
    return max(int(values * (1 if is_card(device) else CPU_SHARE)) // row_values, 1)


def _split(chunks: Iterable[Rows], length: int) -> Iterator[Rows]:
    return (piece for rows in chunks for piece in rows.pieces(length))


def _joined(tensors: Any) -> Tensor:
    """PyTorch would join whole numbers and halves as halves."""
    is_mixed = len({tensor.dtype for tensor in tensors}) > 1
    return torch.cat([tensor.double() if is_mixed else tensor for tensor in tensors])


def _bytes(rows: Rows) -> int:
    return sum(tensor.nbytes for tensor in rows if tensor is not None)


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.cpu().numpy()
