"""Figures as text: evaluate's table for people, or the same as JSON."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from fvcli.io.write.publish import Output
from fvcli.io.write.readable import aligned
from fvcli.io.write.records import write_json


class Style(NamedTuple):
    title: str  # of its column
    words: str  # in a sentence
    percent: bool = False  # in evaluate's table
    decimals: int | None = 3  # where it is no percentage; None for a figure in the labels' own units

    def format(self, figure: float) -> str:
        """For that figure and its error. One in the labels' units gets four digits."""
        own = max(3 - math.floor(math.log10(figure or 1)), 0) if self.decimals is None else self.decimals
        return f".{own}f"


STYLES = {
    "accuracy": Style("accuracy", "accuracy", percent=True),
    "balanced_accuracy": Style("balanced", "balanced accuracy", percent=True),
    "auc": Style("AUC", "AUC", percent=True, decimals=4),
    "group_auc": Style("AUC by group", "AUC by group", percent=True, decimals=4),
    "r2": Style("R2", "R2"),
    "spearman": Style("Spearman", "Spearman"),
    "rmse": Style("RMSE", "RMSE", decimals=None),
    "c_index": Style("c-index", "c-index"),
}


def figure_words(figures: dict[str, Any], decimals: int) -> str:
    """The figures that have a value, for a sentence. An accuracy is a percentage with so many `decimals`."""
    words = []
    for name, value in figures.items():
        if value is not None:
            format = f".{decimals}%" if name.endswith("accuracy") else STYLES[name].format(value)
            words.append(f"{STYLES[name].words} {value:{format}}")
    return ", ".join(words)


def write_comparison(output: Output, report: dict[str, Any], closing: str) -> None:
    """`closing` is the table's last line."""
    if output.format == "json":
        write_json(output, report)
        return
    results = report["results"]
    styles = {name: style for name, style in STYLES.items() if name in results[0]}
    rows = [["recipe", *(style.title for style in styles.values())]]
    for result in results:
        cells = [
            _cell(result[name], result["standard_errors"][name], style) for name, style in styles.items()
        ]
        rows.append([result["recipe"], *cells])
    what = "Percent" if "accuracy" in styles else "Figures"
    if any(error is not None for error in results[0]["standard_errors"].values()):
        what = "Percent and standard error" if "accuracy" in styles else "Means and standard errors"
    write_lines(output, [*aligned(rows), "", f"{what}, for {report['method']}.", closing])


def _cell(figure: float | None, error: float | None, style: Style) -> str:
    if figure is None:
        return "-"
    numbers = [figure] if error is None else [figure, error]
    return " ± ".join(f"{100 * n:.1f}" if style.percent else format(n, style.format(figure)) for n in numbers)


def write_lines(output: Output, lines: list[str]) -> None:
    with output.publish() as file:
        file.write("".join(f"{line}\n" for line in lines).encode(errors="surrogateescape"))
