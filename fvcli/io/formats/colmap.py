"""COLMAP's SQLite database, opened read-only: each image's descriptors, keypoints and size."""

from __future__ import annotations

import os
import sqlite3
import threading
import weakref
from typing import Any
from urllib.parse import quote

import numpy as np

from fvcli.errors import FvError
from fvcli.io.arrays import OPAQUE, Container, Index, Stored, natural
from fvcli.io.source import Source, corrupt

TABLES = {"images", "cameras", "descriptors", "keypoints"}
SIFT = 0  # the `type` of descriptors that are bytes. Learned ones are float32, and `cols` counts their bytes


class Colmap(Container):
    description = "COLMAP database"
    fixed_axes = True

    @staticmethod
    def recognises(head: bytes, source: Source) -> bool:
        return head.startswith(b"SQLite format 3\0")

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        if source.spooled:
            raise FvError("it is a database, which cannot be read from a pipe", "Give it by its path.")
        # Even to read, SQLite leaves files beside the database unless told that it is immutable. But then it
        # would miss what COLMAP has so far written only to its log.
        log = f"{os.path.realpath(source.path)}-wal"
        if os.path.exists(log) and os.path.getsize(log):
            self.linked.add(log)
        address = f"file:{quote(os.fsencode(source.path))}?{'mode=ro' if self.linked else 'immutable=1'}"
        self._database = sqlite3.connect(address, uri=True, check_same_thread=False)
        weakref.finalize(self, self._database.close)
        self._lock = threading.Lock()
        self._places: dict[str, tuple[str, int]] = {}  # each key's table and image
        self._sizes: dict[int, tuple[int, int]] = {}
        self._list_images()

    def _query(self, statement: str, *values: object) -> list[Any]:
        try:
            with self._lock:
                return self._database.execute(statement, values).fetchall()
        except sqlite3.Error as error:
            raise corrupt(error) from error

    def _list_images(self) -> None:
        if not TABLES.issubset(
            name for (name,) in self._query("SELECT name FROM sqlite_master WHERE type='table'")
        ):
            raise FvError("it is a database, but not COLMAP's, so not a format that fvcli reads")
        typed = self._query("SELECT 1 FROM pragma_table_info('descriptors') WHERE name = 'type'")
        images = self._query(
            f"SELECT name, image_id, width, height, {'d.type' if typed else SIFT}, "
            "d.rows, d.cols, k.rows, k.cols FROM images LEFT JOIN cameras USING (camera_id) "
            "LEFT JOIN descriptors d USING (image_id) LEFT JOIN keypoints k USING (image_id)"
        )
        for name, image, *numbers in sorted(images, key=lambda row: natural(str(row[0]))):
            if not all(number is None or isinstance(number, int) for number in numbers):
                raise corrupt(f"a size of {name} is not a number")
            width, height, kind, rows, row_bytes, points, point_values = numbers
            if rows is None:
                problem = FvError("the database has no descriptors for it", "Run COLMAP's feature_extractor.")
                self.add(f"{name}/descriptors", (), OPAQUE, problem=problem)
                continue
            dtype = np.dtype("<f4" if kind > SIFT else "u1")
            self._add(name, "descriptors", image, (rows, row_bytes // dtype.itemsize), dtype)
            if points is not None:
                self._add(name, "keypoints", image, (points, point_values), np.dtype("<f4"))
            if width and height:
                self._sizes[image] = (width, height)
                self._add(name, "image_size", image, (2,), np.dtype("i8"))

    def _add(self, name: str, table: str, image: int, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self.add(f"{name}/{table}", shape, dtype)
        self._places[f"{name}/{table}"] = (table, image)

    def read(self, stored: Stored, index: Index) -> np.ndarray:
        table, image = self._places[stored.key]
        if table == "image_size":
            return np.array(self._sizes[image])[index]
        rows = self._query(f"SELECT data FROM {table} WHERE image_id = ?", image)
        data = rows[0][0] if rows else None
        if not isinstance(data, bytes) or len(data) != stored.size * stored.dtype.itemsize:
            raise corrupt(f"its {table} do not fill the shape {stored.shape}")
        return np.frombuffer(data, stored.dtype).reshape(stored.shape)[index].copy()
