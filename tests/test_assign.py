"""assign's table. Contributions are in test_contributions.py."""

import csv
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp
from scipy.stats import norm
from support import SAMPLE, fails, load, run, save_hdf5, save_mixture, save_packed

HEADER = ["name", "row", "component", "posterior", "log_likelihood"]


def table(path):
    with open(path, newline="") as file:
        titles, *lines = csv.reader(file, delimiter="\t" if path.endswith("tsv") else ",")
    return dict(zip(titles, map(list, zip(*lines, strict=True)), strict=True))


@pytest.fixture
def two():
    """Components at 0 and at 10."""
    return save_mixture("two.npz", weights=[0.5, 0.5], means=[[0, 0], [10, 10]], variances=np.ones((2, 2)))


@pytest.mark.parametrize("backend", ["numpy", "auto"])
def test_rows_follow_bayes_rule(model, mixture, sift, backend):
    """One item is longer than a block, and one is empty."""
    save_packed("x.h5", np.split(sift[:9000], [5, 5, 8500]), names=["a", "empty", "long", "d"])
    assert (
        "1 items have no descriptors" in run(f"assign x.h5 --backend {backend} -o rows.h5 -m", model).stderr
    )
    found = load("rows.h5")
    assert found["names"] == ["a", "empty", "long", "d"]
    assert found["offsets"].tolist() == [0, 5, 5, 8500, 9000]
    rows = np.arange(0, 9000, 13)
    joint = norm.logpdf(sift[rows, None], mixture.means, mixture.deviations).sum(axis=2) + np.log(
        mixture.weights
    )
    likelihoods = logsumexp(joint, axis=1)
    assert_array_equal(found["component"][rows], joint.argmax(axis=1))
    assert_allclose(found["log_likelihood"][rows], likelihoods, rtol=1e-5)
    assert_allclose(found["posterior"][rows], np.exp(joint.max(axis=1) - likelihoods), atol=1e-3)


@pytest.mark.parametrize("format", ["csv", "tsv"])
def test_text_holds_what_hdf5_does(model, sift, format):
    names = ['100% "a",\tb', "=1+1"]
    points = np.arange(18000).reshape(-1, 2) / 7
    save_packed("x.h5", np.split(sift[:9000], [3]), names=names, keypoints=points)
    for name in ("rows.h5", f"rows.{format}", f"rows.{format}"):  # the second run replaces the first
        run("assign x.h5 --precision double -m", model, "-o", name)
    text = table(f"rows.{format}")
    assert list(text) == [*HEADER, "x", "y"]
    assert text["name"] == [names[0]] * 3 + ["'=1+1"] * 8997
    assert list(map(int, text["row"])) == [*range(3), *range(8997)]
    for title in list(text)[2:]:
        assert_array_equal(np.array(text[title], float), load("rows.h5")[title])
    assert_array_equal(np.array([text["x"], text["y"]], float).T, points)


def test_a_table_gets_its_clusters_on_standard_output():
    Path("x.csv").write_text("a,b,kind\n" + "0,1,u\n1,0,u\n1,1,u\n20,21,v\n21,20,v\n21,21,v\n")
    Path("swapped.csv").write_text("b,a\n21,20\n1,0\n")
    run("mle x.csv --label-column kind -o model.h5")
    lines = run("assign x.csv --label-column kind -m model.h5").stdout.splitlines()
    assert lines[0] == ",".join(HEADER)
    assert [line.split(",")[:3] for line in lines[1:]] == [["x", str(i), str(i // 3)] for i in range(6)]
    run("assign swapped.csv -m model.h5 -o rows.csv")
    assert float(table("rows.csv")["log_likelihood"][0]) == pytest.approx(float(lines[4].split(",")[4]))


def test_positions_are_those_of_the_input(two):
    np.save("grid.npy", np.zeros((1, 2, 3, 2)))
    run("assign grid.npy --layout BHWD -o rows.h5 -m", two)
    found = load("rows.h5")
    assert (found["x"].tolist(), found["y"].tolist()) == ([0, 1, 2, 0, 1, 2], [0, 0, 0, 1, 1, 1])
    assert found["frames"].tolist() == [[[-0.5, -0.5], [3, 2]]]

    save_hdf5("slide.h5", {"features": np.zeros((3, 2)), "coords": [[0, 9], [123456789, 5], [1, 1]]})
    np.save("bare.npy", np.zeros((3, 2)))
    assert "no positions" in run("assign slide.h5 bare.npy -o rows.csv -m", two).stderr
    assert table("rows.csv")["x"] == ["0", "123456789", "1", "nan", "nan", "nan"]


def test_threads_and_shards_give_the_same_bytes(model, vectors):
    run("fit-classifier", vectors, "-C 1 -o c.h5")
    job = ("assign", SAMPLE, "--select '*-1*' --classifier c.h5 -m", model)
    run(*job, "--threads 1 -o whole.h5")
    run(*job, "--threads 1 -o whole.csv")
    for number in range(3):
        run(*job, f"--threads 2 --shard {number}/3 -o {number}.h5")
    for format in ("h5", "csv"):
        run(f"merge 0.h5 1.h5 2.h5 -o merged.{format}")
        assert Path(f"merged.{format}").read_bytes() == Path(f"whole.{format}").read_bytes()


def test_a_bad_item_stops_the_job_or_is_recorded(two):
    save_packed("x.h5", [np.zeros((3, 2)), np.full((3, 2), np.nan)], names=["good", "bad"])
    fails("assign x.h5 -o rows.h5 -m", two, saying=["'bad'", "row 0 is NaN"])
    fails("assign x.h5 --on-error skip -o rows.csv -m", two, saying="must record", status=2)
    run("assign x.h5 --on-error skip -o rows.h5 -m", two)
    assert (load("rows.h5")["names"], load("rows.h5")["skipped_names"]) == (["good"], ["bad"])

    np.save("far.npy", [[0, 0], [0, 0], [1e200, 0]])
    fails("assign far.npy -o rows.csv -m", two, saying="row 2 is too far")
    assert not Path("rows.csv").exists()


def test_a_line_for_each_item(model, mixture, sift):
    """One item is longer than a block, and one is empty."""
    edges = [5, 5, 8500]
    weights = np.arange(9000) % 3
    save_packed("x.h5", np.split(sift[:9000], edges), names=["=a", "empty", "long", "d"], w=weights)
    run("assign x.h5 --per-item --weights w -o items.csv -m", model)
    found = table("items.csv")
    shares = [f"share_{k}" for k in range(24)]
    assert list(found) == ["name", "rows", "mean_log_likelihood", "min_log_likelihood", *shares]
    assert (found["name"], found["rows"]) == (["'=a", "empty", "long", "d"], ["5", "0", "8495", "500"])
    figures = np.array([found[title] for title in list(found)[2:]], float).T
    assert np.isnan(figures[1]).all()
    posteriors, likelihoods = mixture.posteriors(sift[:9000])
    for line, rows in zip(figures, np.split(np.arange(9000), edges), strict=True):
        if len(rows):
            own = weights[rows]
            means = np.average(np.column_stack([likelihoods, posteriors])[rows], axis=0, weights=own)
            assert_allclose(line, [means[0], likelihoods[rows][own > 0].min(), *means[1:]], atol=1e-7)
    fails("assign x.h5 --per-item --class a -m", model, saying="does not go with --per-item", status=2)
