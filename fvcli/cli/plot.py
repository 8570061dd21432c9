from importlib.util import find_spec

from fvcli.cli.command import FILE, Group, argument, command, option
from fvcli.cli.output import output_for, output_group
from fvcli.cli.shared import INPUT, Given, catalog_for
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
    from fvcli.run import plot as run

    output = output_for(writing, "picture")
    figure = run.draw(
        file,
        catalog_for(data, reading, row_labels=True) if data else None,
        reading["select"],
        reading.get("labels"),
    )
    output.check()
    run.save(figure, output)
