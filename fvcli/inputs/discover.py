"""Which arrays of a file are items.

The rule: in a group with an array called `descriptors`, `features` or `descrs`, that one. Elsewhere every
matrix, every member of a list, and whatever may hold numbers but cannot be read. Arrays such as `keypoints`
are companions. The rest is reported; but one that is as wide as the descriptors may be an item too, and then
the error names FILE::PATH.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from fvcli.containers.arrays import OPAQUE, Container, Stored
from fvcli.containers.recorded import is_result, kind_of
from fvcli.containers.table import Table
from fvcli.errors import FvError, listing
from fvcli.inputs.account import Account

DESCRIPTORS = ("descriptors", "features", "descrs")
POINTS = ("keypoints", "coords", "frames")
USED = ("image_size", "offsets", "names", "labels", "groups", "tile_idx")
RESERVED = {*POINTS, *USED, "scores", "global_descriptor"}  # items only where FILE::PATH names them
UNUSED = {"scores", "global_descriptor", "scales", "oris"}  # companions that tell fvcli nothing
# What fvcli, VLFeat, SIDEKIT and the MSR Identity Toolbox call a mixture's parameters.
WEIGHTS = ("weights", "priors", "w")
MEANS = ("means", "mu")
VARIANCES = ("variances", "covariances")
MOST_ITEMS = 10_000_000


@dataclass(slots=True)
class Found:
    """An array that holds one item or many, before its axes are settled."""

    name: str
    stored: Stored
    prefix: str = ""  # goes before the names that the file gives its items
    beside: dict[str, Stored] = field(default_factory=dict)  # by role: `points`, `weights`, or one of USED
    problem: FvError | None = None
    layouts: tuple[str, ...] = ()  # those that may be right, the usual one first
    matlab: bool = False
    is_table: bool = False  # then its reader has chosen the columns
    column_names: tuple[str, ...] = ()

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
    """The arrays at or under the path `inside` of one file. `weights` names the array of row weights."""

    def __init__(self, container: Container, inside: str, weights: str | None) -> None:
        self._container = container
        self._inside = inside
        self._weights = weights
        self._contents = container.contents(inside)
        self._by_glob = "*" in inside and not self._contents
        if self._by_glob:
            self._contents = [stored for stored in container.arrays() if fnmatchcase(stored.key, inside)]
        listed = {stored.key: stored for stored in self._contents}
        self._look_up = container.entry if inside else listed.get
        arrays = [stored for stored in self._contents if stored.may_be_numbers]
        named = self._by_glob or (inside and inside in listed) or container.keys_are_names
        self._chosen = arrays if named and arrays else self._choose(arrays)
        self._variables = {Address.of(stored)[:2] for stored in self._chosen}
        self.sorted_by_name = container.sorted_by_name and len(self._variables) > 1

    def found(self, stem: str, prefix: str, account: Account) -> list[Found]:
        """`stem` names a file's only array, and `prefix` goes before a path inside the file."""
        container = self._container
        variables_in = Counter(group for group, _ in self._variables)
        by_path = len(self._variables) > 1 or (self._inside and not container.holds_only(self._inside))
        about_file: dict[str, Any] = {
            "matlab": container.matlab,
            "is_table": isinstance(container, Table),
            "column_names": container.column_names,
        }
        results = []
        for stored in self._chosen:
            group, variable, member = Address.of(stored)
            if container.keys_are_names:
                name = join(prefix, stored.key)
            else:
                speaks_for_group = variable in DESCRIPTORS and variables_in[group] == 1
                path = group if speaks_for_group else join(group, variable) if by_path else ""
                name = join(join(prefix, path) if path else stem, member)
            beside = {} if container.keys_are_names else self._beside(stored, alone=variables_in[group] == 1)
            results.append(Found(name, stored, prefix, beside, problem=stored.problem, **about_file))
        self._account_for_the_rest(results, account)
        return results

    def _choose(self, arrays: list[Stored]) -> list[Stored]:
        if is_result(self._container) or _is_mixture(arrays):
            remedy = "Give a model with -m, and vectors to kernel, fit-classifier or predict."
            raise FvError(f"it is a {kind_of(self._container) or 'mixture'} file, not descriptors", remedy)
        keys = [stored.key for stored in arrays]
        if {"train", "test", "neighbors"}.issubset(keys):
            raise FvError(f"it is a search benchmark, with {listing(keys)}", "Choose one with FILE::PATH.")
        addresses = {stored.key: Address.of(stored) for stored in arrays}
        main: dict[str, str] = {}  # the variable that holds each group's descriptors, where its name says so
        for variable in reversed(DESCRIPTORS):
            main |= {
                address.group: variable for address in addresses.values() if address.variable == variable
            }

        def may_be_item(stored: Stored) -> bool:
            group, variable, _ = addresses[stored.key]
            if group in main:
                return variable == main[group]
            return not self._is_reserved(variable) or self._inside == join(group, variable)

        candidates = list(filter(may_be_item, arrays))
        chosen = [
            stored for stored in candidates if addresses[stored.key].group in main or self._is_set(stored)
        ]
        if len(arrays) == 1:
            chosen = candidates  # even a single column
        # Keypoints with no descriptors show that extraction has not finished.
        bare = {address.group for address in addresses.values() if address.variable in POINTS}
        bare -= {addresses[stored.key].group for stored in chosen}
        if bare or not chosen:
            held = [s for s in self._container.arrays() if not bare or Address.of(s).group in bare]
            place = min(bare, default="") or self._inside or "it"
            cause = f"{place} has no descriptors; found: {listing(held) or 'no numeric arrays'}"
            raise FvError(cause, "Extract them first, or name them: FILE::PATH.")
        return chosen

    def _is_reserved(self, variable: str) -> bool:
        return variable in RESERVED or variable == self._weights

    def _is_set(self, stored: Stored) -> bool:
        """Whether it has the form of a set of descriptors, or may have."""
        if stored.in_sequence or stored.problem or stored.shape == (0,):
            return True
        setting_or_mask = self._container.matlab and (stored.size == 1 or stored.dtype == bool)
        return len(stored.shape) > 1 and not setting_or_mask

    def _beside(self, stored: Stored, alone: bool) -> dict[str, Stored]:
        """Its companions. Unless it is `alone` in its group, names and labels there need not be its own."""
        address = Address.of(stored)
        weights = "weights" if self._weights and isinstance(self._container, Table) else self._weights
        roles = {"points": POINTS, "weights": (weights,) if weights else ()} | {
            name: (name,) for name in USED
        }
        beside = {}
        for role, variables in roles.items():
            keys = (address.beside(variable) for variable in variables if variable != address.variable)
            if companion := next(filter(None, map(self._look_up, keys)), None):
                beside[role] = companion
        if "offsets" not in beside and len(stored.shape) < 3:
            for role in ("names", "labels", "groups"):
                if role in beside and not (alone and beside[role].size in (1, *stored.shape)):
                    del beside[role]
        return beside

    def _account_for_the_rest(self, results: list[Found], account: Account) -> None:
        """Enter what is not an item in the `account`, or where it may be one, in `results` as a problem."""
        items = {found.stored.key for found in results}
        used = {companion.key for found in results for companion in found.beside.values()}
        width_axis = 0 if self._container.matlab else -1
        widths: dict[str, set[int]] = {}  # of the descriptors in each group
        for stored in self._chosen:
            if len(stored.shape) > 1 and stored.shape[width_axis] > 1:
                widths.setdefault(Address.of(stored).group, set()).add(stored.shape[width_axis])
        named_groups = {group for group, variable in self._variables if variable in DESCRIPTORS}
        all_widths = {width for group in widths.keys() - named_groups for width in widths[group]}
        for stored in self._contents:
            if stored.key in items:
                continue
            group, variable, _ = Address.of(stored)
            is_note = (
                stored.dtype != OPAQUE
                and not stored.problem
                and (stored.size == 1 or not stored.may_be_numbers)
            )
            if group in named_groups:  # a second matrix like the descriptors
                rival = (
                    self._is_set(stored)
                    and len(stored.shape) > 1
                    and stored.shape[width_axis] in widths.get(group, ())
                )
            else:  # a single descriptor that has lost an axis
                rival = len(stored.shape) == 1 and stored.size in all_widths
            if stored.key in used or is_note or (variable in UNUSED and len(stored.shape) < 2):
                account.companions[variable or stored.key] = None
            elif rival and variable not in RESERVED:
                cause = f"its shape is {stored.shape}, as wide as the descriptors, so it may be an item too"
                remedy = (
                    "Name the arrays to read with FILE::PATH, where * matches any. One descriptor is (1, D)."
                )
                results.append(Found(stored.key, stored, problem=FvError(cause, remedy)))
            else:
                account.unread_arrays.append(f"{stored.source.name}::{stored}")


def is_model(container: Container) -> bool:
    return _is_mixture(container.arrays())


def _is_mixture(arrays: list[Stored]) -> bool:
    named = {Address.of(stored).variable.lower(): stored for stored in arrays}
    weights = [named[name] for name in WEIGHTS if name in named]
    # `w` and `mu` could be items' names, but then `w` would be a matrix.
    weighted = any(stored.size in stored.shape for stored in weights)
    has_means = not named.keys().isdisjoint(MEANS) and named.keys().isdisjoint(DESCRIPTORS)
    return has_means and (weighted or not named.keys().isdisjoint(VARIANCES))
