import click

from fvcli.cli.command import POSITIVE, Given, Group, argument, command, flag, option
from fvcli.cli.options.input import LABELS, input_options
from fvcli.cli.options.machine import MACHINE
from fvcli.cli.options.output import job_for, output_group
from fvcli.learn.options import HeadOptions

HEAD = Group(
    "Training",
    [
        option("-C c", "Inverse regularisation.  [default: by cross-validation]", metavar="C", type=POSITIVE),
        flag("--balance", "Give every class the same total weight."),
        option("--seed", "Of the folds.", metavar="N", type=click.IntRange(0), default=0),
    ],
    "training",
)


@command(
    argument("vectors", "VECTORS"),
    LABELS,
    HEAD,
    output_group("classifier"),
    MACHINE.only("threads", "memory"),
)
def fit_classifier(vectors: str, training: Given, reading: Given, writing: Given, running: Given) -> None:
    """Fit logistic regression to labelled vectors.

    The file that it writes also holds all that made the vectors, so predict needs no other.

    Example:
      fvcli fit-classifier descriptors.fv.h5 --select 'train/*'
    """
    write_head("classifier", vectors, training, reading, writing, running)


def write_head(kind: str, path: str, training: Given, reading: Given, writing: Given, running: Given) -> None:
    from fvcli.encode.vectors import open_vectors
    from fvcli.learn.head import save_head
    from fvcli.learn.train import fit_head

    with job_for(kind, writing, running, (path,)) as job:
        vectors = open_vectors(job.files, path).choose(job.files, input_options(reading))
        output = job.start()
        save_head(output, fit_head(vectors, kind == "regressor", HeadOptions(**training), job.machine))
