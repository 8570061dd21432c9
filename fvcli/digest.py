"""Fingerprints, by which files are known to belong together."""

from __future__ import annotations

import hashlib

import numpy as np


def digest(*parts: object) -> str:
    """A short fingerprint of arrays and plain values, the same on every machine."""
    state = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            state.update(repr(part.shape).encode() + np.ascontiguousarray(part, "<f8").tobytes())
        else:
            state.update(ascii(part).encode())
    return state.hexdigest()[:16]
