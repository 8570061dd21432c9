from importlib.util import find_spec

from fvcli.cli.command import FILE, Given, Group, argument, command, option
from fvcli.cli.options.input import INPUT, input_options
from fvcli.cli.options.output import job_for, output_group
from fvcli.errors import FvError

DATA = option("--data", "Descriptors to draw under a model.", metavar="INPUT", multiple=True, type=FILE)


@command(
    argument("file", "FILE"),
    Group("Picture", [DATA]),
    INPUT.without("on_error"),
    output_group("picture", required=True),
)
def plot(file: str, data: tuple[str, ...], reading: Given, writing: Given) -> None:
    """Draw a mixture, an mle model, vectors or a kernel.

    A model file holds none of its data, so give --data to see the model over it.

    Example:
      fvcli plot descriptors.gmm.h5 --data descriptors.h5 -o mixture.png
    """
    if not find_spec("matplotlib"):
        raise FvError("plot needs matplotlib", "Install fvcli with its `plot` extra.")
    from fvcli.commands.plot import Request, plot

    with job_for("picture", writing, {}) as job:
        plot(job, Request(file, data, reading=input_options(reading)))
