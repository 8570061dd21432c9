"""From INPUT arguments to files: folders, @LIST and FILE::PATH."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fvcli.containers import text
from fvcli.containers.arrays import natural
from fvcli.containers.files import Files
from fvcli.containers.formats import holds_arrays, suffix
from fvcli.containers.source import reading
from fvcli.errors import FvError


class Entry(NamedTuple):
    path: str
    inside: str
    stem: str
    in_folder: bool = False


def split_path(argument: str) -> tuple[str, str]:
    """FILE and PATH from FILE::PATH."""
    path, _, inside = (argument, "", "") if os.path.lexists(argument) else argument.partition("::")
    return path, inside.strip("/")


def read_list(files: Files, path: str) -> list[str]:
    source = files.find(path)
    with reading(source.name):
        if not (lines := text.entries(source)):
            raise FvError("this list is empty", "Put one entry on each line.")
    return lines


def expand(files: Files, arguments: Iterable[str]) -> Iterator[Entry]:
    for argument in arguments:
        listed = argument.startswith("@") and not os.path.lexists(argument)
        for line in read_list(files, argument[1:]) if listed else [argument]:
            if listed and not os.path.lexists(split_path(line)[0]):
                if line.startswith("#"):
                    continue
                line = line.strip('"')  # as a file manager copies a path
            path, inside = split_path(line)
            if os.path.isdir(path):
                yield from (
                    Entry(os.path.join(path, name), inside, _stem(name), True) for name in _folder(path)
                )
            else:
                yield Entry(path, inside, "stdin" if path == "-" else _stem(os.path.basename(path)))


def _stem(name: str) -> str:
    return os.path.splitext(name)[0]


def _folder(folder: str) -> list[str]:
    """The array files under `folder`. Text tables may be labels, so they count only when alone."""
    from fvcli.containers.table import SUFFIXES

    with reading(folder):
        names = sorted(_walk(folder, "", ()), key=natural)
        chosen = [name for name in names if holds_arrays(os.path.join(folder, name))]
        chosen = chosen or [name for name in names if suffix(name) in SUFFIXES]
        if not chosen:
            raise FvError("this folder holds no descriptor files", "Extract descriptors first.")
    return chosen


def _walk(folder: str, prefix: str, above: tuple[str, ...]) -> Iterator[str]:
    real = os.path.realpath(folder)
    for entry in [] if real in above else list(os.scandir(folder)):
        if entry.name.startswith("."):
            continue
        if entry.is_dir():
            yield from _walk(entry.path, f"{prefix}{entry.name}/", (*above, real))
        else:
            yield prefix + entry.name
