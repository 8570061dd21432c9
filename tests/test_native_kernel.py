"""The C kernel on every instruction set and on awkward sizes. `make test-sanitizers` runs this file."""

import os
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fvcli.backends.layout import DenseLayout, SparseLayout, layout_for
from fvcli.backends.scorer import FusedOptions, ScoreBatch
from fvcli.batch import Rows
from fvcli.mixture.gaussian import Diagonal
from fvcli.mixture.preprocess import Preprocess

kernel = pytest.importorskip("fvcli.backends._kernel")
from fvcli.backends.native import NativeScorer  # noqa: E402

METHODS = pytest.mark.parametrize("method", [SparseLayout, DenseLayout], ids=["sparse", "dense"])


@pytest.fixture(params=kernel.instruction_sets(), autouse=True)
def instruction_set(request, monkeypatch):
    monkeypatch.setenv("FVCLI_ISA", request.param)
    monkeypatch.setattr(NativeScorer, "in_float64", None)  # so that NumPy cannot cover for the kernel
    assert (b"__asan_" in Path(kernel.__file__).read_bytes()) == ("FVCLI_SANITIZED" in os.environ)


def random_mixture(random, components, dims, spread=1.0):
    weights = random.dirichlet(np.full(components, 3))
    means = random.normal(100, 20 * spread / np.sqrt(dims), (components, dims))
    return Diagonal(weights, means, random.uniform(80, 120, (components, dims)))


def scorer_by(method, mixture, temperature=1.0):
    scorer = NativeScorer(mixture, temperature)
    scorer.layout = method(mixture, temperature, scorer.layout.instruction_set)
    return scorer


def score_of(scorer, values):
    return scorer.scores(ScoreBatch.of([Rows(values)])).values[0]


@METHODS
@pytest.mark.parametrize("seed", range(24))
def test_any_shape_and_type(seed, method):
    random = np.random.default_rng(seed)
    components = random.choice([1, 2, 9, 15, 16, 17, 33, 70])
    dims = random.choice([1, 3, 16, 17, 64, 65, 200])
    dtype = random.choice(["f4", "f2", "u1", "f8", "i2"])
    temperature = random.choice([1, 1, 30])
    mixture = random_mixture(random, components, dims, spread=random.choice([0.1, 1, 5]))
    spans = []
    for count in random.choice([1, 3, 8, 9, 32, 33, 255, 256, 257, 289, 600], size=2):
        values = mixture.means[random.integers(components, size=count)] + random.normal(0, 10, (count, dims))
        spans.append(Rows(values.clip(0, 255).astype(dtype), random.random(count) if seed % 3 == 0 else None))
    scorer = scorer_by(method, mixture, temperature)
    for rows, score in zip(spans, scorer.scores(ScoreBatch.of(spans)).values, strict=True):
        expected = mixture.score(mixture.moments(rows, temperature))
        assert_allclose(score, expected, atol=2e-4 * np.abs(expected).max())

    posteriors, likelihoods = mixture.posteriors(rows.values, temperature)
    found = scorer.assign(rows.values)
    assert_allclose(posteriors[np.arange(len(posteriors)), found.components], posteriors.max(1), atol=1e-4)
    assert_allclose(found.posteriors, posteriors.max(axis=1), atol=1e-4)
    assert_allclose(found.log_likelihoods, likelihoods, atol=1e-4)


@METHODS
@pytest.mark.parametrize("parts", [(1, 1, 1), (0, 1, 1), (0, 1, 0), (1, 0, 1), (1, 0, 0)])
@pytest.mark.parametrize("mean_share", [0, 0.4])
def test_the_fused_finish(method, parts, mean_share):
    random = np.random.default_rng(0)
    mixture = random_mixture(random, 5, 19)
    values = random.normal(103, 10, (300, 19)).astype("f4")
    varying = (np.arange(19) != 7).astype("f4")
    centre = random.normal(100, 1, 19)
    scales = random.random(19)
    raw = values.copy()
    mixture.means[0, 7] = values[:, 7] = 100  # what the kernel is to make of a column that never varied
    scorer = scorer_by(method, mixture)

    score = score_of(scorer, values).astype(float)
    entries = [score[:5], *(part.reshape(5, 19) * varying for part in np.split(score[5:], 2))]
    roots = [
        np.sign(part) * np.abs(part) ** 0.5 * wanted for part, wanted in zip(entries, parts, strict=True)
    ]
    length = np.sqrt(sum((part**2).sum() for part in roots))
    direction = (values.mean(axis=0, dtype=float) - centre) * scales
    copies = np.outer(mixture.weights**0.5, direction / np.linalg.norm(direction))
    roots[1] += copies * length * (mean_share / (1 - mean_share)) ** 0.5
    expected = np.concatenate([part.ravel() for part, wanted in zip(roots, parts, strict=True) if wanted])

    found = np.full((1, len(expected)), np.nan, "f4")
    improvement = FusedOptions(varying, *parts, mean_share, centre, scales)
    assert 0 < scorer.improved(ScoreBatch.of([Rows(raw)]), improvement, found)[0] < 1e-3
    assert_allclose(found[0], expected / np.linalg.norm(expected), atol=2e-6)


