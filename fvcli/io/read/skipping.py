"""--on-error: stopping at a bad item, or recording it and going on."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fvcli.errors import FvError
from fvcli.io.source import MachineError
from fvcli.io.text import printable

log = logging.getLogger("fvcli")
SKIPPED = ("skipped_names", "skipped_reasons")  # the datasets that record them


class Skipped(NamedTuple):
    """An item that cannot be read."""

    name: str
    error: FvError


@dataclass(kw_only=True)
class Skips:
    """The bad items of one input, whether of descriptors or of images."""

    skipping: bool = False
    skipped: list[Skipped] = field(default_factory=list)

    def reject(self, name: str, error: FvError) -> None:
        """Stop, or under --on-error skip record the item and go on."""
        if not self.skipping or isinstance(error, MachineError):
            raise error
        log.warning("skipped %s", error.cause)
        self.skipped.append(Skipped(name, error))

    @property
    def skip_report(self) -> dict[str, Any]:
        """For an output's report."""
        entries = [{"name": name, "reason": reason} for name, reason in _reasons([self])]
        return {"skipped": entries} if self.skipping else {}


def skipped_datasets(inputs: Sequence[Skips]) -> dict[str, list[str]]:
    """For an output's datasets."""
    if not any(skips.skipping for skips in inputs):
        return {}
    pairs = _reasons(inputs)
    return {key: [pair[i] for pair in pairs] for i, key in enumerate(SKIPPED)}


def _reasons(inputs: Sequence[Skips]) -> list[tuple[str, str]]:
    """Each name with its reason, once: a kernel's rows and columns may have met the same item."""
    pairs = ((printable(name), printable(error.cause)) for skips in inputs for name, error in skips.skipped)
    return list(dict.fromkeys(pairs))
