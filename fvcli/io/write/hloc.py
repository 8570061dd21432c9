"""Writing vectors in hloc's layout: an HDF5 group for each item.

This uses h5py's low-level calls. Its usual ones work out the same types and shapes again for every item,
which takes several times as long as writing it.
"""

from __future__ import annotations

from itertools import chain

import h5py
import numpy as np
from h5py import h5a, h5d, h5g, h5p, h5s, h5t

from fvcli.errors import FvError
from fvcli.io.item_table import COLUMNS
from fvcli.io.write.draft import Draft
from fvcli.io.write.records import hdf5_writer, to_json
from fvcli.io.write.sheet import Pieces, Sheet

HLOC_DATASET = "global_descriptor"


def require_distinct_paths(names: list[str], target: str) -> None:
    if len(set(map(_path, names)) - {""}) < len(names):
        raise FvError(f"{target}: some names are the same as HDF5 paths", "Rename those items.")


def write_hloc(draft: Draft, sheet: Sheet, pieces: Pieces) -> None:
    # hloc takes the parent of every dataset for an image, so everything else is an attribute.
    skipped = {name: to_json(values) for name, values in sheet.datasets.items() if name.startswith("skipped")}
    paths = list(map(_path, sheet.names))
    notes = [_Note("index", np.arange(len(paths)))]  # HDF5 keeps its groups in the order of their names
    for key, values in sheet.table.without("names").columns.items():
        notes.append(
            _Note(COLUMNS[key].singular, np.array(values, COLUMNS[key].dtype or h5py.string_dtype()))
        )

    linking = h5p.create(h5p.LINK_CREATE)
    linking.set_char_encoding(h5t.CSET_UTF8)
    undated_group = h5p.create(h5p.GROUP_CREATE)
    undated_group.set_obj_track_times(False)
    undated = h5p.create(h5p.DATASET_CREATE)
    undated.set_obj_track_times(False)
    space = h5s.create_simple((sheet.width,))
    value_type = h5t.py_create(sheet.dtype)

    with hdf5_writer(draft, {**sheet.attributes, **skipped}, {}) as hdf5:
        hdf5.flush()  # or the file would have no first bytes yet, to say that it is unfinished
        root = hdf5.id
        folders = {""}  # the groups that exist because they hold others

        def make_folder(path: str) -> None:
            if path not in folders:
                make_folder(path.rpartition("/")[0])
                folders.add(path)
                if path.encode() not in root:  # an item may hold others
                    h5g.create(root, path.encode(), linking, undated_group)

        for i, (path, row) in enumerate(zip(paths, chain.from_iterable(pieces), strict=True)):
            make_folder(path.rpartition("/")[0])
            if path in folders:
                item = h5g.open(root, path.encode())
            else:
                item = h5g.create(root, path.encode(), linking, undated_group)
            h5d.create(item, HLOC_DATASET.encode(), value_type, space, undated).write(
                space, space, row, value_type
            )
            for note in notes:
                note.write(item, i)


class _Note:
    """An attribute that every item has."""

    def __init__(self, name: str, values: np.ndarray) -> None:
        self._name = name.encode()
        self._values = values
        self._space = h5s.create(h5s.SCALAR)
        self._file_type = h5t.py_create(values.dtype, logical=True)
        self._memory_type = h5t.py_create(values.dtype)

    def write(self, item: h5g.GroupID, place: int) -> None:
        attribute = h5a.create(item, self._name, self._file_type, self._space)
        attribute.write(self._values[place, ...], self._memory_type)


def _path(name: str) -> str:
    return "/".join(part for part in name.split("/") if part not in ("", "."))
