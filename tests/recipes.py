"""A small model and items for every branch of a recipe, and their vectors by NumPy in float64."""

import numpy as np

from fvcli.backends import choose_backend
from fvcli.batch import Batch, Rows
from fvcli.encode.encoder import Encoder
from fvcli.encode.options import vector_options
from fvcli.encode.recipe import Recipe
from fvcli.engine.executor import Machine
from fvcli.mixture.gaussian import Diagonal, Full, Spherical
from fvcli.mixture.model import Model
from fvcli.mixture.poisson import Poisson
from fvcli.mixture.preprocess import Preprocess
from fvcli.mixture.softening import Softening

K, D = 3, 4
# What each differs in: the model's kind, and the vector's options.
CASES = {
    "improved": ("diag", {}),
    "softened": ("softened", {}),
    "softened pyramid": ("softened", {"pyramid": "1x1,2x1", "parts": "means,variances"}),
    "skimage": ("diag", {"preset": "skimage", "temperature": 3}),
    "score": ("diag", {"preset": "score"}),
    "intra": ("diag", {"norm": "intra", "power": 0.7, "parts": "weights,variances"}),
    "pyramid": ("diag", {"pyramid": "1x1,3x2"}),
    "whitened": ("diag", {"information": "exact"}),
    "far component": ("far", {"pyramid": "1x2"}),
    "preprocessed": ("preprocessed", {}),
    "constant": ("constant", {}),
    "spherical": ("spherical", {}),
    "spherical score": ("spherical", {"preset": "score"}),
    "full": ("full", {"pyramid": "1x1,1x2", "temperature": 2}),
    "full score": ("full", {"preset": "score"}),
    "poisson": ("poisson", {"norm": "intra"}),
    "poisson score": ("poisson", {"preset": "score"}),
    "vlad": ("diag", {"preset": "vlad"}),
    "mean": ("preprocessed", {"preset": "mean"}),
}


def model_of(kind, random):
    weights = np.array([0.5, 0.3, 0.2])
    means = random.normal(size=(K, D))
    variances = random.uniform(0.5, 2, (K, D))
    if kind == "far":
        means[2], variances[2] = 40, 1e-6
    mixture = Diagonal(weights, means, variances)
    if kind == "softened":
        return Model(mixture, softening=Softening(1.0, 4.0, np.ones(D), False, share=0.3))
    if kind == "preprocessed":
        steps = Preprocess(True, random.normal(size=(2, D)), random.normal(size=D), True, arcsinh=2.0)
        return Model(mixture, steps)
    if kind == "constant":
        means[:, 1] = 7
        return Model(mixture, constant=(1,))
    if kind == "spherical":
        return Model(Spherical(weights, means, variances[:, :1].repeat(D, axis=1)))
    if kind == "full":
        factors = random.normal(size=(K, D, 2 * D))
        return Model(Full(weights, means, factors @ factors.swapaxes(1, 2) / D))
    if kind == "poisson":
        return Model(Poisson(weights, variances * [2, 3, 1, 0]))
    return Model(mixture)


def case(name, lengths):
    """A model, options, and items of those lengths with weights and positions."""
    kind, options = CASES[name]
    random = np.random.default_rng(0)
    model = model_of(kind, random)
    items = []
    for length in lengths:
        values = (
            random.poisson([2, 3, 1, 0], (length, D))
            if kind == "poisson"
            else random.normal(size=(length, D))
        )
        if kind == "far":
            values[::5] = 40 + values[::5] / 1000
        items.append(Rows(values.astype(float), random.uniform(0.5, 2, length), random.random((length, 2))))
    return model, vector_options(**options), items


def encoder_for(model, options, backend):
    whitener = None
    if options.estimated:  # any matrix will do
        whitener = np.random.default_rng(0).normal(size=(model.mixture.length,) * 2)
    return Encoder.for_recipe(Recipe(model, options, whitener), Machine(backend=backend))


def expected(model, options, items):
    return encoder_for(model, options, choose_backend("numpy", "double")).encode_batch(Batch.of(items))
