"""Tables of named columns in any format: which column holds what, and the copy in TMPDIR that is read."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import cache, lru_cache

import numpy as np

from fvcli.errors import FvError
from fvcli.io import text
from fvcli.io.arrays import TEXT, Coded, Container, Index, Stored, read_plain
from fvcli.io.cells import patient_columns
from fvcli.io.source import Columns, Source, Spool

Piece = tuple[np.ndarray, list[Coded]]  # some rows: their numbers, and their cells in each column of text
EDGE_COLUMNS = 8  # an identifier stands among the first or the last columns
PIECE_ROWS = 1 << 12


class Plan:
    """What each column is for. Those `aside`, such as row names, are values only if the user names them."""

    def __init__(self, names: list[str], width: int, asked: Columns, aside: Iterable[int] = ()) -> None:
        self.names = names
        self.roles = {role: text.column(name, names, width) for role, name in asked.roles}
        if asked.group_hint and text.has_column(asked.group_hint, names):
            self.roles["groups"] = text.column(asked.group_hint, names, width)
        # A patient's number is no feature: the model would learn who is who.
        patients = [at for at in patient_columns(names) if at not in self.roles.values()]
        if patients and "groups" not in self.roles:
            self.roles["patients"] = patients[0]
        weight_at = [] if asked.weight is None else [text.column(asked.weight, names, width)]
        taken = {*aside, *self.roles.values(), *patients, *weight_at}
        self.values_at = text.columns(asked.values, names, width) or [
            at for at in range(width) if at not in taken
        ]
        if not self.values_at:
            raise FvError("no column is left for the values", "Check --label-column and --weights.")
        self.numbers_at = self.values_at + weight_at  # any weights are last
        self.texts_at = list(self.roles.values())
        self.unused_at = sorted(set(range(width)) - {*self.numbers_at, *self.texts_at})
        # Columns that are numbered, in the file or by the user, are matched by their places.
        by_place = any(text.is_place(name, names) for name in asked.values)
        chosen = [names[at] for at in self.values_at] if names and not by_place else []
        self.column_names = () if all(map(str.isdecimal, chosen)) else tuple(chosen)

    def title(self, at: int) -> str:
        return self.names[at] if at < len(self.names) and self.names[at] else str(at)


@cache
def shared_spool() -> Spool:
    """One for all tables, since a job may have more of them than it can hold files open."""
    return Spool("tables")


@lru_cache(maxsize=16)
def _shared(names: tuple[str, ...]) -> tuple[str, ...]:
    """One copy of a header, however many tables have it."""
    return names


class Table(Container):
    """It holds `descriptors` and perhaps `weights`. A format reads its file once, into `fill`."""

    fixed_axes = True

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self.roles: dict[str, Stored] = {}  # the columns of labels, groups and so on
        self._coded: dict[str, Coded] = {}

    def fill(self, plan: Plan, pieces: Iterable[Piece], dtype: np.dtype) -> None:
        self._plan = plan
        self.column_names = _shared(plan.column_names)
        self._spool = shared_spool()
        offset = self._spool.size
        rows = 0
        width = len(plan.numbers_at)
        texts = []
        for numbers, cells in pieces:
            self._spool.write(np.ascontiguousarray(numbers, dtype).reshape(-1).view(np.uint8).data)
            rows += len(numbers)
            width = numbers.shape[1]  # a column of lists gives several values
            texts.append(cells)
        for i, (role, at) in enumerate(plan.roles.items()):
            self._coded[plan.title(at)] = Coded.join([cells[i] for cells in texts])
            self.roles[role] = Stored(self.source, plan.title(at), (rows,), TEXT)
        weighted = self.source.columns.weight is not None
        self._copy = Stored(self._spool.source, "", (rows, width), dtype, offset)
        self.add("descriptors", (rows, width - weighted), dtype)
        if weighted:
            self.add("weights", (rows, 1), dtype)

    def note(self, what: str) -> None:
        """List something that is known, and is not values."""
        self.add_texts(what, [])

    def read(self, stored: Stored, index: Index) -> np.ndarray:
        rows = read_plain(self._copy, (index[0], self._copy.whole[1]))
        return rows[:, -1:] if stored.key == "weights" else rows[:, index[1]]

    def coded(self, key: str) -> Coded | None:
        return self._coded[key]

    def cells(self, columns: list[int], rows: Sequence[int]) -> list[list[str]]:
        """Read the file again, for some `columns` that were not kept, at some rising `rows`."""
        raise NotImplementedError

    def identifiers(self, rows: np.ndarray) -> Iterator[tuple[str, list[str]]]:
        """The columns that might name groups, each with its title and its cells at some rising `rows`."""
        plan = self._plan
        if plan.unused_at:
            yield from zip(
                map(plan.title, plan.unused_at), self.cells(plan.unused_at, rows.tolist()), strict=True
            )
        if self._copy.shape[1] != len(plan.numbers_at):
            return
        places = range(len(plan.values_at))
        edges = sorted({*places[:EDGE_COLUMNS], *places[-EDGE_COLUMNS:]})
        parts = []
        for start in range(0, self._copy.shape[0], PIECE_ROWS):
            stop = min(start + PIECE_ROWS, self._copy.shape[0])
            wanted = rows[slice(*np.searchsorted(rows, [start, stop]))] - start
            parts.append(
                read_plain(self._copy, (slice(start, stop), self._copy.whole[1]))[np.ix_(wanted, edges)]
            )
        for place, values in zip(edges, np.concatenate(parts).T, strict=True):
            # A good feature goes with the label too. What marks an identifier is that its rows lie together.
            together = np.count_nonzero(np.diff(values)) + 1 == len(np.unique(values))
            if together and (values == np.floor(values)).all():
                yield plan.title(plan.values_at[place]), list(map(text.of_value, values.tolist()))
