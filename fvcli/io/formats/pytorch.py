"""PyTorch's .pt and .pth: a tensor, or lists and dicts of them.

Such a file is a pickle. It is opened only by PyTorch's `weights_only` loader, which builds tensors and plain
containers and refuses everything else.
"""

from __future__ import annotations

import pickle
import struct
import warnings
import zipfile
from typing import Any

import numpy as np

from fvcli.errors import FvError
from fvcli.io.arrays import BFLOAT16, OPAQUE, Container, natural, not_plain
from fvcli.io.formats.npy import ZIP_MAGIC
from fvcli.io.source import MachineError, Source

LEGACY_MAGIC = bytes.fromhex(
    "8a0a6cfc9c46f9206aa85019"
)  # a pickled number, which starts files from before 1.6
MIN_VERSION = "2.10"  # a crafted file can get past the weights_only loader of earlier ones
MAX_NESTING = 32
MAX_PROTOCOL = 3  # of the pickles that the weights_only loader reads
SCALARS = (str, int, float, type(None))
INSTALL = "Install it: pip install 'fvcli[deep]'. Or save .safetensors, which needs no PyTorch."


class PyTorch(Container):
    description = "PyTorch"
    suffixes = (".pt", ".pth")

    @staticmethod
    def recognises(head: bytes, source: Source) -> bool:
        return (head.startswith(ZIP_MAGIC) and b"/data.pkl" in head) or (
            head.startswith(b"\x80") and LEGACY_MAGIC in head[:32]
        )

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._torch = _import_torch()
        offsets = _plain_offsets(source)
        addresses: set[int] = set()

        def on_cpu(storage: Any, device: str) -> Any:
            addresses.update([storage.data_ptr()] if storage.nbytes() else [])
            return storage

        try:
            with warnings.catch_warnings(), source.open() as file:
                warnings.simplefilter("ignore")
                mapped = bool(offsets)
                content = self._torch.load(
                    source.path if mapped else file, map_location=on_cpu, weights_only=True, mmap=mapped
                )
        except pickle.UnpicklingError as error:
            if (protocol := _protocol(source)) > MAX_PROTOCOL:
                cause = f"it was saved with pickle_protocol={protocol}, which PyTorch cannot load safely"
                raise FvError(cause, "Save it again without that argument, or as .safetensors.") from error
            cause = "it is corrupt, or holds more than tensors, and the rest of its pickle could run code"
            raise FvError(
                cause, "Save only tensors, in lists or dicts; for NumPy arrays, use .npz."
            ) from error
        # PyTorch maps the whole file, so an address and an offset differ by a constant. With the offsets
        # known, the mapping can go, and tensors stream as from .npy.
        shift = min(addresses, default=0) - min(offsets, default=0)
        self._shift = shift if {address - shift for address in addresses} == offsets else None
        self._seen: set[int] = set()
        self.sorted_by_name = isinstance(content, dict)
        self._add("", content, in_list=False)

    def _add(self, key: str, value: Any, in_list: bool) -> None:
        if isinstance(value, self._torch.Tensor):
            self._add_tensor(key, value, in_list)
            return
        members = value if isinstance(value, list | tuple) else [value]
        if members and all(isinstance(member, str) for member in members):
            self.add_texts(key, list(members))
        elif all(isinstance(member, int | float) and abs(member) < 2**63 for member in members):
            self.keep(key, np.array(value), in_list)
        elif not isinstance(value, dict | list | tuple):
            self.add(key, (), OPAQUE, in_sequence=in_list, problem=not_plain(f"a {type(value).__name__}"))
        elif value:
            # A few bytes of pickle can nest a list within itself, or double it at every level.
            if id(value) in self._seen or key.count("/") > MAX_NESTING:
                raise FvError(f"{key} repeats another part of it, or is nested too deep", "Save a flat dict.")
            self._seen.add(id(value))
            named = isinstance(value, dict)
            # Among tensors, None may be an item that failed. Elsewhere it is a setting.
            members = list(value.values()) if isinstance(value, dict) else members
            settings = not any(isinstance(member, self._torch.Tensor) for member in members)
            if settings and key and not named and all(isinstance(member, SCALARS) for member in members):
                self.add_texts(key, ["" if member is None else str(member) for member in members])
                return
            for name in sorted(value, key=lambda name: natural(str(name))) if named else range(len(value)):
                inner = f"{key}/{name}" if key else str(name)
                if named and settings and value[name] is None and name not in ("features", "descriptors"):
                    self.add_texts(inner, [""])
                else:
                    self._add(inner, value[name], in_list=not named)

    def _add_tensor(self, key: str, tensor: Any, in_list: bool) -> None:
        bfloat = tensor.dtype == self._torch.bfloat16
        try:
            values = (tensor.detach().view(self._torch.int16) if bfloat else tensor).numpy(force=True)
        except (TypeError, RuntimeError):  # sparse, nested, quantized, or of eight-bit floats
            problem = FvError(f"it is a {tensor.layout} tensor of {tensor.dtype}", "Save dense floats.")
            self.add(key, (), OPAQUE, in_sequence=in_list, problem=problem)
            return
        values = values.view(BFLOAT16) if bfloat else values
        in_place = self._shift is not None and values.size and values.ctypes.data == tensor.data_ptr()
        if in_place and values.flags.forc:
            fortran = not values.flags.c_contiguous
            offset = tensor.data_ptr() - self._shift
            self.add(key, values.shape, values.dtype, offset=offset, fortran=fortran, in_sequence=in_list)
        elif values.nbytes > 1024 * self.source.size:  # expand() gives any shape to a single value
            raise FvError(f"{key} claims the shape {values.shape}", "Save it with .contiguous().")
        else:
            self.keep(key, values, in_list)


def _import_torch() -> Any:
    try:
        import torch
    except ImportError as error:
        raise MachineError("reading it takes PyTorch", INSTALL) from error
    if torch.__version__ < MIN_VERSION:  # this string compares as a version
        raise MachineError(f"reading it safely takes PyTorch {MIN_VERSION}, not {torch.__version__}", INSTALL)
    return torch


def _protocol(source: Source) -> int:
    """A pickle starts with the byte 0x80, and then its protocol."""
    with source.open() as file:
        start = file.read(len(ZIP_MAGIC))
        if start == ZIP_MAGIC:
            archive = zipfile.ZipFile(file)
            start = archive.open(
                next(name for name in archive.namelist() if name.endswith("/data.pkl"))
            ).read(2)
    return start[1] if start[:1] == b"\x80" and len(start) > 1 and start[1] <= pickle.HIGHEST_PROTOCOL else 0


def _plain_offsets(source: Source) -> set[int]:
    """Where each storage's bytes start in the file; nothing unless all lie there as in memory."""
    offsets = set()
    with source.open() as file:
        if file.read(4) != ZIP_MAGIC:
            return set()
        archive = zipfile.ZipFile(file)
        for member in archive.infolist():
            if member.compress_type or (
                member.filename.endswith("/byteorder") and archive.read(member) != b"little"
            ):
                return set()
            if "/data/" in member.filename and member.file_size:
                # A zip member's own header is 30 bytes, ending in the lengths of two fields that follow it.
                file.seek(member.header_offset + 26)
                offsets.add(member.header_offset + 30 + sum(struct.unpack("<HH", file.read(4).ljust(4))))
    return offsets
