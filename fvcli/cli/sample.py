import click

from fvcli.cli.command import Given, Group, argument, command, flag, option
from fvcli.cli.options.output import job_for, output_group

DRAWS = [
    option(
        "-n --rows", "How many rows to draw.", metavar="ROWS", type=click.IntRange(1, 10**12), required=True
    ),
    option("--seed", "Of the draws.", metavar="N", type=click.IntRange(0), default=0),
    flag("--with-labels", "Add each row's component or class, as `label`."),
]


@command(argument("model", "MODEL"), Group("Draws", DRAWS), output_group("samples"))
def sample(model: str, rows: int, seed: int, with_labels: bool, writing: Given) -> None:
    """Draw rows from a model.

    They are in the space of the data, with its columns' names. Where --root or --pca cannot be
    undone, they are in the space of the mixture, and a message says so.

    Example:
      fvcli sample faithful.gmm.h5 -n 1000 -o draws.csv
    """
    from fvcli.fit.sampling import sample

    with job_for("samples", writing, {}) as job:
        sample(job, model, rows, seed, with_labels)
