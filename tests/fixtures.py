"""Writers for the formats that no library here writes."""

import h5py
import numpy as np

CLASSES = {"float64": "double", "float32": "single", "bool": "logical"}


def save_vecs(path, rows):
    with open(path, "wb") as file:
        file.write(b"".join(np.int32(len(row)).tobytes() + row.tobytes() for row in rows))


def save_matlab73(path, variables):
    def store(group, name, value):
        if isinstance(value, str):
            data, kind = np.uint16([[ord(letter)] for letter in value]), "char"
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
