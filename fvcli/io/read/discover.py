"""Which arrays of a file are items.

The rule: in a group with an array called `descriptors`, `features` or the like, that one. Elsewhere every
matrix, every member of a list, and whatever may hold numbers but cannot be read. Arrays such as `keypoints`
are companions. The rest is reported; but one that is as wide as the descriptors may be an item too, and then
the error names FILE::PATH.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from typing import NamedTuple

from fvcli.errors import FvError, listing
from fvcli.io import text
from fvcli.io.arrays import OPAQUE, Container, Stored
from fvcli.io.cells import PATIENT_HEADERS, bare, patient_columns
from fvcli.io.containers import is_result, kind_of
from fvcli.io.formats.table import Table
from fvcli.io.read.folders import Account

DESCRIPTORS = ("descriptors", "features", "descrs", "last_hidden_state")
POINTS = ("keypoints", "coords", "frames")
USED = ("image_size", "offsets", "names", "labels", "groups", "tile_idx")
OWN = ("events", "folds")  # like USED, but only in fvcli's own files: a cytometrist's rows are events too
SUMMARIES = ("global_descriptor", "pooler_output")  # one vector for a whole item
RESERVED = {*POINTS, *USED, *SUMMARIES, "scores"}  # items only where FILE::PATH names them
UNUSED = {"scores", "scales", "oris"}  # companions that tell fvcli nothing
# What fvcli, VLFeat, SIDEKIT and the MSR Identity Toolbox call a mixture's parameters.
WEIGHTS = ("weights", "priors", "w")
MEANS = ("means", "mu")
VARIANCES = ("variances", "covariances")
MAX_ITEMS = 10_000_000


@dataclass(slots=True)
class Found:
    """An array that holds one item or many, before its axes are settled."""

    name: str
    stored: Stored
    prefix: str = ""  # goes before the names that the file gives its items
    beside: dict[str, Stored] = field(
        default_factory=dict
    )  # by role, such as `points`, `weights` or `labels`
    asked: frozenset[str] = frozenset()  # the roles for which the user named a column
    problem: FvError | None = None
    layouts: tuple[str, ...] = ()  # those that may be right, the usual one first
    matlab: bool = False
    is_table: bool = False  # then its reader has chosen the columns
    column_names: tuple[str, ...] = ()
    in_list: tuple[int, int] | None = None  # its place there, and the length of the list
    stem: str = ""  # the name of its file, as items are named after it
    in_subfolder: bool = False  # of a folder that was given

    @property
    def place(self) -> str:
        return f"{self.stored.source.name}, item {self.name!r}"


class Address(NamedTuple):
    """An array's key, taken apart: group/variable/member."""

    group: str
    variable: str
    member: str  # its place in a list, if it is in one

    @classmethod
    def of(cls, stored: Stored) -> Address:
        path, _, member = stored.key.rpartition("/") if stored.in_sequence else (stored.key, "", "")
        group, _, variable = path.rpartition("/")
        return cls(group, variable, member)

    def beside(self, variable: str) -> str:
        return join(self.group, variable, self.member)


def join(*parts: str) -> str:
    return "/".join(filter(None, parts))


