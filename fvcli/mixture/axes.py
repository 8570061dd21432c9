"""The step that every PCA here shares: the leading eigenvectors of a scatter matrix."""

from __future__ import annotations

import numpy as np

MAX_WHOLE = 1024  # columns. Up to this, finding all the axes takes less time than importing SciPy


def leading_axes(square: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The `count` largest eigenvalues, falling, and their eigenvectors (width, count).

    Only the upper half of the symmetric `square` is read, and it may be overwritten.
    """
    width = len(square)
    if width <= MAX_WHOLE:
        values, vectors = np.linalg.eigh(square, UPLO="U")
    else:
        import scipy.linalg

        # LAPACK works in place on the transpose, whose lower half is filled.
        largest = (max(width - count, 0), width - 1)
        values, vectors = scipy.linalg.eigh(
            square.T, lower=True, overwrite_a=True, check_finite=False, subset_by_index=largest
        )
    return values[::-1][:count], with_fixed_signs(np.ascontiguousarray(vectors[:, ::-1][:, :count]))


def with_fixed_signs(vectors: np.ndarray) -> np.ndarray:
    """An axis has no sign of its own. This makes each column's largest entry positive, in place."""
    for vector in vectors.T:
        vector *= np.sign(vector[np.abs(vector).argmax()])
    return vectors
