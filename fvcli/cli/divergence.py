import click

from fvcli.cli.command import Group, argument, command, option
from fvcli.cli.output import output_for, output_group
from fvcli.cli.shared import Given

SAMPLING = [
    option(
        "--samples",
        "Where there is no closed form.",
        metavar="N",
        type=click.IntRange(100, 10**8),
        default=100_000,
    ),
    option("--seed", "Of those samples.", metavar="N", type=click.IntRange(0), default=0),
]


@command(
    argument("first", "MODEL"),
    argument("second", "MODEL2"),
    Group("Monte Carlo", SAMPLING),
    output_group("report"),
)
def divergence(first: str, second: str, samples: int, seed: int, writing: Given) -> None:
    """Print the Kullback-Leibler divergence KL(MODEL || MODEL2).

    It is in nats a row. For models of one shape, `quadratic` is d'Id/2, which it tends to as they
    approach.

    Example:
      fvcli divergence descriptors.gmm.h5 adapted.h5
    """
    from fvcli.io.models import load_model
    from fvcli.io.records import write_json
    from fvcli.run import divergence as run

    output, models = output_for(writing, "report"), (load_model(first), load_model(second))
    output.check()
    write_json(output, run.divergence(*models, samples, seed))
