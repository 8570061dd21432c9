"""One item of the table from assign, and the image that goes under it."""

from __future__ import annotations

import csv
import io
from collections import Counter
from collections.abc import Iterator
from itertools import islice

import numpy as np
from matplotlib.figure import Figure

from fvcli.assign import file as assignments
from fvcli.engine.job import Job
from fvcli.errors import FvError, UsageError, listing
from fvcli.extract import images
from fvcli.io.containers import read
from fvcli.io.read.selection import select
from fvcli.io.source import DAMAGED, Source, reading
from fvcli.plots.maps import Backdrop, Map, map_figure
from fvcli.plots.request import Request

ROW_BYTES = 200  # a row's columns, and the temporaries that drawing them takes
MAX_IMAGE_SIDE = 1200  # pixels


def draw_assignments(job: Job, request: Request) -> Figure:
    if request.image_size and not request.image:
        raise UsageError("--image-size goes with --image")
    source = job.files.find(request.file)
    is_text = assignments.text_separator(source)
    shown = _from_text(job, request, source) if is_text else _from_hdf5(job, request, source)
    return map_figure(shown, _backdrop(job, request, shown) if request.image else None)


def _from_hdf5(job: Job, request: Request, source: Source) -> Map:
    container = job.files.open_whole(request.file)
    with reading(source.name):
        contents = assignments.read_contents(container)
        place = _choose(job, request, contents.names)
        job.machine.admit(held=ROW_BYTES * contents.counts[place])

        def values(name: str, start: int, stop: int) -> np.ndarray:
            return read(assignments.column(container, name), (slice(start, stop),))

        start, stop = contents.offsets[place : place + 2].tolist()
        shown = _map(
            contents.names[place],
            {name: values(name, start, stop) for name in contents.columns},
            request.value,
        )
        if contents.frames is not None and np.isfinite(contents.frames[place]).all():
            shown = shown._replace(frame=contents.frames[place])
        if contents.classes:
            label = contents.classes[values("class", place, place + 1)[0]]
            shown = shown._replace(prediction=(label, values("probability", place, place + 1)[0]))
        return shown


def _from_text(job: Job, request: Request, source: Source) -> Map:
    """The table is read twice, so that only the chosen item is ever held."""
    with reading(source.name):
        counts = Counter(cells[0] for cells in islice(_lines(source), 1, None))
        written = list(counts)
        names = list(map(assignments.as_given, written))
        place = _choose(job, request, names)
        job.machine.admit(held=ROW_BYTES * counts[written[place]])
        lines = _lines(source)
        titles = next(lines)[1:]
        own = (tuple(cells[1:]) for cells in lines if cells[0] == written[place])
        try:
            table = np.fromiter(own, [(title, "f8") for title in titles])
        except ValueError as error:
            cause = f"the lines of {names[place]!r} are not all a name and {len(titles)} numbers"
            raise FvError(cause, DAMAGED) from error
        return _map(names[place], {title: table[title] for title in titles}, request.value)


def _lines(source: Source) -> Iterator[list[str]]:
    separator = assignments.text_separator(source)
    with source.open() as file, io.TextIOWrapper(file, encoding="utf-8", newline="") as text:
        yield from filter(None, csv.reader(text, delimiter=separator))


def _choose(job: Job, request: Request, names: list[str]) -> int:
    places = select(job.files, names, request.reading.select)
    if len(places) != 1:
        remedy = f"Choose it with --select, from {listing(repr(names[place]) for place in places)}"
        raise FvError(f"a map shows one item, and there are {len(places)}", remedy)
    return places[0]


def _map(name: str, columns: dict[str, np.ndarray], value: str | None) -> Map:
    if not len(columns["component"]):
        raise FvError(f"{name!r} has no rows to draw", "Choose another item with --select.")
    if not {"x", "y"} <= columns.keys() or np.isnan(columns["x"]).all():
        remedy = "For a table's clusters, plot its model with --data."
        raise FvError(f"the rows of {name!r} have no positions", remedy)
    if not all(np.isfinite(values).all() for values in columns.values()):
        raise FvError(f"the rows of {name!r} hold NaN or infinity", DAMAGED)
    points = np.column_stack([columns["x"], columns["y"]])
    if value and value not in columns:
        raise FvError(f"the table has no {value}", "Run assign with a classifier or a regressor as -m.")
    value = value or "contribution"
    return Map(name, points, columns["component"].astype(int), columns.get(value), value)


def _backdrop(job: Job, request: Request, shown: Map) -> Backdrop:
    """The image covers --image-size, or else the frame that assign recorded, or else its own pixels."""
    assert request.image
    source = job.files.find(request.image)
    with images.quiet_decoders():
        job.machine.admit(held=images.read_header(source).decoding_bytes + ROW_BYTES * len(shown.points))
        image = images.decode(source)
    if request.image_size:
        frame = np.array([(0, 0), request.image_size])
    else:
        frame = np.array([(0, 0), image.size]) if shown.frame is None else shown.frame
    corner, size = frame
    if (shown.points > corner + size).any() and (request.image_size or shown.frame is None):
        x, y = shown.points.max(axis=0)
        cause = f"{source.name} covers {size[0]:g} x {size[1]:g}, and the positions reach {x:g} x {y:g}"
        raise FvError(cause, "For a thumbnail, give the size of its original with --image-size.")
    image.thumbnail((MAX_IMAGE_SIDE, MAX_IMAGE_SIDE))
    return Backdrop(np.asarray(image.convert("RGB")), frame)
