"""Label files: a table of names and labels, or one label a line."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from fvcli.containers import text
from fvcli.containers.arrays import natural
from fvcli.containers.files import Files
from fvcli.containers.source import reading
from fvcli.errors import FvError, listing, located
from fvcli.output.spreadsheet import is_number

LABEL_HEADERS = ("label", "labels", "class", "category", "target")
NAME_HEADERS = ("name", "item", "file", "filename", "file_name", "image", "path", "slide_id", "id")


def sort_labels(labels: Iterable[str]) -> list[str]:
    """Each label once: numbers by value, and text in natural order."""
    unique = set(labels)
    return sorted(
        unique, key=(lambda label: [float(label), label]) if all(map(is_number, unique)) else natural
    )


@dataclass(frozen=True)
class Labels:
    file: str
    by_name: dict[str, str] | None
    in_order: list[str]

    @classmethod
    def read(cls, files: Files, path: str, names: list[str]) -> Labels:
        source, known = files.find(path), set(map(text.composed, names))
        with reading(source.name):
            separator = text.separator(source)
            rows = [(line, list(map(text.composed, row))) for line, row in text.rows(source, separator)]
            named = any(len(row) > 1 and not known.isdisjoint(row) for _, row in rows)
            if named or (separator != " " and any(len(row) > 1 for _, row in rows)):
                return cls(source.name, _table(rows, known, separator), [])
            lines = [text.label(" ".join(row)) for _, row in rows]
            text.require_distinct(lines)
        headers = [at for at, line in enumerate(lines[:5]) if line.casefold() in LABEL_HEADERS]
        # A class can be called "target" too, and then the word comes again.
        start = headers[0] + 1 if headers and lines.count(lines[headers[0]]) == 1 else 0
        return cls(source.name, None, lines[start:])

    def of(self, names: list[str], chosen: list[int], sorted_by_name: bool) -> list[str]:
        """The labels of the `chosen` among all the `names`."""
        with located(self.file):
            if self.by_name is not None:
                names = list(map(text.composed, names))
                if missing := [repr(names[i]) for i in chosen if names[i] not in self.by_name]:
                    theirs = listing(map(repr, self.by_name), most=3) or "none"
                    raise FvError(f"it has no label for {listing(missing)}", f"Add them. It labels {theirs}")
                return [self.by_name[names[i]] for i in chosen]
            remedy = "Give a table of name,label; `fvcli info` shows the names."
            if sorted_by_name:
                raise FvError(
                    "it has no names, and fvcli sorted these items, so its order means nothing", remedy
                )
            if len(self.in_order) != len(names):
                raise FvError(f"it has {len(self.in_order)} labels for {len(names)} items", remedy)
            return [self.in_order[i] for i in chosen]


def _table(rows: list[tuple[int, list[str]]], known: set[str], separator: str) -> dict[str, str]:
    width = max(len(row) for _, row in rows)
    hits = [sum(at < len(row) and row[at] in known for _, row in rows) for at in range(width)]
    name_at, label_at, header = hits.index(max(hits)), None, None
    for _, row in rows[:10]:
        words = [cell.casefold() for cell in row]
        if len(row) > 1 and known.isdisjoint(row) and (found := [w for w in LABEL_HEADERS if w in words]):
            header, label_at = row, words.index(found[0])
            named = [words.index(word) for word in NAME_HEADERS if word in words]
            name_at = next((at for at in named if hits[at]), name_at)
            break
    body = [(line, row) for line, row in rows if row != header and name_at < len(row) and row[name_at]]
    if label_at is None or label_at == name_at:
        ours = [row for _, row in body if row[name_at] in known] or [row for _, row in body]
        others = sorted({at for row in ours for at, cell in enumerate(row) if cell} - {name_at})
        if len(others) != 1:
            remedy = "Use two columns, or head them `name` and `label`."
            remedy += " Quote cells that hold a space." * (separator == " ")
            raise FvError(f"it has {len(others) + 1} columns, and none is headed `label`", remedy)
        label_at = others[0]
    labels: dict[str, str] = {}
    for line, row in body:
        name = row[name_at]
        if name in known and header and len(row) > len(header):
            raise FvError(
                f"line {line} has more cells than the header", "Quote cells that hold the separator."
            )
        if label_at < len(row) and row[label_at]:
            if name in labels:
                raise FvError(f"line {line} repeats the name {name!r}", "Keep one line for each item.")
            labels[name] = text.label(row[label_at])
    text.require_distinct(label for name, label in labels.items() if name in known)
    return labels
