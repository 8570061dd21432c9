"""HDF5, and netCDF-4 which is built on it."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, cached_property, lru_cache

import h5py
import numpy as np
from h5py import h5a, h5d, h5ds, h5g, h5l, h5o, h5p, h5t

from fvcli.errors import FvError
from fvcli.io.arrays import (
    OPAQUE,
    TEXT,
    Attributes,
    Container,
    Index,
    Stored,
    is_numeric,
    natural,
    not_plain,
    require_bytes,
)
from fvcli.io.formats.hdf5_storage import load_filters, open_file, storage_problem
from fvcli.io.source import Source, corrupt

MAGIC = b"\x89HDF\r\n\x1a\n"
CHUNK_CACHE = 8 << 20
METADATA_CACHE = 2 << 20  # bytes on disk; in memory they take many times that
MAX_METADATA_CACHE = 128 << 20  # HDF5's own limit
MISSING = ("_FillValue", "missing_value")  # netCDF's attributes for the value that stands for none
PACKING = ("scale_factor", "add_offset", *MISSING)
SPARSE_PARTS = {b"data", b"indices", b"indptr"}  # as AnnData and SciPy name them
PIPED = ("it refers to other files, which a pipe does not bring", "Give it by its path.")


class Hdf5(Container):
    description = "HDF5"
    suffixes: tuple[str, ...] = (".h5", ".hdf5", ".hdf")

    @staticmethod
    def recognises(head: bytes, source: Source) -> bool:
        # A user block may come first, of 512 bytes or any greater power of two.
        places = [0, *(1 << power for power in range(9, source.size.bit_length()))]
        with source.open() as file:
            return any(os.pread(file.fileno(), len(MAGIC), place) == MAGIC for place in places)

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        # The usual driver refuses the path of an unlinked file.
        self.file = open_file(source.path, driver="stdio" if source.spooled else None)
        if source.spooled and self.file.id.links.visit(_is_external, info=True):
            raise FvError(*PIPED)
        _bound_metadata_cache(self.file)
        self._number = self.file.id.fileno
        self._last_group: tuple[str | None, dict[str, str]] = (None, {})
        # The calling program may have it open for writing. Then only HDF5 knows what is not yet on disk.
        self._settled = self.file.mode == "r"

    def contents(self, inside: str = "") -> list[Stored]:
        if inside and inside not in self.file:
            return []
        return list(self._walk(self.file.id, inside or "/", inside, above=()))

    def entry(self, key: str) -> Stored | None:
        node = self.file.get(key)
        return self.describe(node.id, key) if isinstance(node, h5py.Dataset) else None

    def neighbours(self, key: str) -> dict[str, str]:
        group = key.rpartition("/")[0]
        if self._last_group[0] != group:
            names = self.file[group or "/"]
            self._last_group = (
                group,
                {name: f"{group}/{name}".lstrip("/") for name in names if isinstance(name, str)},
            )
        return self._last_group[1]

    def holds_only(self, key: str) -> bool:
        return len(self.file) == 1 and len(self.file[key.rpartition("/")[0] or "/"]) == 1

    def texts(self, key: str) -> list[str] | None:
        stored = self.entry(key)
        if stored is None or stored.dtype != TEXT:
            return None
        if problem := storage_problem(self.file[key].id, self.linked):
            raise problem
        return np.ravel(self.file[key].asstr("utf-8")[()]).tolist()

    @cached_property
    def attributes(self) -> Attributes:
        attrs = self.file.attrs if "fvcli_kind" in self.file.attrs else {}
        return Attributes({name: np.asarray(value).tolist() for name, value in attrs.items()})

    def read(self, stored: Stored, index: Index) -> np.ndarray:
        dataset = open_dataset(self, stored.key)
        values = np.asarray(dataset[index])
        return _unpacked(values, dataset.attrs) if _is_packed(dataset.id) else values

    def locate(self, key: str) -> h5py.Dataset:
        return self.file[key]

    def _walk(
        self, parent: h5g.GroupID, name: str, key: str, above: tuple[h5g.GroupID, ...]
    ) -> Iterator[Stored]:
        """By hand, because h5py's visit passes over soft and external links. `above` stops circles."""
        try:
            node = h5o.open(parent, name.encode(errors="surrogateescape"))
        except (KeyError, RuntimeError) as error:
            link = h5py.Group(parent).get(name, getlink=True)
            if not isinstance(link, h5py.SoftLink | h5py.ExternalLink):
                raise corrupt(f"{key}: {error}") from error
            target = f"{link.filename}::{link.path}" if isinstance(link, h5py.ExternalLink) else link.path
            problem = FvError(f"it is a dead link to {target}", "Restore its target, or remove the link.")
            yield Stored(self.source, key, (), OPAQUE, problem=problem)
            return
        if isinstance(node, h5d.DatasetID):
            stored = self.describe(node, key)
            yield replace(stored, is_axis=True) if len(stored.shape) == 1 and h5ds.is_scale(node) else stored
        elif isinstance(node, h5g.GroupID) and node not in above:
            names: list[bytes] = []
            node.links.iterate(names.append)
            if SPARSE_PARTS.issubset(names):
                yield Stored(self.source, key, (), OPAQUE, problem=not_plain("a sparse matrix"))
                return
            for child in sorted((raw.decode(errors="surrogateescape") for raw in names), key=natural):
                yield from self._walk(node, child, f"{key}/{child}" if key else child, (*above, node))

    def describe(self, node: h5d.DatasetID, key: str) -> Stored:
        file_type = node.get_type()
        dtype = file_type.dtype
        shape = (0,) if node.shape is None else node.shape  # h5py.Empty has none
        linked = node.fileno != self._number
        if linked:
            self.linked.add(os.fsdecode(h5py.h5f.get_name(node)))
        if not is_numeric(dtype):
            if h5py.check_string_dtype(dtype):
                return Stored(self.source, key, shape, TEXT)
            form = "a table of records" if dtype.names else "an array of arrays or references"
            return Stored(self.source, key, shape, OPAQUE, problem=not_plain(form))
        offset = node.get_offset()
        size = math.prod(shape) * dtype.itemsize
        lies_here = self._settled and offset is not None and not linked and node.get_storage_size() == size
        if lies_here and file_type == _plain_type(dtype) and not _is_packed(node):
            require_bytes(offset + size, self.source.size)
            return Stored(self.source, key, shape, dtype, offset)
        settings = node.get_create_plist()
        chunks = settings.get_chunk() if settings.get_layout() == h5d.CHUNKED else None
        piped = self.source.spooled and settings.get_layout() == h5d.VIRTUAL
        problem = FvError(*PIPED) if piped else storage_problem(node, self.linked)
        dtype = np.dtype("f8") if _is_packed(node) else dtype  # as it is once unpacked
        return Stored(self.source, key, shape, dtype, chunks=chunks, problem=problem)


