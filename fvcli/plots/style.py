"""What all the pictures share: settings, colours, legends, and saving."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import matplotlib
import numpy as np
from matplotlib import style
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from fvcli.io.write.publish import Output

log = logging.getLogger("fvcli")
COLOURS = 20  # also the most labels in a legend or on an axis
LONGEST_NAME = 40
DPI = 110
NO_DATE = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}
SETTINGS = {
    "text.parse_math": False,  # users' labels are text, even with dollar signs in them
    "svg.hashsalt": "fvcli",  # or an SVG's ids would be random
    "axes.formatter.useoffset": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
Legend = Mapping[str, Artist]


@contextmanager
def styled() -> Iterator[None]:
    """Both draw and save inside this: some text is only made as a figure is saved.

    It sets the user's matplotlibrc aside, which could hand labels to LaTeX.
    """
    with style.context(SETTINGS, after_reset=True), warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "Glyph")
        yield
    for warning in caught:
        log.debug("%s", warning.message)
    if any(str(warning.message).startswith("Glyph") for warning in caught):
        log.warning("the picture's font lacks some of the characters in the names, and shows boxes for them")


def save(figure: Figure, output: Output) -> None:
    """With no date in it, so that the same input gives the same bytes."""
    with output.publish() as file:
        figure.savefig(file, format=output.format, dpi=DPI, metadata=NO_DATE.get(output.format))


def colour(number: int) -> tuple[float, float, float, float]:
    return tuple(colours(np.array(number)))


def colours(numbers: np.ndarray) -> np.ndarray:
    """(..., 4): the RGBA of each component or class. The ten strong colours come before their pale twins."""
    palette = matplotlib.colormaps["tab20"]([*range(0, COLOURS, 2), *range(1, COLOURS, 2)])
    return palette[numbers % COLOURS]


def shortened(name: str) -> str:
    """Short enough to leave room for the picture. Names tend to differ at their ends, so both stay."""
    half = LONGEST_NAME // 2
    return name if len(name) <= LONGEST_NAME else f"{name[:half]}…{name[1 - half :]}"


def swatches(names: Mapping[int, str], plural: str) -> Legend:
    """A legend's entries for numbered things, or one that counts them if their colours repeat."""
    if len({number % COLOURS for number in names}) < len(names):
        return {f"{len(names)} {plural},\nin {COLOURS} colours": Patch(color="none")}
    return {name: Patch(color=colour(number)) for number, name in names.items()}


def add_legend(figure: Figure, *legends: Legend) -> None:
    """To the right of all the panels, in as many columns as the figure's height needs."""
    names = [shortened(name) for legend in legends for name in legend]
    marks = [mark for legend in legends for mark in legend.values()]
    lines_that_fit = int(4 * figure.get_figheight()) - 1
    columns = -(-len(names) // lines_that_fit)
    figure.legend(marks, names, loc="outside right center", ncols=columns)
