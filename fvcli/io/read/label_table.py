"""Label files: a table with a line for each item, or a list of labels in the items' order."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from fvcli.errors import FvError, listing, located
from fvcli.io import text
from fvcli.io.arrays import Container
from fvcli.io.cells import SIDES, bare, cleaned, column_of, is_flag, patient_columns
from fvcli.io.containers import open_container, read_texts, recognise
from fvcli.io.formats.parquet import Parquet
from fvcli.io.read.files import Files
from fvcli.io.read.lists import LABEL_HEADERS, ItemList, Names, Page, as_listed
from fvcli.io.read.options import LabelOptions, split_path
from fvcli.io.source import reading

log = logging.getLogger("fvcli")
BY_NAME = "Give a table of name,label; `fvcli info` shows the names."


class LabelTable:
    """One file's lines, joined to the items. An item is known by its place among the `names`."""

    def __init__(
        self, file: str, page: Page, names: list[str], keys: list[str] | None, options: LabelOptions
    ) -> None:
        self.file = file
        self._options = options
        self._listed = as_listed(names, keys, page.cells)
        asked = [*options.roles.values(), *filter(None, [options.name_column]), *options.filter_columns]
        self._list = ItemList(page.rows, Names(self._listed), asked)
        taken = [self._list.column(options.label_column)] if options.label_column else self._usual_labels()
        self._name_at = self._list.name_column(options.name_column, taken)
        self._lines = self._lines_of_each_item(by_key=self._listed is keys)

    @property
    def examples(self) -> str:
        return listing((repr(row.cell(self._name_at)) for row in self._list.body), most=3) or "none"

    def lists(self, place: int) -> bool:
        return self._listed[place] in self._lines

    def cells(self, column: str, places: list[int]) -> list[str]:
        """As they stand in a `column` that the user named."""
        with located(self.file):
            return self._cells(self._list.column(column), places)

    def columns(self, places: list[int]) -> dict[str, list[str]]:
        """The item table's columns for some items that it lists."""
        with located(self.file):
            roles = self._roles
            columns = {
                column_of(role): cleaned(role, self._cells(at, places), self._options.exact_labels)
                for role, at in roles.items()
            }
        return columns

    @property
    def group_title(self) -> str:
        return self._list.title(self._roles["groups"])

    def unused_columns(self, places: list[int]) -> Iterator[tuple[str, list[str]]]:
        used = {self._name_at, *self._roles.values()}
        rows = [self._lines[self._listed[place]][0] for place in places]
        for at in sorted(set(range(self._list.width)) - used):
            yield self._list.title(at), [row.cell(at) for row in rows]

    def _cells(self, column: int, places: list[int]) -> list[str]:
        cells = []
        for place in places:
            first, *others = self._lines[self._listed[place]]
            for other in others:
                if text.label(other.cell(column)) != text.label(first.cell(column)):
                    cause = f"lines {first.line} and {other.line} list {self._listed[place]!r}, and differ"
                    raise FvError(f"{cause} in {self._list.title(column)}", "Keep one line for each key.")
            cells.append(first.cell(column))
        return cells

    def _all_cells(self, column: int) -> set[str]:
        return {row.cell(column) for row in self._list.body}

    @cached_property
    def _roles(self) -> dict[str, int]:
        """The column for each of the labels, groups and so on that it has."""
        roles = {role: self._list.column(name) for role, name in self._options.roles.items()}
        if "labels" not in roles:
            roles |= self._label_column(taken=set(roles.values()))
        patients = [
            at
            for at in patient_columns(self._list.header)
            if at != roles.get("labels") and not is_flag(self._list.title(at), self._all_cells(at))
        ]
        if patients and self._options.groups is None:
            roles["groups"] = patients[0]
        return roles

    def _usual_labels(self) -> list[int]:
        """A column headed `label` is taken at its word. The other usual titles are rivals."""
        words = list(map(text.folded, self._list.header))
        usual = [at for at, word in enumerate(words) if word in LABEL_HEADERS]
        return [at for at in usual if words[at] == "label"] or usual

    def _label_column(self, taken: set[int]) -> dict[str, int]:
        """Under a usual title, or else the only other column. A table of just groups or folds has none."""
        remedy = "Name the labels' column with --label-column."
        rows = [lines[0] for lines in self._lines.values()] or self._list.body
        if usual := [at for at in self._usual_labels() if at not in taken]:
            if any(row.cell(at) != row.cell(usual[0]) for at in usual[1:] for row in rows):
                raise FvError(
                    f"{' and '.join(map(self._list.title, usual))} could each be the labels", remedy
                )
            return {"labels": usual[0]}
        filled = {at for row in rows for at, cell in enumerate(row.cells) if cell}
        sides = {at for at in filled if set(map(str.casefold, self._all_cells(at))) <= {"", *SIDES}}
        others = filled - taken - sides - {self._name_at}
        patients = set(patient_columns(self._list.header))
        # With no other column, `subject` may well be what a picture shows.
        others = others - patients or {at for at in others if not bare(self._list.title(at)).endswith("id")}
        filters = {self._list.column(name) for name in self._options.filter_columns if self._list.has(name)}
        others = others - filters or others
        if len(others) == 1:
            return {"labels": others.pop()}
        if not others and (taken or patients or sides):
            return {}
        cause = f"it has {len(filled)} columns, and none is headed `label`"
        if filters:  # it may be given only to select by
            log.warning("%s gives no labels: %s. %s", self.file, cause, remedy)
            return {}
        raise FvError(cause, f"{remedy} Quote cells that hold the separator.")

    def _lines_of_each_item(self, by_key: bool) -> dict[str, list[text.Row]]:
        """A key may stand on several lines, such as a patient on one for each slide."""
        header = self._list.header
        lines: dict[str, list[text.Row]] = {}
        for row in self._list.body:
            for name in self._list.names.named_by(row.cell(self._name_at)):
                if name in lines and not by_key:
                    cause = f"line {row.line} repeats the name {name!r}"
                    raise FvError(cause, "Keep one line for each item.")
                if header and len(row.cells) > len(header):
                    cause = f"line {row.line} has more cells than the header"
                    raise FvError(cause, "Quote cells that hold the separator.")
                lines.setdefault(name, []).append(row)
        return lines


