"""A picture as a figure, whose parts a test can look at."""

from fvcli.engine.job import Job
from fvcli.io.read.opening import InputOptions
from fvcli.io.write.publish import Output
from fvcli.plots.draw import Request, draw
from fvcli.plots.style import styled


def drawn(file, data=(), value=None, image=None, image_size=None, **reading):
    request = Request(
        file, data=data, value=value, image=image, image_size=image_size, reading=InputOptions(**reading)
    )
    with Job(Output("-")) as job, styled():
        return draw(job, request)


def legend_of(figure):
    return [text.get_text() for text in figure.legends[0].texts]
