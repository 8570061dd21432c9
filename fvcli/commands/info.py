"""info: what a file holds, and how fvcli would read it."""

from __future__ import annotations

import os
from collections import Counter
from typing import Any

from fvcli import __version__
from fvcli.containers.arrays import Container, Stored
from fvcli.containers.files import Files
from fvcli.containers.formats import open_container
from fvcli.containers.recorded import kind_of, recorded
from fvcli.containers.source import reading
from fvcli.engine.executor import Machine
from fvcli.errors import FvError, listing
from fvcli.inputs.arguments import split_path
from fvcli.inputs.discover import is_model
from fvcli.inputs.opening import InputOptions, open_catalog
from fvcli.kinds import KINDS


def about_machine(machine: Machine) -> dict[str, Any]:
    backend = machine.backend
    known = {"version": __version__, "backend": backend.name, **backend.details()}
    return {**known, "threads": machine.threads, "memory": f"{machine.memory >> 20}M"}


def about(files: Files, argument: str, options: InputOptions) -> dict[str, Any]:
    (path, inside), container = split_path(argument), None
    if not (
        argument.startswith("@") or os.path.isdir(path) or inside or options.columns or options.label_column
    ):
        source = files.find(path)
        with reading(source.name):
            container = open_container(source)
            if kind_of(container) not in (None, "descriptors") or is_model(container):
                return {"file": source.name, **_about_result(container)}
    try:
        return {"file": argument, **_about_descriptors(files, argument, options)}
    except FvError as error:
        arrays = container.arrays() if container else []
        if len(arrays) < 2:
            raise
        held = listing((f"{stored.key} {stored.shape}" for stored in arrays), most=20)
        raise type(error)(f"{error.cause}\nIt holds {held}", error.remedy) from error


def _about_result(container: Container) -> dict[str, Any]:
    attrs = container.attributes
    facts: dict[str, Any] = {"kind": kind_of(container) or "mixture", "format": container.description}
    facts |= {name: attrs[name] for name in ("format_version", "model_fingerprint") if attrs.get(name)}
    if "shard_index" in attrs:
        facts["shard"] = f"{attrs['shard_index']}/{attrs['shard_count']}"
    owner = KINDS[facts["kind"]].owner if facts["kind"] in KINDS else None
    if describe := getattr(owner, "describe", None):
        facts |= describe(container)
    arrays = container.arrays()
    facts["datasets"] = {stored.key: f"{stored.shape} {stored.dtype}" for stored in arrays[:12]}
    for key in ("names", "row_names", "column_names", "classes", "skipped_names"):
        if texts := container.texts(key):
            facts[key] = texts
    if labels := container.texts("labels") or container.texts("row_labels"):
        facts["labels"] = dict(Counter(labels))
    return facts | recorded(container, "report") | {"options": recorded(container, "options")}


def _about_descriptors(files: Files, argument: str, options: InputOptions) -> dict[str, Any]:
    catalog = open_catalog(files, [argument], options, row_labels=True)
    dims = catalog.require(None)
    items, container = catalog.items, open_container(catalog.sources[0])
    views = {id(item.fields): item.fields.descriptors for item in items if item.rows}.values()
    arrays = [view.array for view in views if isinstance(view.array, Stored)]
    facts: dict[str, Any] = {
        "kind": "descriptors",
        "format": container.description,
        "files": len(catalog.sources),
        "datasets": list(
            dict.fromkeys(array.key for array in arrays if array.key and container.description != "text table")
        ),
        "columns": list(container.column_names),
        "axes": list(dict.fromkeys(view.layout for view in views)),
        "types": list(dict.fromkeys(array.dtype.name.replace("void16", "bfloat16") for array in arrays)),
        "dimensions": dims,
        "items": len(items),
        "rows": catalog.rows,
        "fewest_rows": min(item.rows for item in items),
        "most_rows": max(item.rows for item in items),
        "empty_items": sum(not item.rows for item in items),
        "positions": all(
            item.fields.points or "H" in item.fields.descriptors.layout for item in items if item.rows
        ),
        "names": catalog.names,
        "labels": dict(Counter(catalog.labels or [])),
    }
    return {name: value for name, value in facts.items() if value not in ([], {})}
