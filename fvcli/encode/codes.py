"""Codes: unit vectors in few bytes, and the record of how they were made."""

from __future__ import annotations

import logging
import math
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from fvcli.errors import FvError

log = logging.getLogger("fvcli")
STORED_TYPES: dict[str, np.dtype] = {
    "float32": np.dtype("f4"),
    "float16": np.dtype("f2"),
    "int8": np.dtype("i1"),
    "sign": np.dtype("u1"),
}
MAX_INT8 = 127
ROTATED = ", rotated"  # ends the PCA's fingerprint, so that no release takes these codes for unrotated ones


class Reduction(NamedTuple):
    """What reduce did. It is kept among the vectors' options, and so reaches their classifiers too."""

    pca: str | None  # its fingerprint, empty if there was none, and None where the file cannot tell
    type: str
    length: int  # in values, which for signs are bits
    gain: int = 1  # int8 holds a unit vector times 127 times this: see `gain_for`

    @classmethod
    def of(cls, options: dict[str, Any] | None) -> Reduction | None:
        return cls(**options["reduction"]) if options and "reduction" in options else None

    def added_to(self, options: dict[str, Any] | None) -> dict[str, Any]:
        return recipe_of(options) | {"reduction": self._asdict()}

    @property
    def rotated(self) -> bool:
        """Whether reduce turned the PCA's values by a fixed rotation before it took their signs."""
        return bool(self.pca and self.pca.endswith(ROTATED))

    @property
    def pca_fingerprint(self) -> str | None:
        return self.pca and self.pca.removesuffix(ROTATED)

    @property
    def dtype(self) -> np.dtype:
        return STORED_TYPES[self.type]

    @property
    def width(self) -> int:
        """The columns of the stored matrix."""
        return math.ceil(self.length / 8) if self.type == "sign" else self.length

    def to_codes(self, vectors: np.ndarray) -> np.ndarray:
        """Unit vectors (items, length) as they are stored."""
        if self.type == "sign":
            return np.packbits(vectors > 0, axis=1)
        if self.type == "int8":
            vectors = np.rint(vectors * (MAX_INT8 * self.gain)).clip(-MAX_INT8, MAX_INT8)
        return vectors.astype(self.dtype, copy=False)

    @property
    def scale(self) -> float:
        """What turns a code's own numbers into the unit vector that it stands for."""
        if self.type == "sign":
            return 1 / math.sqrt(self.length)
        return 1 / (MAX_INT8 * self.gain) if self.type == "int8" else 1.0

    def numbers(self, codes: np.ndarray) -> np.ndarray:
        """Some columns of the stored matrix, with each byte of signs as 8 values of +-1, up to `length`.

        Two codes that differ in H signs then have the dot product length - 2 H.
        """
        if self.type != "sign":
            return codes
        return 2 * np.unpackbits(codes, axis=1)[:, : self.length].view(np.int8) - 1

    def from_codes(self, codes: np.ndarray) -> np.ndarray:
        """Some columns of the stored matrix, as float32 at the scale of unit vectors."""
        if self.scale == 1:
            return self.numbers(codes).astype(np.float32, copy=False)
        return np.multiply(self.numbers(codes), self.scale, dtype=np.float32)

    def __str__(self) -> str:
        return f"{self.length} values in {self.type}" + (f" by PCA {self.pca}" if self.pca else "")


def require_same_reduction(first: Reduction | None, second: Reduction | None, both: str) -> None:
    """Refuse to mix codes whose values mean different things. `both` names their files."""
    remedy = "Give both to reduce with the same -m and --type."
    if first and second and first.type == second.type:
        if first.pca == second.pca:
            return
        if None in (first.pca, second.pca):
            if first.rotated or second.rotated:
                log.warning("%s: an .npy cannot tell if its signs were rotated, as the other's were", both)
            return
        if first.pca_fingerprint == second.pca_fingerprint:
            remedy = "Make the unrotated signs again with reduce, or give it --no-rotate for the others."
    if first or second:
        cause = f"{both} come from different reductions: {first or 'none'}, and {second or 'none'}"
        raise FvError(cause, remedy)


def recipe_of(options: dict[str, Any] | None) -> dict[str, Any]:
    """The options of the encode that came before any reduction."""
    return {name: value for name, value in (options or {}).items() if name != "reduction"}


def unit_length(vectors: np.ndarray) -> np.ndarray:
    """(items, F) in float32. A vector of zeros stays as it is."""
    # Dividing by the largest value first keeps the squares within range.
    peaks = np.abs(vectors).max(axis=1, keepdims=True)
    scaled = vectors / np.where(peaks > 0, peaks, 1)
    lengths = np.sqrt(np.einsum("if,if->i", scaled, scaled, dtype=np.float64))[:, None]
    return (scaled / np.maximum(lengths, 1)).astype(np.float32)


def rotation(length: int) -> np.ndarray:
    """(length, length): a random rotation, and the same one wherever it is made. Stored codes rely on that.

    A sign forgets its value's size, so the signs of principal axes count the least as much as the first.
    After a random rotation, the share of signs in which two vectors differ follows their angle.
    """
    # NumPy promises that RandomState's numbers never change, and makes no such promise for default_rng.
    normal = np.random.RandomState(0).standard_normal((length, length))
    with threadpool_limits(1):
        axes, triangle = np.linalg.qr(normal)
    return axes * np.sign(np.diag(triangle))  # those signs are LAPACK's own choice


def gain_for(peak: float) -> int:
    """The largest power of two at which int8 holds unit vectors whose largest value is `peak`.

    A gain of 1 holds any of them. But the values of a long one are near 1 / sqrt(length), and would mostly
    round to zero. All of a file's vectors share one gain, so that the integers' own dot products rank as the
    vectors' do.
    """
    return 2 ** max(math.floor(-math.log2(peak)), 0) if peak else 1


def gain_of(codes: np.ndarray) -> int:
    """The gain of some int8 codes, from their length, which is close to 127 times it."""
    longest = np.linalg.norm(codes.astype(np.float32), axis=1).max()
    return 2 ** round(math.log2(max(longest / MAX_INT8, 1)))
