"""The choices that turn images into descriptors. Nothing here imports NumPy, so --help can."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from typing import Any

from fvcli.errors import FvError, UsageError

BIT_DEPTHS = (8, 10, 12, 14, 16)  # what cameras put in the 16 bits of a file
# The formats that are read, by Pillow's names. It knows more, but hands some to other programs.
FORMATS = {
    "JPEG": (".jpg", ".jpeg", ".jpe", ".jfif"),
    "PNG": (".png",),
    "BMP": (".bmp",),
    "GIF": (".gif",),
    "PPM": (".pbm", ".pgm", ".ppm", ".pnm"),
    "TIFF": (".tif", ".tiff"),
    "WEBP": (".webp",),
    "JPEG2000": (".jp2", ".j2k"),
    "AVIF": (".avif",),
}


@dataclass(frozen=True)
class ExtractOptions:
    """None is the default: dense SIFT, or the network's final output at its own size."""

    network: str | None = None  # a name on the hub, or a folder
    layer: int | None = None
    size: int | str | None = None  # a side, or HxW
    bits: int | None = None  # how many of a 16-bit image's bits are in use
    weights: str | None = None  # the fingerprint that the network must have

    def __post_init__(self) -> None:
        if self.size is not None:
            object.__setattr__(self, "size", parse_size(self.size))
        if self.bits is not None and self.bits not in range(1, 17):
            raise UsageError(f"--bits {self.bits} is not from 1 to 16")
        for name in ("layer", "bits") if self.network is None else ():
            if getattr(self, name):
                raise UsageError(f"--{name} is for a network", "Leave it out for dense SIFT.")

    @classmethod
    def of(cls, stage: dict[str, Any], **given: Any) -> ExtractOptions:
        """Those of a stored extractor stage, which may be empty, under the options that are `given`."""
        origin = stage.get("origin", {})
        options = stage.get("options", {})
        stored = {name: options.get(name) for name in ("network", "size", "bits")}
        given = {name: value for name, value in given.items() if value is not None}
        if "network" in origin:
            stored["weights"] = origin.get("weights")
            stored["layer"] = None if origin.get("layer") == "final" else origin.get("layer")
            if not (stored["network"] or "network" in given):
                cause = f"the file records a {origin['network']} network, but not its name"
                raise UsageError(cause, "Add --network NAME, and --size if you changed that.")
            if "folder" in options and "network" not in given:
                stored["network"] = _found_again(stored["network"], options["folder"])
        elif origin and "network" in given:
            raise UsageError("the file was made from dense SIFT, not from a network", "Leave --network out.")
        return cls(**stored | given)

    @property
    def sides(self) -> tuple[int, int] | None:
        """The size as a width and a height, which is Pillow's order."""
        if self.size is None:
            return None
        height, _, width = str(self.size).partition("x")
        return int(width or height), int(height)


def _found_again(name: str, folder: str) -> str:
    """A network's folder, where it was or else in the current one. A hub's model of that name is another."""
    for place in (os.path.expanduser(folder), name):
        if os.path.isdir(place):
            return place
    cause = f"the file's network was in {folder}, which is not there now"
    raise FvError(cause, "Say where it is with --network FOLDER.")


def parse_size(size: int | str) -> int | str:
    """Each size in one spelling, so that stored ones can be compared: a square is a number."""
    match = re.fullmatch(r"(\d{1,9})(?:\s*[x\u00d7]\s*(\d{1,9}))?", str(size).strip().lower())
    height, width = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    if not height or not width:
        raise UsageError(f"--size {size} is not a size", "Give pixels, such as 224, or HxW, such as 238x322.")
    return height if height == width else f"{height}x{width}"
