"""info: what a file holds, and how fvcli would read it."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from fvcli import __version__
from fvcli.assign import file as assignments_file
from fvcli.encode.options import VectorOptions, with_defaults
from fvcli.engine.executor import Machine
from fvcli.errors import FvError, listing
from fvcli.extract import file as descriptors_file
from fvcli.io.arrays import Container, Stored
from fvcli.io.containers import is_result, kind_of, open_container, recognise, recorded
from fvcli.io.formats.table import Table
from fvcli.io.read.arguments import split_path
from fvcli.io.read.discover import is_model
from fvcli.io.read.files import Files
from fvcli.io.read.opening import InputOptions, open_catalog
from fvcli.io.source import reading
from fvcli.io.stages import GROUP, Stages
from fvcli.learn.head import HEAD_KINDS
from fvcli.mixture import file as model_file
from fvcli.mixture.file import read_model
from fvcli.mixture.tables import model_table
from fvcli.search import pca_file

Facts = dict[str, Any]
# What is particular to a kind. Every file also shows its datasets, its names and its options.
DESCRIBERS: dict[str, Callable[[Container], Facts]] = {
    "descriptors": descriptors_file.describe,
    "mixture": model_file.describe,
    "estimate": model_file.describe,
    "pca": pca_file.describe,
    "assignments": assignments_file.describe,
}


def about_machine(machine: Machine) -> Facts:
    backend = machine.backend
    known = {"version": __version__, "backend": backend.name, **backend.details()}
    return {**known, "threads": machine.threads, "memory": f"{machine.memory >> 20}M"}


def about(files: Files, argument: str, options: InputOptions) -> Facts:
    container = _whole_file(files, argument)
    if container and (is_result(container) or "shard_index" in container.attributes):
        return _about_result(container)
    try:
        return _about_descriptors(files, argument, options)
    except FvError as error:
        if container is None:
            raise
        with reading(container.source.name):
            another_tools_model = is_model(container)
            arrays = container.arrays()
        if another_tools_model:
            return _about_result(container)
        if len(arrays) < 2:
            raise
        raise type(error)(f"{error.cause}\nIt holds {listing(arrays, most=20)}", error.remedy) from error


def parameter_table(files: Files, argument: str, facts: Facts) -> list[str]:
    """The lines that show a model's parameters. `facts` are what `about` gave; other files have none."""
    container = _whole_file(files, argument) if facts["kind"] in ("mixture", "estimate") else None
    if container is None:
        return []
    with reading(container.source.name):
        return model_table(read_model(container))


def _whole_file(files: Files, argument: str) -> Container | None:
    """The file of arrays that `argument` names, unless it names a list, a folder, a table or a part."""
    path, inside = split_path(argument)
    if argument.startswith("@") or os.path.isdir(path) or inside:
        return None
    source = files.find(path)
    with reading(source.name):
        return open_container(source) if recognise(source) else None


def _about_result(container: Container) -> Facts:
    attrs = container.attributes
    kind = kind_of(container) or "mixture"
    facts: Facts = {"file": container.source.name, "kind": kind, "format": container.description}
    facts |= {name: attrs[name] for name in ("format_version", "model_fingerprint") if attrs.get(name)}
    with reading(container.source.name):
        if "shard_index" in attrs:
            facts["shard"] = f"{attrs['shard_index']}/{attrs['shard_count']}"
        if kind in DESCRIBERS:
            facts |= DESCRIBERS[kind](container)
        facts["pipeline"] = _pipeline(container)
        own = [stored for stored in container.arrays() if not stored.key.startswith(f"{GROUP}/")]
        facts["datasets"] = {stored.key: f"{stored.shape} {stored.dtype}" for stored in own[:12]}
        for key in ("names", "row_names", "column_names", "columns", "classes", "skipped_names"):
            if texts := container.texts(key):
                facts[key] = texts
        if labels := container.texts("labels") or container.texts("row_labels"):
            facts |= _label_counts(Counter(labels))
        if groups := container.texts("groups"):
            facts["groups"] = len(set(groups))
        return facts | recorded(container, "report") | {"options": recorded(container, "options")}


def _pipeline(container: Container) -> dict[str, str]:
    """A line for each stage that the file holds, its own included."""
    stages = Stages.of(container)
    kind = kind_of(container)
    if kind in ("mixture", "estimate"):
        stages = stages.plus("model", container.attributes)
    lines = {name: _stage_line(name, stage.attributes) for name, stage in stages.items()}
    if kind in HEAD_KINDS:
        lines["head"] = f"{kind}, {container.attributes.get('loss', 'logistic')} loss"
    return lines


def _stage_line(name: str, settings: Facts) -> str:
    if name == "extractor":
        settings = settings["origin"] | settings["options"]
    elif name == "model":
        fit = json.loads(settings["options"])
        steps = {key: fit.get(key) for key in ("components", "arcsinh", "root", "pca", "whiten", "positions")}
        settings = {"family": settings["family"], **steps, "fingerprint": settings["model_fingerprint"]}
    elif name == "recipe":
        improved = with_defaults(VectorOptions().recorded())
        settings = {key: value for key, value in settings.items() if value != improved.get(key)}
        settings = settings or {"preset": "improved"}
    elif name != "reading":
        settings = {key: settings.get(key) for key in ("pca", "length", "type")}
    words = [key if value is True else f"{key} {value}" for key, value in settings.items() if value]
    return ", ".join(words).replace("drop_rows", "drop-rows") or "every row and column"


def _about_descriptors(files: Files, argument: str, options: InputOptions) -> Facts:
    catalog = open_catalog(files, [argument], options, row_labels=True)
    dims = catalog.require(None)
    items = catalog.items
    filled = [item for item in items if item.rows]
    first = open_container(catalog.sources[0])
    views = {id(item.fields): item.fields.descriptors for item in filled}.values()
    arrays = [view.array for view in views if isinstance(view.array, Stored)]
    row_labels = Counter(
        item.fields.class_names[code]
        for item in filled
        if item.fields.classes
        for code in item.row_classes(0, item.rows).tolist()
    )
    facts: Facts = {
        "file": argument,
        "kind": kind_of(first) or "descriptors",
        "format": first.description,
        "origin": catalog.stages.origin,
        "options": recorded(first, "options"),
        "files": len(catalog.sources),
        "datasets": [] if isinstance(first, Table) else _distinct(array.key for array in arrays if array.key),
        "columns": list(catalog.columns),
        "companions": list(catalog.account.companions),
        "not_read": catalog.account.unread_files + catalog.account.unread_arrays,
        "axes": _distinct(view.layout for view in views),
        "types": _distinct(array.dtype.name.replace("void16", "bfloat16") for array in arrays),
        "dimensions": dims,
        "items": len(items),
        "rows": catalog.rows,
        "fewest_rows": min(item.rows for item in items),
        "most_rows": max(item.rows for item in items),
        "empty_items": len(items) - len(filled),
        "positions": all(item.has_positions for item in filled),
        "names": catalog.names,
        **_label_counts(Counter(catalog.labels) or row_labels),
        "groups": len(set(catalog.groups or ())) or None,
        "skipped_names": [skipped.name for skipped in catalog.skipped] or first.texts("skipped_names"),
    }
    return {name: value for name, value in facts.items() if value not in ([], {}, None)}


def _label_counts(counts: Counter[str]) -> Facts:
    missing = counts.pop("", 0)
    return {"labels": dict(counts)} | ({"missing_labels": missing} if missing else {})


def _distinct(words: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(words))
