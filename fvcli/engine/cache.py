"""Prepared rows kept between iterations, in whichever process reads them."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import ClassVar
from weakref import WeakSet

from fvcli.batch import Rows
from fvcli.engine.plan import Block


@dataclass
class Shelf:
    """What one Loader keeps."""

    used: int = 0  # bytes
    blocks: dict[int, list[Rows]] = field(default_factory=dict)  # by number


class Store:
    """Shelves, which last as long as this object does. All of a process's stores count against `room`."""

    _all: ClassVar[WeakSet[Store]] = WeakSet()
    _lock = threading.RLock()

    def __init__(self, room: int) -> None:
        self.shelves: dict[str, Shelf] = {}  # by their Loaders' tokens
        self._room = room
        with self._lock:
            self._all.add(self)

    @classmethod
    def used(cls) -> int:
        with cls._lock:
            return sum(shelf.used for store in cls._all for shelf in store.shelves.values())

    @classmethod
    def drop(cls, token: str) -> None:
        with cls._lock:
            for store in cls._all:
                store.shelves.pop(token, None)

    def shelf(self, token: str) -> Shelf:
        with self._lock:
            return self.shelves.setdefault(token, Shelf())

    def reserve(self, shelf: Shelf, size: int, shelf_room: int) -> bool:
        with self._lock:
            fits = shelf.used + size <= shelf_room and self.used() + size <= self._room
            if fits:
                shelf.used += size
            return fits


# The store of the task that is running. A Dask worker sets it to that of the task's client.
current_store = ContextVar("current_store", default=Store(sys.maxsize))  # noqa: B039 (it is meant to be shared)


@dataclass(frozen=True)
class Loader:
    """Reads and prepares a block. It keeps the blocks that come first, until its room is full.

    Every iteration reads the blocks in one order, so evicting the oldest would never give a hit.
    """

    prepare: Callable[[Rows], Rows]
    room: int  # bytes, in each process
    token: str = field(default_factory=lambda: os.urandom(8).hex())  # its name in other processes

    def pieces(self, block: Block) -> Iterator[Rows]:
        store = current_store.get()
        shelf = store.shelf(self.token)
        if block.number in shelf.blocks:
            yield from shelf.blocks[block.number]
            return
        kept = []
        fits = None
        for piece in block.pieces():
            rows = self.prepare(piece)
            if fits is None:  # the first piece shows the size of a prepared row
                piece_bytes = sum(array.nbytes for array in rows if array is not None)
                fits = store.reserve(shelf, piece_bytes * block.rows // len(rows.values), self.room)
            if fits:
                kept.append(rows)
            yield rows
        if fits:
            shelf.blocks[block.number] = kept

    def release(self) -> None:
        Store.drop(self.token)
