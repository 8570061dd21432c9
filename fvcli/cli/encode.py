from fvcli.cli.command import Given, Group, argument, command
from fvcli.cli.extract import STORED_IMAGES
from fvcli.cli.options.input import LABELS, ROWS, input_options
from fvcli.cli.options.machine import MACHINE
from fvcli.cli.options.output import RESUME, SHARD, job_for, output_group
from fvcli.cli.options.vector import VECTOR, model_option, typed_options
from fvcli.errors import UsageError

MODEL = model_option("From fit-gmm, or any later file; or an .npz or VLFeat .mat.", required=False)


@command(
    argument("inputs", "INPUT..."),
    Group("Model", [MODEL]),
    output_group("vectors", extra=(SHARD, RESUME)),
    VECTOR.only("preset", "pyramid")._replace(brief=False),
    LABELS,
    VECTOR.without("preset", "pyramid"),
    STORED_IMAGES,
    ROWS,
    MACHINE,
)
def encode(
    inputs: tuple[str, ...],
    model: str | None,
    vector: Given,
    describing: Given,
    reading: Given,
    writing: Given,
    running: Given,
) -> None:
    """Turn each image, or each item's descriptors, into one vector.

    INPUT is a file, FILE::PATH, a folder, @LIST or -. Whatever -m records is done again, so with vectors or
    codes there, the new ones are like those. Only --preset mean needs no model.

    Example:
      fvcli encode photos -m model.h5 -o vectors.h5
    """
    from fvcli.encode.run import check, write_encoded, write_vectors
    from fvcli.io.write.matrices import check_records_skipped
    from fvcli.pipeline import Pipeline
    from fvcli.upstream import Inputs

    given = typed_options(vector)
    if not model and given.get("preset") != "mean":
        raise UsageError("encode needs a model", "Give -m MODEL, which fit-gmm makes.")
    source = Inputs(inputs, input_options(reading), describing)
    reference = source.for_reference(vector["reference"])
    with job_for("vectors", writing, running, inputs) as job:
        if source.reading.on_error == "skip":
            check_records_skipped(job.format)
        if model:
            pipeline = Pipeline.load(job.files, model, centres=given.get("preset") == "vlad").overridden(
                **given
            )
            pipeline.require_reductions()
            if pipeline.reductions:
                if job.shard or writing["resume"]:
                    remedy = "Give -m the model, and reduce the whole result."
                    raise UsageError(
                        f"--shard and --resume write vectors, and {model} asks for codes", remedy
                    )
                (codes,) = pipeline.vectors(job, source, reference)
                write_vectors(job.start(), codes, job.machine)
                return
            items = source.items(job, pipeline.rows, job.shard)
        else:
            items = source.items(job, None, job.shard)
            pipeline = Pipeline.of_mean(items).overridden(**given)
        encoder = pipeline.encoder(job, reference)
        check(items, encoder)
        write_encoded(job, items, encoder)
