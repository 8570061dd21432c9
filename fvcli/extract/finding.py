"""From IMAGES arguments to named image files."""

from __future__ import annotations

import logging
import os
from collections.abc import Sequence
from typing import NamedTuple

from fvcli.errors import FvError, listing
from fvcli.extract.images import SUFFIXES, holds_image
from fvcli.io.read.arguments import listed
from fvcli.io.read.catalog import printable
from fvcli.io.read.files import Files
from fvcli.io.read.folders import walk
from fvcli.io.source import reading

log = logging.getLogger("fvcli")


class ImageFile(NamedTuple):
    name: str  # the item's
    path: str


def find_images(files: Files, arguments: Sequence[str]) -> list[ImageFile]:
    """Each is named by its path under the deepest folder that holds all the arguments.

    So one folder's images are named by their paths under it, and `ref query` keeps two `1.jpg` apart.
    """
    given = list(listed(files, arguments))
    root = os.path.commonpath(
        [os.path.abspath(path if os.path.isdir(path) else os.path.dirname(path)) for path in given]
    )
    found: dict[str, ImageFile] = {}
    for argument in given:
        for path in _in_folder(argument) if os.path.isdir(argument) else [argument]:
            name = "stdin" if path == "-" else printable(os.path.relpath(path, root))
            if name in found:
                raise FvError(f"{path}: this image is given twice", "Give each image once.")
            found[name] = ImageFile(name, path)
    return list(found.values())


def _in_folder(folder: str) -> list[str]:
    images: list[str] = []
    others: list[str] = []
    with reading(folder):
        for name in walk(folder):
            path = os.path.join(folder, name)
            (images if holds_image(path) else others).append(path)
        if not images:
            raise FvError("this folder holds no images", f"extract reads {', '.join(SUFFIXES)}.")
    if others:
        count = (
            "1 file that is not an image" if len(others) == 1 else f"{len(others)} files that are not images"
        )
        log.warning("left out %s: %s", count, listing(others, most=3))
    return images