def _is_external(name: bytes, link: h5l.LinkInfo) -> bool | None:
    return link.type == h5l.TYPE_EXTERNAL or None  # None lets the visit go on


def _bound_metadata_cache(file: h5py.File) -> None:
    """Let the cache grow only for a large entry.

    All of a group's names are one entry, and if that does not fit it is read again for every name.
    """
    config = file.id.get_mdc_config()
    config.set_initial_size = 1
    config.initial_size = METADATA_CACHE
    config.max_size = MAX_METADATA_CACHE
    config.incr_mode = config.decr_mode = 0  # no resizing by the hit rate
    config.flash_threshold = 0.5
    config.flash_multiple = 1.1
    file.id.set_mdc_config(config)


@cache
def _plain_type(dtype: np.dtype) -> h5t.TypeID:
    """The HDF5 type whose bytes are those of `dtype`."""
    return h5t.py_create(dtype, logical=True)


def _is_packed(node: h5d.DatasetID) -> bool:
    return bool(h5a.get_num_attrs(node)) and any(h5a.exists(node, name.encode()) for name in PACKING)


def _unpacked(values: np.ndarray, attrs: h5py.AttributeManager) -> np.ndarray:
    """netCDF's convention: a value is stored x scale_factor + add_offset. A missing one becomes NaN."""
    missing = np.isin(values, [mark for name in MISSING for mark in np.ravel(attrs.get(name, []))])
    if "_Unsigned" in attrs and np.ravel(attrs["_Unsigned"]).astype(str)[0].lower() == "true":
        values = values.view(values.dtype.str.replace("i", "u"))
    scale = np.ravel(attrs.get("scale_factor", 1))[0]
    offset = np.ravel(attrs.get("add_offset", 0))[0]
    return np.where(missing, np.nan, values.astype(np.float64) * scale + offset)


@lru_cache(maxsize=6)
def open_dataset(container: Hdf5, key: str) -> h5py.Dataset:
    """An open dataset, whose cache holds the chunks that neighbouring reads share."""
    dataset = container.locate(key)
    if not dataset.chunks:
        return dataset
    load_filters(dataset.id)  # a worker has not listed the file, so it has not loaded them yet
    chunk_bytes = math.prod(dataset.chunks) * dataset.dtype.itemsize
    access = h5p.create(h5p.DATASET_ACCESS)
    access.set_chunk_cache(10007, max(CHUNK_CACHE, 2 * chunk_bytes), 0.75)  # slots, bytes, eagerness to evict
    if chunk_bytes < CHUNK_CACHE // 16:  # finding a cell's name is slow, and the default cache will do
        return dataset
    file = dataset.file
    name = dataset.name
    del dataset  # the cache is set by whoever opens a dataset first
    return h5py.Dataset(h5d.open(file.id, name.encode(), access), readonly=True)
