import click

from fvcli.cli.command import COUNT, FILE, POSITIVE, Group, Real, argument, choice, command, flag, option
from fvcli.cli.output import announce_path, output_for, output_group
from fvcli.cli.shared import INPUT, MACHINE, RESUME, SHARD, Given, catalog_for, machine_for, require_whole_run
from fvcli.core.options import COVARIANCES, FitOptions

MODEL = [
    option("-k --components", "The number of components.  [default: 64]", metavar="K", type=COUNT),
    option("--covariance", "[default: diag]", type=choice(*COVARIANCES)),
    flag("--root", "L1 norm, then signed square root (RootSIFT)."),
    option("--pca", "Project on the first D principal axes.", metavar="D", type=COUNT),
    flag("--whiten", "Scale those axes to unit variance."),
    flag("--positions", "Append each descriptor's x and y."),
    option(
        "--floor",
        "Least variance, as a share of the pooled one.",
        metavar="SHARE",
        type=Real(0, 1, min_open=True),
        default=FitOptions.floor,
    ),
    option("--sample", "Fit on a uniform sample of the rows.", metavar="N", type=COUNT),
    option("--sample-per-item", "First take at most N rows of each item.", metavar="N", type=COUNT),
    option("--seed", "Of every random choice.", metavar="N", type=click.IntRange(0), default=0),
    option("--restarts", "Keep the best of N starts.  [default: 1; tiny data 8]", metavar="N", type=COUNT),
    option("--max-iter", "[default: 100; tiny data 500]", metavar="N", type=click.IntRange(0)),
    option("--tol", "Stop at this gain a row.  [default: 0.005 or less]", metavar="T", type=Real(0)),
    option("--init", "Start from this model, and keep its preprocessing.", metavar="MODEL", type=FILE),
    option("--adapt", "MAP-adapt --init with this relevance factor, often 16.", metavar="R", type=POSITIVE),
    flag("--means-only", "Adapt only the means."),
]


@command(
    argument("inputs", "INPUT..."),
    Group("Model", MODEL, "fitting"),
    INPUT.without("labels"),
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
    from fvcli.io.checkpoint import Checkpoint
    from fvcli.io.models import load_model, save_model
    from fvcli.io.shards import Shard
    from fvcli.run.fit import Fit
    from fvcli.run.iteration import announce

    require_whole_run(reading, writing)
    output, machine = output_for(writing, "mixture", inputs), machine_for(running)
    start = fitting.pop("init", None)
    options, init = FitOptions(**fitting), load_model(start) if start else None
    catalog = catalog_for(inputs, reading, row_labels=True)
    output.check()
    fit = Fit.of(catalog, options, init, machine)
    if "shard" in writing:
        fit.write_step(Shard(*writing["shard"]), output)
        return
    settings = options, reading, init and init.fingerprint, machine.backend
    checkpoint = Checkpoint.of(output, catalog, *settings) if writing["resume"] else None
    model = fit.run(checkpoint)
    save_model(checkpoint.output if checkpoint else output, model)
    if checkpoint:
        checkpoint.finish()
    announce(model)
    announce_path(writing, output)
