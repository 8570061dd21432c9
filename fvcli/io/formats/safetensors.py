""".safetensors: eight bytes give the length of a JSON header, and the tensors' bytes follow it plainly."""

from __future__ import annotations

import contextlib
import json
import math
from typing import Any

import numpy as np

from fvcli.errors import FvError
from fvcli.io.arrays import BFLOAT16, OPAQUE, Container, json_object, natural, require_bytes
from fvcli.io.source import Source, corrupt

MAX_HEADER_BYTES = 1 << 30
TYPES = {"BF16": BFLOAT16, "BOOL": np.dtype(bool)} | {
    f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}")
    for kind, sizes in {"f": (2, 4, 8), "i": (1, 2, 4, 8), "u": (1, 2, 4, 8)}.items()
    for size in sizes
}


class Safetensors(Container):
    description = "safetensors"
    suffixes = (".safetensors",)

    @staticmethod
    def recognises(head: bytes, source: Source) -> bool:
        return head[8:9] == b"{" and int.from_bytes(head[:8], "little") <= MAX_HEADER_BYTES

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        with source.open() as file:
            length = int.from_bytes(file.read(8), "little")
            require_bytes(8 + length, source.size)
            header = json_object(file.read(length))
        metadata = header.pop("__metadata__", None)
        for key in sorted(header, key=natural):
            self._add_tensor(key, header[key], data_start=8 + length)
        for key, text in metadata.items() if isinstance(metadata, dict) else ():
            if key not in header:
                self.add_texts(key, _strings(str(text)))

    def _add_tensor(self, key: str, entry: Any, data_start: int) -> None:
        match entry:
            case {"dtype": str(name), "shape": [*shape], "data_offsets": [int(start), int(stop)]} if all(
                isinstance(number, int) and number >= 0 for number in (*shape, start)
            ):
                require_bytes(data_start + stop, self.source.size)
            case _:
                raise corrupt(f"the entry of {key} is not a tensor's")
        if name not in TYPES:
            problem = FvError(f"its type is {name}", "Save it as float16, bfloat16 or float32.")
            self.add(key, tuple(shape), OPAQUE, problem=problem)
        elif math.prod(shape) * TYPES[name].itemsize != stop - start:
            raise corrupt(f"{key} claims the shape {shape}, and has {stop - start} bytes")
        else:
            self.add(key, tuple(shape), TYPES[name], offset=data_start + start)


def _strings(text: str) -> list[str]:
    """Metadata can only be text, so a list of names is stored as JSON."""
    with contextlib.suppress(ValueError):
        if isinstance(found := json.loads(text), list):
            return list(map(str, found))
    return [text]
