from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_breast_cancer, load_iris
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.mixture import GaussianMixture
from support import ROOT, SAMPLE, encode, fails, fit, load, run, save_packed

from fvcli.engine.plan import sample_indices
from fvcli.errors import FvError
from fvcli.fit.defaults import default_components
from fvcli.mixture.gaussian import GAUSSIANS, Diagonal
from fvcli.mixture.moments import Moments, total

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
IRIS = load_iris().data


@pytest.mark.parametrize("covariance", GAUSSIANS)
def test_the_likelihood_never_falls(sift, covariance):
    rows = sift[::4, 32:48]
    spreads = np.tile(np.eye(16) if covariance == "full" else np.ones(16), (6, 1, 1)).squeeze() * 1e3
    start = GAUSSIANS[covariance](np.ones(6) / 6, rows[::500][:6].astype(float), spreads)
    history = fit(rows, init=start, tol=0, max_iter=15).history
    assert history[-1] > history[1] + 1
    assert len(history) == 16
    assert (np.diff(history) > -1e-5).all()


@pytest.mark.parametrize("seed", range(3))
def test_iris_reaches_the_published_likelihood(seed):
    model = fit(IRIS, components=3, covariance="full", seed=seed)
    assert model.report["log_likelihood"] == pytest.approx(-180.185, abs=0.05)


@pytest.mark.parametrize("covariance", GAUSSIANS)
def test_the_criteria_match_scikit_learn(covariance):
    ours = fit(IRIS, components=2, covariance=covariance).report
    theirs = GaussianMixture(2, covariance_type=covariance, tol=1e-9, reg_covar=0, random_state=0).fit(IRIS)
    assert_allclose([ours["aic"], ours["bic"]], [theirs.aic(IRIS), theirs.bic(IRIS)], atol=0.01)


@pytest.mark.parametrize("covariance", GAUSSIANS)
def test_a_starved_component_is_revived(covariance):
    spread = np.tile(np.eye(4), (3, 1, 1)) if covariance == "full" else np.ones((3, 4))
    start = GAUSSIANS[covariance](np.ones(3) / 3, np.array([IRIS[0], IRIS[100], [1e4] * 4]), spread)
    model = fit(IRIS, init=start)
    assert model.report["revived"] == 1
    assert model.mixture.weights.min() > 0.15


@pytest.mark.parametrize("covariance", GAUSSIANS)
def test_a_column_active_in_one_row_has_a_variance(covariance):
    rows = np.random.default_rng(0).normal(size=(100_000, 3)).astype(np.float32)
    rows[:, 1] = 0
    rows[777, 1] = 2.5
    model = fit(rows, components=2, covariance=covariance, restarts=1, max_iter=2)
    assert not model.constant
    assert np.isfinite(model.history).all()
    assert all(model.mixture.covariance(k)[1, 1] > 0 for k in range(2))


@pytest.mark.parametrize("sample", [None, 500])
def test_sorted_data_is_sampled_throughout(sample):
    rows = np.random.default_rng(0).normal(np.repeat(np.arange(5) * 50, 40_000))[:, None]
    assert_allclose(
        np.sort(fit(rows, components=5, sample=sample, restarts=1).mixture.means[:, 0]),
        np.arange(5) * 50,
        atol=0.5,
    )


@pytest.mark.parametrize("population", [25, 100])
def test_samples_are_uniform(population):
    random = np.random.default_rng(0)
    draws = np.array([sample_indices(population, 10, random) for _ in range(4000)])
    assert (np.diff(draws) > 0).all()
    assert_allclose(np.bincount(draws.ravel()) / 4000, 10 / population, atol=0.03)


@pytest.mark.parametrize("unwanted", [1e6, np.nan])
def test_a_sample_of_short_items_holds_only_their_rows(unwanted):
    """Neighbours are read at once, over the rows and the items that are left out."""
    items = np.arange(1200.0).reshape(300, 4, 1)
    items[:, 0] = items[1::2] = unwanted
    save_packed("x.h5", items)
    run("fit-gmm x.h5 -k 1 --sample 200 --drop-rows 1 --select 'x/*[02468]' -o packed.h5")
    np.savez("apart.npz", **{f"{place:03}": rows for place, rows in enumerate(items[::2, 1:])})
    run("fit-gmm apart.npz -k 1 --sample 200 -o apart.h5")
    assert_allclose(load("packed.h5")["means"], load("apart.h5")["means"], rtol=1e-12)


def test_one_huge_item_does_not_own_the_model():
    random = np.random.default_rng(0)
    save_packed("x.h5", [random.normal(0, 1, (50_000, 1)), random.normal(40, 1, (200, 1))])
    run("fit-gmm x.h5 -k 2 --sample-per-item 200")
    assert_allclose(load("x.gmm.h5")["weights"], 0.5)


