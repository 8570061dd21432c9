"""What divergence writes: a few figures as JSON."""

from __future__ import annotations

from fvcli.io.write.existing import Existing


def is_earlier(found: Existing) -> bool:
    return found.first_key == "kl"
