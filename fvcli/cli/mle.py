import math

import click

from fvcli.cli.command import POSITIVE, Group, Real, argument, choice, command, flag, option
from fvcli.cli.output import output_for, output_group
from fvcli.cli.shared import (
    INPUT,
    MACHINE,
    SHARD,
    Given,
    catalog_for,
    machine_for,
    require_unused,
    require_whole_run,
)
from fvcli.core.options import MleOptions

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
    INPUT,
    output_group("estimate", extra=(SHARD,)),
    MACHINE,
)
def mle(inputs: tuple[str, ...], estimating: Given, reading: Given, writing: Given, running: Given) -> None:
    """Estimate a Gaussian or Poisson for each class.

    It prints the maximum-likelihood estimates as JSON;
    -o FILE.h5 saves a model for -m. VALUES is numbers with commas between, or a
    file of them. A covariance is one variance, D variances, or a D x D matrix.

    Example:
      fvcli mle iris.csv --label-column Species --covariance shared
    """
    from fvcli.io.shards import Shard
    from fvcli.run import mle as run

    require_whole_run(reading, writing)
    per_item = estimating.pop("per_item")
    if per_item:
        require_unused(
            "and --per-item both name the classes",
            {key: reading.get(key) for key in ("labels", "label_column")},
        )
    for name in {"known_covariance", "prior_mean", "prior_covariance"} & set(estimating):
        estimating[name] = _values(estimating[name])
    options, output = MleOptions(**estimating), output_for(writing, "estimate")
    catalog = catalog_for(inputs, reading, row_labels=True)
    output.check()
    run.mle(
        catalog,
        options,
        per_item,
        machine_for(running),
        output,
        Shard(*writing["shard"]) if "shard" in writing else None,
    )


def _values(text: str) -> tuple[float, ...]:
    try:
        values = tuple(map(float, text.replace(";", ",").split(",")))
    except ValueError:
        item = catalog_for((text,), {}).items[0]
        return tuple(item.read(0, item.rows).values.astype(float).ravel().tolist())
    if not all(map(math.isfinite, values)):
        raise click.BadParameter(f"{text} is not finite")
    return values
