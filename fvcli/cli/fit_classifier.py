from typing import Any

import click

from fvcli.cli.command import POSITIVE, Given, Group, argument, command, flag, option
from fvcli.cli.extract import STORED_IMAGES
from fvcli.cli.options.input import LABELS, ROWS, input_options
from fvcli.cli.options.machine import MACHINE
from fvcli.cli.options.output import job_for, output_group
from fvcli.cli.options.vector import model_option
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
MODEL = Group("Model", [model_option("To encode images or descriptors first.", required=False)])
UPSTREAM = (STORED_IMAGES, ROWS.without("on_error"), MACHINE.without("scheduler"))


@command(argument("items", "INPUT"), MODEL, HEAD, output_group("classifier"), LABELS, *UPSTREAM)
def fit_classifier(**given: Any) -> None:
    """Fit logistic regression to labelled vectors.

    With -m, INPUT may also be images or descriptors. The classifier holds all that made its
    vectors, so predict needs no other file.

    Example:
      fvcli fit-classifier descriptors.fv.h5 --select 'train/*'
    """
    write_head("classifier", **given)


def write_head(
    kind: str,
    items: str,
    model: str | None,
    training: Given,
    describing: Given,
    reading: Given,
    writing: Given,
    running: Given,
) -> None:
    from fvcli.learn.head import save_head
    from fvcli.learn.train import fit_head
    from fvcli.pipeline import Pipeline
    from fvcli.upstream import Inputs

    with job_for(kind, writing, running, (items,)) as job:
        pipeline = Pipeline.load(job.files, model) if model else Pipeline("")
        job.start()  # so that a taken name is refused before any image is read
        (vectors,) = pipeline.vectors(job, Inputs([items], input_options(reading), describing))
        save_head(job.start(), fit_head(vectors, kind == "regressor", HeadOptions(**training), job.machine))
