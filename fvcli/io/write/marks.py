"""How a file says which kind of result it is, in the formats that have room for that."""

from __future__ import annotations

import json
import re
import zipfile

import h5py
import numpy as np
from numpy.lib import format as npy_format

MARKED_FORMATS = ("h5", "hloc", "npy", "npz", "mat", "safetensors")
# What the libraries raise on a file that is not what its first bytes say.
NOT_THAT_FORMAT = (OSError, ValueError, LookupError, TypeError, EOFError, RuntimeError, zipfile.BadZipFile)
HEAD_BYTES = 1024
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


def recorded_kind(path: str) -> str | None:
    """The kind that fvcli recorded in a file, which may be anyone's. Little of it is read."""
    with open(path, "rb") as file:
        head = file.read(HEAD_BYTES)
    try:
        kind = _recorded_kind(path, head)
    except NOT_THAT_FORMAT:
        return None
    return kind if isinstance(kind, str) else None


def _recorded_kind(path: str, head: bytes) -> object:
    if head.startswith(npy_format.MAGIC_PREFIX):
        return npy_kind(head)
    if head.startswith(MAT_TITLE):
        from scipy.io import whosmat

        return whosmat(path, appendmat=False)[0][0]  # the matrix is first, and named by its kind
    if head.startswith(b"PK"):
        with zipfile.ZipFile(path) as archive, archive.open("fvcli.npy") as member:
            return json.loads(npy_format.read_array(member, allow_pickle=False)[0])["fvcli_kind"]
    if marked := re.match(rb'.{8}\{"__metadata__": \{"fvcli_kind": "(\w+)"', head, re.DOTALL):
        return marked[1].decode()  # safetensors
    # Through a file object, since HDF5 refuses a path that this program has open in another way.
    with open(path, "rb") as stream, h5py.File(stream, "r") as file:
        return file.attrs.get("fvcli_kind")
