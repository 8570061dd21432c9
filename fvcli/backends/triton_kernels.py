"""The GPU's two passes over the rows. The N x K posteriors only ever exist as a tile in registers.

The first pass keeps each row's log-total. The second computes the scores again, which is cheaper than
storing them, and adds the rows up. `terms` are centred and scaled rows (N, dims), and `coefficients`
(components, 2 dims + 1) are those of expansion.py, of the same type.
"""

import triton
import triton.language as tl


@triton.jit
def _scores(
    terms: tl.tensor, coefficients: tl.tensor, rows: tl.tensor, live: tl.tensor, ks: tl.tensor,
    components: tl.constexpr, dims: tl.constexpr, COLUMNS: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """(rows, ks): log(weight x density), and minus infinity past the last component."""
    own, real = coefficients + ks[None, :] * (2 * dims + 1), ks[None, :] < components
    scores = tl.load(own + 2 * dims, mask=real, other=float("-inf")) + tl.zeros_like(rows[:, None]).to(
        terms.dtype.element_ty
    )
    for start in range(0, dims, COLUMNS):
        ds = start + tl.arange(0, COLUMNS)
        u = tl.load(
            terms + rows[:, None] * dims + ds[None, :], mask=live[:, None] & (ds[None, :] < dims), other=0
        )
        linear = tl.load(own + ds[:, None], mask=real & (ds[:, None] < dims), other=0)
        square = tl.load(own + dims + ds[:, None], mask=real & (ds[:, None] < dims), other=0)
        scores += tl.dot(u, linear, input_precision=PRECISION) + tl.dot(
            u * u, square, input_precision=PRECISION
        )
    return scores


@triton.jit
def log_totals(
    terms: tl.tensor, coefficients: tl.tensor, out: tl.tensor, count: int,
    components: tl.constexpr, dims: tl.constexpr,
    ROWS: tl.constexpr, COMPONENTS: tl.constexpr, COLUMNS: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """out (N,) float64: the log of each row's summed densities. One program for each ROWS rows."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    best = tl.full((ROWS,), float("-inf"), terms.dtype.element_ty)
    total = tl.zeros((ROWS,), terms.dtype.element_ty)
    for start in range(0, components, COMPONENTS):
        ks = start + tl.arange(0, COMPONENTS)
        scores = _scores(terms, coefficients, rows, rows < count, ks, components, dims, COLUMNS, PRECISION)
        higher = tl.maximum(best, tl.max(scores, axis=1))
        total = total * tl.exp(best - higher) + tl.sum(tl.exp(scores - higher[:, None]), axis=1)
        best = higher
    tl.store(out + rows, best.to(tl.float64) + tl.log(total.to(tl.float64)), mask=rows < count)


@triton.jit
def accumulate(
    terms: tl.tensor, coefficients: tl.tensor, totals: tl.tensor, weights: tl.tensor, edges: tl.tensor,
    out: tl.tensor, components: tl.constexpr, dims: tl.constexpr,
    ROWS: tl.constexpr, COMPONENTS: tl.constexpr, COLUMNS: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """out (segments, components, 2 dims + 1) float64: the sums of g (u, u^2, 1) between `edges`.

    Each program owns a segment, some components and some columns. Nothing is atomic, so every run
    gives the same bits.
    """
    segment = tl.program_id(0).to(tl.int64)
    ks = tl.program_id(1) * COMPONENTS + tl.arange(0, COMPONENTS)
    ds = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    start, stop = tl.load(edges + segment), tl.load(edges + segment + 1)
    mass = tl.zeros((COMPONENTS,), tl.float64)
    first, second = tl.zeros((COMPONENTS, COLUMNS), tl.float64), tl.zeros((COMPONENTS, COLUMNS), tl.float64)
    while start < stop:
        rows = start + tl.arange(0, ROWS)
        live = rows < stop
        scores = _scores(terms, coefficients, rows, live, ks, components, dims, COLUMNS, PRECISION)
        # A float64 total is taken off in two parts, so that float32 scores keep all their digits.
        total = tl.load(totals + rows, mask=live, other=0)
        rounded = total.to(scores.dtype)
        logs = tl.minimum(scores - rounded[:, None] - (total - rounded).to(scores.dtype)[:, None], 0)
        g = tl.trans(tl.exp(logs) * tl.load(weights + rows, mask=live, other=0)[:, None])
        u = tl.load(
            terms + rows[:, None] * dims + ds[None, :], mask=live[:, None] & (ds[None, :] < dims), other=0
        )
        mass += tl.sum(g, axis=1).to(tl.float64)
        first += tl.dot(g, u, input_precision=PRECISION).to(tl.float64)
        second += tl.dot(g, u * u, input_precision=PRECISION).to(tl.float64)
        start += ROWS
    own = out + (segment * components + ks) * (2 * dims + 1)
    inside = (ks[:, None] < components) & (ds[None, :] < dims)
    tl.store(own[:, None] + ds[None, :], first, mask=inside)
    tl.store(own[:, None] + dims + ds[None, :], second, mask=inside)
    if tl.program_id(2) == 0:
        tl.store(own + 2 * dims, mass, mask=ks < components)
