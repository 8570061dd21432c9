"""A kernel's file."""

from __future__ import annotations

from fvcli.containers.source import Source
from fvcli.kinds.joining import join_matrices
from fvcli.output.existing import Existing
from fvcli.output.matrices import Admit
from fvcli.output.publish import Output
from fvcli.output.spreadsheet import is_number


def is_earlier(found: Existing) -> bool:
    return _is_table(found) or found.libsvm_start == 0 or found.is_expected_matrix


def _is_table(found: Existing) -> bool:
    """Any table of numbers has that layout, so it must also be a square kernel, or as wide as the new one."""
    columns = found.value_columns
    if not columns or columns[0] == "v0" or len(found.lines) < 2:
        return False
    first_row = found.lines[1]
    if not all(map(is_number, first_row[-len(columns) :])):
        return False
    return first_row[:1] == columns[:1] or bool(found.expected and found.expected[1] == len(columns))


def merge(shards: list[Source], output: Output, admit: Admit) -> None:
    join_matrices(shards, "kernel", output, admit)