class Discovery:
    """Sorts what lies at or under the path `inside` of one file.

    `weights` names the row weights beside each array. `claimed` has, by role, the keys of the arrays in this
    file that --labels and --weights name.
    """

    def __init__(
        self, container: Container, inside: str, weights: str | None, claimed: dict[str, str]
    ) -> None:
        self._container = container
        self._inside = inside
        self._weights = "weights" if weights and isinstance(container, Table) else weights
        self._claimed = claimed
        self._columns = container.source.columns
        self._asked = {text.folded(name) for _, name in self._columns.roles}
        self._used = USED + OWN if kind_of(container) else USED
        self._roles_in: dict[str, dict[str, Stored]] = {}  # by group
        contents = container.contents(inside)
        by_glob = "*" in inside and not contents
        if by_glob:
            contents = [stored for stored in container.arrays() if fnmatchcase(stored.key, inside)]
        self._contents = {stored.key: stored for stored in contents}
        self._addresses = {stored.key: Address.of(stored) for stored in contents}
        arrays = [stored for stored in contents if stored.may_be_numbers]
        named = by_glob or container.keys_are_names or (inside and inside in self._contents)
        self._chosen = arrays if named and arrays else self._choose(arrays)
        self._variables = {self._addresses[stored.key][:2] for stored in self._chosen}  # (group, variable)
        self.sorted_by_name = container.sorted_by_name and len(self._variables) > 1

    def found(self, stem: str, prefix: str, account: Account) -> list[Found]:
        """`stem` names a file's only array, and `prefix` goes before a path inside the file."""
        container = self._container
        variables_in = Counter(group for group, _ in self._variables)
        one_of_several = len(self._variables) > 1 or (self._inside and not container.holds_only(self._inside))
        recorded_names = container.texts("columns") if kind_of(container) else None  # as sample writes them
        results = []
        for stored in self._chosen:
            group, variable, member = self._addresses[stored.key]
            alone = variables_in[group] == 1
            if container.keys_are_names:
                path = stored.key
            elif variable in DESCRIPTORS and alone:
                path = group
            else:
                path = join(group, variable) if one_of_several else ""
            found = Found(
                name=join(join(prefix, path) if path else stem, member),
                stored=stored,
                prefix=prefix,
                beside={} if container.keys_are_names else self._beside(stored, alone),
                problem=stored.problem,
                matlab=container.matlab,
                is_table=isinstance(container, Table),
                column_names=tuple(recorded_names or container.columns_of(stored.key)),
            )
            self._add_columns(found, alone)
            results.append(found)
        return results + self._account_for_the_rest(results, account)

    def _choose(self, arrays: list[Stored]) -> list[Stored]:
        _require_descriptors(self._container, arrays)
        arrays = [stored for stored in arrays if not stored.is_axis and not self._is_column(stored)]
        addresses = [self._addresses[stored.key] for stored in arrays]
        main: dict[str, str] = {}  # the variable with each group's descriptors, where its name says so
        for name in reversed(DESCRIPTORS):
            main |= {address.group: name for address in addresses if address.variable == name}
        chosen = []
        for stored, (group, variable, _) in zip(arrays, addresses, strict=True):
            if group in main:
                is_item = variable == main[group]
            elif (variable in RESERVED or variable == self._weights) and self._inside != join(
                group, variable
            ):
                is_item = False
            else:
                is_item = self._is_set(stored) or len(arrays) == 1  # alone, even a single column is one
            if is_item:
                chosen.append(stored)
        # Keypoints with no descriptors show that extraction has not finished.
        unfinished = {address.group for address in addresses if address.variable in POINTS}
        unfinished -= {self._addresses[stored.key].group for stored in chosen}
        if unfinished or not chosen:
            held = [
                s for s in self._container.arrays() if not unfinished or Address.of(s).group in unfinished
            ]
            place = min(unfinished, default="") or self._inside or "it"
            cause = f"{place} has no descriptors; found: {listing(held) or 'no numeric arrays'}"
            raise FvError(cause, "Extract them first, or name them: FILE::PATH.")
        return chosen

    def _is_column(self, stored: Stored) -> bool:
        """Whether it holds labels, patients or the like. In MATLAB, those are matrices too."""
        variable = self._addresses[stored.key].variable
        named = text.folded(variable) in self._asked or bare(variable) in PATIENT_HEADERS
        return stored.key in self._claimed.values() or (named and stored.size in stored.shape)

    def _add_columns(self, found: Found, alone: bool) -> None:
        """Put beside it the columns that the user named, and the one that says that it names patients."""
        container = self._container
        if isinstance(container, Table):
            roles = container.roles
        elif self._may_have_columns:
            address = self._addresses[found.stored.key]
            if address.group not in self._roles_in:
                self._roles_in[address.group] = self._named_neighbours(join(address.group, address.variable))
            roles = self._roles_in[address.group]
            if address.member.isdecimal():  # of a list, whose columns have a cell for each member
                found.in_list = int(address.member), self._lengths[address[:2]]
                roles = {role: stored for role, stored in roles.items() if role != "weights"}
        else:
            return
        for role, stored in roles.items():
            # An array of patients describes its neighbour only if it has just one, and fits it.
            if role != "patients" or (alone and "groups" not in found.beside):
                found.beside[role] = stored
        found.asked = frozenset(roles) - {"patients", "weights"}

    @cached_property
    def _may_have_columns(self) -> bool:
        """Looking beside each of a million items takes time."""
        variables = {address.variable for address in self._addresses.values()}
        return bool(
            self._inside
            or self._asked
            or self._columns.group_hint
            or self._weights
            or patient_columns(variables)
        )

    @cached_property
    def _lengths(self) -> Counter[tuple[str, str]]:
        """Of each list, by its group and variable."""
        return Counter(address[:2] for address in self._addresses.values())

    def _named_neighbours(self, key: str) -> dict[str, Stored]:
        neighbours = self._container.neighbours(key)
        titles = list(neighbours)
        asked = dict(self._columns.roles)
        for role, name in (("groups", self._columns.group_hint), ("weights", self._weights)):
            asked |= {role: name} if name and text.has_column(name, titles) else {}
        keys = {}
        for role, name in asked.items():
            if not text.has_column(name, titles):
                raise FvError(
                    f"it has nothing called {name!r} beside its descriptors", f"It has {listing(titles, 12)}."
                )
            keys[role] = neighbours.get(name) or neighbours[titles[text.column(name, titles, 0)]]
        patients = [neighbours[titles[at]] for at in patient_columns(titles)]
        patients = [patient for patient in patients if patient not in (key, *keys.values())]
        if patients and "groups" not in keys:
            keys["patients"] = patients[0]
        entries = {role: self._container.entry(key) for role, key in keys.items()}
        for role, entry in entries.items():
            if entry is None and role not in ("patients", "weights"):
                raise FvError(
                    f"its {keys[role]} is not an array", "Name an array with one value for each row or item."
                )
        fits = {role: entry for role, entry in entries.items() if entry}
        return {
            role: entry
            for role, entry in fits.items()
            if role != "patients" or entry.size in (1, *entry.shape)
        }

    def _is_set(self, stored: Stored) -> bool:
        """Whether it has the form of a set of descriptors, or may have."""
        if stored.in_sequence or stored.problem or stored.shape == (0,):
            return True
        setting_or_mask = self._container.matlab and (stored.size == 1 or stored.dtype == bool)
        return len(stored.shape) > 1 and not setting_or_mask

    def _beside(self, stored: Stored, alone: bool) -> dict[str, Stored]:
        """Its companions, by role. Unless it is `alone` in its group, labels there need not be its own."""
        address = self._addresses[stored.key]
        look_up = self._container.entry if self._inside else self._contents.get
        roles = [
            *(("points", name) for name in POINTS),
            ("weights", self._weights),
            *((n, n) for n in self._used),
        ]
        beside: dict[str, Stored] = {}
        for role, variable in roles:
            if variable and variable != address.variable and (companion := look_up(address.beside(variable))):
                beside.setdefault(role, companion)
        if "offsets" in beside or len(stored.shape) > 2 or "items" in dict(self._columns.roles):
            return beside
        # In MATLAB the labels that the user names may show which way the axes run.
        if (
            self._container.matlab
            and not address.member
            and (labels := look_up(self._claimed.get("labels", "")))
        ):
            beside["labels"] = labels
        for role in beside.keys() & {"names", "labels", "groups"}:
            if not alone or beside[role].size not in (1, *stored.shape):
                del beside[role]
        return beside

    def _account_for_the_rest(self, results: list[Found], account: Account) -> list[Found]:
        """Enter in the `account` what is not an item. Returns those that may be, each with its problem."""
        items = {found.stored.key for found in results}
        used = {companion.key for found in results for companion in found.beside.values()}
        used.update(self._claimed.values())
        rivals = []
        for key, stored in self._contents.items():
            if key in items:
                continue
            variable = self._addresses[key].variable
            if (
                key in used
                or _is_note(stored)
                or variable in SUMMARIES
                or (variable in UNUSED and len(stored.shape) < 2)
            ):
                account.companions[variable or key] = None
            elif variable not in RESERVED and self._is_rival(stored):
                cause = f"its shape is {stored.shape}, as wide as the descriptors, so it may be an item too"
                remedy = (
                    "Name the arrays to read with FILE::PATH, where * matches any. One descriptor is (1, D)."
                )
                rivals.append(Found(key, stored, problem=FvError(cause, remedy)))
            else:
                account.unread_arrays.append(f"{stored.source.name}::{stored}")
        return rivals

    def _is_rival(self, stored: Stored) -> bool:
        """Whether it is a second matrix like the one called descriptors, or an item squeezed to (D,)."""
        group, variable, _ = self._addresses[stored.key]
        if any((group, name) in self._variables for name in DESCRIPTORS):
            return (
                len(stored.shape) > 1
                and self._is_set(stored)
                and (group, self._width(stored)) in self._widths
            )
        places = {(group, stored.size), (f"*/{variable}", stored.size)}
        return len(stored.shape) == 1 and not places.isdisjoint(self._widths)

    @cached_property
    def _widths(self) -> set[tuple[str, int]]:
        """The items' widths, each with its group, and again with its variable in any group."""
        widths = set()
        for stored in self._chosen:
            group, variable, _ = self._addresses[stored.key]
            if len(stored.shape) > 1:
                widths |= {(group, self._width(stored)), (f"*/{variable}", self._width(stored))}
        return widths

    def _width(self, stored: Stored) -> int:
        return stored.shape[0 if self._container.matlab else -1]


