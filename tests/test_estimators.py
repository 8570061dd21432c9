import pickle
import re

import joblib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from sklearn import mixture as sklearn_mixture
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC
from sklearn.utils.estimator_checks import parametrize_with_checks
from support import SAMPLE, load, report, run

from fvcli import FisherVectorEncoder, GaussianMixture
from fvcli.encode.options import CLI_OPTIONS
from fvcli.errors import FvError
from fvcli.sklearn.conventions import PARAMETERS, machine_for

IRIS = load_iris().data


@pytest.fixture
def items(sift):
    return np.split(sift, 108)


def test_it_equals_the_command_line(items):
    run("fit-gmm", SAMPLE, "-k 5 --root --pca 12 --seed 3 -o cli.h5")
    run("encode", SAMPLE, "-m cli.h5 --preset vlfeat --power 0.4 -o cli.npy")
    encoder = FisherVectorEncoder(5, root=True, pca=12, random_state=3, preset="vlfeat", power=0.4)
    assert_array_equal(encoder.fit_transform(items), np.load("cli.npy"))
    assert_array_equal(
        FisherVectorEncoder.load("cli.h5", preset="vlfeat", power=0.4).transform(items), np.load("cli.npy")
    )
    encoder.set_params(preset="auto", power=None).save("python.h5")
    assert_equal(load("python.h5"), load("cli.h5"))
    assert report("info python.h5 --json")["options"] == report("info cli.h5 --json")["options"]


def test_grid_search_in_a_pipeline(items):
    pipeline = make_pipeline(FisherVectorEncoder(pca=8, sample=2000, n_init=1), LinearSVC())
    search = GridSearchCV(pipeline, {"fishervectorencoder__n_components": [2, 6]}, cv=2, error_score="raise")
    assert search.fit(items, load(SAMPLE)["labels"]).best_score_ > 0.8


@pytest.mark.parametrize("information", [None, "empirical"])
def test_it_clones_and_pickles(items, information):
    encoder = FisherVectorEncoder(2, pca=4, information=information, n_init=1).fit(items[:20])
    expected = encoder.transform([items[30], None])
    assert not expected[1].any()
    assert_array_equal(pickle.loads(pickle.dumps(encoder)).transform([items[30]]), expected[:1])
    assert_array_equal(clone(encoder).fit(items[:20]).transform([items[30]]), expected[:1])


@parametrize_with_checks([GaussianMixture(), GaussianMixture(covariance_type="full")])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("covariance", ["diag", "spherical", "full", "tied"])
def test_converting_both_ways(covariance):
    theirs = sklearn_mixture.GaussianMixture(3, covariance_type=covariance, random_state=0).fit(IRIS)
    ours = GaussianMixture.from_sklearn(theirs)
    for converted in (ours, ours.to_sklearn()):
        assert_allclose(converted.score_samples(IRIS), theirs.score_samples(IRIS))
        assert_allclose(converted.predict_proba(IRIS), theirs.predict_proba(IRIS), atol=1e-12)
    assert ours.bic(IRIS) == pytest.approx(ours.to_sklearn().bic(IRIS))


def test_partial_fit_learns_from_every_batch():
    random = np.random.default_rng(0)
    rows = random.normal(random.choice([0, 6], (20_000, 1), p=[0.3, 0.7]), [1, 2])
    online = GaussianMixture(2, random_state=0)
    for batch in np.split(rows, 200):
        online.partial_fit(batch)
    assert online.score(rows) == pytest.approx(
        GaussianMixture(2, random_state=0).fit(rows).score(rows), abs=1e-4
    )


def test_samples_follow_the_model():
    fitted = GaussianMixture(covariance_type="full", random_state=0).fit(IRIS)
    assert_allclose(np.cov(fitted.sample(100_000)[0].T), fitted.covariances_[0], atol=0.03)


@pytest.mark.parametrize(
    "options",
    [
        {"power": 1},
        {"preset": "vlad"},
        {"parts": ["means"], "temperature": 3},
        {"information": "empirical"},
        {"information": "exact", "diagonal": True},
    ],
    ids=str,
)
def test_a_saved_encoder_gives_the_same_vectors(items, options):
    encoder = FisherVectorEncoder(2, pca=4, n_init=1, **options).fit(items[:10])
    encoder.save("model.h5")
    assert_array_equal(
        FisherVectorEncoder.load("model.h5").transform(items[-3:]), encoder.transform(items[-3:])
    )
    plain = FisherVectorEncoder(2, pca=4, n_init=1, preset="plain").fit(items[:10])
    assert_array_equal(
        FisherVectorEncoder.load("model.h5", preset="plain").transform(items[-3:]),
        plain.transform(items[-3:]),
    )


