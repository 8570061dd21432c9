"""Kernels, and each output format in the hands of its consumer."""

import csv
import re
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io
from numpy.testing import assert_allclose, assert_array_equal
from support import SAMPLE, fails, load, needs, run, save_packed, shell

TRAIN, TEST = "--select 'train/*'", "--select 'test/*'"
AWKWARD = ["=SUM(A1)", "a,b", 'say "x"', "two\nlines", "back\rhere", "@cmd", "-1", "tab\there"]


def test_train_and_test_kernels_from_one_file(vectors, model):
    run("kernel", vectors, TEST, "--select-columns 'train/*' -o a.h5")
    run("kernel", SAMPLE, "-m", model, TEST, "--select-columns 'train/*' -o b.h5")
    stored, kernel = load(vectors), load("a.h5")
    assert_allclose(
        kernel["kernel"], stored["vectors"][54:].astype(float) @ stored["vectors"][:54].T, atol=1e-6
    )
    assert (kernel["row_names"], kernel["column_labels"]) == (stored["names"][54:], stored["labels"][:54])
    assert Path("a.h5").read_bytes() == Path("b.h5").read_bytes()


def test_a_kernel_of_many_tiles():
    rows = np.random.default_rng(0).normal(size=(2700, 6)).astype("f4")
    np.save("a.npy", rows)
    np.save("b.npy", np.asfortranarray(rows[:1300]))
    assert "reading its rows as 2700 vectors of length 6" in run("kernel a.npy -o k.npy").stderr
    square = np.load("k.npy")
    assert_allclose(square, rows @ rows.T, atol=1e-5)
    assert_array_equal(square, square.T)
    run("kernel a.npy b.npy -o k.npy --memory 1M")
    assert_allclose(np.load("k.npy"), square[:, :1300], atol=1e-5)


def test_top_agrees_with_the_matrix_even_on_ties():
    rows = np.random.default_rng(0).integers(-3, 4, (2700, 4))
    np.save("x.npy", rows)
    run("kernel x.npy --top 7 -o top.h5")
    found, expected = load("top.h5"), np.argsort(-(rows @ rows.T), axis=1, kind="stable")[:, :7]
    assert_array_equal(found["indices"], expected)
    assert_array_equal(found["scores"], np.take_along_axis(rows @ rows.T, expected, 1))
    lines = run(
        "kernel x.npy --select x/5 --select-columns '*' --top 2 -o - --format csv"
    ).stdout.splitlines()
    assert [line.split(",")[:3] for line in lines[1:]] == [
        ["x/5", str(i + 1), f"x/{expected[5, i]}"] for i in range(2)
    ]


@pytest.mark.parametrize("format", ["npy", "npz", "mat"])
def test_array_formats(vectors, model, format):
    stored = load(vectors)
    for name in ("a", "b"):
        run("encode", SAMPLE, "-m", model, f"-o {name}.{format}")
    assert Path(f"a.{format}").read_bytes() == Path(f"b.{format}").read_bytes()
    found = scipy.io.loadmat("a.mat", squeeze_me=True) if format == "mat" else np.load(f"a.{format}")
    assert_array_equal(found if format == "npy" else found["vectors"], stored["vectors"])
    run(f"kernel a.{format}", vectors, "-o k.h5")
    assert_allclose(load("k.h5")["kernel"].diagonal(), 1, rtol=1e-5)
    if format != "npy":
        assert list(found["labels"]) == load("k.h5")["row_labels"] == stored["labels"]


def test_hloc(vectors, model):
    run("encode", SAMPLE, "-m", model, "--format hloc -o global.h5")
    stored, found = load(vectors), {}
    with h5py.File("global.h5") as file:
        file.visititems(
            lambda name, node: found.update({name: node[()]}) if isinstance(node, h5py.Dataset) else None
        )
    assert_array_equal(
        [found.pop(f"{name}/global_descriptor") for name in stored["names"]], stored["vectors"]
    )
    assert not found


@pytest.mark.parametrize(("format", "separator"), [("csv", ","), ("tsv", "\t")])
def test_names_stay_text_and_numbers_read_back(model, sift, format, separator):
    save_packed("x.h5", np.split(sift[:80], 8), names=AWKWARD, labels=["+x"] * 8)
    run("encode x.h5 -m", model)
    run(f"kernel x.fv.h5 -o k.{format}")
    run("kernel x.fv.h5")
    with open(f"k.{format}", newline="") as file:
        header, *rows = csv.reader(file, delimiter=separator)
    guarded = [f"'{name}" if name[0] in "=@" else name for name in AWKWARD]
    assert header == ["name", "label", *guarded]
    assert [row[:2] for row in rows] == [[name, "'+x"] for name in guarded]
    assert_array_equal(np.float32([row[2:] for row in rows]), load("x.kernel.h5")["kernel"])


def accuracy(line):
    return float(re.search(r"Accuracy = ([\d.]+)%", shell(line).stdout)[1])


@needs("svm-train")
def test_libsvm_takes_the_kernel(vectors):
    assert "brick = " in run("kernel", vectors, TRAIN, "-o train.libsvm").stderr
    # The test set lacks a class, which must not shift the others' numbers.
    run("kernel", vectors, "--select 'test/gr*' --select-columns 'train/*' -o test.libsvm")
    assert accuracy("svm-train -t 4 -c 10 train.libsvm svm && svm-predict test.libsvm svm out") > 90


@needs("liblinear-train")
def test_liblinear_takes_the_vectors(model):
    run("encode", SAMPLE, "-m", model, TRAIN, "-o train.libsvm")
    run("encode", SAMPLE, "-m", model, "--select 'test/gr*' -o test.libsvm")
    assert accuracy("liblinear-train -c 10 train.libsvm svm && liblinear-predict test.libsvm svm out") > 90


def test_libsvm_keeps_zeros_and_drops_subnormals():
    np.save("x.npy", [[1, 0], [0, 1e-160]])
    Path("y.txt").write_text("-1\n1\n")
    assert (
        run("kernel x.npy --labels y.txt --format libsvm -o -").stdout
        == "-1 0:1 1:1.0 2:0.0\n1 0:2 1:0.0 2:0.0\n"
    )


def test_a_format_that_cannot_hold_the_result(model):
    fails("fit-gmm", SAMPLE, "-o model.npy", saying="cannot be written as npy", status=2)
    fails("encode", SAMPLE, "-m", model, "--on-error skip -o x.npy", saying="record", status=2)
