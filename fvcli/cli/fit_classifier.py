import click

from fvcli.cli.command import POSITIVE, Given, Group, argument, command, flag, option
from fvcli.cli.options.input import INPUT, NAMING, input_options
from fvcli.cli.options.machine import MACHINE
from fvcli.cli.options.output import job_for, output_group
from fvcli.learn.options import ClassifierOptions

CLASSIFIER = Group(
    "Classifier",
    [
        option("-C c", "Inverse regularisation.  [default: by cross-validation]", metavar="C", type=POSITIVE),
        flag("--balance", "Give every class the same total weight."),
        option("--seed", "Of the folds.", metavar="N", type=click.IntRange(0), default=0),
    ],
    "classifying",
)


@command(
    argument("vectors", "VECTORS"),
    CLASSIFIER,
    INPUT.only(*NAMING),
    output_group("classifier"),
    MACHINE.only("threads", "memory"),
)
def fit_classifier(vectors: str, classifying: Given, reading: Given, writing: Given, running: Given) -> None:
    """Fit Fisher-kernel logistic regression to labelled vectors.

    Example:
      fvcli fit-classifier descriptors.fv.h5 --select 'train/*'
    """
    from fvcli.learn.train import fit_classifier

    with job_for("classifier", writing, running, (vectors,)) as job:
        fit_classifier(job, vectors, ClassifierOptions(**classifying), input_options(reading))
