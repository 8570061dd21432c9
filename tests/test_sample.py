import shutil
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.datasets import load_iris
from support import fails, load, report, run

IRIS, SPECIES = load_iris(return_X_y=True)


@pytest.fixture(autouse=True)
def table(in_empty_folder):
    rows = np.column_stack([IRIS, SPECIES])
    np.savetxt("iris.csv", rows, "%g", ",", header="a,b,c,=d,kind", comments="")


def fitted(options):
    run("fit-gmm iris.csv --label-column kind -k 1 --covariance full -o m.h5", options)


@pytest.mark.parametrize("options", ["", "--pca 4 --whiten"])
def test_draws_are_in_the_space_of_the_data(options):
    fitted(options)
    assert "space of the data" in run("sample m.h5 -n 10000 -o x.csv").stderr
    assert Path("x.csv").read_text().startswith("a,b,c,'=d\n")
    rows = np.loadtxt("x.csv", delimiter=",", skiprows=1)
    assert rows.shape == (10_000, 4)
    assert_allclose(rows.mean(axis=0), IRIS.mean(axis=0), atol=0.06)
    assert_allclose(np.cov(rows.T), np.cov(IRIS.T), atol=0.12)


@pytest.mark.parametrize(("options", "header"), [("--pca 2", "pc1,pc2\n"), ("--root", "root_a,root_b,")])
def test_steps_that_cannot_be_undone_leave_the_space_of_the_mixture(options, header):
    fitted(options)
    assert f"since {options.split()[0]} cannot be undone" in run("sample m.h5 -n 5 -o x.csv").stderr
    assert Path("x.csv").read_text().startswith(header)


def test_every_format_has_the_same_rows_and_the_seed_changes_them():
    fitted("")
    for name in ("x.tsv", "x.npy", "x.h5", "other.npy --seed 1"):
        run(f"sample m.h5 -n 20 -o {name}")
    assert (np.loadtxt("x.tsv", skiprows=1) == np.load("x.npy")).all()
    assert (load("x.h5")["descriptors"] == np.load("x.npy")).all()
    assert (np.load("other.npy") != np.load("x.npy")).all()


def test_labelled_counts_give_their_model_back():
    np.savetxt(
        "counts.csv", [[1, 0], [3, 0], [40, 1], [60, 1], [50, 1]], "%d", ",", header="n,kind", comments=""
    )
    run("mle counts.csv --label-column kind --family poisson -o m.h5")
    run("sample m.h5 -n 2000 --with-labels -o x.csv")
    run("mle x.csv --label-column label --family poisson -o again.h5")
    assert_allclose(load("again.h5")["rates"], [[2], [50]], rtol=0.08)
    assert_allclose(load("again.h5")["weights"], [0.4, 0.6], atol=0.04)


def test_a_constant_column_stays_constant():
    np.save("x.npy", np.column_stack([IRIS[:, 0], np.full(150, 7)]))
    run("fit-gmm x.npy -k 1 -o m.h5")
    run("sample m.h5 -n 9 -o y.npy")
    assert_allclose(np.load("y.npy")[:, 1], 7)


@pytest.mark.parametrize("output", ["x.csv", "x.h5", "x.npy", "-"])
def test_more_rows_than_the_disk_holds(output, monkeypatch):
    fitted("")
    fails(f"sample m.h5 -n {10**20} -o {output}", saying="Give a smaller -n")
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=1 << 20))
    fails(f"sample m.h5 -n {10**6} -o {output}", saying="Give a smaller -n")


def test_labels_in_hdf5_are_read_back_as_text():
    Path("x.csv").write_text("v,kind\n1,é\n2,é\n8,long name\n9,long name\n")
    run("mle x.csv --label-column kind -o m.h5")
    run("sample m.h5 -n 50 --with-labels -o x.h5")
    with h5py.File("x.h5") as file:
        assert set(file["labels"].asstr()) == {"é", "long name"}
    assert {found["label"] for found in report("mle x.h5")["classes"]} == {"é", "long name"}
