"""The account of an input: whatever in it is not read as descriptors is a companion, or is reported."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field
from typing import NamedTuple

from fvcli.errors import FvError, listing

log = logging.getLogger("fvcli")


class Skipped(NamedTuple):
    """An item that cannot be read."""

    name: str
    error: FvError


@dataclass
class Account:
    # Known for what they are: keypoints, labels, notes, fvcli's own outputs. An ordered set of their names.
    companions: dict[str, None] = field(default_factory=dict)
    unread_files: list[str] = field(default_factory=list)
    unread_arrays: list[str] = field(default_factory=list)

    def report(self) -> None:
        for noun, unread in {"file": self.unread_files, "array": self.unread_arrays}.items():
            if unread:
                count = f"1 {noun} is" if len(unread) == 1 else f"{len(unread)} {noun}s are"
                log.warning("%s not read: %s", count, listing(unread, most=3))
