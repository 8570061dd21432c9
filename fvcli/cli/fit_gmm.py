import re

import click

from fvcli.cli.command import (
    COUNT,
    FILE,
    POSITIVE,
    Given,
    Group,
    Real,
    argument,
    choice,
    command,
    flag,
    option,
)
from fvcli.cli.options.input import INPUT, LABELLING, input_options, require_whole_run
from fvcli.cli.options.machine import MACHINE
from fvcli.cli.options.output import RESUME, SHARD, job_for, output_group
from fvcli.fit.options import COVARIANCES, FitOptions


def sizes(text: str) -> range:
    match = re.fullmatch(r"\s*([0-9]{1,9})(?:-([0-9]{1,9}))?\s*", text)
    if not match or not 1 <= int(match[1]) <= int(match[2] or match[1]):
        raise click.BadParameter(f"{text!r} is neither a number from 1 nor a range such as 1-8")
    return range(int(match[1]), int(match[2] or match[1]) + 1)


MODEL = [
    option(
        "-k --components",
        "How many, or a range such as 1-8 to choose from by BIC.  [default: 64]",
        metavar="K",
        type=sizes,
    ),
    option("--covariance", "[default: diag]", type=choice(*COVARIANCES)),
    flag("--root", "L1 norm, then signed square root (RootSIFT)."),
    option("--pca", "Project on the first D principal axes.", metavar="D", type=COUNT),
    flag("--whiten", "Scale those axes to unit variance."),
    flag("--positions", "Append each descriptor's x and y."),
    option(
        "--floor",
        "Least variance, as a share of a typical one.",
        metavar="SHARE",
        type=Real(0, 1, min_open=True),
        default=FitOptions.floor,
    ),
    option("--sample", "Fit on a uniform sample of the rows.", metavar="N", type=COUNT),
    option("--sample-per-item", "First take at most N rows of each item.", metavar="N", type=COUNT),
    option("--seed", "Of every random choice.", metavar="N", type=click.IntRange(0), default=0),
    option("--restarts", "Keep the best of N starts.  [default: 1 to 8, by size]", metavar="N", type=COUNT),
    option("--max-iter", "[default: 1000]", metavar="N", type=click.IntRange(0)),
    option(
        "--tol", "Stop when a row has this much left to gain.  [default: by size]", metavar="T", type=Real(0)
    ),
    option("--init", "Start from this model, and keep its preprocessing.", metavar="MODEL", type=FILE),
    option("--adapt", "MAP-adapt --init with this relevance factor, often 16.", metavar="R", type=POSITIVE),
    flag("--means-only", "Adapt only the means."),
]


@command(
    argument("inputs", "INPUT..."),
    Group("Model", MODEL, "fitting"),
    INPUT.without(*LABELLING),
    output_group("mixture", extra=(SHARD, RESUME)),
    MACHINE,
)
def fit_gmm(inputs: tuple[str, ...], fitting: Given, reading: Given, writing: Given, running: Given) -> None:
    """Fit a Gaussian mixture to descriptors, by EM.

    INPUT is a file, FILE::PATH, a folder, @LIST or -. With --init and --shard, it writes the
    moments of one EM step, which merge turns into the next model.

    Example:
      fvcli fit-gmm descriptors.h5 -k 256 --root --pca 80 --sample 256000
    """
    from fvcli.fit.command import fit_gmm

    require_whole_run(reading, writing)
    init = fitting.pop("init", None)
    several = fitting.pop("components", None)
    if several and len(several) == 1:
        fitting["components"] = several[0]
        several = None
    with job_for("mixture", writing, running, inputs) as job:
        fit_gmm(job, inputs, FitOptions(**fitting), input_options(reading), init, sizes=several)
