"""What plot writes."""

from __future__ import annotations

from fvcli.io.write.existing import Existing


def is_earlier(found: Existing) -> bool:
    """A picture that Matplotlib signed. In SVG and PDF it also writes the date, which plot leaves out."""
    if found.head.startswith(b"\x89PNG"):
        return b"Software\0Matplotlib" in found.head[:200]
    if found.head.startswith(b"%PDF"):
        return b"/Creator (Matplotlib" in found.tail and b"/CreationDate" not in found.tail
    return b"<dc:title>Matplotlib" in found.head[:2000] and b"<dc:date>" not in found.head[:2000]
