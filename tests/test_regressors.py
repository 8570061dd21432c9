import csv
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn import metrics as their_metrics
from sklearn.datasets import load_diabetes
from sklearn.linear_model import Ridge, RidgeCV
from sksurv.linear_model import CoxPHSurvivalAnalysis
from sksurv.metrics import concordance_index_censored
from sksurv.util import Surv
from support import fails, load, report, run

from fvcli.learn import metrics
from fvcli.learn.losses import Cox


def save_study(values, **columns):
    np.save("x.npy", values)
    lines = zip([f"x/{i}" for i in range(len(values))], *columns.values(), strict=True)
    with open("y.csv", "w") as file:
        csv.writer(file).writerows([["name", *columns], *lines])


def predicted(path="p.csv"):
    header, *rows = csv.reader(Path(path).read_text().splitlines())
    assert header == ["name", "prediction"]
    return np.array([float(value) for _, value in rows])


def survival(random, count, length):
    """Whole months, so that many times tie, among events and with censored ones."""
    values = random.normal(size=(count, length))
    times = np.ceil(6 * random.exponential(np.exp(-values[:, 0])))
    return values, times, random.random(count) < 0.7


@pytest.mark.parametrize("length", [4, 200])  # solved on the vectors, and on their kernel
@pytest.mark.parametrize("c", [0.01, 1e4])
def test_ridge_matches_scikit_learn(length, c):
    random = np.random.default_rng(0)
    values = random.normal(50, 3, (80, length))
    y = 1e6 + 100 * values[:, 0] + random.normal(0, 50, 80)
    save_study(values, label=y)
    run(f"fit-regressor x.npy --labels y.csv --select 'x/[1-6]?' -C {c} -o r.h5")
    theirs = Ridge(alpha=1 / c).fit(values[10:70], y[10:70])
    assert_allclose(load("r.h5")["coefficients"][0], theirs.coef_, atol=1e-5 * abs(theirs.coef_).max())
    figures = report("predict x.npy --labels y.csv -m r.h5 --json -o p.csv")
    assert_allclose(predicted(), theirs.predict(values), atol=1e-2)
    fresh = np.r_[:10, 70:80]
    truth, guess = y[fresh], predicted()[fresh]
    assert figures["items"] == 20
    assert figures["r2"] == pytest.approx(their_metrics.r2_score(truth, guess))
    assert figures["rmse"] == pytest.approx(their_metrics.root_mean_squared_error(truth, guess))
    assert figures["spearman"] == pytest.approx(stats.spearmanr(truth, guess)[0])


def test_a_light_penalty_on_float32_vectors_of_low_rank():
    random = np.random.default_rng(0)
    values = (random.normal(size=(100, 5)) @ random.normal(size=(5, 500))).astype(np.float32)
    y = values[:, 0] + random.normal(size=100)
    save_study(values, label=y)
    run("fit-regressor x.npy --labels y.csv -C 1000 -o r.h5")
    run("predict x.npy -m r.h5 -o p.csv")
    exact = values.astype(float)
    assert_allclose(predicted(), Ridge(alpha=1e-3, solver="svd").fit(exact, y).predict(exact), atol=1e-3)


@pytest.mark.parametrize("length", [4, 150])
def test_cox_matches_scikit_survival(length):
    values, times, events = survival(np.random.default_rng(0), 100, length)
    save_study(values, months=times, died=events.astype(int), censored=1.0 - events)
    theirs = CoxPHSurvivalAnalysis(alpha=2, ties="efron", tol=1e-14).fit(
        values, Surv.from_arrays(events, times)
    )
    for column in ("--event-column died", "--censored-column censored"):
        labels = f"--labels y.csv --label-column months {column}"
        run("fit-regressor x.npy -C 0.5 -o r.h5", labels)
        assert_allclose(load("r.h5")["coefficients"][0], theirs.coef_, atol=1e-6)
    figures = report("predict x.npy -m r.h5 --json -o p.csv", labels)
    assert_allclose(predicted(), (values - values.mean(axis=0)) @ theirs.coef_, atol=1e-5)
    assert figures["c_index"] == pytest.approx(concordance_index_censored(events, times, predicted())[0])


