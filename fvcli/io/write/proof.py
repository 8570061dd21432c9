"""The proof that fvcli wrote a file, and that nobody has changed it since.

Most formats have no room for it, so every output gets a receipt outside its bytes: an extended attribute, or
a hidden file beside it where the file system has none. A plain copy leaves that behind, so HDF5 also ends in
a seal, which its readers ignore.
"""

from __future__ import annotations

import json
import os
import sys
from contextlib import suppress
from typing import NamedTuple

from fvcli.io.write.draft import checksum

ATTRIBUTE = "user.fvcli"
SEAL = b"\nfvcli checksum "
SEAL_BYTES = len(SEAL) + 16
MAX_RECEIPT_BYTES = 1024
MAX_REREAD_BYTES = 1 << 28  # a larger file is read again only if its size or its time has changed


class Receipt(NamedTuple):
    kind: str
    checksum: str
    size: int
    modified: int  # nanoseconds
    inputs: str  # a fingerprint of what the command line named as its inputs
    versions: str  # for a shard: one of its input files' times

    @classmethod
    def of(cls, path: str) -> Receipt | None:
        """It tells what fvcli once wrote there. Only `is_untouched` tells whether that is still so."""
        path = os.path.realpath(path)
        with suppress(OSError, ValueError, TypeError):
            return cls(**json.loads(_attribute(path) or _read_sidecar(path)))
        return None

    def attach(self, path: str) -> None:
        """If it fails, the next run sets the file aside. That is no reason to fail this one."""
        text = json.dumps(self._asdict()).encode()
        with suppress(OSError):
            os.unlink(_sidecar(path))
        with suppress(OSError):
            if not _set_attribute(path, text):
                with open(_sidecar(path), "xb") as file:
                    file.write(text)


def seal(checksum: str) -> bytes:
    return SEAL + checksum.encode()


def is_untouched(path: str, threads: int = 1) -> bool:
    """Whether the file holds just what fvcli wrote."""
    receipt = Receipt.of(path)
    with open(path, "rb") as file:
        status = os.fstat(file.fileno())
        size = status.st_size
        same_size = receipt and receipt.size == size
        if receipt and same_size and size > MAX_REREAD_BYTES and receipt.modified == status.st_mtime_ns:
            return True
        file.seek(max(size - SEAL_BYTES, 0))
        if (tail := file.read()).startswith(SEAL):
            return tail == seal(checksum(file.fileno(), size - SEAL_BYTES, threads))
        return bool(receipt and same_size and receipt.checksum == checksum(file.fileno(), size, threads))


def _attribute(path: str) -> bytes:
    if sys.platform == "linux":  # Python has them nowhere else
        with suppress(OSError):
            return os.getxattr(path, ATTRIBUTE)
    return b""


def _set_attribute(path: str, text: bytes) -> bool:
    if sys.platform == "linux":
        with suppress(OSError):
            os.setxattr(path, ATTRIBUTE, text)
            return True
    return False


def _sidecar(path: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, f".{name}.fvcli")


def _read_sidecar(path: str) -> bytes:
    with open(_sidecar(path), "rb") as file:
        return file.read(MAX_RECEIPT_BYTES)
