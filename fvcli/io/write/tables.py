"""CSV and TSV, many lines at a time."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import orjson

from fvcli.io.write.publish import Output
from fvcli.io.write.spreadsheet import SEPARATORS, as_text, joined

PLAIN = re.compile(r"(\w[\w ./:-]*)?")  # most names, which need no care
VALUES_AT_ONCE = 1 << 15  # as text and as Python's objects they take many times their size
# Users' text, what `text_cells` made of such text, or numbers: (lines,), or (lines, n) for n columns.
Column = Sequence[str] | np.ndarray


def write_table(output: Output, header: Sequence[str], pieces: Iterable[Sequence[Column]]) -> None:
    """Each piece is the next lines of every column."""
    format = output.format
    separator = SEPARATORS[format].encode()
    with output.publish() as draft:
        stream = draft.stream()
        stream.append(separator.join(text_cells(format, header)) + b"\n")
        for columns in pieces:
            arrays = [
                cells if isinstance(cells, np.ndarray) else text_cells(format, cells) for cells in columns
            ]
            for text in table_lines(separator, arrays):
                stream.append(text)


def table_lines(separator: bytes, arrays: Sequence[np.ndarray]) -> Iterator[bytes]:
    """Each array holds numbers, or cells that are bytes already."""
    step = max(VALUES_AT_ONCE // max(sum(array[:1].size for array in arrays), 1), 1)
    for start in range(0, len(arrays[0]), step):
        parts = (array[start : start + step] for array in arrays)
        cells = [part.tolist() if part.dtype == object else number_cells(part, separator) for part in parts]
        yield b"\n".join(map(separator.join, zip(*cells, strict=True))) + b"\n"


def text_cells(format: str, texts: Iterable[str]) -> np.ndarray:
    """Quoted and kept from running. Text that comes on many lines is made once, and indexed."""
    cells = [text if PLAIN.fullmatch(text) else joined(format, [as_text(text)]) for text in texts]
    return np.array([cell.encode() for cell in cells], object)


def number_cells(values: np.ndarray, separator: bytes) -> list[bytes]:
    """Each row as text, in the fewest digits that read back to the same values of that type."""
    flat = np.ascontiguousarray(values, np.float32 if values.dtype == np.float16 else None).ravel()
    # A JSON array is nearly a line of a table, and orjson writes numbers ten times as fast as Python does.
    array = orjson.dumps(flat, option=orjson.OPT_SERIALIZE_NUMPY)
    if not (finite := np.isfinite(flat)).all():  # JSON has null for each of these
        array = array.replace(b"null", b"%r") % tuple(flat[~finite].tolist())
    text = np.frombuffer(bytearray(array), np.uint8)[1:]
    ends = np.append(np.flatnonzero(text == ord(",")), len(text) - 1)  # the byte after each number
    text[ends] = ord(separator)
    per_row = len(flat) // len(values)
    text[ends[per_row - 1 :: per_row]] = ord("\n")
    if flat.dtype == np.float32:  # a position or a count loses its .0, and looks like the whole number it is
        whole = ends[(text[ends - 2] == ord(".")) & (text[ends - 1] == ord("0"))]
        text = np.delete(text, [whole - 2, whole - 1]) if len(whole) else text
    return text[:-1].tobytes().split(b"\n")
