"""Whether all of an HDF5 dataset is really there. Where it is not, HDF5 gives zeros and no error."""

from __future__ import annotations

import contextlib
import math
import os

import h5py
from h5py import h5d, h5s, h5z

from fvcli.errors import FvError
from fvcli.io.source import DAMAGED, MachineError

MAX_NESTING = 16  # of virtual datasets, which may otherwise refer to each other for ever


def open_file(path: str, driver: str | None = None) -> h5py.File:
    try:
        return h5py.File(path, "r", driver=driver, locking=False)  # some cluster file systems refuse locks
    except OSError as error:
        if "locking flag" not in str(error):
            raise
        return h5py.File(path, "r", driver=driver)  # this process has it open, and HDF5 wants it opened alike


def storage_problem(node: h5d.DatasetID, linked: set[str], depth: int = 0) -> FvError | None:
    """Why the dataset cannot be read whole. The other files that it needs are added to `linked`."""
    if node.shape is None or 0 in node.shape:
        return None
    settings = node.get_create_plist()
    size = math.prod(node.shape) * node.get_type().get_size()
    if settings.get_layout() == h5d.VIRTUAL:
        return _virtual_problem(h5py.Dataset(node), linked, depth)
    if settings.get_external_count():
        return _raw_problem(h5py.Dataset(node), size, linked)
    if settings.get_layout() == h5d.CHUNKED:
        if problem := load_filters(node):
            return problem
        counts = (
            math.ceil(length / step) for length, step in zip(node.shape, settings.get_chunk(), strict=True)
        )
        written = node.get_num_chunks() >= math.prod(counts)
    else:
        written = node.get_storage_size() >= size
    return None if written else FvError("part of it was never written", DAMAGED)


def load_filters(node: h5d.DatasetID) -> FvError | None:
    settings = node.get_create_plist()
    for code, _, _, name in map(settings.get_filter, range(settings.get_nfilters())):
        if not h5z.filter_avail(code):
            with contextlib.suppress(ImportError):
                import hdf5plugin  # noqa: F401 (importing it registers its filters)
        if not h5z.filter_avail(code):
            cause = f"it is compressed with the filter {name.decode(errors='replace').split(';')[0] or code}"
            return MachineError(cause, "Install its reader: pip install hdf5plugin")
    return None


def _raw_problem(dataset: h5py.Dataset, needed: int, linked: set[str]) -> FvError | None:
    """The bytes lie in raw files, each of which gives up to `length` of them from `offset`."""
    prefix = os.fsdecode(dataset.id.get_access_plist().get_efile_prefix() or b"")
    for name, offset, length in dataset.external:
        path = os.path.join(prefix, name)
        taken = min(length, needed)
        if not os.path.isfile(path) or os.path.getsize(path) < offset + taken:
            return FvError(
                f"its raw file {name} is missing or too short", "Restore it, or run from its folder."
            )
        linked.add(path)
        needed -= taken
    return None


def _virtual_problem(dataset: h5py.Dataset, linked: set[str], depth: int) -> FvError | None:
    """Every mapping must lie within its source, and together they must cover the dataset."""
    folder = os.path.dirname(dataset.file.filename)
    covered = None
    for target, name, key, wanted in dataset.virtual_sources():
        source = f"its virtual source {name}::{key}"
        places = [os.path.join(folder, name), name, os.path.join(folder, os.path.basename(name))]
        path = dataset.file.filename if name == "." else next(filter(os.path.isfile, places), None)
        with open_file(path) if path else contextlib.nullcontext({}) as file:
            inner = file.get(key)
            if not path or not isinstance(inner, h5py.Dataset) or depth > MAX_NESTING:
                return FvError(f"{source} is missing", "Restore it, and keep it beside this file.")
            linked.add(path)
            if not _lies_within(wanted, target.get_select_npoints(), inner):
                return FvError(f"{source} is {inner.shape}, which is not what is mapped from it", DAMAGED)
            if problem := storage_problem(inner.id, linked, depth + 1):
                return problem
        if target.get_select_type() == h5s.SEL_ALL:  # only hyperslabs can be combined
            target.select_hyperslab((0,) * dataset.ndim, dataset.shape)
        if target.get_select_npoints():
            covered = target if covered is None else covered.combine_select(target, h5s.SELECT_OR)
    if covered is None or covered.get_select_npoints() < dataset.size:
        return FvError("part of this virtual dataset has no source", DAMAGED)
    return None


def _lies_within(wanted: h5s.SpaceID, count: int, source: h5py.Dataset) -> bool:
    if wanted.get_select_type() == h5s.SEL_ALL or not count:
        return count in (0, source.size)
    last = wanted.get_select_bounds()[1]
    return len(last) == source.ndim and all(i < length for i, length in zip(last, source.shape, strict=True))
