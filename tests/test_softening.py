"""The preset auto: when it softens, what that does, and that every way of running agrees."""

import json
from dataclasses import replace

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from support import SAMPLE, catalog_of, distance, encode, fails, load, run, save_packed

from fvcli import FisherVectorEncoder
from fvcli.engine.executor import Machine
from fvcli.fit.options import FitOptions
from fvcli.fit.run import Fit
from fvcli.mixture.softening import Softening

LABELS = np.arange(48) % 6


def tokens(rows=24, dims=96):
    """As in deep features, every row of an item carries its class and the item itself."""
    random = np.random.default_rng(0)
    centres = random.normal(0, 0.6, (6, dims))[LABELS] + random.normal(0, 0.8, (48, dims))
    return list(random.normal(centres[:, None], 1, (48, rows, dims)).astype(np.float32))


def maps():
    """Rectified, so that most values are zero, and many channels are nearly dead."""
    return [np.maximum(rows - np.linspace(1, 4.5, 96, dtype=np.float32), 0) for rows in tokens()]


def fitted(items, **options):
    return Fit.of(catalog_of(items), FitOptions(**{"components": 8} | options), None, Machine()).run()


def accuracies(items, options=""):
    save_packed("x.h5", items, labels=LABELS)
    run("evaluate x.h5 --shots 4 --repeats 2 -o r.json", options)
    with open("r.json") as file:
        return [result["accuracy"] for result in json.load(file)["results"]]


def test_short_items_keep_what_their_mean_keeps():
    default, mean, auto, improved = accuracies(
        tokens(rows=6), "--try '-k 24' --try '-k 24 --preset improved'"
    )
    assert min(default, auto) > mean - 0.05
    assert improved < mean - 0.1


def test_sparse_maps_keep_what_their_mean_keeps():
    default, mean = accuracies(maps())
    assert default >= mean > 0.4


def test_sift_is_left_alone_and_mixes_with_improved():
    assert "need no softening" in run("fit-gmm", SAMPLE, "-k 4 --max-iter 1 -o m.h5").stderr
    run("encode", SAMPLE, "-m m.h5 -o auto.h5")
    run("encode", SAMPLE, "-m m.h5 --preset improved -o improved.h5")
    with open("auto.h5", "rb") as auto, open("improved.h5", "rb") as improved:
        assert auto.read() == improved.read()


def test_short_items_that_are_all_alike_need_none():
    """Their means differ by chance alone."""
    assert Softening.measure(list(np.random.default_rng(0).normal(size=(128, 2, 500))), ()) is None


@pytest.mark.parametrize(
    ("items", "rows", "need", "temperature", "share"),
    [(100, 64, 90, 14, 0.1), (100, 64, 200, 200, 0.5), (100, 16, 90, 90, 0.5), (40, 64, 90, 90, 0.5)],
)
def test_many_long_items_that_lie_only_a_little_apart_are_only_warmed(items, rows, need, temperature, share):
    random = np.random.default_rng(0)
    centres = random.normal(0, np.sqrt(need / 200), (items, 1, 200))
    softening = Softening.measure(list(random.normal(centres, 1, (items, rows, 200))), ())
    assert (softening.strength, softening.mean_share) == (1, share)
    assert softening.temperature == pytest.approx(temperature, rel=0.1)


@pytest.mark.parametrize(("items", "dims", "softened"), [(6, 384, True), (40, 384, False), (6, 128, False)])
def test_a_handful_of_wide_items_is_softened_at_a_low_separation(items, dims, softened):
    random = np.random.default_rng(0)
    centres = random.normal(0, np.sqrt(20 / dims), (items, 1, dims))
    softening = Softening.measure(list(random.normal(centres, 1, (items, 64, dims))), ())
    assert (softening.mean_share == 0.5) if softened else (softening is None)


