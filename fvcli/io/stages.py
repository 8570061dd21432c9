"""The stages that made a file, as the file holds them.

    images -> extractor -> reading -> model -> recipe -> reduction-1 -> ...

A file's own stage lies at its root. The attribute `pipeline` describes the earlier ones, in JSON, and in HDF5
their arrays lie in the group of that name. They are carried here, and run in fvcli/pipeline.py.
"""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from fvcli.errors import FvError, listing
from fvcli.io.arrays import Attributes, Container, Stored
from fvcli.io.containers import kind_of, recorded
from fvcli.io.source import DAMAGED, Source

GROUP = "pipeline"
# Those of the reading that cut a table into items. Items that came in files of their own mix with such ones.
ITEM_SETTINGS = ("item_column", "layout")


class Stage(NamedTuple):
    attributes: dict[str, Any]
    # Arrays, lists of strings, or arrays that are still in a file. None where a format had no room.
    datasets: dict[str, Any]

    @property
    def is_whole(self) -> bool:
        return all(values is not None for values in self.datasets.values())


class Stages(dict[str, Stage]):
    """By name, in order. One that a file does not record is unknown, and differs from nothing."""

    @classmethod
    def of(cls, container: Container) -> Stages:
        """Those that a file holds. Descriptors count their extractor too, though it is their own stage."""
        stages = cls()
        if origin := recorded(container, "origin"):
            options = recorded(container, "options") if kind_of(container) == "descriptors" else {}
            stages["extractor"] = Stage({"origin": origin, "options": options}, {})
        for name, described in recorded(container, GROUP).items():
            if not isinstance(described, dict) or described.keys() != set(Stage._fields):
                raise FvError(f"its record of the stage `{name}` is not one that fvcli writes", DAMAGED)
            paths = {key: f"{GROUP}/{name}/{key}" for key in described["datasets"]}
            datasets = {key: container.array(path) or container.texts(path) for key, path in paths.items()}
            stages[name] = Stage(described["attributes"], datasets)
        return stages

    def plus(self, name: str, attributes: dict[str, Any], datasets: dict[str, Any] | None = None) -> Stages:
        return Stages({**self, name: Stage(attributes, datasets or {})})

    @property
    def attributes(self) -> dict[str, str]:
        """What a file adds to its own, in any format that has attributes."""
        described = {
            name: {"attributes": stage.attributes, "datasets": sorted(stage.datasets)}
            for name, stage in self.items()
        }
        return {GROUP: json.dumps(described)} if self else {}

    @property
    def datasets(self) -> dict[str, Any]:
        """What an HDF5 file adds to its own."""
        return {
            f"{GROUP}/{name}/{key}": stage.datasets[key]
            for name, stage in self.items()
            if stage.is_whole
            for key in sorted(stage.datasets)
        }

    def settings(self, name: str) -> dict[str, Any]:
        """The attributes of a stage, or nothing if it is unknown."""
        return self[name].attributes if name in self else {}

    @property
    def origin(self) -> dict[str, Any]:
        """Descriptors of two origins mean nothing to each other, though they may have one length."""
        return self.settings("extractor").get("origin", {})

    @property
    def making(self) -> dict[str, Any]:
        """What decides the rows that an item has. A network's name does not: the origin has its weights."""
        options = self.settings("extractor").get("options", {})
        reading = {
            name: value for name, value in self.settings("reading").items() if name not in ITEM_SETTINGS
        }
        # Rows that were given no grid may have the same one, and it changes none of their values.
        known = {
            "extractor": self.origin,
            "size": options.get("size"),
            "bits": options.get("bits"),
            "grid": reading.pop("grid", None),
        }
        return {name: value for name, value in known.items() if value} | reading

    def forgetting(self, names: list[str]) -> Stages:
        """Its extractor and its reading, with these settings unknown."""

        def without(settings: dict[str, Any]) -> dict[str, Any]:
            return {name: value for name, value in settings.items() if name not in names}

        extractor = {"origin": self.origin, "options": without(self.settings("extractor").get("options", {}))}
        return Stages().plus("extractor", extractor).plus("reading", without(self.settings("reading")))

    def require_like(self, other: Stages, both: str) -> None:
        """Refuse to mix results whose rows were made in different ways. `both` names them."""
        if text := differences(self.making, other.making):
            raise FvError(f"{both} come from different pipelines: {text}", "Make both with the same -m.")

    def merged(self, other: Stages) -> Stages:
        """For a file that joins two which are alike: each stage from the one that knows more of it."""
        names = other if len(other) > len(self) else self
        return Stages({name: _fuller(self.get(name), other.get(name)) for name in {**names, **self, **other}})


def differences(ours: dict[str, Any], theirs: dict[str, Any]) -> str:
    """The settings that both know and that differ, for a message."""
    keys = [key for key in ours if key in theirs and ours[key] != theirs[key]]
    if "extractor" in keys:  # a setting that only one origin has is a difference too
        first, second = ours["extractor"], theirs["extractor"]
        return differences(dict.fromkeys(second) | first, dict.fromkeys(first) | second)
    return listing(f"{key.replace('_', '-')} {ours[key]} against {theirs[key]}" for key in keys)


def _fuller(first: Stage | None, second: Stage | None) -> Stage:
    return max(filter(None, (first, second)), key=lambda stage: (stage.is_whole, len(str(stage.attributes))))


class StageFile(Container):
    """A stage seen as the file that it came from, so that the reader of such files reads it."""

    description = "stage"

    def __init__(self, stage: Stage, source: Source) -> None:
        super().__init__(source)
        self.attributes = Attributes(stage.attributes)
        for key, values in stage.datasets.items():
            if isinstance(values, list):
                self.add_texts(key, values)
            else:
                self.stored[key] = values

    def entry(self, key: str) -> Stored | None:
        """Its arrays keep their whole paths in the file as their keys, so either name finds one."""
        return super().entry(key.rpartition("/")[2])
