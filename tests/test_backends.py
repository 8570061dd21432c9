"""The contract that every backend keeps."""

import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose
from sklearn.mixture import GaussianMixture
from support import SAMPLE, distance, encode, fit, load, run

from fvcli.backends.scorer import ScoreBatch
from fvcli.batch import Rows
from fvcli.encode.options import vector_options
from fvcli.encode.recipe import Recipe
from fvcli.errors import FvError
from fvcli.mixture.gaussian import Diagonal, Full, Spherical
from fvcli.mixture.model import Model
from fvcli.mixture.poisson import Poisson
from fvcli.mixture.softening import Softening


def family(name):
    """A mixture of 5 components in 6 columns, and counts that it could have made."""
    random = np.random.default_rng(0)
    weights = random.dirichlet(np.full(5, 4))
    means = random.uniform(3, 12, (5, 6))
    variances = random.uniform(4, 9, (5, 6))
    factors = random.normal(size=(5, 6, 12))
    mixture = {
        "diag": Diagonal(weights, means, variances),
        "spherical": Spherical(weights, means, variances[:, :1].repeat(6, axis=1)),
        "full": Full(weights, means, factors @ factors.swapaxes(1, 2) / 2),
        "poisson": Poisson(weights, means),
    }[name]
    return mixture, random.poisson(means[random.integers(5, size=700)]).astype(np.int16)


EVERY_FAMILY = pytest.mark.parametrize("name", ["diag", "spherical", "full", "poisson"])


@EVERY_FAMILY
@pytest.mark.parametrize("temperature", [1, 7])
def test_a_scorer_follows_its_familys_formulas(backend, name, temperature):
    mixture, values = family(name)
    rows = Rows(values, weights=np.arange(700) % 3 * 1.5)
    scorer = backend.scorer(mixture, temperature)
    expected = mixture.moments(rows, temperature)
    found = scorer.moments([rows.take(slice(0, 100)), rows.take(slice(100, 700))])
    assert_allclose(found.mass, expected.mass, rtol=2e-5)
    assert_allclose(found.mean, expected.mean, rtol=2e-5)
    assert distance(found.scatter, expected.scatter) < 2e-5
    assert found.log_likelihood == pytest.approx(expected.log_likelihood, rel=2e-6)

    posteriors, likelihoods = mixture.posteriors(values, temperature)
    assert_allclose(scorer.posteriors(values), posteriors, atol=1e-9)
    assert_allclose(scorer.soft_assign(values)[1], likelihoods, rtol=1e-9)
    best = scorer.assign(values)
    assert (best.components == posteriors.argmax(axis=1)).all()
    assert_allclose(best.posteriors, posteriors.max(axis=1), rtol=1e-5)
    assert_allclose(best.log_likelihoods, likelihoods, rtol=1e-5)

    spans = [rows.take(slice(0, 650)), rows.take(slice(650, 700))]
    for span, score in zip(spans, scorer.scores(ScoreBatch.of(spans)).values, strict=True):
        assert distance(score, mixture.score(mixture.moments(span, temperature))) < 1e-4


@EVERY_FAMILY
def test_every_family_makes_improved_vectors(backend, name):
    mixture, values = family(name)
    expected = oracle.improve(mixture.score(mixture.moments(Rows(values))))
    assert distance(encode(mixture, [values], backend)[0], expected) < 5e-4


def test_a_row_far_away_is_assigned_rightly(backend):
    mixture = Diagonal(np.full(2, 0.5), np.array([[0.0, 0], [0, 1]]), np.ones((2, 2)))
    best = backend.scorer(mixture).assign(np.float32([[0, 0], [1e5, 0.75]]))
    assert best.components.tolist() == [0, 1]
    assert best.posteriors[1] == pytest.approx(1 / (1 + np.exp(-0.25)), abs=1e-5)


