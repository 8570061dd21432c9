"""Opening what an earlier command wrote."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

from fvcli.errors import FvError
from fvcli.io.arrays import Container
from fvcli.io.containers import open_container, read
from fvcli.io.source import DAMAGED, Source, reading


def open_whole(source: Source) -> Container:
    """A file that is not a shard, which only merge and info may take."""
    with reading(source.name):
        container = open_container(source)
        if "shard_index" in container.attributes:
            index, count = container.attributes["shard_index"], container.attributes["shard_count"]
            raise FvError(
                f"it is only shard {index}/{count} of a result", "Join all the shards with `fvcli merge`."
            )
    return container


def kind_of(container: Container) -> str | None:
    return container.attributes.get("fvcli_kind")


def recorded(container: Container, name: str) -> dict[str, Any]:
    """An attribute that holds JSON."""
    return json.loads(container.attributes.get(name, "{}"))


def numbers(container: Container, key: str) -> np.ndarray:
    """A dataset that must be there, and finite, in float64."""
    stored = container.array(key)
    if stored is None:
        raise FvError(f"it has no `{key}`", DAMAGED)
    values = np.array(read(stored), np.float64, order="C")
    if not np.isfinite(values).all():
        raise FvError(f"its `{key}` holds NaN or infinity", "Make it again from finite data.")
    return values
