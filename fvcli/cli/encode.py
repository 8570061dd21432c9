from fvcli.cli.command import Group, argument, command
from fvcli.cli.output import announce_path, output_for, output_group
from fvcli.cli.shared import (
    INPUT,
    MACHINE,
    RESUME,
    SHARD,
    VECTOR,
    Given,
    catalog_for,
    encoder_for,
    machine_for,
    model_option,
)
from fvcli.errors import UsageError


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
    from fvcli.io.checkpoint import Checkpoint
    from fvcli.io.shards import Shard
    from fvcli.run import encode as run

    output, machine = output_for(writing, "vectors", inputs), machine_for(running)
    if reading.get("on_error") == "skip" and output.format not in ("h5", "npz", "mat", "hloc"):
        cause = f"--on-error skip must record what it skips, and {output.format} has no room for that"
        raise UsageError(cause, "Write HDF5, npz or mat.")
    encoder = encoder_for(model, vector, reading, machine)
    catalog = catalog_for(inputs, reading)
    output.check()
    encoder.check(catalog)
    shard = Shard(*writing["shard"]) if "shard" in writing else None
    settings = encoder.recipe.model.fingerprint, encoder.options, reading, shard, machine.backend
    checkpoint = Checkpoint.of(output, catalog, *settings) if writing["resume"] else None
    run.encode(catalog, encoder, machine, output, shard, checkpoint)
    if checkpoint:
        checkpoint.finish()
    announce_path(writing, output)
