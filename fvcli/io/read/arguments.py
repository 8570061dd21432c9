"""From INPUT arguments to files: folders, @LIST and FILE::PATH."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fvcli.errors import FvError
from fvcli.io import text
from fvcli.io.read.files import Files
from fvcli.io.read.folders import Account, descriptor_files
from fvcli.io.read.options import split_path
from fvcli.io.source import reading


class Entry(NamedTuple):
    path: str
    inside: str  # the PATH of FILE::PATH
    stem: str  # the name of the item, if the file holds only one
    in_folder: bool = False


def read_list(files: Files, path: str) -> list[str]:
    source = files.find(path)
    with reading(source.name):
        if not (lines := text.entries(source)):
            raise FvError("this list is empty", "Put one entry on each line.")
    return lines


def listed(files: Files, arguments: Iterable[str]) -> Iterator[str]:
    """The arguments, with each @LIST replaced by its lines."""
    for argument in arguments:
        if not argument.startswith("@") or os.path.lexists(argument):
            yield argument
            continue
        for line in read_list(files, argument[1:]):
            if os.path.lexists(split_path(line)[0]):
                yield line
            elif not line.startswith("#"):
                yield line.strip('"')  # as a file manager copies a path


def expand(
    files: Files, arguments: Iterable[str], account: Account | None = None, companions: Iterable[str] = ()
) -> Iterator[Entry]:
    """Each file to read. `companions` are files that options name, which a folder may hold too."""
    real_paths = {os.path.realpath(path) for path in companions}
    for path, inside in map(split_path, listed(files, arguments)):
        if os.path.isdir(path):
            for name in descriptor_files(path, account or Account(), real_paths):
                yield Entry(os.path.join(path, name), inside, _stem(name), in_folder=True)
        else:
            yield Entry(path, inside, "stdin" if path == "-" else _stem(os.path.basename(path)))


def _stem(name: str) -> str:
    return os.path.splitext(name.removesuffix(".gz"))[0]
