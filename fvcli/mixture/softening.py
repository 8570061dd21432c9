"""How much a model's vectors need softening, measured without labels, and what softening does.

Deep features carry their item's identity in every row. A component then comes to own one class or a few
items, its mean moves to theirs, and their residuals sum to zero: the vector loses what a plain average keeps.
Softening spreads each row over many components, and gives the item's overall mean a share of its vector.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from fvcli.digest import digest
from fvcli.mixture.base import Mixture
from fvcli.mixture.gaussian import Diagonal, Full
from fvcli.mixture.moments import Moments

# Softening comes in two steps, each over a range of the separation (see `_separation`) times the columns.
# The first widens the variances and warms a little, which costs a search nothing. SIFT, MFCCs and views of
# one corridor lie under 30 and need none. Views of one walk, and textures in middle layers, lie at 80 to 100.
WARMING = 40, 80
WARM, WARM_SHARE = 14, 0.1  # the temperature that it reaches, and the share of the item's mean
# The second raises the temperature and the mean's share in full. Last layers of unlike images, at 160
# and over, need it to classify. It would cost the walk 5 points of recall.
HEATING = 105, 160
# A component can own all of a short item, or of one among few. So those take both steps at once.
FEW_ROWS, FEW_ITEMS = 32, 64
# Fitted to a handful of images' tokens, components follow the images at a far lower separation. Every
# training vector is then nearly noise. SIFT and rectified maps keep sharing theirs.
HANDFUL, HANDFUL_FACTOR = 32, 8
MIN_COLUMNS = 128  # in fewer columns, items that lie as far apart in each count as much as in these
MEAN_SHARE = 0.5  # of a wholly softened vector's squared length

SPARSE = 0.25  # a column is sparse if a smaller share of its values than this is not zero
SPARSE_SHARE = 0.1  # of its scale, under which no variance of a sparse column falls
# Rectified maps have many columns, some of them sparse, and all in one unit: their sizes are comparable.
MIN_MAP_COLUMNS, MIN_MAP_SPARSITY, COMPARABLE = 32, 0.1, 50


@dataclass(frozen=True)
class Softening:
    strength: float  # of the first step, from 0 to 1
    temperature: float
    activity: np.ndarray  # (D,) the share of each column's values that are not zero
    one_unit: bool  # whether the columns are the channels of a rectified map
    share: float | None = None  # of the item's mean. A model that records none has it follow the strength

    @classmethod
    def measure(cls, items: list[np.ndarray], constant: tuple[int, ...]) -> Softening | None:
        """From a sample (rows, D) of each of some items. None if their vectors need no softening."""
        rows = np.concatenate(items)
        varying = ~np.isin(np.arange(rows.shape[1]), constant)
        if not varying.any():
            return None
        # A column that varies is active somewhere, even if the sample missed it.
        active = np.maximum(np.count_nonzero(rows, axis=0), 1)
        activity = np.where(varying, active / len(rows), 1.0)
        sparsity = np.mean(activity[varying] < SPARSE)
        separation = _separation(items)
        need = separation * max(varying.sum(), MIN_COLUMNS)
        if len(items) < HANDFUL and varying.sum() > MIN_COLUMNS and sparsity < MIN_MAP_SPARSITY:
            need *= HANDFUL_FACTOR
        strength = _progress(need, *WARMING)
        easily_owned = len(items) < FEW_ITEMS or np.median([len(item) for item in items]) < FEW_ROWS
        heat = strength if easily_owned else _progress(need, *HEATING)
        if not (strength or sparsity):
            return None
        # A row's log-density favours its own item's components by about this much. Dividing by it evens that.
        hot = max(separation * varying.sum(), 1)
        warm = min(hot, WARM)
        temperature = warm**strength * (hot / warm) ** heat
        many = varying.sum() >= MIN_MAP_COLUMNS and sparsity >= MIN_MAP_SPARSITY
        sizes = np.sqrt(np.square(rows).sum(axis=0) / active)
        return cls(
            # Rounded, so that the last digits of a sum decide nothing.
            strength=round(strength, 2),
            temperature=float(f"{temperature:.3g}"),
            activity=activity,
            one_unit=bool(many and _comparable(sizes[varying & (sizes > 0)])),
            share=round(WARM_SHARE * strength + (MEAN_SHARE - WARM_SHARE) * heat, 2),
        )

    @property
    def fingerprint(self) -> str:
        own_share = [self.mean_share] if self.mean_share != MEAN_SHARE * self.strength else []
        return digest(self.strength, self.temperature, self.activity, self.one_unit, *own_share)

    @property
    def mean_share(self) -> float:
        return MEAN_SHARE * self.strength if self.share is None else self.share

    def summary(self) -> str:
        effects = []
        if self.strength:
            effects.append(f"temperature {self.temperature:g}")
        if self.mean_share:
            effects.append(f"a share of {self.mean_share:.2g} for the item's mean")
        if sparse := np.count_nonzero(self.activity < SPARSE):
            effects.append(f"wider variances in {sparse} sparse columns")
        return ", ".join(effects)

    def scales(self, mixture: Mixture) -> np.ndarray:
        """(D,): the variance by which each column is judged.

        A column's own variance frees it from its units. But that of a sparse column is tiny beside the
        values that it does take, so it is divided by the column's activity. The channels of a map share
        one scale, since there a weak channel is truly less important.
        """
        moments = _moments(mixture)
        centre = mixture.weights @ mixture.means
        whole = moments.diagonal.sum(axis=0) + mixture.weights @ (mixture.means - centre) ** 2
        if self.one_unit:
            return np.full(mixture.dims, whole.mean())
        return np.where(self.activity < SPARSE, whole / self.activity, whole)

    def widened(self, mixture: Mixture) -> Mixture:
        """`mixture` with no tiny variances, each of which would swamp the rest of a vector."""
        moments = _moments(mixture)
        pooled = moments.diagonal.sum(axis=0)
        # Wide variances spread a row over the components, as heat does. So they give way as that comes in.
        floor = (self.strength - self.mean_share) * pooled
        sparse = (self.activity < SPARSE) | self.one_unit
        floor = np.maximum(floor, np.where(sparse, SPARSE_SHARE * self.scales(mixture), 0))
        least = moments.per_mass(moments.diagonal).min(axis=0)
        return mixture.estimate(moments, np.where(floor > 0, floor, 1e-9 * least))[0]  # it must be above 0


def _progress(need: float, begins: float, whole: float) -> float:
    """From 0 to 1, with the logarithm, as `need` crosses a range."""
    return float(np.log(np.clip(need, begins, whole) / begins) / np.log(whole / begins))


def _moments(mixture: Mixture) -> Moments:
    """Moments of total mass 1, whose most likely model is `mixture`."""
    assert isinstance(mixture, Diagonal | Full)  # only fit-gmm measures softening
    return Moments(mixture.weights, mixture.means, (mixture.spreads.T * mixture.weights).T)


def _separation(items: list[np.ndarray]) -> float:
    """The variance between items over that within them, in a typical column: an analysis of variance."""
    items = [rows for rows in items if len(rows) > 1]
    if len(items) < 2:
        return 0.0
    variances = np.array([rows.var(axis=0, ddof=1) for rows in items])
    within = variances.mean(axis=0)
    # The mean of n rows varies by variance / n even where all items are alike. Short items need that removed.
    by_chance = (variances / np.array([[len(rows)] for rows in items])).mean(axis=0)
    between = np.var([rows.mean(axis=0) for rows in items], axis=0, ddof=1) - by_chance
    varying = np.ptp(np.concatenate(items), axis=0) > 0
    if not varying.any():
        return 0.0
    # Averaging shares of the whole, and not the ratios themselves, keeps one column from deciding alone.
    share = np.clip(np.mean(between[varying] / (between + within)[varying]), 0, 0.99)
    return float(share / (1 - share))


def _comparable(sizes: np.ndarray) -> bool:
    """Whether these could be in one unit. A few channels of any map are nearly dead."""
    if not len(sizes):
        return False
    typical = np.median(sizes)
    return bool(typical / COMPARABLE < np.quantile(sizes, 0.1) and sizes.max() < typical * COMPARABLE)
