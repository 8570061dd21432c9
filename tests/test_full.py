"""The matrix products for full covariances, against the family's own formulas."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import distance

from fvcli.backends.full import FullScorer, full_scorer
from fvcli.backends.scorer import Scorer
from fvcli.batch import Rows
from fvcli.mixture.gaussian import Full

pytestmark = pytest.mark.filterwarnings("error")


def model_and_rows(dims, offset=0.0, gap=0.0, units=1.0, count=3000):
    """Six tilted components, the last of them `gap` away from the others, and rows drawn from them."""
    random = np.random.default_rng(dims)
    factors = (random.normal(size=(6, dims, dims)) / dims**0.5 + np.eye(dims)) * np.reshape(units, (-1, 1))
    means = random.normal(offset, 2, (6, dims))
    means[-1] += gap
    mixture = Full(np.full(6, 1 / 6), means * units, factors @ factors.swapaxes(1, 2))
    draws = [mixture.sample(k, random.standard_normal((count // 6, dims))) for k in range(6)]
    return mixture, Rows(random.permutation(np.concatenate(draws)), random.random(count))


CASES = {
    "one column": {"dims": 1},
    "long item": {"dims": 4, "count": 18_000},
    "wide": {"dims": 32},
    "far from zero": {"dims": 3, "offset": 1e6},
    "float64's reach": {"dims": 3, "gap": 1e3},
    "beyond reach": {"dims": 3, "gap": 1e8},
    "mixed units": {"dims": 3, "units": np.array([1e-9, 1, 1e9])},
}


@pytest.mark.parametrize("temperature", [1, 7])
@pytest.mark.parametrize("case", CASES)
def test_improved_vectors_match(case, temperature):
    mixture, rows = model_and_rows(**CASES[case])
    scorer = full_scorer(mixture, temperature)
    assert isinstance(scorer, FullScorer)
    found, expected = (one.piece_score(rows) for one in (scorer, Scorer(mixture, temperature)))
    assert distance(np.sign(found) * abs(found) ** 0.5, np.sign(expected) * abs(expected) ** 0.5) < 1e-4


@pytest.mark.parametrize(("double", "tolerance"), [(False, 1e-3), (True, 1e-7)])
@pytest.mark.parametrize("case", CASES)
def test_moments_match(case, double, tolerance):
    mixture, rows = model_and_rows(**CASES[case])
    found = full_scorer(mixture, double=double).moments([rows])
    expected = mixture.moments(rows)
    assert found.log_likelihood == pytest.approx(expected.log_likelihood, abs=tolerance * rows.total)
    assert_allclose(found.mass, expected.mass, rtol=tolerance)
    deviations = np.sqrt(expected.diagonal)
    units = deviations[:, :, None] * deviations[:, None, :]
    assert_allclose(found.scatter / units, expected.scatter / units, atol=tolerance)


def test_a_row_that_overflows_float32_is_scored_in_float64():
    mixture, _ = model_and_rows(3)
    rows = Rows(np.float32([[1e25, 0, 0], [0, 0, 0]]))
    found = full_scorer(mixture).moments([rows])
    assert found.log_likelihood == pytest.approx(mixture.moments(rows).log_likelihood)
