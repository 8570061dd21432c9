"""What plot is asked for."""

from __future__ import annotations

from dataclasses import dataclass, field

from fvcli.io.read.opening import InputOptions


@dataclass(frozen=True)
class Request:
    file: str
    data: tuple[str, ...] = ()  # descriptors to draw under a model
    value: str | None = None  # the column that a map colours
    image: str | None = None  # to draw under a map
    image_size: tuple[float, float] | None = None  # the width and height that the image covers
    reading: InputOptions = field(default_factory=InputOptions)

    @property
    def given(self) -> list[str]:
        """The names of the options that are not at their defaults."""
        defaults = vars(InputOptions())
        reading = [name for name, value in vars(self.reading).items() if value != defaults[name]]
        return [name for name in ("data", "value", "image", "image_size") if getattr(self, name)] + reading
