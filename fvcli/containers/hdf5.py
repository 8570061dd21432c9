"""HDF5, with its links, filters and virtual datasets."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from functools import cache, cached_property, lru_cache
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5g, h5o, h5p, h5t, h5z

from fvcli.containers.arrays import Container, Index, Stored, is_numeric, natural, require_bytes
from fvcli.containers.source import DAMAGED, Source
from fvcli.errors import FvError

MAGIC = b"\x89HDF\r\n\x1a\n"
CHUNK_CACHE = 8 << 20
METADATA_CACHE = 2 << 20  # bytes on disk; in memory they take many times that
MOST_METADATA_CACHE = 128 << 20  # HDF5's own limit


def open_file(path: str) -> h5py.File:
    # Some cluster file systems refuse locks, and a reader needs none.
    return h5py.File(path, "r", locking=False)


def _bound_metadata_cache(file: h5py.File) -> None:
    """Let the cache grow only for a large entry. All of a group's names are one entry, and if that does
    not fit it is read again for every name."""
    config = file.id.get_mdc_config()
    config.initial_size, config.max_size = METADATA_CACHE, MOST_METADATA_CACHE
    config.set_initial_size = 1
    config.incr_mode = config.decr_mode = 0  # no resizing by the hit rate
    config.flash_threshold, config.flash_multiple = 0.5, 1.1
    file.id.set_mdc_config(config)


class Hdf5(Container):
    description = "HDF5"

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.file = h5py.File(source.open(), "r") if source.spooled else open_file(source.path)
        _bound_metadata_cache(self.file)
        self._number = self.file.id.fileno

    def arrays(self, inside: str = "") -> list[Stored]:
        if inside and inside not in self.file:
            return []
        return list(self._walk(self.file.id, inside or "/", inside, ()))

    def array(self, key: str) -> Stored | None:
        node = self.file.get(key)
        return self.describe(node.id, key) if isinstance(node, h5py.Dataset) else None

    def holds_only(self, key: str) -> bool:
        return len(self.file) == 1 and len(self.file[key.rpartition("/")[0] or "/"]) == 1

    def texts(self, key: str) -> list[str] | None:
        node = self.file.get(key)
        if not isinstance(node, h5py.Dataset) or not h5py.check_string_dtype(node.dtype):
            return None
        if problem := _unreadable(node.id, self.linked):
            raise problem
        return np.ravel(node.asstr("utf-8")[()]).tolist()

    @cached_property
    def attributes(self) -> dict[str, Any]:
        if "fvcli_kind" not in self.file.attrs:
            return {}
        return {name: np.asarray(value).tolist() for name, value in self.file.attrs.items()}

    def read(self, stored: Stored, index: Index) -> np.ndarray:
        return np.asarray(open_dataset(self, stored.key)[index])

    def locate(self, key: str) -> h5py.Dataset:
        return self.file[key]

    def _walk(
        self, parent: h5g.GroupID, name: str, key: str, above: tuple[h5g.GroupID, ...]
    ) -> Iterator[Stored]:
        """By hand, because h5py's visit passes over soft and external links."""
        try:
            node = h5o.open(parent, name.encode(errors="surrogateescape"))
        except (KeyError, RuntimeError) as error:
            link = h5py.Group(parent).get(name, getlink=True)
            if not isinstance(link, h5py.SoftLink | h5py.ExternalLink):
                raise ValueError(f"{key}: {error}") from error
            target = f"{link.filename}::{link.path}" if isinstance(link, h5py.ExternalLink) else link.path
            problem = FvError(f"it is a dead link to {target}", "Restore its target, or remove the link.")
            yield Stored(self.source, key, (1, 1), np.dtype("f4"), problem=problem)
            return
        if isinstance(node, h5d.DatasetID):
            if stored := self.describe(node, key):
                yield stored
        elif isinstance(node, h5g.GroupID) and node not in above:
            names: list[bytes] = []
            node.links.iterate(names.append)
            for child in sorted((raw.decode(errors="surrogateescape") for raw in names), key=natural):
                yield from self._walk(node, child, f"{key}/{child}" if key else child, (*above, node))

    def describe(self, node: h5d.DatasetID, key: str) -> Stored | None:
        file_type, shape = node.get_type(), node.shape
        dtype = file_type.dtype
        if shape is None or not is_numeric(dtype):
            return None
        offset, problem, size = node.get_offset(), None, math.prod(shape) * dtype.itemsize
        linked = node.fileno != self._number
        if linked:
            self.linked.add(os.fsdecode(h5py.h5f.get_name(node)))
        stored_whole = offset is not None and node.get_storage_size() == size
        if stored_whole and not linked and file_type == _plain_type(dtype):
            require_bytes(offset + size, self.source.size)
        else:
            offset, problem = None, _unreadable(node, self.linked)
        return Stored(self.source, key, shape, dtype, offset, problem=problem)


