"""Codes: unit vectors in few bytes, and the record of how they were made."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

STORED_TYPES: dict[str, np.dtype] = {
    "float32": np.dtype("f4"),
    "float16": np.dtype("f2"),
    "int8": np.dtype("i1"),
    "sign": np.dtype("u1"),
}
MOST_INT8 = 127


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
            vectors = np.rint(vectors * (MOST_INT8 * self.gain))
        return vectors.astype(self.dtype, copy=False)

    def from_codes(self, codes: np.ndarray) -> np.ndarray:
        """Some columns of the stored matrix, as float32 at the scale of unit vectors.

        Each byte of signs gives 8 values of +-1 / sqrt(length), up to `length` of them. Two such vectors that
        differ in H places have the dot product 1 - 2 H / length.
        """
        if self.type == "sign":
            bits = np.unpackbits(codes, axis=1)[:, : self.length]
            return np.multiply(2 * bits.view(np.int8) - 1, 1 / math.sqrt(self.length), dtype=np.float32)
        if self.type == "int8":
            return np.multiply(codes, 1 / (MOST_INT8 * self.gain), dtype=np.float32)
        return codes.astype(np.float32, copy=False)

    def __str__(self) -> str:
        return f"{self.length} values in {self.type}" + (f" by PCA {self.pca}" if self.pca else "")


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
    return 2 ** round(math.log2(max(longest / MOST_INT8, 1)))
