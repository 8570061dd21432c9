"""Items that lie far outside all that a model saw, as raw counts do under a model of their logarithms.

Their vectors are all much alike, so whatever follows gives them one answer. The range comes from the mixture
itself, so that models from any version or tool are judged, and an item is judged by a few of its rows.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from fvcli.batch import Batch, Rows
from fvcli.errors import FvError, listing
from fvcli.io.arrays import Stored
from fvcli.io.read.items import Item
from fvcli.mixture.gaussian import Diagonal, Full
from fvcli.mixture.model import Model

log = logging.getLogger("fvcli")

DEVIATIONS = 4  # a column's range reaches this far beyond the outermost components' means
# Distances are from the middle of that range, in units of half its width, so training rows lie within 1.
FAR = 3  # the root mean square, over the columns, of a far row's distances
MAX_DISTANCE = 15  # of one column: a channel that was nearly dead in training must not decide alone
PROBED_ROWS = 5  # of an item, which is far if most of them are
ITEMS_AT_ONCE = 128
# Of more items than this, only an even sample is read unless it shows a far one. A chunk is read whole.
SAMPLED_ITEMS = 1024
SAMPLED_CHUNKED_ITEMS = 32


def far_items(model: Model, batch: Batch) -> np.ndarray:
    """(items,): whether each item of a batch of raw rows is far. An empty one is not."""
    far = np.zeros(batch.size, bool)
    counts = np.diff(batch.offsets)
    filled = np.flatnonzero(counts)
    if not (len(filled) and _has_range(model)):
        return far
    shares = (np.arange(PROBED_ROWS) + 0.5) / PROBED_ROWS
    places = batch.offsets[filled, None] + (counts[filled, None] * shares).astype(np.int64)
    probes = batch.rows.take(places.ravel())
    if not isinstance(probes.values, np.ndarray):
        probes = probes._replace(values=probes.values.cpu().numpy())
    votes = _far_rows(model, probes).reshape(-1, PROBED_ROWS)
    far[filled] = 2 * votes.sum(axis=1) > PROBED_ROWS
    return far


def far_names(model: Model, items: Sequence[Item]) -> list[str]:
    """The names of the far ones among `items`, which the model has checked."""
    items = [item for item in items if item.rows]
    if not (items and _has_range(model)):
        return []
    array = items[0].fields.descriptors.array
    is_chunked = isinstance(array, Stored) and array.offset is None
    stride = -(-len(items) // (SAMPLED_CHUNKED_ITEMS if is_chunked else SAMPLED_ITEMS))
    names = _probe(model, items[::stride])
    return _probe(model, items) if names and stride > 1 else names


def warn_of_far_items(names: Sequence[str]) -> None:
    if names:
        which = "1 item lies" if len(names) == 1 else f"{len(names)} items lie"
        advice = "Check that they have the units and the transform of its training rows"
        log.warning("%s far outside all that the model saw: %s. %s", which, listing(names), advice)


def _probe(model: Model, items: Sequence[Item]) -> list[str]:
    names = []
    for first in range(0, len(items), ITEMS_AT_ONCE):
        read = [(item.name, _middle_rows(item)) for item in items[first : first + ITEMS_AT_ONCE]]
        if found := [(name, rows) for name, rows in read if rows]:
            far = far_items(model, Batch.of([rows for _, rows in found]))
            names += [found[place][0] for place in np.flatnonzero(far)]
    return names


def _middle_rows(item: Item) -> Rows | None:
    """Neighbouring rows, since they take one read."""
    start = max((item.rows - PROBED_ROWS) // 2, 0)
    with suppress(FvError):  # whoever reads the whole item reports it
        rows = item.read(start, min(start + PROBED_ROWS, item.rows))
        weights = np.ones(len(rows.values)) if rows.weights is None else rows.weights
        return rows._replace(weights=weights)
    return None


def _has_range(model: Model) -> bool:
    """A rare count says nothing of the units, and VLAD's bare centres are given variances of 1."""
    mixture = model.mixture
    return isinstance(mixture, Full) or (isinstance(mixture, Diagonal) and (mixture.variances != 1).any())


@np.errstate(all="ignore")  # rows beyond float64's range are far too
def _far_rows(model: Model, rows: Rows) -> np.ndarray:
    mixture = model.mixture
    assert isinstance(mixture, Diagonal | Full)
    variances = mixture.spreads.diagonal(axis1=1, axis2=2) if mixture.full else mixture.spreads
    margins = DEVIATIONS * np.sqrt(variances)
    low = (mixture.means - margins).min(axis=0)
    high = (mixture.means + margins).max(axis=0)
    distances = np.abs(model.prepare(rows).values - (low + high) / 2) / ((high - low) / 2)
    far = np.square(np.minimum(distances, MAX_DISTANCE)).mean(axis=1) > FAR**2
    return far if rows.weights is None else far & (rows.weights > 0)
