"""What predict writes: each item's class and probabilities, or its log-likelihood."""

from __future__ import annotations

from fvcli.output.existing import Existing


def is_earlier(found: Existing) -> bool:
    """A table of labels also starts `name,label`, but it has no probabilities after them."""
    header = found.header
    if header[:2] == ["name", "label"]:
        return len(header) > 2 and all(title.startswith("p_") for title in header[2:])
    return header == ["name", "count", "log_likelihood"]
