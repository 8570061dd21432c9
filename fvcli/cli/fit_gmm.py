import re

import click

from fvcli.cli.command import FILE, Given, Group, argument, command, option
from fvcli.cli.extract import IMAGES
from fvcli.cli.options.declared import declared_option
from fvcli.cli.options.input import LABELS, ROWS, input_options, require_whole_run
from fvcli.cli.options.machine import MACHINE
from fvcli.cli.options.output import RESUME, SHARD, job_for, output_group
from fvcli.errors import UsageError
from fvcli.fit.options import FIT_OPTIONS, FitOptions


def size_range(text: str) -> range:
    match = re.fullmatch(r"\s*([0-9]{1,9})(?:-([0-9]{1,9}))?\s*", text)
    if not match or not 1 <= int(match[1]) <= int(match[2] or match[1]):
        raise click.BadParameter(f"{text!r} is neither a number from 1 nor a range such as 1-8")
    return range(int(match[1]), int(match[2] or match[1]) + 1)


DECLARED = Group("Model", [declared_option(declared) for declared in FIT_OPTIONS.values()])
ADAPTING = ("adapt", "means_only")
# The options of one fit from scratch, as evaluate's --try takes them.
FITTING = DECLARED.without(*ADAPTING)
MODEL = [
    declared_option(
        FIT_OPTIONS["components"],
        help="How many, or a range such as 1-8 to choose from by BIC.  [default: 64, or fewer for few rows]",
        type=size_range,
    ),
    *FITTING.without("components").options,
    option("--init", "Start from this model, and keep its preprocessing.", metavar="MODEL", type=FILE),
    *DECLARED.only(*ADAPTING).options,
]


@command(
    argument("inputs", "INPUT..."),
    Group("Model", MODEL, "fitting"),
    output_group("mixture", extra=(SHARD, RESUME)),
    LABELS,
    IMAGES,
    ROWS,
    MACHINE,
)
def fit_gmm(
    inputs: tuple[str, ...], fitting: Given, describing: Given, reading: Given, writing: Given, running: Given
) -> None:
    """Fit a Gaussian mixture to descriptors or images, by EM.

    INPUT is a file, FILE::PATH, a folder, @LIST or -. With --init and --shard, it writes the
    moments of one EM step, which merge turns into the next model.

    Example:
      fvcli fit-gmm photos -k 256 --sample 256000
    """
    from fvcli.fit.report import announce
    from fvcli.fit.run import Fit
    from fvcli.fit.selection import best_by_bic
    from fvcli.mixture.file import save_model
    from fvcli.pipeline import Pipeline
    from fvcli.upstream import Inputs

    require_whole_run(reading, writing)
    init_path = fitting.pop("init", None)
    sizes = fitting.pop("components", ())
    options = FitOptions(components=sizes[0] if sizes else None, **fitting)
    several = len(sizes) > 1
    with job_for("mixture", writing, running, inputs) as job:
        if several and (init_path or job.shard):
            raise UsageError("a range for -k does not go with --init or --shard", "Give one number.")
        earlier = Pipeline.load(job.files, init_path) if init_path else None
        init = earlier.required_model() if earlier else None
        source = Inputs(inputs, input_options(reading), describing)
        catalog = source.descriptors(job, earlier.rows if earlier else None, row_labels=True)
        # Only a whole fit of one size has a state to save, so the job refuses --resume for the others.
        resumable = None if job.shard or several else catalog
        output = job.start(
            resumable, options, source.reading, catalog.stages.making, init and init.fingerprint
        )
        if job.shard:
            Fit.of(catalog, options, init, job.machine).write_step(job.shard, output)
            return
        if several:
            model = best_by_bic(catalog, options, sizes, job.machine)
        else:
            model = Fit.of(catalog, options, init, job.machine).run(job.checkpoint)
        save_model(output, model)
        announce(model)
