"""The cuda backend: PyTorch moves the rows, and the Triton kernels do the work."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import torch

from fvcli.backends import Backend, triton_kernels
from fvcli.backends.expansion import Expansion
from fvcli.backends.scorer import Scorer, in_float32_range, trustworthy
from fvcli.core.gaussian import Diagonal
from fvcli.core.mixture import Mixture
from fvcli.core.moments import Moments, Rows
from fvcli.errors import FvError

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"  # Triton's own switch, for testing with no GPU
DEVICE = "cpu" if INTERPRETED else "cuda"
SEGMENT_ROWS = 2048  # of one program in the second pass
LAUNCH_PIECES = 256
_launching = threading.Lock()  # launches only queue work, and the interpreter is not thread-safe
# Three TF32 products make up float32's digits; one alone would miss the accuracy bound.
TILES: dict[Any, dict[str, Any]] = {
    torch.float32: {"ROWS": 64, "COMPONENTS": 64, "COLUMNS": 32, "PRECISION": "tf32x3"},
    torch.float64: {"ROWS": 32, "COMPONENTS": 32, "COLUMNS": 32, "PRECISION": "ieee"},
}
if INTERPRETED:  # it pays for each tile, not for each value
    TILES = {dtype: tiles | {"ROWS": 512} for dtype, tiles in TILES.items()}


def upload(array: Any) -> torch.Tensor:
    if isinstance(array, torch.Tensor):
        return array
    kept = array.dtype.char in "Befd"
    tensor = torch.from_numpy(np.require(array, array.dtype if kept else np.float64, ["C", "W"]))
    return tensor if INTERPRETED else tensor.pin_memory().to(DEVICE, non_blocking=True)


def require_gpu() -> None:
    if not (INTERPRETED or torch.cuda.is_available()):
        raise FvError(
            "--backend cuda found no GPU", "Check the driver and CUDA_VISIBLE_DEVICES, or leave it out."
        )


class CudaBackend(Backend):
    name = "cuda"

    def scorer(self, mixture: Mixture, temperature: float = 1.0) -> Scorer:
        if temperature != 1:
            return super().scorer(mixture, temperature)
        if not isinstance(mixture, Diagonal):
            raise FvError(f"--backend cuda does not compute {mixture.name} models", "Leave the option out.")
        return CudaScorer(mixture, float32=not self.double and in_float32_range(mixture), precise=self.double)

    def dot_products(self, left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
        first = upload(left)
        out[:] = (first @ (first if right is left else upload(right)).T).cpu().numpy()

    def details(self) -> dict[str, str]:
        return {"device": "Triton's interpreter" if INTERPRETED else torch.cuda.get_device_name()}

    def cache_room(self, memory: int) -> int:
        return memory if INTERPRETED else torch.cuda.mem_get_info()[0] // 2

    def keep(self, rows: Rows) -> Rows:
        return Rows(upload(rows.values), rows.weights)


class CudaScorer(Scorer):
    mixture: Diagonal

    def __init__(self, mixture: Diagonal, *, float32: bool, precise: bool = False) -> None:
        super().__init__(mixture)
        self.expansion = expansion = Expansion.of(mixture, float32=float32, precise=precise)
        self._tiers = [upload(tier) for tier in (expansion.single, expansion.double) if len(tier)]
        self._centre, self._scale = upload(expansion.centre), upload(expansion.scale)
        self._means, self._deviations = upload(mixture.means), upload(mixture.deviations)

    @cached_property
    def _in_float64(self) -> CudaScorer:
        return CudaScorer(self.mixture, float32=False)

    def moments(self, batches: Iterable[Rows]) -> Moments:
        pieces = [Rows(upload(rows.values), rows.weights) for rows in batches]
        (moments,) = self._launch(pieces, together=True)
        if len(self.expansion.single) and not trustworthy(moments, self.mixture):
            return self._in_float64.moments(pieces)
        return moments

    def scores(self, pieces: Iterable[Rows]) -> Iterator[np.ndarray]:
        waiting = (Rows(upload(rows.values), rows.weights) for rows in pieces)
        while group := list(islice(waiting, LAUNCH_PIECES)):
            for rows, moments in zip(group, self._launch(group, together=False), strict=True):
                overflowed = not np.isfinite(moments.log_likelihood + moments.scatter.sum())
                yield self.mixture.score(self._in_float64.moments([rows]) if overflowed else moments)

    @np.errstate(all="ignore")
    def _launch(self, pieces: list[Rows], together: bool) -> list[Moments]:
        """The moments of each piece, or of all of them together."""
        values = torch.cat([rows.values.double() for rows in pieces])  # type: ignore[attr-defined]
        counts = [len(values)] if together else [len(rows.values) for rows in pieces]
        ends = np.cumsum(counts)
        segments = [
            np.arange(end - count, end, SEGMENT_ROWS) for end, count in zip(ends, counts, strict=True)
        ]
        edges = torch.as_tensor(np.concatenate([*segments, ends[-1:]]), device=DEVICE)
        weights, heaviest = torch.ones_like(values[:, 0]), 1.0
        if pieces[0].weights is not None:
            weights = torch.cat([upload(rows.weights) for rows in pieces])
            heaviest = float(weights.max()) or 1.0  # scaled by it, they are within float32's range
            weights = weights / heaviest

        def by_piece(array: torch.Tensor, lengths: list[int]) -> np.ndarray:
            runs = torch.as_tensor(lengths, device=DEVICE)
            return torch.segment_reduce(array, "sum", lengths=runs).cpu().numpy() * heaviest

        centred = (values - self._centre) * self._scale
        terms = [centred.to(tier.dtype) for tier in self._tiers]
        direct = [self._direct_scores(k, values) for k in self.expansion.direct]
        totals = torch.logsumexp(torch.stack([*map(_log_totals, terms, self._tiers), *direct]), dim=0)
        sums = np.zeros((len(counts), 0, 2 * self.mixture.dims + 1))
        for own_terms, tier in zip(terms, self._tiers, strict=True):
            by_segment = _accumulate(own_terms, tier, totals, weights, edges)
            sums = np.hstack([sums, by_piece(by_segment, list(map(len, segments)))])
        direct_sums = np.zeros((len(counts), len(direct), sums.shape[2]))
        for i, (k, scores) in enumerate(zip(self.expansion.direct, direct, strict=True)):
            offsets, g = values - self._means[k], (torch.exp(scores - totals) * weights)[:, None]
            direct_sums[:, i] = by_piece(torch.cat([g * offsets, g * offsets * offsets, g], dim=1), counts)
        results = []
        for own, own_direct, count, likelihood in zip(
            sums, direct_sums, counts, by_piece(totals * weights, counts), strict=True
        ):
            first, second = np.split(own_direct[:, :-1], 2, axis=1)
            exact = Moments.about(self.mixture.means[self.expansion.direct], own_direct[:, -1], first, second)
            results.append(self.mixture.signed(self.expansion.moments(own, exact), count, likelihood))
        return results

    def _direct_scores(self, k: int, values: torch.Tensor) -> torch.Tensor:
        z = (values - self._means[k]) / self._deviations[k]
        return float(self.mixture.log_peaks[k] + np.log(self.mixture.weights[k])) - 0.5 * (z * z).sum(dim=1)


def _log_totals(terms: torch.Tensor, tier: torch.Tensor) -> torch.Tensor:
    (count, dims), tiles = terms.shape, TILES[tier.dtype]
    totals = torch.empty(count, dtype=torch.float64, device=DEVICE)
    with _launching:
        triton_kernels.log_totals[(-(-count // tiles["ROWS"]),)](
            terms, tier, totals, count, len(tier), dims, **tiles
        )
    return totals


def _accumulate(
    terms: torch.Tensor, tier: torch.Tensor, totals: torch.Tensor, weights: torch.Tensor, edges: torch.Tensor
) -> torch.Tensor:
    dims, tiles = terms.shape[1], TILES[tier.dtype]
    sums = torch.empty((len(edges) - 1, *tier.shape), dtype=torch.float64, device=DEVICE)
    grid = len(sums), -(-len(tier) // tiles["COMPONENTS"]), -(-dims // tiles["COLUMNS"])
    with _launching:
        triton_kernels.accumulate[grid](
            terms, tier, totals, weights.to(tier.dtype), edges, sums, len(tier), dims, **tiles
        )
    return sums
