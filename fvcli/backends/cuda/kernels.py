"""The E step of a diagonal mixture, as Triton kernels. fit.py prepares their arguments.

With u for a row in standard units, the scores are one product with (u, u^2), and the sums another. Tensor
cores multiply float16 many times faster than float32. So each operand is cut into a high and a low float16,
and three products give about 22 bits.

A ROUGH step takes half as many products and half the memory traffic. It rounds u, the coefficients and the
posteriors to float16, but keeps both halves of u^2, since that is what the expanded square cancels. It is
thus an accurate step on rows and a model that have each been moved by a part in 2,000.
"""

# Triton reads annotations as its own types.
# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

LIFT = tl.constexpr(14)  # posteriors are multiplied by 2^14, so that small ones do not underflow float16
UNLIFT = tl.constexpr(2.0**-14)
UNIT = tl.constexpr(16)  # of the coefficients, so that a tight component's do not overflow float16
LOWEST = tl.constexpr(-1e30)


@triton.jit
def halves(a):
    high = a.to(tl.float16)
    return high, (a - high.to(tl.float32)).to(tl.float16)


@triton.jit
def product(a_high, a_low, b_high, b_low):
    """Small terms first. The caller adds the result in float32, because tensor cores truncate long sums."""
    return tl.dot(a_high, b_high, tl.dot(a_high, b_low, tl.dot(a_low, b_high)))


@triton.jit
def standard_rows(VALUES, FRAME, rows, present, d, D: tl.constexpr):
    """u (rows, d) in float32. FRAME has the centre, and then the scale."""
    x = tl.load(VALUES + rows[:, None] * D + d[None, :], present[:, None] & (d < D)[None, :], 0)
    centre = tl.load(FRAME + d, d < D, 0.0)
    scale = tl.load(FRAME + D + d, d < D, 0.0)
    return tl.where(present[:, None], (x - centre[None, :]) * scale[None, :], 0.0).to(tl.float32)


@triton.jit
def terms(u, ROUGH: tl.constexpr):
    """The high and low halves of u and of u^2."""
    high, low = halves(u)
    if ROUGH:
        u = high.to(tl.float32)
    square_high, square_low = halves(u * u)
    return high, low, square_high, square_low


