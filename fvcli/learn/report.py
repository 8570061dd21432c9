"""What evaluate writes: a small table for people, or the same figures as JSON."""

from __future__ import annotations

import re
from typing import Any

from fvcli.io.write.existing import Existing
from fvcli.io.write.publish import Output
from fvcli.io.write.readable import aligned
from fvcli.io.write.records import write_json

TITLES = {"accuracy": "accuracy", "balanced_accuracy": "balanced", "auc": "AUC", "group_auc": "AUC by group"}


def is_earlier(found: Existing) -> bool:
    return found.first_key == "results" or bool(re.match(rb"recipe +accuracy |queries +mAP ", found.head))


def write_comparison(output: Output, report: dict[str, Any]) -> None:
    if output.format == "json":
        write_json(output, report)
        return
    results = report["results"]
    figures = [name for name in TITLES if name in results[0]]
    rows = [["recipe", *(TITLES[name] for name in figures)]]
    for result in results:
        cells = [_percent(result[name], result["standard_errors"][name]) for name in figures]
        rows.append([result["recipe"], *cells])
    # Balanced accuracy, since plain accuracy rewards ignoring a rare class. A tie goes to the earlier line.
    best = max(results, key=lambda result: round(result["balanced_accuracy"], 9))
    lines = [
        *aligned(rows),
        "",
        f"Percent and standard error, for {report['method']}.",
        f"To fit the best line ({best['recipe']}) on all the items:",
        *(f"  {command}" for command in best["commands"]),
    ]
    _write_lines(output, lines)


def write_retrieval(output: Output, report: dict[str, Any]) -> None:
    if output.format == "json":
        write_json(output, report)
        return
    (result,) = report["results"]
    titles = ["queries", "mAP", *(f"recall at {k}" for k in result["recall"])]
    figures = [result["map"], *result["recall"].values()]
    cells = ["-" if figure is None else f"{figure:.1%}" for figure in figures]
    _write_lines(output, aligned([titles, [str(result["queries"]), *cells]]))


def _percent(figure: float | None, error: float | None) -> str:
    if figure is None:
        return "-"
    return f"{100 * figure:.1f}" + ("" if error is None else f" ± {100 * error:.1f}")


def _write_lines(output: Output, lines: list[str]) -> None:
    with output.publish() as file:
        file.write("".join(f"{line}\n" for line in lines).encode(errors="surrogateescape"))
