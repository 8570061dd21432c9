"""What an Extraction asks of dense SIFT and of a network."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np

from fvcli.batch import Batch, Rows
from fvcli.extract.images import Prepared, Size
from fvcli.extract.workers import Preparer


class Described(NamedTuple):
    """The descriptors of some images, one image after another."""

    values: Any  # (rows, dims); on a card, a tensor
    keypoints: np.ndarray  # (rows, 2) float32: x and y, in the pixels of the upright originals
    sizes: np.ndarray  # (images, 2): their widths and heights
    counts: list[int]  # their rows

    def as_batch(self) -> Batch:
        # From the rounded keypoints, so that a row falls in the same cell as when it is read from a file.
        positions = self.keypoints / np.repeat(self.sizes.astype(np.float64), self.counts, axis=0)
        return Batch(Rows(self.values, None, positions), np.cumsum([0, *self.counts], dtype=np.int64))

    def as_piece(self) -> dict[str, np.ndarray]:
        """As the descriptors file names them."""
        values = self.values if isinstance(self.values, np.ndarray) else self.values.cpu().numpy()
        return {"descriptors": values, "keypoints": self.keypoints, "image_size": self.sizes}


class Extractor(Protocol):
    """It works in two steps: each image is prepared alone, and then a block of them is finished."""

    origin: dict[str, Any]  # descriptors are comparable only if these are equal
    options: dict[str, Any]  # the rest of what made them
    dims: int
    dtype: np.dtype
    block_images: int  # how many images one task takes
    held_bytes: int
    on_card: bool
    sees_brightness: bool  # if so, the deep images of a collection need one scale

    def task_bytes(self, size: Size, images: int) -> int:
        """What a task needs for some images of this size, beside the memory of decoding one."""

    def rows(self, size: Size) -> int:
        """How many descriptors an image gives. Turning it on its side must not change that."""

    def preparer(self, bits: int | None) -> Preparer:
        """The first step, which decodes the image. It can be sent to another process."""

    def running(self) -> AbstractContextManager[object]:
        """The settings of the whole process under which `finish` is called."""

    def finish(self, images: list[Prepared]) -> Described: ...