@pytest.mark.parametrize("parts", ["weights,means,variances", "means"])
@pytest.mark.parametrize("count", [40, 9000], ids=["fused", "in pieces"])
def test_softened_vectors_follow_the_recipe(backend, parts, count):
    mixture, values = family("diag")
    softening = Softening(strength=1.0, temperature=20.0, activity=np.ones(6), one_unit=False)
    model = Model(mixture, constant=(2,), softening=softening)
    recipe = Recipe(model, vector_options(parts=parts))
    weights = np.arange(count) % 3 + 0.5
    item = np.resize(values, (count, 6)) + np.arange(6)
    rows = model.prepare(Rows(item, weights), double=True)
    expected = recipe.finish_cell(recipe.mixture.score(recipe.mixture.moments(rows, 20)), rows.total)
    recipe.add_mean(expected, np.average(rows.values, axis=0, weights=weights))
    assert distance(encode(model, [item], backend, [weights], parts=parts)[0], expected) < 5e-4


def test_a_vector_does_not_depend_on_its_neighbours(backend, sift):
    if backend.details().get("device", "cpu") != "cpu":
        pytest.skip("a card chooses how to multiply by the size of the batch")
    model = fit(sift[::8], components=20, root=True, pca=16, max_iter=2, restarts=1)
    items = [sift[:1], sift[1:31], sift[:0], sift[31:62], sift[62:700] / 3, sift[700:731]]
    alone = np.concatenate([encode(model, [item], backend) for item in items if len(item)])
    assert np.array_equal(np.delete(encode(model, items, backend), 2, axis=0), alone)


