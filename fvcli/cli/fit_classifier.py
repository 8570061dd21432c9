import click

from fvcli.cli.command import POSITIVE, Given, Group, argument, command, option
from fvcli.cli.options.input import INPUT, NAMING, input_options
from fvcli.cli.options.machine import MACHINE
from fvcli.cli.options.output import job_for, output_group

CLASSIFIER = [
    option("-C c", "Inverse regularisation.  [default: by cross-validation]", metavar="C", type=POSITIVE),
    option("--seed", "Of the folds.", metavar="N", type=click.IntRange(0, 2**32 - 1), default=0),
]


@command(
    argument("vectors", "VECTORS"),
    Group("Classifier", CLASSIFIER),
    INPUT.only(*NAMING),
    output_group("classifier"),
    MACHINE.only("threads", "memory"),
)
def fit_classifier(
    vectors: str, c: float | None, seed: int, reading: Given, writing: Given, running: Given
) -> None:
    """Fit Fisher-kernel logistic regression to labelled vectors.

    Example:
      fvcli fit-classifier descriptors.fv.h5 --select 'train/*'
    """
    from fvcli.commands.fit_classifier import fit_classifier

    with job_for("classifier", writing, running, (vectors,)) as job:
        fit_classifier(job, vectors, input_options(reading), c, seed)
