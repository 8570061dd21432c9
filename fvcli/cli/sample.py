import click

from fvcli.cli.command import COUNT, Given, Group, argument, command, flag, option
from fvcli.cli.options.output import job_for, output_group

DRAWS = [
    option("-n --rows", "How many rows to draw.", metavar="ROWS", type=COUNT, required=True),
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
    from fvcli.engine.memory import task_bytes
    from fvcli.engine.plan import piece_rows
    from fvcli.mixture.sampling import write_draws
    from fvcli.pipeline import Pipeline

    with job_for("samples", writing, {}) as job:
        loaded = Pipeline.load(job.files, model).required_model()
        output = job.start()
        mixture = loaded.mixture
        held = 3 * sum(array.nbytes for array in mixture.arrays().values())  # as read, and its factors
        job.machine.admit(held, 2 * task_bytes(mixture.dims, 0))
        write_draws(output, loaded, rows, seed, with_labels, piece_rows(mixture.dims))
