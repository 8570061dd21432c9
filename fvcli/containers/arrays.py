"""Arrays in files: a light reference to each, and the interface of the containers that hold them."""

from __future__ import annotations

import json
import math
import os
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from fvcli.containers.source import DAMAGED, Source
from fvcli.errors import FvError

Index = tuple[slice, ...]  # a start and a stop on every axis
BFLOAT16 = np.dtype("V2")
SHORT_RUN = 256  # bytes: below this, mapping the file beats a system call for each run


@dataclass(frozen=True, slots=True)
class Stored:
    """Where an array is. It holds nothing open, so it is cheap to keep and to send to a worker."""

    source: Source
    key: str  # its path inside the container
    shape: tuple[int, ...]  # in the order that its writer sees
    dtype: np.dtype
    offset: int | None = None  # of its bytes in the file, when they lie there plainly
    fortran: bool = False
    in_sequence: bool = False  # a MATLAB cell, or one of several arrays joined with cat
    problem: FvError | None = None  # why it cannot be read

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def whole(self) -> Index:
        return tuple(slice(0, length) for length in self.shape)


class Container:
    """One open file. A reader lists its arrays, and reads those that have no plain offset."""

    description: str
    matlab = False  # whether columns are descriptors
    sorted_by_name = True  # False when the file itself fixes the order of its arrays
    class_names: tuple[str, ...] = ()  # of a table's label column
    column_names: tuple[str, ...] = ()  # of a table's values

    def __init__(self, source: Source) -> None:
        self.source = source
        self.stored: dict[str, Stored] = {}
        self.linked: set[str] = set()  # the paths of other files that hold some of its arrays

    def arrays(self, inside: str = "") -> list[Stored]:
        """The numeric arrays at or under the path `inside`, in order."""
        return [a for key, a in self.stored.items() if not inside or f"{key}/".startswith(f"{inside}/")]

    def array(self, key: str) -> Stored | None:
        return self.stored.get(key)

    def key_of(self, name: str) -> str:
        """The key of the dataset or the column that the user calls `name`."""
        return name

    def holds_only(self, key: str) -> bool:
        """Whether the file has nothing else at its top level."""
        return len({key.partition("/")[0] for key in self.stored}) == 1

    def texts(self, key: str) -> list[str] | None:
        """The strings at `key`, if it holds strings."""
        return None

    def read(self, stored: Stored, index: Index) -> np.ndarray:
        raise NotImplementedError

    @cached_property
    def attributes(self) -> dict[str, Any]:
        """What fvcli recorded, if it wrote the file."""
        return dict(json.loads((self.texts("fvcli") or ["{}"])[0]))


def natural(name: str) -> list[Any]:
    """A sort key that puts 2 before 10."""
    parts: list[Any] = re.split(r"([0-9]{1,100})", name)
    parts[1::2] = map(int, parts[1::2])
    return [parts, name]


def is_numeric(dtype: np.dtype) -> bool:
    return dtype.kind in "biufc" or (dtype == BFLOAT16 and dtype.names is None)


def usable(values: np.ndarray) -> np.ndarray:
    """`values` in a type that arithmetic takes, with none of them changed."""
    if values.dtype == BFLOAT16:
        return (values.view("<u2").astype(np.uint32) << 16).view(np.float32)
    if values.dtype.kind == "c":
        raise FvError("it holds complex numbers", "Save their magnitudes, or the two parts as columns.")
    if values.dtype.kind == "b":
        return values.astype(np.uint8)
    return values.astype("f8" if values.itemsize > 8 else values.dtype.newbyteorder("="), copy=False)


def require_bytes(claimed: int, present: int) -> None:
    if claimed > present:
        raise FvError(f"it is truncated: its header claims {claimed} bytes, and it has {present}", DAMAGED)


def read_plain(stored: Stored, index: Index) -> np.ndarray:
    """Part of an array at a plain offset. Reading rather than mapping keeps the memory in use small."""
    assert stored.offset is not None
    order = slice(None, None, -1 if stored.fortran else 1)
    shape, index = stored.shape[order], index[order]
    result = np.empty([part.stop - part.start for part in index], stored.dtype)
    if not result.size:
        return result.T if stored.fortran else result
    strides = [result.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    # The axes from `cut` on form one run of bytes; each combination of the earlier ones starts a run.
    cut = max((axis for axis in range(len(shape)) if result.shape[axis] < shape[axis]), default=0)
    runs = result.reshape(math.prod(result.shape[:cut]), -1).view(np.uint8)
    starts = [stored.offset + (index[cut].start * strides[cut] if shape else 0)]
    descriptor = os.open(stored.source.path, os.O_RDONLY)
    try:
        require_bytes(stored.offset + stored.size * result.itemsize, os.fstat(descriptor).st_size)
        if len(runs) > 4096 and runs.shape[1] < SHORT_RUN:
            with open(descriptor, "rb", closefd=False) as file:
                for slab, i in zip(result, range(index[0].start, index[0].stop), strict=True):
                    mapped = np.memmap(file, stored.dtype, "r", stored.offset + i * strides[0], shape[1:])
                    slab[...] = mapped[index[1:]]
        else:
            for part, stride in zip(index[:cut], strides, strict=False):
                starts = [start + i * stride for start in starts for i in range(part.start, part.stop)]
            for run, start in zip(runs, starts, strict=True):
                require_bytes(len(run), os.preadv(descriptor, [run.data], start))
    finally:
        os.close(descriptor)
    return result.T if stored.fortran else result