def _is_note(stored: Stored) -> bool:
    """Text, a single number or an axis: nothing that could be descriptors."""
    if stored.is_axis:
        return True
    return stored.dtype != OPAQUE and not stored.problem and (stored.size == 1 or not stored.may_be_numbers)


def _require_descriptors(container: Container, arrays: list[Stored]) -> None:
    """Some files hold matrices that are known to be something else."""
    if is_result(container) or _is_mixture(arrays):
        remedy = "Give a model with -m, and vectors to kernel, fit-classifier or predict."
        raise FvError(f"it is a {kind_of(container) or 'mixture'} file, not descriptors", remedy)
    keys = [stored.key for stored in arrays]
    if {"train", "test", "neighbors"}.issubset(keys):
        raise FvError(f"it is a search benchmark, with {listing(keys)}", "Choose one with FILE::PATH.")


def is_model(container: Container) -> bool:
    return _is_mixture(container.arrays())


def _is_mixture(arrays: list[Stored]) -> bool:
    named = {Address.of(stored).variable.lower(): stored for stored in arrays}
    weights = [named[name] for name in WEIGHTS if name in named]
    # `w` and `mu` could be items' names, but then `w` would be a matrix.
    weighted = any(stored.size in stored.shape for stored in weights)
    has_means = not named.keys().isdisjoint(MEANS) and named.keys().isdisjoint(DESCRIPTORS)
    return has_means and (weighted or not named.keys().isdisjoint(VARIANCES))
