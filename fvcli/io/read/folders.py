"""Which files of a folder are read, and the account of whatever in an input is not.

The rule: every file of arrays, or with none of those every text or Parquet table. fvcli's own outputs are
companions, and the rest is reported. It is an error if most of what could hold descriptors cannot be read.
"""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from fvcli.errors import FvError, listing
from fvcli.io import foreign
from fvcli.io.arrays import natural, suffix
from fvcli.io.containers import ARRAY_SUFFIXES, is_result, open_container, recognise
from fvcli.io.formats import text_table
from fvcli.io.formats.kaldi import Scp
from fvcli.io.formats.parquet import Parquet
from fvcli.io.source import Source, reading

log = logging.getLogger("fvcli")
# What descriptors are made from, and what people keep beside them.
NOT_DESCRIPTORS = re.compile(
    r"|\.(jpe?g|png|bmp|gif|tiff?|webp|p[gp]m|heic|svs|ndpi|mrxs|wav|flac|mp[34]|ogg|sph|avi"
    r"|[ct]sv|parquet|xls[xm]?|ods|wsp|txt|md|pdf|log|out|err|(geo)?json|xml|py|sh|m|scp|db-wal|db-shm)"
)
SET_ASIDE = re.compile(r"\.~\d+~$")  # an earlier file that an output took the place of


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
        if entry.name.startswith(".") or SET_ASIDE.search(entry.name):
            continue
        if entry.is_dir():
            yield from _walk(entry.path, f"{prefix}{entry.name}/", (*above, real))
        else:
            yield prefix + entry.name


def descriptor_files(folder: str, account: Account, companions: set[str]) -> list[str]:
    """The paths from `folder` of the files to read. `companions` are the real paths that options name."""
    with reading(folder):
        if foreign.is_zarr(folder):
            raise foreign.ZARR.error()
        paths = {name: os.path.join(folder, name) for name in walk(folder)}
    for name in [name for name, path in paths.items() if companions and os.path.realpath(path) in companions]:
        account.companions[paths.pop(name)] = None
    tables = {name for name in paths if text_table.has_suffix(name) or suffix(name) in Parquet.suffixes}
    chosen = [name for name, path in paths.items() if name not in tables and _holds_arrays(path)]
    if tables and all(_is_result(paths[name]) for name in chosen):
        chosen += [name for name in paths if name in tables]
    elif tables:  # Kaldi's archives may be called .txt
        with_arrays = {
            *chosen,
            *(name for name in tables if suffix(name) == ".txt" and _holds_arrays(paths[name])),
        }
        chosen = [name for name in paths if name in with_arrays]
    taken = set(chosen)
    unread = [path for name, path in paths.items() if name not in taken]
    suspects = [path for path in unread if not NOT_DESCRIPTORS.fullmatch(suffix(path))]
    known = [(path, format) for path in unread if (format := _foreign_format(path))]
    if len(known) > len(chosen) and all(map(text_table.has_suffix, chosen)):
        raise known[0][1].error(f"{folder}: its files, such as {known[0][0]}, are")
    if len(suspects) > max(len(chosen), 1):
        cause = (
            f"{folder}: {len(suspects)} files are not in a format that fvcli reads: {listing(suspects, 3)}"
        )
        raise FvError(cause, f"{foreign.READABLE} Or name only the files that you mean.")
    if not chosen:
        raise FvError(f"{folder}: this folder holds no descriptor files", "Make them with `fvcli extract`.")
    _require_one_copy(folder, chosen)
    account.unread_files += unread
    return chosen


def _foreign_format(path: str) -> foreign.Format | None:
    """Zarr keeps an array in a folder of nameless files."""
    return foreign.ZARR if ".zarr/" in path else foreign.by_suffix(path)


def _require_one_copy(folder: str, names: list[str]) -> None:
    """CLAM saves each slide twice, in h5_files and in pt_files. Both copies would count as items."""
    first_of: dict[str, str] = {}
    pairs = []
    for name in names:
        first = first_of.setdefault(os.path.splitext(os.path.basename(name))[0], name)
        pairs += [(first, name)] if suffix(first) != suffix(name) else []
    in_clam = any("h5_files/" in first and "pt_files/" in second for first, second in pairs)
    if in_clam or (len(pairs) > 1 and 3 * len(pairs) > len(names)):
        first, second = pairs[0]
        cause = f"{folder}: it holds its items in two formats, such as {first} and {second}"
        one = os.path.join(folder, os.path.dirname(first), f"*{suffix(first)}")
        raise FvError(cause, f"Give one of them: {one}. If they are different items, give both in that way.")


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