@pytest.mark.parametrize("count", [50, 20_000], ids=["one piece", "many blocks"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_is_named(backend, count, value):
    mixture, values = family("diag")
    item = np.resize(values, (count, 6)).astype(np.float32)
    item[count - 3, 4] = value
    with pytest.raises(FvError, match=f"item 1: row {count - 3} is .* in column 4"):
        encode(mixture, [values.astype(np.float32), item], backend)


def test_rows_may_spell_out_their_byte_order(backend):
    """As h5py's do."""
    mixture, values = family("diag")
    spelled = values.astype(np.dtype("f4").newbyteorder("<"))
    assert np.array_equal(
        encode(mixture, [spelled], backend), encode(mixture, [values.astype("f4")], backend)
    )


@pytest.mark.parametrize("rows", [1, 2, 13, 169, 2000])
def test_improved_vectors_match_the_oracle(backend, mixture, sift, rows):
    items = [sift[start : start + rows] for start in (0, 9000, 15000)]
    for item, vector in zip(items, encode(mixture, items, backend), strict=True):
        assert distance(vector, oracle.improve(oracle.plain(item, **mixture.arrays()))) < 5e-4


def test_a_million_rows_lose_no_accuracy(backend, sift):
    rows = sift[:, 48:64]
    mixture, item = fit(rows, components=8).mixture, rows[:1000]
    expected = oracle.improve(oracle.plain(item, **mixture.arrays()))
    assert distance(encode(mixture, [np.tile(item, (1000, 1))], backend)[0], expected) < 5e-4


def test_copies_of_one_row_are_as_accurate_as_that_row(backend, mixture, sift):
    expected = oracle.improve(oracle.plain(sift[7000:7001], **mixture.arrays()))
    assert distance(encode(mixture, [sift[[7000] * 3000]], backend)[0], expected) < 5e-4


@pytest.mark.parametrize("steps", [{}, {"root": True, "pca": 24}])
def test_mostly_flat_items_match_the_oracle(backend, sift, steps):
    rows = np.concatenate([sift[::4], np.zeros((1500, 128), np.uint8)])
    model, item = fit(rows, components=12, **steps), rows[-1700:]
    values = item.astype(float)
    if steps:
        values = np.sqrt(values / np.maximum(values.sum(axis=1, keepdims=True), 1))
        values = (values - model.preprocess.origin) @ model.preprocess.projection.T
    expected = oracle.improve(oracle.plain(values, **model.mixture.arrays()))
    assert distance(encode(model, [item], backend)[0], expected) < 5e-4


def test_the_score_of_the_training_set_vanishes(backend, sift):
    rows = sift[:4000, 40:48] + np.random.default_rng(0).random((4000, 8))
    mixture = fit(rows, components=3, tol=1e-13, max_iter=2000, restarts=1, floor=1e-9).mixture
    assert np.abs(encode(mixture, [rows], backend, preset="plain")).max() < 2e-5


def test_double_precision(backend, mixture, sift):
    vector = encode(mixture, [sift[:700]], backend.in_double(), preset="plain")[0]
    assert vector.dtype == np.float64
    assert np.abs(vector - oracle.plain(sift[:700], **mixture.arrays())).max() < 1e-10


def test_the_score_is_the_gradient(backend):
    random = np.random.default_rng(0)
    logits, means, deviations = (
        random.normal(size=3),
        random.normal(size=(3, 2)),
        random.uniform(0.5, 2, (3, 2)),
    )
    x = random.normal(size=(20, 2))

    def likelihood(theta):
        weights = np.exp(theta[:3]) / np.exp(theta[:3]).sum()
        return oracle.log_likelihood(x, weights, theta[3:9].reshape(3, 2), theta[9:].reshape(3, 2) ** 2)

    mixture = Diagonal(np.exp(logits) / np.exp(logits).sum(), means, deviations**2)
    expected = oracle.slope(likelihood, np.concatenate([logits, means.ravel(), deviations.ravel()]))
    assert_allclose(encode(mixture, [x], backend.in_double(), preset="score")[0], expected, atol=1e-7)


@pytest.mark.filterwarnings("ignore:Best performing")
@pytest.mark.parametrize(("double", "tolerance"), [(False, 2e-4), (True, 1e-9)])
def test_one_em_step_matches_scikit_learn(backend, sift, double, tolerance):
    rows = sift[::3, 40:72] + np.random.default_rng(0).random((6084, 32))
    start = Diagonal(np.arange(1, 9) / 36, rows[::800], rows.var(axis=0) * np.linspace(1, 3, 8)[:, None])
    ours = fit(rows, backend.in_double() if double else backend, start, max_iter=1, floor=1e-9)
    inits = {"weights_init": start.weights, "means_init": start.means, "precisions_init": 1 / start.variances}
    theirs = GaussianMixture(8, covariance_type="diag", max_iter=1, reg_covar=0, **inits).fit(rows)
    for name, expected in zip(
        ours.mixture.arrays(), (theirs.weights_, theirs.means_, theirs.covariances_), strict=True
    ):
        assert_allclose(ours.mixture.arrays()[name], expected, rtol=tolerance)
    assert_allclose(ours.history, [theirs.lower_bound_, theirs.score(rows)], rtol=tolerance / 100)


@pytest.mark.parametrize("scale", [1, 1e-60, 1e60])
def test_a_weight_is_a_number_of_copies(backend, mixture, sift, scale):
    weights = np.arange(300) % 4
    weighted = encode(mixture, [sift[:300]], backend, [weights * scale])[0]
    assert (
        distance(weighted, oracle.improve(oracle.plain(sift[:300].repeat(weights, 0), **mixture.arrays())))
        < 5e-4
    )


@pytest.mark.parametrize(("scale", "shift"), [(1e-25, 0), (1e25, 0), (1, 1e7)])
def test_vectors_do_not_depend_on_the_units(backend, mixture, sift, scale, shift):
    moved = Diagonal(mixture.weights, mixture.means * scale + shift, mixture.variances * scale**2)
    expected = oracle.improve(oracle.plain(sift[:200], **mixture.arrays()))
    assert distance(encode(moved, [sift[:200] * scale + float(shift)], backend)[0], expected) < 5e-4


def test_threads_and_memory_change_no_byte(backend):
    outputs = []
    for i, machine in enumerate(["--threads 1 --memory 1M", "--threads 3 --memory 2G"]):
        options = f"--backend {backend.name} {machine}"
        run("fit-gmm", SAMPLE, f"-k 6 --root --pca 8 --max-iter 2 {options} -o m{i}.h5")
        run("encode", SAMPLE, f"-m m{i}.h5 {options} -o v{i}.h5")
        run(f"kernel v{i}.h5 {options} -o k{i}.h5")
        outputs.append([open(f"{kind}{i}.h5", "rb").read() for kind in "mvk"])  # noqa: SIM115
    assert outputs[0] == outputs[1]
    vectors = load("v0.h5")["vectors"].astype(float)
    assert_allclose(load("k0.h5")["kernel"], vectors @ vectors.T, atol=1e-6)
