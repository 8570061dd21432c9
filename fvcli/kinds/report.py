"""What divergence writes: a few figures as JSON."""

from __future__ import annotations

from fvcli.output.existing import Existing


def is_earlier(found: Existing) -> bool:
    return found.first_key == "kl"
