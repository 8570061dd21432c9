"""info: what a file holds, and how fvcli would read it."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable
from typing import Any

from fvcli import __version__
from fvcli.engine.executor import Machine
from fvcli.errors import FvError, listing
from fvcli.io.arrays import Container, Stored
from fvcli.io.containers import is_result, kind_of, open_container, recognise, recorded
from fvcli.io.formats.table import Table
from fvcli.io.kinds import KINDS
from fvcli.io.read.arguments import split_path
from fvcli.io.read.discover import is_model
from fvcli.io.read.files import Files
from fvcli.io.read.opening import InputOptions, open_catalog
from fvcli.io.source import reading
from fvcli.mixture.file import read_model
from fvcli.mixture.tables import model_table

Facts = dict[str, Any]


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
        if describe := getattr(KINDS[kind].owner if kind in KINDS else None, "describe", None):
            facts |= describe(container)
        facts["datasets"] = {
            stored.key: f"{stored.shape} {stored.dtype}" for stored in container.arrays()[:12]
        }
        for key in ("names", "row_names", "column_names", "columns", "classes", "skipped_names"):
            if texts := container.texts(key):
                facts[key] = texts
        if labels := container.texts("labels") or container.texts("row_labels"):
            facts["labels"] = dict(Counter(labels))
        if groups := container.texts("groups"):
            facts["groups"] = len(set(groups))
        return facts | recorded(container, "report") | {"options": recorded(container, "options")}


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
        "labels": dict(Counter(catalog.labels) or row_labels),
        "groups": len(set(catalog.groups or ())) or None,
        "skipped_names": [skipped.name for skipped in catalog.skipped] or first.texts("skipped_names"),
    }
    return {name: value for name, value in facts.items() if value not in ([], {}, None)}


def _distinct(words: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(words))
