from __future__ import annotations

import math
import sys
from typing import TYPE_CHECKING

import click

from fvcli.cli.command import (
    POSITIVE,
    Given,
    Group,
    Real,
    argument,
    choice,
    command,
    flag,
    option,
    require_unused,
)
from fvcli.cli.extract import IMAGES
from fvcli.cli.options.input import LABELS, ROWS, input_options, require_whole_run
from fvcli.cli.options.machine import MACHINE
from fvcli.cli.options.output import SHARD, job_for, output_group
from fvcli.mle.options import MleOptions

if TYPE_CHECKING:
    from fvcli.engine.job import Job

ESTIMATE = [
    option("--family", "[default: gaussian]", type=choice("gaussian", "poisson")),
    option(
        "--covariance",
        "shared: one for all classes.  [default: full]",
        type=choice("full", "diag", "spherical", "shared"),
    ),
    option("--known-covariance", "Estimate only the mean, under this covariance.", metavar="VALUES"),
    option("--ddof", "Divide the scatter by n - N.", metavar="N", type=click.IntRange(0), default=0),
    option("--shrinkage", "Move this share of the covariance to a sphere.", metavar="SHARE", type=Real(0, 1)),
    flag("--per-item", "Make each item a class."),
    flag("--bayes", "Add the posterior, MAP and credible intervals."),
    option("--prior-mean", "[default: the mean of all rows]", metavar="VALUES"),
    option(
        "--prior-count", "The rows that the prior mean is worth.  [default: 1]", metavar="N", type=POSITIVE
    ),
    option("--prior-covariance", "[default: the variances of all rows]", metavar="VALUES"),
    option("--prior-dof", "The inverse Wishart's.  [default: D + 2]", metavar="N", type=POSITIVE),
    option(
        "--credible",
        "The intervals' mass.",
        metavar="P",
        type=Real(0, 1, min_open=True, max_open=True),
        default=0.95,
    ),
]


@command(
    argument("inputs", "INPUT..."),
    Group("Estimate", ESTIMATE, "estimating"),
    output_group("estimate", extra=(SHARD,)),
    LABELS,
    ROWS,
    IMAGES,
    MACHINE,
)
def mle(
    inputs: tuple[str, ...],
    estimating: Given,
    describing: Given,
    reading: Given,
    writing: Given,
    running: Given,
) -> None:
    """Estimate a Gaussian or Poisson for each class.

    It prints the maximum-likelihood estimates: a table on a terminal, and JSON elsewhere.
    -o FILE.h5 saves a model for -m. VALUES is numbers with commas between, or a
    file of them. A covariance is one variance, D variances, or a D x D matrix.

    Example:
      fvcli mle iris.csv --label-column Species --covariance shared
    """
    from fvcli.mle.run import mle
    from fvcli.upstream import Inputs

    require_whole_run(reading, writing)
    per_item = estimating.pop("per_item")
    if per_item:
        require_unused(
            "and --per-item both name the classes",
            {key: reading.get(key) for key in ("labels", "folder_labels", "label_column")},
        )
    readable = writing.get("output", "-") == "-" and "format" not in writing and sys.stdout.isatty()
    with job_for("estimate", writing, running) as job:
        for name in {"known_covariance", "prior_mean", "prior_covariance"} & set(estimating):
            estimating[name] = _values(job, estimating[name])
        options = MleOptions(**estimating)
        catalog = Inputs(inputs, input_options(reading), describing).descriptors(job, row_labels=True)
        mle(job, catalog, options, per_item, readable)


def _values(job: Job, text: str) -> tuple[float, ...]:
    try:
        values = tuple(map(float, text.replace(";", ",").split(",")))
    except ValueError:
        item = job.catalog([text], input_options({})).items[0]
        return tuple(item.read(0, item.rows).values.astype(float).ravel().tolist())
    if not all(map(math.isfinite, values)):
        raise click.BadParameter(f"{text} is not finite")
    return values