@triton.jit(do_not_specialize=["count"])
def score_kernel(
    VALUES,  # (count, D)
    FRAME,  # (2, D)
    COEFFICIENTS,  # (4, KP, DP) float16: the high and low halves for u, and then for u^2
    CONSTANTS,  # (KP,)
    SHARES,  # out (count, KP): 2^(score - top + LIFT)
    TOPS,  # out (KP / BK, count): the top that each tile of components was measured from
    TOTALS,  # out (count,): the log2 of the sum of 2^score
    count,
    D: tl.constexpr,
    DP: tl.constexpr,  # D and K, padded to whole tiles
    KP: tl.constexpr,
    BN: tl.constexpr,  # a tile's rows, components and columns
    BK: tl.constexpr,
    BD: tl.constexpr,
    ROUGH: tl.constexpr,
):
    """One program for each BN rows. A score is the log2 of a component's weight times its density."""
    rows = tl.program_id(0).to(tl.int64) * BN + tl.arange(0, BN)
    present = rows < count
    top = tl.full((BN,), LOWEST, tl.float32)
    total = tl.zeros((BN,), tl.float32)
    for tile in range(KP // BK):
        k = tile * BK + tl.arange(0, BK)
        scores = tl.zeros((BN, BK), tl.float32)
        for first in range(0, DP, BD):
            d = first + tl.arange(0, BD)
            u = standard_rows(VALUES, FRAME, rows, present, d, D)
            high, low, square_high, square_low = terms(u, ROUGH)
            linear = COEFFICIENTS + k[None, :] * DP + d[:, None]
            square = linear + 2 * KP * DP
            if ROUGH:
                factors = tl.load(square)
                scores += tl.dot(
                    high, tl.load(linear), tl.dot(square_high, factors, tl.dot(square_low, factors))
                )
            else:
                scores += product(high, low, tl.load(linear), tl.load(linear + KP * DP))
                scores += product(square_high, square_low, tl.load(square), tl.load(square + KP * DP))
        scores = scores * UNIT + tl.load(CONSTANTS + k)[None, :]
        new_top = tl.maximum(top, tl.max(scores, 1))
        shares = tl.exp2(scores - new_top[:, None] + LIFT)
        total = total * tl.exp2(top - new_top) + tl.sum(shares, 1)
        top = new_top
        tl.store(
            SHARES + rows[:, None] * KP + k[None, :], shares.to(SHARES.dtype.element_ty), present[:, None]
        )
        tl.store(TOPS + tile * count + rows, top, present)
    tl.store(TOTALS + rows, top + tl.log2(total * UNLIFT), present)


@triton.jit(do_not_specialize=["count"])
def sum_kernel(
    VALUES,
    FRAME,
    SHARES,
    FACTORS,  # (KP / SCORE_BK, count): what turns each tile's shares into weighted posteriors
    SUMS,  # out (segments, KP (2 DP + 1)): the sums of g u and g u^2 as (2, KP, DP), and then of g
    count,
    D: tl.constexpr,
    DP: tl.constexpr,
    KP: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    BD: tl.constexpr,
    ROUGH: tl.constexpr,
    SCORE_BK: tl.constexpr,  # a multiple of BK
    SEGMENT: tl.constexpr,  # the rows that are added in float32
):
    """One program for each segment and (BK, BD) tile. With no atomics, every run gives the same bytes."""
    program = tl.program_id(0)
    d_tile = program % (DP // BD)
    k_tile = program // (DP // BD) % (KP // BK)
    segment = (program // (DP // BD * (KP // BK))).to(tl.int64)
    d = d_tile * BD + tl.arange(0, BD)
    k = k_tile * BK + tl.arange(0, BK)
    factors = FACTORS + k_tile * BK // SCORE_BK * count
    mass = tl.zeros((BK,), tl.float32)
    linear = tl.zeros((BK, BD), tl.float32)
    square = tl.zeros((BK, BD), tl.float32)
    for first in range(0, SEGMENT, BN):
        rows = segment * SEGMENT + first + tl.arange(0, BN)
        present = rows < count
        shares = tl.load(SHARES + rows[None, :] * KP + k[:, None], present[None, :], 0.0)
        g = shares.to(tl.float32) * tl.load(factors + rows, present, 0.0)[None, :]
        g_high, g_low = halves(g)
        high, low, square_high, square_low = terms(standard_rows(VALUES, FRAME, rows, present, d, D), ROUGH)
        if ROUGH:
            g = g_high.to(tl.float32)  # the mass must be that of the posteriors which were used
            linear += tl.dot(g_high, high)
            square += tl.dot(g_high, square_high, tl.dot(g_high, square_low))
        else:
            linear += product(g_high, g_low, high, low)
            square += product(g_high, g_low, square_high, square_low)
        mass += tl.sum(g, 1)
    own = SUMS + segment * (KP * (2 * DP + 1))
    tl.store(own + k[:, None] * DP + d[None, :], linear * UNLIFT)
    tl.store(own + (KP + k[:, None]) * DP + d[None, :], square * UNLIFT)
    tl.store(own + 2 * KP * DP + k, mass * UNLIFT, d_tile == 0)


@triton.jit(do_not_specialize=["count", "far_count"])
def far_kernel(
    VALUES,
    FRAME,
    SHARES,
    FACTORS,
    SUMS,  # as `sum_kernel` left them
    FAR,  # (far_count,): the numbers of some components
    ANCHORS,  # (K, D): in standard units
    count,
    far_count,
    D: tl.constexpr,
    DP: tl.constexpr,
    KP: tl.constexpr,
    BN: tl.constexpr,
    BD: tl.constexpr,
    SCORE_BK: tl.constexpr,
    SEGMENT: tl.constexpr,
):
    """Sum a few components again, each about its own anchor. It reads only the rows that they share in.

    A tight component far from the centre, such as dense SIFT's flat patches make, needs this: about the
    centre, its scatter would cancel.
    """
    program = tl.program_id(0)
    d_tile = program % (DP // BD)
    k = tl.load(FAR + program // (DP // BD) % far_count)
    segment = (program // (DP // BD * far_count)).to(tl.int64)
    d = d_tile * BD + tl.arange(0, BD)
    anchor = tl.load(ANCHORS + k * D + d, d < D, 0.0)
    mass = tl.zeros((BN,), tl.float32)
    linear = tl.zeros((BN, BD), tl.float32)
    square = tl.zeros((BN, BD), tl.float32)
    for first in range(0, SEGMENT, BN):
        rows = segment * SEGMENT + first + tl.arange(0, BN)
        present = rows < count
        g = tl.load(SHARES + rows * KP + k, present, 0.0).to(tl.float32)
        g *= tl.load(FACTORS + k // SCORE_BK * count + rows, present, 0.0)
        if tl.max(g, 0) > 0:
            offsets = standard_rows(VALUES, FRAME, rows, g > 0, d, D) - anchor[None, :]
            mass += g
            linear += g[:, None] * offsets
            square += g[:, None] * offsets * offsets
    own = SUMS + segment * (KP * (2 * DP + 1))
    tl.store(own + k * DP + d, tl.sum(linear, 0) * UNLIFT)
    tl.store(own + (KP + k) * DP + d, tl.sum(square, 0) * UNLIFT)
    tl.store(own + 2 * KP * DP + k, tl.sum(mass, 0) * UNLIFT, d_tile == 0)