def test_a_saved_mixture_keeps_its_columns():
    table = pd.DataFrame(IRIS, columns=list("abcd"))
    fitted = GaussianMixture(2, covariance_type="full", random_state=0).fit(table)
    fitted.save("model.h5")
    loaded = GaussianMixture.load("model.h5")
    assert_array_equal(loaded.score_samples(table), fitted.score_samples(table))
    assert (loaded.n_iter_, loaded.lower_bound_) == (fitted.n_iter_, fitted.lower_bound_)
    with pytest.raises(ValueError, match="feature names"):
        loaded.predict(table[list("dcba")])


def test_vectors_come_as_a_named_table(items):
    encoder = FisherVectorEncoder(2, pca=4, n_init=1).set_output(transform="pandas")
    table = encoder.fit_transform(items[:10])
    assert table.shape == (10, 18)
    assert list(table.columns) == list(encoder.get_feature_names_out())


def test_n_jobs_means_what_it_does_in_scikit_learn():
    cores = joblib.cpu_count()
    assert [machine_for(n).threads for n in (None, 3, -1, -2)] == [1, 3, cores, max(cores - 1, 1)]
    with joblib.parallel_config(backend="threading", n_jobs=4):
        assert machine_for(None).threads == 4


def test_an_unfinished_fit_warns(items):
    with pytest.warns(ConvergenceWarning):
        GaussianMixture(5, max_iter=1, n_init=1, tol=1e-12, random_state=0).fit(IRIS)
    with pytest.warns(ConvergenceWarning):
        FisherVectorEncoder(5, pca=4, max_iter=1, n_init=1, tol=1e-12).fit(items[:10])


def test_every_option_is_a_parameter_with_a_line_in_the_docstring():
    encoder = FisherVectorEncoder().get_params()
    assert set(PARAMETERS.values()) | set(CLI_OPTIONS) <= {*encoder, "adapt", "means_only"}
    for estimator in (FisherVectorEncoder, GaussianMixture):
        listed = re.findall(r"^ *([\w, ]+) : ", estimator.__doc__, re.MULTILINE)
        assert sorted(", ".join(listed).split(", ")) == sorted(estimator().get_params())


def test_a_loaded_encoder_matches_a_frames_columns_by_name():
    frames = [pd.DataFrame(rows, columns=list("abcd")) for rows in np.split(IRIS, 10)]
    encoder = FisherVectorEncoder(2, arcsinh=5, n_init=1).fit(
        [frames[0], frames[1][list("badc")], *frames[2:]]
    )
    expected = FisherVectorEncoder(2, arcsinh=5, n_init=1).fit_transform(np.split(IRIS, 10))
    encoder.save("model.h5")
    loaded = FisherVectorEncoder.load("model.h5")
    assert loaded.arcsinh == 5
    assert_allclose(loaded.transform([frame[list("dcba")] for frame in frames]), expected, atol=1e-5)
    with pytest.raises(FvError, match="its columns are"):
        loaded.transform([frames[0].rename(columns={"a": "z"})])


def test_a_saved_recipe_is_used_by_the_command_line(items):
    encoder = FisherVectorEncoder(2, pca=4, n_init=1, power=1).fit(items[:10])
    encoder.save("model.h5")
    run("encode", SAMPLE, "-m model.h5 -o vectors.npy")
    assert_array_equal(np.load("vectors.npy"), encoder.transform(items))


def test_the_lower_bounds_are_one_for_each_iteration():
    fitted = GaussianMixture(3, n_init=1, random_state=0).fit(IRIS)
    assert len(fitted.lower_bounds_) == fitted.n_iter_ > 0
    assert fitted.lower_bounds_[-1] == fitted.lower_bound_ == pytest.approx(fitted.score(IRIS))
    assert GaussianMixture.from_sklearn(fitted.to_sklearn()).lower_bounds_ == fitted.lower_bounds_
