"""What the readers' tests share, and writers for the formats that no library here writes."""

import os
from pathlib import Path

import h5py
import numpy as np
from numpy.testing import assert_array_equal

from fvcli.io.read.files import Files
from fvcli.io.read.opening import InputOptions, open_catalog

FOREIGN = Path(__file__).parent / "foreign"
CLASSES = {"float64": "double", "float32": "single", "bool": "logical"}
A, B, SQUARE = (np.random.default_rng(rows).integers(100, size=(rows, 8)).astype("f4") for rows in (5, 20, 8))


class Bomb:
    def __reduce__(self):
        return os.mkdir, ("exploded",)


def catalog(*inputs, row_labels=False, **options):
    return open_catalog(Files(), inputs, InputOptions(**options), row_labels)


def check(found, expected):
    assert list(found) == list(expected)
    for name, rows in expected.items():
        assert_array_equal(found[name].ravel(), np.ravel(rows))
        assert len(found[name]) == len(rows)


def save_vecs(path, rows):
    with open(path, "wb") as file:
        file.write(b"".join(np.int32(len(row)).tobytes() + row.tobytes() for row in rows))


def save_matlab73(path, variables):
    def store(group, name, value):
        if hasattr(value, "indptr"):
            sparse = group.create_group(name)
            sparse.update(data=value.data, ir=np.uint64(value.indices), jc=np.uint64(value.indptr))
            sparse.attrs.update(MATLAB_class=np.bytes_("double"), MATLAB_sparse=np.uint64(value.shape[0]))
            return sparse
        if np.asarray(value).dtype.kind == "U":
            data, kind = np.uint16([list(map(ord, row)) for row in np.atleast_1d(value)]).T, "char"
        elif value.dtype == object:
            cells = [store(refs, f"{name}{i}", cell).ref for i, cell in enumerate(value.T.ravel())]
            data, kind = np.array(cells, h5py.ref_dtype).reshape(value.T.shape), "cell"
        else:
            kind = CLASSES.get(value.dtype.name, value.dtype.name)
            data = (
                value.T.astype("u1" if kind == "logical" else value.dtype)
                if value.size
                else np.uint64(value.shape)
            )
        dataset = group.create_dataset(name, data=data)
        dataset.attrs["MATLAB_class"] = np.bytes_(kind)
        if not np.size(value):
            dataset.attrs["MATLAB_empty"] = np.uint8(1)
        return dataset

    with h5py.File(path, "w", userblock_size=512) as file:
        refs = file.create_group("#refs#")
        for name, value in variables.items():
            store(file, name, value)
    with open(path, "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")
