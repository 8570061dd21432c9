import re
from importlib.util import find_spec

import click

from fvcli.cli.command import FILE, Given, Group, argument, choice, command, option
from fvcli.cli.options.input import LABELS, ROWS, input_options
from fvcli.cli.options.output import job_for, output_group
from fvcli.errors import FvError


def width_and_height(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([1-9]\d{0,11})[xX]([1-9]\d{0,11})", text.strip())
    if not match:
        raise click.BadParameter(f"{text!r} is not WIDTHxHEIGHT, such as 80000x60000")
    return int(match[1]), int(match[2])


VALUES = ("contribution", "log_likelihood", "posterior")
PICTURE = Group(
    "Picture",
    [
        option("--value", "The column that a map colours.  [default: contribution]", type=choice(*VALUES)),
        option("--data", "Descriptors to draw under a model.", metavar="INPUT", multiple=True, type=FILE),
        option("--image", "The image to draw under an item's map.", metavar="FILE", type=FILE),
        option(
            "--image-size",
            "What a thumbnail covers, in the positions' units.",
            metavar="WxH",
            type=width_and_height,
        ),
    ],
    "picture",
)


@command(
    argument("file", "FILE"),
    PICTURE,
    LABELS,
    ROWS.without("on_error"),
    output_group("picture", required=True),
)
def plot(file: str, picture: Given, reading: Given, writing: Given) -> None:
    """Draw a model, vectors, a kernel, or an item's map.

    A model file holds none of its data, so give --data to see the model over it. A map shows the
    table from assign for one item, which --select chooses.

    Example:
      fvcli plot descriptors.gmm.h5 --data descriptors.h5 -o mixture.png
    """
    if not find_spec("matplotlib"):
        raise FvError("plot needs matplotlib", "Install fvcli with its `plot` extra.")
    from fvcli.plots.draw import Request, plot

    with job_for("picture", writing, {}) as job:
        plot(job, Request(file, reading=input_options(reading), **picture))