@pytest.mark.parametrize("seed", range(24))
def test_preparing_in_the_kernel(seed):
    """It gives NumPy's rows, with the same bytes alone, among neighbours, and tile by tile in a score."""
    random = np.random.default_rng(seed)
    input_dims = random.choice([1, 7, 16, 33, 128])
    dims = random.integers(1, input_dims + 1) if seed % 4 else input_dims
    preprocess = Preprocess(
        root=seed % 2 == 0,
        projection=random.normal(size=(input_dims, dims)).T if seed % 4 else None,
        origin=random.normal(size=input_dims) * (seed % 3 == 0) if seed % 4 else None,
        arcsinh=5.0 if seed % 5 == 0 else None,
    )
    dtype = random.choice(["f4", "f2", "u1", "i2"])
    values = random.integers(0 if dtype == "u1" else -99, 200, (600, input_dims)).astype(dtype)
    values[5] = 0
    expected = preprocess.apply(Rows(values), double=True).values
    spread = expected.var(axis=0) + 1e-3
    scorer = NativeScorer(Diagonal(np.full(3, 1 / 3), expected[:3], np.tile(spread, (3, 1))))

    found = scorer.prepare(preprocess, Rows(values)).values
    assert_allclose(found, expected, atol=1e-6 * np.abs(expected).max())
    for rows in (slice(3, 4), slice(7, 42)):
        assert (scorer.prepare(preprocess, Rows(values[rows])).values == found[rows]).all()
    offsets = np.array([0, 1, 35, 600])
    fused = scorer.scores(ScoreBatch(Rows(values), offsets, preprocess=preprocess))
    assert (fused.values == scorer.scores(ScoreBatch(Rows(found), offsets)).values).all()


@pytest.mark.parametrize("row", [np.float32([3e38, 1e38]), np.float32([3e-42, 1e-42]), [3e-60, 1e-60]])
def test_the_root_of_a_row_beyond_float32_is_right_or_flagged(row):
    rows = Rows(np.array([row]))
    scorer = NativeScorer(Diagonal(np.ones(1), np.zeros((1, 2)), np.ones((1, 2))))
    assert_allclose(scorer.prepare(Preprocess(root=True), rows).values ** 2, [[0.75, 0.25]], rtol=1e-3)
    values, errors = scorer.scores(ScoreBatch(rows, np.array([0, 1]), preprocess=Preprocess(root=True)))
    assert np.isnan(errors).all() or np.allclose(values[0, 1:3] ** 2, [0.75, 0.25])


def test_flat_patches_do_not_send_an_item_to_float64():
    """Their rows and their component's mean are zero, so its entries are zero without any error."""
    random = np.random.default_rng(0)
    means = np.vstack([np.zeros(8), random.normal(1, 0.05, (4, 8))])
    variances = np.vstack([np.full(8, 1e-6), np.full((4, 8), 1e-3)])
    scorer = scorer_by(SparseLayout, Diagonal(np.array([0.02, *[0.245] * 4]), means, variances))
    values = np.vstack([np.zeros((500, 8)), random.normal(1, 0.05, (500, 8))]).astype("f4")
    batch = ScoreBatch.of([Rows(values)], rounded=True)
    assert scorer.improved(batch, FusedOptions(np.ones(8, "f4")), np.empty((1, 85), "f4")) < 2.5e-4


def test_the_moments_of_parts_add_up():
    random = np.random.default_rng(0)
    mixture = random_mixture(random, 6, 5)
    parts = [Rows(random.normal(100, 10, (50, 5)), random.random(50) * scale) for scale in (1, 0, 30)]
    found = NativeScorer(mixture).parallel_moments(parts, map)
    expected = mixture.moments(Rows.join(parts))
    assert_allclose(found.scatter, expected.scatter, rtol=1e-4)
    assert (found.rows, found.log_likelihood) == (150, pytest.approx(expected.log_likelihood))


