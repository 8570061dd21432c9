import json
import os
import pty
import subprocess
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.datasets import load_iris
from support import command, fails, load, run, save_packed

from fvcli.mixture.gaussian import Diagonal, Full
from fvcli.mixture.model import Model
from fvcli.mixture.tables import model_table
from fvcli.mle import estimates

IRIS, SPECIES = load_iris(return_X_y=True)
GROUPS = np.split(IRIS, 3)


def report(*arguments):
    run(*arguments, "-o report.json")
    return json.loads(Path("report.json").read_text())


@pytest.fixture(autouse=True)
def files(in_empty_folder):
    order = np.random.default_rng(0).permutation(150)
    np.save("iris.npy", IRIS[order])
    np.savetxt("species.txt", SPECIES[order], "%d")
    np.savetxt(
        "iris.csv", np.column_stack([IRIS, SPECIES])[order], delimiter=",", header="a,b,c,d,Kind", comments=""
    )
    save_packed("groups.h5", GROUPS, names=["0", "1", "2"])


@pytest.mark.parametrize(
    "given",
    [
        "iris.npy --labels species.txt",
        "iris.npy --layout BD --labels species.txt",
        "iris.csv --label-column kind",
        "groups.h5 --per-item",
    ],
)
def test_classes_from_any_source(given):
    found = report("mle", given)
    assert [entry["label"] for entry in found["classes"]] == ["0", "1", "2"]
    for entry, rows in zip(found["classes"], GROUPS, strict=True):
        covariance = np.cov(rows.T, ddof=0)
        likelihood = stats.multivariate_normal(rows.mean(axis=0), covariance).logpdf(rows).sum()
        assert_allclose(entry["covariance"], covariance)
        assert_allclose([entry["n"], entry["prior"], entry["log_likelihood"]], [50, 1 / 3, likelihood])
        assert_allclose([entry["aic"], entry["bic"]], np.array([2, np.log(50)]) * 14 - 2 * likelihood)


@pytest.mark.parametrize(
    ("options", "expected", "parameters"),
    [
        ("--ddof 1", np.cov(GROUPS[0].T), 42),
        ("--covariance diag", np.diag(GROUPS[0].var(axis=0)), 24),
        ("--covariance spherical", np.eye(4) * GROUPS[0].var(axis=0).mean(), 15),
        ("--covariance shared --ddof 1", np.mean([np.cov(g.T) for g in GROUPS], axis=0), 22),
        ("--known-covariance 1,2,3,4", np.diag([1, 2, 3, 4]), 12),
        (
            "--shrinkage 0.25",
            0.75 * np.cov(GROUPS[0].T, ddof=0) + np.eye(4) * GROUPS[0].var(axis=0).mean() / 4,
            42,
        ),
    ],
)
def test_each_covariance(options, expected, parameters):
    found = report("mle groups.h5 --per-item", options)
    first = found["classes"][0]
    assert_allclose(first["covariance"], expected)
    assert first["log_likelihood"] == pytest.approx(
        stats.multivariate_normal(first["mean"], expected).logpdf(GROUPS[0]).sum()
    )
    assert found["parameters"] == parameters


def test_standard_errors_match_the_spread_of_estimates():
    np.save("draws.npy", np.random.default_rng(0).multivariate_normal([0, 0], [[4, 1], [1, 1]], (2000, 200)))
    classes = report("mle draws.npy --per-item")["classes"]
    for name in ("mean", "covariance"):
        claimed = np.mean([entry["standard_errors"][name] for entry in classes], axis=0)
        assert_allclose(claimed, np.std([entry[name] for entry in classes], axis=0), rtol=0.06)


@pytest.mark.parametrize(("base", "digits"), [("1", 13), ("1000000", 9), ("10000000", 8)])
def test_the_numerical_accuracy_sets(base, digits):
    """NIST's NumAcc2 to 4 are one middle value, then 500 pairs a tenth below and above it."""
    with open("x.txt", "w") as file:
        file.write(f"{base}.2\n" + f"{base}.1\n{base}.3\n" * 500)
    (only,) = report("mle x.txt --ddof 1")["classes"]
    assert only["mean"][0] == pytest.approx(float(f"{base}.2"), rel=1e-15)
    assert only["covariance"][0][0] ** 0.5 == pytest.approx(0.1, rel=10.0**-digits)


