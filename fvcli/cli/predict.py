from fvcli.cli.command import Group, argument, command
from fvcli.cli.output import output_for, output_group
from fvcli.cli.shared import INPUT, MACHINE, Given, catalog_for, machine_for, model_option, require_unused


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
    from fvcli.core.classifier import Classifier
    from fvcli.io.models import load_predictor
    from fvcli.io.vectors import open_vectors
    from fvcli.run.predict import classify_vectors, score_items

    output, predictor = output_for(writing, "table"), load_predictor(model)
    if isinstance(predictor, Classifier):
        require_unused("is for descriptors, and a classifier takes vectors", reading, "select", "labels")
        vectors = [open_vectors(path).choose(reading["select"], reading.get("labels")) for path in inputs]
        output.check()
        classify_vectors(vectors, predictor, model, output)
    else:
        catalog = catalog_for(inputs, reading)
        output.check()
        score_items(catalog, predictor, machine_for(running), output)
