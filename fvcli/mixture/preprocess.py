"""What a model does to descriptors before its mixture sees them: arcsinh, root, PCA, positions."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from fvcli.batch import Rows
from fvcli.errors import FvError
from fvcli.mixture.axes import leading_axes
from fvcli.mixture.moments import Moments

# Data further than this from zero, in its smallest kept deviation, is centred before it is projected.
FAR_FROM_ZERO = 100


@dataclass(frozen=True)
class Preprocess:
    root: bool = False
    projection: np.ndarray | None = None  # (D, input dimensions)
    origin: np.ndarray | None = None  # (input dimensions,), subtracted before the projection
    positions: bool = False
    arcsinh: float | None = None  # the cofactor c of asinh(x / c), which comes before the other steps

    @property
    def changes_rows(self) -> bool:
        return bool(self.arcsinh) or self.root or self.positions or self.projection is not None

    def apply(self, rows: Rows, double: bool = False) -> Rows:
        """In float32 when that holds the input exactly, unless `double`."""
        if not self.changes_rows:
            return rows
        values = rows.values
        least_type = np.dtype("f8" if double else "f4")
        if self.arcsinh or self.root or self.projection is not None:
            with np.errstate(all="ignore"):
                values = self._transform(values, np.promote_types(values.dtype, least_type))
                if not np.isfinite(values).all():  # float32 overflowed
                    values = self._transform(rows.values, np.dtype("f8"))
        if self.positions:
            assert rows.positions is not None
            values = np.hstack([values, (rows.positions - 0.5).astype(least_type)])
        return rows._replace(values=values)

    @np.errstate(all="ignore")  # an overflow shows in the result
    def after_arcsinh(self, values: np.ndarray, dtype: np.dtype) -> np.ndarray:
        return np.arcsinh(np.divide(values, self.arcsinh, dtype=dtype)) if self.arcsinh else values

    def _transform(self, values: np.ndarray, dtype: np.dtype) -> np.ndarray:
        values = self.after_arcsinh(values, dtype)
        result = signed_root(values, dtype) if self.root else values.astype(dtype)
        if self.projection is not None and self.origin is not None:
            if self.origin.any():
                result -= self.origin
            result = result @ self.projection.T.astype(dtype)
        return result


def signed_root(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """RootSIFT: each row of `values` (N, D) as sign(x) sqrt(|x| / sum |x|). A row of zeros stays."""
    signed = values.dtype.kind != "u" and values.min(initial=0) < 0  # if not, two passes are saved
    result = values.astype(dtype)
    if signed:
        np.abs(result, out=result)
    lengths = np.einsum("nd->n", result)
    lengths[np.isinf(lengths)] = np.nan  # dividing by infinity would hide the overflow
    result *= (1 / np.where(lengths == 0, 1, lengths))[:, None]
    np.sqrt(result, out=result)
    if signed:
        np.copysign(result, values, out=result)
    return result


def principal_axes(moments: Moments, dims: int, whiten: bool) -> tuple[np.ndarray, np.ndarray]:
    """The projection (dims, input dimensions) and the origin of PCA, from the full moments of all rows."""
    variances, axes = leading_axes(moments.per_mass(moments.scatter)[0], dims)
    rank = int((variances > 1e-13 * variances[0]).sum())  # the rest is rounding
    if dims > rank:
        cause = f"--pca {dims} asks for more than the {rank} dimensions that the data spans"
        raise FvError(cause, "Lower --pca.")
    deviations = np.sqrt(variances)
    projection = np.ascontiguousarray((axes / deviations if whiten else axes).T)
    # Vectors do not depend on the origin. Zero saves a pass, and keeps flat patches exactly zero.
    mean = moments.mean[0]
    far = np.linalg.norm(mean) > FAR_FROM_ZERO * deviations[-1]
    return projection, mean * far
