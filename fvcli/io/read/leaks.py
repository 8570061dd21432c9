"""Finding a column of patients by what it holds, whatever it is called.

Items that share a patient share a label, so a split that parts them lets a classifier recognise the patient
and score far too well. Such a column has many values that repeat, and where one repeats so, mostly, does
the label.
"""

from __future__ import annotations

import math
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable

from fvcli.errors import FvError
from fvcli.io import text
from fvcli.io.cells import MISSING
from fvcli.io.item_table import group_key

MIN_GROUPS = 8  # fewer values are sites or subtypes, with plenty of items on both sides of any split
# How far a group's labels must agree, from 0 for chance to 1 for always. Some patients have slides of two
# classes, so many small groups need less. A few large ones may be stages, which do predict the label.
MIN_KAPPA_SMALL_GROUPS = 0.5
MIN_KAPPA_LARGE_GROUPS = 0.8
MAX_CASES = 8  # of a patient, on average
FALSE_ALARMS = 0.01  # the share of tables of unrelated columns that are refused, at most
FRACTION = re.compile(r"-?\d*\.\d*[1-9]\d*([eE][-+]?\d+)?")


def require_no_hidden_groups(
    columns: Iterable[tuple[str, list[str]]], labels: list[str], grouped: bool = False
) -> None:
    """`columns` are the unused ones, each with its title and a cell for each of the `labels`.

    With `grouped`, each label is that of a group which is known already, such as a case. A patient may still
    have a few of those, but a column that joins many is a subtype.
    """
    measured = _are_measurements(set(labels) - {""})
    found = [(_evidence(cells, labels, measured), title) for title, cells in columns]
    threshold = math.log(max(len(found), 1) / FALSE_ALARMS)
    found = [entry for entry in found if not grouped or entry[0][1] * MAX_CASES >= len(labels)]
    (evidence, groups), title = max(found, key=lambda entry: entry[0], default=((0, 0), ""))
    if evidence > threshold:
        cause = (
            f"the column {title} puts the items in {groups} groups that each have one label, or mostly one, "
            "as patients do, and a split through such a group scores too well"
        )
        remedy = (
            f"Give --groups {shlex.quote(title)} to keep them whole, or --groups none if it means nothing."
        )
        raise FvError(cause, remedy)


def _evidence(cells: list[str], labels: list[str], measured: bool) -> tuple[float, int]:
    """Minus the log of the chance that labels repeat with the cells so often; and the number of groups."""
    keys = {cell: group_key(cell) for cell in set(cells) if not MISSING.fullmatch(cell)}
    if len(keys) < MIN_GROUPS or any(map(FRACTION.fullmatch, keys)):  # a measurement names nobody
        return 0, 0
    pairs = [(keys[cell], label) for cell, label in zip(cells, labels, strict=True) if cell in keys and label]
    groups: dict[str, Counter[str]] = defaultdict(Counter)
    for key, label in pairs:
        groups[key][label] += 1
    repeats = len(pairs) - len(groups)
    classes = Counter(label for _, label in pairs)
    # A class's name beside its number is the label again. So is one time of follow-up beside another.
    restates = (
        2 * sum(key == label for key, label in pairs) > len(pairs)
        if measured
        else len(groups) <= len(classes)
    )
    if len(groups) < MIN_GROUPS or not repeats or len(classes) < 2 or restates:
        return 0, 0
    share = sum((own.total() - 1) * _agreement(own) for own in groups.values()) / repeats
    chance = _agreement(classes)
    small = len(groups) >= 2 * len(pairs) / len(groups)  # at least twice as many groups as each has items
    min_kappa = MIN_KAPPA_SMALL_GROUPS if small else MIN_KAPPA_LARGE_GROUPS
    if not share or share - chance < min_kappa * (1 - chance):  # Cohen's kappa
        return 0, 0
    # Chernoff's bound for the tail of a binomial.
    divergence = share * math.log(share / chance)
    if share < 1:
        divergence += (1 - share) * math.log((1 - share) / (1 - chance))
    return repeats * divergence, len(groups)


def _agreement(labels: Counter[str]) -> float:
    """The share of the pairs of these items that have one label."""
    items = labels.total()
    return sum(count * (count - 1) for count in labels.values()) / max(items * (items - 1), 1)


def _are_measurements(labels: set[str]) -> bool:
    """Numbers such as times, as against classes, whose numbers are whole and leave few gaps."""
    if not labels or not all(map(text.is_number, labels)):
        return False
    numbers = list(map(float, labels))
    whole = all(number.is_integer() for number in numbers)
    return not whole or max(numbers) - min(numbers) >= 2 * len(labels)