@pytest.mark.parametrize("seed", range(10))
def test_the_c_index_and_spearman_with_ties_everywhere(seed):
    random = np.random.default_rng(seed)
    values, times, events = survival(random, 20 + 29 * seed, 1)
    risks = values[:, 0].round()
    assert metrics.c_index(times, events, risks) == pytest.approx(
        concordance_index_censored(events, times, risks)[0]
    )
    assert metrics.spearman(times, risks) == pytest.approx(stats.spearmanr(times, risks)[0])


@pytest.mark.parametrize("spread", [1, 1000])  # the hazards of the second overflow a float
def test_the_derivatives_of_cox_s_loss(spread):
    random = np.random.default_rng(0)
    _, times, events = survival(random, 60, 1)
    loss = Cox(np.arange(60) % 5 > 0, times, events)
    scores, change = random.normal(0, spread, (60, 1)), random.normal(size=(60, 1))
    everything, step = slice(None), 1e-4
    gradient, hessian = loss.derivatives(everything, scores)
    above, below = scores + step * change, scores - step * change
    slope = (loss.value(everything, above) - loss.value(everything, below)) / (2 * step)
    assert np.vdot(gradient, change) == pytest.approx(slope, rel=1e-5)
    bend = (loss.derivatives(everything, above)[0] - loss.derivatives(everything, below)[0]) / (2 * step)
    assert_allclose(hessian(change), bend, atol=1e-6)
    assert not gradient[::5].any()


def test_the_penalty_is_as_good_as_scikit_learn_s_on_a_raw_table():
    values, y = load_diabetes(return_X_y=True, scaled=False)
    save_study(values, label=y)
    run("fit-regressor x.npy --labels y.csv --select 'x/[1-3]??' -o r.h5")
    theirs = RidgeCV(np.logspace(-4, 6, 21)).fit(values[100:400], y[100:400])
    fresh = np.r_[:100, 400:442]
    assert (
        report("predict x.npy --labels y.csv -m r.h5 --json")["r2"]
        > theirs.score(values[fresh], y[fresh]) - 0.02
    )


@pytest.mark.parametrize(
    ("options", "figure", "chance"), [("", "R2", 0), ("--event-column died", "c-index", 0.5)]
)
def test_the_penalty_s_folds_keep_patients_whole(options, figure, chance):
    random = np.random.default_rng(0)
    patients = np.arange(50).repeat(4)
    values = random.normal(size=(50, 300))[patients] + random.normal(0, 0.1, (200, 300))
    save_study(values, label=random.exponential(size=50)[patients], died=[1] * 200, case_id=patients)

    def cross_validated(more):
        return float(
            run("fit-regressor x.npy --labels y.csv", options, more).stderr.split(figure)[1].split()[0]
        )

    assert cross_validated("") < chance + 0.15
    assert cross_validated("--groups none") > 0.9


@pytest.mark.parametrize(
    ("labels", "options", "saying", "status"),
    [
        ("1 2 high 4 5 6", "", "'high'", 1),
        ("3 3 3 3 3 3", "", "every item has the label 3", 1),
        ("1 2 3 4 5 1e200", "", "Rescale", 1),
        ("1 2 3 4 5 -6", "--event-column died", "negative", 1),
        ("1 2 3 4 5 6", "--censored-column died", "every time is censored", 1),
        ("1 2 3 4 5 6", "-C 1e300", "-C 1e+300 is out of range", 2),
        ("1 2 3 4 5 6", "-C 1e-300", "out of range", 2),
    ],
)
def test_refusals(labels, options, saying, status):
    save_study(np.random.default_rng(0).normal(size=(6, 2)), label=labels.split(), died=[1] * 6)
    fails("fit-regressor x.npy --labels y.csv", options, saying=saying, status=status)