@cache
def _plain_type(dtype: np.dtype) -> h5t.TypeID:
    return h5t.py_create(dtype, logical=True)


@lru_cache(maxsize=6)
def open_dataset(container: Hdf5, key: str) -> h5py.Dataset:
    """An open dataset, whose cache holds the chunks that neighbouring reads share."""
    dataset = container.locate(key)
    if not dataset.chunks:
        return dataset
    _unreadable(dataset.id, container.linked)  # loads the filter plugins, in a worker too
    chunk_bytes = math.prod(dataset.chunks) * dataset.dtype.itemsize
    if chunk_bytes < CHUNK_CACHE // 16:
        return dataset
    access, file, name = h5p.create(h5p.DATASET_ACCESS), dataset.file, dataset.name
    access.set_chunk_cache(10007, max(CHUNK_CACHE, 2 * chunk_bytes), 0.75)
    del dataset  # the cache is set by whoever opens a dataset first
    return h5py.Dataset(h5d.open(file.id, name.encode(), access), readonly=True)


def _unreadable(node: h5d.DatasetID, linked: set[str]) -> FvError | None:
    """Why reading would fail or, worse, give zeros in silence."""
    if not math.prod(node.shape):
        return None
    settings = node.get_create_plist()
    layout, never_written = settings.get_layout(), FvError("part of it was never written", DAMAGED)
    if layout == h5d.VIRTUAL:
        return _missing_source(h5py.Dataset(node), linked)
    if layout != h5d.CHUNKED:
        claimed = math.prod(node.shape) * node.get_type().get_size()
        return never_written if node.get_storage_size() < claimed else None
    for code, _, _, name in map(settings.get_filter, range(settings.get_nfilters())):
        if not h5z.filter_avail(code):
            with contextlib.suppress(ImportError):
                import hdf5plugin  # noqa: F401 (importing it registers its filters)
        if not h5z.filter_avail(code):
            cause = f"it is compressed with the filter {name.decode(errors='replace').split(';')[0] or code}"
            return FvError(cause, "Install its reader: pip install hdf5plugin")
    chunks = math.prod(
        -(-length // step) for length, step in zip(node.shape, settings.get_chunk(), strict=True)
    )
    return never_written if node.get_num_chunks() < chunks else None


def _missing_source(dataset: h5py.Dataset, linked: set[str]) -> FvError | None:
    mapped, folder = 0, os.path.dirname(dataset.file.filename)
    for part in dataset.virtual_sources():
        remedy = "Restore it, and keep it beside this file."
        missing = FvError(f"its virtual source {part.file_name}::{part.dset_name} is missing", remedy)
        places = [os.path.join(folder, part.file_name), part.file_name]
        path = next(
            filter(os.path.exists, [*places, os.path.join(folder, os.path.basename(part.file_name))]), None
        )
        if path is None and part.file_name != ".":
            return missing
        with contextlib.nullcontext(dataset.file) if part.file_name == "." else open_file(str(path)) as file:
            if path:
                linked.add(path)
            inner = file.get(part.dset_name)
            if not isinstance(inner, h5py.Dataset) or inner.size < part.vspace.get_select_npoints():
                return missing
            if problem := _unreadable(inner.id, linked):
                return problem
        mapped += part.vspace.get_select_npoints()
    return FvError("part of this virtual dataset has no source", DAMAGED) if mapped < dataset.size else None
