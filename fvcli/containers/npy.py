"""NumPy's .npy, alone or joined with cat, and .npz. Only headers are parsed; nothing is unpickled."""

from __future__ import annotations

import threading
import zipfile
from dataclasses import replace
from typing import IO

import numpy as np
from numpy.lib import format as npy_format

from fvcli.containers.arrays import Container, Index, Stored, is_numeric, natural, read_plain, require_bytes
from fvcli.containers.source import Source, Spool
from fvcli.errors import FvError

MAGIC = npy_format.MAGIC_PREFIX
MOST_HEADER_BYTES = 10_000
MOST_HELD_BYTES = 1 << 20  # a larger member of an .npz is unpacked to disk


def read_header(file: IO[bytes], source: Source, key: str, available: int) -> Stored:
    """The array whose header is at the file's position."""
    major, _ = npy_format.read_magic(file)
    position = file.tell()
    if int.from_bytes(file.read(2 if major == 1 else 4), "little") > MOST_HEADER_BYTES:
        raise ValueError("its header is too long")
    file.seek(position)
    parse = npy_format.read_array_header_1_0 if major == 1 else npy_format.read_array_header_2_0
    shape, fortran, dtype = parse(file)
    stored = Stored(source, key, shape, dtype, file.tell(), fortran)
    if dtype.hasobject:
        probably = "None, which OpenCV gives for a blank image" if shape == () else "a list of uneven arrays"
        remedy = (
            "Save plain arrays: shape (0, D) for no descriptors, or an .npz with one array for each item."
        )
        return replace(stored, problem=FvError(f"it is a pickle, probably of {probably}", remedy))
    if min(shape, default=0) < 0:
        raise ValueError(f"its shape is {shape}")
    require_bytes(file.tell() + stored.size * dtype.itemsize, available)
    return stored


class Npy(Container):
    description = "NumPy .npy"
    sorted_by_name = False

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        found: list[Stored] = []
        with source.open() as file:
            while file.tell() < source.size:
                stored = read_header(file, source, "", source.size)
                if stored.problem:
                    raise stored.problem
                if not is_numeric(stored.dtype):
                    raise FvError(f"it holds {stored.dtype}, not numbers", "Save a plain numeric array.")
                found.append(stored)
                file.seek(stored.size * stored.dtype.itemsize, 1)
        if len(found) > 1:
            found = [replace(stored, key=str(i), in_sequence=True) for i, stored in enumerate(found)]
        self.stored = {stored.key: stored for stored in found}


class Npz(Container):
    description = "NumPy .npz"

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._archive = zipfile.ZipFile(source.path)
        self._members: dict[str, Stored] = {}
        self._unpacked: dict[str, bytes | Spool] = {}  # the last three members
        self._lock = threading.Lock()
        for name in sorted(self._archive.namelist(), key=natural):
            if name.endswith(".npy"):
                with self._archive.open(name) as file:
                    member = read_header(file, source, name[:-4], self._archive.getinfo(name).file_size)
                self._members[member.key] = member
                if member.problem or is_numeric(member.dtype):
                    self.stored[member.key] = replace(member, offset=None)
        if not self._members:
            cause = "it is a zip file with no NumPy arrays, perhaps a PyTorch pickle or a spreadsheet"
            raise FvError(cause, "Save the numbers as .npy, .npz, HDF5 or CSV.")

    def read(self, stored: Stored, index: Index) -> np.ndarray:
        # Unpacking a member once checks its CRC, and lets threads read its rows in any order.
        member = self._members[stored.key]
        with self._lock:
            unpacked = self._unpacked.pop(stored.key, None) or self._unpack(f"{stored.key}.npy")
            self._unpacked = {**dict(list(self._unpacked.items())[-2:]), stored.key: unpacked}
        if isinstance(unpacked, Spool):
            return read_plain(replace(member, source=unpacked.source), index)
        values = np.frombuffer(unpacked, member.dtype, member.size, member.offset or 0)
        return values.reshape(member.shape, order="F" if member.fortran else "C")[index].copy()

    def _unpack(self, name: str) -> bytes | Spool:
        with self._archive.open(name) as file:
            small = self._archive.getinfo(name).file_size <= MOST_HELD_BYTES
            return file.read(MOST_HELD_BYTES) if small else Spool(self.source.name).fill(file)

    def texts(self, key: str) -> list[str] | None:
        member = self._members.get(key)
        if member is None or member.dtype.kind not in "SU":
            return None
        values = self.read(member, member.whole).ravel().tolist()
        return [value.decode() if isinstance(value, bytes) else value for value in values]