@dataclass(frozen=True)
class LabelList:
    """Labels with no names. In text, an empty line may be a missing label or only a gap."""

    file: str
    lines: list[str]
    is_text: bool = False
    may_have_header: bool = False  # the first line is a word that does not come again

    @classmethod
    def of(cls, file: str, page: Page, column: str | None) -> LabelList:
        lines = [""] * len(page.lines)
        for row in page.rows:
            lines[row.line - 1] = " ".join(row.cells)
        titles = [text.folded(column)] if column else LABEL_HEADERS
        for row in page.rows[:5]:
            word = lines[row.line - 1]
            # A class can be called "target" too, and then the word comes again.
            if text.folded(word) in titles and lines.count(word) == 1:
                return cls(file, lines[row.line :], is_text=True)
        if column:
            raise FvError(f"it has no column {column!r}", BY_NAME)
        first = next(filter(None, lines), "0")
        return cls(
            file, lines, is_text=True, may_have_header=lines.count(first) == 1 and not text.is_number(first)
        )

    def fitting(self, count: int) -> list[str] | None:
        """The labels of `count` things, if it has that many."""
        filled = [line for line in self.lines if line] if self.is_text else self.lines
        places = [place for place, line in enumerate(self.lines) if line] or [0]
        # Empty lines at the end may or may not count.
        below_first = range(places[-1] - places[0], len(self.lines) - places[0])
        if self.may_have_header and count in below_first:
            cause = f"{self.file}: its first line, {filled[0]!r}, could be a header or a label"
            raise FvError(
                cause, f"If it is a header, give --label-column {filled[0]}. If not, remove the empty lines."
            )
        readings = (filled, self.lines, self.lines[: places[-1] + 1])
        return next((labels for labels in readings if len(labels) == count), None)

    def of_items(self, count: int, sorted_by_name: bool) -> list[str]:
        if sorted_by_name:
            cause = f"{self.file}: it has no names, and fvcli sorted these items, so its order means nothing"
            raise FvError(cause, BY_NAME)
        labels = self.fitting(count)
        if labels is None:
            raise FvError(
                f"{self.file}: it has {sum(map(bool, self.lines))} labels for {count} items", BY_NAME
            )
        return labels


def read_label_file(
    files: Files, argument: str, names: list[str], keys: list[str] | None, options: LabelOptions
) -> LabelTable | LabelList:
    path, inside = split_path(argument)
    source = files.find(path)
    with reading(source.name):
        if recognise(source) not in (None, Parquet):
            if options.label_column or options.name_column:
                raise FvError("it has no columns to choose from", "Name an array with FILE::PATH.")
            return LabelList(source.name, _array_of_labels(open_container(source), inside))
        listed = [*names, *(keys or ())]
        page = Page.read(source, inside, listed)
        if page.is_table(listed):
            return LabelTable(source.name, page, names, keys, options)
        return LabelList.of(source.name, page, None if options.label_column == "0" else options.label_column)


def _array_of_labels(container: Container, inside: str) -> list[str]:
    contents = container.contents(inside)
    contents = [stored for stored in contents if stored.key == "labels"] or contents
    if len(contents) != 1 or contents[0].size not in contents[0].shape:
        held = listing(contents or container.contents())
        cause = f"it is not one list of labels, but {container.description} with {held}"
        raise FvError(cause, "Give a table, or name an array with one label for each item: FILE::PATH.")
    return read_texts(container, contents[0].key) or []