def test_a_weight_is_a_number_of_copies():
    weights, start = np.arange(150) % 3, Diagonal(np.ones(2) / 2, IRIS[[0, 100]], np.ones((2, 4)))
    weighted, copied = fit(IRIS, init=start, weights=weights), fit(IRIS.repeat(weights, 0), init=start)
    assert_allclose(weighted.mixture.variances, copied.mixture.variances)
    assert weighted.report["bic"] == pytest.approx(copied.report["bic"])


def test_restarts_keep_the_best():
    rows = np.random.default_rng(0).normal(np.repeat(np.mgrid[:6, :6].reshape(2, -1).T * 4, 40, axis=0))
    one, many = (
        np.array([fit(rows, components=14, restarts=n, seed=s, max_iter=0).history[0] for s in range(2)])
        for n in (1, 3)
    )
    assert (many > one - 1e-3).all()
    assert many.sum() > one.sum() + 1e-3


@pytest.mark.parametrize("shift", [0, 1e5])
def test_pca_matches_scikit_learn(shift):
    model, theirs = fit(IRIS + shift, components=1, pca=3, whiten=True), PCA(3, svd_solver="full").fit(IRIS)
    axes = model.preprocess.projection / np.linalg.norm(model.preprocess.projection, axis=1, keepdims=True)
    assert_allclose(np.abs(axes @ theirs.components_.T), np.eye(3), atol=1e-8)
    assert_allclose(model.mixture.variances, 1)


def test_pca_beyond_the_rank_is_an_error():
    with pytest.raises(FvError, match="the 4 dimensions"):
        fit(np.hstack([IRIS, IRIS]), components=2, pca=5)


@pytest.mark.parametrize("means_only", [False, True])
def test_map_adaptation_follows_reynolds(means_only):
    prior = Diagonal(np.array([0.3, 0.7]), IRIS[[0, 100]], np.array([[0.5] * 4, [0.8] * 4]))
    rows = IRIS[40:70]
    adapted, g = fit(rows, init=prior, adapt=16.0, means_only=means_only).mixture, prior.posteriors(rows)[0]
    n = g.sum(axis=0)[:, None]
    alpha = n / (n + 16)
    means = alpha * (g.T @ rows) / n + (1 - alpha) * prior.means
    variances = alpha * (g.T @ rows**2) / n + (1 - alpha) * (prior.variances + prior.means**2) - means**2
    weights = (alpha * n / 30 + (1 - alpha) * prior.weights[:, None])[:, 0]
    assert_allclose(adapted.means, means)
    assert_allclose(adapted.variances, prior.variances if means_only else variances)
    assert_allclose(adapted.weights, prior.weights if means_only else weights / weights.sum())


@pytest.mark.parametrize("full", [False, True])
def test_moments_add_to_those_of_the_whole(full):
    g = np.random.default_rng(0).random((150, 3)) * (np.arange(150)[:, None] > [-1, 60, 149])
    whole = Moments.of(IRIS + 1e6, g, full)
    parts = total(Moments.of(IRIS[at : at + 30] + 1e6, g[at : at + 30], full) for at in range(0, 150, 30))
    assert_allclose(parts.mean, whole.mean, rtol=1e-14)
    assert_allclose(parts.scatter, whole.scatter, rtol=1e-8)


def test_init_keeps_the_preprocessing_and_refuses_another_shape():
    run("fit-gmm", SAMPLE, "-k 3 --root --pca 5 --restarts 1 --max-iter 1 -o a.h5")
    run("fit-gmm", SAMPLE, "--init a.h5 --max-iter 1 -o b.h5")
    assert load("b.h5")["log_likelihood"][0] == load("a.h5")["log_likelihood"][-1]
    assert load("b.h5")["pca_projection"].shape == (5, 128)
    fails("fit-gmm", SAMPLE, "--init a.h5 -k 4", saying="components = 3", status=2)


def test_adapting_is_not_called_unconverged():
    np.save("x.npy", IRIS)
    run("fit-gmm x.npy -k 2 --restarts 1 -o a.h5")
    messages = run("fit-gmm x.npy --init a.h5 --adapt 16 -o b.h5").stderr
    assert "adapted the model" in messages
    assert "converged" not in messages


def test_a_range_keeps_the_lowest_bic_and_rounding_makes_no_spike():
    np.savetxt("petals.csv", IRIS[:, 2:], "%.1f", ",", header="length,width", comments="")
    messages = run("fit-gmm petals.csv -k 2-5 --covariance full --restarts 2").stderr
    table = [line.split()[1:] for line in messages.splitlines()[:5]]
    assert [row[0] for row in table] == ["K", "2", "3", "4", "5"]
    assert table[2][-1] == "best"
    assert float(table[2][-2]) == pytest.approx(353.5, abs=0.1)
    assert float(table[3][-1]) > 360  # the fourth would sit on the tied widths
    assert len(load("petals.gmm.h5")["weights"]) == 3
    assert "too few rows" not in messages


