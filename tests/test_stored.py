"""Files that a release wrote must open, whole, in every later one. Never write these again."""

import pytest
from numpy.testing import assert_allclose
from support import ROOT, SAMPLE, load, run

BRICK = SAMPLE.with_name("brick.npy")


@pytest.fixture(params=sorted((ROOT / "tests" / "stored").iterdir()), ids=lambda folder: folder.name)
def stored(request):
    return request.param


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
