import click

from fvcli.cli.command import Given, Group, argument, command, option
from fvcli.cli.options.output import job_for, output_group

SAMPLING = [
    option(
        "--samples",
        "Where there is no closed form.",
        metavar="N",
        type=click.IntRange(100, 10**8),
        default=100_000,
    ),
    option("--seed", "Of those samples.", metavar="N", type=click.IntRange(0), default=0),
]


@command(
    argument("first", "MODEL"),
    argument("second", "MODEL2"),
    Group("Monte Carlo", SAMPLING),
    output_group("report"),
)
def divergence(first: str, second: str, samples: int, seed: int, writing: Given) -> None:
    """Print the Kullback-Leibler divergence KL(MODEL || MODEL2).

    It is in nats a row. For models of one shape, `quadratic` is d'Id/2, which it tends to as they
    approach.

    Example:
      fvcli divergence descriptors.gmm.h5 adapted.h5
    """
    from fvcli.io.write.records import write_json
    from fvcli.mixture.divergence import divergence_bytes, kullback_leibler, quadratic_form, require_one_space
    from fvcli.pipeline import Pipeline
    from fvcli.progress import progress

    with job_for("report", writing, {}) as job:
        models = [Pipeline.load(job.files, path).required_model() for path in (first, second)]
        output = job.start()
        require_one_space(*models)
        p, q = (model.mixture for model in models)
        job.machine.admit(divergence_bytes(p, q, samples))
        density_of = job.machine.backend.log_density
        with progress("divergence", 2 * samples, "points") as advance:
            result = kullback_leibler(p, q, samples, seed, density_of, advance)
            result["quadratic"] = (
                None if result["kl"] is None else quadratic_form(p, q, samples, density_of, advance)
            )
        write_json(output, result)
