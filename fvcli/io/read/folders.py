"""Which files of a folder are read, and the account of whatever in an input is not.

The rule: every file of arrays, or with none of those every text table. fvcli's own outputs are companions,
and the rest is reported. If most of what could hold descriptors cannot be read, that is an error.
"""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from fvcli.errors import FvError, listing
from fvcli.io.arrays import natural, suffix
from fvcli.io.containers import ARRAY_SUFFIXES, READABLE, is_result, open_container, recognise
from fvcli.io.formats import table
from fvcli.io.formats.kaldi import Scp
from fvcli.io.source import Source, reading

log = logging.getLogger("fvcli")
# What descriptors are made from, and what people keep beside them.
NOT_DESCRIPTORS = re.compile(
    r"|\.(jpe?g|png|bmp|gif|tiff?|webp|p[gp]m|heic|svs|ndpi|mrxs|wav|flac|mp[34]|ogg|sph|avi"
    r"|[ct]sv|txt|md|pdf|log|out|err|(geo)?json|xml|py|sh|m|scp|db-wal|db-shm)"
)


@dataclass
class Account:
    # Known for what they are: keypoints, labels, notes, fvcli's own outputs. An ordered set of their names.
    companions: dict[str, None] = field(default_factory=dict)
    unread_files: list[str] = field(default_factory=list)
    unread_arrays: list[str] = field(default_factory=list)

    def report(self) -> None:
        for noun, unread in {"file": self.unread_files, "array": self.unread_arrays}.items():
            if unread:
                count = f"1 {noun} is" if len(unread) == 1 else f"{len(unread)} {noun}s are"
                log.warning("%s not read: %s", count, listing(unread, most=3))


def walk(folder: str) -> list[str]:
    """The path from `folder` of every file under it that is not hidden, in natural order."""
    return sorted(_walk(folder, prefix="", above=()), key=natural)


def _walk(folder: str, prefix: str, above: tuple[str, ...]) -> Iterator[str]:
    real = os.path.realpath(folder)
    for entry in [] if real in above else list(os.scandir(folder)):  # a link may lead in a circle
        if entry.name.startswith("."):
            continue
        if entry.is_dir():
            yield from _walk(entry.path, f"{prefix}{entry.name}/", (*above, real))
        else:
            yield prefix + entry.name


def descriptor_files(folder: str, account: Account, companions: set[str]) -> list[str]:
    """The paths from `folder` of the files to read. `companions` are the real paths that options name."""
    with reading(folder):
        paths = {name: os.path.join(folder, name) for name in walk(folder)}
    for name in [name for name, path in paths.items() if companions and os.path.realpath(path) in companions]:
        account.companions[paths.pop(name)] = None
    chosen = [name for name, path in paths.items() if _holds_arrays(path)]
    tables = [name for name in paths if table.has_suffix(name)]
    if tables and all(_is_result(paths[name]) for name in chosen):
        chosen += tables
    taken = set(chosen)
    unread = [path for name, path in paths.items() if name not in taken]
    suspects = [path for path in unread if not NOT_DESCRIPTORS.fullmatch(suffix(path))]
    if len(suspects) > max(len(chosen), 1):
        cause = (
            f"{folder}: {len(suspects)} files are not in a format that fvcli reads: {listing(suspects, 3)}"
        )
        raise FvError(cause, f"{READABLE} Or name only the files that you mean.")
    if not chosen:
        raise FvError(f"{folder}: this folder holds no descriptor files", "Make them with `fvcli extract`.")
    account.unread_files += unread
    return chosen


def _holds_arrays(path: str) -> bool:
    """A script file is left out, since it would bring its archives a second time."""
    with reading(path):
        return suffix(path) in ARRAY_SUFFIXES or (
            os.path.isfile(path) and recognise(Source.at(path)) not in (None, Scp)
        )


def _is_result(path: str) -> bool:
    try:
        with reading(path):
            return is_result(open_container(Source.at(path)))
    except FvError:
        return False  # it is reported when its turn comes to be read
