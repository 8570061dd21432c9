from fvcli.cli.command import Given, Group, argument, command
from fvcli.cli.options.input import INPUT, input_options
from fvcli.cli.options.machine import MACHINE
from fvcli.cli.options.output import job_for, output_group
from fvcli.cli.options.vector import model_option


@command(
    argument("inputs", "INPUT..."),
    Group("Model", [model_option("From fit-classifier, mle or fit-gmm.")]),
    INPUT.without("on_error"),
    output_group("table"),
    MACHINE.without("scheduler"),
)
def predict(inputs: tuple[str, ...], model: str, reading: Given, writing: Given, running: Given) -> None:
    """Write each item's class, or its log-likelihood.

    A classifier takes vectors. The classes from mle take descriptors and apply Bayes' rule; add
    --layout BD to classify each row alone. A mixture gives log-likelihoods. When the true labels
    are known, the accuracy and the confusion matrix go to standard error.

    Example:
      fvcli predict descriptors.fv.h5 --select 'test/*' -m descriptors.classifier.h5 -o test.csv
    """
    from fvcli.learn.predict import predict

    with job_for("table", writing, running) as job:
        predict(job, inputs, model, input_options(reading))
