"""Small inputs that other tools get wrong, on every backend."""

import numpy as np
import oracle
import pytest
from numpy.testing import assert_allclose
from support import distance, encode, fails, fit, report, run

from fvcli.batch import Rows
from fvcli.errors import FvError
from fvcli.mixture.gaussian import Diagonal

ONE = Diagonal(np.ones(1), np.array([[16.0]]), np.array([[256.0]]))


def blobs(count, centres, deviations, dtype=np.float32):
    random = np.random.default_rng(0)
    parts = [random.normal(c, d, (count, len(c))) for c, d in zip(centres, deviations, strict=True)]
    return np.concatenate(parts).astype(dtype)


def test_a_byte_is_not_squared_as_a_byte(backend):
    assert_allclose(
        encode(ONE, [np.uint8([[16]])], backend, preset="plain")[0], [0, 0, -(0.5**0.5)], atol=1e-6
    )


def test_a_half_is_not_squared_as_a_half(backend):
    assert_allclose(
        encode(ONE, [np.float16([[256]])], backend, preset="plain")[0], [0, 15, 224 / 2**0.5], rtol=1e-6
    )


@pytest.mark.parametrize("copies", [1, 70_000])
@pytest.mark.parametrize("init", [None, Diagonal(np.ones(1), np.zeros((1, 1)), np.full((1, 1), 1e8))])
def test_a_large_mean_does_not_cancel_the_variance(backend, copies, init):
    rows = np.tile(np.float32([[10000], [10001], [10002]]), (copies, 1))
    assert_allclose(fit(rows, backend, init, components=1, max_iter=1).mixture.variances, 2 / 3, rtol=1e-5)


def test_many_ones_have_mean_one():
    np.save("ones.npy", np.ones((20_000_000, 1), np.float32))
    assert report("mle ones.npy")["classes"][0]["mean"] == [1]


def test_many_ones_have_mean_one_in_a_mixture(backend):
    rows = Rows(np.ones((8192, 1), np.float32))
    assert_allclose(backend.scorer(ONE).moments([rows] * 30).mean, 1, rtol=1e-6)


@pytest.mark.parametrize("units", [1e-4, 1e12, np.array([1e-4, 1, 1e5])])
@pytest.mark.parametrize("count", [300, 9000])
def test_other_units_give_the_same_model(units, count):
    rows = blobs(count, [(0, 0, 0), (3, 1, 0), (0, 4, 2)], [1, 0.5, 1.5], float)
    first, second = (fit(data, components=3).mixture for data in (rows, rows * units))
    assert_allclose(second.weights, first.weights, rtol=1e-4)
    assert_allclose(second.means / units, first.means, atol=1e-4)
    assert_allclose(second.variances / units**2, first.variances, rtol=1e-4)


@pytest.mark.parametrize("centre", [[1e4] * 8, [1e4] + [0] * 7, [1e9] * 8])
def test_tight_clusters_far_apart_keep_their_variances(backend, centre):
    count = 7000
    rows = blobs(count, [[0] * 8, centre], [1, 0.2], np.float32 if centre[0] < 1e5 else float)
    mixture = fit(rows, backend, components=2, restarts=1).mixture
    expected = rows.reshape(2, count, 8).var(axis=1, dtype=float)
    assert_allclose(mixture.variances[mixture.means[:, 0].argsort()], expected, rtol=1e-4)
    item = rows[count - 50 : count + 50]
    assert (
        distance(encode(mixture, [item], backend)[0], oracle.improve(oracle.plain(item, **mixture.arrays())))
        < 5e-4
    )


def test_too_few_distinct_rows():
    np.save("two.npy", np.tile([[0.0, 1], [1, 0]], (50, 1)))
    fails("fit-gmm two.npy -k 3", saying=["too few distinct rows: 2", "Lower -k"])


def test_rare_distinct_rows_are_found():
    rows = np.zeros((100_000, 2), np.float32)
    rows[[77_777, 99_999]] = [[1, 2], [5, 3]]
    assert_allclose(np.sort(fit(rows, components=3).mixture.means[:, 0]), [0, 1, 5], atol=1e-6)


@pytest.mark.parametrize("value", [0, 0.1, 1e6])
def test_a_constant_column_counts_for_nothing(backend, value):
    rows = blobs(400, [(0, 0), (4, 4)], [1, 1], float)
    model = fit(np.column_stack([rows, np.full(800, value)]), components=2)
    vector = encode(model, [np.column_stack([rows[:50], np.full(50, value + 1000)])], backend)[0]
    without = Diagonal(model.mixture.weights, model.mixture.means[:, :2], model.mixture.variances[:, :2])
    constant = np.array([False] * 2 + [False, False, True] * 4)
    assert not vector[constant].any()
    assert distance(vector[~constant], oracle.improve(oracle.plain(rows[:50], **without.arrays()))) < 5e-4


def test_a_constant_column_gets_a_warning():
    np.save("x.npy", np.column_stack([np.arange(50), np.full(50, 7)]))
    assert "warning: constant columns" in run("fit-gmm x.npy -k 2").stderr


@pytest.mark.parametrize("units", [1, 1e-6])
def test_a_binary_column_keeps_a_variance_in_its_own_units(units):
    rows = np.column_stack([blobs(500, [(0,), (9,)], [1, 1]), np.repeat([0, units], 500)])
    assert_allclose(fit(rows, components=2).mixture.variances[:, 1], 0.0025 * units**2)


def test_flat_rows_are_floored_and_reported(sift):
    model = fit(np.concatenate([sift[:6000], np.zeros((2000, 128), np.uint8)]), components=8)
    assert model.report["floored"] >= 128
    assert np.isfinite(model.history).all()
    assert np.isfinite(encode(model, [sift[:50], np.zeros((5, 128))])).all()


@pytest.mark.parametrize("deviations", [1e3, 1e12])
def test_a_point_far_from_every_mean(backend, mixture, deviations):
    point = (mixture.means.max(axis=0) + deviations * mixture.deviations.max(axis=0))[None].astype(np.float32)
    assert (
        distance(
            encode(mixture, [point], backend)[0], oracle.improve(oracle.plain(point, **mixture.arrays()))
        )
        < 5e-4
    )


def test_a_vector_that_overflows_is_an_error(backend):
    with pytest.raises(FvError, match="overflows float32"):
        encode(ONE, [np.float32([[1e30]])], backend, preset="plain")


def test_items_of_no_rows_and_of_one(backend, mixture, sift):
    empty, single = encode(mixture, [sift[:0], sift[:1]], backend)
    assert not empty.any()
    assert np.linalg.norm(single) == pytest.approx(1)


def test_four_rows_by_hand():
    np.save("x.npy", [[1, 2], [2, 4], [3, 3], [6, 7]])
    (only,) = report("mle x.npy")["classes"]
    assert only["mean"] == [3, 4]
    assert_allclose(only["covariance"], [[3.5, 3.25], [3.25, 3.5]])
    assert only["log_likelihood"] == pytest.approx(-12.398005, abs=1e-6)
