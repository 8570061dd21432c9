"""assign with a classifier or a regressor: what the rows add up to, and which of them get it."""

import json
from functools import cache
from pathlib import Path

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import SAMPLE, fails, load, run, save_mixture, save_packed

from fvcli.encode.codes import Reduction
from fvcli.mixture.gaussian import Diagonal


def by_item(found):
    return np.split(found["contribution"], found["offsets"][1:-1])


def scores():
    """(items, classes), less the intercepts; and the predicted classes."""
    classifier = load("c.h5")
    products = load("v.h5")["vectors"] @ classifier["coefficients"].T
    return products, (products + classifier["intercepts"]).argmax(axis=1)


def train(model, recipe="", reading=""):
    run("encode x.h5 --precision double -o v.h5 -m", model, recipe, reading)
    run("fit-classifier v.h5 -C 10 -o c.h5")


def save_apart(classes=3, long=40):
    """Items that lie apart as deep features do, so that their model is softened. The last is empty."""
    random = np.random.default_rng(0)
    counts = [long, *[40] * 10, 0]
    labels = np.arange(len(counts)) % classes
    centres = 2 * random.normal(size=(classes, 6))[labels] + random.normal(size=(len(counts), 6))
    items = [centre + random.normal(size=(count, 6)) for centre, count in zip(centres, counts, strict=True)]
    rows = sum(counts)
    beside = {"keypoints": random.uniform(size=(rows, 2)), "w": random.integers(0, 4, rows) / 1000}
    save_packed("x.h5", items, labels=[f"class {label}" for label in labels], **beside)


@cache
def fitted(options):
    """The bytes of a model of those items. Fitting costs more than the rest of a test."""
    save_apart()
    run("fit-gmm x.h5 -k 4 --max-iter 2 -o m.h5", options)
    with h5py.File("m.h5") as file:
        assert "softening" in file.attrs
    return Path("m.h5").read_bytes()


@pytest.mark.parametrize(
    ("fit", "recipe", "reading"),
    [
        ("", "", ""),
        ("--positions --pca 4", "--pyramid 1x1,5x5", "--weights w"),
        ("--covariance full", "--parts means --norm intra --temperature 3", ""),
        ("--covariance spherical", "--preset score", "--weights w"),
        ("--root", "--preset skimage --power 0.3", ""),
        ("", "--preset vlad --pyramid 2x1", "--weights w"),
        ("", "--parts weights,variances", ""),
        ("--root", "--preset mean", "--weights w"),
        ("", "--information exact --diagonal", ""),
        ("", "--information empirical", "--reference x.h5"),
    ],
)
def test_they_add_up_to_the_predicted_score(fit, recipe, reading):
    Path("m.h5").write_bytes(fitted(fit))
    save_apart(long=9000 if "5x5" in recipe else 40)  # that is more than a block
    train("m.h5", recipe, reading)
    run("assign x.h5 -m c.h5 --precision double -o rows.h5")
    found = load("rows.h5")
    products, predicted = scores()
    assert found["class"].tolist() == [*predicted[:-1], -1]  # the empty item has none
    assert_allclose(list(map(sum, by_item(found))), products[np.arange(12), predicted], rtol=1e-8, atol=1e-8)

    run("assign x.h5 -m m.h5 --precision double -o plain.h5")
    assert_allclose(found["posterior"], load("plain.h5")["posterior"], atol=1e-5)


