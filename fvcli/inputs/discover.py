"""The one place that decides which arrays of a file are items, and which way their axes run."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fvcli.containers.arrays import Container, Stored
from fvcli.containers.formats import read, read_texts
from fvcli.errors import FvError, listing, located
from fvcli.inputs.items import Fields, Item, View

DESCRIPTORS = ("descriptors", "features", "descrs")
POINTS = ("keypoints", "coords", "frames")
BESIDE = {*POINTS, "scores", "image_size", "offsets", "labels", "groups", "names", "global_descriptor"}
MOST_DIMS, MOST_ITEMS = 1 << 16, 10_000_000
PICK_ONE = "Choose one with FILE::PATH."


class Skipped(NamedTuple):
    name: str
    error: FvError


@dataclass(frozen=True)
class Reading:
    """What the user said about the arrays."""

    layout: str | None = None
    drop_rows: int = 0
    weights: str | Stored | None = None  # the name of a dataset beside the descriptors, or a file's array


@dataclass
class Found:
    items: list[Item] = field(default_factory=list)
    broken: list[Skipped] = field(default_factory=list)
    sorted_by_name: bool = False
    # Square arrays beside keypoints could run either way: the other items of the job decide.
    undecided: list[Item] = field(default_factory=list)
    evidence: set[str] = field(default_factory=set)


class Address(NamedTuple):
    """An array's key, taken apart: group/variable/cell."""

    group: str
    variable: str
    cell: str

    @classmethod
    def of(cls, stored: Stored) -> Address:
        path, _, cell = stored.key.rpartition("/") if stored.in_sequence else (stored.key, "", "")
        group, _, variable = path.rpartition("/")
        return cls(group, variable, cell)

    def beside(self, variable: str) -> str:
        return join(self.group, variable, self.cell)


def join(*parts: str) -> str:
    return "/".join(filter(None, parts))


def discover(container: Container, inside: str, stem: str, prefix: str, reading: Reading) -> Found:
    """The items at or under `inside`. `stem` names a file's only array; `prefix` precedes inner paths."""
    arrays = container.arrays(inside)
    chosen = _choose(container, arrays, inside, reading)
    variables = {address[:2] for address in map(Address.of, chosen)}
    found = Found(sorted_by_name=container.sorted_by_name and len(variables) > 1)
    listed = {stored.key: stored for stored in arrays}
    lookup = _Siblings(container, listed if not inside else None)
    for stored in chosen:
        address = Address.of(stored)
        if address.variable in DESCRIPTORS:
            path = address.group
        else:
            path = (
                join(*address[:2])
                if len(variables) > 1 or (inside and not container.holds_only(inside))
                else ""
            )
        name = join(join(prefix, path) if path else stem, address.cell)
        try:
            with located(f"{container.source.name}, item {name!r}"):
                found.items += _items(lookup, stored, name, prefix, reading, found)
        except FvError as error:
            found.broken.append(Skipped(name, error))
    return found


def is_model(container: Container) -> bool:
    return bool(container.array("means") and (container.array("variances") or container.array("covariances")))


def _choose(container: Container, arrays: list[Stored], inside: str, reading: Reading) -> list[Stored]:
    keys = {stored.key for stored in arrays}
    if inside in keys:
        return arrays
    kind = container.attributes.get("fvcli_kind")
    if kind not in (None, "descriptors") or is_model(container):
        remedy = "Give a model with -m, and vectors to kernel, fit-classifier or predict."
        raise FvError(f"it is a {kind or 'mixture'} file, not descriptors", remedy)
    if {"train", "test", "neighbors"} <= keys:
        raise FvError(f"it is a search benchmark, with {listing(sorted(keys))}", PICK_ONE)
    addresses = [Address.of(stored) for stored in arrays]
    main: dict[str, str] = {}
    for variable in reversed(DESCRIPTORS):
        main |= {address.group: variable for address in addresses if address.variable == variable}
    chosen, bare = [], set()
    for stored, address in zip(arrays, addresses, strict=True):
        if address.group in main:
            chosen += [stored] * (address.variable == main[address.group])
        elif (address.variable in BESIDE or address.variable == reading.weights) and not inside.endswith(
            address.variable
        ):
            bare |= {address.group} if address.variable in POINTS else set()
        elif stored.in_sequence or stored.shape == (0,) or _is_matrix(stored, container) or keys == {""}:
            chosen.append(stored)
    if not chosen and len(arrays) == 1 and addresses[0].variable not in BESIDE:
        return arrays
    bare -= {Address.of(stored).group for stored in chosen}
    if bare or not chosen:
        place = min(bare, default="") or inside or "it"
        held = [s for s in container.arrays() if not bare or Address.of(s).group in bare]
        there = listing(f"{stored.key} {stored.shape}" for stored in held) or "no numeric arrays"
        raise FvError(
            f"{place} has no descriptors; found: {there}", "Extract them first, or name them: FILE::PATH."
        )
    return chosen


def _is_matrix(stored: Stored, container: Container) -> bool:
    """MATLAB stores even a scalar as a matrix."""
    return len(stored.shape) > 1 and not (container.matlab and stored.size == 1)


@dataclass
class _Siblings:
    container: Container
    listed: dict[str, Stored] | None  # every array of the file, when they were listed anyway

    def get(self, stored: Stored, *variables: str) -> Stored | None:
        look = self.container.array if self.listed is None else self.listed.get
        address = Address.of(stored)
        keys = (address.beside(variable) for variable in variables if variable != address.variable)
        return next(filter(None, map(look, keys)), None)


