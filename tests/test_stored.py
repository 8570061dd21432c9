"""Files that a release wrote must open, whole, in every later one. Never write these again."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import ROOT, SAMPLE, load, run

BRICK = SAMPLE.with_name("brick.npy")


@pytest.fixture
def stored():
    """The kinds of file that 0.1.0 wrote."""
    return ROOT / "tests" / "stored" / "version-1"


@pytest.fixture
def later():
    """Those that came with 0.2.0. Its README has their commands."""
    return ROOT / "tests" / "stored" / "0.2.0"


def test_a_mixture_gives_its_vectors_and_their_kernel(stored):
    run("encode", SAMPLE, "--select '*-[01]' -o new.h5 -m", stored / "mixture.h5")
    run("kernel", stored / "vectors.h5", "new.h5 -o kernel.h5")
    assert_allclose(load("kernel.h5")["kernel"], load(stored / "kernel.h5")["kernel"], atol=1e-4)
    run("plot", stored / "kernel.h5", "-o kernel.png")


def test_a_classifier_and_an_estimate_predict(stored):
    assert "accuracy 100" in run("predict", stored / "vectors.h5", "-m", stored / "classifier.h5").stderr
    assert "\nbrick,brick," in run("predict", BRICK, "-m", stored / "estimate.h5").stdout


@pytest.mark.parametrize("kind", ["vectors", "moments", "tallies"])
def test_shards_merge(stored, kind):
    run("merge", stored / f"{kind}-shard.h5", "-o merged.h5")
    key, expected = {
        "vectors": ("vectors", "vectors"),
        "moments": ("means", "step"),
        "tallies": ("means", "estimate"),
    }[kind]
    assert_allclose(load("merged.h5")[key], load(stored / f"{expected}.h5")[key], rtol=1e-9)


@pytest.mark.parametrize(
    "name", ["vectors.h5", "vectors.npz", "vectors.mat", "vectors.safetensors", "hloc.h5"]
)
def test_descriptors_give_vectors_that_mix_with_the_stored_ones(later, name):
    run("encode", later / "descriptors.h5", "-m", later / "mixture.h5", "-o new.h5")
    run("kernel", later / name, "new.h5 -o kernel.h5")
    assert_allclose(np.diag(load("kernel.h5")["kernel"]), 1, atol=1e-4)


@pytest.mark.parametrize("type", ["float32", "float16", "int8", "sign"])
def test_a_pca_gives_codes_that_mix_with_the_stored_ones(later, type):
    run(
        "reduce",
        later / "vectors.h5",
        "-m",
        later / "pca.h5",
        f"--type {type} -o new.h5",
        "--no-rotate" * (type == "sign"),
    )
    assert_allclose(load("new.h5")["vectors"], load(later / f"{type}.h5")["vectors"], atol=1e-3)
    run("kernel", later / f"{type}.h5", "new.h5 -o kernel.h5")


def test_a_classifier_of_codes_predicts_and_explains(later):
    def probabilities(path):
        return np.loadtxt(path, delimiter=",", skiprows=1, usecols=(2, 3, 4))

    run("predict", later / "float32.h5", "-m", later / "classifier.h5", "-o new.csv")
    assert_allclose(probabilities("new.csv"), probabilities(later / "predictions.csv"), atol=1e-6)
    files = "-m", later / "mixture.h5", "--classifier", later / "classifier.h5", "--pca", later / "pca.h5"
    run("assign", later / "descriptors.h5", *files, "--precision double -o new.h5")
    assert_allclose(load("new.h5")["contribution"], load(later / "assignments.h5")["contribution"], atol=1e-6)


@pytest.mark.parametrize("kind", ["descriptors", "neighbours", "assignments"])
def test_later_shards_merge(later, kind):
    run("merge", later / f"{kind}-shard.h5", "-o merged.h5")
    merged = load("merged.h5")
    for key, values in load(later / f"{kind}.h5").items():
        assert_array_equal(merged[key], values)


def test_stored_vectors_keep_their_groups_and_take_new_items(later):
    slides = ROOT / "sample_data" / "slides"
    Path("labels.csv").write_text((slides / "labels.csv").read_text().replace("slide-", "new-"))
    Path("new-01a.h5").symlink_to(slides / "features" / "slide-01a.h5")
    run("encode new-01a.h5 --labels labels.csv -o new.h5 -m", later / "slides-mixture.h5")
    run("merge", later / "slides-vectors.h5", "new.h5 -o all.h5")
    merged = load("all.h5")
    assert merged["groups"][-1] == merged["groups"][0]
    assert_allclose(merged["vectors"][-1], merged["vectors"][0], atol=1e-4)


def test_info_opens_every_stored_file(stored, later):
    for path in [*stored.glob("*.h5"), *later.glob("*.h5")]:
        assert "kind" in run("info", path).stdout
