"""Every backend keeps a vector within 5e-4 of the formulas in float64, whatever the model and the item."""

import numpy as np
import oracle
import pytest
from support import distance, encode

from fvcli.backends.encoder import BatchEncoder
from fvcli.mixture.gaussian import Diagonal

PROMISE = 5e-4
MAX_WORK = 1_000_000  # rows x components x columns, which the oracle holds at once


def drawn(random, mixture, count, width=1.0):
    components = random.choice(mixture.components, count, p=mixture.weights)
    noise = random.normal(size=(count, mixture.dims))
    return mixture.means[components] + width * mixture.deviations[components] * noise


def random_mixture(random, components, dims, separation=3.0, offset=0.0, lightest=0.1):
    """`separation` is the distance between two means, in deviations."""
    weights = lightest ** random.random(components)
    means = offset + random.normal(0, separation / np.sqrt(2 * dims), (components, dims))
    unevenness = min(0.5, separation / np.sqrt(dims))
    variances = np.exp(random.normal(0, unevenness, (components, dims)))
    return Diagonal(weights / weights.sum(), means, variances)


def random_case(seed):
    """A mixture, an item, its rows' weights, and options."""
    random = np.random.default_rng(seed)
    dims = random.choice([1, 2, 3, 4, 8, 24, 64, 400, 4096])
    components = random.choice([1, 2, 5, 16, 40] if dims > 100 else [1, 2, 5, 16, 64, 200])
    count = min(random.choice([1, 2, 20, 200, 3000, 20_000]), MAX_WORK // (components * dims))
    mixture = random_mixture(
        random,
        components,
        dims,
        separation=random.choice([1, 4, 10, 40]),
        offset=random.choice([0, 0, 3, 1000]),
        lightest=random.choice([0.5, 0.01, 1e-12]),
    )
    if random.random() < 0.2:  # one tight component, as flat patches make
        mixture = Diagonal(
            mixture.weights, mixture.means, np.vstack([mixture.variances[:1] / 1e3, mixture.variances[1:]])
        )
    item = drawn(random, mixture, count, width=random.choice([1, 1, 0.3, 5]))
    if random.random() < 0.2:  # heavy tails
        item += random.standard_t(3, item.shape) / 2
    if random.random() < 0.2:  # copies of a few rows, whose errors do not average out
        item = item[random.integers(min(count, 3), size=count)]
    row_weights = random.lognormal(0, 2, count) if random.random() < 0.25 else None
    options = {
        "power": random.choice([0.5, 0.5, 0.5, 0.5, 1, 0.7, 0.2, 0.1]),
        "temperature": random.choice([1, 1, 1, 0.5, 10, 300]),
    }
    return mixture, item.astype(random.choice(["f4", "f4", "f8", "f2"])), row_weights, options


def error_of(backend, mixture, item, row_weights=None, options=None):
    options = {"power": 0.5, "temperature": 1} | (options or {})
    score = oracle.plain(
        item, **mixture.arrays(), temperature=options["temperature"], row_weights=row_weights
    )
    found = encode(mixture, [item], backend, [row_weights], **options)[0]
    return distance(found, oracle.improve(score, options["power"]))


@pytest.mark.parametrize("seeds", [range(80), pytest.param(range(80, 1000), marks=pytest.mark.slow)], ids=str)
def test_any_model_and_item(backend, seeds):
    errors = {seed: error_of(backend, *random_case(seed)) for seed in seeds}
    assert not {seed: error for seed, error in errors.items() if not error < PROMISE}


@pytest.mark.parametrize(
    ("components", "dims", "count", "shape"),
    [
        (16, 3, 20_000, {"separation": 8}),
        (16, 4, 20_000, {"separation": 8}),
        (8, 1, 5000, {"offset": 1000}),
        (16, 8, 2000, {"lightest": 1e-12}),
        (4, 2, 150_000, {}),  # many blocks
    ],
)
def test_items_drawn_like_the_training_data(backend, components, dims, count, shape):
    """Their scores nearly vanish, so the errors weigh most."""
    random = np.random.default_rng(0)
    mixture = random_mixture(random, components, dims, **shape)
    for _ in range(2):
        assert error_of(backend, mixture, drawn(random, mixture, count)) < PROMISE


def test_wide_items_in_many_dimensions(backend):
    random = np.random.default_rng(0)
    mixture = random_mixture(random, 4, 4096, separation=0.5)
    assert error_of(backend, mixture, drawn(random, mixture, 60, width=5).astype("f4")) < PROMISE


@pytest.mark.parametrize("power", [0.1, 0.2, 0.45])
def test_low_powers_on_sift(backend, mixture, sift, power):
    assert error_of(backend, mixture, sift[:100], options={"power": power}) < PROMISE


@pytest.mark.parametrize("count", [600, 20_000], ids=["one piece", "many blocks"])
def test_an_entry_that_cancels_to_nothing(backend, count):
    """Rows and their mirror images have a means part of zero, whose root would magnify any rounding."""
    mixture = Diagonal(np.ones(1), np.zeros((1, 8)), np.ones((1, 8)))
    half = np.random.default_rng(0).normal(size=(count // 2, 8)).astype("f4")
    assert error_of(backend, mixture, np.concatenate([half, -half])) < PROMISE


@pytest.mark.parametrize("temperature", [1, 200])
def test_rectified_channels_need_no_second_try(backend, monkeypatch, temperature):
    """Where a component's mean and all its rows are zero, the entry is zero, and has no error either."""
    random = np.random.default_rng(0)
    mixture = random_mixture(random, 8, 256, separation=20)
    silent = random.random(256) < 0.3
    mixture = Diagonal(mixture.weights, np.where(silent, 0, mixture.means), mixture.variances)
    item = np.where(silent, 0, drawn(random, mixture, 49)).astype("f4")
    monkeypatch.setattr(BatchEncoder, "in_float64", None)
    assert error_of(backend, mixture, item, options={"temperature": temperature}) < PROMISE


@pytest.mark.parametrize("options", [{}, {"temperature": 50}, {"preset": "skimage"}])
def test_ordinary_items_need_no_second_try(backend, mixture, sift, monkeypatch, options):
    """Or an estimate that is too gloomy would keep the promise at a tenth of the speed."""
    monkeypatch.setattr(BatchEncoder, "in_float64", None)
    items = [sift[start : start + count] for count in (20, 200, 5000) for start in (0, 6000, 12_000)]
    assert np.isfinite(encode(mixture, items, backend, **options)).all()