def test_poisson_from_a_frequency_table():
    counts, frequencies = np.arange(5), [109, 65, 22, 3, 1]  # von Bortkiewicz's horse kicks
    np.savetxt("kicks.csv", np.column_stack([counts, frequencies]), "%d", ",", header="deaths,years")
    (only,) = report("mle kicks.csv --family poisson --weights years")["classes"]
    assert_allclose(
        [only["n"], *only["rate"], *only["standard_errors"]["rate"]], [200, 0.61, (0.61 / 200) ** 0.5]
    )
    assert only["log_likelihood"] == pytest.approx(stats.poisson.logpmf(counts, 0.61) @ frequencies)


@pytest.mark.parametrize("value", [1.5, -1])
def test_poisson_refuses_what_is_not_a_count(value):
    np.save("x.npy", [0, 2, value])
    fails("mle x.npy --family poisson", saying=["x.npy", "row 2", "not a count"])


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        (IRIS[[0, 60, 120]], "too few rows"),
        (np.column_stack([IRIS, np.full(150, 0.1)]), "constant columns: 4"),
        (np.column_stack([IRIS, IRIS[:, 0] - IRIS[:, 2]]), "combinations"),
    ],
)
def test_a_singular_covariance_is_reported_as_it_is(rows, cause):
    np.save("x.npy", rows)
    (only,) = report("mle x.npy")["classes"]
    assert cause in only["singular"]
    assert only["log_likelihood"] is None
    assert_allclose(only["covariance"], np.cov(rows.T, ddof=0), atol=1e-14)
    run("mle x.npy -o model.h5")
    fails("encode x.npy -m model.h5", saying=["singular", "--shrinkage"])
    run("mle x.npy --shrinkage 0.01 -o model.h5")
    run("encode x.npy -m model.h5")


def test_the_normal_posterior():
    np.save("x.npy", [1.0, 2, 6])
    (only,) = report("mle x.npy --bayes --known-covariance 4 --prior-mean 10 --prior-count 2")["classes"]
    assert_allclose(only["map"]["mean"], [29 / 5])
    assert_allclose(only["credible_intervals"]["mean"], [stats.norm.interval(0.95, 29 / 5, (4 / 5) ** 0.5)])


def test_the_gamma_posterior():
    np.save("x.npy", [1, 2, 6])
    (only,) = report("mle x.npy --bayes --family poisson --prior-mean 4 --prior-count 0.5 --credible 0.9")[
        "classes"
    ]
    assert_allclose(only["map"]["rate"], [10 / 3.5])
    assert_allclose(only["credible_intervals"]["rate"], [stats.gamma.interval(0.9, 11, scale=1 / 3.5)])


def test_the_normal_inverse_wishart_posterior():
    rows, random = IRIS[:6, :2], np.random.default_rng(0)
    np.save("x.npy", rows)
    (only,) = report(
        "mle x.npy --bayes --prior-mean 4,4 --prior-count 2 --prior-covariance 0.5 --prior-dof 6"
    )["classes"]

    def log_posterior(mean, covariance):
        prior = stats.invwishart(6, np.eye(2) * 1.5).logpdf(covariance)
        prior += stats.multivariate_normal([4, 4], covariance / 2).logpdf(mean)
        return prior + stats.multivariate_normal(mean, covariance).logpdf(rows).sum()

    mean, covariance = np.array(only["map"]["mean"]), np.array(only["map"]["covariance"])
    for nudge in random.normal(0, 1e-3, (10, 2, 2)):
        assert log_posterior(mean + nudge[0], covariance + nudge + nudge.T) < log_posterior(mean, covariance)
    posterior = only["posterior"]
    variances = stats.invwishart(posterior["dof"], posterior["scale"]).rvs(100_000, random)[:, 0, 0]
    means = random.normal(mean[0], np.sqrt(variances / posterior["count"]))
    for name, draws in (("mean", means), ("variance", variances)):
        assert_allclose(only["credible_intervals"][name][0], np.quantile(draws, [0.025, 0.975]), rtol=0.02)


@pytest.mark.parametrize("options", ["", "--covariance diag", "--family poisson"])
def test_the_map_estimate_tends_to_the_mle(options):
    gaps = []
    for count in (20, 200_000):
        np.save("x.npy", np.random.default_rng(0).poisson([3, 8], (count, 2)))
        (only,) = report("mle x.npy --bayes --prior-mean 1", options)["classes"]
        gaps.append(max(np.abs(np.subtract(value, only[name])).max() for name, value in only["map"].items()))
    assert gaps[1] < 1e-3 < gaps[0]


