"""Tables for people to read on a terminal."""

from __future__ import annotations

from collections.abc import Sequence


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """A line for each row. The first column is set to the left, and the others to the right."""
    shown = [[harmless(cell) for cell in row] for row in rows]
    first, *widths = (max(map(len, column)) for column in zip(*shown, strict=True))
    return ["  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip() for name, *cells in shown]


def harmless(text: str) -> str:
    """Names come from files, and must not steer the terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
