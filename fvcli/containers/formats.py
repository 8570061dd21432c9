"""Knowing a file by its content, and reading any stored array."""

from __future__ import annotations

import os
from functools import lru_cache

import numpy as np

from fvcli.containers import hdf5, npy, texmex
from fvcli.containers.arrays import Container, Index, Stored, read_plain, usable
from fvcli.containers.source import DAMAGED, Source, explained
from fvcli.errors import FvError
from fvcli.output.records import FORMAT_VERSION

ARRAY_SUFFIXES = (".npy", ".npz", ".h5", ".hdf5", ".hdf", ".mat", ".d2-net", ".r2d2", *texmex.TYPES)
ZIP_MAGIC = b"PK\x03\x04"
HEAD_BYTES = 4104  # enough to find HDF5 behind a user block


def suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def _is_hdf5(head: bytes) -> bool:
    return any(head.startswith(hdf5.MAGIC, at) for at in (0, 512, 1024, 2048, 4096))


def holds_arrays(path: str) -> bool:
    """Whether a file found in a folder is meant as input."""
    if suffix(path) in ARRAY_SUFFIXES:
        return True
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        head = file.read(HEAD_BYTES)
    return (
        head.startswith(npy.MAGIC) or _is_hdf5(head) or (head.startswith(ZIP_MAGIC) and b".npy" in head[:300])
    )


@lru_cache(maxsize=24)  # a container closes when the last reference to it goes
def open_container(source: Source) -> Container:
    container = _recognise(source)
    version = container.attributes.get("format_version", FORMAT_VERSION)
    if version > FORMAT_VERSION:
        cause = f"it has format version {version}, and this fvcli reads up to {FORMAT_VERSION}"
        raise FvError(cause, "Upgrade fvcli.")
    return container


def _recognise(source: Source) -> Container:
    with source.open() as file:
        head = file.read(HEAD_BYTES)
    if not head:
        raise FvError("it is empty", "Check the step that made it.")
    if head.startswith(b"version https://git-lfs"):
        raise FvError("it is a Git LFS pointer, not the data", "Fetch the data: git lfs pull")
    if suffix(source.name) in texmex.TYPES:
        return texmex.Vecs(source, suffix(source.name))
    if head.startswith(npy.MAGIC):
        return npy.Npy(source)
    if head.startswith(ZIP_MAGIC):
        return npy.Npz(source)
    if head.startswith(b"MATLAB"):
        from fvcli.containers.matlab5 import Matlab5
        from fvcli.containers.matlab73 import Matlab73

        return Matlab73(source) if head.startswith(b"MATLAB 7.3") else Matlab5(source)
    if _is_hdf5(head):
        return hdf5.Hdf5(source)
    if head[0] == 0x80 and head[1:2] in (b"\2", b"\3", b"\4", b"\5"):
        raise FvError(
            "it is a pickle, which could run code if opened", "Save the arrays as .npy, .npz or HDF5."
        )
    if suffix(source.name) in ARRAY_SUFFIXES:
        raise FvError(f"it is corrupt, or not really {suffix(source.name)}", DAMAGED)
    from fvcli.containers import table

    if b"\0" in head and suffix(source.name) not in table.SUFFIXES:
        remedy = "fvcli reads .npy, .npz, HDF5, .mat, .fvecs, .bvecs and UTF-8 text tables."
        raise FvError("it is in no format that fvcli knows", remedy)
    return table.Table(source)


def read(stored: Stored | np.ndarray, index: Index | None = None) -> np.ndarray:
    """Part of an array, or all of it. The array may also be one in memory."""
    if isinstance(stored, np.ndarray):
        return usable(stored[index or ()])
    if stored.problem:
        raise stored.problem
    index = stored.whole if index is None else index
    with explained():
        if stored.offset is None:
            return usable(open_container(stored.source).read(stored, index))
        return usable(read_plain(stored, index))


def read_texts(container: Container, key: str) -> list[str] | None:
    """Names or labels, whether they were stored as strings or as numbers."""
    texts, numbers = container.texts(key), container.array(key)
    if texts is None and numbers is not None:
        return [str(value).removesuffix(".0") for value in read(numbers).ravel().tolist()]
    return texts


def close_all() -> None:
    open_container.cache_clear()
    hdf5.open_dataset.cache_clear()
