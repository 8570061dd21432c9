"""A picture as a figure, whose parts a test can look at."""

from fvcli.commands.plot import Request, draw
from fvcli.engine.job import Job
from fvcli.inputs.opening import InputOptions
from fvcli.output.publish import Output
from fvcli.plots.style import styled


def drawn(file, data=(), image=None, image_size=None, **reading):
    request = Request(file, data=data, image=image, image_size=image_size, reading=InputOptions(**reading))
    with Job(Output("-")) as job, styled():
        return draw(job, request)


def legend_of(figure):
    return [text.get_text() for text in figure.legends[0].texts]
