"""What extract asks of dense SIFT and of a network."""

from __future__ import annotations

from typing import Any, NamedTuple, Protocol

import numpy as np
from PIL import Image

Size = tuple[int, int]  # width and height


class Features(NamedTuple):
    descriptors: np.ndarray  # (rows, dims)
    centres: np.ndarray  # (rows, 2): x and y, as shares of the image's width and height


class Extractor(Protocol):
    origin: dict[str, Any]  # descriptors are comparable only if these are equal
    options: dict[str, Any]  # the rest of what made them
    dims: int
    dtype: np.dtype
    block_images: int  # how many images one task takes
    held_bytes: int

    def task_bytes(self, size: Size) -> int:
        """The memory of a task on images of this size, beside that of decoding one."""

    def rows(self, size: Size) -> int:
        """How many descriptors an image gives. Turning it on its side must not change that."""

    def prepare(self, image: Image.Image) -> np.ndarray:
        """The pixels that `describe` needs, which are seldom as many as the image has."""

    def describe(self, images: list[np.ndarray]) -> list[Features]: ...
