"""Model files: fvcli's own, an .npz of parameters, and VLFeat's mixtures in .mat."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fvcli.core.classes import singularity
from fvcli.core.classifier import Classifier
from fvcli.core.gaussian import Diagonal, Full, Spherical
from fvcli.core.mixture import Mixture
from fvcli.core.model import Model
from fvcli.core.poisson import Poisson
from fvcli.core.preprocess import Preprocess
from fvcli.errors import FvError, listing
from fvcli.io.arguments import split_path
from fvcli.io.arrays import Container
from fvcli.io.publish import Output
from fvcli.io.records import Datasets, attributes, to_json, write_record
from fvcli.io.results import kind_of, numbers, open_whole, recorded
from fvcli.io.source import DAMAGED, find, reading

MOST_PARAMETERS = 1 << 28
REFIT = "Fit the model again."


def model_record(model: Model) -> tuple[dict[str, Any], Datasets]:
    steps = model.preprocess
    datasets: Datasets = {**model.mixture.arrays()}
    if steps.projection is not None:
        datasets |= {"pca_projection": steps.projection, "pca_origin": steps.origin}
    if model.constant:
        datasets["constant_columns"] = np.array(model.constant)
    if model.history:
        datasets["log_likelihood"] = np.array(model.history)
    if model.classes:
        datasets["labels"] = list(model.classes)
    described = {"family": model.mixture.name, "root": int(steps.root), "positions": int(steps.positions)}
    kind = "estimate" if model.classes else "mixture"
    return attributes(
        kind, model.fingerprint, model.options, **described, report=to_json(model.report)
    ), datasets


def save_model(output: Output, model: Model) -> None:
    write_record(output, *model_record(model))


def load_model(argument: str) -> Model:
    model = load_predictor(argument)
    if isinstance(model, Classifier):
        raise FvError(f"{argument}: it is a classifier, not a model of descriptors", "Give it to predict.")
    return model


def load_predictor(argument: str) -> Model | Classifier:
    path, inside = split_path(argument)
    container = open_whole(find(path))
    with reading(container.source.name):
        kind = kind_of(container)
        if kind == "classifier":
            return read_classifier(container)
        if kind not in (None, "mixture", "estimate"):
            raise FvError(f"it is a {kind} file, not a model", "Make a model with fit-gmm or mle.")
        model = read_model(container, inside)
        require_density(model)
    return model


def read_model(container: Container, inside: str = "") -> Model:
    """The model as it is stored. That of mle may be singular."""
    mixture, attrs = _mixture(container, inside), container.attributes
    if not attrs:
        return Model(mixture)

    def optional(key: str) -> np.ndarray | None:
        return numbers(container, key) if container.array(key) else None

    projection, origin = optional("pca_projection"), optional("pca_origin")
    steps = Preprocess(bool(attrs["root"]), projection, origin, bool(attrs["positions"]))
    constant, history = (
        () if a is None else a.tolist() for a in map(optional, ("constant_columns", "log_likelihood"))
    )
    if projection is not None and (
        origin is None or projection.shape != (mixture.dims - 2 * steps.positions, origin.size)
    ):
        raise FvError("its PCA does not fit its mixture", DAMAGED)
    classes = tuple(container.texts("labels") or ())
    if len(classes) not in (0, mixture.components) or not all(
        0 <= column < mixture.dims for column in constant
    ):
        raise FvError("its labels or constant columns do not fit its mixture", DAMAGED)
    report, options = recorded(container, "report"), recorded(container, "options")
    return Model(mixture, steps, tuple(map(int, constant)), classes, tuple(history), report, options)


def _mixture(container: Container, inside: str) -> Mixture:
    arrays = container.arrays(inside)

    def parameter(*names: str) -> np.ndarray | None:
        for name in names:
            found = [stored for stored in arrays if stored.key.rpartition("/")[2].lower() == name]
            if len(found) > 1:
                raise FvError(
                    f"it holds several models: {listing(s.key for s in found)}", "Choose: FILE::PATH."
                )
            if found and found[0].size > MOST_PARAMETERS:
                raise FvError(
                    f"its {name} claim {found[0].size} values; the limit is {MOST_PARAMETERS}", DAMAGED
                )
            if found:
                values = numbers(container, found[0].key)
                return np.ascontiguousarray(values.T) if container.matlab else values
        return None

    weights, rates = parameter("weights", "priors"), parameter("rates")
    means, spread = (
        (rates, rates) if rates is not None else (parameter("means"), parameter("variances", "covariances"))
    )
    if weights is None or means is None or spread is None:
        held = listing(stored.key or f"an array {stored.shape}" for stored in arrays)
        cause = f"it is not a model: it needs weights, means and variances, and has {held}"
        raise FvError(cause, "Make a model with fit-gmm or mle.")
    weights = weights.ravel()
    fits = means.ndim == 2 and means.size and len(means) == len(weights)
    if not fits or spread.shape not in (means.shape, (*means.shape, means.shape[1]), weights.shape):
        shapes = f"weights {weights.shape}, means {means.shape} and variances {spread.shape}"
        raise FvError(f"its {shapes} do not fit", "Store K weights and K x D means, or in MATLAB D x K.")
    total = math.fsum(weights)
    if weights.min() <= 0:
        raise FvError(f"component {weights.argmin()} has the weight {weights.min():g}", REFIT)
    if abs(total - 1) > 0.05:
        raise FvError(f"its weights sum to {total:g}, not 1", REFIT)
    weights = weights / total if abs(total - 1) > 1e-12 else weights
    variances = spread.diagonal(axis1=1, axis2=2) if spread.ndim == 3 else spread.reshape(len(means), -1)
    for k, column in np.argwhere(variances < 0)[:1]:
        raise FvError(
            f"component {k} has a negative {'variance' if rates is None else 'rate'} in column {column}",
            REFIT,
        )
    if rates is not None:
        return Poisson(weights, rates)
    if spread.ndim == 3:
        return Full(weights, means, spread)
    spherical = spread.ndim == 1 or container.attributes.get("family") == "spherical"
    return (Spherical if spherical else Diagonal)(
        weights, means, np.broadcast_to(variances, means.shape).copy()
    )


def require_density(model: Model) -> None:
    mixture = model.mixture
    if mixture.discrete or (isinstance(mixture, Diagonal) and mixture.variances.min() > 0):
        return
    for k in range(mixture.components):
        covariance = mixture.covariance(k)
        lopsided = np.abs(covariance - covariance.T).max() > 1e-5 * np.abs(covariance).max()
        if cause := "it is not symmetric" if lopsided else singularity(covariance):
            which = f"class {model.classes[k]!r}" if model.classes else f"component {k}"
            remedy = "Run mle again with --shrinkage 0.01." if model.classes else REFIT
            raise FvError(f"the covariance of {which} is singular ({cause})", remedy)


def save_classifier(output: Output, classifier: Classifier) -> None:
    attrs = attributes(
        "classifier", classifier.model, classifier.vector_options, report=to_json(classifier.report)
    )
    datasets = {"coefficients": classifier.coefficients, "intercepts": classifier.intercepts}
    write_record(output, attrs, {**datasets, "classes": list(classifier.classes)})


def read_classifier(container: Container) -> Classifier:
    classes = tuple(container.texts("classes") or ())
    coefficients, intercepts = numbers(container, "coefficients"), numbers(container, "intercepts")
    if coefficients.ndim != 2 or not (len(coefficients),) == intercepts.shape == (len(classes),):
        raise FvError("its classes, coefficients and intercepts do not fit", DAMAGED)
    model = container.attributes["model_fingerprint"]
    return Classifier(
        classes,
        coefficients,
        intercepts,
        model,
        recorded(container, "options"),
        recorded(container, "report"),
    )
