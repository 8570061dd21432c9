from fvcli.cli.command import Given, Group, argument, command, flag
from fvcli.cli.extract import STORED_IMAGES
from fvcli.cli.fit_regressor import SURVIVAL
from fvcli.cli.options.input import LABELS, ROWS, input_options
from fvcli.cli.options.machine import MACHINE
from fvcli.cli.options.output import job_for, output_group
from fvcli.cli.options.vector import model_option
from fvcli.errors import FvError, UsageError

JSON = flag("--json", "Print the figures as JSON. The table then needs -o FILE.csv.")


@command(
    argument("inputs", "INPUT..."),
    Group("Model", [model_option("From evaluate --save, fit-classifier, fit-regressor, mle or fit-gmm.")]),
    output_group("table", extra=(JSON,)),
    LABELS,
    SURVIVAL,
    STORED_IMAGES,
    ROWS.without("on_error"),
    MACHINE.without("scheduler"),
)
def predict(
    inputs: tuple[str, ...], model: str, describing: Given, reading: Given, writing: Given, running: Given
) -> None:
    """Write each item's class, number or log-likelihood.

    A classifier or a regressor holds its whole pipeline, so INPUT is images, descriptors, vectors or
    codes. Classes from mle apply Bayes' rule; add --layout BD to classify each row alone. A mixture
    gives log-likelihoods. When the true labels are known, the figures go to standard error. They
    leave out the items and groups that training saw.

    Example:
      fvcli predict new-photos/ -m classifier.h5 -o predictions.csv
    """
    from fvcli.io.write.publish import Output
    from fvcli.io.write.records import write_json
    from fvcli.learn.predict import predict_with_classes, predict_with_head, write_likelihoods
    from fvcli.pipeline import Pipeline
    from fvcli.upstream import Inputs

    source = Inputs(inputs, input_options(reading), describing)
    target = writing.get("output", "-")
    only_figures = writing["json"] and (target == "-" or target.lower().endswith(".json"))
    with job_for("report" if only_figures else "table", writing, running) as job:
        pipeline = Pipeline.load(job.files, model)
        job.start()  # so that a taken name is refused before any image is read
        if pipeline.head:
            predictions = predict_with_head(pipeline.head, pipeline.vectors(job, source), job.machine)
        else:
            fitted = pipeline.required_model()
            if pipeline.product:
                raise FvError(f"{model}: it predicts nothing", "Make a classifier with fit-classifier.")
            if writing["json"] and len(fitted.classes) < 2:
                raise UsageError("--json prints figures, and a mixture's log-likelihoods have none")
            catalog = source.descriptors(job, pipeline.rows)
            if len(fitted.classes) < 2:
                write_likelihoods(job.start(), fitted, catalog, job.machine)
                return
            predictions = predict_with_classes(fitted, catalog, job.machine)

        output = job.start()
        if not only_figures:
            predictions.write(output)
        figures = predictions.figures(source.reading)
        if writing["json"]:
            if figures is None:
                cause = "--json prints figures, which need the true answers"
                raise FvError(cause, f"Add {predictions.missing_option}.")
            write_json(output if only_figures else Output("-", "json"), figures)
