"""A model's file: its mixture, its preprocessing, and what the fit recorded."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from fvcli.containers.arrays import Container
from fvcli.containers.files import Files
from fvcli.containers.recorded import kind_of, numbers, recorded
from fvcli.containers.source import DAMAGED, reading
from fvcli.core.covariance import singularity
from fvcli.core.gaussian import Diagonal, Full
from fvcli.core.model import Model
from fvcli.core.preprocess import Preprocess
from fvcli.core.softening import Softening
from fvcli.errors import FvError
from fvcli.inputs.arguments import split_path
from fvcli.kinds.parameters import REFIT, read_mixture
from fvcli.output.publish import Output
from fvcli.output.records import Datasets, attributes, to_json, write_record

SOFTENING = ("strength", "temperature", "one_unit")  # in an attribute; the activity is a dataset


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
    if model.columns:
        datasets["columns"] = list(model.columns)
    described = {"family": model.mixture.name, "root": int(steps.root), "positions": int(steps.positions)}
    if model.origin:
        described["origin"] = to_json(model.origin)
    if softening := model.softening:
        datasets["activity"] = softening.activity
        described["softening"] = to_json({name: getattr(softening, name) for name in SOFTENING})
    kind = "estimate" if model.classes else "mixture"
    described["report"] = to_json(model.report)
    return attributes(kind, model.fingerprint, model.options, **described), datasets


class SavedRecipe(NamedTuple):
    """The vector options that the Python encoder keeps beside its model. The commands take their own."""

    options: dict[str, Any]  # as `vector_options` takes them
    whitener: np.ndarray | None = None
    reference: str = ""


def save_model(output: Output, model: Model, recipe: SavedRecipe | None = None) -> None:
    attrs, datasets = model_record(model)
    if recipe and recipe.options:
        attrs["encoder"] = to_json({"options": recipe.options, "reference": recipe.reference})
        if recipe.whitener is not None:
            datasets["whitener"] = recipe.whitener
    write_record(output, attrs, datasets)


def load_recipe(files: Files, argument: str) -> SavedRecipe:
    container = files.open_whole(split_path(argument)[0])
    with reading(container.source.name):
        if not (stored := recorded(container, "encoder")):
            return SavedRecipe({})
        whitener = numbers(container, "whitener") if container.array("whitener") else None
        return SavedRecipe(stored["options"], whitener, stored["reference"])


def load_model(files: Files, argument: str, *, centres: bool = False) -> Model:
    """With `centres`, a bare matrix of them counts as a model too, which is all that VLAD needs."""
    path, inside = split_path(argument)
    container = files.open_whole(path)
    with reading(container.source.name):
        kind = kind_of(container)
        if kind == "classifier":
            raise FvError("it is a classifier, not a model of descriptors", "Give it to predict.")
        if kind not in (None, "mixture", "estimate"):
            raise FvError(f"it is a {kind} file, not a model", "Make a model with fit-gmm or mle.")
        model = read_model(container, inside, centres=centres)
        require_density(model)
    return model


def describe(container: Container) -> dict[str, Any]:
    model = read_model(container)
    return {
        "model_fingerprint": model.fingerprint,
        "family": model.mixture.name,
        "components": model.mixture.components,
        "dimensions": model.mixture.dims,
        "input_dimensions": model.input_dims,
        "vector_length": model.mixture.length,
        "softening": model.softening.summary() if model.softening else "none",
    }


def read_model(container: Container, inside: str = "", *, centres: bool = False) -> Model:
    """The model as it is stored. That of mle may be singular."""
    mixture = read_mixture(container, inside, centres=centres)
    if not container.attributes:
        return Model(mixture)
    constant = _optional(container, "constant_columns")
    history = _optional(container, "log_likelihood")
    classes = tuple(container.texts("labels") or ())
    if len(classes) not in (0, mixture.components) or not all(0 <= at < mixture.dims for at in constant):
        raise FvError("its labels or constant columns do not fit its mixture", DAMAGED)
    return Model(
        mixture,
        _preprocess(container, mixture.dims),
        constant=tuple(map(int, constant)),
        classes=classes,
        history=tuple(history),
        report=recorded(container, "report"),
        options=recorded(container, "options"),
        origin=recorded(container, "origin"),
        columns=tuple(container.texts("columns") or ()),
        softening=_softening(container, mixture.dims),
    )


def _optional(container: Container, key: str) -> list[float]:
    return numbers(container, key).tolist() if container.array(key) else []


def _preprocess(container: Container, dims: int) -> Preprocess:
    root = bool(container.attributes["root"])
    positions = bool(container.attributes["positions"])
    if not container.array("pca_projection"):
        return Preprocess(root, positions=positions)
    projection = numbers(container, "pca_projection")
    origin = numbers(container, "pca_origin")
    if projection.shape != (dims - 2 * positions, origin.size):
        raise FvError("its PCA does not fit its mixture", DAMAGED)
    return Preprocess(root, projection, origin, positions)


def _softening(container: Container, dims: int) -> Softening | None:
    if not (stored := recorded(container, "softening")):
        return None
    softening = Softening(activity=numbers(container, "activity"), **stored)
    in_range = 0 <= softening.strength <= 1 <= softening.temperature and softening.activity.min() > 0
    if softening.activity.shape != (dims,) or not in_range:
        raise FvError("its softening does not fit its mixture", DAMAGED)
    return softening


def require_density(model: Model) -> None:
    """A model from mle may have a singular covariance, under which rows have no density."""
    mixture = model.mixture
    if isinstance(mixture, Full):
        spreads = mixture.distinct_covariances
    elif isinstance(mixture, Diagonal) and mixture.variances.min() <= 0:
        spreads = mixture.variances
    else:
        return
    for k, spread in enumerate(spreads):
        lopsided = np.abs(spread - spread.T).max() > 1e-5 * np.abs(spread).max()
        if cause := "it is not symmetric" if lopsided else singularity(spread):
            which = f"class {model.classes[k]!r}" if model.classes else f"component {k}"
            remedy = "Run mle again with --shrinkage 0.01." if model.classes else REFIT
            raise FvError(f"the covariance of {which} is singular ({cause})", remedy)
