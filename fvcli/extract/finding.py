"""From arguments to named image files. Every command asks `are_images`, so this imports no decoder."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fvcli.errors import FvError, listing
from fvcli.extract.options import FORMATS
from fvcli.io.arrays import suffix
from fvcli.io.containers import ARRAY_SUFFIXES, is_result, open_container
from fvcli.io.read.arguments import listed
from fvcli.io.read.files import Files
from fvcli.io.read.folders import walk
from fvcli.io.source import Source, reading
from fvcli.io.text import printable

log = logging.getLogger("fvcli")

SUFFIXES = tuple(ending for endings in FORMATS.values() for ending in endings)
# How each begins. Not TIFF: camera raw files and slides are TIFF inside, and are not meant by accident.
SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|BM....\0\0\0\0|GIF8[79]a|P[1-6]\s+[#\d]|RIFF....WEBP"
    rb"|\0\0\0\x0cjP  |\xff\x4f\xff\x51|....ftypavi[fs]",
    re.DOTALL,
)
SIGNATURE_BYTES = 16


class ImageFile(NamedTuple):
    name: str  # the item's
    path: str


def are_images(files: Files, arguments: Sequence[str]) -> bool:
    """Whether the arguments of a command name images, rather than descriptors or results."""
    kinds: dict[bool, str] = {}
    for path in listed(files, arguments):
        if os.path.isdir(path):
            with reading(path):
                kinds[_is_folder_of_images(path)] = path
        elif path == "-" or (os.path.exists(path) and not os.path.isfile(path)):  # a pipe is read once
            kinds[_has_signature(files.find(path).path)] = path
        else:
            kinds[holds_image(path)] = path
    if len(kinds) > 1:
        cause = f"{kinds[True]} gives images, and {kinds[False]} does not"
        raise FvError(cause, "Give one kind at a time; `fvcli extract` turns images into descriptors.")
    return True in kinds


def _is_folder_of_images(folder: str) -> bool:
    """Descriptors often lie beside their images, and then they are what is meant."""
    images = tables = 0
    for path in _paths(folder):
        if suffix(path) in ARRAY_SUFFIXES:
            if not _is_fvclis(path):
                return False
        elif suffix(path) in (".csv", ".tsv", ".txt"):
            tables += 1
        else:
            images += holds_image(path)
    # One table may be the labels. A table for each image is either descriptors or captions.
    return images > 0 and (tables <= 1 or images > tables)


def _paths(folder: str) -> Iterator[str]:
    return (os.path.join(folder, name) for name in walk(folder))


def _is_fvclis(path: str) -> bool:
    """Whether it is a model or a result, which a folder of images may have come to hold."""
    try:
        with reading(path):
            return os.path.isfile(path) and is_result(open_container(Source.at(path)))
    except FvError:
        return False  # whoever reads it as descriptors reports it


def holds_image(path: str) -> bool:
    """Whether a file is meant as an image, by its suffix or else by its content. A dead link may be one."""
    if os.path.isfile(path):
        return path.lower().endswith(SUFFIXES) or (
            suffix(path) not in ARRAY_SUFFIXES and _has_signature(path)
        )
    return path.lower().endswith(SUFFIXES) and not os.path.exists(path)  # reading a pipe would never end


def _has_signature(path: str) -> bool:
    if not os.access(path, os.R_OK):
        return False
    with reading(path), open(path, "rb") as file:
        file.seek(0)  # on some systems /dev/fd shares the position of a spooled pipe
        return bool(SIGNATURE.match(file.read(SIGNATURE_BYTES)))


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
        for path in _paths(folder):
            (images if holds_image(path) else others).append(path)
        if not images:
            raise FvError("this folder holds no images", f"fvcli reads images in {', '.join(FORMATS)}.")
    if others:
        count = (
            "1 file that is not an image" if len(others) == 1 else f"{len(others)} files that are not images"
        )
        log.warning("left out %s: %s", count, listing(others, most=3))
    return images
