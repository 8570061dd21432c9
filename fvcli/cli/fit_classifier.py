import click

from fvcli.cli.command import POSITIVE, Group, argument, command, option
from fvcli.cli.output import announce_path, output_for, output_group
from fvcli.cli.shared import INPUT, MACHINE, Given, machine_for

CLASSIFIER = [
    option("-C c", "Inverse regularisation.  [default: by cross-validation]", metavar="C", type=POSITIVE),
    option("--seed", "Of the folds.", metavar="N", type=click.IntRange(0, 2**32 - 1), default=0),
]


@command(
    argument("vectors", "VECTORS"),
    Group("Classifier", CLASSIFIER),
    INPUT.only("select", "labels"),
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
    from fvcli.io.models import save_classifier
    from fvcli.io.vectors import open_vectors
    from fvcli.run import classify

    output = output_for(writing, "classifier", (vectors,))
    chosen = open_vectors(vectors).choose(reading["select"], reading.get("labels"))
    output.check()
    save_classifier(output, classify.fit_classifier(chosen, c, seed, machine_for(running)))
    announce_path(writing, output)