def _items(
    siblings: _Siblings, stored: Stored, name: str, prefix: str, reading: Reading, found: Found
) -> list[Item]:
    if stored.problem:
        raise stored.problem
    container, address = siblings.container, Address.of(stored)
    offsets = siblings.get(stored, "offsets")
    many = offsets or reading.layout == "BD" or (len(stored.shape) > 2 and not container.matlab)
    if not stored.size and not many:
        return [Item(name, Fields(View(stored, "N")), 0)]
    points = siblings.get(stored, *POINTS)
    layout = reading.layout or _default_layout(stored, container.matlab)
    if len(layout) != len(stored.shape):
        raise FvError(
            f"its shape is {stored.shape}, which --layout {layout} does not fit", "Name every axis."
        )
    either_way = address.variable == "descriptors" and layout == "ND" and not (reading.layout or offsets)
    if either_way and points and len(points.shape) == 2:
        fitting = [
            way for way, rows in zip(("ND", "DN"), stored.shape, strict=True) if rows == points.shape[0]
        ]
        if not fitting:
            raise FvError(
                f"its shape {stored.shape} does not fit {points.key} {points.shape}", "Give --layout."
            )
        layout = fitting[0]
        found.evidence |= set(fitting) if len(fitting) == 1 else set()
    view = View(stored, layout)
    if view.length("D") > MOST_DIMS:
        cause = f"its rows have {view.length('D')} values, and the limit is {MOST_DIMS}"
        raise FvError(cause, "If the axes run the other way, give --layout DN.")
    fields = _fields(siblings, stored, view, points, reading)
    spans = _spans(view, offsets)
    count = len(spans) if offsets else view.length("B")
    if offsets or "B" in layout:
        names, labels, groups = (
            _per_item(container, address.beside(key), count) for key in ("names", "labels", "groups")
        )
        names = [join(prefix, own) for own in names] if names else [f"{name}/{i}" for i in range(count)]
    else:
        names, labels, groups = [name], None, None
    items = []
    for i, (own, (member, start, stop)) in enumerate(zip(names, spans, strict=True)):
        first = min(start + reading.drop_rows, stop)
        items.append(Item(own, fields, stop - first, first, member, labels[i] if labels else None))
        items[-1].group = groups[i] if groups else None
        items[-1].number = i
    if either_way and points and stored.shape == (points.shape[0],) * 2 and stored.size > 1:
        found.undecided += items
    return items


def _default_layout(stored: Stored, matlab: bool) -> str:
    layouts = {2: "DN", 3: "DNB"} if matlab else {1: "N", 2: "ND", 3: "BND"}
    if len(stored.shape) not in layouts:
        remedy = "Name the axes with --layout, such as BDHW or BHWD." if stored.shape else "Save a 2-D array."
        raise FvError(f"its shape is {stored.shape}", remedy)
    return layouts[len(stored.shape)]


def _fields(
    siblings: _Siblings, stored: Stored, view: View, points: Stored | None, reading: Reading
) -> Fields:
    weights, wanted, container = None, reading.weights, siblings.container
    if wanted:
        array = wanted if isinstance(wanted, Stored) else siblings.get(stored, container.key_of(wanted))
        if array is None:
            raise FvError(
                f"it has no {wanted!r} beside its descriptors", "--weights takes that name, or a file."
            )
        weights = _row_for_row(array, view, range(1, 2), container.matlab)
        if weights is None:
            raise FvError(
                f"weights of shape {array.shape} do not fit its shape {stored.shape}", "Give one a row."
            )
    label, classes = stored.source.columns.label, None
    if label:
        classes = siblings.get(stored, container.key_of(label))
        if not (classes and container.class_names):
            raise FvError("--label-column is for text tables", "Give the labels in a file: --labels FILE.")
    size = siblings.get(stored, "image_size")
    return Fields(
        view,
        weights,
        _row_for_row(points, view, range(2, 16), container.matlab) if points else None,
        size if size and (size.size == 2 or size.shape[1:] == (2,)) else None,
        _row_for_row(classes, view, range(1, 2), False) if classes else None,
        container.class_names,
        container.column_names,
    )


def _row_for_row(array: Stored, view: View, widths: range, matlab: bool) -> View | None:
    """`array` seen with the same items and rows as `view`, and a number of columns in `widths`."""
    axes = view.layout.replace("D", "")
    for layout in (axes, *[f"{axes}D", f"D{axes}"][:: -1 if matlab else 1], view.layout):
        other = View(array, layout)
        fits = len(layout) == len(array.shape) and all(
            other.length(axis) == view.length(axis) for axis in axes
        )
        if fits and other.length("D") in widths:
            return other
    return None


def _spans(view: View, offsets: Stored | None) -> list[tuple[int, int, int]]:
    """Each item's place on the B axis, and its first and last row."""
    count = offsets.size - 1 if offsets else view.length("B")
    if count > MOST_ITEMS:
        raise FvError(
            f"it claims {count} items, and the limit is {MOST_ITEMS}", "Split it, or check --layout."
        )
    if not offsets:
        return [(member, 0, view.rows) for member in range(count)]
    edges = read(offsets).ravel()
    in_order = len(edges) and edges[0] == 0 and edges[-1] == view.rows and (edges[1:] >= edges[:-1]).all()
    if not in_order or (edges != np.floor(edges)).any() or "B" in view.layout:
        raise FvError(
            f"its offsets do not rise from 0 to its {view.rows} rows", "Store items + 1 whole numbers."
        )
    bounds = edges.astype(np.int64).tolist()
    return [(0, start, stop) for start, stop in pairwise(bounds)]


def _per_item(container: Container, key: str, count: int) -> list[str] | None:
    texts = read_texts(container, key)
    if texts is not None and len(texts) != count:
        raise FvError(f"it has {len(texts)} {key} for {count} items", "Store one for each item.")
    return texts
