"""plot: draw a file. Each module here gathers what one kind shows, in a size that a picture can hold."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from matplotlib.figure import Figure

from fvcli.assign.file import text_separator
from fvcli.engine.job import Job
from fvcli.errors import FvError, UsageError
from fvcli.io.containers import kind_of
from fvcli.io.read.arguments import split_path
from fvcli.io.read.discover import is_model
from fvcli.io.read.options import InputOptions, LabelOptions
from fvcli.plots.assignments import draw_assignments
from fvcli.plots.kernel import draw_kernel
from fvcli.plots.models import draw_model
from fvcli.plots.request import Request
from fvcli.plots.style import save, styled
from fvcli.plots.vectors import draw_vectors

__all__ = ["Request", "draw", "plot"]


class Picture(NamedTuple):
    draw: Callable[[Job, Request], Figure]
    takes: tuple[str, ...] = ()  # the options that mean something to it


LABELLING = tuple(vars(LabelOptions()))
WITH_DATA = ("data", *vars(InputOptions()))
PICTURES = {
    "mixture": Picture(draw_model, takes=WITH_DATA),
    "estimate": Picture(draw_model, takes=WITH_DATA),
    "vectors": Picture(draw_vectors, takes=LABELLING),
    "kernel": Picture(draw_kernel),
    "assignments": Picture(draw_assignments, takes=("select", "value", "image", "image_size")),
}


def plot(job: Job, request: Request) -> None:
    with styled():
        figure = draw(job, request)
        save(figure, job.start())


def draw(job: Job, request: Request) -> Figure:
    kind = _kind(job, request.file)
    if kind not in PICTURES:
        cause = f"{request.file}: there is no picture of a {kind} file"
        raise FvError(cause, f"plot draws these kinds: {', '.join(PICTURES)}.")
    picture = PICTURES[kind]
    for option in request.given:
        if option not in picture.takes:
            cause = f"--{option.replace('_', '-')} does not apply to {request.file}, whose kind is {kind}"
            raise UsageError(cause, "Leave it out.")
    return picture.draw(job, request)


def _kind(job: Job, file: str) -> str:
    """The kind that the file records, or else the one that it looks like."""
    path = split_path(file)[0]
    if text_separator(job.files.find(path)):
        return "assignments"
    container = job.files.open_whole(path)
    return kind_of(container) or ("mixture" if is_model(container) else "vectors")
