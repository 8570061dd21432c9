from fvcli.cli.command import Given, Group, argument, command
from fvcli.cli.options.input import INPUT, input_options
from fvcli.cli.options.machine import MACHINE
from fvcli.cli.options.output import RESUME, SHARD, job_for, output_group
from fvcli.cli.options.vector import VECTOR, model_option, recipe_options


@command(
    argument("inputs", "INPUT..."),
    Group("Model", [model_option("From fit-gmm or mle, or an .npz or VLFeat .mat.")]),
    VECTOR,
    INPUT,
    output_group("vectors", extra=(SHARD, RESUME)),
    MACHINE,
)
def encode(
    inputs: tuple[str, ...], model: str, vector: Given, reading: Given, writing: Given, running: Given
) -> None:
    """Turn each item's descriptors into one Fisher vector.

    INPUT is a file, FILE::PATH, a folder, @LIST or -.

    Example:
      fvcli encode descriptors.h5 -m descriptors.gmm.h5 --preset vlfeat -o vectors.npy
    """
    from fvcli.encode.run import encode

    with job_for("vectors", writing, running, inputs) as job:
        encode(job, inputs, model, recipe_options(vector), input_options(reading), vector["reference"])