@pytest.mark.parametrize(("pca", "type"), [(True, "float32"), (True, "sign"), (False, "int8")])
def test_they_add_up_for_reduced_vectors(pca, type):
    Path("m.h5").write_bytes(fitted(""))
    save_apart()
    run("encode x.h5 -m m.h5 --precision double -o v.h5")
    run("fit-pca v.h5 -d 8 --whiten 0.5 -o pca.h5")
    run(f"reduce v.h5 --type {type} -o r.h5", "-m pca.h5" * pca)
    run("fit-classifier r.h5 -C 10 -o c.h5")
    run("assign x.h5 -m c.h5 --precision double -o rows.h5")
    found = load("rows.h5")
    coefficients = load("c.h5")["coefficients"][found["class"]]
    with h5py.File("r.h5") as file:
        seen = Reduction.of(json.loads(file.attrs["options"])).from_codes(file["vectors"][:])
    assert_allclose(list(map(sum, by_item(found)))[:-1], (seen * coefficients).sum(axis=1)[:-1], atol=1e-4)


def test_two_classes_have_their_log_odds():
    Path("m.h5").write_bytes(fitted(""))
    save_apart(classes=2)
    train("m.h5")
    products, predicted = scores()
    assert set(predicted) == {0, 1}
    odds = products[:, 1] - products[:, 0]
    run("assign x.h5 -m c.h5 --precision double -o rows.h5")
    assert_allclose(list(map(sum, by_item(load("rows.h5")))), np.where(predicted, odds, -odds), atol=1e-5)
    run("assign x.h5 -m c.h5 --precision double --class 'class 1' -o rows.h5")
    assert_allclose(list(map(sum, by_item(load("rows.h5")))), odds, atol=1e-5)


@pytest.mark.parametrize("survival", ["", "--event-column event"])
def test_they_add_up_to_a_regressors_prediction(survival):
    Path("m.h5").write_bytes(fitted(""))
    save_apart()
    Path("y.csv").write_text(
        "name,time,event\n" + "".join(f"x/{i},{i % 3 + i / 9 + 1},{int(i % 4 > 0)}\n" for i in range(12))
    )
    run("encode x.h5 -m m.h5 --precision double -o v.h5")
    run("fit-regressor v.h5 --labels y.csv --label-column time -C 10 -o c.h5", survival)
    run("assign x.h5 -m c.h5 --precision double -o rows.h5")
    found = load("rows.h5")
    products = scores()[0][:-1, 0]
    assert products.std() > 0.1
    assert_allclose(list(map(sum, by_item(found)))[:-1], products, atol=1e-8)
    assert_allclose(found["prediction"], [*(products + load("c.h5")["intercepts"]), np.nan])


def test_under_the_mean_each_row_counts_for_its_own_values():
    save_apart()
    run("encode x.h5 --preset mean --precision double -o v.h5")
    run("fit-classifier v.h5 -C 10 -o c.h5")
    run("assign x.h5 -m c.h5 --precision double --class 'class 1' -o rows.h5")
    expected = load("x.h5")["descriptors"] @ load("c.h5")["coefficients"][1] / 40
    assert_allclose(load("rows.h5")["contribution"], expected, atol=1e-8)


def test_a_components_part_goes_to_its_rows_by_posterior():
    save_apart()
    random = np.random.default_rng(1)
    mixture = Diagonal(np.array([0.2, 0.3, 0.5]), random.normal(size=(3, 6)), np.full((3, 6), 9.0))
    train(save_mixture("m.npz", **mixture.arrays()), "--preset vlfeat")
    run("assign x.h5 -m c.h5 --precision double -o rows.h5")
    found = load("rows.h5")
    products = load("c.h5")["coefficients"][found["class"][0]] * load("v.h5")["vectors"][0]
    parts = products.reshape(2, 3, 6).sum(axis=(0, 2))
    posteriors = mixture.posteriors(load("x.h5")["descriptors"][:40])[0]
    assert_allclose(by_item(found)[0], posteriors / posteriors.sum(axis=0) @ parts, atol=1e-6)


def test_under_vlad_a_row_has_one_component():
    save_apart()
    means = np.random.default_rng(1).normal(size=(3, 6))
    train(
        save_mixture("m.npz", weights=np.full(3, 1 / 3), means=means, variances=np.full((3, 6), 9)),
        "--preset vlad",
    )
    run("assign x.h5 -m c.h5 --precision double -o rows.h5")
    found = load("rows.h5")
    pairs = set(zip(found["component"][:40], by_item(found)[0].round(12), strict=True))
    assert len(pairs) == len(set(found["component"][:40])) > 1


