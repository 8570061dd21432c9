"""The C kernel on every instruction set and on awkward sizes. `make test-sanitizers` runs this file."""

import os
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fvcli.core.gaussian import Diagonal
from fvcli.core.moments import Rows

kernel = pytest.importorskip("fvcli.backends._kernel")
from fvcli.backends.native import NativeScorer  # noqa: E402


@pytest.fixture(params=kernel.instruction_sets(), autouse=True)
def instruction_set(request, monkeypatch):
    monkeypatch.setenv("FVCLI_ISA", request.param)
    monkeypatch.setattr(NativeScorer, "_in_float64", None)  # so that NumPy cannot cover for the kernel
    assert (b"__asan_" in Path(kernel.__file__).read_bytes()) == ("FVCLI_SANITIZED" in os.environ)


def random_mixture(random, components, dims, spread=1.0):
    means = random.normal(100, 20 * spread / np.sqrt(dims), (components, dims))
    return Diagonal(
        random.dirichlet(np.full(components, 3)), means, random.uniform(80, 120, (components, dims))
    )


@pytest.mark.parametrize("seed", range(30))
def test_any_shape_and_type(seed):
    random = np.random.default_rng(seed)
    k, dims = random.choice([1, 2, 15, 16, 17, 33, 70]), random.choice([1, 3, 16, 17, 64, 65, 200])
    count, dtype = (
        random.choice([1, 3, 8, 9, 255, 256, 257, 600]),
        random.choice(["f4", "f2", "u1", "f8", "i2"]),
    )
    mixture = random_mixture(random, k, dims, random.choice([0.1, 1, 5]))
    values = mixture.means[random.integers(k, size=count)] + random.normal(0, 10, (count, dims))
    rows = Rows(values.clip(0, 255).astype(dtype), random.random(count) if seed % 3 == 0 else None)
    expected = mixture.score(mixture.moments(rows))
    assert_allclose(NativeScorer(mixture).piece_score(rows), expected, atol=2e-4 * np.abs(expected).max())


def test_every_pair_can_pass_the_screen():
    mixture = random_mixture(np.random.default_rng(0), 32, 16, spread=0)
    rows = Rows(np.random.default_rng(1).normal(100, 10, (512, 16)).astype("f4"))
    found, expected = NativeScorer(mixture).moments([rows]), mixture.moments(rows)
    assert_allclose(found.scatter, expected.scatter, rtol=1e-5)
    assert found.log_likelihood == pytest.approx(expected.log_likelihood, rel=1e-7)


@pytest.mark.parametrize("seed", range(5))
def test_the_screen_drops_no_posterior_that_matters(seed):
    """Tight components far from the centre are where 16 bits are coarsest."""
    random = np.random.default_rng(seed)
    means = np.repeat(random.normal(0, 3, (8, 24)), 4, axis=0)
    deviations = np.repeat(10 ** random.uniform(-1.7, 0.5, (8, 1)), 4, axis=0) * np.ones(24)
    mixture = Diagonal(
        np.full(32, 1 / 32), means + deviations * random.normal(0, 0.7, means.shape), deviations**2
    )
    scorer = NativeScorer(mixture)
    for row in (means + deviations * random.normal(size=means.shape)).astype("f4"):
        found = scorer.piece_score(Rows(row[None]))[:32] / np.sqrt(32) + 1 / 32
        assert_allclose(found, mixture.posteriors(row[None])[0][0], rtol=1e-3, atol=1e-7)


def test_every_half_converts_exactly():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    values = halves[np.isfinite(halves)].reshape(-1, 64)
    scorer = NativeScorer(Diagonal(np.ones(1), np.zeros((1, 64)), np.ones((1, 64))))
    for row in values[:, None]:
        assert (scorer.piece_score(Rows(row))[1:65] == row[0]).all()


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 3e38])
def test_a_row_that_is_not_finite_shows_in_the_likelihood(value):
    values = np.full((300, 5), 100, np.float32)
    values[270, 4] = value
    scorer = NativeScorer(random_mixture(np.random.default_rng(0), 5, 5))
    assert not np.isfinite(scorer._accumulate(Rows(values), np.empty(0, np.float32))[0])


def test_buffers_of_the_wrong_size_are_refused():
    scorer = NativeScorer(random_mixture(np.random.default_rng(0), 5, 5))
    with pytest.raises(ValueError, match="do not fit"):
        scorer.piece_score(Rows(np.ones((3, 4), np.float32)))
    with pytest.raises(ValueError, match="differ in size"):
        scorer.improve(np.ones(3, np.float32), np.empty(2, np.float32))


@pytest.mark.parametrize("scale", [0, 1e-30, 1, 5e37])
@pytest.mark.parametrize("length", [1, 17, 33024])
def test_the_fused_root_and_norm(length, scale):
    random = np.random.default_rng(0)
    score, found = (scale * random.normal(size=length)).astype("f4"), np.empty(length, "f4")
    assert NativeScorer(random_mixture(random, 1, 1)).improve(score, found)
    roots = np.sign(score) * np.sqrt(np.abs(score), dtype="f8")
    assert_allclose(found, roots / (np.linalg.norm(roots) or 1), rtol=1e-6)


def test_a_score_that_overflows_shows_in_the_likelihood():
    scorer = NativeScorer(Diagonal(np.array([1e-60, 1]), np.zeros((2, 1)), np.array([[4.0], [1.0]])))
    rows = Rows(np.full((1, 1), 1e6, np.float32))
    assert np.isfinite(scorer._accumulate(rows, np.empty(0, np.float32))[0])
    assert np.isnan(scorer._accumulate(rows, np.empty(6, np.float32))[0])
