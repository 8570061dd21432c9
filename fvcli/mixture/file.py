"""A model's file: its mixture, its preprocessing, and what the fit recorded."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from fvcli.errors import FvError, listing
from fvcli.io.arrays import Container, Stored
from fvcli.io.containers import kind_of, numbers, read, recorded
from fvcli.io.read.arguments import split_path
from fvcli.io.read.discover import MEANS, VARIANCES, WEIGHTS
from fvcli.io.read.files import Files
from fvcli.io.source import DAMAGED, reading
from fvcli.io.stages import Stages
from fvcli.io.write.publish import Output
from fvcli.io.write.records import Datasets, attributes, to_json, write_record
from fvcli.mixture.base import Mixture
from fvcli.mixture.covariance import singularity
from fvcli.mixture.gaussian import Diagonal, Full, Spherical
from fvcli.mixture.model import Model
from fvcli.mixture.poisson import Poisson
from fvcli.mixture.preprocess import Preprocess
from fvcli.mixture.softening import Softening

SOFTENING = ("strength", "temperature", "one_unit", "share")  # in an attribute; the activity is a dataset
MAX_PARAMETERS = 1 << 28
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
    if model.columns:
        datasets["columns"] = list(model.columns)
    for key in ("training_marks", "training_groups"):
        if marks := getattr(model, key):
            datasets[key] = np.array(sorted(marks), np.int64)
    described: dict[str, Any] = {
        "family": model.mixture.name,
        "root": int(steps.root),
        "positions": int(steps.positions),
    }
    if model.stages.origin:
        described["origin"] = to_json(model.stages.origin)
    if steps.arcsinh:
        described["arcsinh"] = steps.arcsinh
    if softening := model.softening:
        datasets["activity"] = softening.activity
        described["softening"] = to_json({name: getattr(softening, name) for name in SOFTENING})
    kind = "estimate" if model.classes else "mixture"
    described["report"] = to_json(model.report)
    return attributes(
        kind, model.fingerprint, model.options, **described, **model.stages.attributes
    ), datasets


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
        stages=Stages.of(container),
        columns=tuple(container.texts("columns") or ()),
        softening=_softening(container, mixture.dims),
        training_marks=read_marks(container, "training_marks"),
        training_groups=read_marks(container, "training_groups"),
    )


def read_marks(container: Container, key: str) -> frozenset[int]:
    stored = container.array(key)
    return frozenset(read(stored).tolist() if stored else ())


def _optional(container: Container, key: str) -> list[float]:
    return numbers(container, key).tolist() if container.array(key) else []


def _preprocess(container: Container, dims: int) -> Preprocess:
    root = bool(container.attributes["root"])
    positions = bool(container.attributes["positions"])
    arcsinh = container.attributes.get("arcsinh")
    if not container.array("pca_projection"):
        return Preprocess(root, positions=positions, arcsinh=arcsinh)
    projection = numbers(container, "pca_projection")
    origin = numbers(container, "pca_origin")
    if projection.shape != (dims - 2 * positions, origin.size):
        raise FvError("its PCA does not fit its mixture", DAMAGED)
    return Preprocess(root, projection, origin, positions, arcsinh)


def _softening(container: Container, dims: int) -> Softening | None:
    if not (stored := recorded(container, "softening")):
        return None
    softening = Softening(activity=numbers(container, "activity"), **stored)
    in_range = 0 <= softening.strength <= 1 <= softening.temperature and softening.activity.min() > 0
    if softening.activity.shape != (dims,) or not (in_range and 0 <= softening.mean_share < 1):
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


def read_mixture(container: Container, inside: str, centres: bool = False) -> Mixture:
    """With `centres`, a lone (K, D) matrix will do. It is for VLAD, which uses only the means."""
    arrays = container.arrays(inside)
    if centres and len(arrays) == 1 and len(arrays[0].shape) == 2 and arrays[0].size:
        points = _values(container, arrays[0])
        return Diagonal(np.full(len(points), 1 / len(points)), points, np.ones_like(points))
    weights = _parameter(container, arrays, WEIGHTS)
    rates = _parameter(container, arrays, ("rates",))
    means = _parameter(container, arrays, MEANS) if rates is None else rates
    spread = _spread(container, arrays) if rates is None else rates
    if weights is None or means is None or spread is None:
        cause = f"it is not a model: it needs weights, means and variances, and has {listing(arrays)}"
        raise FvError(cause, "Make a model with fit-gmm or mle. Bare centres serve for --preset vlad.")
    weights = _shares(weights.ravel())
    fits = means.ndim == 2 and means.size and len(means) == len(weights)
    # Diagonal, full, one full covariance for all, or spherical.
    square = means.shape[1:] * 2
    if not fits or spread.shape not in (means.shape, (len(means), *square), (1, *square), weights.shape):
        shapes = f"weights {weights.shape}, means {means.shape} and variances {spread.shape}"
        raise FvError(f"its {shapes} do not fit", "Store K weights and K x D means, or in MATLAB D x K.")
    variances = spread.diagonal(axis1=1, axis2=2) if spread.ndim == 3 else spread.reshape(len(means), -1)
    if (variances < 0).any():
        k, column = np.argwhere(variances < 0)[0]
        what = "variance" if rates is None else "rate"
        raise FvError(f"component {k} has a negative {what} in column {column}", REFIT)
    if rates is not None:
        return Poisson(weights, rates)
    if spread.ndim == 3:
        return Full(weights, means, spread)
    family = Spherical if spread.ndim == 1 or container.attributes.get("family") == "spherical" else Diagonal
    return family(weights, means, np.broadcast_to(variances, means.shape).copy())


def _parameter(container: Container, arrays: list[Stored], names: tuple[str, ...]) -> np.ndarray | None:
    """The array with the first of `names` that the file has, in whatever group."""
    for name in names:
        found = [stored for stored in arrays if stored.key.rpartition("/")[2].lower() == name]
        if len(found) > 1:
            raise FvError(f"it holds several models: {listing(s.key for s in found)}", "Choose: FILE::PATH.")
        if found:
            return _values(container, found[0])
    return None


def _values(container: Container, stored: Stored) -> np.ndarray:
    """With the components on the first axis. MATLAB has them on the last."""
    if stored.size > MAX_PARAMETERS:
        raise FvError(f"{stored} claims {stored.size} values; the limit is {MAX_PARAMETERS}", DAMAGED)
    values = numbers(container, stored.key)
    return np.ascontiguousarray(values.T) if container.matlab else values


def _spread(container: Container, arrays: list[Stored]) -> np.ndarray | None:
    """Variances or covariances, from whichever form the file has."""
    # The MSR Identity Toolbox calls its variances sigma. Outside MATLAB, that could as well be deviations.
    spread = _parameter(container, arrays, (*VARIANCES, "sigma") if container.matlab else VARIANCES)
    inverses = _parameter(container, arrays, ("invcov",)) if spread is None else None  # SIDEKIT's
    if inverses is None:
        return spread
    square = inverses.ndim == 3 and inverses.shape[1] == inverses.shape[2]
    least = (np.linalg.eigvalsh(inverses) if square else inverses).min(initial=1)
    if least < np.finfo(np.float64).tiny:
        raise FvError("its invcov is not positive definite", REFIT)
    return np.linalg.inv(inverses) if square else 1 / inverses


def _shares(weights: np.ndarray) -> np.ndarray:
    """The weights, made to sum to 1 where another tool has rounded them."""
    if (weights <= 0).any():
        k = weights.argmin()
        raise FvError(f"component {k} has the weight {weights[k]:g}", REFIT)
    total = math.fsum(weights) if weights.max(initial=0) < 1e100 else math.inf
    if abs(total - 1) > 0.05:
        raise FvError(f"its weights sum to {total:g}, not 1", REFIT)
    return weights / total if abs(total - 1) > 1e-12 else weights  # fvcli's own keep their bits