@METHODS
def test_moments_when_every_pair_matters(method):
    mixture = random_mixture(np.random.default_rng(0), 32, 16, spread=0)
    rows = Rows(np.random.default_rng(1).normal(100, 10, (512, 16)).astype("f4"))
    found = scorer_by(method, mixture).moments([rows])
    expected = mixture.moments(rows)
    assert_allclose(found.scatter, expected.scatter, rtol=1e-5)
    assert found.log_likelihood == pytest.approx(expected.log_likelihood, rel=1e-7)


def test_the_method_follows_how_many_pairs_matter():
    mixture = random_mixture(np.random.default_rng(0), 64, 100, spread=10)
    assert not layout_for(mixture, temperature=1, instruction_set=0).dense
    assert layout_for(mixture, temperature=100, instruction_set=0).dense


@pytest.mark.parametrize("seed", range(5))
def test_the_screen_drops_no_posterior_that_matters(seed):
    """Tight components far from the centre are where 16 bits are coarsest."""
    random = np.random.default_rng(seed)
    means = np.repeat(random.normal(0, 3, (8, 24)), 4, axis=0)
    deviations = np.repeat(10 ** random.uniform(-1.7, 0.5, (8, 1)), 4, axis=0) * np.ones(24)
    moved = means + deviations * random.normal(0, 0.7, means.shape)
    mixture = Diagonal(np.full(32, 1 / 32), moved, deviations**2)
    scorer = scorer_by(SparseLayout, mixture)
    for row in (means + deviations * random.normal(size=means.shape)).astype("f4"):
        found = score_of(scorer, row[None])[:32] / np.sqrt(32) + 1 / 32
        assert_allclose(found, mixture.posteriors(row[None])[0][0], rtol=1e-3, atol=1e-7)


@pytest.mark.parametrize("dims", [64, 2])
def test_every_half_converts_exactly(dims):
    """Whole vectors of them, and the leftover columns, are converted by different code."""
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    values = halves[np.isfinite(halves)].reshape(-1, dims)
    scorer = NativeScorer(Diagonal(np.ones(1), np.zeros((1, dims)), np.ones((1, dims))))
    scores = scorer.scores(ScoreBatch(Rows(values), np.arange(len(values) + 1)))
    assert (scores.values[:, 1 : 1 + dims] == values).all()


@METHODS
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 3e38])
@pytest.mark.parametrize("weight", [0, 1])
def test_a_row_that_is_not_finite_spoils_its_own_span_alone(method, value, weight):
    values = np.full((900, 5), 100, np.float32)
    values[570, 4] = value
    weights = np.where(np.arange(900) == 570, weight, 1.0)
    piece = ScoreBatch(Rows(values, weights), np.array([0, 300, 600, 900]))
    scorer = scorer_by(method, random_mixture(np.random.default_rng(0), 5, 5))
    errors = scorer.improved(piece, FusedOptions(np.ones(5, "f4")), np.empty((3, 55), "f4"))
    assert np.isfinite(errors).tolist() == [True, False, True]
    assert np.isfinite(scorer.scores(piece).errors).all(axis=1).tolist() == [True, False, True]


def test_a_score_that_overflows_shows_in_the_error():
    scorer = NativeScorer(Diagonal(np.array([1e-60, 1]), np.zeros((2, 1)), np.array([[4.0], [1.0]])))
    piece = ScoreBatch.of([Rows(np.full((1, 1), 1e6, np.float32))])
    assert np.isnan(scorer.improved(piece, FusedOptions(np.ones(1, "f4")), np.empty((1, 6), "f4"))).all()


def test_arrays_of_the_wrong_size_are_refused():
    scorer = NativeScorer(random_mixture(np.random.default_rng(0), 5, 5))
    rows = Rows(np.ones((3, 5), np.float32))
    with pytest.raises(ValueError, match="shape of the rows"):
        scorer.scores(ScoreBatch.of([Rows(np.ones((3, 4), np.float32))]))
    with pytest.raises(ValueError, match="offsets"):
        scorer.scores(ScoreBatch(rows, np.array([0, 4])))
    with pytest.raises(ValueError, match="vectors"):
        scorer.improved(ScoreBatch.of([rows]), FusedOptions(np.ones(5, "f4")), np.empty((1, 54), "f4"))