@pytest.mark.parametrize(
    "options", ["-k 1-3 --resume", "-k 1-3 --init a.h5", "--init a.h5 --shard 0/2 --resume"]
)
def test_options_that_cannot_go_together_are_refused(options):
    np.save("x.npy", IRIS)
    run("fit-gmm x.npy -k 1 -o a.h5")
    fails("fit-gmm x.npy -o b.h5", options, saying=options.split()[-1].replace("a.h5", "--init"), status=2)


def test_too_few_rows_get_a_warning():
    np.save("x.npy", IRIS)
    assert (
        "too few rows: 150 for 30 components" in run("fit-gmm x.npy -k 30 --restarts 1 --max-iter 2").stderr
    )


def test_a_step_merged_from_shards_keeps_the_columns():
    np.savetxt("x.csv", IRIS, "%.1f", ",", header="a,b,c,d", comments="")
    run("fit-gmm x.csv -k 1 -o a.h5")
    run("fit-gmm x.csv --init a.h5 --shard 0/1 -o part.h5")
    assert "took one EM step" in run("merge part.h5 -o b.h5").stderr
    assert load("b.h5")["columns"] == ["a", "b", "c", "d"]


def test_dense_sift_gets_the_root_and_pca_unless_they_are_turned_off():
    run("extract", *sorted((ROOT / "sample_data").rglob("*.jpg"))[:8], "-o sift.h5")
    quick = "fit-gmm sift.h5 -k 2 --restarts 1 --max-iter 1"
    assert "applies --root --pca 80" in run(quick, "-o default.h5").stderr
    run(quick, "--root --pca 80 -o typed.h5")
    assert Path("default.h5").read_bytes() == Path("typed.h5").read_bytes()
    run(quick, "--no-root --pca 0 -o raw.h5")
    raw = load("raw.h5")
    assert raw["means"].shape == (2, 128)
    assert raw["means"].max() > 1  # rooted values never are
    run("fit-gmm sift.h5 --init raw.h5 --max-iter 1 -o continued.h5")
    assert load("continued.h5")["log_likelihood"][0] == raw["log_likelihood"][-1]
    fails("fit-gmm sift.h5 --init default.h5 --no-root", saying="root = True", status=2)
    fails("fit-gmm sift.h5 --init default.h5 --pca 0", saying="pca = 80", status=2)


@pytest.mark.parametrize("rows, components", [(3, 1), (455, 2), (2000, 8), (8192, 64), (10**9, 64)])
def test_the_default_size_follows_the_rows(rows, components):
    assert default_components(rows) == components


def test_a_small_table_is_classified_as_well_as_by_its_own_columns():
    rows, labels = load_breast_cancer(return_X_y=True)
    model = fit(rows[::2], restarts=1)
    vectors = encode(model, list(rows[:, None]))
    fitted = LogisticRegression(C=100).fit(vectors[::2], labels[::2])
    assert fitted.score(vectors[1::2], labels[1::2]) > 0.93


def test_arcsinh_comes_before_the_pca_and_stays_in_the_model():
    counts = np.random.default_rng(0).lognormal(3, 2, (400, 4))
    np.save("raw.npy", counts)
    np.save("by_hand.npy", np.arcsinh(counts / 5))
    options = "-k 2 --pca 3 --restarts 1"
    run("fit-gmm raw.npy --arcsinh 5", options)
    run("fit-gmm by_hand.npy", options)
    run("fit-gmm raw.npy --init raw.gmm.h5 --max-iter 0 -o again.h5")
    for name in ("raw.gmm.h5", "again.h5"):
        assert_allclose(load(name)["log_likelihood"][-1], load("by_hand.gmm.h5")["log_likelihood"][-1])
    fails("fit-gmm raw.npy --init raw.gmm.h5 --arcsinh 150 -o b.h5", saying="arcsinh = 5", status=2)


def test_a_few_probed_blocks_give_the_floor_of_all(monkeypatch):
    random = np.random.default_rng(0)
    rows = np.column_stack([random.normal(size=80_000).clip(0), random.integers(3, size=80_000)])
    start = Diagonal(np.ones(2) / 2, np.array([[0.0, 0], [1, 1]]), np.array([[1e-6, 1e-6], [1, 1]]))
    expected = fit(rows, init=start, max_iter=1)
    monkeypatch.setattr("fvcli.fit.passes.MAX_PROBED_BLOCKS", 2)
    assert expected.report["floored"] == 2
    assert_allclose(fit(rows, init=start, max_iter=1).mixture.variances, expected.mixture.variances)
