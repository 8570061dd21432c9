"""The list of containers, knowing a file by its content, and reading any stored array."""

from __future__ import annotations

import threading
from functools import lru_cache
from typing import Any

import numpy as np

from fvcli.errors import FvError
from fvcli.io import foreign, text
from fvcli.io.arrays import Coded, Container, Index, Stored, json_object, read_plain, suffix, usable
from fvcli.io.formats import (
    colmap,
    fcs,
    h5ad,
    hdf5,
    kaldi,
    matlab,
    npy,
    parquet,
    pytorch,
    safetensors,
    table,
    texmex,
    text_table,
)
from fvcli.io.kinds import FORMAT_VERSION
from fvcli.io.source import DAMAGED, Source, explained

# The first that recognises a file reads it, so a format comes before any that it is built on.
CONTAINERS: tuple[type[Container], ...] = (
    texmex.Vecs,
    npy.Npy,
    pytorch.PyTorch,
    npy.Npz,
    matlab.Matlab73,
    h5ad.AnnData,
    hdf5.Hdf5,
    matlab.Matlab5,
    safetensors.Safetensors,
    colmap.Colmap,
    parquet.Parquet,
    fcs.Fcs,
    kaldi.Ark,
    kaldi.Scp,
)
ARRAY_SUFFIXES = {ending for container in CONTAINERS for ending in container.suffixes}
_opening = threading.Lock()  # so that two threads do not convert one file twice
_tables: dict[Source, Container] = {}  # a table holds nothing open, and is too slow to parse twice


def recognise(source: Source) -> type[Container] | None:
    """The container of a file of arrays. Text tables have no mark to know them by."""
    head = head_of(source)
    if source.name.endswith((".csv", ".tsv")) and b"\0" not in head:  # as it says, and one of thousands
        return None
    return next((container for container in CONTAINERS if container.recognises(head, source)), None)


def open_container(source: Source) -> Container:
    with _opening:
        return _tables.get(source) or _open(source)


@lru_cache(maxsize=24)  # a container closes when the last reference to it goes
def _open(source: Source) -> Container:
    if not source.size and (source.spooled or not text_table.has_suffix(source.name)):
        raise FvError("it is empty", "Check the step that made it.")
    reader = recognise(source)
    if reader is None:
        _require_text(source)
        reader = text_table.TextTable
    if issubclass(reader, table.Table):
        return _tables.setdefault(source, reader(source))
    container = reader(source)
    version = container.attributes.get("format_version", FORMAT_VERSION)
    if version not in range(FORMAT_VERSION + 1):
        cause = f"it has format version {version}, and this fvcli reads up to {FORMAT_VERSION}"
        raise FvError(cause, "Upgrade fvcli.")
    return container


def head_of(source: Source) -> bytes:
    with source.open() as file:
        return file.read(foreign.HEAD_BYTES)


def _require_text(source: Source) -> None:
    if text_table.has_suffix(source.name):  # reading it names any other format
        return
    head = head_of(source)
    foreign.refuse(head, source.name)
    if suffix(source.name) in ARRAY_SUFFIXES:
        raise FvError(f"it is corrupt, or not really {suffix(source.name)}", DAMAGED)
    if b"\0" in head:
        raise FvError("it is not a format that fvcli reads", foreign.READABLE)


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
    numbers = container.array(key)
    if numbers is None:
        return container.texts(key)
    return list(map(text.of_value, read(numbers).ravel().tolist()))


def read_coded(stored: Stored) -> Coded:
    """As `read_texts`, for a column that may have a cell for each of millions of rows."""
    container = open_container(stored.source)
    with explained():
        if coded := container.coded(stored.key):
            return coded
        if not stored.may_be_numbers:
            return Coded.of(container.texts(stored.key) or [""] * stored.size)
    values, first_rows, codes = np.unique(read(stored).ravel(), return_index=True, return_inverse=True)
    in_order = np.argsort(first_rows)
    return Coded(np.argsort(in_order)[codes], list(map(text.of_value, values[in_order].tolist())))


# The caches that hold files open, or copies of them.
HELD: list[Any] = [_open, table.shared_spool, hdf5.open_dataset]


def close_all() -> None:
    _tables.clear()
    for held in HELD:
        held.cache_clear()


def require_whole(container: Container) -> None:
    """Only merge and info may take a shard."""
    attrs = container.attributes
    if "shard_index" in attrs:
        cause = f"it is only shard {attrs['shard_index']}/{attrs['shard_count']} of a result"
        raise FvError(cause, "Join all the shards with `fvcli merge`.")


def kind_of(container: Container) -> str | None:
    return container.attributes.get("fvcli_kind")


def is_result(container: Container) -> bool:
    """Whether fvcli wrote it, and it holds no rows to read as descriptors."""
    return kind_of(container) not in (None, "descriptors", "samples")


def recorded(container: Container, name: str) -> dict[str, Any]:
    """An attribute that holds JSON."""
    return json_object(container.attributes.get(name, "{}"))


def numbers(container: Container, key: str) -> np.ndarray:
    """A dataset that must be there, and finite, in float64."""
    stored = container.array(key)
    if stored is None:
        raise FvError(f"it has no `{key}`", DAMAGED)
    values = read(stored)
    if not np.isfinite(values).all():
        raise FvError(f"its `{key}` holds NaN or infinity", "Make it again from finite data.")
    return np.array(values, np.float64, order="C")
