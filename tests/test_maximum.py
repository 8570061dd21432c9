"""Tables on which EM stops short of the maximum, or climbs a spike, unless it is helped."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics import adjusted_rand_score
from support import fit

from fvcli.batch import Rows
from fvcli.fit.em import EMState, gain_to_come, run_em
from fvcli.fit.floor import Survey
from fvcli.fit.m_step import MStep, Step
from fvcli.mixture.covariance import singularity
from fvcli.mixture.gaussian import GAUSSIANS, Diagonal

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
CORNERS = [(0, 0, 0), (5, 0, 0), (0, 5, 0), (0, 0, 5)]


def clusters(counts, centres, deviations=1.0):
    """The rows, and each one's cluster."""
    centres = np.reshape(centres, (len(centres), -1))
    which = np.arange(len(centres)).repeat(counts)
    spread = np.broadcast_to(deviations, len(centres))[which, None]
    return np.random.default_rng(0).normal(centres[which], spread), which


@pytest.mark.parametrize(
    ("count", "components", "covariance"), [(5000, 5, "full"), (5000, 16, "diag"), (30_000, 5, "diag")]
)
def test_one_missing_value_code_leaves_the_clusters_alone(count, components, covariance):
    rows, _ = clusters(count, CORNERS, 0.1)
    rows[1234, 0] = -9999
    model = fit(rows, components=components, covariance=covariance, restarts=1, tol=1e-3)
    # Three columns of deviation 0.1, and a choice of four.
    assert model.history[-1] == pytest.approx(-1.5 * np.log(2 * np.pi * np.e * 0.01) - np.log(4), abs=0.03)
    assert len(np.unique(model.mixture.means.round(3), axis=0)) == components


def test_overlapping_clusters_reach_the_maximum():
    rows, _ = clusters([6000, 2000], [(0, 0), (2, 0.5)])
    mixture = fit(rows, components=2, covariance="full", restarts=1).mixture
    further = fit(rows, init=mixture, tol=0, max_iter=50).mixture
    assert_allclose(mixture.weights, further.weights, atol=0.002)
    assert mixture.weights.min() == pytest.approx(0.25, abs=0.06)


@pytest.mark.parametrize("counts", [1000, 30, [300, 300, 5000]])
@pytest.mark.parametrize("decimals", [3, 15])
def test_a_wide_cluster_does_not_floor_tight_ones(counts, decimals):
    rows, which = clusters(counts, [200, 0, -300], [0.02, 0.01, 30])
    rows = rows.round(decimals)
    mixture = fit(rows, components=3, restarts=1).mixture
    found = mixture.deviations[np.argsort(-mixture.means[:, 0]), 0]
    assert_allclose(found, [rows[which == k].std() for k in range(3)], rtol=1e-3)


def test_clusters_are_found_beside_thirty_columns_of_noise():
    rows, which = clusters(300, [(0, 0), (8, 0), (0, 8), (8, 8)])
    rows = np.column_stack([rows, np.random.default_rng(1).normal(0, 100, (1200, 30))])
    for seed in range(3):
        found = fit(rows, components=4, restarts=1, seed=seed).mixture.posteriors(rows)[0].argmax(axis=1)
        assert adjusted_rand_score(which, found) > 0.99


def test_each_of_many_clusters_gets_its_component():
    rows, which = clusters(100, np.random.default_rng(1).normal(0, 3, (40, 16)))
    found = fit(rows, components=40).mixture.posteriors(rows)[0].argmax(axis=1)
    assert adjusted_rand_score(which, found) > 0.999


def test_heavy_tails_come_near_their_true_density():
    rows = np.random.default_rng(0).lognormal(0, 2, (4000, 1))
    truth = -np.log(2 * np.sqrt(2 * np.pi * np.e)) - np.log(rows).mean()
    assert fit(rows, components=8, restarts=1, tol=1e-3).history[-1] > truth - 0.12


@pytest.mark.parametrize("covariance", GAUSSIANS)
def test_no_rounded_value_gets_a_probability_above_one(covariance):
    rows = (clusters(500, [(2, 2), (4, 4)])[0].round().clip(1, 5) / 10).astype(np.float32)
    mixture = fit(rows, components=8, covariance=covariance, restarts=1, max_iter=20).mixture
    assert min(np.linalg.eigvalsh(mixture.covariance(k))[0] for k in range(8)) > 0.999 * 0.1**2 / (2 * np.pi)


def test_a_pile_of_zeros_is_not_taken_for_a_tight_cluster():
    rows = np.random.default_rng(0).normal(size=(4000, 1)).clip(0)
    assert fit(rows, components=2, restarts=1).mixture.variances.min() > 1e-4


def test_rows_of_weight_zero_do_not_steer_the_start():
    rows, which = clusters([30_000, 20, 20], [1e6, 0, 50])
    mixture = fit(rows, weights=1.0 * (which > 0), components=2, restarts=1).mixture
    assert_allclose(np.sort(mixture.means[:, 0]), [0, 50], atol=1)


def test_the_gain_to_come_follows_the_rate():
    slow = -(0.999 ** np.arange(60))
    assert gain_to_come(slow) == pytest.approx(-slow[-1])
    assert gain_to_come([0, 1e-9, 3e-9]) == np.inf  # leaving a saddle


def test_em_carries_on_from_any_saved_state():
    rows = Rows(clusters([300, 100], [0, 2])[0])
    m_step = MStep(Diagonal, Survey.of(rows), 1e-3)
    states = []

    def e_step(state):
        states.append(state.saved())
        return state.trial.moments(rows)

    def history_from(state):
        return run_em(state, e_step, m_step, tol=1e-9, max_iter=500).state.history

    history = history_from(
        EMState.at(Step(Diagonal(np.ones(2) / 2, np.array([[0.0], [0.5]]), np.ones((2, 1)))))
    )
    assert len(states) > len(history)  # some trials fell, and were thrown away
    assert (np.diff(history) > -1e-12).all()
    for state in states[::15]:
        assert history_from(EMState.restored(Diagonal, *state)) == history


def test_sparse_columns_make_no_spikes():
    """As in a network's last stage: most values are exactly zero, and one odd row has columns of its own."""
    rows = (np.random.default_rng(0).lognormal(size=(400, 40)) - 3).clip(0)
    rows[0] += 100
    mixture = fit(rows, components=6, restarts=1).mixture
    assert mixture.weights.min() == pytest.approx(1 / 400)
    assert (mixture.means / mixture.deviations).max() < 100
    assert (mixture.variances / (mixture.weights @ mixture.variances)).min() > 0.009


def test_a_thin_tilted_cluster_keeps_its_thickness():
    rows, which = clusters(500, [(0, 0), (20, 0)])
    rows[which == 0] = rows[which == 0] @ [[1, 1], [0.003, -0.003]]
    mixture = fit(rows, components=2, covariance="full", restarts=1).mixture
    thin = mixture.covariance(mixture.means[:, 0].argmin())
    assert_allclose(
        np.linalg.eigvalsh(thin), np.linalg.eigvalsh(np.cov(rows[which == 0].T, ddof=0)), rtol=1e-6
    )


def test_a_column_that_repeats_another_leaves_a_usable_model():
    rows, _ = clusters(500, [(0, 0), (6, 0)])
    model = fit(np.column_stack([rows, rows[:, 0]]), components=2, covariance="full", restarts=1)
    assert model.report["converged"]
    assert_allclose(model.mixture.weights, 0.5, atol=0.01)
    assert not any(map(singularity, model.mixture.covariances))
