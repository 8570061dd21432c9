"""NumPy's .npy, alone or joined with cat, and .npz. Only headers are parsed; nothing is unpickled."""

from __future__ import annotations

import threading
import zipfile
from dataclasses import replace
from typing import IO

import numpy as np
from numpy.lib import format as npy_format

from fvcli.io.arrays import (
    Container,
    Index,
    Stored,
    is_numeric,
    natural,
    not_plain,
    read_plain,
    require_bytes,
)
from fvcli.io.source import Source, Spool, corrupt

ZIP_MAGIC = b"PK\x03\x04"
MAX_HEADER_BYTES = 10_000
MAX_HELD_BYTES = 1 << 20  # a larger member of an .npz is unpacked to disk


def _read_header(file: IO[bytes], source: Source, key: str, available: int) -> Stored:
    """The array whose header is at the file's position."""
    major, _ = npy_format.read_magic(file)
    position = file.tell()
    if int.from_bytes(file.read(2 if major == 1 else 4), "little") > MAX_HEADER_BYTES:
        raise corrupt("its header is too long")
    file.seek(position)
    parse = npy_format.read_array_header_1_0 if major == 1 else npy_format.read_array_header_2_0
    shape, fortran, dtype = parse(file)
    stored = Stored(source, key, shape, dtype, offset=file.tell(), fortran=fortran)
    if dtype.hasobject:
        probably = "None, which OpenCV gives for a blank image" if shape == () else "a list of uneven arrays"
        return replace(stored, problem=not_plain(f"a pickle, probably of {probably}"))
    if min(shape, default=0) < 0 or not dtype.itemsize:
        raise corrupt(f"it is {dtype} {shape}")
    require_bytes(file.tell() + stored.size * dtype.itemsize, available)
    if not is_numeric(dtype) and dtype.kind not in "SUMm":
        return replace(stored, problem=not_plain(f"an array of {dtype}, not numbers"))
    return stored


def _strings(values: np.ndarray) -> list[str]:
    return [value.decode() if isinstance(value, bytes) else value for value in values.ravel().tolist()]


class Npy(Container):
    description = "NumPy .npy"
    suffixes = (".npy",)
    sorted_by_name = False

    @staticmethod
    def recognises(head: bytes, source: Source) -> bool:
        return head.startswith(npy_format.MAGIC_PREFIX)

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        found: list[Stored] = []
        with source.open() as file:
            while file.tell() < source.size:
                stored = _read_header(file, source, "", source.size)
                if stored.problem:  # where a pickle ends is not known, so nothing after it can be found
                    raise stored.problem
                found.append(stored)
                file.seek(stored.size * stored.dtype.itemsize, 1)
        if len(found) > 1:
            found = [replace(stored, key=str(i), in_sequence=True) for i, stored in enumerate(found)]
        self.stored = {stored.key: stored for stored in found}

    def texts(self, key: str) -> list[str] | None:
        stored = self.stored.get(key)
        return _strings(read_plain(stored, stored.whole)) if stored and stored.dtype.kind in "SU" else None


class Npz(Container):
    description = "NumPy .npz"
    suffixes = (".npz", ".d2-net", ".r2d2")

    @staticmethod
    def recognises(head: bytes, source: Source) -> bool:
        return head.startswith(ZIP_MAGIC) and b".npy" in head

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._archive = zipfile.ZipFile(source.path)
        self._members: dict[str, Stored] = {}  # with offsets into the unpacked member
        self._unpacked: dict[str, bytes | Spool] = {}  # the last three members
        self._lock = threading.Lock()
        for name in sorted(self._archive.namelist(), key=natural):
            key = name.removesuffix(".npy")
            if key != name:
                with self._archive.open(name) as file:
                    self._members[key] = _read_header(
                        file, source, key, self._archive.getinfo(name).file_size
                    )
                self.stored[key] = replace(self._members[key], offset=None)
            elif not name.endswith("/"):
                self.add(name, (), np.dtype(object))

    def read(self, stored: Stored, index: Index) -> np.ndarray:
        # Unpacking a member once checks its CRC, and lets threads read its rows in any order.
        member = self._members[stored.key]
        with self._lock:
            unpacked = self._unpacked.pop(stored.key, None) or self._unpack(f"{stored.key}.npy")
            self._unpacked = {**dict(list(self._unpacked.items())[-2:]), stored.key: unpacked}
        if isinstance(unpacked, Spool):
            return read_plain(replace(member, source=unpacked.source), index)
        require_bytes((member.offset or 0) + member.size * member.dtype.itemsize, len(unpacked))
        values = np.frombuffer(unpacked, member.dtype, member.size, member.offset or 0)
        return values.reshape(member.shape, order="F" if member.fortran else "C")[index].copy()

    def _unpack(self, name: str) -> bytes | Spool:
        with self._archive.open(name) as file:
            small = self._archive.getinfo(name).file_size <= MAX_HELD_BYTES
            return file.read(MAX_HELD_BYTES) if small else Spool(self.source.name).fill(file)

    def texts(self, key: str) -> list[str] | None:
        stored = self.stored.get(key)
        return _strings(self.read(stored, stored.whole)) if stored and stored.dtype.kind in "SU" else None
