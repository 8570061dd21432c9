"""How fvcli signs the formats that have no attributes, so that a later run knows its own files."""

from __future__ import annotations

import numpy as np
from numpy.lib import format as npy_format

MAT_TITLE = b"MATLAB 5.0 MAT-file, written by fvcli"
# An .npy header may be padded to any multiple of 64 bytes, and NumPy's own for a matrix take 128. The
# length is the one mark that every reader must accept.
NPY_HEADER_BYTES = {"vectors": 192, "kernel": 256, "samples": 320}
NPY_PREAMBLE_BYTES = 10  # the magic string, the version, and the length of the rest


def npy_header(kind: str, shape: tuple[int, ...], dtype: np.dtype) -> bytes:
    length = NPY_HEADER_BYTES.get(kind, 128) - NPY_PREAMBLE_BYTES
    text = f"{{'descr': '{dtype.str}', 'fortran_order': False, 'shape': {tuple(map(int, shape))}, }}"
    return npy_format.magic(1, 0) + length.to_bytes(2, "little") + text.encode().ljust(length - 1) + b"\n"


def npy_kind(head: bytes) -> str | None:
    """The kind that `npy_header` marked in the file that starts with `head`."""
    length = NPY_PREAMBLE_BYTES + int.from_bytes(head[8:10], "little")
    # A header can also be long because its text is, as with named fields.
    if head[128 : length - 1].strip():
        return None
    return next((kind for kind, marked in NPY_HEADER_BYTES.items() if marked == length), None)