def test_the_saved_model_is_the_mixture_of_the_classes():
    run("mle groups.h5 --per-item -o model.h5")
    stored = load("model.h5")
    assert stored["labels"] == ["0", "1", "2"]
    assert_allclose(stored["covariances"][1], np.cov(GROUPS[1].T, ddof=0))
    run("encode groups.h5 -m model.h5")
    assert load("groups.fv.h5")["vectors"].shape == (3, 3 * (1 + 4 + 10))


@pytest.mark.parametrize("option", ["--shrinkage 0.9", "--ddof 1"])
def test_a_bayesian_model_refuses_what_it_would_not_apply(option):
    fails("mle groups.h5 --bayes -o m.h5", option, saying="MAP estimates", status=2)
    run("mle groups.h5 --bayes --shard 0/1 -o part.h5", option)
    fails("merge part.h5 -o m.h5", saying="MAP estimates", status=2)


def test_the_columns_travel_through_shards():
    run("mle iris.csv --label-column kind -o whole.h5")
    for shard in range(2):
        run(f"mle iris.csv --label-column kind --shard {shard}/2 -o part{shard}.h5")
    run("merge part0.h5 part1.h5 -o merged.h5")
    assert load("merged.h5")["columns"] == load("whole.h5")["columns"] == ["a", "b", "c", "d"]


@pytest.mark.parametrize("options", ["--covariance shared --ddof 1", "--known-covariance 1,2,3,4 --bayes"])
def test_many_classes_keep_one_covariance(options, monkeypatch):
    random = np.random.default_rng(0)
    np.save("x.npy", IRIS.repeat(120, axis=0)[random.permutation(18_000)] + 1e6)  # several pieces
    np.savetxt("y.txt", random.integers(3, size=18_000), "%d")
    np.save("w.npy", random.random(18_000))
    job = f"mle x.npy --labels y.txt --weights w.npy {options}"
    spelt_out = report(job)
    monkeypatch.setattr(estimates, "MAX_SPELT_OUT_VALUES", 40)
    for shard in range(2):
        run(job, f"--shard {shard}/2 -o part{shard}.h5")
    for compact in (report(job), report("merge part0.h5 part1.h5")):
        assert "covariance" not in compact["classes"][0]
        assert_allclose(compact["covariance"], spelt_out["classes"][0]["covariance"], rtol=1e-9)
        assert compact["bic"] == pytest.approx(spelt_out["bic"], rel=1e-9)
    run(job, "-o one.h5")
    assert load("one.h5")["covariances"].shape == (1, 4, 4)


def test_a_shared_covariance_scores_as_its_copies_do():
    means = np.stack([rows.mean(axis=0) for rows in GROUPS])
    one, copies = (Full(np.ones(3) / 3, means, np.tile(np.cov(IRIS.T), (count, 1, 1))) for count in (1, 3))
    assert_allclose(one.log_densities(IRIS), copies.log_densities(IRIS))
    assert_allclose(one.row_scores(IRIS), copies.row_scores(IRIS), atol=1e-9)


def test_many_diagonal_classes_report_variances(monkeypatch):
    monkeypatch.setattr(estimates, "MAX_SPELT_OUT_VALUES", 40)
    first = report("mle groups.h5 --per-item --covariance diag --bayes")["classes"][0]
    assert_allclose(first["variances"], GROUPS[0].var(axis=0))
    assert len(first["map"]["variances"]) == len(first["standard_errors"]["variances"]) == 4


def on_a_terminal(*arguments):
    ours, theirs = pty.openpty()
    subprocess.run(command(*arguments), stdout=theirs, check=True)
    os.close(theirs)
    with open(ours, "rb", buffering=0) as terminal:
        return terminal.read(1 << 16).decode()


def test_a_terminal_gets_a_table_with_the_columns_names():
    lines = [line.split() for line in on_a_terminal("mle iris.csv --label-column kind").splitlines()]
    assert lines[:3] == [
        ["class", "0:", "50", "rows,", "prior", "0.3333"],
        ["column", "mean", "std.", "error", "deviation"],
        ["a", "5.006", "0.049349", "0.34895"],
    ]
    assert ["covariance", "a", "b", "c", "d"] in lines


def test_a_table_counts_what_it_leaves_out_and_keeps_names_harmless():
    mixture = Diagonal(np.ones(50) / 50, np.full((50, 20), 1e7 + 0.25), np.full((50, 20), 0.01))
    lines = model_table(Model(mixture, columns=("\x1b[2J", *"abcdefghijklmnopqrs")))
    assert lines[2].split() == ["\\x1b[2J", "10000000.25", "0.1"]
    assert lines[-1].startswith("Not shown: 44 more components and 4 more columns")
