"""What predict writes: each item's class and probabilities, or its log-likelihood."""

from __future__ import annotations

import numpy as np

from fvcli.output.existing import Existing
from fvcli.output.publish import Output
from fvcli.output.spreadsheet import as_text, write_row


def is_earlier(found: Existing) -> bool:
    """A table of labels also starts `name,label`, but it has no probabilities after them."""
    header = found.header
    if header[:2] == ["name", "label"]:
        return len(header) > 2 and all(title.startswith("p_") for title in header[2:])
    return header == ["name", "count", "log_likelihood"]


def write_classes(output: Output, names: list[str], classes: tuple[str, ...], chances: np.ndarray) -> None:
    """Each item's likeliest class, and its `chances` (items, classes) of each."""
    with output.publish() as file:
        write_row(file, output.format, ["name", "label", *(f"p_{label}" for label in classes)])
        for name, row in zip(names, chances, strict=True):
            write_row(file, output.format, [as_text(name), as_text(classes[row.argmax()]), *row.tolist()])


def write_likelihoods(output: Output, names: list[str], counts: list[int], likelihoods: np.ndarray) -> None:
    with output.publish() as file:
        write_row(file, output.format, ["name", "count", "log_likelihood"])
        for name, count, likelihood in zip(names, counts, likelihoods.tolist(), strict=True):
            write_row(file, output.format, [as_text(name), count, likelihood])