def test_a_missing_component_is_no_one_rows_doing():
    """The one row that a normal item has of the tumour's component must not get the credit for its lack."""
    random = np.random.default_rng(0)
    planted = [1, 20] * 6
    items = [random.normal(size=(60, 2)) + 20 * (np.arange(60) < count)[:, None] for count in planted]
    save_packed("x.h5", items, labels=["normal", "tumour"] * 6)
    save_mixture("m.npz", weights=[0.8, 0.2], means=[[0, 0], [20, 20]], variances=np.ones((2, 2)))
    train("m.npz", "--parts weights")
    run("assign x.h5 -m c.h5 --precision double -o rows.h5")
    normal = by_item(load("rows.h5"))[0]
    assert 0 < normal[0] < normal[1:].min()


@pytest.mark.parametrize(("softened", "reduced"), [(False, False), (True, False), (False, True)])
def test_planted_rows_rank_first(sift, softened, reduced):
    """30 rows of brick among 300 of grass and gravel make an item positive."""
    random = np.random.default_rng(0)
    is_brick = np.repeat(load(SAMPLE)["labels"], 169) == "brick"
    brick = iter(random.permutation(sift[is_brick]).reshape(-1, 6, 128))
    items = random.permutation(sift[~is_brick])[:12000].reshape(40, 300, 128).astype("f4")
    for item in items[1::2]:
        item[:30] = np.concatenate([next(brick) for _ in range(5)])
    if softened:  # each item gets a tint of its own, in columns that tell nothing else
        tints = random.normal(size=(40, 1, 128)) * 30 + random.normal(size=(40, 300, 128))
        items = np.concatenate([items, tints.astype("f4")], axis=2)
    names = [f"{'test' if i < 6 else 'train'}/{i}" for i in range(40)]
    save_packed("x.h5", list(items), names=names, labels=["no", "yes"] * 20)
    run("fit-gmm x.h5 --select 'train/*' -k 16 --max-iter 10 -o m.h5", "--root --pca 32" * (not softened))
    with h5py.File("m.h5") as file:
        assert ("softening" in file.attrs) == softened
    run("encode x.h5 --select 'train/*' -m m.h5 -o v.h5")
    if reduced:
        run("fit-pca v.h5 -d 8 -o pca.h5")
        run("reduce v.h5 -m pca.h5 -o r.h5")
    run("fit-classifier -C 10 -o c.h5", "r.h5" if reduced else "v.h5")
    run("assign x.h5 --select 'test/*' -m c.h5 --class yes -o rows.h5")
    for contributions in by_item(load("rows.h5"))[1::2]:
        assert (np.argsort(-contributions)[:20] < 30).sum() >= 16  # chance gives 2


def test_what_cannot_be_explained_is_refused(model):
    Path("m.h5").write_bytes(fitted(""))
    save_apart()
    train("m.h5", "--information empirical --reference x.h5")
    np.save("v.npy", load("v.h5")["vectors"])
    job = "assign x.h5 -o rows.csv --classifier c.h5 -m"
    fails(job, model, saying="is another")
    np.save("other.npy", load("x.h5")["descriptors"][::2])
    fails(job, "m.h5 --reference other.npy", saying="options: reference")
    fails(job, "m.h5 --class none", saying="'class 2'")
    fails("assign x.h5 -m m.h5 --classifier v.h5", saying="not a classifier")
    fails("assign x.h5 -m m.h5 --class none", saying="goes with a classifier", status=2)
    np.savetxt("y.txt", np.arange(12) % 2, "%d")
    run("fit-classifier v.npy --labels y.txt -C 1 -o c.h5")
    fails(job, "m.h5", saying="did not record")