def test_a_model_that_records_no_share_keeps_its_vectors():
    items = tokens()
    save_packed("x.h5", items)
    run("fit-gmm x.h5 -k 4 -o m.h5")
    run("encode x.h5 -m m.h5 -o v.h5")
    with h5py.File("m.h5", "r+") as file:
        stored = json.loads(file.attrs["softening"])
        assert stored.pop("share") == 0.5
        file.attrs["softening"] = json.dumps(stored)
    run("encode x.h5 -m m.h5 -o old.h5")
    assert_array_equal(load("old.h5")["vectors"], load("v.h5")["vectors"])
    run("kernel old.h5 v.h5 -o k.h5")


def test_the_vector_follows_the_formula(backend):
    items = tokens()
    model = fitted(items)
    w, means, variances = model.mixture.arrays().values()
    assert model.softening.strength == 1
    whole = w @ (variances + (means - w @ means) ** 2)
    variances = np.maximum(variances, w @ variances / 2)
    z = (items[0][:, None] - means) / np.sqrt(variances)
    g = softmax(np.log(w) - (z**2 + np.log(variances)).sum(axis=2) / 2 / model.softening.temperature, axis=1)
    root = np.sqrt(w)[:, None]
    parts = [(g - w).T / root, (g[..., None] * z).T / root, (g[..., None] * (z**2 - 1) / np.sqrt(2)).T / root]
    score = np.concatenate([part.sum(axis=-1).T.ravel() for part in parts])
    expected = np.sign(score) * np.sqrt(np.abs(score) / np.abs(score).sum())
    direction = (items[0].mean(axis=0) - w @ means) / np.sqrt(whole)
    expected[8 : 8 + means.size] += (root * direction / np.linalg.norm(direction)).ravel()
    found, empty = encode(model, [items[0], items[0][:0]], backend)
    assert distance(found, expected / np.linalg.norm(expected)) < 5e-4
    assert not empty.any()


@pytest.mark.parametrize("items", [tokens(), maps()], ids=["tokens", "maps"])
def test_it_is_free_of_the_columns_units(items):
    first, second = (10.0 ** np.random.default_rng(seed).uniform(-4, 4, 96) for seed in (0, 1))
    one, other = ([rows * units for rows in items] for units in (first, second))
    model = fitted(one)
    mixture = model.mixture
    factors = second / first
    rescaled = type(mixture)(mixture.weights, mixture.means * factors, mixture.variances * factors**2)
    twin = replace(model, mixture=rescaled, softening=fitted(other).softening)
    assert distance(encode(twin, other[:4]), encode(model, one[:4])) < 1e-3


@pytest.mark.parametrize("covariance", ["diag", "spherical", "full"])
def test_the_model_stays_the_fit_and_only_auto_softens(covariance):
    items = tokens(dims=12)
    model = fitted(items, components=3, covariance=covariance)
    bare = replace(model, softening=None)
    assert distance(encode(model, items[:3]), encode(bare, items[:3])) > 0.3
    for options in ({"preset": "improved"}, {"preset": "vlad"}, {"information": "closed-form"}):
        assert_array_equal(encode(model, items[:3], **options), encode(bare, items[:3], **options))


def test_files_shards_and_python_agree():
    items = tokens()
    save_packed("x.h5", items)
    assert "temperature" in run("fit-gmm x.h5 -k 4 -o m.h5").stderr
    run("encode x.h5 -m m.h5 -o v.h5")
    assert_array_equal(FisherVectorEncoder(4).fit_transform(items), load("v.h5")["vectors"])
    for shard in (0, 1):
        run(f"fit-gmm x.h5 --init m.h5 --shard {shard}/2 -o part{shard}.h5")
    run("merge part0.h5 part1.h5 -o next.h5")
    with h5py.File("m.h5") as before, h5py.File("next.h5") as after:
        assert after.attrs["softening"] == before.attrs["softening"]
    run("encode x.h5 -m m.h5 --preset improved -o improved.h5")
    fails("kernel v.h5 improved.h5 -o k.h5", saying="softening")


def test_a_high_temperature_gives_the_weights(mixture, sift):
    """Then every posterior is its component's weight, so the weights part vanishes."""
    cold, hot = (
        encode(mixture, [sift[:50]], preset="plain", parts="weights", temperature=t) for t in (1, 1e12)
    )
    assert np.abs(cold).max() > 0.1
    assert_allclose(hot, 0, atol=1e-5)
