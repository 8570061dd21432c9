from fvcli.cli.command import Given, Group, argument, command, flag, require_unused
from fvcli.cli.fit_regressor import SURVIVAL
from fvcli.cli.options.input import LABELS, ROWS, input_options
from fvcli.cli.options.machine import MACHINE
from fvcli.cli.options.output import job_for, output_group
from fvcli.cli.options.vector import model_option
from fvcli.errors import FvError, UsageError

JSON = flag("--json", "Print the figures as JSON. The table then needs -o FILE.")


@command(
    argument("inputs", "INPUT..."),
    Group("Model", [model_option("From evaluate --save, fit-classifier, fit-regressor, mle or fit-gmm.")]),
    LABELS,
    SURVIVAL,
    ROWS.without("on_error"),
    output_group("table", extra=(JSON,)),
    MACHINE.without("scheduler"),
)
def predict(inputs: tuple[str, ...], model: str, reading: Given, writing: Given, running: Given) -> None:
    """Write each item's class, number or log-likelihood.

    A classifier or a regressor takes vectors. Classes from mle take descriptors and apply Bayes' rule; add
    --layout BD to classify each row alone. A mixture gives log-likelihoods. When the true labels
    are known, the figures go to standard error. They leave out the groups that training saw.

    Example:
      fvcli predict descriptors.fv.h5 --select 'test/*' -m descriptors.classifier.h5 -o test.csv
    """
    from fvcli.encode.vectors import open_vectors
    from fvcli.io.containers import kind_of
    from fvcli.io.read.options import split_path
    from fvcli.io.write.publish import Output
    from fvcli.io.write.records import write_json
    from fvcli.learn.head import HEAD_KINDS, read_head
    from fvcli.learn.predict import predict_with_classes, predict_with_head, write_likelihoods
    from fvcli.mixture.file import load_model

    options = input_options(reading)
    with job_for("table", writing, running) as job:
        container = job.files.open_whole(split_path(model)[0])
        if kind_of(container) in HEAD_KINDS:
            head = read_head(container)
            naming = [str(option.name) for option in [*LABELS.options, *SURVIVAL.options]]
            require_unused(f"is for descriptors, and a {head.kind} takes vectors", reading, *naming)
            files = [open_vectors(job.files, path).choose(job.files, options) for path in inputs]
            for vectors in files:
                vectors.require_like(
                    model, head.coefficients.shape[1], head.model, head.vector_options, head.stages
                )
            output = job.start()
            predictions = predict_with_head(head, files, job.machine)
        else:
            fitted = load_model(job.files, model)
            catalog = job.catalog(inputs, options)
            output = job.start()
            if len(fitted.classes) < 2:
                if writing["json"]:
                    raise UsageError("--json prints figures, and a mixture's log-likelihoods have none")
                write_likelihoods(output, fitted, catalog, job.machine)
                return
            predictions = predict_with_classes(fitted, catalog, job.machine)

        if not (writing["json"] and output.target == "-"):
            predictions.write(output)
        figures = predictions.figures(options)
        if writing["json"]:
            if figures is None:
                raise FvError("--json prints figures, which need the true answers", "Add --labels FILE.")
            write_json(Output("-", "json"), figures)
