"""Kernels, and each output format in the hands of its consumer."""

import csv
import json
import re
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io
from numpy.testing import assert_allclose, assert_array_equal
from support import SAMPLE, fails, load, needs, run, save_hdf5, save_packed, shell

from fvcli.search import products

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
    rows[~rows.any(axis=1)] = 1  # a row of zeros is an empty item
    np.save("x.npy", rows)
    run("kernel x.npy --top 7 -o top.h5")
    found, expected = load("top.h5"), np.argsort(-(rows @ rows.T), axis=1, kind="stable")[:, :7]
    assert_array_equal(found["indices"], expected)
    assert_array_equal(found["scores"], np.take_along_axis(rows @ rows.T, expected, 1))
    run("kernel x.npy --select x/5 --select-columns '*' --top 2 -o top.csv")
    lines = Path("top.csv").read_text().splitlines()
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
    run("kernel x.npy --labels y.txt -o k.libsvm")
    assert Path("k.libsvm").read_text() == "-1 0:1 1:1.0 2:0.0\n1 0:2 1:0.0 2:0.0\n"


def test_a_format_that_cannot_hold_the_result(model):
    fails("fit-gmm", SAMPLE, "-o model.npy", saying="cannot be written as npy", status=2)
    fails("encode", SAMPLE, "-m", model, "--on-error skip -o x.npy", saying="record", status=2)
    fails("encode", SAMPLE, "-m", model, "--precision double -o x.fvecs", saying="float32")


def test_a_large_top_is_gathered_in_bounded_room(monkeypatch):
    monkeypatch.setattr(products, "MAX_KEPT", 20_000)
    rows = np.random.default_rng(0).integers(-3, 4, (9000, 4))
    np.save("x.npy", rows[:30])
    np.save("y.npy", rows)
    run("kernel x.npy y.npy --top 1500 -o top.h5")
    expected = np.argsort(-(rows[:30] @ rows.T), axis=1, kind="stable")[:, :1500]
    assert_array_equal(load("top.h5")["indices"], expected)


def test_safetensors_in_the_hands_of_its_library(vectors, model):
    safetensors = pytest.importorskip("safetensors")
    run("encode", SAMPLE, "-m", model, "-o v.safetensors")
    stored = load(vectors)
    with safetensors.safe_open("v.safetensors", "np") as file:
        assert_array_equal(file.get_tensor("vectors"), stored["vectors"])
        assert_array_equal(file.get_tensor("counts"), stored["counts"])
        assert json.loads(file.metadata()["names"]) == stored["names"]


def test_fvecs(vectors, model):
    run("encode", SAMPLE, "-m", model, "-o v.fvecs")
    expected = load(vectors)["vectors"]
    rows = np.fromfile("v.fvecs", "<i4").reshape(len(expected), -1)
    assert (rows[:, 0] == expected.shape[1]).all()
    assert_array_equal(rows[:, 1:].view("<f4"), expected)
    run("kernel v.fvecs -o a.npy")
    run("kernel", vectors, "-o b.npy")
    assert_array_equal(np.load("a.npy"), np.load("b.npy"))


@pytest.mark.parametrize("format", ["npz", "mat", "safetensors", "hloc"])
def test_names_labels_and_groups_come_back(model, sift, format):
    save_packed("x.h5", np.split(sift[:30], 3), names=["z/1", "a/10", "a/2"])
    Path("y.csv").write_text("name,label,who\nz/1,p,ann\na/10,q,bo\na/2,p,bo\n")
    given = f"x.h5 -m {model} --labels y.csv --groups who"
    run("encode", given, "-o v --format", format)
    run("kernel v -o a.h5")
    run("kernel", given, "-o b.h5")
    assert Path("a.h5").read_bytes() == Path("b.h5").read_bytes()
    assert load("a.h5")["column_groups"] == ["ann", "bo", "bo"]


def test_the_global_descriptors_that_hloc_itself_writes():
    layout = {"db/1.jpg/global_descriptor": [1.0, 2], "q/1.jpg/global_descriptor": [3.0, 4]}
    save_hdf5("netvlad.h5", layout | {"db/1.jpg/image_size": [640, 480]})
    run("kernel netvlad.h5 --folder-labels -o k.h5")
    kernel = load("k.h5")
    assert (kernel["row_names"], kernel["row_labels"]) == (["db/1.jpg", "q/1.jpg"], ["db", "q"])
    assert_array_equal(kernel["kernel"], [[5, 11], [11, 25]])
    save_hdf5("partial.h5", layout | {"db/2.jpg/image_size": [640, 480]})
    fails("kernel partial.h5", saying="db/2.jpg")


def test_vectors_take_a_label_column_and_groups():
    np.save("x.npy", np.eye(2))
    Path("y.csv").write_text("name,grade,site,who\nx/1,3,lung,bo\nx/0,4,skin,ann\n")
    run("kernel x.npy --labels y.csv --label-column site --groups who -o k.csv")
    assert (
        Path("k.csv").read_text() == "name,label,group,x/0,x/1\nx/0,skin,ann,1.0,0.0\nx/1,lung,bo,0.0,1.0\n"
    )


def test_libsvm_classes_survive_its_cast_to_int():
    labels = ["3.3", "3.4", "4.3", "3", "4000000001", "4000000002"]
    np.save("x.npy", np.eye(6))
    Path("y.txt").write_text("\n".join(labels))
    run("kernel x.npy --labels y.txt -o k.libsvm")
    written = [int(line.split()[0]) for line in Path("k.libsvm").read_text().splitlines()]
    assert len(set(written)) == 6
    assert max(written) < 2**31
    assert written[3] == 3


def test_kernel_skips_and_records_bad_items(model, sift):
    save_packed("x.h5", [sift[:5], sift[:5] * np.nan, sift[5:9]], names=list("abc"))
    given = f"x.h5 -m {model} --on-error skip"
    run("kernel", given, "--select-columns '[bc]' -o k.h5")
    found = load("k.h5")
    assert (found["row_names"], found["column_names"], found["skipped_names"]) == (["a", "c"], ["c"], ["b"])
    assert_allclose(found["kernel"][1], 1, rtol=1e-5)
    fails("kernel", given, "-o k.npy", saying="record", status=2)
    fails("kernel x.h5 -o k.h5 -m", model, saying="NaN")
