"""Parquet, through Arrow. A column of lists, as embeddings are kept, gives several values of a row."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fvcli.errors import FvError
from fvcli.io import text
from fvcli.io.arrays import Coded
from fvcli.io.formats.table import Piece, Plan, Table
from fvcli.io.source import COPY_BYTES, Source

BATCH_VALUES = 1 << 20
LIST_VALUES = 256  # a guess at a list's length, for the size of a batch


class Parquet(Table):
    description = "Parquet"
    suffixes = (".parquet", ".pq")

    @staticmethod
    def recognises(head: bytes, source: Source) -> bool:
        return head.startswith(b"PAR1\x15")  # a text table may have a column called PAR1

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        with source.open() as stream:
            file = _open(stream)
            schema = file.schema_arrow
            index = (schema.pandas_metadata or {}).get("index_columns", [])
            aside = [at for at, name in enumerate(schema.names) if name in index]
            plan = Plan(schema.names, len(schema), source.columns, aside)
            types = [_number_type(schema.field(at)) for at in plan.numbers_at]
            dtype = np.result_type(np.float32, *types)
            self.fill(plan, _pieces(file, plan, dtype), dtype)
        for at in set(aside).intersection(plan.unused_at):
            self.note(f"row names in {plan.title(at)}")

    def cells(self, columns: list[int], rows: Sequence[int]) -> list[list[str]]:
        with self.source.open() as stream:
            file = _open(stream)
            fields = [file.schema_arrow.field(at) for at in columns]
            return [
                [""] * len(rows) if field.type.num_fields else _texts(file.read([field.name])[0].take(rows))
                for field in fields
            ]


def all_values(source: Source) -> list[Sequence[Any]]:
    """The header and the rows of a small table."""
    with source.open() as stream:
        table = _open(stream).read(use_threads=False)
    return [table.column_names, *zip(*(column.to_pylist() for column in table.columns), strict=True)]


def _open(stream: Any) -> Any:
    from pyarrow import parquet

    # With a buffer, a large group of rows is streamed too.
    return parquet.ParquetFile(stream, buffer_size=COPY_BYTES // 16, pre_buffer=False)


def _number_type(field: Any) -> np.dtype:
    from pyarrow import types

    is_list = (
        types.is_list(field.type) or types.is_large_list(field.type) or types.is_fixed_size_list(field.type)
    )
    inner = field.type.value_type if is_list else field.type
    if types.is_floating(inner) or types.is_integer(inner) or types.is_boolean(inner):
        return np.dtype("f4" if inner.bit_width <= (32 if types.is_floating(inner) else 16) else "f8")
    if types.is_decimal(inner):
        return np.dtype("f8")
    raise FvError(f"column {field.name} holds {field.type}, not numbers", text.not_values(field.name))


def _pieces(file: Any, plan: Plan, dtype: np.dtype) -> Iterator[Piece]:
    import pyarrow

    schema = file.schema_arrow
    wanted = list(dict.fromkeys(plan.names[at] for at in (*plan.numbers_at, *plan.texts_at)))
    guessed_width = sum(LIST_VALUES if schema.field(at).type.num_fields else 1 for at in plan.numbers_at)
    widths: dict[str, int] = {}  # of each column of lists, as in its first row
    for batch in file.iter_batches(max(BATCH_VALUES // guessed_width, 64), columns=wanted, use_threads=False):
        parts = []
        for name in (plan.names[at] for at in plan.numbers_at):
            column = batch.column(name)
            if column.type.num_fields:
                lengths = column.value_lengths().unique().to_pylist()
                if lengths != [widths.setdefault(name, lengths[0])] or not lengths[0]:
                    raise FvError(
                        f"the lists in column {name} are missing or uneven", "Give each row D values."
                    )
                column = column.flatten()
            values = column.cast(pyarrow.from_numpy_dtype(dtype), safe=False)
            # A missing value becomes NaN, and is reported when its row is read.
            tensor = pyarrow.RecordBatch.from_arrays([values], [name]).to_tensor(null_to_nan=True)
            parts.append(np.asarray(tensor).reshape(len(batch), -1))
        texts = [Coded.of(_texts(batch.column(plan.names[at]))) for at in plan.texts_at]
        yield np.concatenate(parts, axis=1), texts


def _texts(column: Any) -> list[str]:
    return list(map(text.of_value, column.to_pylist()))
