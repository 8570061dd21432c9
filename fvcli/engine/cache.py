"""Prepared rows kept between iterations, in whichever process reads them."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from fvcli.backends import Backend
from fvcli.core.moments import Rows
from fvcli.engine.plan import Block


@dataclass
class _Shelf:
    used: int = 0
    blocks: dict[int, list[Rows]] = field(default_factory=dict)


_shelves: dict[str, _Shelf] = {}
_lock = threading.Lock()


@dataclass(frozen=True)
class Loader:
    """Reads and prepares a block. It keeps the blocks that come first, until its room is full."""

    prepare: Callable[[Rows, bool], Rows]
    backend: Backend
    room: int
    token: str = field(default_factory=lambda: os.urandom(8).hex())

    def batches(self, block: Block) -> Iterator[Rows]:
        shelf = _shelves.setdefault(self.token, _Shelf())
        if block.number in shelf.blocks:
            yield from shelf.blocks[block.number]
            return
        kept, fits = [], None
        for rows in block.batches():
            rows = self.prepare(rows, self.backend.double)
            if fits is None:
                size = (
                    sum(array.nbytes for array in rows if array is not None) * block.rows // len(rows.values)
                )
                with _lock:
                    fits = shelf.used + size <= self.room
                    shelf.used += size * fits
            if fits:
                kept.append(self.backend.keep(rows))
            yield rows
        if fits:
            shelf.blocks[block.number] = kept

    def release(self) -> None:
        _shelves.pop(self.token, None)
