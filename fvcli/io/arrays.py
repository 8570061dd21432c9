"""Arrays in files: a light reference to each, and the interface of the containers that hold them."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fvcli.errors import FvError
from fvcli.io.source import COPY_BYTES, DAMAGED, Source, Spool, corrupt

Index = tuple[slice, ...]  # a start and a stop on every axis
BFLOAT16 = np.dtype("V2")  # NumPy has no such type, and saves it as two opaque bytes
TEXT = np.dtype("U")
OPAQUE = np.dtype("O")  # neither numbers nor text


@dataclass(frozen=True, slots=True)
class Stored:
    """Where an array is. It holds nothing open, so it is cheap to keep and to send to a worker."""

    source: Source
    key: str  # its path inside the container
    shape: tuple[int, ...]  # in the order that its writer sees
    dtype: np.dtype
    offset: int | None = None  # of its bytes in the file, when they lie there plainly
    fortran: bool = False
    chunks: tuple[int, ...] | None = None  # the shape of the parts in which it is stored
    sparse: bool = False  # its rows are made dense as they are read, and may be asked for by a list
    in_sequence: bool = False  # a member of a list: its key ends in its place there
    is_axis: bool = False  # it holds the coordinates along another array's axis, as in netCDF
    problem: FvError | None = None  # it may hold numbers, and this is why they cannot be read

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def whole(self) -> Index:
        return tuple(slice(0, length) for length in self.shape)

    @property
    def may_be_numbers(self) -> bool:
        return bool(self.problem) or is_numeric(self.dtype)

    def __str__(self) -> str:
        return f"{self.key} {self.shape}".strip()


class Coded(NamedTuple):
    """A long column of few distinct texts."""

    codes: np.ndarray  # each row's place in `values`
    values: list[str]  # in the order of their first rows

    @classmethod
    def of(cls, cells: Iterable[str]) -> Coded:
        code_of: dict[str, int] = {}
        codes = np.fromiter((code_of.setdefault(cell, len(code_of)) for cell in cells), np.int32)
        return cls(codes.astype(np.min_scalar_type(-len(code_of) - 1)), list(code_of))

    @classmethod
    def join(cls, parts: Sequence[Coded]) -> Coded:
        merged = cls.of(value for part in parts for value in part.values)
        starts = np.cumsum([0, *(len(part.values) for part in parts)])
        codes = [merged.codes[start:][part.codes] for start, part in zip(starts, parts, strict=False)]
        return cls(np.concatenate([merged.codes[:0], *codes]), merged.values)

    def renamed(self, values: Iterable[str]) -> Coded:
        """With other `values` in place of its own. Those that are now equal get one code."""
        merged = Coded.of(values)
        return Coded(merged.codes[self.codes], merged.values)

    def cells(self, rows: np.ndarray | None = None) -> list[str]:
        return [self.values[code] for code in (self.codes if rows is None else self.codes[rows]).tolist()]


class Attributes(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        raise FvError(f"it has no attribute `{name}`", DAMAGED)


class Container:
    """One open file.

    A reader recognises its format and lists everything in the file, whether or not it can be read. An array
    with a plain `offset` needs nothing more. Any other is either copied out once with `keep`, or fetched by
    the reader's own `read`. Which arrays are items is decided elsewhere, in read/discover.py.
    """

    description: str
    suffixes: tuple[str, ...] = ()  # a file with one of these must be in this format
    matlab = False  # whether descriptors are usually columns, and even a number is a matrix
    fixed_axes = False  # whether the format says that descriptors are rows
    keys_are_names = False  # whether every array is an item, named by its key
    sorted_by_name = True  # False when the file itself fixes the order of its arrays
    column_names: tuple[str, ...] = ()  # of the descriptors' values

    @staticmethod
    def recognises(head: bytes, source: Source) -> bool:
        """Whether the file that starts with the bytes `head` is in this format."""
        raise NotImplementedError

    def __init__(self, source: Source) -> None:
        self.source = source
        self.stored: dict[str, Stored] = {}
        self.linked: set[str] = set()  # the paths of other files that hold some of its arrays
        self._texts: dict[str, list[str]] = {}
        self._copies: dict[str, Stored] = {}

    def contents(self, inside: str = "") -> list[Stored]:
        """Everything at or under the path `inside`, in order."""
        return [
            stored for key, stored in self.stored.items() if not inside or f"{key}/".startswith(f"{inside}/")
        ]

    def entry(self, key: str) -> Stored | None:
        return self.stored.get(key)

    def arrays(self, inside: str = "") -> list[Stored]:
        return [stored for stored in self.contents(inside) if stored.may_be_numbers]

    def array(self, key: str) -> Stored | None:
        stored = self.entry(key)
        return stored if stored and stored.may_be_numbers else None

    def texts(self, key: str) -> list[str] | None:
        """The strings at `key`, if it holds strings."""
        return self._texts.get(key)

    def coded(self, key: str) -> Coded | None:
        """The cells at `key`, if the format keeps them as a table's column."""
        return None

    def neighbours(self, key: str) -> dict[str, str]:
        """The keys of the arrays that may describe the rows or the items of the one at `key`, by name."""
        return self._by_group.get(key.rpartition("/")[0], {})

    @cached_property
    def _by_group(self) -> dict[str, dict[str, str]]:
        groups: dict[str, dict[str, str]] = {}
        for key in self.stored:
            group, _, name = key.rpartition("/")
            groups.setdefault(group, {})[name] = key
        return groups

    def columns_of(self, key: str) -> tuple[str, ...]:
        """The names of the values in a row of the array at `key`, if they have any."""
        return self.column_names

    def holds_only(self, key: str) -> bool:
        """Whether the file has no other numbers at its top level."""
        return len({stored.key.partition("/")[0] for stored in self.arrays()}) == 1

    def read(self, stored: Stored, index: Index) -> np.ndarray:
        """Part of an array that has no plain offset."""
        return read_plain(self._copies[stored.key], index)

    @cached_property
    def attributes(self) -> Attributes:
        """What fvcli recorded, if it wrote the file."""
        return Attributes(json_object((self.texts("fvcli") or ["{}"])[0]))

    def add(self, key: str, shape: tuple[int, ...], dtype: np.dtype, **details: Any) -> None:
        """List an array. The `details` are further fields of Stored. One at an `offset` must fit the file."""
        if key in self.stored:
            raise FvError(f"it holds {key!r} twice", "Give each array its own name.")
        stored = Stored(self.source, key, shape, dtype, **details)
        if min(shape, default=0) < 0:
            raise corrupt(f"an array has the shape {shape}")
        if stored.offset is not None:
            require_bytes(stored.offset + stored.size * dtype.itemsize, self.source.size)
        self.stored[key] = stored

    def add_texts(self, key: str, texts: list[str]) -> None:
        """List strings, or add to those already at `key`."""
        self._texts.setdefault(key, []).extend(texts)
        self.stored[key] = Stored(self.source, key, (len(self._texts[key]),), TEXT)

    def keep(self, key: str, values: np.ndarray, in_sequence: bool = False) -> None:
        """List an array that a library had to load, and move it from memory to TMPDIR."""
        fortran = values.flags.f_contiguous and not values.flags.c_contiguous
        self.add(key, values.shape, values.dtype, fortran=fortran, in_sequence=in_sequence)
        self._copies[key] = replace(self.stored[key], source=self._spool.source, offset=self._spool.size)
        slabs = np.atleast_1d(values.T if fortran else values)
        step = max(COPY_BYTES // max(slabs[:1].nbytes, 1), 1)
        for start in range(0, len(slabs) if slabs.size else 0, step):
            self._spool.write(slabs[start : start + step].tobytes())

    @cached_property
    def _spool(self) -> Spool:
        return Spool(self.source.name)


def json_object(text: str | bytes) -> dict[str, Any]:
    found = json.loads(text)
    if not isinstance(found, dict):
        raise FvError("its attributes are not a JSON object", DAMAGED)
    return found


def suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def natural(name: str) -> list[Any]:
    """A sort key that puts 2 before 10."""
    parts: list[Any] = re.split(r"([0-9]{1,100})", name)
    parts[1::2] = map(int, parts[1::2])
    return [parts, name]


def is_numeric(dtype: np.dtype) -> bool:
    return dtype.kind in "biufc" or (dtype == BFLOAT16 and dtype.names is None)


def not_plain(what: str) -> FvError:
    """The problem of something that may hold descriptors, in a form that is not read."""
    return FvError(f"it is {what}", "Save plain arrays: one for each item, of shape (0, D) if it is empty.")


def usable(values: np.ndarray) -> np.ndarray:
    """`values` in a type that arithmetic takes, with none of them changed."""
    if values.dtype == BFLOAT16:  # the upper half of a float32
        return (values.view("<u2").astype(np.uint32) << 16).view(np.float32)
    if values.dtype.kind == "c":
        raise FvError("it holds complex numbers", "Save their magnitudes, or the two parts as columns.")
    if values.dtype.kind == "b":
        return values.astype(np.uint8)
    return values.astype("f8" if values.itemsize > 8 else values.dtype.newbyteorder("="), copy=False)


def require_bytes(claimed: int, present: int) -> None:
    """Call it before parsing a header, so that a short file gets a message and not a crash."""
    if claimed > present:
        raise FvError(f"it is truncated: its header claims {claimed} bytes, and it has {present}", DAMAGED)


def read_plain(stored: Stored, index: Index, out: np.ndarray | None = None) -> np.ndarray:
    """Part of an array at a plain offset. Reading rather than mapping keeps the memory in use small.

    An array in C order is read straight into `out`, which must be contiguous and of its size and type.
    """
    assert stored.offset is not None
    if stored.fortran:  # the same bytes as its transpose in C order
        return read_plain(replace(stored, shape=stored.shape[::-1], fortran=False), index[::-1]).T
    shape = stored.shape
    lengths = [part.stop - part.start for part in index]
    result = np.empty(lengths, stored.dtype) if out is None else out.reshape(lengths)
    if not result.size:
        return result
    strides = [result.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    # The axes from `cut` on form one run of bytes; each combination of the earlier ones starts a run.
    cut = max((axis for axis in range(len(shape)) if result.shape[axis] < shape[axis]), default=0)
    runs = result.reshape(math.prod(result.shape[:cut]), -1).view(np.uint8)
    starts = [stored.offset + (index[cut].start * strides[cut] if shape else 0)]
    for part, stride in zip(index[:cut], strides, strict=False):
        starts = [start + i * stride for start in starts for i in range(part.start, part.stop)]
    descriptor = os.open(stored.source.path, os.O_RDONLY)
    try:
        stored.source.require_unchanged(os.fstat(descriptor))
        for run, start in zip(runs, starts, strict=True):
            require_bytes(start + len(run), start + os.preadv(descriptor, [run.data], start))
    finally:
        os.close(descriptor)
    return result
