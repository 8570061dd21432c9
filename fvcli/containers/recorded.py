"""Opening what an earlier command wrote."""

from __future__ import annotations

from typing import Any

import numpy as np

from fvcli.containers.arrays import Container, json_object
from fvcli.containers.formats import read
from fvcli.containers.source import DAMAGED
from fvcli.errors import FvError


def require_whole(container: Container) -> None:
    """Only merge and info may take a shard."""
    attrs = container.attributes
    if "shard_index" in attrs:
        cause = f"it is only shard {attrs['shard_index']}/{attrs['shard_count']} of a result"
        raise FvError(cause, "Join all the shards with `fvcli merge`.")


def kind_of(container: Container) -> str | None:
    return container.attributes.get("fvcli_kind")


def is_result(container: Container) -> bool:
    """Whether fvcli wrote it, and it holds no rows to read as descriptors."""
    return kind_of(container) not in (None, "descriptors", "samples")


def recorded(container: Container, name: str) -> dict[str, Any]:
    """An attribute that holds JSON."""
    return json_object(container.attributes.get(name, "{}"))


def numbers(container: Container, key: str) -> np.ndarray:
    """A dataset that must be there, and finite, in float64."""
    stored = container.array(key)
    if stored is None:
        raise FvError(f"it has no `{key}`", DAMAGED)
    values = read(stored)
    if not np.isfinite(values).all():
        raise FvError(f"its `{key}` holds NaN or infinity", "Make it again from finite data.")
    return np.array(values, np.float64, order="C")
