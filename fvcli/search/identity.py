"""Which items of a search are empty, and which column is a row's own item."""

from __future__ import annotations

import numpy as np

from fvcli.encode.vectors import Vectors


def without_rows(vectors: Vectors) -> np.ndarray:
    """A mask of the items that are known to have had no descriptors."""
    return np.zeros(len(vectors.rows), bool) if vectors.counts is None else vectors.counts == 0
