"""A catalog of arrays and data frames that a Python program holds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fvcli.errors import FvError, located
from fvcli.io import text
from fvcli.io.read.catalog import Catalog
from fvcli.io.read.items import Item
from fvcli.io.read.options import InputOptions
from fvcli.io.read.splitting import require_grid


def catalog_in_memory(
    arrays: Sequence[Any], options: InputOptions | None = None, weights: Sequence[Any] | None = None
) -> Catalog:
    """Each array is (N, D), (H, W, D), a data frame, or None if it is empty. They are named 0, 1..."""
    options = options or InputOptions()
    if weights is not None and len(weights) != len(arrays):
        raise FvError(
            f"there are {len(weights)} arrays of weights for {len(arrays)} items", "Give one for each."
        )
    catalog = Catalog(
        [
            _item(str(i), values, None if weights is None else weights[i], options)
            for i, values in enumerate(arrays)
        ]
    )
    catalog.match_columns()
    catalog.stages = catalog.stages.plus("reading", options.stage)
    return catalog


def _item(name: str, values: Any, weights: Any, options: InputOptions) -> Item:
    names: list[str] = []
    with located(f"item {name}"):
        if hasattr(values, "columns"):
            titles = list(map(str, values.columns))
            if weights is None and text.has_column(options.chosen_weights or "", titles):
                weight_at = text.column(options.chosen_weights or "", titles, len(titles))
                weights = values[values.columns[weight_at]]
                titles[weight_at] = ""
            chosen = text.columns(options.column_list, titles, len(titles))
            chosen = chosen or [at for at, title in enumerate(titles) if title]
            by_place = any(text.is_place(column, titles) for column in options.column_list)
            names = [] if by_place else [titles[at] for at in chosen]
            values = np.asarray(values[[values.columns[at] for at in chosen]])
        else:
            values = np.empty((0, 0)) if values is None else np.asarray(values)
            if options.column_list and values.size and values.ndim:
                values = values[..., text.columns(options.column_list, [], values.shape[-1])]
    weights = None if weights is None else np.ravel(weights)
    item = Item.in_memory(name, values, weights)
    if weights is not None and len(weights) != item.rows:
        raise FvError(f"item {name} has {item.rows} rows and {len(weights)} weights", "Give one a row.")
    column_names = () if all(map(str.isdecimal, names)) else tuple(names)
    item.fields = replace(item.fields, grid=options.grid, column_names=column_names)
    item.first = min(options.drop_rows or 0, item.rows)
    item.rows -= item.first
    with located(f"item {name}"):
        require_grid([item], options.grid)
    return item
